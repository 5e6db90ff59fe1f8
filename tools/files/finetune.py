"""Applies labelled captures to a model, through the training, screen and merge of a fleet's round."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from edge_agent.detection.column_mapper import ColumnMapper
from edge_agent.labeling.labeler import MAX_ROWS_PER_CLASS
from edge_agent.row_batch import ReservoirSample
from edge_agent.training.label_trainer import LabelTrainer, encode_rule_update, supports_rules
from fog_gateway.rounds.aggregator import RoundAggregator
from models import starter
from models.errors import DataError
from models.model import Model
from models.rows import LabeledRows
from models.schema import Schema, normalize_name
from models.training.labels import LabelOutcome, TrainingLabel, is_label_learnt, measure_recall
from tools.files.extract import split_class_suffix
from tools.files.readers import read_capture_batches

_SENDER = "finetune"
_HARMS_VALIDATION = (
    "Its rules misclassify the validation set, so a gateway excludes them. Label only the attack's flows."
)


@dataclass(frozen=True, eq=False)
class FinetuneResult:
    """`outcomes` has one element for each label, in order."""

    model: Model
    outcomes: tuple[LabelOutcome, ...]


def load_capture_labels(arguments: Sequence[Path], schema: Schema) -> list[TrainingLabel]:
    """Return a label for each `CAPTURE=CLASS`. Raises DataError for an unknown class or a file that is no capture."""
    class_indices = {normalize_name(name): index for index, name in enumerate(schema.classes)}
    labeled_paths = []
    for argument in arguments:
        path, class_name = split_class_suffix(argument)
        if class_name is None:
            raise DataError(f"{argument} is not CAPTURE=CLASS with an existing pcap or pcapng file. Check the path.")
        if normalize_name(class_name) not in class_indices:
            raise DataError(f"The model has no class {class_name!r}. Choose from: {', '.join(schema.classes)}.")
        labeled_paths.append((path, class_indices[normalize_name(class_name)]))
    labels = []
    for index, (path, class_index) in enumerate(labeled_paths):
        sample = ReservoirSample(MAX_ROWS_PER_CLASS)
        for row_batch in read_capture_batches(path, schema):
            sample.add_rows(row_batch)
        if (rows := sample.get_rows()) is None:
            raise DataError(f"{path} contains no packets. Give a capture with traffic in it.")
        labels.append(
            TrainingLabel(index, class_index, ColumnMapper(schema).select_features(rows.columns, rows.values))
        )
    return labels


def finetune_model(model: Model, labels: Sequence[TrainingLabel]) -> FinetuneResult:
    """Train and merge each label in a round of its own, so that the screen excludes a harmful one alone."""
    if not supports_rules(model):
        raise DataError("The paper's CNN cannot learn rules from labels. Train it on the captures with `federate`.")
    validation_set, reasons = _load_validation_set(model.schema), {}
    best_count = RoundAggregator(model, validation_set, 1).score_updates(())
    normal_labels = [label for label in labels if not model.schema.is_attack[label.class_index]]
    attack_labels = [label for label in labels if label not in normal_labels]
    # Normal labels are last, so that they are checked against every attack label.
    for round_number, label in enumerate(attack_labels + normal_labels, start=1):
        # With a secret for each label, the output is reproducible and no rule of the input model is retracted.
        secret = hashlib.sha256(model.to_bytes() + label.x.tobytes()).digest()
        trainer = LabelTrainer(model, labels, lambda: label.x[:0], secret, round_number)  # noqa: B023
        rule_set, reasons[label.id] = trainer.train_label(label)
        if not rule_set:
            continue
        aggregator = RoundAggregator(model, validation_set, 1)
        site_update, _ = aggregator.merge_site_updates({_SENDER: encode_rule_update(model, rule_set)})
        updates = aggregator.screen_inputs(((_SENDER, site_update),)).accepted_updates
        merged_model, best_count = aggregator.select_model(updates, aggregator.score_updates(updates), best_count)
        model = merged_model or model
    outcomes = []
    for label in labels:
        reason = "" if is_label_learnt(model, label) else reasons[label.id] or _HARMS_VALIDATION
        outcomes.append(LabelOutcome(label.id, not reason, measure_recall(model, label), reason))
    return FinetuneResult(Model(model.spec, model.weights.drop_profile()), tuple(outcomes))


def _load_validation_set(schema: Schema) -> LabeledRows:
    """Return the starter's validation set if it fits `schema`, or else the reference rows."""
    rows = starter.load_validation_set()
    if rows.schema.features == schema.features and rows.schema.classes == schema.classes[: len(rows.schema.classes)]:
        return LabeledRows(schema, rows.x, rows.y)
    if not len(rows := starter.load_reference_rows(schema)):
        raise DataError("The model has none of the starter's classes, so no generated rows can validate a label.")
    return rows
