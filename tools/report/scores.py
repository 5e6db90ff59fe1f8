"""Evaluation of a model on test rows, and selection of the rows unseen in training."""

from collections.abc import Iterable, Iterator

import numpy as np

from models import encoding, metrics
from models.arrays import AnyArray
from models.model import Model
from models.rows import LabeledRows
from models.training.backends import predict_probabilities
from tools.report.curves import DetectionCurves, compute_curves
from tools.report.run_report import MetricsSummary

_CHUNK_ROWS = 16_384


def evaluate_model(model: Model, rows: LabeledRows) -> metrics.ClassificationMetrics:
    predicted = predict_probabilities(model, rows.x).argmax(axis=1)
    confusion = metrics.compute_confusion_matrix(rows.y, predicted, len(model.schema.classes))
    return metrics.compute_metrics(confusion, model.schema)


def compute_metrics_summary(model: Model, rows: LabeledRows) -> MetricsSummary | None:
    return MetricsSummary.from_metrics(evaluate_model(model, rows)) if len(rows) else None


def evaluate_curves(model: Model, rows: LabeledRows) -> DetectionCurves | None:
    return compute_curves(predict_probabilities(model, rows.x), rows.y, model.schema.is_attack) if len(rows) else None


def select_unseen_rows(model: Model, test_rows: LabeledRows, training_sets: Iterable[LabeledRows]) -> LabeledRows:
    return test_rows.select_rows(mask_unseen_rows(model, test_rows, training_sets))


def mask_unseen_rows(model: Model, test_rows: LabeledRows, training_sets: Iterable[LabeledRows]) -> AnyArray:
    """Return the mask of the `test_rows` whose encoded input occurs in none of `training_sets`, regardless of class."""
    inputs = list(_encode_inputs(model, test_rows))
    unseen_inputs = set(inputs)
    for rows in training_sets:
        unseen_inputs.difference_update(_encode_inputs(model, rows))
    return np.array([row in unseen_inputs for row in inputs], np.bool_)


def _encode_inputs(model: Model, rows: LabeledRows) -> Iterator[bytes]:
    uses_min_max = model.spec.recipe.network != "buckets"
    for start in range(0, len(rows), _CHUNK_ROWS):
        x = rows.x[start : start + _CHUNK_ROWS]
        if uses_min_max:
            yield from map(np.ndarray.tobytes, encoding.scale_min_max(x, *model.spec.feature_bounds))
        else:
            yield from map(np.ndarray.tobytes, encoding.encode_buckets(model.schema, x))
