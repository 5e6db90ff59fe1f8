import time
from contextlib import closing

import msgspec
import pytest

from edge_agent.sensor.service import SensorService
from edge_agent.sensor.settings import SensorSettings
from fog_gateway.site.captures.collector import CaptureCollector, build_frame_filter
from fog_gateway.site.captures.routes import create_capture_router
from fog_gateway.site.captures.store import CaptureStore
from fog_gateway.site.history.database import HistoryDatabase
from tests.support.environment import wait_until
from tests.support.site_api import make_incident, serve_api
from tools.embedded.broker import serve_broker
from wire.messages.captures import MAX_CAPTURE_BYTES, CapturedFrame, CaptureRequest, CaptureResponse, FrameCursor
from wire.messages.packets import format_address
from wire.mqtt import topics
from wire.mqtt.connection import MqttConnection

MANY_HOSTS = {f"10.1.0.{index}": 1 for index in range(5)}


def make_response(incident_id, data=b"frame", index=0):
    cursor = FrameCursor(7, index) if index else FrameCursor()
    return CaptureResponse(incident_id, cursor, FrameCursor(7, index + 1), 1, (CapturedFrame(-1, 0, data),))


@pytest.fixture
def store(tmp_path):
    with closing(CaptureStore(tmp_path / "captures.sqlite", 40_000)) as store:
        yield store


@pytest.fixture
def history(tmp_path):
    with closing(HistoryDatabase(tmp_path / "history.sqlite")) as history:
        history.upsert_incidents(make_incident("a", sensor="door", sources={"10.0.0.1": 1}), make_incident("b"))
        yield history


def test_duplicate_and_oversized_responses_are_ignored(store):
    responses = [
        make_response("a"),
        make_response("a"),
        make_response("a", bytes(MAX_CAPTURE_BYTES), 1),
        make_response("a", index=1),
    ]
    assert [store.append_frames(response, 0) for response in responses] == [True, False, False, True]
    assert store.get_progress("a").frame_count == 2
    assert len(store.read_pcap("a")) == store.get_progress("a").file_bytes


def test_oldest_captures_are_pruned_and_confirmed_ones_last(store):
    for index, incident_id in enumerate("abcdef"):
        store.append_frames(make_response(incident_id, bytes(10_000)), index)
    store.prune_captures(0, lambda incident_id: incident_id == "a")
    assert [incident_id for incident_id in "abcdef" if store.read_pcap(incident_id)] == ["a", "e", "f"]
    store.prune_captures(5, lambda _: True)
    assert [incident_id for incident_id in "abcdef" if store.read_pcap(incident_id)] == ["f"]


@pytest.mark.parametrize(
    ("fields", "expected_filter"),
    [
        ({"sources": {"10.0.0.1": 1}, "destinations": {"::1": 1}}, (["10.0.0.1"], ["::1"], None)),
        ({"sources": MANY_HOSTS, "destinations": {"10.0.0.2": 1}}, (["10.0.0.2"], [], None)),
        ({"sources": {"10.0.0.1": 1}, "destinations": MANY_HOSTS}, (["10.0.0.1"], [], None)),
        ({"sources": MANY_HOSTS, "destinations": MANY_HOSTS}, ([*MANY_HOSTS] * 2, [], None)),
        ({"attack": "MITM", "sources": {"10.0.0.1": 1}}, (["10.0.0.1"], [], b"\2\0\0\0\0\1")),
    ],
)
def test_filter_follows_the_incidents_hosts(fields, expected_filter):
    frame_filter = build_frame_filter(make_incident("a", sensor="door", source_mac="02:00:00:00:00:01", **fields))
    hosts, peers = (list(map(format_address, addresses)) for addresses in (frame_filter.hosts, frame_filter.peers))
    assert (hosts, peers, frame_filter.source_mac) == expected_filter


def test_sensor_name_cannot_alter_the_topic():
    assert build_frame_filter(make_incident("a", sensor="#", sources={"10.0.0.1": 1})) is None


def test_only_the_incidents_sensor_supplies_its_packets(store, history):
    with serve_broker() as broker:
        collector = CaptureCollector(store, history, "site", connection := MqttConnection(broker, "gateway"), 3600)
        with connection:
            messages = [("yard", make_response("a", b"forged")), ("door", "malformed"), ("door", make_response("a"))]
            for sensor, response in messages:
                connection.publish_message(
                    topics.format_captures_topic("site", sensor), msgspec.msgpack.encode(response)
                )
            assert wait_until(lambda: collector.run_step() or store.read_pcap("a")).endswith(b"frame")


def test_packets_are_requested_after_a_repair_has_reset_the_incident_numbers(store, history):
    with serve_broker() as broker:
        collector = CaptureCollector(store, history, "site", connection := MqttConnection(broker, "gateway"), 3600)
        requests = []
        connection.add_handler(
            topics.format_capture_requests_topic("site", "door"), lambda *item: requests.append(item)
        )
        with history.open_transaction() as database:
            database.execute("DELETE FROM incidents")
            database.execute("DELETE FROM sqlite_sequence")
        with connection:
            wait_until(lambda: connection.is_connected)
            collector.run_step()
            history.upsert_incidents(make_incident("c", sensor="door", sources={"10.0.0.1": 1}))
            wait_until(lambda: collector.run_step() or requests)
    assert msgspec.msgpack.decode(requests[0][1])["incident"] == "c"


def test_active_incident_continues_from_its_cursor_after_a_restart(store, history):
    history.upsert_incidents(make_incident("ended", sensor="door", sources={"10.0.0.1": 1}, state="end"))
    store.append_frames(make_response("a"), time.time())
    with serve_broker() as broker:
        collector = CaptureCollector(store, history, "site", connection := MqttConnection(broker, "gateway"), 3600)
        requests = []
        connection.add_handler(
            topics.format_capture_requests_topic("site", "door"), lambda _, payload: requests.append(payload)
        )
        with connection:
            wait_until(lambda: collector.run_step() or requests)
    request = msgspec.msgpack.decode(requests[0], type=CaptureRequest)
    assert (request.incident, request.cursor) == ("a", FrameCursor(7, 1))


def test_sensor_keeps_no_packets_for_a_broker_without_tls():
    with serve_broker() as broker:
        assert SensorService(SensorSettings(site="site", broker=broker))._capture_server is None


def test_only_an_operator_downloads_packets(store, history):
    store.append_frames(make_response("a"), 0)
    with serve_api(history, routers=[create_capture_router(store, history)]) as api:
        token = api.post("/api/users", json={"name": "viewer", "role": "read-only"}).json()["token"]
        read_only_headers = {"Authorization": f"Bearer {token}"}
        assert api.get("/api/incidents/a/capture", headers=read_only_headers).json()["packets"] == 1
        assert api.get("/api/incidents/a/capture.pcap", headers=read_only_headers).status_code == 403
        response = api.get("/api/incidents/a/capture.pcap")
        assert response.content == store.read_pcap("a")
        assert response.headers["Content-Disposition"] == 'attachment; filename="incident-a.pcap"'
        assert api.get("/api/audit").json()["items"][0]["action"] == "capture.download"
        assert "no sensor or no host" in api.get("/api/incidents/b/capture").json()["detail"]
        for path in ("b/capture.pcap", "missing/capture.pcap", "missing/capture"):
            assert api.get(f"/api/incidents/{path}").status_code == 404
