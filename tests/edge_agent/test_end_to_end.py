"""A real agent on Mosquitto, through outages, overload and an operator's labels."""

import json

import numpy as np
import psutil
import pytest

from edge_agent.labeling.label_store import LabelStore
from edge_agent.labeling.recent_rows import RecentRowStore
from edge_agent.row_batch import RowBatch
from tests.support import fixtures
from tests.support.agent_harness import open_agent_harness
from tests.support.command import run_command, run_failing_command, write_csv
from tests.support.environment import wait_until
from tests.support.row_batches import make_row_batch
from tests.support.stored_labels import load_training_rows
from wire.messages import batch

pytestmark = pytest.mark.slow

PAIR = ("10.0.0.1", "10.0.0.2")


@pytest.fixture
def harness(tmp_path):
    with open_agent_harness(tmp_path) as harness:
        harness.gateway.publish_round(1)
        yield harness


def publish_batch(harness, rows, stream_id):
    harness.publish_rows(batch.encode_batch(stream_id, 0, rows.columns, rows.values, rows.packets))


def read_eve_file(harness):
    path = harness.directory / "state" / "eve.json"
    return [json.loads(line)["blockhfl"] for line in path.read_text().splitlines(True) if line[-1] == "\n"]


def test_stored_alerts_survive_a_restart_of_broker_and_agent(harness):
    with harness.run_agent():
        for index in range(20):
            publish_batch(harness, make_row_batch("Scan", [(f"10.1.0.{index + 1}", f"10.2.0.{index + 1}")] * 3), index)
        wait_until(lambda: len(harness.alerts) == 20)
        harness.broker_stack.close()
    # The shutdown ended the incidents while the broker was down.
    assert [alert["state"] for alert in read_eve_file(harness)] == ["new"] * 20 + ["end"] * 20
    harness.start_broker(harness.broker.port)
    with harness.run_agent():
        wait_until(lambda: all(alert in harness.alerts for alert in read_eve_file(harness)))
        harness.broker_stack.close()
        harness.start_broker(harness.broker.port)
        wait_until(lambda: harness.mqtt.is_connected)
        publish_batch(harness, make_row_batch("Flood", [PAIR] * 3), 99)
        wait_until(lambda: harness.alerts[-1]["class"] == "Flood")


def test_overload_drops_are_counted_and_memory_is_bounded(tmp_path):
    """The first phase has no model, so the queue overflows on any machine. The second scores at full load."""
    rows, batch_count = np.ones((100_000, 3), np.float32), 270  # ten times the row queue's capacity
    with open_agent_harness(tmp_path) as harness, harness.run_agent() as agent:
        initial_rss = psutil.Process(agent.pid).memory_info().rss
        for index in range(batch_count):
            harness.publish_rows(batch.encode_batch(1, index * len(rows), fixtures.SCHEMA.feature_names, rows))
        wait_until(lambda: harness.status.get("dropped", 0) >= (batch_count - 27) * len(rows))
        assert psutil.Process(agent.pid).memory_info().rss - initial_rss < 80 << 20
        harness.gateway.publish_round(1)
        wait_until(lambda: harness.status["scored"])
        for index in range(batch_count, 2 * batch_count):
            harness.publish_rows(batch.encode_batch(1, index * len(rows), fixtures.SCHEMA.feature_names, rows))
        wait_until(lambda: harness.status["scored"] + harness.status["dropped"] == 2 * batch_count * len(rows))


def test_label_command_labels_incidents_periods_and_files(harness, tmp_path):
    def run_label(*arguments, run=run_command):
        return run("label", "--settings", harness.settings_path, *arguments)

    with harness.run_agent():
        publish_batch(harness, make_row_batch("Scan", [PAIR] * 5), 1)
        publish_batch(
            harness, make_row_batch("Normal", [PAIR] * 7 + [("10.0.0.9", "10.0.0.2")] * 4, start_seconds=2000), 2
        )
        incident = wait_until(lambda: harness.alerts)[0]["incident"]
        harness.wait_until_scored(16)
    labels = LabelStore(tmp_path / "state")
    assert labels.list_labels() == []  # Predictions are not stored as labels.

    assert "5 rows of Scan" in run_label("confirm", incident)
    assert "5 rows of Flood" in run_label("correct", incident, "flood")
    assert "5 rows of Normal (dismissed)" in run_label("dismiss", incident)
    period = ["--from", "1970-01-01T00:33:20Z", "--to", "1970-01-01T00:34:00Z"]
    assert "7 rows of Normal" in run_label("clean", *period, "--source", "10.0.0.0/29")
    assert "4 rows of Flood" in run_label("missed", "Flood", *period, "--source", "10.0.0.9")
    assert run_label("import", write_csv(tmp_path / "rows.csv", fixtures.make_rows(9))).count("3 rows of") == 3
    assert load_training_rows(labels, fixtures.SCHEMA)[0].count_rows_by_class().tolist() == [10, 7, 3]  # no dismissal
    run_label("remove", labels.list_labels()[0].id)
    assert len(run_label("list").splitlines()) == 5

    assert "no incident" in run_label("dismiss", "0000", run=run_failing_command)
    assert "Choose from: Normal, Flood, Scan" in run_label("correct", incident, "Worm", run=run_failing_command)
    assert "No rows match" in run_label("clean", "--from", "1h", run=run_failing_command)
    assert "Specify the attack's packets" in run_label("missed", "Flood", *period, run=run_failing_command)


def test_unknown_alert_requires_a_baseline_label(harness, tmp_path):
    def publish_normal_rows(stream_id, size_factor):
        rows = make_row_batch("Normal", [PAIR] * 300, start_seconds=1000 + stream_id)
        publish_batch(
            harness, RowBatch(rows.columns, rows.values * np.float32([size_factor, 1, 1]), rows.packets), stream_id
        )

    with harness.run_agent():
        publish_normal_rows(1, size_factor=1)
        wait_until(lambda: sum(map(len, RecentRowStore(tmp_path / "state").read_time_range(0, 1 << 62))) == 300)
        run_command("label", "--settings", harness.settings_path, "clean", "--from", "1970-01-01T00:00Z", "--baseline")
        wait_until(lambda: harness.status["baseline"])
        publish_normal_rows(2, size_factor=1)
        harness.wait_until_scored(600)
        assert harness.alerts == []
        publish_normal_rows(3, size_factor=1e6)
        (alert,) = wait_until(lambda: harness.alerts)
        assert (alert["class"], alert["count"], alert["top_features"][0]["name"]) == ("Unknown", 300, "size")
