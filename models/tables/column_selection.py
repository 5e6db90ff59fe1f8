"""Selection of feature columns by name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from models.errors import DataError
from models.schema import MAX_FEATURES, normalize_name
from models.tables import known_formats
from models.tables.label_columns import find_attack_type_column, find_label_column
from models.tables.published_headers import is_kdd_difficulty_column
from models.tables.reader import TableReader, format_names

MAX_NAME_CHARACTERS = 256

_INDEX_COLUMN_PATTERN = re.compile(r"|unnamed: \d+(\.\d+)?|__index_level_\d+__")  # index columns of pandas and R


@dataclass(frozen=True)
class TableOptions:
    label_column: str | None = None
    drop_columns: tuple[str, ...] = ()
    normal_labels: tuple[str, ...] = ()
    class_count: Literal[2, 6, 15] | None = None
    partition_by: str | None = None
    keep_columns: tuple[str, ...] = ()  # exempt from the detection of times, addresses, identifiers and label copies
    column_names: tuple[str, ...] = ()  # for tables without a header
    drop_duplicates: bool = False
    split_by: str | None = None  # the column whose last rows are the test split
    test_paths: tuple[Path, ...] = ()  # tables that are the test split


@dataclass(frozen=True)
class DroppedItem:
    what: str  # a column name, or a count of rows or cells
    why: str


@dataclass(frozen=True)
class ColumnSelection:
    label_column: str
    site_column: str | None
    feature_columns: tuple[str, ...]  # in the order of the features
    known_columns: frozenset[str]  # columns of Edge-IIoTset or the sensor, whose feature kinds are predefined
    uses_edge_iiotset_classes: bool  # whether labels are mapped to Edge-IIoTset's classes
    dropped: tuple[DroppedItem, ...]
    keep_columns: frozenset[str]
    drops_duplicates: bool
    split_column: str | None


def select_columns(tables: Sequence[TableReader], options: TableOptions) -> ColumnSelection:
    label_column = find_label_column(
        tables[0], options.label_column or find_attack_type_column(tables, options.normal_labels)
    )
    site_column = None if options.partition_by is None else normalize_name(options.partition_by)
    split_column = None if options.split_by is None else normalize_name(options.split_by)
    for table in tables:
        if options.split_by is not None:
            table.require_column(options.split_by, "Check --split-by")
        find_label_column(table, options.label_column or label_column)
        if options.partition_by is not None:
            table.require_column(options.partition_by, "Check --partition-by")
    names = {name for table in tables for name in table.column_indices}
    for option, option_names in (("--drop", options.drop_columns), ("--keep", options.keep_columns)):
        for name in option_names:
            if normalize_name(name) not in names:
                tables[0].require_column(name, f"Check {option}")
    excluded_names = set(map(normalize_name, options.drop_columns))
    is_edge_iiotset = all(known_formats.is_edge_iiotset_table(table.column_indices) for table in tables)
    is_extracted = all(known_formats.is_extracted_table(table.column_indices) for table in tables)
    if options.class_count in (6, 15) and not is_edge_iiotset:
        raise DataError(f"--classes {options.class_count} is for Edge-IIoTset's columns only. Omit it, or pass 2.")

    def get_drop_reason(name: str) -> str | None:
        if name == site_column:
            return "names the sites"
        if name == split_column:
            return "orders the split"
        if name in excluded_names:
            return "named by --drop"
        if name in known_formats.PACKET_METADATA_COLUMNS:
            return "a timestamp or an address"
        if is_extracted and name in known_formats.FREE_TEXT_COLUMNS:
            return "free text, which a shared model would disclose"
        if _INDEX_COLUMN_PATTERN.fullmatch(name):
            return "has no name: a row number or padding"
        if is_edge_iiotset and name in known_formats.EDGE_IIOTSET_DROPPED_COLUMNS:
            return "Edge-IIoTset's authors drop it"
        if is_edge_iiotset and name in ("attack_label", "attack_type"):
            return "a copy of the label"
        if is_kdd_difficulty_column(name, names):
            return "NSL-KDD's difficulty level, which is computed from the label"
        # Zero-filling a missing column would leak each row's source file to the model.
        return next((f"not in {table.path.name}" for table in tables if name not in table.column_indices), None)

    format_columns = (
        tables[0].column_indices if is_extracted else known_formats.EDGE_IIOTSET_COLUMNS if is_edge_iiotset else ()
    )
    known_columns = [name for name in format_columns if name in names]
    uses_edge_iiotset_classes = is_edge_iiotset and (not is_extracted or options.class_count in (6, 15))
    ordered_names = [name for name in known_columns + sorted(names.difference(known_columns)) if name != label_column]
    drop_reasons = {name: get_drop_reason(name) for name in ordered_names}
    columns = tuple(name for name in ordered_names if not drop_reasons[name])
    if len(columns) > MAX_FEATURES:
        raise DataError(f"{len(columns)} columns exceed the limit of {MAX_FEATURES}. Remove some with --drop.")
    if long_names := [name for name in columns if len(name) > MAX_NAME_CHARACTERS]:
        raise DataError(
            f"A column's name is over {MAX_NAME_CHARACTERS} characters. Shorten {format_names(long_names)}."
        )
    dropped = tuple(DroppedItem(name or "(unnamed)", reason) for name, reason in drop_reasons.items() if reason)
    return ColumnSelection(
        label_column,
        site_column,
        columns,
        frozenset(known_columns),
        uses_edge_iiotset_classes,
        dropped,
        frozenset(map(normalize_name, options.keep_columns)),
        options.drop_duplicates or (is_edge_iiotset and not is_extracted),  # as Edge-IIoTset's authors do
        split_column,
    )
