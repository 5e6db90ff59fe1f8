"""A simulated site that sends status messages to the real device tracker, with the default timeouts."""

import pytest
from msgspec.structs import replace

from fog_gateway.site.health.assessment import GatewayObservation
from fog_gateway.site.health.monitor import HealthMonitor
from fog_gateway.site.health.readiness import format_readiness
from fog_gateway.site.health.traffic_history import DAY_SECONDS
from fog_gateway.site.ingest.device_tracker import ClockReading, DeviceTracker
from tests.support.site_api import make_incident
from wire.messages.health import CanaryResult, DeviceHealth, NodeProblem
from wire.messages.status import DeliveryStatus, StatusMessage
from wire.protocol import PROTOCOL_VERSION

DEADLINE_SECONDS = 90
HOUR_SECONDS = 3600
INTERFACE_DOWN = NodeProblem("capture", "interface_down", "eth0 is down.")
QUORUM = {"quorum": 2, "peer_silences": {"b": 0, "c": 0}}


class SimulatedSite:
    """The conditions are attributes. The rates are per status message."""

    def __init__(self, history, traffic_path=None):
        self.history, self.traffic_path, self.now = history, traffic_path, 0
        self.counters = dict.fromkeys(
            ["packets", "unicast", "unparsed", "scored", "dropped", "malformed", "alerts_dropped", "missed"], 0
        )
        self.reset_conditions()
        self.start_gateway()

    def reset_conditions(self):
        self.has_agent = self.has_sensor = self.has_model = self.is_new_agent = self.is_new_sensor = True
        self.rates = {"packets": 100, "unicast": 100, "scored": 100}
        self.canary, self.sensors, self.sensor_problems, self.interface = "detected", (), (), "eth0"
        self.gateway_fields, self.is_alert_denied = {}, False

    def start_gateway(self):
        self.monitor, self.subscribed_since = HealthMonitor(traffic_path=self.traffic_path), self.now
        self.tracker = DeviceTracker(self.history, 60, health_monitor=self.monitor)
        self.tracker.mark_unknown()

    def send_status(self, name, status):
        self.tracker.record_status(name, status, ClockReading(10**9 + self.now, self.now))

    def run_site(self, seconds, step_seconds=1):
        """Advance the time, and return every (code, severity) that was reported. `health` is the last assessment."""
        reported, start_time = set(), self.now
        while self.now < start_time + seconds:
            self.now += step_seconds
            for name, rate in self.rates.items():
                self.counters[name] += rate
            if self.has_sensor:
                self.send_status("yard", self._build_sensor_status())
            if self.has_agent:
                self.send_status("pi", self._build_agent_status(self.now - start_time, step_seconds))
            self.tracker.check_timeouts(self.subscribed_since, ClockReading(10**9 + self.now, self.now))
            fields = {
                name: value(self.now - start_time) if callable(value) else value
                for name, value in (QUORUM | self.gateway_fields).items()
            }
            devices = self.history.list_devices()
            self.health = self.monitor.update_health(
                GatewayObservation(**fields), devices, self.subscribed_since, self.now
            )
            reported |= {(problem.code, problem.severity) for problem in self.health.problems}
        return reported

    def _build_sensor_status(self):
        counters = self.counters
        health = DeviceHealth(
            self.sensor_problems,
            interface=self.interface,
            canary_seconds=10,
            unicast=counters["unicast"],
            unicast_unparsed=counters["unparsed"],
        )
        status = StatusMessage(True, "sensor", PROTOCOL_VERSION, health=health if self.is_new_sensor else None)
        return replace(status, packets=counters["packets"], published=counters["packets"], missed=counters["missed"])

    def _build_agent_status(self, elapsed_seconds, step_seconds):
        has_canary = self.canary and self.has_sensor and self.is_new_sensor and self.now % 10 < step_seconds
        health = DeviceHealth(sensors=self.sensors, canaries=(CanaryResult("yard", self.canary),) * bool(has_canary))
        return StatusMessage(
            True,
            protocol=PROTOCOL_VERSION,
            cid="model" if self.has_model else None,
            health=health if self.is_new_agent else None,
            delivery=DeliveryStatus("run", 1, unacknowledged_seconds=elapsed_seconds * self.is_alert_denied),
            **{name: self.counters[name] for name in ("scored", "dropped", "malformed", "alerts_dropped")},
        )


@pytest.fixture
def site(history, tmp_path):
    return SimulatedSite(history, tmp_path / "traffic.json")


def fail_gateway(code):
    return {"gateway_fields": {"failures": lambda seconds: {code: ("It fails.", seconds)}}}


UNSCORED = {"canary": None, "rates": {"packets": 100, "unicast": 100}}
TRAFFIC = {"packets": 100, "unicast": 100}
# The conditions of each blind state, with the code that names it. Those in the first table can arise at any time.
FAULTS = {
    "misspelt sensor": (UNSCORED | {"sensors": ("yrad",)}, "sensor_unscored"),
    "rows denied": (UNSCORED, "canary_lost"),
    "alerts denied": ({"is_alert_denied": True}, "alerts_undelivered"),
    "agent denied": (UNSCORED | {"has_agent": False}, "device_silent"),
    "sensor denied": ({"has_sensor": False}, "device_silent"),
    "no model": (UNSCORED | {"has_model": False}, "no_model"),
    "blind model": ({"canary": "missed"}, "canary_missed"),
    "other columns": ({"canary": "rejected"}, "model_incompatible"),
    "link down": ({"sensor_problems": (INTERFACE_DOWN,), "rates": {}}, "interface_down"),
    "wrong interface": ({"interface": "eth1", "rates": {}}, "no_packets"),
    "only broadcasts": ({"interface": "eth1", "rates": {"packets": 5, "scored": 5}}, "no_packets"),
    "unparsed frames": ({"rates": TRAFFIC | {"scored": 100, "unparsed": 100}}, "frames_unparsed"),
    "malformed rows": ({"rates": TRAFFIC | {"malformed": 1}}, "rows_malformed"),
    "dropped rows": ({"rates": TRAFFIC | {"dropped": 100}}, "rows_lost"),
    "ring overflow": ({"rates": TRAFFIC | {"scored": 100, "missed": 10}}, "rows_lost"),
    "dropped alerts": ({"rates": TRAFFIC | {"scored": 100, "alerts_dropped": 1}}, "alerts_lost"),
    "old agent": (UNSCORED | {"is_new_agent": False}, "sensor_unscored"),
    "full history": ({"canary": None, "gateway_fields": {"history_error": "Full."}}, "history_unwritable"),
    "no chain": (fail_gateway("chain_unreachable"), "chain_unreachable"),
    "no store": (fail_gateway("store_unwritable"), "store_unwritable"),
    "no funds": (fail_gateway("commit_failed"), "commit_failed"),
    "no quorum": ({"gateway_fields": {"peer_silences": lambda seconds: {"b": seconds, "c": seconds}}}, "no_quorum"),
}
INITIAL_FAULTS = {
    "no agent": (UNSCORED | {"has_agent": False}, "no_agent"),
    "no sensor": ({"has_sensor": False, "rates": {}}, "no_sensor"),
    "no packets": ({"rates": {}}, "no_packets"),
}
LEARNING_CODES = {"chain_unreachable", "store_unwritable", "commit_failed", "no_quorum"}


@pytest.mark.parametrize("fault", [*FAULTS, *INITIAL_FAULTS])
def test_blind_state_is_named_within_90_seconds_and_clears(site, fault):
    conditions, code = (FAULTS | INITIAL_FAULTS)[fault]
    if fault in FAULTS:
        assert site.run_site(100) == set()
    vars(site).update(conditions)
    site.run_site(DEADLINE_SECONDS)
    assert [(problem.code, problem.severity) for problem in site.health.problems] == [(code, "error")]
    expected_states = ("ok", "failed") if code in LEARNING_CODES else ("failed", "ok")
    assert (site.health.detection, site.health.learning) == expected_states
    body, status_code = format_readiness(site.health, "site", is_trusted=False)
    assert status_code == 503 and code in body and "yard" not in body
    assert format_readiness(site.health, "gateway", True)[1] == (503 if code == "history_unwritable" else 200)
    site.reset_conditions()
    site.run_site(DEADLINE_SECONDS)
    assert (site.health.detection, site.health.learning, site.health.problems) == ("ok", "ok", [])


@pytest.mark.parametrize(
    ("conditions", "expected_problems"),
    [
        ({"canary": "unclassified"}, set()),
        ({"is_new_agent": False}, set()),
        ({"is_new_sensor": False}, set()),
        ({"has_sensor": False}, set()),  # A third-party sensor sends only rows.
        ({"canary": "unrecognized"}, {("canary_missed", "warning")}),
        ({"rates": {"packets": 10_000, "unicast": 10_000, "scored": 9999, "dropped": 1}}, {("rows_lost", "warning")}),
        (
            {"gateway_fields": {"peer_silences": lambda seconds: {"b": seconds, "c": 0}}},
            {("peer_unreachable", "warning")},
        ),
    ],
)
def test_site_that_detects_stays_ready(site, conditions, expected_problems):
    vars(site).update(conditions)
    assert site.run_site(200) == expected_problems
    assert site.health.detection != "starting" and site.health.list_errors() == []
    assert ("was detected" in site.health.summary) == ("rates" in conditions or "gateway_fields" in conditions)


def test_site_is_starting_until_its_canary_is_stored(site, history):
    site.run_site(9)
    assert site.health.detection == "starting"
    site.run_site(1)
    assert site.health.detection == "ok"
    query = "SELECT record ->> 'canary' FROM devices WHERE name = 'yard'"
    assert history.connection.execute(query).fetchall() == [("detected",)]


def test_training_problem_of_a_device_degrades_only_learning_and_is_escaped(site):
    site.sensor_problems = (NodeProblem("training", "training_failed", "\x1b[2J", severity="warning"),)
    site.run_site(10)
    assert (site.health.detection, site.health.learning) == ("ok", "degraded")
    assert site.health.problems[0].cause.isprintable()


def test_witness_without_a_broker_is_healthy():
    health = HealthMonitor().update_health(GatewayObservation(**QUORUM), [], None, 1000)
    assert (health.detection, health.learning, health.problems) == ("off", "ok", [])


def test_quiet_nights_raise_nothing_even_across_restarts(site):
    for night_hours in (12, 14):
        site.reset_conditions()
        assert site.run_site(12 * HOUR_SECONDS, step_seconds=50) == set()
        site.rates = {}
        assert site.run_site(HOUR_SECONDS, step_seconds=50) == set()
        site.start_gateway()
        site.counters = dict.fromkeys(site.counters, 0)  # The devices restart too.
        assert site.run_site((night_hours - 1) * HOUR_SECONDS, step_seconds=50) == set()
    assert site.run_site(12 * HOUR_SECONDS, step_seconds=50) == {("traffic_stopped", "error")}


def test_dead_mirror_port_of_a_busy_site_is_named_within_90_seconds(site):
    assert site.run_site(DAY_SECONDS + 100, step_seconds=50) == set()
    site.rates = {"packets": 2, "scored": 2}  # The port still receives broadcasts.
    assert site.run_site(DEADLINE_SECONDS) == {("traffic_stopped", "error")}
    site.reset_conditions()
    assert site.run_site(1) == set()


def test_clean_stop_makes_no_incident(site, history):
    site.run_site(20)
    site.has_sensor = False
    site.send_status("yard", StatusMessage(False, "sensor", PROTOCOL_VERSION))
    assert site.run_site(200) == {("device_stopped", "error")}
    assert history.list_incidents().items == []


def test_crash_of_an_agent_ends_its_incidents_and_a_later_report_reopens_one(site, history):
    site.run_site(20)
    history.upsert_incidents(make_incident("a", count=3), make_incident("b", agent="other"))
    site.has_agent = False
    site.send_status("pi", StatusMessage(False))
    assert site.run_site(5) == {("device_offline", "error")}
    states = [(incident.attack, incident.state) for incident in history.list_incidents().items]
    assert states == [("Silent", "new"), ("Flood", "new"), ("Flood", "end")]
    history.upsert_incidents(make_incident("a", count=4, state="update"))
    assert history.get_incident("a").state == "update"


def test_devices_are_unknown_and_not_blamed_for_a_broker_outage(site, history):
    def send_wills():
        site.send_status("pi", StatusMessage(False))
        site.send_status("yard", StatusMessage(False, "sensor"))

    site.run_site(20)
    send_wills()  # The broker publishes them as it stops.
    site.tracker.mark_unknown()
    assert [(device.state, device.rate) for device in history.list_devices()] == [("unknown", 0)] * 2
    site.subscribed_since = site.now = site.now + HOUR_SECONDS
    send_wills()  # It has retained them.
    site.has_agent = site.has_sensor = False
    assert site.run_site(10) == set()
    site.reset_conditions()
    assert site.run_site(DEADLINE_SECONDS) == set()
    assert history.list_incidents().items == []
