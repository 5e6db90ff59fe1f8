"""Inference of the features of a column whose kind is not predefined."""

import re

import numpy as np

from models.arrays import AnyArray
from models.encoding import encode_buckets
from models.schema import MAX_CATEGORY_CODE, MAX_CATEGORY_VALUE, Feature, Schema
from models.tables import cells

MAX_UNNAMED_CODES = 64  # distinct values of a code column that its name does not identify
MIN_ROWS_PER_CODE = 20

_CODE_NAME_PATTERN = re.compile(r"(port|flags?|proto|protocol|code|type|status|state|service|[._]p)$")


def infer_features(name: str, column: cells.CellArray) -> list[Feature]:
    """Return the column's feature, followed by a wide hash feature if distinct texts share a text code."""
    numbers = cells.convert_keywords_to_numbers(column)
    if 2 * np.isnan(numbers).sum() <= np.count_nonzero(numbers):
        return [_infer_numeric_feature(name, numbers[np.abs(numbers) > 0])]
    feature = Feature(name, "text")
    hashes = cells.compute_text_hashes(column)
    distinct_hashes = np.unique(hashes[hashes >= 0])
    if len(np.unique(distinct_hashes % MAX_CATEGORY_CODE)) == len(distinct_hashes):
        return [feature]
    wide_codes = 1 + hashes[hashes >= 0] % MAX_CATEGORY_VALUE
    return [feature, _build_category_feature(name + cells.WIDE_HASH_SUFFIX, wide_codes)]


def _infer_numeric_feature(name: str, present_values: cells.CellArray) -> Feature:
    """Return a category for integer codes of which two share a logarithmic bucket, otherwise a number."""
    feature = Feature(name)
    if not (
        (present_values > 0) & (present_values <= MAX_CATEGORY_VALUE) & (np.rint(present_values) == present_values)
    ).all():
        return feature
    codes = np.flatnonzero(np.bincount(present_values.astype(np.int32)))
    has_few_codes = len(codes) <= min(MAX_UNNAMED_CODES, len(present_values) // MIN_ROWS_PER_CODE)
    if not (has_few_codes or _CODE_NAME_PATTERN.search(name)):
        return feature
    buckets = encode_buckets(Schema((feature,), ("Normal", "Attack"), ()), codes.astype(np.float32)[:, None])
    return feature if len(np.unique(buckets)) == len(codes) else _build_category_feature(name, present_values)


def _build_category_feature(name: str, values: AnyArray) -> Feature:
    codes, counts = np.unique(values.astype(np.int32), return_counts=True)
    if codes[-1] <= MAX_CATEGORY_CODE:
        return Feature(name, "category")
    if len(codes) > MAX_CATEGORY_CODE:
        # The most frequent values get half of the codes, and the others share the rest.
        codes = np.sort(codes[np.argsort(-counts, kind="stable")[: MAX_CATEGORY_CODE // 2]])
    return Feature(name, "category", tuple(codes.tolist()))
