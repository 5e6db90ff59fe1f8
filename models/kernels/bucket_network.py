"""Kernels of the default network. Adam updates only the embedding rows that a batch uses.

Packets often have the same set of buckets (a pattern), especially in a flood. Rows of a batch with the same pattern
share one unique row of activations, which receives the sum of their gradients.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from models.arrays import FloatArray, IndexArray
from models.dimensions import FIRST_LAYER_WIDTH
from models.kernels.adam import AdamOptions, AdamState, apply_adam_step, compute_step_size, create_adam_state
from models.kernels.classifier import (
    ClassifierState,
    TrainingTargets,
    backpropagate_classifier,
    compute_class_probabilities,
    copy_probabilities,
    set_targets,
)
from models.kernels.decorators import compile_inline, compile_kernel
from models.kernels.dense import backpropagate_block, update_bias
from models.kernels.matrices import allocate_aligned_zeros, apply_relu, multiply_matrices
from models.kernels.simd import load_row, prefetch_item, store_vector
from models.schema import MAX_FEATURES
from models.weights import EMBEDDING_TENSOR

FIRST_LAYER = EMBEDDING_TENSOR

_PREFETCH_DISTANCE = 6  # in embedding rows, for Adam's moments


class SparseRows(NamedTuple):
    """Pattern p sums the embedding rows embedding_indices[pattern_offsets[p] : pattern_offsets[p + 1]]."""

    pattern_indices: IndexArray
    pattern_offsets: IndexArray
    embedding_indices: NDArray[np.uint32]
    last_unique_row_indices: NDArray[np.uint32]  # scratch: each pattern's unique row in its most recent batch


class EmbeddingUseLists(NamedTuple):
    """For each embedding row that a batch uses, a linked list of the unique rows that use it. 0 ends a list."""

    touched_rows: NDArray[np.uint32]  # without duplicates
    last_use: NDArray[np.uint32]  # each row's last use; zero between batches
    previous_use: NDArray[np.uint32]  # each use's predecessor
    unique_row_indices: NDArray[np.uint32]  # indexed by use


class EmbeddingLayerState(NamedTuple):
    parameters: AdamState  # the bias is the last row
    rate_factors: FloatArray  # multiplies each embedding row's learning rate
    use_lists: EmbeddingUseLists
    patterns: IndexArray  # indexed by unique row
    activations: FloatArray
    activation_gradient: FloatArray


def build_first_layer(tensors: Mapping[str, FloatArray], batch_size: int, options: AdamOptions) -> EmbeddingLayerState:
    row_count = len(tensors[EMBEDDING_TENSOR]) + 1
    max_uses = batch_size * min(row_count, MAX_FEATURES) + 1
    return EmbeddingLayerState(
        create_adam_state(tensors[EMBEDDING_TENSOR], tensors["embedding_bias"][None], options=options),
        np.ones(row_count - 1, np.float32),
        EmbeddingUseLists(*(np.zeros(length, np.uint32) for length in (row_count, row_count, max_uses, max_uses))),
        np.zeros(batch_size, np.intp),
        allocate_aligned_zeros(batch_size, FIRST_LAYER_WIDTH),
        allocate_aligned_zeros(batch_size, FIRST_LAYER_WIDTH),
    )


@compile_inline
def _prefetch_batches(
    inputs: SparseRows, targets: TrainingTargets, order: IndexArray, start: int, batch_size: int
) -> None:
    """Prefetch each level of the indirection row -> pattern -> embedding indices one batch before it is read."""
    for offset in range(start + batch_size, min(start + 2 * batch_size, len(order) - 2 * batch_size)):
        next_row, second_row = order[np.uintp(offset)], order[np.uintp(offset + batch_size)]
        prefetch_item(inputs.pattern_indices, order[np.uintp(offset + 2 * batch_size)])
        prefetch_item(inputs.pattern_offsets, inputs.pattern_indices[np.uintp(second_row)])
        prefetch_item(inputs.last_unique_row_indices, inputs.pattern_indices[np.uintp(second_row)])
        next_pattern = np.uintp(inputs.pattern_indices[np.uintp(next_row)])
        prefetch_item(inputs.embedding_indices, inputs.pattern_offsets[next_pattern])
        prefetch_item(targets.labels, next_row)


@compile_inline
def _assign_unique_rows(inputs: SparseRows, batch: IndexArray, patterns: IndexArray, unique_rows: IndexArray) -> int:
    """Assign one unique row to each pattern of `batch`, and return the unique row count."""
    unique_count = 0
    for i in range(len(batch)):
        pattern = np.uintp(inputs.pattern_indices[np.uintp(batch[i])])
        cached_row = inputs.last_unique_row_indices[pattern]
        is_assigned = (cached_row < unique_count) & (np.uintp(patterns[cached_row]) == pattern)
        unique_row = cached_row if is_assigned else unique_count
        inputs.last_unique_row_indices[pattern] = unique_rows[i] = unique_row
        patterns[np.uintp(unique_row)] = pattern
        unique_count += unique_row == unique_count
    return unique_count


@compile_inline
def _sum_embeddings(layer: EmbeddingLayerState, inputs: SparseRows, unique_count: int) -> int:
    """Sum the embedding rows of each unique row and record their uses. Return the number of embedding rows used."""
    embedding, (touched_rows, last_use, previous_use, unique_rows) = layer.parameters.weights, layer.use_lists
    touched_count = use = 0
    for unique_row in range(unique_count):
        pattern, total = np.uintp(layer.patterns[unique_row]), load_row(embedding, len(embedding) - 1)
        for offset in range(inputs.pattern_offsets[pattern], inputs.pattern_offsets[pattern + np.uintp(1)]):
            row = inputs.embedding_indices[np.uintp(offset)]
            total += load_row(embedding, row)
            # Branchless, since the branch would be unpredictable: the next row overwrites a duplicate.
            previous, use = last_use[row], use + 1
            touched_rows[np.uintp(touched_count)] = row
            touched_count += previous == 0
            last_use[row], previous_use[np.uintp(use)], unique_rows[np.uintp(use)] = use, previous, unique_row
        store_vector(layer.activations, unique_row, 0, apply_relu(total))
    return touched_count


@compile_inline
def _update_embedding(layer: EmbeddingLayerState, unique_count: int, touched_count: int, step_size: float) -> None:
    touched_rows, last_use, previous_use, unique_rows = layer.use_lists
    for i in range(touched_count):
        row, prefetch_row = touched_rows[i], touched_rows[np.uintp(min(i + _PREFETCH_DISTANCE, touched_count))]
        prefetch_item(layer.parameters.first_moment, prefetch_row)
        prefetch_item(layer.parameters.second_moment, prefetch_row)
        use, last_use[row] = last_use[row], 0
        gradient = load_row(layer.activation_gradient, unique_rows[use])
        while previous_use[use]:
            use = previous_use[use]
            gradient += load_row(layer.activation_gradient, unique_rows[use])
        apply_adam_step(layer.parameters, row, 0, gradient, step_size * layer.rate_factors[row])
    update_bias(layer.parameters, layer.activation_gradient, unique_count, step_size)


@compile_inline
def _run_forward_pass(
    layer: EmbeddingLayerState, classifier: ClassifierState, inputs: SparseRows, unique_count: int
) -> int:
    touched_count = _sum_embeddings(layer, inputs, unique_count)
    hidden_weights = classifier.hidden_layer.parameters.weights
    multiply_matrices(layer.activations, hidden_weights, classifier.hidden, unique_count, FIRST_LAYER_WIDTH)
    compute_class_probabilities(classifier, unique_count)
    return touched_count


@compile_kernel
def train_batches(
    first_layer: EmbeddingLayerState,
    classifier: ClassifierState,
    inputs: SparseRows,
    targets: TrainingTargets,
    order: IndexArray,
    completed_steps: int,
    learning_rate: float,
) -> None:
    """Apply one Adam step for each batch of `order`, continuing from `completed_steps`."""
    activations, gradient = first_layer.activations, first_layer.activation_gradient
    batch_size = len(classifier.unique_row_indices)
    for start in range(0, len(order), batch_size):
        batch = order[start : start + batch_size]
        step_size = compute_step_size(learning_rate, completed_steps + start // batch_size + 1)
        unique_count = _assign_unique_rows(inputs, batch, first_layer.patterns, classifier.unique_row_indices)
        set_targets(classifier, targets, batch)
        touched_count = _run_forward_pass(first_layer, classifier, inputs, unique_count)
        _prefetch_batches(inputs, targets, order, start, batch_size)
        backpropagate_classifier(classifier, unique_count, step_size)
        backpropagate_block(
            classifier.hidden_layer, 0, activations, classifier.hidden_gradient, gradient, unique_count, step_size
        )
        _update_embedding(first_layer, unique_count, touched_count, step_size)


@compile_kernel
def predict_batches(
    first_layer: EmbeddingLayerState,
    classifier: ClassifierState,
    inputs: SparseRows,
    order: IndexArray,
    probabilities: FloatArray,
) -> None:
    batch_size = len(classifier.unique_row_indices)
    for start in range(0, len(order), batch_size):
        batch = order[start : start + batch_size]
        unique_count = _assign_unique_rows(inputs, batch, first_layer.patterns, classifier.unique_row_indices)
        for i in range(_run_forward_pass(first_layer, classifier, inputs, unique_count)):
            first_layer.use_lists.last_use[first_layer.use_lists.touched_rows[i]] = 0
        copy_probabilities(classifier, batch, probabilities)
