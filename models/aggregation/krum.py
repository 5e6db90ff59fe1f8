"""Krum (Blanchard et al., "Machine Learning with Adversaries", 2017) selects the update nearest to its neighbours."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from models.aggregation.fedavg import aggregate_mean
from models.rules import RuleSet
from models.weight_vectors import stack_weights
from models.weights import Weights

# Two updates always have the same score, so there is nothing to select by.
MIN_UPDATE_COUNT = 3


def count_tolerated_attackers(update_count: int) -> int:
    """Return the largest f with 2f + 2 < `update_count`, which is the condition of Krum's guarantee."""
    return max(0, (update_count - 3) // 2)


def aggregate_krum(updates: Sequence[Weights], attacker_count: int | None = None) -> Weights:
    """Return the first update with the least sum of squared distances to its n - f - 2 nearest neighbours.

    f is `attacker_count`, by default as many as Krum tolerates. Learned rules are merged by union. Fewer than
    MIN_UPDATE_COUNT updates are averaged.
    """
    if len(updates) < MIN_UPDATE_COUNT:
        return aggregate_mean(updates)
    if attacker_count is None:
        attacker_count = count_tolerated_attackers(len(updates))
    vectors, distances = stack_weights(updates), np.zeros((len(updates), len(updates)))
    for index, vector in enumerate(vectors):
        # A cumulative sum has a fixed order.
        distances[index, :index] = distances[:index, index] = np.square(vectors[:index] - vector).cumsum(axis=1)[:, -1]
    neighbour_count = max(1, len(updates) - attacker_count - 2)
    scores = [math.fsum(row) for row in np.sort(distances, axis=1)[:, 1 : 1 + neighbour_count]]
    rule_set = sum((update.rule_set for update in updates), RuleSet())
    return replace(updates[scores.index(min(scores))], rule_set=rule_set)
