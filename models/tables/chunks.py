"""Streaming of tables as chunks of a model's features, in constant memory."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from models.arrays import FloatArray, IntArray
from models.errors import DataError
from models.schema import MAX_CLASSES, Feature, Schema, normalize_name
from models.sensor_columns import partition_missing_features
from models.tables import cells, label_columns, labels
from models.tables.file_classes import assign_file_classes
from models.tables.reader import TableBatch, TableReader, format_names, open_tables

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class TableChunk:
    path: Path
    first_row_index: int  # zero-based in each file, excluding the header and blank rows
    x: FloatArray
    y: IntArray | None
    new_classes: tuple[str, ...] = ()  # attack classes that the schema lacks; `y` numbers them after its classes


def _get_source_column(table: TableReader, feature_name: str) -> str:
    """Return the column that a feature is read from. A code or wide hash is computed unless the table has it."""
    name = normalize_name(feature_name)
    if name not in table.column_indices and name + cells.TEXT_CODE_SUFFIX in table.column_indices:
        return name + cells.TEXT_CODE_SUFFIX
    return name if name in table.column_indices else name.removesuffix(cells.WIDE_HASH_SUFFIX)


def _require_features(table: TableReader, schema: Schema) -> None:
    available_names = {*table.column_indices, *(name + cells.WIDE_HASH_SUFFIX for name in table.column_indices)}
    available_names |= {name.removesuffix(cells.TEXT_CODE_SUFFIX) for name in table.column_indices}
    missing_names, absent_names = partition_missing_features(schema.feature_names, available_names)
    if missing_names:
        raise DataError(
            f"{table.path} is missing columns that the model reads: {format_names(missing_names)}. "
            f"Add them, or use a model trained on this table's columns (found: {table.column_summary})."
        )
    if absent_names:
        log.warning(
            "%s is from a sensor that is too old for some detections. These columns are read as absent: %s. "
            "Extract the capture again to get them.",
            table.path,
            format_names(absent_names),
        )


def _extract_features(batch: TableBatch, schema: Schema, text_cell_counts: Counter[str]) -> FloatArray:
    columns = np.zeros((len(schema.features), len(batch)), np.float32)
    for index, feature in enumerate(schema.features):
        if (name := _get_source_column(batch.table, feature.name)) not in batch.table.column_indices:
            continue  # optional, since `_require_features` passed
        column = batch.parse_column(name)
        if name == normalize_name(feature.name) + cells.TEXT_CODE_SUFFIX:
            feature = Feature(feature.name)
        elif name != normalize_name(feature.name):
            column = cells.to_wide_hashes(column)
        if feature.kind in ("number", "category"):
            text_cell_counts[feature.name] += cells.count_non_numeric_cells(column)
        columns[index] = cells.to_feature_values(column, feature)
    return np.ascontiguousarray(columns.T)


def _assign_new_class(schema: Schema, label: str, new_labels: dict[str, str]) -> int | None:
    """Return the class index of an attack label that `schema` lacks, and record the label in `new_labels`."""
    key = labels.normalize_label(label)
    if key in ("", "0") or len(new_labels) == MAX_CLASSES:  # 0 usually means normal, so it needs --normal.
        return None
    if key not in new_labels:
        log.warning(
            'The model has no class "%s", so it counts as an attack. If it is benign, pass --normal.',
            format_names([label]),
        )
        new_labels[key] = labels.format_label(label)
    if _is_binary_schema(schema):
        return schema.classes.index(labels.ATTACK_CLASS)
    return len(schema.classes) + list(new_labels).index(key)


def _is_binary_schema(schema: Schema) -> bool:
    return set(schema.classes) - set(schema.normal) == {labels.ATTACK_CLASS}


def _extract_class_indices(
    batch: TableBatch, schema: Schema, column: str, normal_labels: Sequence[str], new_labels: dict[str, str] | None
) -> IntArray:
    texts, inverse_indices = label_columns.read_labels(batch, column)
    class_indices = [labels.find_class_index(schema, text, column, normal_labels) for text in texts]
    if new_labels is not None:
        class_indices = [
            _assign_new_class(schema, text, new_labels) if index is None else index
            for text, index in zip(texts, class_indices, strict=True)
        ]
    if None in class_indices:
        index = class_indices.index(None)
        location = f"{batch.table.path}, row {batch.first_row_index + int((inverse_indices == index).argmax()) + 1}"
        if not labels.normalize_label(texts[index]):
            raise DataError(f'{location} has no label in column "{column}". Label it or remove it.')
        label = format_names([texts[index]])
        raise DataError(
            f'{location}: "{label}" is not a class of the model ({format_names(schema.classes)}). '
            "Name benign labels with --normal, or the label column with --label."
        )
    return np.array(class_indices, np.int32)[inverse_indices]


def stream_chunks(
    paths: Sequence[Path],
    schema: Schema,
    label_column: str | None = None,
    with_labels: bool = False,
    normal_labels: Sequence[str] = (),
    allow_new_classes: bool = False,
    column_names: Sequence[str] = (),
) -> Iterator[TableChunk]:
    """Yield all rows in order, with their classes if `with_labels`.

    With `allow_new_classes`, a label that `schema` lacks is an attack instead of an error.
    Raises DataError for invalid input. All headers are validated before the first chunk.
    """
    tables = open_tables(paths, label_column, column_names)
    for table in tables:
        _require_features(table, schema)
    if with_labels and not label_column:
        assign_file_classes(tables, normal_labels)
        label_column = label_columns.find_attack_type_column(tables, normal_labels)
    columns = [label_columns.find_label_column(table, label_column) if with_labels else None for table in tables]
    new_labels: dict[str, str] | None = {} if allow_new_classes else None
    for table, column in zip(tables, columns, strict=True):
        text_cell_counts: Counter[str] = Counter()
        source_columns = dict.fromkeys(_get_source_column(table, name) for name in schema.feature_names)
        feature_columns = [name for name in source_columns if name in table.column_indices]
        text_columns = [] if column is None else label_columns.list_label_columns(table, column)
        for batch in table.read_batches(feature_columns, text_columns):
            y = None if column is None else _extract_class_indices(batch, schema, column, normal_labels, new_labels)
            x = _extract_features(batch, schema, text_cell_counts)
            new_classes = tuple(new_labels.values()) if new_labels and not _is_binary_schema(schema) else ()
            yield TableChunk(table.path, batch.first_row_index, x, y, new_classes)
        for name, count in (+text_cell_counts).items():
            log.warning('%s: text in the numeric column "%s" was read as 0 (%d cells)', table.path, name, count)
