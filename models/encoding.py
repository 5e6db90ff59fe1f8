"""Encodes raw features as network inputs.

The default network reads logarithmic buckets, four per doubling. A bucket is a float32's exponent and first two
mantissa bits, so its edges are exact (1, 1.25, 1.5, 1.75, 2, 2.5, ...) and need no statistics of the data. The
bucket of a text or category feature is its code. The paper's CNN reads min-max scaled values.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from models.arrays import AnyArray, FloatArray, IntArray
from models.categories import NOT_A_CATEGORY, build_category_tables
from models.schema import MAX_TEXT_CODE, Feature, Schema

BUCKETS_PER_DOUBLING = 4
MAGNITUDE_COUNT = 256
BUCKETS_PER_FEATURE = 2 * MAGNITUDE_COUNT  # positive values, then negative ones
MIN_EXPONENT = -20  # a microsecond, in seconds
ABSENT_BUCKET = -1

# A smaller magnitude counts as absent. This excludes denormals, which some runtimes flush to zero.
MIN_PRESENT_MAGNITUDE = np.float32(2.0**-100)

_MANTISSA_SHIFT = 21
LOOKUP_KEY_COUNT = 1 << (32 - _MANTISSA_SHIFT)
_MAGNITUDE_OFFSET = (127 + MIN_EXPONENT) * BUCKETS_PER_DOUBLING

# The lower edge of each magnitude, followed by the upper edge of the last.
_EDGE_BITS = (np.arange(MAGNITUDE_COUNT + 1, dtype=np.int32) + _MAGNITUDE_OFFSET) << _MANTISSA_SHIFT
BUCKET_EDGES: FloatArray = _EDGE_BITS.view(np.float32)


class EmbeddingTable(NamedTuple):
    """The default network's first layer. It adds `embeddings[index_by_bucket[bucket]]` of each bucket to `bias`."""

    embeddings: FloatArray
    index_by_bucket: IntArray
    bias: FloatArray


def encode_buckets(schema: Schema, x: FloatArray) -> IntArray:
    """Return each cell's bucket, numbered across all features, or ABSENT_BUCKET for zero and NaN."""
    return _compute_buckets(schema.features, x)


def _compute_buckets(features: tuple[Feature, ...], x: FloatArray) -> IntArray:
    kinds = np.array([feature.kind for feature in features])
    magnitudes = np.abs(x)
    buckets = np.clip((magnitudes.view(np.int32) >> _MANTISSA_SHIFT) - _MAGNITUDE_OFFSET, 0, MAGNITUDE_COUNT - 1)
    buckets += (x < 0) * np.int32(MAGNITUDE_COUNT)
    buckets[:, kinds == "presence"] = 0
    buckets[:, kinds == "text"] = np.fmin(magnitudes[:, kinds == "text"], MAX_TEXT_CODE)
    tables = build_category_tables(features)
    buckets[:, tables.columns] = tables.encode_cells(x[:, tables.columns], tables.columns)
    buckets += np.arange(len(kinds), dtype=np.int32) * BUCKETS_PER_FEATURE
    return np.where(magnitudes >= MIN_PRESENT_MAGNITUDE, buckets, np.int32(ABSENT_BUCKET))


def compute_lookup_keys(cells: FloatArray, is_text: AnyArray) -> AnyArray:
    """Return a key below LOOKUP_KEY_COUNT for each present cell: its text code, or the high bits of its float32.

    The key of a category cell is its code, which the caller must substitute.
    """
    codes = np.minimum(np.abs(cells), MAX_TEXT_CODE).astype(np.uint32)
    return np.where(is_text, codes, cells.view(np.uint32) >> _MANTISSA_SHIFT)


@lru_cache(1)
def build_bucket_lookup(features: tuple[Feature, ...]) -> IntArray:
    """Return a table of buckets indexed by feature and lookup key: a faster equivalent of `encode_buckets`."""
    key = np.arange(LOOKUP_KEY_COUNT, dtype=np.uint32)[:, None]
    is_text = [feature.kind == "text" for feature in features]
    examples = np.where(is_text, key.astype(np.float32) + 0.5, (key << _MANTISSA_SHIFT).view(np.float32))
    examples[np.isnan(examples)] = 0
    tables = build_category_tables(features)
    examples[: tables.representatives.shape[1], tables.columns] = tables.representatives[tables.columns].T
    return np.ascontiguousarray(_compute_buckets(features, examples).T)


def decode_buckets(schema: Schema, buckets: AnyArray) -> FloatArray:
    """Return a representative raw value for each of `buckets`."""
    feature, local_bucket = np.divmod(buckets, BUCKETS_PER_FEATURE)
    is_text = np.array([feature.kind == "text" for feature in schema.features]).take(feature, mode="clip")
    signed_edges = np.concatenate([BUCKET_EDGES[:-1], -BUCKET_EDGES[:-1]])
    values = np.where(is_text, local_bucket, signed_edges[local_bucket])
    tables = build_category_tables(schema.features)
    is_category = tables.offsets.take(feature, mode="clip") != NOT_A_CATEGORY
    return np.where(is_category, tables.representatives.take(buckets, mode="clip"), values).astype(np.float32)


def compute_scale_factors(low: FloatArray, high: FloatArray) -> FloatArray:
    """Return 1 / (high - low) for each feature, or 0 for a constant feature."""
    span = high.astype(np.float64) - low
    return np.divide(1, span, out=np.zeros_like(span), where=span > MIN_PRESENT_MAGNITUDE).astype(np.float32)


def scale_min_max(x: FloatArray, low: FloatArray, high: FloatArray) -> FloatArray:
    """Return `x` scaled to [0, 1]. NaN is read as zero, and values outside [low, high] are clipped."""
    clipped: FloatArray = np.clip(np.where(np.isnan(x), np.float32(0), x), low, high)
    return (clipped - low) * compute_scale_factors(low, high)
