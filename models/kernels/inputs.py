"""Converts raw rows to the input of each network's kernels, in chunks to bound temporary memory."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from models import encoding
from models.arrays import AnyArray, FloatArray, IndexArray, IntArray
from models.categories import NOT_A_CATEGORY, OVERFLOW_VALUE, build_category_tables
from models.encoding import BUCKETS_PER_FEATURE, LOOKUP_KEY_COUNT, MIN_PRESENT_MAGNITUDE
from models.kernels.bucket_network import SparseRows
from models.kernels.decorators import compile_inline, compile_kernel
from models.kernels.simd import LANES, compute_abs, compute_at_least_mask, count_trailing_zeros, load_vector
from models.schema import MAX_TEXT_CODE, Schema

_CHUNK_CELLS = 1 << 16
_MAX_HASH_TABLE_SLOTS = 1 << 16
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D  # any large odd number
_KEY_DIVISOR = np.uint32(2**32 // LOOKUP_KEY_COUNT)
_MASK_BITS = 64


class _BucketEncoder(NamedTuple):
    column_masks: NDArray[np.uint64]  # one bit for each input column, set if it is a feature
    feature_by_column: NDArray[np.uint32]
    buckets_by_key: IntArray
    is_text: AnyArray
    category_codes: IntArray
    category_offsets: IntArray


def _build_encoder(schema: Schema, column_indices: IndexArray, column_count: int) -> _BucketEncoder:
    """`column_indices` has the input column of each feature."""
    padded_count = -(-column_count // _MASK_BITS) * _MASK_BITS
    is_feature, feature_by_column = np.zeros(padded_count, np.bool_), np.zeros(padded_count, np.uint32)
    is_feature[column_indices], feature_by_column[column_indices] = True, np.arange(len(column_indices))
    tables = build_category_tables(schema.features)
    return _BucketEncoder(
        np.packbits(is_feature, bitorder="little").view("<u8"),
        feature_by_column,
        encoding.build_bucket_lookup(schema.features),
        np.array([feature.kind == "text" for feature in schema.features]),
        tables.codes,
        tables.offsets,
    )


def _iter_chunks(x: AnyArray) -> Iterator[slice]:
    row_count = _CHUNK_CELLS // x.shape[1]
    return (slice(start, start + row_count) for start in range(0, len(x), row_count))


@compile_inline
def _compute_lookup_key(value: float, is_text: bool) -> np.uint32:
    """Compute `encoding.compute_lookup_keys` for one cell."""
    code = np.uint32(min(abs(value), MAX_TEXT_CODE))
    return code if is_text else np.float32(value).view(np.uint32) // _KEY_DIVISOR


@compile_inline
def _compute_presence_mask(x: FloatArray, row: int, first_column: int) -> np.uint64:
    """Return a mask of the present cells among the _MASK_BITS columns of `row` from `first_column`."""
    mask, column, end = np.uint64(0), first_column, min(first_column + _MASK_BITS, x.shape[1])
    while column + LANES <= end:
        lane_mask = compute_at_least_mask(compute_abs(load_vector(x, row, column)), MIN_PRESENT_MAGNITUDE)
        mask |= lane_mask << np.uint64(column - first_column)
        column += LANES
    while column < end:
        mask |= np.uint64(abs(x[row, np.uintp(column)]) >= MIN_PRESENT_MAGNITUDE) << np.uint64(column - first_column)
        column += 1
    return mask


@compile_inline
def _are_patterns_equal(cells: NDArray[np.uint32], start: int, end: int, other_start: int, other_end: int) -> bool:
    if end - start != other_end - other_start:
        return False
    difference = 0
    for offset in range(end - start):
        difference |= cells[np.uintp(start + offset)] ^ cells[np.uintp(other_start + offset)]
    return difference == 0


@compile_kernel
def _append_rows(
    x: FloatArray, encoder: _BucketEncoder, rows: SparseRows, first_row: int, pattern_count: int, hash_table: IndexArray
) -> int:
    """Append the bucket patterns of `x`, whose first row has index `first_row`. Return the new `pattern_count`.

    `hash_table` maps a hash to an earlier pattern. A pattern that was evicted from it is stored again.
    """
    column_masks, feature_by_column, buckets_by_key, is_text, category_codes, category_offsets = encoder
    pattern_indices, pattern_offsets, cells, _ = rows
    for i in range(len(x)):
        start = end = pattern_offsets[pattern_count]
        for word in range(len(column_masks)):
            mask = _compute_presence_mask(x, i, word * _MASK_BITS) & column_masks[word]
            while mask:
                cells[np.uintp(end)] = word * _MASK_BITS + count_trailing_zeros(mask)
                mask &= mask - np.uint64(1)
                end += 1
        digest = 0
        for offset in range(start, end):
            column = cells[np.uintp(offset)]
            feature = feature_by_column[column]
            value, category_offset = x[i, column], category_offsets[feature]
            if category_offset == NOT_A_CATEGORY:
                key = _compute_lookup_key(value, is_text[feature])
            else:
                key = np.uint32(category_codes[category_offset + int(min(max(value, 0), OVERFLOW_VALUE))])
            bucket = buckets_by_key[feature, key]
            cells[np.uintp(offset)] = bucket
            digest = (digest + bucket) * _HASH_MULTIPLIER
        slot = digest >> 40 & (len(hash_table) - 1)
        pattern_index = hash_table[slot]
        if pattern_index >= pattern_count or not _are_patterns_equal(
            cells, start, end, pattern_offsets[pattern_index], pattern_offsets[pattern_index + 1]
        ):
            pattern_index = hash_table[slot] = pattern_count
            pattern_count += 1
            pattern_offsets[pattern_count] = end
        pattern_indices[first_row + i] = pattern_index
    return pattern_count


def _allocate_buffers(row_count: int, feature_count: int) -> tuple[SparseRows, IndexArray]:
    """Return the `rows` and `hash_table` of `_append_rows`."""
    # Sized for the worst case; unwritten pages are never resident.
    rows = SparseRows(
        pattern_indices=np.empty(row_count, np.intp),
        pattern_offsets=np.zeros(row_count + 1, np.intp),
        embedding_indices=np.empty(row_count * feature_count + 1, np.uint32),
        last_unique_row_indices=np.zeros(row_count, np.uint32),
    )
    return rows, np.zeros(min(_MAX_HASH_TABLE_SLOTS, 4 << row_count.bit_length()), np.intp)


def _require_kernel_layout(x: FloatArray) -> FloatArray:
    """Return `x` with the one memory layout that `_append_rows` is compiled for."""
    return np.require(x, requirements=("C", "A", "W"))


class PatternEncoder:
    """Encodes rows of `column_count` columns, of which `column_indices` are the features of `schema`."""

    def __init__(self, schema: Schema, column_indices: IndexArray, column_count: int) -> None:
        self._encoder = _build_encoder(schema, column_indices, column_count)
        self._feature_count, self._column_count = len(schema.features), column_count

    def encode_rows(self, x: FloatArray) -> tuple[SparseRows, int]:
        """Return the sparse rows, whose `embedding_indices` are buckets, and their pattern count."""
        if x.shape[1] != self._column_count:
            raise ValueError(f"x has {x.shape[1]} columns; column_count is {self._column_count}.")
        rows, hash_table = _allocate_buffers(len(x), self._feature_count)
        return rows, _append_rows(_require_kernel_layout(x), self._encoder, rows, 0, 0, hash_table)


def encode_sparse_rows(schema: Schema, *feature_matrices: FloatArray) -> tuple[SparseRows, IntArray]:
    """Return the concatenated rows in sparse form, and the ascending buckets that `embedding_indices` refers to."""
    row_count, feature_count = sum(map(len, feature_matrices)), len(schema.features)
    rows, hash_table = _allocate_buffers(row_count, feature_count)
    encoder = _build_encoder(schema, np.arange(feature_count), feature_count)
    first_row = pattern_count = 0
    for x in feature_matrices:
        for chunk in _iter_chunks(x):
            chunk_rows = _require_kernel_layout(x[chunk])
            pattern_count = _append_rows(chunk_rows, encoder, rows, first_row, pattern_count, hash_table)
            first_row += len(chunk_rows)
    cells = rows.embedding_indices[: rows.pattern_offsets[pattern_count], None]
    return rows, _renumber_buckets(cells, feature_count * BUCKETS_PER_FEATURE)


def _renumber_buckets(cells: NDArray[np.uint32], bucket_count: int) -> IntArray:
    """Replace each bucket in `cells` with its rank among the buckets that occur, and return those buckets."""
    is_used = np.zeros(bucket_count, np.bool_)
    for chunk in _iter_chunks(cells):
        is_used.put(cells[chunk], True)
    buckets = np.flatnonzero(is_used).astype(np.int32)
    ranks = np.empty(bucket_count, np.uint32)
    ranks[buckets] = np.arange(len(buckets))
    for chunk in _iter_chunks(cells):
        cells[chunk] = ranks.take(cells[chunk])
    return buckets


def scale_rows(x: FloatArray, low: FloatArray, high: FloatArray) -> FloatArray:
    scaled = np.empty(x.shape, np.float32)
    for chunk in _iter_chunks(x):
        scaled[chunk] = encoding.scale_min_max(x[chunk], low, high)
    return scaled
