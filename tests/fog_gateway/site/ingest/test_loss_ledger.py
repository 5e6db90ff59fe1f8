import msgspec

from fog_gateway.site.ingest.loss_ledger import LossLedger
from fog_gateway.site.ingest.subscriber import SiteSubscriber
from fog_gateway.site.status import GatewayStatus
from tests.support.site_api import serve_api
from wire.messages.status import DeliveryStatus, RunCounters, StatusMessage
from wire.mqtt import topics
from wire.protocol import PROTOCOL_VERSION
from wire.settings.sections import BrokerSettings


def make_status(role, run, online=True, **counters):
    return StatusMessage(
        online, role, PROTOCOL_VERSION, delivery=DeliveryStatus(run, has_stopped=not online, **counters)
    )


def get_totals(ledger):
    return {
        losses.name: losses.model_dump(exclude={"name", "role", "time"}, exclude_defaults=True)
        for losses in ledger.list_losses()
    }


def test_sensor_losses_add_up_across_its_runs_and_the_gateways(tmp_path):
    ledger = LossLedger(tmp_path)
    ledger.record_status("door", make_status("sensor", "a", rows_dropped=5, packets_missed=1, unacknowledged=9))
    ledger.record_status("door", StatusMessage(False, "sensor"))
    ledger.record_status("door", make_status("sensor", "b", rows_dropped=2))
    ledger = LossLedger(tmp_path)
    ledger.record_status("door", make_status("sensor", "a", rows_dropped=4, unacknowledged=7))  # stale
    for _ in range(2):
        ledger.record_status("door", make_status("sensor", "b", online=False, rows_dropped=3, unacknowledged=1))
    ledger.record_status("door", make_status("sensor", "c"))
    expected = {"rows_dropped": 8, "packets_missed": 1, "rows_unconfirmed": 10, "interruptions": 1}
    assert get_totals(LossLedger(tmp_path)) == {"door": expected}


def test_runs_that_the_gateway_missed_are_counted_once_from_the_next_runs_status():
    ledger = LossLedger(None)
    ledger.record_status("door", make_status("sensor", "a", unacknowledged=1))
    previous_runs = RunCounters("a", unacknowledged=50), RunCounters("b", rows_dropped=3, has_stopped=True)
    for _ in range(2):
        ledger.record_status("door", make_status("sensor", "c", previous_runs=previous_runs))
    assert get_totals(ledger) == {"door": {"rows_unconfirmed": 50, "interruptions": 1, "rows_dropped": 3}}


def test_agent_losses_are_counted_once_also_after_its_state_goes_back():
    ledger = LossLedger(None)
    for run, lost_count in (("a", 0), ("a", 10), ("b", 12), ("a", 10), ("c", 4), ("c", 5)):
        ledger.record_status("pi", make_status("agent", run, rows_lost=lost_count, unacknowledged=3))
    assert get_totals(ledger) == {"pi": {"rows_lost": 13}}


def test_devices_without_a_delivery_status_are_counted_and_leave_no_row_unconfirmed():
    ledger = LossLedger(None)
    for dropped_count in (3, 5, 1):
        ledger.record_status("pi", StatusMessage(True, "agent", PROTOCOL_VERSION, dropped=dropped_count))
    ledger.record_status("door", make_status("sensor", "a", online=False, unacknowledged=1000))
    assert get_totals(ledger) == {"pi": {"rows_dropped": 6}}


def test_agent_record_without_runs_does_not_hide_a_sensors_loss(tmp_path):
    LossLedger(tmp_path).record_status("pi", make_status("agent", "a"))
    path = tmp_path / "losses.json"
    path.write_text(path.read_text().replace('"runs"', '"rons"'))
    (ledger := LossLedger(tmp_path)).record_status("door", make_status("sensor", "a", online=False, unacknowledged=4))
    assert get_totals(ledger) == {"door": {"rows_unconfirmed": 4}}


def test_losses_reach_the_api_until_the_device_is_removed(history):
    gateway_status, topic = GatewayStatus("site"), topics.format_status_topic("site", "pi")
    subscriber = SiteSubscriber(BrokerSettings(host="127.0.0.1"), "test", history, gateway_status, 60)
    subscriber.handle_message(topic, msgspec.json.encode(make_status("agent", "a", alerts_dropped=2)))
    with serve_api(history, gateway_status) as client:
        (losses,) = client.get("/api/site").json()["losses"]
        assert (losses["name"], losses["role"], losses["alerts_dropped"], losses["rows_lost"]) == ("pi", "agent", 2, 0)
        subscriber.handle_message(topic, b"")
        assert client.get("/api/site").json()["losses"] == []
