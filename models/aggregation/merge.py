"""Applies a recipe's merge rule at either tier: equations 1 and 2 of the paper, or an alternative to them.

Gateways compare aggregates bit for bit, and the results of BLAS and NumPy reductions differ between CPUs. Every
built-in rule therefore adds elementwise, in input order.
"""

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np
from msgspec import UNSET

from models import plugins
from models.aggregation.bucket_mean import BucketSums
from models.aggregation.fedavg import aggregate_mean, attach_row_count, get_row_count
from models.aggregation.krum import aggregate_krum
from models.aggregation.trimmed_mean import aggregate_median, aggregate_trimmed_mean
from models.recipe import Recipe
from models.weight_vectors import stack_weights, unflatten_weights
from models.weights import Weights


def aggregate_updates(updates: Sequence[Weights], recipe: Recipe) -> Weights:
    """Return the aggregate. Its row count, if the recipe has them, is the sum, so FedAvg's two tiers equal one."""
    if len(updates) == 1:
        return updates[0]
    return attach_row_count(_apply_merge_rule(updates, recipe), sum(map(get_row_count, updates)), recipe)


def _apply_merge_rule(updates: Sequence[Weights], recipe: Recipe) -> Weights:
    match recipe.merge:
        case "median":
            return aggregate_median(updates)
        case "trimmed-mean":
            return aggregate_trimmed_mean(updates, len(updates) // 3)
        case "krum":
            return aggregate_krum(updates, None if recipe.krum_attackers is UNSET else recipe.krum_attackers)
        case "plugin":
            row_counts = np.array([get_row_count(update) for update in updates])
            aggregate = plugins.get_merge_plugin()(stack_weights(updates), row_counts)
            return unflatten_weights(aggregate, aggregate_mean(updates))
        case "mean" | "by-rows":
            coefficients = [get_merge_weight(update, recipe) for update in updates]
            mean_update = aggregate_mean(updates, coefficients if any(coefficients) else None)
            if not recipe.merges_by_bucket:
                return mean_update
            return reduce(operator.add, map(BucketSums.from_update, updates)).replace_embedding(mean_update)


def get_merge_weight(update: Weights, recipe: Recipe) -> float:
    """Return the coefficient in a mean. Weighting by L2 norm keeps near-zero updates from diluting a large one."""
    if recipe.merge == "by-rows":
        return get_row_count(update)
    return update.l2_norm if recipe.weigh_by_length else 1.0


def clip_update(update: Weights, recipe: Recipe) -> Weights:
    """Scale `update` to an L2 norm of at most `recipe.clip`, which also bounds its weight in the mean."""
    if recipe.clip is None or update.l2_norm <= recipe.clip:
        return update
    tensors = {
        name: np.multiply(tensor, recipe.clip / update.l2_norm, dtype=np.float64).astype(np.float32)
        for name, tensor in update.tensors.items()
    }
    return replace(update, tensors=tensors)
