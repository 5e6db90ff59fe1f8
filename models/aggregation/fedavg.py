"""Federated averaging (McMahan et al., 2017): the mean of updates, weighted by their training rows or otherwise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from models.profile import TrafficProfile
from models.recipe import Recipe
from models.rules import RuleSet
from models.weights import Weights, compute_bucket_union

MAX_ROW_COUNT = 1 << 48


@dataclass(frozen=True, eq=False)
class CountedUpdate(Weights):
    """An update with the number of training rows that its sender claims."""

    row_count: int = 0


def attach_row_count(update: Weights, row_count: int, recipe: Recipe) -> Weights:
    """Return `update` with `row_count`, or unchanged if the recipe's merge rule does not need to learn it."""
    if not recipe.counts_rows:
        return update
    return CountedUpdate(update.tensors, update.buckets, update.profile, update.rule_set, min(row_count, MAX_ROW_COUNT))


def get_row_count(update: Weights) -> int:
    return update.row_count if isinstance(update, CountedUpdate) else 0


def aggregate_mean(updates: Sequence[Weights], coefficients: Sequence[float] | None = None) -> Weights:
    """Return the mean of the tensors, weighted by `coefficients`. Learned rules are merged by union."""
    coefficients = coefficients or [1.0] * len(updates)
    buckets = compute_bucket_union(updates)
    totals = {name: np.zeros(tensor.shape) for name, tensor in updates[0].reindex_embedding(buckets).tensors.items()}
    for update, coefficient in zip(updates, coefficients, strict=True):
        for name, tensor in update.reindex_embedding(buckets).tensors.items():
            totals[name] += np.multiply(tensor, coefficient, dtype=np.float64)
    profile = sum((update.profile for update in updates), TrafficProfile())
    return Weights(
        {name: (total / math.fsum(coefficients)).astype(np.float32) for name, total in totals.items()},
        buckets,
        TrafficProfile(profile.keys, profile.counts / np.float32(len(updates))),
        sum((update.rule_set for update in updates), RuleSet()),
    )
