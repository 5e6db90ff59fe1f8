"""ROC and precision-recall curves for attack against normal, from a model's class probabilities."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from models.arrays import AnyArray

# Every curve is sampled at these values, so its size is bounded and the curves of several runs can be averaged.
FALSE_ALARM_RATES: tuple[float, ...] = (0.0, *np.logspace(-5, 0, 101).tolist())
RECALLS: tuple[float, ...] = tuple((np.arange(101) / 100).tolist())


class DetectionCurves(Struct, frozen=True):
    """The two areas are computed from every threshold, not from the sampled curves."""

    roc_auc: float
    average_precision: float
    detection_rates: list[float]  # at FALSE_ALARM_RATES
    precisions: list[float]  # at RECALLS


def compute_curves(probabilities: AnyArray, y: AnyArray, is_attack: Sequence[bool]) -> DetectionCurves | None:
    """Return the curves of the attack classes' total probability, or None unless `y` has normal and attack rows."""
    class_mask = np.array(is_attack)
    row_mask = class_mask[y]
    if row_mask.all() or not row_mask.any():
        return None
    # Normalized in float64, since a float32 sum rounds all confident rows to 1.
    scores = probabilities[:, class_mask].sum(axis=1, dtype=np.float64) / probabilities.sum(axis=1, dtype=np.float64)
    _, threshold_indices = np.unique(-scores, return_inverse=True)
    true_positives = np.bincount(threshold_indices, row_mask).cumsum()
    false_positives = np.bincount(threshold_indices, ~row_mask).cumsum()
    recalls, precisions = true_positives / true_positives[-1], true_positives / (true_positives + false_positives)
    roc_x, roc_y = np.r_[0, false_positives / false_positives[-1]], np.r_[0, recalls]
    return DetectionCurves(
        float(np.trapezoid(roc_y, roc_x)),
        float(np.diff(roc_y) @ precisions),
        np.interp(FALSE_ALARM_RATES, roc_x, roc_y).tolist(),
        precisions[np.searchsorted(recalls, RECALLS)].tolist(),
    )
