"""The validation screen, which finds updates that increase the validation loss of an aggregate.

The criterion is an update's effect on the loss, not its distance from other updates: the only honest agent with a
rare attack class is the most distant. n updates need at most 2n + 1 loss evaluations.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from models.aggregation.bucket_mean import BucketSums
from models.aggregation.merge import get_merge_weight
from models.aggregation.validation import encode_validation_set
from models.arrays import AnyArray
from models.model import Model, ModelSpec
from models.recipe import Recipe
from models.rows import LabeledRows
from models.weights import Weights

# Losses are integers in millionths, so that a manifest can record them.
MAX_LOSS = 1_000_000
MAX_VALIDATION_ROWS_PER_CLASS = 1024
# The weight of the loss from predicting a class that is missing from the validation set. A site may be training that
# class, and the validation set then measures only the cost.
UNSEEN_CLASS_PENALTY = 0.25

BACKTRACKING_SCALES = (0.5, 0.25)

_PROBABILITY_EPSILON = 1e-9  # keeps probability ratios from underflowing, where CPUs differ

LossFunction = Callable[[Weights], int]
ScreenExclusionReason = Literal["harms-parent", "harms-merge"]


class BrierLoss:
    """Half the Brier score on the validation set. It is continuous, so results agree closely between CPUs.

    Classes are weighted by their priors, as in training. Upweighting rare classes would exclude the honest updates
    that correct false alarms.
    """

    def __init__(self, validation: LabeledRows, spec: ModelSpec) -> None:
        class_counts = validation.count_rows_by_class()
        max_rows = MAX_VALIDATION_ROWS_PER_CLASS
        indices_by_class = [np.flatnonzero(validation.y == label)[:max_rows] for label in range(len(class_counts))]
        self._is_class_present = class_counts > 0
        self._validation_set = encode_validation_set(validation.select_rows(np.concatenate(indices_by_class)), spec)
        target_weights = self._validation_set.class_counts * (class_counts / class_counts.clip(1, max_rows))
        self._target_weights = target_weights / target_weights.sum()  # indexed by unique row and class
        self._row_weights = self._target_weights.sum(axis=1)

    def compute_loss(self, weights: Weights) -> int:
        probabilities = self._validation_set.predict_with_weights(weights).astype(np.float64)
        loss = self._compute_brier_score(probabilities)
        if not self._is_class_present.all():
            masked = (probabilities + _PROBABILITY_EPSILON) * self._is_class_present
            masked_loss = self._compute_brier_score(masked / masked.sum(axis=1, keepdims=True))
            loss += (1 - UNSEEN_CLASS_PENALTY) * (masked_loss - loss)
        return round(MAX_LOSS * loss) if np.isfinite(loss) else MAX_LOSS

    def _compute_brier_score(self, probabilities: AnyArray) -> float:
        """A row's squared error is sum(p ** 2) - 2 * p[label] + 1."""
        squared_sum = np.einsum("l,l->", np.einsum("lc,lc->l", probabilities, probabilities), self._row_weights)
        return float(squared_sum - 2 * np.einsum("lc,lc->", probabilities, self._target_weights) + 1) / 2


@dataclass(frozen=True, eq=False)
class _RunningMean:
    """A weighted mean of updates, to which one update can be added in constant time."""

    update: Weights
    weight: float
    bucket_sums: BucketSums | None  # if the recipe merges by bucket

    @classmethod
    def from_update(cls, update: Weights, recipe: Recipe) -> _RunningMean:
        bucket_sums = BucketSums.from_update(update) if recipe.merges_by_bucket else None
        return cls(update.drop_profile(), get_merge_weight(update, recipe), bucket_sums)

    def add_mean(self, other: _RunningMean) -> tuple[_RunningMean, float]:
        """Return the combined mean, and the fraction of its weight that `other` contributes."""
        weight = self.weight + other.weight
        fraction = other.weight / weight if weight else 1.0
        update, bucket_sums = self.update * (1 - fraction) + other.update * fraction, other.bucket_sums
        if bucket_sums and self.bucket_sums:
            bucket_sums = self.bucket_sums + bucket_sums
            update = bucket_sums.replace_embedding(update)
        return _RunningMean(update, weight, bucket_sums), fraction


def find_harmful_updates(
    updates: Sequence[Weights], parent: Model, loss_function: LossFunction
) -> dict[int, ScreenExclusionReason]:
    """Return the exclusion reason by index in `updates`. Deterministic for a deterministic `loss_function`.

    An update that alone raises the loss by at most the margin is accepted. The others are suspects, and are added to
    the mean one at a time in order of loss, so that colluding updates cannot mask each other. Each may raise the loss
    by the margin times its weight fraction, so that many honest updates cannot mask it either.
    """
    recipe = parent.spec.recipe
    if recipe.screen_margin is None or not updates:
        return {}
    margin, parent_weights = recipe.screen_margin * MAX_LOSS, parent.weights.drop_profile()
    candidates = [_RunningMean.from_update(update, recipe) for update in updates]
    parent_loss = loss_function(parent_weights)
    individual_losses = [loss_function(parent_weights + candidate.update) for candidate in candidates]
    suspects = [index for index, loss in enumerate(individual_losses) if loss - parent_loss > margin]
    if len(suspects) in (0, len(candidates)):
        return dict.fromkeys(suspects, "harms-parent")
    mean = _RunningMean(parent_weights * 0, 0.0, None)
    for candidate, loss in zip(candidates, individual_losses, strict=True):
        if loss - parent_loss <= margin:
            mean, _ = mean.add_mean(candidate)
    current_loss, excluded = loss_function(parent_weights + mean.update), []
    for index in sorted(suspects, key=individual_losses.__getitem__):
        extended_mean, fraction = mean.add_mean(candidates[index])
        if (loss := loss_function(parent_weights + extended_mean.update)) - current_loss <= margin * fraction:
            mean, current_loss = extended_mean, loss
        else:
            excluded.append(index)
    return dict.fromkeys(excluded, "harms-merge")


def scale_down_updates(
    updates: Mapping[str, Weights], parent: Model, loss_function: LossFunction
) -> dict[str, Weights]:
    """Return each of `updates` that lowers the parent's loss at one of BACKTRACKING_SCALES, at the first such scale.

    An honest agent with few classes may overshoot in a useful direction. If all agents do, no round changes the model.
    """
    if not updates:
        return {}
    parent_loss, scaled_updates = loss_function(parent.weights), {}
    for sender, update in updates.items():
        for scale in BACKTRACKING_SCALES:
            if loss_function(parent.weights + (scaled_update := update * scale)) < parent_loss:
                scaled_updates[sender] = scaled_update
                break
    return scaled_updates
