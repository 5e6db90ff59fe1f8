import msgspec
import numpy as np
from pytest import approx

from models.metrics import ClassMetrics, compute_confusion_matrix, compute_metrics
from models.schema import Feature, Schema

SCHEMA = Schema((Feature("a"),), ("Normal", "DDoS", "Scan", "Unseen"), ("Normal",))
LABELS = np.array([0, 0, 0, 0, 0, 1, 1, 1, 2, 2])
PREDICTIONS = np.array([0, 0, 0, 0, 3, 1, 1, 2, 2, 0])


def test_metrics_match_precomputed_values():
    result = compute_metrics(compute_confusion_matrix(LABELS, PREDICTIONS, 4), SCHEMA)
    assert result.confusion == [[4, 0, 0, 1], [0, 2, 1, 0], [1, 0, 1, 0], [0, 0, 0, 0]]
    assert (result.rows, result.accuracy, result.false_alarm_rate, result.detection_rate) == (10, 0.7, 0.2, 0.8)
    assert result.per_class["DDoS"] == ClassMetrics(3, 1.0, 2 / 3, 0.8)
    assert result.per_class["Unseen"] == ClassMetrics(0, 0, 0, 0)
    assert result.macro_f1 == approx((0.8 + 0.8 + 0.5) / 3)
    assert result.macro_precision == approx((0.8 + 1 + 0.5) / 3)
    assert result.macro_recall == approx((0.8 + 2 / 3 + 0.5) / 3)
    assert msgspec.json.decode(msgspec.json.encode(result), type=type(result)) == result


def test_confusion_matrices_of_chunks_sum_to_the_total():
    assert (
        compute_confusion_matrix(LABELS[:3], PREDICTIONS[:3], 4)
        + compute_confusion_matrix(LABELS[3:], PREDICTIONS[3:], 4)
        == compute_confusion_matrix(LABELS, PREDICTIONS, 4)
    ).all()


def test_rates_without_rows_are_undefined():
    assert compute_metrics(compute_confusion_matrix(LABELS[:5], PREDICTIONS[:5], 4), SCHEMA).detection_rate is None
    assert compute_metrics(compute_confusion_matrix(LABELS[5:], PREDICTIONS[5:], 4), SCHEMA).false_alarm_rate is None
    assert compute_metrics(compute_confusion_matrix(LABELS[:0], PREDICTIONS[:0], 4), SCHEMA).macro_f1 == 0
