"""CSV and TSV parsing.

The fast path parses only the required columns of a block, with numeric types. If that fails, all cells of the
block are parsed again as strings.

This module splits the file into blocks itself: pyarrow's streaming reader prefetches on a thread that aborts the
process if Python exits first, and it reads the rest of the file into one cell after an unclosed quote.
"""

import re
from collections.abc import Collection, Iterator
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from models.errors import DataError
from models.schema import normalize_name
from models.tables import cells, number_parsing
from models.tables.csv_dialect import MAX_ROW_BYTES, CsvDialect, make_row_size_error
from models.tables.files import TableFile

BLOCK_BYTES = 4 << 20
_THREAD_BLOCK_BYTES = 512 << 10  # the unit of work for one pyarrow thread


def _find_last_row_end(data: bytearray, delimiter: str) -> int:
    """Return the offset after the last line ending outside quotes, or 0."""
    if b'"' not in data:
        return max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
    # A quote opens only at the start of a cell. Elsewhere it is an ordinary character.
    cell_character = rf"[^{delimiter}\r\n]"
    quote_pattern = rf'(?<!{cell_character})"[^"]*(?:""[^"]*)*"(?!")|(?<={cell_character})"'
    match = re.match(rf'(?:[^"\r\n]*(?:(?:{quote_pattern})[^"\r\n]*)*[\r\n])*'.encode(), data)
    return match.end() if match else 0


def _read_blocks(file: TableFile, dialect: CsvDialect) -> Iterator[bytearray]:
    """Yield blocks of complete rows, with line endings, of about BLOCK_BYTES each."""
    remainder = bytearray()
    with file.open_text(newline="\n") as stream:
        stream.read(dialect.data_offset)
        while text := stream.read(BLOCK_BYTES):
            if dialect.replacements:
                text = "\n" + text + stream.readline(MAX_ROW_BYTES)  # No match may span two reads.
            for old, new in dialect.replacements:
                text = text.replace(old, new)
            block = remainder + text.encode()
            end = _find_last_row_end(block, dialect.delimiter)
            remainder = block[end:]
            if len(remainder) > MAX_ROW_BYTES:
                raise make_row_size_error(file)
            del block[end:]
            if block:
                yield block
    if _find_last_row_end(remainder + b"\n", dialect.delimiter) <= len(remainder):
        row_prefix = repr(bytes(remainder[:60]))[1:]
        raise DataError(f"{file.path}: a quote is never closed. Correct the row that starts {row_prefix}.")
    if remainder:
        yield remainder + b"\n"


def _copy_to_arrow_buffer(block: bytearray) -> pa.Buffer:
    """Copy `block` to Arrow memory, which pyarrow's threads can free without the GIL."""
    buffer = pa.allocate_buffer(len(block))
    pa.FixedSizeBufferWriter(buffer).write(block)
    return buffer


def _build_convert_options(
    numeric_columns: Collection[str], text_columns: Collection[str], dialect: CsvDialect
) -> pyarrow.csv.ConvertOptions:
    column_types = dict.fromkeys(text_columns, pa.string()) | dict.fromkeys(numeric_columns, pa.float64())
    return pyarrow.csv.ConvertOptions(
        column_types=column_types,
        include_columns=list(column_types),
        null_values=[""],
        strings_can_be_null=True,
        check_utf8=False,
        decimal_point="," if dialect.decimal_mark == "," else ".",
    )


def _parse_typed_block(
    source: pa.Buffer, has_quotes: bool, dialect: CsvDialect, convert_options: pyarrow.csv.ConvertOptions
) -> pa.Table | None:
    """Return None if a row is ragged, may be blank, or has text in a numeric column (such as a repeated header)."""
    try:
        table = pyarrow.csv.read_csv(
            source,
            pyarrow.csv.ReadOptions(block_size=_THREAD_BLOCK_BYTES, column_names=_get_index_names(dialect)),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.delimiter, quote_char=has_quotes and '"', newlines_in_values=has_quotes
            ),
            convert_options,
        )
    except pa.ArrowInvalid:
        return None
    return table if len(_drop_blank_rows(table)) == len(table) else None


def _parse_string_block(source: pa.Buffer, file: TableFile, dialect: CsvDialect, row_offset: int) -> pa.Table:
    ragged_rows: list[pyarrow.csv.InvalidRow] = []

    def handle_ragged_row(row: pyarrow.csv.InvalidRow) -> str:
        if not row.text.replace(dialect.delimiter, "").strip(' \t"\x1a') or row.text.startswith("#"):
            return "skip"
        ragged_rows.append(row)
        return "error"

    names = _get_index_names(dialect)
    try:
        return pyarrow.csv.read_csv(
            source,
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(source) + 1, column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.delimiter, newlines_in_values=True, invalid_row_handler=handle_ragged_row
            ),
            _build_convert_options((), names, dialect),
        )
    except pa.ArrowInvalid as error:
        if not ragged_rows:
            raise DataError(f"{file.path} cannot be read after row {row_offset}: {error}") from error
        row = ragged_rows[0]
        raise DataError(
            f"{file.path}: the header has {row.expected_columns} cells, but row {row_offset + row.number} "
            f"has {row.actual_columns}. Correct or remove it. It starts {row.text[:60]!r}."
        ) from error


def _get_index_names(dialect: CsvDialect) -> list[str]:
    return [str(index) for index in range(len(dialect.header))]


def _drop_blank_rows(table: pa.Table) -> pa.Table:
    if not all(column.null_count for column in table.columns):
        return table
    return table.filter(reduce(pc.or_, (column.is_valid() for column in table.columns)))


def _drop_repeated_headers(table: pa.Table, header: tuple[str, ...]) -> pa.Table:
    """Remove the header rows, optionally prefixed by a BOM, that concatenated files repeat."""
    is_header = None
    for column, name in zip(table.columns, header, strict=True):
        if name:
            matches_name = pc.and_kleene(column.is_valid(), pc.ends_with(column, name))
            is_header = matches_name if is_header is None else pc.and_(is_header, matches_name)
            if not pc.any(is_header).as_py():
                return table
    return table.filter(pc.invert(is_header))


def read_csv_batches(
    file: TableFile, dialect: CsvDialect, required_indices: Collection[int], convertible_indices: Collection[int]
) -> Iterator[pa.RecordBatch]:
    """Yield batches with at least the columns `required_indices`, each named by its index.

    Columns are strings, except that those in `convertible_indices` may be float64. Raises DataError for invalid CSV.
    """
    names = {index: normalize_name(dialect.header[index]) for index in convertible_indices}
    # In a column with a numeric name, a repeated header would parse as a data row.
    numeric_columns = [
        str(index) for index, name in names.items() if name and number_parsing.parse_number(name, ".") is None
    ]
    columns, row_count = [str(index) for index in required_indices], 0
    for block in _read_blocks(file, dialect):
        source, table = _copy_to_arrow_buffer(block), None
        if numeric_columns and dialect.decimal_mark != "both":
            table = _parse_typed_block(
                source, b'"' in block, dialect, _build_convert_options(numeric_columns, columns, dialect)
            )
        if table is None:
            table = _parse_string_block(source, file, dialect, row_count)
            row_count += len(table)
            table = _drop_repeated_headers(_drop_blank_rows(table), dialect.header)
            numeric_columns = [
                name for name in numeric_columns if cells.cast_to_floats(table[name], dialect.decimal_mark) is not None
            ]
        else:
            row_count += len(table)
        yield from table.combine_chunks().to_batches()
