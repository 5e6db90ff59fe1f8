"""Maps the values of `category` features to codes.

The n values of a vocabulary have the codes 1 to n. Other values up to MAX_CATEGORY_VALUE are spread over the remaining
codes by their remainder, so consecutive values differ. A fraction is rounded down. A value that is out of range, or
for which no code remains, has OTHER_CODE.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from models.arrays import AnyArray, FloatArray, IntArray
from models.schema import MAX_CATEGORY_CODE, MAX_CATEGORY_VALUE, Feature

OTHER_CODE = 0
NOT_A_CATEGORY = -1
# Values are clipped to [0, OVERFLOW_VALUE], and both bounds have OTHER_CODE.
OVERFLOW_VALUE = MAX_CATEGORY_VALUE + 1


@dataclass(frozen=True, eq=False)
class CategoryTables:
    """The code of a cell is `codes[offsets[feature] + clipped value]`. Features with equal vocabularies share codes."""

    codes: IntArray
    offsets: IntArray  # NOT_A_CATEGORY for a feature of another kind
    representatives: FloatArray  # a value for each feature and code

    @property
    def columns(self) -> AnyArray:
        return np.flatnonzero(self.offsets != NOT_A_CATEGORY)

    def encode_cells(self, cells: FloatArray, feature_indices: AnyArray) -> IntArray:
        """Return the codes of `cells`. `feature_indices` must be category features, and broadcast to `cells`."""
        values = np.fmin(np.fmax(cells, 0), OVERFLOW_VALUE).astype(np.int32)
        codes: IntArray = self.codes.take(self.offsets.take(feature_indices) + values)
        return codes


@lru_cache(2)
def build_category_tables(features: tuple[Feature, ...]) -> CategoryTables:
    offsets = np.full(len(features), NOT_A_CATEGORY, np.int32)
    representatives = np.full((len(features), MAX_CATEGORY_CODE + 1), OVERFLOW_VALUE, np.float32)
    vocabularies = list(dict.fromkeys(feature.categories for feature in features if feature.kind == "category"))
    codes = np.empty((len(vocabularies), OVERFLOW_VALUE + 1), np.int32)
    for index, vocabulary in enumerate(vocabularies):
        codes[index] = _assign_codes(vocabulary)
        columns = np.flatnonzero([feature.categories == vocabulary for feature in features])
        offsets[columns] = index * codes.shape[1]
        used_codes, first_indices = np.unique(codes[index, 1:], return_index=True)
        representatives[columns[:, None], used_codes] = first_indices + 1
    return CategoryTables(codes.ravel(), offsets, representatives)


def _assign_codes(vocabulary: tuple[int, ...]) -> IntArray:
    """Return the code of each value from 0 to OVERFLOW_VALUE."""
    codes = np.full(OVERFLOW_VALUE + 1, OTHER_CODE, np.int32)
    if shared_code_count := MAX_CATEGORY_CODE - len(vocabulary):
        codes[1:-1] = len(vocabulary) + 1 + np.arange(1, OVERFLOW_VALUE) % shared_code_count
    codes[list(vocabulary)] = np.arange(1, len(vocabulary) + 1)
    return codes
