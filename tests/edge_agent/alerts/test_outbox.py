"""An outbox and a gateway's subscriber, joined by a real broker."""

import json
import os
import sqlite3
import time
from contextlib import ExitStack, closing

import pytest

from edge_agent.alerts import outbox, pending_alerts
from edge_agent.alerts.eve_file import EveFile
from edge_agent.alerts.outbox_store import OutboxStore
from edge_agent.alerts.pending_alerts import PendingAlerts
from fog_gateway.site.history.database import HistoryDatabase
from fog_gateway.site.ingest.subscriber import SiteSubscriber
from fog_gateway.site.status import GatewayStatus
from tests.support import services
from tests.support.environment import wait_until
from tests.support.site_api import make_alert_payload
from tools.embedded.broker import serve_broker
from wire.mqtt import topics
from wire.mqtt.connection import MqttConnection
from wire.settings.sections import BrokerSettings

ALERTS = [make_alert_payload({"incident": f"a{index}"}) for index in range(25)]


class OutboxSite:
    def __init__(self, directory, stack, broker):
        self.directory, self.stack, self.broker, self.siem_alerts = directory, stack, broker, []
        self.history = stack.enter_context(closing(HistoryDatabase(directory / "history.sqlite")))
        siem_topics = [topics.format_alerts_topic("site", "+")]
        stack.enter_context(MqttConnection(broker, "siem", siem_topics, lambda _, data: self.siem_alerts.append(data)))

    def start_agent(self, should_connect=True):
        connection = self.stack.enter_context(closing(MqttConnection(self.broker, f"agent-{time.monotonic_ns()}")))
        self.pending = PendingAlerts(self.stack.enter_context(closing(OutboxStore(self.directory))))
        eve_file = self.stack.enter_context(closing(EveFile(self.directory / "eve.json", 1 << 20)))
        self.outbox = outbox.Outbox(self.pending, eve_file, connection, "site", "pi")
        if should_connect:
            connection.connect_blocking()

    def start_gateway(self):
        self.subscriber = SiteSubscriber(self.broker, "gateway", self.history, GatewayStatus("site"), 60)
        self.stack.enter_context(self.subscriber.connection)

    def put_alerts(self, alerts):
        for alert in alerts:
            self.outbox.put(alert)

    def deliver_until(self, condition):
        wait_until(lambda: self.outbox.deliver_alerts(time.monotonic()) or condition())

    def count_incidents(self):
        return len(self.history.list_incidents().items)


@pytest.fixture
def site(request, tmp_path, monkeypatch):
    monkeypatch.setattr(outbox, "RESEND_INTERVAL_SECONDS", 0.1)
    monkeypatch.setattr(outbox, "MAX_ALERTS_IN_FLIGHT", 10)
    with ExitStack() as stack:
        if getattr(request, "param", None) == "embedded":
            broker = stack.enter_context(serve_broker())
        else:
            port = stack.enter_context(services.run_mosquitto(tmp_path / "broker"))
            broker = BrokerSettings(host="127.0.0.1", port=port)
        yield OutboxSite(tmp_path, stack, broker)


@pytest.mark.parametrize("site", ["mosquitto", "embedded"], indirect=True)
def test_alerts_reach_a_late_gateway_after_a_restart_and_a_siem_once(site):
    site.start_agent()
    site.put_alerts(ALERTS)
    site.deliver_until(lambda: len(site.siem_alerts) == len(ALERTS) and not site.outbox.is_sending)
    assert site.pending.save_changes({})
    site.start_agent()
    site.start_gateway()
    site.deliver_until(lambda: not site.pending)
    assert site.count_incidents() == len(ALERTS)
    site.put_alerts([last_alert := make_alert_payload({"incident": "last"})])
    site.deliver_until(lambda: last_alert in site.siem_alerts and not site.pending)
    assert site.siem_alerts == [*ALERTS, last_alert]
    assert site.pending.save_changes({}) and OutboxStore(site.directory).count_alerts() == (0, 0)


def test_unpublished_alerts_are_sent_first_after_a_restart(site):
    site.start_agent(should_connect=False)
    site.put_alerts(ALERTS[:-1])
    assert site.pending.save_changes({})
    site.start_agent()
    site.put_alerts(ALERTS[-1:])
    site.deliver_until(lambda: len(site.siem_alerts) == len(ALERTS))
    assert site.siem_alerts == ALERTS


def test_alerts_reach_the_history_once_it_is_writable_again(site):
    site.start_gateway()
    site.start_agent()
    site.history.connection.execute("PRAGMA query_only = true")
    site.put_alerts(ALERTS)
    site.deliver_until(lambda: site.subscriber.history_error and len(site.siem_alerts) == len(ALERTS))
    assert len(site.pending) == len(ALERTS)
    site.history.connection.execute("PRAGMA query_only = false")
    site.deliver_until(lambda: not site.pending)
    assert site.count_incidents() == len(ALERTS)


def test_invalid_alert_does_not_block_the_outbox(site):
    site.start_gateway()
    site.start_agent()
    site.put_alerts([b"invalid", b"", ALERTS[0]])
    site.deliver_until(lambda: not site.pending)
    assert site.count_incidents() == 1


def test_alerts_are_delivered_while_the_outbox_cannot_be_written(site):
    (site.directory / "outbox.sqlite").mkdir()
    site.start_agent()
    site.put_alerts(ALERTS)
    assert not site.pending.save_changes({})
    site.start_gateway()
    site.deliver_until(lambda: not site.pending)
    assert site.count_incidents() == len(ALERTS)


def test_damaged_outbox_is_set_aside_and_recreated(tmp_path):
    (tmp_path / "outbox.sqlite").write_bytes(b"damaged" * 1000)
    with closing(OutboxStore(tmp_path)) as store:
        (pending := PendingAlerts(store)).add_alert(ALERTS[0])
        assert pending.save_changes({})
        assert [payload for _, payload in PendingAlerts(store).list_alerts(0, 9)] == ALERTS[:1]
    assert [path.read_bytes() for path in tmp_path.glob("outbox.sqlite.damaged-*Z")] == [b"damaged" * 1000]


def test_alerts_that_were_damaged_while_the_agent_was_stopped_are_counted_once(tmp_path):
    with closing(OutboxStore(tmp_path)) as store:
        pending = PendingAlerts(store)
        for alert in 8 * ALERTS:
            pending.add_alert(alert)
        assert pending.save_changes({})
    os.truncate(store.path, store.path.stat().st_size // 2)
    for _ in range(2):
        with closing(OutboxStore(tmp_path)) as store:
            pending = PendingAlerts(store)
            assert pending.save_changes({})
            assert 0 < pending.record.dropped_count == 8 * len(ALERTS) - len(pending)


def test_damaged_record_is_set_aside_and_the_alerts_are_kept(tmp_path):
    with closing(OutboxStore(tmp_path)) as store:
        (pending := PendingAlerts(store)).add_alert(ALERTS[0])
        pending.save_changes({})
        with closing(sqlite3.connect(store.path)) as database, database:
            database.execute("UPDATE records SET data = substr(data, 2)")
        assert len(PendingAlerts(store)) == 1
    assert json.loads((tmp_path / "outbox.sqlite.damaged-records").read_text())["name"] == "outbox"


@pytest.mark.parametrize(("has_gateway", "expected_count"), [(True, 20), (False, 17)])
@pytest.mark.parametrize("limit_name", ["MAX_STORED_ALERTS", "MAX_UNSAVED_ALERTS"])
def test_overflow_is_counted_across_a_restart(limit_name, has_gateway, expected_count, tmp_path, monkeypatch):
    """Without a gateway that acknowledges alerts, the three that the broker has are not lost."""
    monkeypatch.setattr(pending_alerts, limit_name, 5)
    with closing(OutboxStore(tmp_path)) as store:
        pending = PendingAlerts(store)
        pending.record.has_gateway, pending.record.published_id = has_gateway, pending.last_id + 3
        for alert in ALERTS:
            pending.add_alert(alert)
        assert pending.save_changes({})
        restarted = PendingAlerts(store)
        assert [payload for _, payload in restarted.list_alerts(0, 99)] == ALERTS[-5:]
        assert restarted.record.dropped_count == expected_count
