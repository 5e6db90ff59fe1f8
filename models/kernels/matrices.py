"""Matrix arithmetic. The width of a matrix that is accessed in vectors is a multiple of `LANES`.

Scratch matrices are sized for a full batch, so each function takes the `row_count` in use.
"""

import math

import numpy as np

from models.arrays import FloatArray
from models.kernels.decorators import compile_helper, compile_inline
from models.kernels.simd import (
    CACHE_LINE_BYTES,
    LANES,
    TILE_SIZE,
    Vector,
    broadcast_scalar,
    load_scalar,
    load_vector,
    select_if_greater,
    store_vector,
    transpose_tile,
)


def round_up_to_lanes(width: int) -> int:
    return -(-width // LANES) * LANES


def allocate_aligned_zeros(*shape: int) -> FloatArray:
    """Return float32 zeros aligned to a cache line, so that no vector load spans two lines."""
    byte_count = 4 * math.prod(shape)
    buffer = np.zeros(byte_count + CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(shape, np.float32, buffer, -buffer.ctypes.data % CACHE_LINE_BYTES)


@compile_inline
def multiply_four_rows(
    a: FloatArray, row_indices: tuple[int, int, int, int], b: FloatArray, column: int, depth: int
) -> tuple[Vector, Vector, Vector, Vector]:
    """Return a[row_indices, :depth] @ b[:depth, column : column + LANES]. The four rows share each load of `b`."""
    sum0 = sum1 = sum2 = sum3 = broadcast_scalar(0)
    for k in range(depth):
        b_vector = load_vector(b, k, column)
        sum0 += load_scalar(a, row_indices[0], k) * b_vector
        sum1 += load_scalar(a, row_indices[1], k) * b_vector
        sum2 += load_scalar(a, row_indices[2], k) * b_vector
        sum3 += load_scalar(a, row_indices[3], k) * b_vector
    return sum0, sum1, sum2, sum3


@compile_helper
def multiply_matrices(a: FloatArray, b: FloatArray, out: FloatArray, row_count: int, depth: int) -> None:
    """Compute out[:row_count] = a[:row_count, :depth] @ b[:depth]."""
    last_row = row_count - 1
    for i in range(0, row_count, 4):
        # A partial last block repeats its last row.
        block = i, min(i + 1, last_row), min(i + 2, last_row), min(i + 3, last_row)
        for j in range(0, b.shape[1], LANES):
            sums = multiply_four_rows(a, block, b, j, depth)
            for k in range(4):
                store_vector(out, block[k], j, sums[k])


@compile_helper
def transpose_matrix(matrix: FloatArray, out: FloatArray) -> None:
    """Compute out = matrix[: out.shape[1]].T."""
    for i in range(0, out.shape[1], TILE_SIZE):
        for j in range(0, out.shape[0], TILE_SIZE):
            transpose_tile(matrix, i, j, out)


@compile_inline
def apply_relu(value: Vector) -> Vector:
    return select_if_greater(value, 0, value, 0)


@compile_inline
def backpropagate_relu(gradient: FloatArray, activation: FloatArray, row_count: int, width: int) -> None:
    for i in range(row_count):
        for j in range(0, width, LANES):
            masked_gradient = select_if_greater(load_vector(activation, i, j), 0, load_vector(gradient, i, j), 0)
            store_vector(gradient, i, j, masked_gradient)


@compile_helper
def add_row(source: FloatArray, source_row: int, target: FloatArray, target_row: int) -> None:
    """Compute target[target_row] += source[source_row]."""
    for j in range(0, source.shape[1], LANES):
        store_vector(target, target_row, j, load_vector(target, target_row, j) + load_vector(source, source_row, j))


@compile_helper
def clear_rows(matrix: FloatArray, row_count: int) -> None:
    for i in range(row_count):
        for j in range(0, matrix.shape[1], LANES):
            store_vector(matrix, i, j, 0)
