"""An agent's inventory publisher and a gateway's receiver, joined by a link that may lose or repeat messages."""

import random
from contextlib import closing

import msgspec
import pytest

from edge_agent.baseline import inventory_publisher
from edge_agent.baseline.inventory import list_assets
from edge_agent.baseline.inventory_publisher import IDLE_CHECK_INTERVAL_SECONDS, InventoryPublisher
from fog_gateway.site.history import asset_updates
from fog_gateway.site.history.database import HistoryDatabase
from fog_gateway.site.ingest.inventory_receiver import InventoryReceiver
from tests.support.conversations import HMI, LAPTOP, PLC, BaselineDriver, make_connection, make_poll
from tests.support.site_api import make_device_report
from wire.errors import WireError
from wire.messages.inventory import InventoryUpdate


class InventoryLink:
    def __init__(self, history):
        self.history, self.driver, self.now = history, BaselineDriver(), 0
        self.get_copy_count = lambda: 1  # of each message that arrives
        self.updates = []
        self.restart_agent()

    def restart_agent(self):
        self.publisher = InventoryPublisher(self._deliver_update)

    def _deliver_update(self, payload):
        self.updates.append(msgspec.json.decode(payload, type=InventoryUpdate))
        for _ in range(self.get_copy_count()):
            InventoryReceiver(self.history.assets, "site", self._deliver_ack).handle_message("pi", payload)

    def _deliver_ack(self, _, payload):
        if self.get_copy_count():
            self.publisher.handle_ack(payload)

    def run_steps(self, count, interval_seconds=1):
        baseline = self.driver.baseline
        for _ in range(count):
            self.now += interval_seconds
            self.publisher.record_changes(baseline)
            baseline.devices.changed_ids.clear()
            baseline.conversations.changed_keys.clear()
            self.publisher.publish_due_update(baseline, self.now)

    def assert_replicated(self):
        def describe(assets):
            fields = ("mac", "addresses", "services_offered", "services_used", "learning")
            return sorted([getattr(asset, field) for field in fields] for asset in assets)

        expected = describe(list_assets(self.driver.baseline))
        assert describe(self.history.assets.list_assets(limit=500).items) == expected != []


@pytest.fixture
def link(tmp_path):
    with closing(HistoryDatabase(tmp_path / "history.sqlite")) as history:
        yield InventoryLink(history)


def test_only_changes_are_sent_and_an_idle_agent_causes_no_write(link):
    link.driver.learn_packets(*make_poll())
    link.run_steps(3)
    link.driver.send_packets(*make_connection(LAPTOP, PLC, 22))
    link.run_steps(3)
    link.assert_replicated()
    assert [[report.id[:2] for report in update.conversations] for update in link.updates] == [
        [(HMI, PLC), (HMI, PLC)],
        [(LAPTOP, PLC)],
    ]
    link.run_steps(1, IDLE_CHECK_INTERVAL_SECONDS)
    change_count = link.history.connection.total_changes
    link.run_steps(5, IDLE_CHECK_INTERVAL_SECONDS)
    assert (len(link.updates), link.history.connection.total_changes) == (8, change_count)


@pytest.mark.parametrize("seed", range(3))
def test_copy_converges_after_losses_removals_and_restarts(link, seed, monkeypatch):
    monkeypatch.setattr(inventory_publisher, "MAX_UPDATE_DEVICES", 3)
    monkeypatch.setattr(inventory_publisher, "MAX_UPDATE_CONVERSATIONS", 4)
    rng, conversations = random.Random(seed), link.driver.baseline.conversations
    link.get_copy_count = lambda: rng.choice([0, 1, 1, 2])
    for _ in range(40):
        client, server = (f"10.1.0.{number}" for number in rng.sample(range(2, 20), 2))
        link.driver.send_packets(*make_connection(client, server, rng.choice([22, 80])), delay_seconds=60)
        if (choice := rng.random()) < 0.2:
            conversations.remove_entry(rng.choice(list(conversations.entries)))
        if choice < 0.05:
            link.restart_agent()
        elif choice > 0.95:
            with link.history.open_transaction() as connection:
                asset_updates.remove_agent(connection, "pi")
        link.run_steps(2, 10)
    link.run_steps(150, IDLE_CHECK_INTERVAL_SECONDS)
    link.assert_replicated()
    assert max(len(update.conversations) for update in link.updates) == 4


def test_inventory_above_the_limit_is_refused_and_the_stored_one_is_kept(link, monkeypatch):
    monkeypatch.setattr(asset_updates, "MAX_DEVICES", 1)
    devices = tuple(make_device_report(f"10.0.0.{number}") for number in range(3))
    assert link.history.assets.apply_update("pi", InventoryUpdate("first", 0, devices[:2]))
    with pytest.raises(WireError, match="exceeds 1 devices"):
        link.history.assets.apply_update("pi", InventoryUpdate("first", 1, devices[2:]))
    assert link.history.assets.count_assets() == 2
