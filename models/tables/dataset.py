"""Loading of labelled tables for training: one pass over the files, then removal of leaking columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from models.arrays import AnyArray, FloatArray, IntArray
from models.errors import DataError
from models.rows import LabeledRows
from models.schema import MAX_FEATURES, MAX_VOCABULARIES, Feature, Schema, normalize_name
from models.tables import cells, feature_kinds, identifiers, known_formats, label_columns, labels, leaks, ordered_split
from models.tables.column_selection import (
    MAX_NAME_CHARACTERS,
    ColumnSelection,
    DroppedItem,
    TableOptions,
    select_columns,
)
from models.tables.file_classes import assign_file_classes
from models.tables.reader import TableReader, format_names, open_tables
from models.tables.sparse_columns import SparseColumnBuffer

MAX_CELLS = 1 << 30
MAX_DISTINCT_NAMES = 1024  # distinct labels, or sites
EMPTY_SITE_NAME = "(empty)"


@dataclass(frozen=True, eq=False)
class Dataset:
    rows: LabeledRows
    site_indices: IntArray | None  # each row's index into `site_names`
    site_names: tuple[str, ...]
    rows_read: int
    row_numbers: AnyArray  # of each row among the rows read, from 1
    dropped: tuple[DroppedItem, ...]
    leaking_columns: tuple[leaks.LeakingColumn, ...]
    duplicate_count: int = 0  # retained rows that equal an earlier row
    test_mask: AnyArray | None = None  # the test rows, if `test_paths` or `split_by` determines them


class _CategoryEncoder:
    """Assigns indices to the labels or sites of a column, in order of first occurrence."""

    def __init__(self, column: str, option: str) -> None:
        self._column, self._option = column, option
        self._index_by_label: dict[str, int] = {}
        self._batch_indices: list[IntArray] = []
        self.names: list[str] = []

    def _encode_name(self, text: str) -> int:
        index = self._index_by_label.setdefault(labels.normalize_label(text), len(self.names))
        if index == len(self.names):
            if index == MAX_DISTINCT_NAMES or len(text) > MAX_NAME_CHARACTERS or "\n" in text.strip():
                raise DataError(
                    f'Column "{self._column}" should hold at most {MAX_DISTINCT_NAMES} different names, each one '
                    f'short line. Check {self._option}, and the value "{format_names([text])}".'
                )
            self.names.append(labels.format_label(text) or EMPTY_SITE_NAME)
        return index

    def add_batch(self, texts: list[str], inverse_indices: IntArray, row_mask: AnyArray) -> None:
        used_indices, row_indices = np.unique(inverse_indices[row_mask], return_inverse=True)
        self._batch_indices.append(
            np.array([self._encode_name(texts[index]) for index in used_indices], np.int32)[row_indices]
        )

    def get_row_indices(self) -> IntArray:
        return np.concatenate(self._batch_indices)


@dataclass(frozen=True, eq=False)
class _LabelledCells:
    buffer: SparseColumnBuffer
    label_encoder: _CategoryEncoder
    site_encoder: _CategoryEncoder | None
    rows_read: int  # including rows without a label
    label_mask: AnyArray  # whether each row that was read has a label
    identifier_reasons: dict[str, str | None]
    test_mask: AnyArray | None


def _read_labelled_rows(
    tables: Sequence[TableReader],
    test_tables: Sequence[TableReader],
    selection: ColumnSelection,
    on_progress: Callable[[int], None] | None,
) -> _LabelledCells:
    buffer, label_encoder, row_count = SparseColumnBuffer(), _CategoryEncoder(selection.label_column, "--label"), 0
    site_encoder = None if selection.site_column is None else _CategoryEncoder(selection.site_column, "--partition-by")
    site_columns = [] if selection.site_column is None else [selection.site_column]
    identifier_reasons: dict[str, str | None] = dict.fromkeys(selection.known_columns | selection.keep_columns)
    split_columns = [] if selection.split_column is None else [selection.split_column]
    sort_keys, test_masks, label_masks = [], [], []
    for table in (*tables, *test_tables):
        text_columns = label_columns.list_label_columns(table, selection.label_column) + site_columns + split_columns
        for batch in table.read_batches(selection.feature_columns, text_columns):
            row_count += len(batch)
            if row_count * len(selection.feature_columns) > MAX_CELLS:
                raise DataError(f"The tables have over {MAX_CELLS:,} cells. Give a sample, or use --drop.")
            texts, inverse_indices = label_columns.read_labels(batch, selection.label_column)
            has_label = np.array([bool(labels.normalize_label(text)) for text in texts])[inverse_indices]
            label_masks.append(has_label)
            label_encoder.add_batch(texts, inverse_indices, has_label)
            if site_encoder:
                site_encoder.add_batch(*batch.dictionary_encode(site_columns[0]), has_label)
            columns = [batch.parse_column(name)[has_label] for name in selection.feature_columns]
            for name, column in zip(selection.feature_columns, columns, strict=True):
                if name not in identifier_reasons and column.any():
                    identifier_reasons[name] = identifiers.find_identifier_reason(batch, name)
            buffer.append_block(columns)
            sort_keys += [ordered_split.read_sort_keys(batch, name)[has_label] for name in split_columns]
            test_masks.append(np.full(np.count_nonzero(has_label), table in test_tables))
            if on_progress:
                on_progress(row_count)
    pa.default_memory_pool().release_unused()
    if not label_encoder.names:
        file_names = format_names([table.path.name for table in tables])
        raise DataError(f'No row of {file_names} has a label in column "{selection.label_column}". Give labelled rows.')
    test_mask = np.concatenate(test_masks) if test_tables else None
    if split_columns:
        test_mask = ordered_split.mask_last_rows(np.concatenate(sort_keys))
    return _LabelledCells(
        buffer, label_encoder, site_encoder, row_count, np.concatenate(label_masks), identifier_reasons, test_mask
    )


def _update_hashes(hashes: NDArray[np.uint64], values: NDArray[np.uint64]) -> None:
    """Mix `values` into `hashes` in place, with SplitMix64's finalizer."""
    hashes ^= values
    hashes += np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        hashes ^= hashes >> np.uint64(shift)
        hashes *= np.uint64(factor)


def _find_drop_reason(name: str, column: cells.CellArray, y: IntArray) -> str | None:
    if leaks.is_label_copy(name, column, y):
        return "a copy of the label"
    if leaks.is_row_number(name, column):
        return "a row number"
    return "an identifier, different in nearly every row" if leaks.is_text_identifier(column) else None


def _analyze_columns(
    buffer: SparseColumnBuffer, selection: ColumnSelection, identifier_reasons: dict[str, str | None], y: IntArray
) -> tuple[dict[Feature, int], NDArray[np.uint64], list[DroppedItem]]:
    """Return each feature's column index in `buffer`, each row's hash, and the dropped items."""
    features: dict[Feature, int] = {}
    dropped = []
    hashes = np.zeros(len(y), np.uint64)
    _update_hashes(hashes, y.astype(np.uint64))
    for index, name in enumerate(selection.feature_columns):
        column = buffer.get_column(index)
        if name in selection.known_columns:
            column_features = [known_formats.get_known_feature(name)]
        elif name not in selection.keep_columns and (
            reason := identifier_reasons.get(name) or _find_drop_reason(name, column, y)
        ):
            dropped.append(DroppedItem(name, reason))
            continue
        else:
            column_features = feature_kinds.infer_features(name, column)
        kind = column_features[0].kind
        numbers = cells.convert_keywords_to_numbers(column)
        if kind in ("number", "category") and (text_count := int(np.isnan(numbers).sum())):
            dropped.append(
                DroppedItem(f"{_format_count(text_count, 'cell')} of {name}", "text among numbers, read as 0")
            )
        features |= dict.fromkeys(column_features, index)
        _update_hashes(hashes, (column if kind == "text" else numbers).view(np.uint64))
    vocabulary_count = len({feature.categories for feature in features if feature.kind == "category"})
    if len(features) > MAX_FEATURES or vocabulary_count > MAX_VOCABULARIES:
        raise DataError(
            f"The columns need {len(features)} features and {vocabulary_count} vocabularies; the limits are "
            f"{MAX_FEATURES} and {MAX_VOCABULARIES}. Remove some text or code columns with --drop."
        )
    return features, hashes, dropped


def _build_feature_matrix(
    buffer: SparseColumnBuffer, column_names: Sequence[str], features: dict[Feature, int], retained_mask: AnyArray
) -> FloatArray:
    def convert_column(column: cells.CellArray, name: str, feature: Feature) -> FloatArray:
        return cells.to_feature_values(column if feature.name == name else cells.to_wide_hashes(column), feature)

    x = np.empty((np.count_nonzero(retained_mask), len(features)), np.float32)
    read_offset = write_offset = 0
    for block in buffer.drain_blocks():
        row_mask = retained_mask[read_offset : read_offset + block.row_count]
        block_values = np.stack(
            [
                convert_column(block.get_column(index), column_names[index], feature)
                for feature, index in features.items()
            ]
        )
        row_count = int(np.count_nonzero(row_mask))
        x[write_offset : write_offset + row_count] = block_values.T[row_mask]
        read_offset, write_offset = read_offset + block.row_count, write_offset + row_count
    return x


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _make_no_features_error(dropped: Sequence[DroppedItem]) -> DataError:
    reasons = format_names([f"{item.what}: {item.why}" for item in dropped]) or "there is only the label"
    return DataError(f"No column is left to learn from ({reasons}). Give columns that describe the traffic.")


def _sort_sites(site_encoder: _CategoryEncoder, retained_mask: AnyArray) -> tuple[IntArray, tuple[str, ...]]:
    """Return each retained row's site index, and the sorted names of the sites that have retained rows."""
    row_indices = site_encoder.get_row_indices()[retained_mask]
    order = sorted(np.unique(row_indices).tolist(), key=lambda site: normalize_name(site_encoder.names[site]))
    sorted_indices = np.zeros(len(site_encoder.names), np.int32)
    sorted_indices[order] = np.arange(len(order))
    return sorted_indices[row_indices], tuple(site_encoder.names[site] for site in order)


def load_dataset(
    paths: Sequence[Path],
    options: TableOptions = TableOptions(),  # noqa: B008 (frozen)
    on_progress: Callable[[int], None] | None = None,
) -> Dataset:
    """Return the labelled rows of `paths`. `on_progress` receives the row count so far. Raises DataError."""
    tables = open_tables(paths, options.label_column, options.column_names)
    test_tables = (
        open_tables(options.test_paths, options.label_column, options.column_names) if options.test_paths else []
    )
    if options.label_column is None:
        assign_file_classes(tables + test_tables, options.normal_labels)
    selection = select_columns(tables + test_tables, options)
    if not selection.feature_columns:
        raise _make_no_features_error(selection.dropped)
    labelled = _read_labelled_rows(tables, test_tables, selection, on_progress)
    buffer, label_encoder, site_encoder = labelled.buffer, labelled.label_encoder, labelled.site_encoder
    rows_read, test_mask = labelled.rows_read, labelled.test_mask
    classes, class_by_label = labels.assign_classes(
        label_encoder.names,
        selection.label_column,
        options.normal_labels,
        options.class_count,
        selection.uses_edge_iiotset_classes,
    )
    y = np.array(class_by_label, np.int32)[label_encoder.get_row_indices()]
    features, row_hashes, dropped_by_content = _analyze_columns(buffer, selection, labelled.identifier_reasons, y)
    retained_mask = np.full(len(y), not selection.drops_duplicates)
    if selection.drops_duplicates:
        site_row_hashes = row_hashes.copy()
        if site_encoder:  # A row is not a duplicate of another site's row.
            _update_hashes(site_row_hashes, site_encoder.get_row_indices().astype(np.uint64))
        if test_mask is not None:
            _update_hashes(site_row_hashes, test_mask.astype(np.uint64))
        retained_mask[np.unique(site_row_hashes, return_index=True)[1]] = True
    dropped = [*selection.dropped, *dropped_by_content]
    if not features:
        raise _make_no_features_error(dropped)
    schema = Schema(tuple(features), classes, (labels.NORMAL_CLASS,))
    rows = LabeledRows(
        schema, _build_feature_matrix(buffer, selection.feature_columns, features, retained_mask), y[retained_mask]
    )
    for count, reason in ((rows_read - len(y), "no label"), (len(y) - len(rows), "duplicates")):
        if count:
            dropped.append(DroppedItem(_format_count(count, "row"), reason))
    site_indices, site_names = _sort_sites(site_encoder, retained_mask) if site_encoder else (None, ())
    duplicate_count = len(rows) - len(np.unique(row_hashes))
    return Dataset(
        rows,
        site_indices,
        site_names,
        rows_read,
        1 + np.flatnonzero(labelled.label_mask)[retained_mask],
        tuple(dropped),
        leaks.find_leaking_columns(rows),
        duplicate_count,
        None if test_mask is None else test_mask[retained_mask],
    )
