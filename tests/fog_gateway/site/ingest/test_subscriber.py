import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fog_gateway.site.history.database import HistoryDatabaseError
from fog_gateway.site.ingest import alert_backlog
from fog_gateway.site.ingest.alert_conversion import parse_incident
from fog_gateway.site.ingest.device_tracker import ClockReading, DeviceTracker
from fog_gateway.site.ingest.subscriber import SiteSubscriber
from fog_gateway.site.schemas import Incident, Judgement
from fog_gateway.site.status import GatewayStatus, build_site_summary
from tests.support import services
from tests.support.environment import wait_until
from tests.support.site_api import make_alert_payload, serve_api
from tools.status.formatting import format_site_overview
from wire.errors import WireError
from wire.messages.labels import LabelReport
from wire.messages.status import DeliveryStatus, StatusMessage
from wire.messages.verdicts import VerdictResponse
from wire.mqtt import topics
from wire.mqtt.connection import MqttConnection
from wire.protocol import PROTOCOL_VERSION
from wire.settings.sections import BrokerSettings

ALERTS_TOPIC, STATUS_TOPIC = topics.format_alerts_topic("site", "pi"), topics.format_status_topic("site", "pi")


@pytest.fixture
def gateway_status():
    return GatewayStatus("site")


@pytest.fixture
def subscriber(history, gateway_status):
    """A subscriber that is not connected; tests call `handle_message` directly."""
    return SiteSubscriber(BrokerSettings(host="127.0.0.1"), "test", history, gateway_status, 60)


def test_invalid_messages_are_counted_and_not_stored(subscriber, gateway_status, history):
    subscriber.handle_message(ALERTS_TOPIC, make_alert_payload())
    expected_incidents = history.list_incidents()
    invalid_details = [{"incident": None}, {"incident": "../x"}, {"class": "Silent"}, {"first": "noon"}]
    for payload in [
        b"",
        b"\xff",
        b"[" * 5000,
        make_alert_payload(host="x" * 21_000),
        make_alert_payload(src_ip="<b>"),
        *map(make_alert_payload, invalid_details),
    ]:
        subscriber.handle_message(ALERTS_TOPIC, payload)
    subscriber.handle_message(topics.format_alerts_topic("site", "other"), make_alert_payload({"count": 99}))
    subscriber.handle_message(topics.format_alerts_topic("site", "<b>"), make_alert_payload({"incident": "b"}))
    for payload in (b"{}", b'{"online":true,"scored":-1}'):
        subscriber.handle_message(STATUS_TOPIC, payload)
    assert gateway_status.bad_message_counts == {"alerts": 11, "status": 2}
    assert (history.list_incidents(), history.list_devices()) == (expected_incidents, [])


FIELDS = ["class", "confidence", "count", "round", "first", "features", "sources", "sensor", "incident"]
SCALARS = st.none() | st.integers() | st.floats() | st.text()


@given(st.dictionaries(st.sampled_from(FIELDS), SCALARS | st.dictionaries(st.text(), SCALARS), max_size=2))
def test_alert_is_rejected_or_round_trips(details):
    try:
        incident = parse_incident("pi", make_alert_payload(details))
    except WireError:
        return
    assert Incident.model_validate_json(incident.model_dump_json()) == incident


def test_verdict_is_refused_with_hint_if_agent_disables_labels(subscriber, history):
    subscriber.handle_message(ALERTS_TOPIC, make_alert_payload())
    history.set_verdict("a1", Judgement(kind="dismiss"))
    subscriber.handle_message(STATUS_TOPIC, b'{"online":true,"accepts_labels":false}')
    verdict = history.get_incident("a1").verdict
    assert verdict.outcome == "refused" and "accept_labels" in verdict.detail


def test_empty_status_removes_device(subscriber, history):
    (tracker := DeviceTracker(history, 60)).record_status("pi", StatusMessage(True, "sensor"), make_clock_reading(0))
    tracker.check_timeouts(0, make_clock_reading(61))
    subscriber.handle_message(STATUS_TOPIC, b"")
    assert [(incident.sensor, incident.state) for incident in history.list_incidents().items] == [("pi", "end")]
    assert history.list_devices() == []


def test_history_error_is_set_until_write_succeeds(subscriber, history):
    history.connection.execute("PRAGMA query_only = true")
    subscriber.handle_message(ALERTS_TOPIC, make_alert_payload())
    assert "free space" in subscriber.history_error
    history.connection.execute("PRAGMA query_only = false")
    subscriber.handle_message(ALERTS_TOPIC, make_alert_payload())
    assert subscriber.history_error is None


@pytest.mark.parametrize(
    ("delivery", "expected_ids", "expected_drop_counts"),
    [(None, ["a4", "a3", "a2"], [2]), (DeliveryStatus("run"), [], [])],
)
def test_alerts_wait_for_the_history_unless_their_agent_repeats_them(
    subscriber, gateway_status, history, monkeypatch, delivery, expected_ids, expected_drop_counts
):
    payloads = [make_alert_payload({"incident": f"a{index}"}) for index in range(5)]
    monkeypatch.setattr(alert_backlog, "MAX_BACKLOG_BYTES", 3 * len(payloads[0]))
    subscriber.handle_message(STATUS_TOPIC, msgspec.json.encode(StatusMessage(True, delivery=delivery)))
    subscriber.check_device_timeouts()
    history.connection.execute("PRAGMA query_only = true")
    for payload in payloads:
        subscriber.handle_message(ALERTS_TOPIC, payload)
    with pytest.raises(HistoryDatabaseError):
        subscriber.check_device_timeouts()
    history.connection.execute("PRAGMA query_only = false")
    subscriber.check_device_timeouts()
    assert [incident.id for incident in history.list_incidents().items] == expected_ids
    assert [losses.alerts_dropped for losses in gateway_status.list_losses()] == expected_drop_counts


def make_clock_reading(seconds):
    return ClockReading(1000 + seconds, seconds)


def test_timeout_opens_one_incident_that_ends_on_next_status(history):
    tracker = DeviceTracker(history, 60)
    tracker.record_status("pi", StatusMessage(True, scored=100), make_clock_reading(0))
    tracker.record_status("pi", StatusMessage(True, scored=300, dropped=1, lost=2), make_clock_reading(4))
    assert [(device.rate, device.dropped) for device in history.list_devices()] == [(50, 3)]
    tracker.check_timeouts(0, make_clock_reading(63))
    tracker.check_timeouts(50, make_clock_reading(100))  # The gateway subscribed at time 50.
    assert history.list_incidents().items == []
    tracker.check_timeouts(50, make_clock_reading(111))
    assert history.list_devices()[0].state == "silent"
    tracker.record_status("pi", StatusMessage(False), make_clock_reading(112))
    (silence,) = history.list_incidents().items
    assert (silence.attack, silence.agent, silence.state, silence.first) == ("Silent", "pi", "new", 1004)
    assert history.set_verdict(silence.id, Judgement(kind="confirm")).verdict.outcome == "noted"
    DeviceTracker(history, 60).record_status("pi", StatusMessage(True), make_clock_reading(200))
    assert [(incident.state, incident.last) for incident in history.list_incidents().items] == [("end", 1200)]


def test_silence_is_published_at_start_and_end_and_stored_once(history, tmp_path):
    received_alerts, gateway_status = [], GatewayStatus("site")
    gateway_topic, sensor_topic = topics.format_alerts_topic("site", "site"), topics.format_status_topic("site", "door")
    with services.run_mosquitto(tmp_path) as port:
        broker = BrokerSettings(host="127.0.0.1", port=port)
        subscriber = SiteSubscriber(broker, "gateway", history, gateway_status, 60)
        siem = MqttConnection(
            broker, "siem", [gateway_topic], lambda _, payload: received_alerts.append(json.loads(payload))
        )
        with subscriber.connection, siem:
            for online in (True, False, False):
                siem.publish_message(sensor_topic, json.dumps({"role": "sensor", "online": online}).encode())
            wait_until(lambda: subscriber.check_device_timeouts() or received_alerts)
            siem.publish_message(sensor_topic, b'{"role": "sensor", "online": true}')
            wait_until(lambda: len(received_alerts) == 2)
            siem.publish_message(
                gateway_topic, make_alert_payload()
            )  # Delivered to the gateway after its two Silent alerts.
            wait_until(lambda: history.get_incident("a1"))
    _, silence = history.list_incidents().items
    start, end = (alert["blockhfl"] for alert in received_alerts[:2])
    assert (start["state"], end["state"], silence.state) == ("new", "end", "end")
    assert (start["class"], start["sensor"], start["site"]) == ("Silent", "door", "site")
    assert start["incident"] == end["incident"] == silence.id
    assert (received_alerts[0]["event_type"], received_alerts[0]["alert"]["signature"]) == ("alert", "Block-HFL Silent")
    assert gateway_status.bad_message_counts.total() == 0


def test_revoked_device_is_removed_and_its_status_ignored(subscriber, history):
    subscriber.handle_message(STATUS_TOPIC, b'{"online":true}')
    subscriber.remove_revoked_device("pi")
    assert history.list_devices() == []
    for payload in (b'{"online":true}', b'{"online":false}'):
        subscriber.handle_message(STATUS_TOPIC, payload)
    assert (history.list_devices(), history.list_incidents().items) == ([], [])


def test_protocol_mismatch_is_logged_once_and_shown_until_resolved(subscriber, gateway_status, history, caplog):
    subscriber.handle_message(ALERTS_TOPIC, make_alert_payload())
    history.set_verdict("a1", Judgement(kind="dismiss"))
    for _ in range(3):
        subscriber.handle_message(
            STATUS_TOPIC, json.dumps({"online": True, "protocol": PROTOCOL_VERSION + 1, "scored": {}}).encode()
        )
    (message,) = caplog.messages
    assert f"pi uses protocol {PROTOCOL_VERSION + 1}" in message and "Upgrade Block-HFL on the gateway" in message
    assert message in format_site_overview(build_site_summary(history, gateway_status, 0), history.list_devices(), [])
    assert history.get_incident("a1").verdict.outcome == "pending"
    subscriber.handle_message(STATUS_TOPIC, json.dumps({"online": True, "protocol": PROTOCOL_VERSION}).encode())
    assert [(device.protocol, device.problem) for device in history.list_devices()] == [(PROTOCOL_VERSION, None)]


def test_outdated_sensors_are_shown_until_resolved(subscriber, gateway_status, history):
    status = {"online": True, "protocol": PROTOCOL_VERSION}
    subscriber.handle_message(STATUS_TOPIC, json.dumps(status | {"outdated_sensors": ["door", "\x1b[2J"]}).encode())
    overview = format_site_overview(build_site_summary(history, gateway_status, 0), history.list_devices(), [])
    assert "pi has sensors that are too old for some detections: 'door'" in overview and "\x1b" not in overview
    subscriber.handle_message(STATUS_TOPIC, json.dumps(status).encode())
    assert [(device.outdated_sensors, device.problem) for device in history.list_devices()] == [([], None)]


def test_label_reports_reach_the_api_and_a_withdrawal_clears_the_verdict(subscriber, gateway_status, history):
    def send_status(**fields):
        status = StatusMessage(True, protocol=PROTOCOL_VERSION, accepts_labels=True, **fields)
        subscriber.handle_message(STATUS_TOPIC, msgspec.json.encode(status))

    subscriber.handle_message(ALERTS_TOPIC, make_alert_payload())
    send_status(labels=(LabelReport(id=1, kind="attack", subject="s", incident="a1", outcome="learnt", round=3),))
    send_status()  # An unchanged report is omitted.
    with serve_api(history, gateway_status) as client:
        (label,) = client.get("/api/labels").json()
        assert (label["agent"], label["outcome"], label["round"]) == ("pi", "learnt", 3)
        assert client.get("/api/incidents").json()["items"][0]["label"] == label
        assert (
            client.post("/api/incidents/a1/verdict", json={"kind": "confirm", "expires_seconds": 9}).status_code == 422
        )
        verdict = client.post("/api/incidents/a1/verdict", json={"kind": "withdraw"}).json()["verdict"]
        send_status(verdicts=(VerdictResponse("a1", verdict["time"], True, ""),), labels=())
        (incident,) = client.get("/api/incidents?verdict=none").json()["items"]
        assert (incident["verdict"], incident["label"]) == (None, None)
