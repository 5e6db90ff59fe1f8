"""Converts sensors' messages to rows in a model's column order. Columns match by name, never by position."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from models.arrays import FloatArray, IndexArray
from models.schema import Schema, encode_text, normalize_name, normalize_text
from models.sensor_columns import partition_missing_features
from wire.errors import WireError
from wire.messages.batch import JsonRow

_MAX_CACHED_LAYOUTS = 64
_FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass(frozen=True, eq=False)
class ColumnLayout:
    """The position of each of a model's features among a batch's columns."""

    column_indices: IndexArray  # 0 for an absent feature
    absent_indices: IndexArray  # of the features that the batch's sensor is too old to have
    absent_features: tuple[str, ...]


class ColumnMapper:
    """`allow_subset` is passed to `partition_missing_features`."""

    def __init__(self, schema: Schema, allow_subset: bool = False) -> None:
        self._allow_subset = allow_subset
        self._feature_names = schema.feature_names
        self._index_by_name = {normalize_name(name): index for index, name in enumerate(schema.feature_names)}
        self._is_text = [feature.kind == "text" for feature in schema.features]
        self.get_layout = lru_cache(_MAX_CACHED_LAYOUTS)(self._build_layout)

    def select_features(self, columns: tuple[str, ...], values: FloatArray) -> FloatArray:
        if columns == self._feature_names:
            return values
        layout = self.get_layout(columns)
        features = values.take(layout.column_indices, axis=1)
        if layout.absent_features:
            features[:, layout.absent_indices] = 0
        return features

    def _build_layout(self, columns: tuple[str, ...]) -> ColumnLayout:
        """Raises WireError if `columns` lacks a required feature."""
        index_by_name = {normalize_name(name): index for index, name in enumerate(columns)}
        missing_names, absent_names = partition_missing_features(self._feature_names, index_by_name, self._allow_subset)
        if missing_names:
            raise WireError(f"the rows lack columns that the model reads: {', '.join(missing_names[:10])}")
        indices = np.array([index_by_name.get(normalize_name(name), -1) for name in self._feature_names])
        return ColumnLayout(indices.clip(0), np.flatnonzero(indices < 0), tuple(absent_names))

    def convert_json_row(self, row: JsonRow) -> list[float]:
        """Return the feature values of `row`, with 0 for an omitted field. Raises WireError if it has no feature."""
        values = [0.0] * len(self._is_text)
        has_feature = False
        for name, cell in row.items():
            index = self._index_by_name.get(name)
            if index is None and (index := self._index_by_name.get(normalize_name(name))) is None:
                continue
            has_feature = True
            if cell:
                values[index] = encode_text(str(cell)) if self._is_text[index] else _parse_number(name, cell)
        if not has_feature:
            raise WireError(f"the row has none of the model's features, such as {self._feature_names[0]}")
        return values


def _parse_number(name: str, cell: Any) -> float:
    try:
        value = float(normalize_text(cell) or 0) if isinstance(cell, str) else float(cell)
    except ValueError, TypeError, OverflowError:
        raise WireError(f"field {name[:80]!r} is not a number") from None
    return value if -_FLOAT32_MAX <= value <= _FLOAT32_MAX else _FLOAT32_MAX if value > 0 else -_FLOAT32_MAX
