"""FedAdam (Reddi et al., "Adaptive Federated Optimization", 2021): an Adam step along the merged update.

The constants and the bias correction are those of Flower's strategy. The arithmetic is elementwise, and uses only
operations that IEEE 754 rounds exactly, so every gateway computes the same bytes.
"""

import math
from dataclasses import replace

import numpy as np

from models.arrays import AnyArray
from models.model import Model
from models.server_state import MAX_STEP_COUNT, ServerAdamState
from models.weight_vectors import flatten_weights, unflatten_weights
from models.weights import Weights, compute_bucket_union

BETA_1 = 0.9
BETA_2 = 0.99
TAU = 1e-3


def apply_fedadam(parent: Model, update: Weights) -> Model:
    """Return `parent` after one step with its recipe's `server_learning_rate`, with the new moments."""
    update = update.reindex_embedding(compute_bucket_union([parent.weights, update]))
    delta, state = flatten_weights(update), parent.server_state
    first, second = state.flatten_moments(update.buckets) if state else np.zeros((2, len(delta)))
    step_count = min(state.step_count + 1, MAX_STEP_COUNT) if state else 1
    first = _limit_to_float32(BETA_1 * first + (1 - BETA_1) * delta)
    second = _limit_to_float32(BETA_2 * second + (1 - BETA_2) * (delta * delta))
    # The C library's `pow` may differ between platforms.
    beta_1_power, beta_2_power = (math.prod([beta] * (step_count + 1)) for beta in (BETA_1, BETA_2))
    learning_rate = (parent.spec.recipe.server_learning_rate or 0) * math.sqrt(1 - beta_2_power) / (1 - beta_1_power)
    model = parent.apply_update(unflatten_weights(learning_rate * first / (np.sqrt(second) + TAU), update))
    return replace(model, server_state=ServerAdamState.from_vectors(first, second, step_count, model.weights))


def _limit_to_float32(values: AnyArray) -> AnyArray:
    """Clamp `values` to float32's range, and flush its denormals, which some threads' CPU modes do not keep."""
    limits = np.finfo(np.float32)
    return np.where(np.abs(values) < limits.tiny, 0.0, values.clip(limits.min, limits.max))
