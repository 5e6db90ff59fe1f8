"""Reading of one table as batches of named columns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from models.arrays import IntArray
from models.errors import DataError
from models.schema import normalize_name
from models.tables import cells, csv_dialect, csv_reader, files, known_formats, number_parsing

MAX_COLUMNS = 4096
_PARQUET_BATCH_CELLS = 1 << 19
_JSON_BATCH_ROWS = 1 << 14


def format_names(names: Sequence[str], max_count: int = 20) -> str:
    """Return `names` truncated and escaped for an error message."""
    formatted = ", ".join(repr(name[:60])[1:-1] for name in names[:max_count])
    return f"{formatted} and {len(names) - max_count} more" if len(names) > max_count else formatted


@dataclass(frozen=True, eq=False)
class TableBatch:
    table: TableReader
    first_row_index: int  # zero-based, excluding blank rows
    record_batch: pa.RecordBatch  # each column is named by its index

    def __len__(self) -> int:
        return len(self.record_batch)

    def parse_column(self, name: str) -> cells.CellArray:
        column = self._get_column(name)
        try:
            return cells.parse_column(column, self.table.decimal_mark)
        except DataError as error:
            raise DataError(f'{self.table.path}, column "{name}": {error}') from error

    def dictionary_encode(self, name: str) -> tuple[list[str], IntArray]:
        if name == self.table.class_column:
            return [self.table.class_name], np.zeros(len(self), np.int32)
        return cells.dictionary_encode(self._get_column(name))

    def _get_column(self, name: str) -> pa.Array:
        column, *duplicates = (self.record_batch.column(str(index)) for index in self.table.column_indices[name])
        if not all(column.equals(duplicate) for duplicate in duplicates):
            raise DataError(f'{self.table.path} has different columns named "{name}". Rename one, or add a header row.')
        if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
            return column
        try:
            if self.table.is_json and pa.types.is_list(column.type):  # a set or vector of a Zeek log
                return pc.binary_join(column.cast(pa.list_(pa.string())), ",")
            return column.cast(pa.string())
        except pa.ArrowException as error:
            raise DataError(
                f'{self.table.path}: column "{name}" holds {column.type}, not numbers or text. Exclude it with --drop.'
            ) from error


class TableReader:
    """A table's header and rows. `column_indices` maps each normalized column name to its indices."""

    def __init__(
        self, file: files.TableFile, label_column: str | None = None, column_names: Sequence[str] = ()
    ) -> None:
        self._file = file
        self.path = file.path
        self._json_table = None if file.is_parquet else _read_json_lines(file)
        self.is_json = self._json_table is not None
        is_delimited = not (file.is_parquet or self.is_json)
        self._dialect = csv_dialect.detect_dialect(file, column_names) if is_delimited else None
        self.decimal_mark: number_parsing.DecimalMark = self._dialect.decimal_mark if self._dialect else None
        if self._json_table is not None:
            header = tuple(self._json_table.column_names)
        else:
            header = self._dialect.header if self._dialect else self._read_parquet_header()
        if len(header) > MAX_COLUMNS:
            raise DataError(f"{self.path} has {len(header)} columns. Keep at most {MAX_COLUMNS}.")
        self.column_indices: dict[str, list[int]] = {}
        for index, name in enumerate(header):
            self.column_indices.setdefault(normalize_name(name), []).append(index)
        self.class_name = ""
        self.class_column: str | None = None
        if file.class_name:
            self.set_class(file.class_name, label_column)

    def set_class(self, class_name: str, label_column: str | None = None) -> None:
        """Give every row `class_name`, in a constant column that replaces any column of the same name."""
        self.class_name = class_name
        self.class_column = normalize_name(label_column or known_formats.EXTRACTED_LABEL_COLUMN)
        self.column_indices[self.class_column] = []

    def require_column(self, name: str, hint: str) -> str:
        """Return the normalized `name`. Raises DataError, with `hint`, if the table has no such column."""
        if normalize_name(name) not in self.column_indices:
            raise DataError(f'{self.path} has no column "{name}". {hint} (found: {self.column_summary}).')
        return normalize_name(name)

    @property
    def column_summary(self) -> str:
        names = [name for name in self.column_indices if name]
        if len(names) <= 20:
            return format_names(names)
        return f"{format_names(names[:12])}, ..., {format_names(names[-6:])}"  # The label column is usually last.

    def read_batches(self, value_columns: Sequence[str], text_columns: Sequence[str]) -> Iterator[TableBatch]:
        """Yield batches that support `parse_column` on `value_columns` and `dictionary_encode` on `text_columns`."""
        required_indices = {index for name in (*value_columns, *text_columns) for index in self.column_indices[name]}
        # Columns with a duplicate name stay strings, so that their raw text is compared.
        convertible_indices = [
            self.column_indices[name][0]
            for name in value_columns
            if name not in text_columns and len(self.column_indices[name]) == 1
        ]
        if self._dialect:
            source = csv_reader.read_csv_batches(self._file, self._dialect, required_indices, convertible_indices)
        elif self._json_table is not None:
            index_names = [str(index) for index in range(self._json_table.num_columns)]
            source = iter(self._json_table.rename_columns(index_names).to_batches(_JSON_BATCH_ROWS))
        else:
            source = self._read_parquet_batches()
        row_count = 0
        for record_batch in source:
            if len(record_batch):
                yield TableBatch(self, row_count, record_batch)
                row_count += len(record_batch)

    def _read_parquet_header(self) -> tuple[str, ...]:
        import pyarrow.parquet as pq

        with self._file.open() as stream:
            return tuple(pq.ParquetFile(stream).schema_arrow.names)

    def _read_parquet_batches(self) -> Iterator[pa.RecordBatch]:
        import pyarrow.parquet as pq

        with self._file.open() as stream:
            parquet = pq.ParquetFile(stream, buffer_size=1 << 16, pre_buffer=False)
            for record_batch in parquet.iter_batches(
                _PARQUET_BATCH_CELLS // len(self.column_indices), use_threads=False
            ):
                yield record_batch.rename_columns([str(index) for index in range(record_batch.num_columns)])


def _read_json_lines(file: files.TableFile) -> pa.Table | None:
    """Return the table in a file of one JSON object per line, or None for another format.

    The whole file is read, since Zeek omits unset fields and any line may therefore add a column.
    """
    with file.open_text() as stream:
        if not (prefix := stream.read(64).lstrip("\ufeff \r\n")).startswith(('{"', '{ "')):
            return None
        import pyarrow.json

        source = pa.BufferReader((prefix + stream.read()).encode())
        return pyarrow.json.read_json(source, pyarrow.json.ReadOptions(use_threads=False))


def open_tables(
    paths: Sequence[Path], label_column: str | None = None, column_names: Sequence[str] = ()
) -> list[TableReader]:
    """Return a reader for each file. `label_column` receives the class of `TABLE=CLASS`. Raises DataError."""
    return [TableReader(file, label_column, column_names) for file in files.find_table_files(paths)]
