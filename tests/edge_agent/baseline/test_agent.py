"""The conversation baseline in a real agent process."""

import json

import psutil
import pytest

from edge_agent.baseline.store import BaselineStore
from edge_agent.labeling.recent_rows import RecentRowStore
from edge_agent.settings import BaselineSettings
from tests.support.agent_harness import open_agent_harness
from tests.support.command import read_until, run_command
from tests.support.conversations import HMI, LAPTOP, PLC, join_packets, make_connection, make_modbus_request, make_poll
from tests.support.environment import wait_until
from wire.messages import batch

pytestmark = pytest.mark.slow


@pytest.fixture
def harness(tmp_path):
    with open_agent_harness(tmp_path) as harness:
        harness.gateway.publish_round(1)
        yield harness


def publish_packets(harness, hour, packets):
    rows = join_packets(packets, 3600 * hour)
    harness.publish_rows(batch.encode_batch(hour, 0, rows.columns, rows.values, rows.packets))


def read_assets(harness):
    return json.loads(run_command("assets", "--settings", harness.settings_path, "--json"))


def test_agent_learns_by_default_survives_sigkill_and_alerts_once(harness, tmp_path):
    store = BaselineStore(tmp_path / "state")
    with harness.run_agent() as agent:
        for hour in range(1, 75):
            publish_packets(harness, hour, make_poll())
        wait_until(lambda: [asset["learning"] for asset in read_assets(harness)] == [False, False])
        assert not any("numba" in mapping.path for mapping in psutil.Process(agent.pid).memory_maps())
        agent.kill()
        agent.wait()
    assert harness.alerts == []

    intrusion = [*make_connection(LAPTOP, HMI, 22), *make_connection(LAPTOP, PLC, 502)]
    intrusion.append(make_modbus_request(LAPTOP, PLC, 6))
    with harness.run_agent() as agent:
        publish_packets(harness, 75, make_poll() + intrusion)
        assert LAPTOP in read_until(agent, '"new_device"')
        alert = wait_until(lambda: harness.alerts)[0]
        wait_until(lambda: len(store.list_entries(alert["incident"])) == 3)
    assert (alert["class"], alert["summary"]) == (
        "Unknown",
        "10.1.0.66 wrote registers on 10.1.0.5 (Modbus function 6) for the first time, with 1 other new conversation.",
    )

    with harness.run_agent():
        publish_packets(harness, 76, [*intrusion, *make_connection(PLC, HMI, 23)])
        wait_until(lambda: "Telnet" in harness.alerts[-1]["summary"])
    assert len({alert["incident"] for alert in harness.alerts}) == 2
    assert "TCP port 502 (Modbus)" in run_command("assets", "--settings", harness.settings_path)


def test_baseline_label_and_dismissal_apply_until_they_are_removed(harness, tmp_path):
    def run_label(*arguments):
        return run_command("label", "--settings", harness.settings_path, *arguments)

    harness.update_settings(baseline=BaselineSettings(learning_hours=1000))
    with harness.run_agent():
        publish_packets(harness, 1, make_poll() * 60)
        wait_until(lambda: sum(map(len, RecentRowStore(tmp_path / "state").read_time_range(0, 1 << 62))) == 300)
        run_label("clean", "--from", "1970-01-01T00:00Z", "--baseline")
        wait_until(lambda: [asset["learning"] for asset in read_assets(harness)] == [False, False])
        publish_packets(harness, 2, [*make_poll(), make_modbus_request(HMI, PLC, 5)])
        assert wait_until(lambda: harness.alerts)[0]["summary"].startswith("10.1.0.10 wrote coils on 10.1.0.5")
        incident_id = harness.alerts[0]["incident"]
        wait_until(lambda: RecentRowStore(tmp_path / "state").find_incident(incident_id))
        run_label("dismiss", incident_id)
        store = BaselineStore(tmp_path / "state")
        wait_until(lambda: [entry.status for entry in store.list_entries(incident_id)] == ["dismissed"])
        run_label("remove", 2)
        wait_until(lambda: store.list_entries(incident_id) == [])
        run_label("remove", 1)
        wait_until(lambda: [asset["learning"] for asset in read_assets(harness)] == [True, True])
