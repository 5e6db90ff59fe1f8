"""Three sites as processes on Mosquitto, with default settings except for the interval between rounds."""

import itertools
import math
import struct
from contextlib import ExitStack, contextmanager

from edge_agent.labeling.recent_rows import RecentRowStore
from fog_gateway.rounds.timing import RoundTiming
from models.model import MAX_MODEL_BYTES, Model
from tests.support import services
from tests.support.fleet import invoke_cli
from tests.support.site_api import create_api_client
from tools.demo import packet_source
from tools.demo.session import DemoDashboards, DemoSession
from tools.federation.bootstrap import ExternalServices, create_federation
from tools.traffic import DEFAULT_EPOCH_SECONDS, Capture, LabeledFrame, attack
from wire.settings.sections import BrokerSettings

SENTINELS = ("10.99.0.1", "10.99.1.1")
IDLE_SECONDS = 1000  # of packet time between replays; longer than the timeout of an incident
TIMEOUT_SECONDS = 90

_ETHER_TYPE, _IP_PROTOCOL, _TCP_PORTS = slice(12, 14), 23, slice(34, 38)
_PORT_OFFSETS = itertools.count(1)


def change_client_ports(capture):
    """Return `capture` with new TCP client ports, since the sensor treats a repeated connection as retransmissions."""
    offset, frames = 100 * next(_PORT_OFFSETS), []
    for time, data, label in capture.frames:
        frame = bytearray(data)
        if frame[_ETHER_TYPE] == b"\x08\x00" and frame[_IP_PROTOCOL] == 6:
            ports = struct.unpack(">HH", frame[_TCP_PORTS])
            new_ports = (32768 + (port + offset) % 32768 if port == max(ports) else port for port in ports)
            frame[_TCP_PORTS] = struct.pack(">HH", *new_ports)
        frames.append(LabeledFrame(time, bytes(frame), label))
    return Capture(tuple(frames))


class SiteHarness:
    def __init__(self, session, sensor_pipe, api_client):
        self._session, self._sensor_pipe, self._api_client = session, sensor_pipe, api_client
        self.recent_rows = RecentRowStore(sensor_pipe.agent_state_directory)
        self.clock = self._next_clock = DEFAULT_EPOCH_SECONDS  # the start of the last replay, and of the next

    def wait_until(self, condition):
        assert self._session.run_until(condition, TIMEOUT_SECONDS)

    def list_incidents(self):
        """Return the IDs of the site's incidents since the start of the last replay, by class and source."""
        details_by_source = ((alert.src_ip, alert.blockhfl) for alert in self._session.alerts)
        return {
            (details.attack, source): details.incident
            for source, details in details_by_source
            if details.state == "new" and details.site == self._sensor_pipe.shard.site
        }

    def replay_captures(self, *captures):
        """Return the IDs of the incidents that the classifier raises for `captures`, by class and source."""
        capture, self.clock = Capture(()).merged(*captures), self._next_clock
        end_seconds = math.ceil(capture.frames[-1].time) + IDLE_SECONDS
        self._next_clock += end_seconds + IDLE_SECONDS
        self._sensor_pipe.schedule_capture(capture, self.clock)
        self._session.alerts.clear()
        # The alerts of one batch are unordered. The first sentinel's alert shows that all earlier packets have been
        # scored, and the second's, which is from a later batch, that their alerts have been received.
        for index, source in enumerate(SENTINELS):
            scan = attack("syn_scan", source, f"10.99.{index}.2", start=end_seconds + 100 * index, seconds=20)
            self._sensor_pipe.schedule_capture(scan, self.clock)
            self._sensor_pipe.send_due_packets(self._next_clock)
            self.wait_until(lambda source=source: ("Scanning", source) in self.list_incidents())
        incidents = self.list_incidents().items()
        return {
            (name, source): value
            for (name, source), value in incidents
            if name != "Unknown" and source not in SENTINELS
        }

    def get_json(self, path):
        return self._api_client.get(f"/api/{path}").json()

    def apply_verdict(self, incident_id, kind, class_name=None):
        path = f"incidents/{incident_id}"
        self.wait_until(lambda: "id" in self.get_json(path) and self.recent_rows.find_incident(incident_id))
        self._api_client.post(f"/api/{path}/verdict", json={"kind": kind, "class": class_name}).raise_for_status()
        self.wait_until(lambda: (self.get_json(path)["verdict"] or {}).get("outcome") != "pending")
        verdict = self.get_json(path)["verdict"]
        assert verdict is None if kind == "withdraw" else verdict["outcome"] == "applied"

    def run_label_command(self, *arguments):
        settings_path = self._sensor_pipe.agent_state_directory / "agent.toml"
        return invoke_cli(["label", "--settings", *map(str, (settings_path, *arguments))])

    def wait_for_label(self, kind, condition):
        """Return the newest label of `kind` in the API, once `condition` holds for it."""

        def find_label():
            label = next((label for label in self.get_json("labels") if label["kind"] == kind), None)
            return label if label and condition(label) else None

        self.wait_until(find_label)
        return find_label()

    def wait_for_recorded_rows(self, start_seconds):
        self.wait_until(lambda: any(map(len, self.recent_rows.read_time_range(start_seconds * 10**9, 1 << 62))))

    def wait_for_head(self):
        """Wait until every agent has installed the latest round."""
        self.wait_until(lambda: self._session.is_round_installed(self._session.federation.registry.get_head_round()))


def load_head_model(federation):
    cid = federation.registry.get_certificate().head.model
    return Model.from_bytes(federation.store.get_block(cid, MAX_MODEL_BYTES))


@contextmanager
def run_sites(directory):
    """Yield a DemoSession, and a SiteHarness for each of its sites."""
    with ExitStack() as stack:
        port = stack.enter_context(services.run_mosquitto(directory / "broker"))
        experiment = packet_source.create_starter_experiment()
        federation = stack.enter_context(create_federation(experiment, ExternalServices()))
        http_settings, broker = (
            DemoDashboards(federation, stack).http_settings,
            BrokerSettings(host="127.0.0.1", port=port),
        )
        session = DemoSession(federation, broker, RoundTiming(interval=0), directory, stack, http_settings)
        sites = []
        for pipe in packet_source.start_sensor_pipes(session):
            http = http_settings[pipe.shard.site]
            client = stack.enter_context(create_api_client(http.listen, http.token.read_text()))
            sites.append(SiteHarness(session, pipe, client))
        yield session, sites
