"""The scheduler's rounds and label outcomes, with a scripted training process and gateway."""

from types import SimpleNamespace

import pytest

from edge_agent.labeling.label import PURPOSE_CLEAN, PURPOSE_DISMISSED, PURPOSE_FALSE_ALARM
from edge_agent.labeling.label_store import LabelStore
from edge_agent.settings import TrainingSettings
from edge_agent.training.outcome_tracker import MAX_RELEARN_ATTEMPTS
from edge_agent.training.scheduler import TrainingRequest, TrainingScheduler
from edge_agent.training.worker import TrainingJobResult
from edge_agent.updater.updater import InstalledModel
from models.errors import DataError
from models.model import Model
from models.training.labels import LabelOutcome
from tests.support import fixtures
from tests.support.agent_harness import make_head, make_model_bytes
from tests.support.row_batches import make_row_batch


class SchedulerHarness:
    def __init__(self, directory):
        self.label_store, self.result, self.submitted_rounds = LabelStore(directory), TrainingJobResult(b"update"), []
        settings = SimpleNamespace(name="pi", state=directory, training=TrainingSettings())
        self._scheduler = TrainingScheduler(settings, self, self)

    def run_job(self, _job):
        return self.result

    def submit_update(self, round_number, _parent, _update):
        self.submitted_rounds.append(round_number)

    def add_label(self, class_name="Scan", *purpose):
        rows = make_row_batch("Scan", [("10.0.0.1", "10.0.0.2")] * 5)
        self.label_store.add_labels(class_name, {class_name: [rows]}, *purpose)

    def install_round(self, round_number, detects_scans, is_published=False):
        """Install a model, and return whether the scheduler opens the next round."""
        model = Model.from_bytes(make_model_bytes(round_number))
        if not detects_scans:
            update = model.weights * 0
            update.tensors["output_bias"][0] = 1000
            model = model.apply_update(update)
        parent = InstalledModel(make_head(round_number, model.to_bytes()), model, is_published)
        self.submitted_rounds.clear()
        self._scheduler._update_outcomes(parent)
        self._scheduler._handle_request(TrainingRequest(parent, is_round_open=False))
        return self.submitted_rounds == [round_number + 1]

    @property
    def outcome(self):
        return self.label_store.list_labels()[0].outcome


@pytest.fixture
def harness(tmp_path):
    return SchedulerHarness(tmp_path)


@pytest.mark.parametrize("purpose", [PURPOSE_DISMISSED, PURPOSE_CLEAN])
def test_local_label_opens_no_round(harness, purpose):
    harness.add_label("Normal", purpose)
    assert not harness.install_round(0, detects_scans=True, is_published=True)


def test_label_is_learnt_again_after_a_rollback_and_retracted_after_its_removal(harness):
    harness.add_label()
    assert harness.install_round(0, False) and harness.outcome.state == "pending"
    harness.install_round(1, True)
    assert not harness.install_round(3, True)
    assert (harness.outcome.state, harness.outcome.round, harness.outcome.recall) == ("learnt", 1, 1)
    assert harness.install_round(4, False, is_published=True) and harness.outcome.state == "pending"
    assert not harness.install_round(7, True) and harness.outcome.round == 7
    harness.label_store.remove_label(1)
    assert harness.install_round(7, True)
    assert not harness.install_round(10, False)
    assert harness.install_round(11, True, is_published=True)  # The owner restored a model with the removed label.


def test_label_that_its_rounds_did_not_teach_is_rejected_and_no_longer_trained_on(harness):
    harness.add_label()
    assert [harness.install_round(round_number, False) for round_number in range(4)] == [True, True, True, False]
    assert harness.outcome.state == "rejected" and "by round 3" in harness.outcome.detail
    assert harness.label_store.load_fleet_labels(fixtures.SCHEMA) == []
    assert harness.install_round(4, False, is_published=True) and harness.outcome.state == "pending"


def test_label_whose_rounds_passed_without_an_update_opens_more(harness):
    harness.add_label()
    harness.result = TrainingJobResult()
    harness.install_round(0, False)
    harness.result = TrainingJobResult(b"update")
    assert harness.install_round(9, False) and harness.outcome.state == "pending"


def test_training_error_is_kept_until_training_succeeds(harness, monkeypatch):
    def raise_data_error(_job):
        raise DataError("The privacy ledger is corrupt.")

    harness.add_label()
    monkeypatch.setattr("edge_agent.training.scheduler.RETRY_DELAY_SECONDS", 0)
    monkeypatch.setattr("edge_agent.training.scheduler.TrainingProcess", lambda: harness)
    harness.run_job, harness.close = raise_data_error, lambda: None
    assert not harness.install_round(0, False)
    assert harness._scheduler.training_error == "The privacy ledger is corrupt."
    del harness.run_job
    assert harness.install_round(0, False) and harness._scheduler.training_error is None


def test_failed_trial_rejects_the_label_with_its_reason(harness):
    harness.add_label()
    harness.result = TrainingJobResult(outcomes=(LabelOutcome(1, False, 0, "Label more rows."),))
    assert not harness.install_round(0, False)
    assert (harness.outcome.state, harness.outcome.detail) == ("rejected", "Label more rows.")


def test_label_of_a_class_that_the_model_lacks_is_rejected(harness):
    harness.add_label("Worm")
    harness.install_round(0, False)
    assert "--add-class" in harness.outcome.detail


@pytest.mark.parametrize(
    ("label", "attempt_count"), [(("Scan",), MAX_RELEARN_ATTEMPTS), (("Normal", PURPOSE_FALSE_ALARM), 1)]
)
def test_lost_label_opens_rounds_a_bounded_number_of_times(harness, label, attempt_count):
    harness.add_label(*label)
    is_attack, opened_rounds = label[0] == "Scan", []
    for round_number in range(0, 10 * (attempt_count + 1), 10):
        harness.install_round(round_number, is_attack)
        opened_rounds.append(harness.install_round(round_number + 5, not is_attack))
    assert opened_rounds == [True] * attempt_count + [False]
    assert harness.outcome.state == "rejected"
