from contextlib import closing
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np

from edge_agent.alerts.eve_file import EveFile
from edge_agent.alerts.outbox import Outbox
from edge_agent.alerts.outbox_store import OutboxStore
from edge_agent.alerts.pending_alerts import PendingAlerts
from edge_agent.alerts.suppressor import AlertSuppressor
from edge_agent.detection import baseline_monitor
from edge_agent.detection.checkpoint import load_checkpoint
from edge_agent.detection.delivery_worker import DeliveryWorker
from edge_agent.detection.row_queue import RowQueue
from edge_agent.detection.row_scorer import RowScorer
from edge_agent.row_batch import RowBatch
from edge_agent.settings import BaselineSettings
from fog_gateway.site.ingest.loss_ledger import LossLedger
from wire.messages.status import StatusMessage


def create_agent(store):
    """Return the delivery worker, the scorer and the outbox of an agent that has no broker."""
    directory, connection, queue = store.path.parent, Mock(is_connected=False), RowQueue()
    settings = SimpleNamespace(
        name="pi",
        gateway=SimpleNamespace(name="site"),
        state=directory,
        recent_megabytes=1,
        baseline=BaselineSettings(),
    )
    restored = load_checkpoint(store)
    outbox = Outbox(PendingAlerts(store), EveFile(directory / "eve.json", 1 << 20), connection, "site", "pi")
    scorer = RowScorer(settings, queue, outbox, AlertSuppressor())
    return DeliveryWorker(restored, queue, scorer, outbox, connection, "site"), scorer, outbox


def test_rows_that_the_baseline_skips_reach_the_loss_ledger_across_a_restart(tmp_path, monkeypatch):
    monkeypatch.setattr(baseline_monitor, "MAX_QUEUED_BYTES", 0)
    ledger, rows = LossLedger(None), RowBatch.from_values(("size",), np.zeros((5, 1), np.float32), 0)
    for expected_count in (10, 20):
        with closing(OutboxStore(tmp_path)) as store:
            worker, scorer, _ = create_agent(store)
            for _ in range(3):  # Only the first batch fits in the queue.
                scorer.baseline_monitor.enqueue_rows(Mock(), "door", rows, Mock(row_indices=()))
            worker.request_stop()
            worker.run()
            ledger.record_status("pi", StatusMessage(True, delivery=worker.get_status()))
        assert [losses.rows_unchecked for losses in ledger.list_losses()] == [expected_count]


def test_alert_is_in_the_eve_file_before_its_checkpoint(tmp_path, monkeypatch):
    with closing(OutboxStore(tmp_path)) as store:
        worker, scorer, outbox = create_agent(store)
        eve_path, contents_at_commit = tmp_path / "eve.json", []
        eve_path.touch()
        monkeypatch.setattr(scorer, "publish_deferred_reports", lambda: outbox.put(b"{}"))
        monkeypatch.setattr(store, "commit_changes", lambda *_: contents_at_commit.append(eve_path.read_text()) or 0)
        worker.request_stop()
        worker.run()
    assert contents_at_commit[0] == "{}\n"
