"""The layers that both networks share: the hidden layer's bias and ReLU, the output layer, softmax and the loss.

Rows of a batch with equal inputs may share one unique row of activations. From the output layer on, matrices are
transposed (classes by unique rows), so that the cost is proportional to the class count.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from models.arrays import FloatArray, IndexArray, IntArray
from models.dimensions import HIDDEN_LAYER_WIDTH
from models.kernels.adam import AdamOptions, AdamState, apply_adam_to_rows, create_adam_state
from models.kernels.decorators import compile_helper, compile_inline
from models.kernels.dense import DenseLayerState, apply_bias_and_relu, build_dense_layer, update_bias
from models.kernels.matrices import (
    allocate_aligned_zeros,
    backpropagate_relu,
    clear_rows,
    multiply_matrices,
    round_up_to_lanes,
    transpose_matrix,
)
from models.kernels.simd import (
    LANES,
    Vector,
    broadcast_scalar,
    compute_exp2,
    load_scalar,
    load_vector,
    round_to_integer,
    select_if_greater,
    store_vector,
    sum_lanes,
)

# A class this far below the maximum logit gets probability 0, to avoid denormals in the backward pass.
_MIN_RELATIVE_LOGIT = -40.0
_LN_2 = math.log(2)


class ClassifierState(NamedTuple):
    """The network fills `unique_row_indices`, and `hidden` with its product with the hidden kernel matrix."""

    hidden_layer: DenseLayerState
    output_layer: AdamState  # a row for each class
    output_bias: AdamState
    logit_offsets: FloatArray  # added to the logits
    unique_row_indices: IndexArray  # indexed by batch row
    hidden: FloatArray
    hidden_transposed: FloatArray
    hidden_gradient: FloatArray
    scores: FloatArray  # logits, then probabilities, then the logit gradient
    target_sums: FloatArray  # the sum of each unique row's targets, divided by the batch size
    output_weight_gradient: FloatArray
    output_bias_gradient: FloatArray


class TrainingTargets(NamedTuple):
    """The first len(labels) rows have a class label. The remaining rows have class `probabilities`."""

    labels: IntArray
    probabilities: FloatArray = np.empty((0, 0), np.float32)


def build_classifier(
    tensors: Mapping[str, FloatArray], logit_offsets: FloatArray, batch_size: int, options: AdamOptions
) -> ClassifierState:
    class_count, padded_rows = len(logit_offsets), round_up_to_lanes(batch_size)
    return ClassifierState(
        hidden_layer=build_dense_layer(tensors["hidden"], tensors["hidden_bias"], options),
        output_layer=create_adam_state(tensors["output"].T, options=options),
        output_bias=create_adam_state(tensors["output_bias"][None], options=options),
        logit_offsets=logit_offsets,
        unique_row_indices=np.arange(batch_size),
        hidden=allocate_aligned_zeros(padded_rows, HIDDEN_LAYER_WIDTH),
        hidden_transposed=allocate_aligned_zeros(HIDDEN_LAYER_WIDTH, padded_rows),
        hidden_gradient=allocate_aligned_zeros(padded_rows, HIDDEN_LAYER_WIDTH),
        scores=allocate_aligned_zeros(class_count, padded_rows),
        target_sums=allocate_aligned_zeros(class_count, padded_rows),
        output_weight_gradient=allocate_aligned_zeros(class_count, HIDDEN_LAYER_WIDTH),
        output_bias_gradient=allocate_aligned_zeros(1, round_up_to_lanes(class_count)),
    )


@compile_helper
def _compute_exp(x: Vector) -> Vector:
    """Return e ** x for x <= 0, as 2 ** n * e ** r, where r is small enough for seven Taylor terms."""
    n = round_to_integer(x * (1 / _LN_2))
    r = x - n * _LN_2
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720))))))
    return select_if_greater(_MIN_RELATIVE_LOGIT, x, 0, series * compute_exp2(n))


@compile_helper
def _apply_softmax(scores: FloatArray, bias: FloatArray, offsets: FloatArray) -> None:
    for j in range(0, scores.shape[1], LANES):
        max_logit, exp_sum = broadcast_scalar(-np.inf), broadcast_scalar(0)
        for label in range(len(scores)):
            logit = load_vector(scores, label, j) + (load_scalar(bias, 0, label) + offsets[label])
            store_vector(scores, label, j, logit)
            max_logit = select_if_greater(logit, max_logit, logit, max_logit)
        for label in range(len(scores)):
            exp_logit = _compute_exp(load_vector(scores, label, j) - max_logit)
            store_vector(scores, label, j, exp_logit)
            exp_sum += exp_logit
        for label in range(len(scores)):
            store_vector(scores, label, j, load_vector(scores, label, j) / exp_sum)


@compile_inline
def set_targets(classifier: ClassifierState, targets: TrainingTargets, batch: IndexArray) -> None:
    """Fill `target_sums`. Call this before the forward pass: a vector load right after scalar stores would stall."""
    target_sums, row_weight, labeled_count = classifier.target_sums, np.float32(1 / len(batch)), len(targets.labels)
    clear_rows(target_sums, len(target_sums))
    for i in range(len(batch)):
        row, unique_row = np.uintp(batch[i]), np.uintp(classifier.unique_row_indices[i])
        if batch[i] < labeled_count:
            target_sums[np.uintp(targets.labels[row]), unique_row] += row_weight
        else:
            for label in range(len(target_sums)):
                probability = load_scalar(targets.probabilities, batch[i] - labeled_count, label)
                target_sums[label, unique_row] += row_weight * probability


@compile_helper
def _compute_loss_gradient(scores: FloatArray, target_sums: FloatArray) -> None:
    """Convert probabilities to the gradient of the batch's mean cross-entropy. Unused columns become zero."""
    for j in range(0, scores.shape[1], LANES):
        row_weight = broadcast_scalar(0)
        for label in range(len(scores)):
            row_weight += load_vector(target_sums, label, j)
        for label in range(len(scores)):
            gradient = load_vector(scores, label, j) * row_weight - load_vector(target_sums, label, j)
            store_vector(scores, label, j, gradient)


@compile_inline
def _backpropagate_output_layer(classifier: ClassifierState, row_count: int, step_size: float) -> None:
    gradient, class_count = classifier.scores, len(classifier.scores)
    multiply_matrices(gradient.T, classifier.output_layer.weights, classifier.hidden_gradient, row_count, class_count)
    backpropagate_relu(classifier.hidden_gradient, classifier.hidden, row_count, HIDDEN_LAYER_WIDTH)
    multiply_matrices(gradient, classifier.hidden, classifier.output_weight_gradient, class_count, row_count)
    apply_adam_to_rows(classifier.output_layer, 0, classifier.output_weight_gradient, class_count, step_size)
    for label in range(class_count):
        bias_gradient = broadcast_scalar(0)
        for j in range(0, row_count, LANES):
            bias_gradient += load_vector(gradient, label, j)
        classifier.output_bias_gradient[0, label] = sum_lanes(bias_gradient)
    apply_adam_to_rows(classifier.output_bias, 0, classifier.output_bias_gradient, 1, step_size)


@compile_inline
def compute_class_probabilities(classifier: ClassifierState, unique_row_count: int) -> None:
    apply_bias_and_relu(classifier.hidden_layer, classifier.hidden, unique_row_count)
    transpose_matrix(classifier.hidden, classifier.hidden_transposed)
    weights, scores = classifier.output_layer.weights, classifier.scores
    multiply_matrices(weights, classifier.hidden_transposed, scores, len(scores), classifier.hidden.shape[1])
    _apply_softmax(scores, classifier.output_bias.weights, classifier.logit_offsets)


@compile_inline
def backpropagate_classifier(classifier: ClassifierState, unique_row_count: int, step_size: float) -> None:
    _compute_loss_gradient(classifier.scores, classifier.target_sums)
    _backpropagate_output_layer(classifier, unique_row_count, step_size)
    update_bias(classifier.hidden_layer.parameters, classifier.hidden_gradient, unique_row_count, step_size)


@compile_helper
def copy_probabilities(classifier: ClassifierState, batch: IndexArray, probabilities: FloatArray) -> None:
    for i in range(len(batch)):
        for label in range(len(classifier.scores)):
            probabilities[batch[i], label] = load_scalar(classifier.scores, label, classifier.unique_row_indices[i])
