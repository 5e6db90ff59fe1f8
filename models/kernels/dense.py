"""Forward and backward passes of the fully connected hidden layer."""

from typing import NamedTuple

from models.arrays import FloatArray
from models.dimensions import FIRST_LAYER_WIDTH, HIDDEN_LAYER_WIDTH
from models.kernels.adam import AdamOptions, AdamState, apply_adam_step, create_adam_state
from models.kernels.decorators import compile_inline
from models.kernels.matrices import (
    allocate_aligned_zeros,
    apply_relu,
    backpropagate_relu,
    multiply_four_rows,
    multiply_matrices,
    transpose_matrix,
)
from models.kernels.simd import LANES, broadcast_scalar, load_vector, store_vector


class DenseLayerState(NamedTuple):
    """The kernel matrix is processed in blocks of FIRST_LAYER_WIDTH rows. Only the CNN has more than one block."""

    parameters: AdamState  # the bias is the last row
    transposed_block: FloatArray


def build_dense_layer(kernel: FloatArray, bias: FloatArray, options: AdamOptions) -> DenseLayerState:
    return DenseLayerState(
        create_adam_state(kernel, bias[None], options=options),
        allocate_aligned_zeros(HIDDEN_LAYER_WIDTH, FIRST_LAYER_WIDTH),
    )


@compile_inline
def apply_bias_and_relu(layer: DenseLayerState, hidden: FloatArray, row_count: int) -> None:
    weights = layer.parameters.weights
    for j in range(0, HIDDEN_LAYER_WIDTH, LANES):
        bias = load_vector(weights, len(weights) - 1, j)
        for i in range(row_count):
            store_vector(hidden, i, j, apply_relu(load_vector(hidden, i, j) + bias))


@compile_inline
def update_bias(parameters: AdamState, output_gradient: FloatArray, row_count: int, step_size: float) -> None:
    for j in range(0, output_gradient.shape[1], LANES):
        bias_gradient = broadcast_scalar(0)
        for i in range(row_count):
            bias_gradient += load_vector(output_gradient, i, j)
        apply_adam_step(parameters, len(parameters.weights) - 1, j, bias_gradient, step_size)


@compile_inline
def backpropagate_block(
    layer: DenseLayerState,
    first_row: int,
    x: FloatArray,
    output_gradient: FloatArray,
    input_gradient: FloatArray,
    row_count: int,
    step_size: float,
) -> None:
    """Backpropagate through the block at `first_row` and the ReLU that produced `x`, then update the block."""
    transpose_matrix(layer.parameters.weights[first_row:], layer.transposed_block)
    multiply_matrices(output_gradient, layer.transposed_block, input_gradient, row_count, HIDDEN_LAYER_WIDTH)
    backpropagate_relu(input_gradient, x, row_count, FIRST_LAYER_WIDTH)
    # The weight gradient stays in registers, and Adam's division overlaps with the next multiplication.
    for i in range(0, FIRST_LAYER_WIDTH, 4):
        for j in range(0, HIDDEN_LAYER_WIDTH, LANES):
            weight_gradients = multiply_four_rows(x.T, (i, i + 1, i + 2, i + 3), output_gradient, j, row_count)
            for k in range(4):
                apply_adam_step(layer.parameters, first_row + i + k, j, weight_gradients[k], step_size)
