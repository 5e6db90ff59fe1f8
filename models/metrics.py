"""Classification metrics. Each is a fraction derived from the confusion matrix."""

import numpy as np
from msgspec import Struct

from models.arrays import AnyArray, CountArray
from models.schema import Schema


class ClassMetrics(Struct, frozen=True):
    """A ratio whose denominator is zero is 0, as in scikit-learn."""

    rows: int
    precision: float
    recall: float
    f1: float


class ClassificationMetrics(Struct, frozen=True):
    """Macro metrics are means over the classes that have rows."""

    rows: int
    accuracy: float
    macro_f1: float
    macro_precision: float
    macro_recall: float
    false_alarm_rate: float | None  # normal rows predicted as any attack; None without normal rows
    detection_rate: float | None  # attack rows predicted as any attack; None without attack rows
    per_class: dict[str, ClassMetrics]
    confusion: list[list[int]]  # true class by predicted class, in the schema's order


def compute_confusion_matrix(y: AnyArray, predicted: AnyArray, class_count: int) -> CountArray:
    """Return row counts indexed by true and predicted class. Matrices of separate chunks can be summed."""
    flat_indices = y.astype(np.intp) * class_count + predicted.astype(np.intp)
    return np.bincount(flat_indices, minlength=class_count * class_count).reshape(class_count, class_count)


def compute_metrics(confusion_matrix: CountArray, schema: Schema) -> ClassificationMetrics:
    correct = confusion_matrix.diagonal()
    support, predicted = confusion_matrix.sum(axis=1), confusion_matrix.sum(axis=0)
    precision = correct / np.maximum(predicted, 1)
    recall = correct / np.maximum(support, 1)
    f1 = 2 * correct / np.maximum(support + predicted, 1)
    is_attack = np.array(schema.is_attack)

    def compute_macro_mean(values: AnyArray) -> float:
        return float(values[support > 0].mean()) if support.any() else 0.0

    def compute_alert_rate(class_mask: AnyArray) -> float | None:
        row_count = support[class_mask].sum()
        return float(confusion_matrix[class_mask][:, is_attack].sum() / row_count) if row_count else None

    return ClassificationMetrics(
        rows=int(support.sum()),
        accuracy=float(correct.sum() / max(int(support.sum()), 1)),
        macro_f1=compute_macro_mean(f1),
        macro_precision=compute_macro_mean(precision),
        macro_recall=compute_macro_mean(recall),
        false_alarm_rate=compute_alert_rate(~is_attack),
        detection_rate=compute_alert_rate(is_attack),
        per_class={
            name: ClassMetrics(int(support[i]), float(precision[i]), float(recall[i]), float(f1[i]))
            for i, name in enumerate(schema.classes)
        },
        confusion=confusion_matrix.tolist(),
    )
