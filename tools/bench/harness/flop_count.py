"""Counts the floating-point operations of training, and measures a core's peak throughput.

Only useful operations count: none for padding, for zeros, or for work that rows of a batch share.
"""

from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from models import encoding
from models.arrays import FloatArray
from models.dimensions import CONV_KERNEL_SIZE, FIRST_LAYER_WIDTH, HIDDEN_LAYER_WIDTH
from models.model import Model
from models.training.keras_network import import_tensorflow
from tools.bench.harness.measurement import create_cpu_rate_sampler

GIGA = 1e9
SGEMM_MATRIX_SIZE = 1536

_DENSE_FLOPS_PER_WEIGHT = 6  # a multiply-add each for the output, the input gradient and the weight gradient
_ADAM_FLOPS_PER_WEIGHT = 12


def create_sgemm_sampler() -> Callable[[], float]:
    """Return a sampler of GFLOP/s in the faster of NumPy and TensorFlow; either can lack kernels for this CPU."""
    tf, matrix = import_tensorflow(), np.ones((SGEMM_MATRIX_SIZE, SGEMM_MATRIX_SIZE), np.float32)
    tensor, gflop_count = tf.constant(matrix), 2 * SGEMM_MATRIX_SIZE**3 / GIGA
    samplers = (
        create_cpu_rate_sampler(gflop_count, lambda: matrix @ matrix),
        create_cpu_rate_sampler(gflop_count, lambda: tensor @ tensor),
    )
    return lambda: max(sampler() for sampler in samplers)


def count_flops_per_row(model: Model, features: FloatArray) -> float:
    """Return the mean operation count per row, with `features` batched in their given order."""
    batch_size, count_batch_flops = (
        model.spec.recipe.batch_size,
        _count_cnn_flops if model.spec.recipe.network == "cnn" else _count_bucket_flops,
    )
    return sum(
        count_batch_flops(model, features[start : start + batch_size]) for start in range(0, len(features), batch_size)
    ) / len(features)


def _count_bucket_flops(model: Model, batch: FloatArray) -> int:
    unique_rows = np.unique(encoding.encode_buckets(model.schema, batch), axis=0)
    buckets = unique_rows[unique_rows != encoding.ABSENT_BUCKET]
    dense_weight_count = HIDDEN_LAYER_WIDTH * (FIRST_LAYER_WIDTH + len(model.schema.classes))
    return (2 * len(buckets) + _ADAM_FLOPS_PER_WEIGHT * len(np.unique(buckets))) * FIRST_LAYER_WIDTH + (
        _DENSE_FLOPS_PER_WEIGHT * len(unique_rows) + _ADAM_FLOPS_PER_WEIGHT
    ) * dense_weight_count


def _count_cnn_flops(model: Model, batch: FloatArray) -> int:
    is_nonzero_window = sliding_window_view(
        encoding.scale_min_max(batch, *model.spec.feature_bounds), CONV_KERNEL_SIZE, axis=1
    ).any(axis=2)
    # The all-zero windows of a position count once.
    window_count = int(is_nonzero_window.sum() + (~is_nonzero_window).any(axis=0).sum())
    # The convolution needs no input gradient.
    window_flops = (
        _DENSE_FLOPS_PER_WEIGHT - 2
    ) * CONV_KERNEL_SIZE * FIRST_LAYER_WIDTH + _DENSE_FLOPS_PER_WEIGHT * FIRST_LAYER_WIDTH * HIDDEN_LAYER_WIDTH
    output_flops = _DENSE_FLOPS_PER_WEIGHT * HIDDEN_LAYER_WIDTH * len(model.schema.classes)
    weight_count = sum(tensor.size for tensor in model.weights.tensors.values())
    return window_count * window_flops + len(batch) * output_flops + _ADAM_FLOPS_PER_WEIGHT * weight_count
