import subprocess
import sys

import pytest

from edge_agent.labeling.label import TrainingOutcome
from edge_agent.labeling.label_store import LabelStore
from edge_agent.training.privacy_ledger import LEDGER_FILENAME, SYNTHETIC_ROWS_FILENAME, PrivacyLedger
from edge_agent.training.process import TrainingProcess
from edge_agent.training.worker import TrainingJob, train_site_update
from models.errors import DataError
from models.privacy.budget import PrivacyBudget
from models.rows import LabeledRows
from models.training.local_update import train_local_update
from tests.support import fixtures
from tests.support.row_batches import make_row_batch

BUDGET = PrivacyBudget(8, releases=2)


def release_rows(state_directory, row_count, budget=BUDGET):
    return PrivacyLedger(state_directory, budget).release_rows(fixtures.make_rows(row_count)).to_bytes()


def test_unchanged_rows_reuse_their_release(tmp_path):
    assert len({release_rows(tmp_path, 300) for _ in range(3)}) == 1


def test_spent_budget_is_refused_until_it_is_raised(tmp_path):
    assert release_rows(tmp_path, 300) != release_rows(tmp_path, 600)
    for budget in (BUDGET, PrivacyBudget(8, releases=100), PrivacyBudget(1)):
        with pytest.raises(DataError, match=r"privacy budget is spent \(epsilon 8 of"):
            release_rows(tmp_path, 900, budget)
    assert release_rows(tmp_path, 900, PrivacyBudget(12, releases=4))


def test_lost_synthetic_rows_cost_another_release(tmp_path):
    for _ in range(2):
        release_rows(tmp_path, 300)
        (tmp_path / SYNTHETIC_ROWS_FILENAME).write_bytes(b"")
    with pytest.raises(DataError, match="budget is spent"):
        release_rows(tmp_path, 300)


def test_corrupt_ledger_is_not_read_as_an_unspent_budget(tmp_path):
    (tmp_path / LEDGER_FILENAME).write_text("{")
    with pytest.raises(DataError, match="spent privacy budget is unknown"):
        release_rows(tmp_path, 300)


def test_no_rows_are_returned_if_the_ledger_cannot_be_written(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("edge_agent.training.privacy_ledger.write_record", raise_disk_full)
    for _ in range(2):
        with pytest.raises(OSError, match="No space"):
            release_rows(tmp_path, 300)


@pytest.mark.slow
def test_update_depends_only_on_the_release_and_the_budget_survives_sigkill(tmp_path):
    rows_path, model = tmp_path / "rows", fixtures.GENESIS_MODEL
    job = TrainingJob(model.to_bytes(), tmp_path, rows_path, 0, 1, "numba", PrivacyBudget(4, releases=1))

    def run_job_and_kill(row_count):
        rows_path.write_bytes(fixtures.make_rows(row_count).to_bytes())
        process = TrainingProcess()
        try:
            return process.run_job(job)
        finally:
            process.close()  # sends SIGKILL

    update = run_job_and_kill(300).update
    synthetic_rows = LabeledRows.from_bytes((tmp_path / SYNTHETIC_ROWS_FILENAME).read_bytes())
    assert update == train_local_update(model, synthetic_rows, 0, 1)[0]
    with pytest.raises(DataError, match="uploads no more updates"):
        run_job_and_kill(301)


def test_label_outcome_changes_no_update_and_costs_no_release(tmp_path):
    label_store, hosts = LabelStore(tmp_path), [("10.0.0.1", "10.0.0.2")] * 200
    labels = [label_store.add_labels(name, {name: [make_row_batch(name, hosts)]})[0] for name in ("Scan", "Flood")]
    job = TrainingJob(fixtures.GENESIS_MODEL.to_bytes(), tmp_path, None, 0, 1, "numba", PrivacyBudget(8, releases=1))
    update = train_site_update(job).update
    for label in labels:
        label_store.set_outcome(label.id, TrainingOutcome("rejected"))
        assert train_site_update(job).update == update != b""


def test_detecting_agent_does_not_import_opendp():
    code = "import sys, edge_agent.service; sys.exit('opendp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
