"""Keeps the outcome of each label that teaches the fleet consistent with the installed model."""

import logging
from collections import Counter
from collections.abc import Iterable

from edge_agent.labeling.label import PURPOSE_FALSE_ALARM, Label, TrainingOutcome
from edge_agent.labeling.label_store import LabelStore
from edge_agent.updater.updater import InstalledModel
from models.training.labels import LabelOutcome, TrainingLabel, is_label_learnt, measure_recall

log = logging.getLogger(__name__)

# Between two of the owner's models. Without a limit, two sites with contradictory labels would open rounds forever.
MAX_RELEARN_ATTEMPTS = 3

_SCHEMA_MISMATCH = (
    "The model lacks this label's class, or reads a column that its rows lack. "
    "Ask the owner to run `blockhfl publish --add-class`, or label newer rows."
)
_CONTRADICTED = (
    "Later rounds undid it repeatedly. Check for a contradictory label at another site, then label it again."
)
_OUTRANKED = (
    "The model flags this traffic again, since an attack label outranks this verdict. It remains an exception at "
    "this site. Ask the site in the incident's provenance to withdraw its label."
)
_NOT_MERGED = (
    "The model has not learnt it by round {round}. The dashboard's Rounds page says why a round was held or an update "
    "excluded. Check the label's class and filters, then label it again."
)


class OutcomeTracker:
    def __init__(self, label_store: LabelStore) -> None:
        self._label_store = label_store
        self._model_cid: str | None = None
        self._evaluated_ids: set[int] = set()  # the labels that have been evaluated with that model
        self._relearn_counts: Counter[int] = Counter()

    def evaluate_labels(self, labels: Iterable[Label], installed: InstalledModel) -> bool:
        """Store the outcomes of `labels` under `installed`, and return whether the agent must open rounds again.

        That is the case if a learnt label is lost, and after the owner publishes a model: it may lack current labels,
        or have removed ones.
        """
        is_new_release = False
        if installed.head.model != self._model_cid:
            self._model_cid, self._evaluated_ids, is_new_release = installed.head.model, set(), installed.is_published
        if is_new_release:
            self._relearn_counts.clear()
        needs_rounds = is_new_release and self._label_store.path.exists()
        for label in labels:
            if label.id not in self._evaluated_ids:
                outcome = self._compute_outcome(label, installed, is_new_release)
                needs_rounds |= outcome.state == "pending" and label.state != "pending"
                self._store_outcome(label, outcome)
                self._evaluated_ids.add(label.id)
        return needs_rounds

    def record_trials(self, outcomes: Iterable[LabelOutcome]) -> None:
        """Reject the pending labels that failed their trial on the agent."""
        reasons = {outcome.label_id: outcome.reason for outcome in outcomes if not outcome.is_accepted}
        for label in self._label_store.list_labels():
            if label.id in reasons and label.state == "pending":
                self._store_outcome(label, TrainingOutcome("rejected", detail=reasons[label.id]))

    def reject_unlearnt(self, labels: Iterable[Label], round_number: int) -> None:
        """Reject `labels`, whose last round was `round_number`, so that they cannot hold later rounds."""
        for label in labels:
            self._store_outcome(label, TrainingOutcome("rejected", detail=_NOT_MERGED.format(round=round_number)))

    def _compute_outcome(self, label: Label, installed: InstalledModel, is_new_release: bool) -> TrainingOutcome:
        model = installed.model
        if (rows := self._label_store.load_label_rows(label, model.schema)) is None:
            return TrainingOutcome("rejected", detail=_SCHEMA_MISMATCH)
        training_label = TrainingLabel(label.id, rows.class_index, rows.features)
        if is_label_learnt(model, training_label):
            round_number = label.outcome.round if label.state == "learnt" else installed.head.round
            return TrainingOutcome("learnt", round_number, round(measure_recall(model, training_label), 4))
        if is_new_release or label.outcome.detail == _SCHEMA_MISMATCH:
            return TrainingOutcome()
        if label.state != "learnt":
            return label.outcome
        self._relearn_counts[label.id] += 1
        # The agent may have missed a rollback, so even a false alarm is tried once more.
        if label.purpose == PURPOSE_FALSE_ALARM and self._relearn_counts[label.id] > 1:
            return TrainingOutcome("rejected", detail=_OUTRANKED)
        if self._relearn_counts[label.id] > MAX_RELEARN_ATTEMPTS:
            return TrainingOutcome("rejected", detail=_CONTRADICTED)
        return TrainingOutcome()

    def _store_outcome(self, label: Label, outcome: TrainingOutcome) -> None:
        if outcome != label.outcome:
            self._label_store.set_outcome(label.id, outcome)
        if outcome.state != label.outcome.state:
            log.info("Label %d is %s. %s", label.id, outcome.state, outcome.detail)
