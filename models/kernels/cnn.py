"""Kernels of the paper's CNN, with a dense Adam step as in Keras.

Each window position has its own block of the hidden kernel matrix. Most windows of a packet's features are all zero,
so at each position those rows share one zero window. It is computed once in the forward pass, and receives the sum of
their gradients in the backward pass.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from models.arrays import FloatArray, IndexArray
from models.dimensions import CONV_KERNEL_SIZE, FIRST_LAYER_WIDTH, HIDDEN_LAYER_WIDTH
from models.kernels.adam import AdamOptions, AdamState, apply_adam_to_rows, compute_step_size, create_adam_state
from models.kernels.classifier import (
    ClassifierState,
    TrainingTargets,
    backpropagate_classifier,
    compute_class_probabilities,
    copy_probabilities,
    set_targets,
)
from models.kernels.decorators import compile_helper, compile_kernel
from models.kernels.dense import backpropagate_block
from models.kernels.matrices import add_row, allocate_aligned_zeros, apply_relu, clear_rows, multiply_matrices
from models.kernels.simd import load_row, load_scalar, store_vector

FIRST_LAYER = "conv"


class ConvLayerState(NamedTuple):
    """All fields except `parameters` and `gradient` are scratch space for one window position."""

    parameters: AdamState
    gradient: FloatArray
    partial_gradient: FloatArray
    windows: FloatArray  # the zero window is first; the last column is 1, and multiplies the bias
    window_indices: IndexArray  # indexed by batch row
    feature_maps: FloatArray
    feature_map_gradient: FloatArray
    hidden_contributions: FloatArray  # each window's contribution to the hidden layer, or its gradient


def build_first_layer(tensors: Mapping[str, FloatArray], batch_size: int, options: AdamOptions) -> ConvLayerState:
    max_windows = batch_size + 1
    windows = allocate_aligned_zeros(max_windows, CONV_KERNEL_SIZE + 1)
    windows[:, CONV_KERNEL_SIZE] = 1
    return ConvLayerState(
        create_adam_state(tensors["conv"], tensors["conv_bias"][None], options=options),
        allocate_aligned_zeros(CONV_KERNEL_SIZE + 1, FIRST_LAYER_WIDTH),
        allocate_aligned_zeros(CONV_KERNEL_SIZE + 1, FIRST_LAYER_WIDTH),
        windows,
        np.zeros(batch_size, np.intp),
        allocate_aligned_zeros(max_windows, FIRST_LAYER_WIDTH),
        allocate_aligned_zeros(max_windows, FIRST_LAYER_WIDTH),
        allocate_aligned_zeros(max_windows, HIDDEN_LAYER_WIDTH),
    )


@compile_helper
def _convolve_position(layer: ConvLayerState, x: FloatArray, batch: IndexArray, position: int) -> int:
    """Collect the windows at `position` and compute their feature maps. Return the window count."""
    window_count = 1
    for i in range(len(batch)):
        # Branchless, since the branch would be unpredictable: the next window overwrites a zero window.
        is_nonzero = False
        for k in range(CONV_KERNEL_SIZE):
            value = load_scalar(x, batch[i], position + k)
            layer.windows[window_count, k] = value
            is_nonzero |= value != 0
        layer.window_indices[i] = window_count * is_nonzero
        window_count += is_nonzero
    multiply_matrices(layer.windows, layer.parameters.weights, layer.feature_maps, window_count, layer.windows.shape[1])
    for i in range(window_count):
        store_vector(layer.feature_maps, i, 0, apply_relu(load_row(layer.feature_maps, i)))
    return window_count


@compile_helper
def _run_forward_pass(layer: ConvLayerState, classifier: ClassifierState, x: FloatArray, batch: IndexArray) -> None:
    clear_rows(classifier.hidden, len(batch))
    for position in range(x.shape[1] - CONV_KERNEL_SIZE + 1):
        window_count = _convolve_position(layer, x, batch, position)
        block = classifier.hidden_layer.parameters.weights[position * FIRST_LAYER_WIDTH :]
        multiply_matrices(
            layer.feature_maps, block, layer.hidden_contributions, window_count, layer.feature_maps.shape[1]
        )
        for i in range(len(batch)):
            add_row(layer.hidden_contributions, layer.window_indices[i], classifier.hidden, i)
    compute_class_probabilities(classifier, len(batch))


@compile_helper
def _backpropagate_convolution(
    layer: ConvLayerState, classifier: ClassifierState, x: FloatArray, batch: IndexArray, step_size: float
) -> None:
    tap_count = len(layer.gradient)
    clear_rows(layer.gradient, tap_count)
    for position in range(x.shape[1] - CONV_KERNEL_SIZE + 1):
        # Recomputing the convolution is cheap, and keeps memory independent of the number of positions.
        window_count = _convolve_position(layer, x, batch, position)
        clear_rows(layer.hidden_contributions, window_count)
        for i in range(len(batch)):
            add_row(classifier.hidden_gradient, i, layer.hidden_contributions, layer.window_indices[i])
        backpropagate_block(
            classifier.hidden_layer,
            position * FIRST_LAYER_WIDTH,
            layer.feature_maps,
            layer.hidden_contributions,
            layer.feature_map_gradient,
            window_count,
            step_size,
        )
        multiply_matrices(layer.windows.T, layer.feature_map_gradient, layer.partial_gradient, tap_count, window_count)
        for tap in range(tap_count):
            add_row(layer.partial_gradient, tap, layer.gradient, tap)
    apply_adam_to_rows(layer.parameters, 0, layer.gradient, tap_count, step_size)


@compile_kernel
def train_batches(
    first_layer: ConvLayerState,
    classifier: ClassifierState,
    x: FloatArray,
    targets: TrainingTargets,
    order: IndexArray,
    completed_steps: int,
    learning_rate: float,
) -> None:
    """Apply one Adam step for each batch of `order`, continuing from `completed_steps`."""
    batch_size = len(classifier.unique_row_indices)
    for start in range(0, len(order), batch_size):
        batch = order[start : start + batch_size]
        step_size = compute_step_size(learning_rate, completed_steps + start // batch_size + 1)
        set_targets(classifier, targets, batch)
        _run_forward_pass(first_layer, classifier, x, batch)
        backpropagate_classifier(classifier, len(batch), step_size)
        _backpropagate_convolution(first_layer, classifier, x, batch, step_size)


@compile_kernel
def predict_batches(
    first_layer: ConvLayerState,
    classifier: ClassifierState,
    x: FloatArray,
    order: IndexArray,
    probabilities: FloatArray,
) -> None:
    batch_size = len(classifier.unique_row_indices)
    for start in range(0, len(order), batch_size):
        batch = order[start : start + batch_size]
        _run_forward_pass(first_layer, classifier, x, batch)
        copy_probabilities(classifier, batch, probabilities)
