"""Adam (Kingma and Ba, 2015), with the arithmetic and constants of Keras."""

import math
from typing import NamedTuple

import numpy as np

from models.arrays import FloatArray
from models.kernels.decorators import compile_helper, compile_inline
from models.kernels.matrices import allocate_aligned_zeros, round_up_to_lanes
from models.kernels.simd import (
    LANES,
    Vector,
    compute_abs,
    compute_sqrt,
    load_vector,
    load_vector_like,
    select_if_greater,
    store_vector,
)

BETA_1 = 0.9
BETA_2 = 0.999

# Too small to change a weight for any epsilon, but its square is not denormal, which would stall some CPUs. Smaller
# first moments are flushed to zero, and adding it to the gradient bounds the second moment from below.
_FLUSH_THRESHOLD = 1e-16


class AdamOptions(NamedTuple):
    epsilon: float
    proximal_mu: float  # FedProx adds mu / 2 * |weights - initial weights| ** 2 to the loss


class AdamState(NamedTuple):
    """Weights, and the running moments of their gradient."""

    weights: FloatArray
    first_moment: FloatArray
    second_moment: FloatArray
    initial_weights: FloatArray  # read only if proximal_mu is positive
    epsilon: float
    proximal_mu: float


def create_adam_state(*matrices: FloatArray, options: AdamOptions) -> AdamState:
    """Return a copy of `matrices`, stacked vertically and padded to a multiple of `LANES`, with zero moments."""
    width = matrices[0].shape[1]
    weights, first_moment, second_moment = allocate_aligned_zeros(3, sum(map(len, matrices)), round_up_to_lanes(width))
    np.concatenate(matrices, out=weights[:, :width])
    initial_weights = weights
    if options.proximal_mu:
        initial_weights = allocate_aligned_zeros(*weights.shape)
        initial_weights[:] = weights
    return AdamState(weights, first_moment, second_moment, initial_weights, *map(float, options))


@compile_helper
def compute_step_size(learning_rate: float, step_number: int) -> float:
    """Return `learning_rate` with the bias corrections of both moments applied. `step_number` starts at 1."""
    return learning_rate * math.sqrt(1 - math.pow(BETA_2, step_number)) / (1 - math.pow(BETA_1, step_number))


@compile_inline
def _flush_to_zero(value: Vector) -> Vector:
    return select_if_greater(_FLUSH_THRESHOLD, compute_abs(value), 0, value)


@compile_inline
def apply_adam_step(parameters: AdamState, row: int, column: int, gradient: Vector, step_size: float) -> None:
    """Update the vector of weights that starts at [row, column]."""
    weights, first_moments, second_moments, initial_weights, epsilon, proximal_mu = parameters
    values = load_vector_like(weights, row, column, gradient)
    if proximal_mu:
        gradient += (values - load_vector_like(initial_weights, row, column, gradient)) * proximal_mu
    mean = load_vector_like(first_moments, row, column, gradient)
    mean_square = load_vector_like(second_moments, row, column, gradient)
    mean = _flush_to_zero(mean + (gradient - mean) * (1 - BETA_1))
    mean_square += ((gradient + _FLUSH_THRESHOLD) * (gradient + _FLUSH_THRESHOLD) - mean_square) * (1 - BETA_2)
    store_vector(first_moments, row, column, mean)
    store_vector(second_moments, row, column, mean_square)
    step = mean / (compute_sqrt(mean_square) + epsilon) * step_size
    store_vector(weights, row, column, values - step)


@compile_inline
def apply_adam_to_rows(
    parameters: AdamState, first_row: int, gradient: FloatArray, row_count: int, step_size: float
) -> None:
    """Update `row_count` rows of `parameters`, starting at `first_row`, with gradient[:row_count]."""
    for i in range(row_count):
        for j in range(0, gradient.shape[1], LANES):
            apply_adam_step(parameters, first_row + i, j, load_vector(gradient, i, j), step_size)
