"""An agent's training data for one round: local rows, and synthetic rows that stand in for the other sites.

The synthetic rows are a sample of the reference rows for a starter model, and are generated from the model otherwise.
Their targets are the parent model's predictions, so that a site with few classes or rows does not cause catastrophic
forgetting. This module is independent of the trainer.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from models import encoding, starter
from models.arrays import AnyArray, FloatArray, IndexArray
from models.model import Model
from models.recipe import Recipe
from models.rows import LabeledRows
from models.rules import RuleSet
from models.training import distillation, rare_classes
from models.weights import EMBEDDING_TENSOR

SYNTHETIC_ROW_COUNT = 2048
HARD_NEGATIVE_COUNT = 512
MIN_SYNTHETIC_ROWS_PER_EPOCH = 1024
MIN_DISTILLED_ROWS_PER_EPOCH = 512
MISSING_CLASS_OFFSET_FACTOR = 3
# Distilled rows hide that an agent has few normal rows, and it would then claim the packets that normal traffic and
# attacks share. A normal class's offset therefore moves this far towards that of the local rows alone.
_LOCAL_NORMAL_OFFSET_WEIGHT = np.float32(0.2)
MIN_LOCAL_ROWS_PER_EPOCH = 32  # fewer rows are repeated, so that the synthetic rows do not dominate


@dataclass(frozen=True, eq=False)
class TrainingPlan:
    """Synthetic rows are indexed after the local rows."""

    recipe: Recipe
    local_rows: LabeledRows
    synthetic_features: FloatArray
    synthetic_targets: FloatArray  # class probabilities
    synthetic_rows_per_epoch: int
    logit_offsets: FloatArray  # added to the logits
    rng: np.random.Generator
    local_targets: FloatArray | None = None  # class probabilities, in place of the local rows' labels

    def build_targets(self) -> FloatArray:
        """Return the target probabilities of all rows."""
        local_targets = self.local_targets
        if local_targets is None:
            local_targets = np.eye(len(self.logit_offsets), dtype=np.float32)[self.local_rows.y]
        return np.concatenate([local_targets, self.synthetic_targets])

    def build_examples(self) -> tuple[FloatArray, FloatArray]:
        """Return the features and target probabilities of all rows."""
        return np.concatenate([self.local_rows.x, self.synthetic_features]), self.build_targets()

    def iter_epochs(self) -> Iterator[tuple[IndexArray, float]]:
        """Yield each epoch's shuffled row indices and learning rate."""
        local_count, recipe = len(self.local_rows), self.recipe
        for epoch in range(recipe.epochs):
            order = np.arange(local_count)
            if len(self.synthetic_features):
                synthetic_indices = self.rng.integers(len(self.synthetic_features), size=self.synthetic_rows_per_epoch)
                order = np.concatenate(
                    [np.resize(order, max(local_count, MIN_LOCAL_ROWS_PER_EPOCH)), local_count + synthetic_indices]
                )
            self.rng.shuffle(order)
            yield order, float(recipe.learning_rate * (1 - recipe.decay * epoch / recipe.epochs))


def build_training_plan(
    model: Model, rows: LabeledRows, seed: int, predict_probabilities: Callable[[Model, FloatArray], FloatArray]
) -> TrainingPlan:
    recipe, rng = model.spec.recipe, np.random.default_rng(seed)
    class_counts = rows.count_rows_by_class()
    # Training changes only the network, so the targets leave out the learned rules.
    network = replace(model, weights=replace(model.weights, rule_set=RuleSet()))
    predict_parent = partial(predict_probabilities, network)
    if (synthetic_rows := _select_synthetic_rows(model, rows, predict_parent, rng)) is None:
        features, targets = (np.empty((0, width), np.float32) for width in (rows.x.shape[1], len(class_counts)))
        return TrainingPlan(recipe, rows, features, targets, 0, compute_logit_offsets(model, class_counts), rng)
    features, predictions, rows_per_epoch = synthetic_rows
    offsets = compute_logit_offsets(model, class_counts + rows_per_epoch * predictions.mean(axis=0))
    local_targets = None
    if recipe.distillation:
        offsets, local_targets = _adjust_for_distillation(model, rows, offsets, predict_parent)
    targets = _apply_offsets(predictions, offsets)
    return TrainingPlan(recipe, rows, features, targets, rows_per_epoch, offsets, rng, local_targets)


def _adjust_for_distillation(
    model: Model, rows: LabeledRows, offsets: FloatArray, predict_parent: Callable[[FloatArray], FloatArray]
) -> tuple[FloatArray, FloatArray | None]:
    """Return the logit offsets, and the local rows' targets or None if those are their labels."""
    class_counts = rows.count_rows_by_class()
    differences = np.minimum(compute_logit_offsets(model, class_counts) - offsets, 0)
    offsets = offsets + _LOCAL_NORMAL_OFFSET_WEIGHT * differences * ~np.array(model.schema.is_attack)
    if not rare_classes.has_typical_attack_mix(model, class_counts):
        return offsets, None
    offsets = rare_classes.cap_attack_offsets(model, class_counts, offsets)
    if class_counts.all():
        return offsets, None
    return offsets, rare_classes.build_retaining_targets(rows, _apply_offsets(predict_parent(rows.x), offsets))


def _apply_offsets(probabilities: FloatArray, logit_offsets: FloatArray) -> FloatArray:
    scaled: FloatArray = probabilities * np.exp(logit_offsets)
    scaled /= scaled.sum(axis=1, keepdims=True)
    return scaled


def _select_synthetic_rows(
    model: Model, rows: LabeledRows, predict_probabilities: Callable[[FloatArray], FloatArray], rng: np.random.Generator
) -> tuple[FloatArray, FloatArray, int] | None:
    """Return the synthetic rows, their predictions and their number in each epoch, or None if there are none."""
    recipe = model.spec.recipe
    if recipe.network != "buckets" or not len(rows):
        return None
    if recipe.rehearsal and recipe.lookalike_search and len(reference := starter.load_reference_rows(model.schema)):
        indices = rng.integers(len(reference), size=SYNTHETIC_ROW_COUNT)
        if len(hard_negatives := _find_hard_negatives(reference, rows, recipe.lookalike_search, rng)):
            indices[::2] = np.resize(hard_negatives, SYNTHETIC_ROW_COUNT // 2)
        rows_per_epoch = max(round(recipe.rehearsal * len(rows)), MIN_SYNTHETIC_ROWS_PER_EPOCH)
        return reference.x[indices], predict_probabilities(reference.x[indices]), rows_per_epoch
    if recipe.distillation and model.weights.tensors[EMBEDDING_TENSOR].any():
        rows_per_epoch = max(round(recipe.distillation * len(rows)), MIN_DISTILLED_ROWS_PER_EPOCH)
        return *distillation.generate_rows(model, rows, rows_per_epoch, predict_probabilities, rng), rows_per_epoch
    return None


def compute_logit_offsets(model: Model, class_counts: AnyArray) -> FloatArray:
    """Return log(local prior / federation prior) for each class, or zeros if `recipe.balance` is off.

    Local priors are smoothed with one pseudo-count per class, distributed like the federation's priors. A few labels
    therefore shift the logits little and still have an effect. The offset of an attack class without rows is
    multiplied, so that the many agents that lack a class do not erode what its only holder teaches.
    """
    priors = np.array(model.spec.class_shares)
    if not model.spec.recipe.balance:
        return np.zeros(len(priors), np.float32)
    local_priors = (class_counts + len(priors) * priors) / (class_counts.sum() + len(priors))
    offsets: FloatArray = (np.log(local_priors) - np.log(priors)).astype(np.float32)
    offsets[(class_counts == 0) & np.array(model.schema.is_attack)] *= MISSING_CLASS_OFFSET_FACTOR
    return offsets


def _find_hard_negatives(
    reference: LabeledRows, rows: LabeledRows, max_candidates: int, rng: np.random.Generator
) -> IndexArray:
    """Return the indices of the normal `reference` rows that share the most and rarest buckets with local attacks."""
    schema, is_attack = rows.schema, np.array(rows.schema.is_attack)
    if not len(attack_indices := np.flatnonzero(is_attack[rows.y])):
        return attack_indices
    candidates = rng.permutation(np.flatnonzero(~is_attack[reference.y]))[:max_candidates]
    # Buckets are offset by 1, so that element 0 of a count is that of absent cells.
    normal_buckets = encoding.encode_buckets(schema, reference.x[candidates]) + 1
    attack_buckets = encoding.encode_buckets(schema, rows.x[rng.choice(attack_indices, SYNTHETIC_ROW_COUNT)]) + 1
    normal_counts, attack_counts = (
        np.bincount(buckets.ravel(), minlength=len(schema.features) * encoding.BUCKETS_PER_FEATURE + 1)
        for buckets in (normal_buckets, attack_buckets)
    )
    bucket_scores = np.sqrt(attack_counts) * np.log((len(candidates) + 1) / (normal_counts + 1))
    bucket_scores[0] = 0
    order = np.argsort(-bucket_scores[normal_buckets].sum(axis=1), kind="stable")
    hard_negatives: IndexArray = candidates[order[:HARD_NEGATIVE_COUNT]]
    return hard_negatives
