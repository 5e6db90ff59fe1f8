"""Detection of a CSV file's delimiter, header and decimal mark from its first lines."""

import csv
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from models.errors import DataError
from models.tables import number_parsing
from models.tables.declared_headers import parse_declared_header
from models.tables.files import TableFile, make_encoding_error
from models.tables.published_headers import find_published_header

MAX_SAMPLE_LINES = 200
MAX_ROW_BYTES = 1 << 20

# In order of priority for a tie. The comma is last, since it also occurs in numbers and titles.
_DELIMITERS = "\t;|,"


@dataclass(frozen=True)
class CsvDialect:
    delimiter: str
    header: tuple[str, ...]
    data_offset: int  # character offset of the first line after the header
    decimal_mark: number_parsing.DecimalMark
    replacements: tuple[tuple[str, str], ...] = ()  # (old, new) pairs that convert the rows to CSV


def make_row_size_error(file: TableFile) -> DataError:
    return DataError(f"{file.path} has a row of over {MAX_ROW_BYTES >> 20} MiB. Look for a quote that is never closed.")


def _read_sample_lines(file: TableFile) -> list[str]:
    """Return the first MAX_SAMPLE_LINES non-blank lines and the blank lines between them, with line endings."""
    lines: list[str] = []
    non_blank_count = character_count = 0
    with file.open_text() as stream:
        while (
            non_blank_count < MAX_SAMPLE_LINES
            and character_count < 2 * MAX_ROW_BYTES
            and (line := stream.readline(MAX_ROW_BYTES))
        ):
            if "\0" in line:
                raise make_encoding_error(file, f"has a NUL character in line {len(lines) + 1}, so it ")
            if len(line) == MAX_ROW_BYTES:
                raise make_row_size_error(file)
            lines.append(line)
            non_blank_count += not (line.isspace() or line.startswith(("@", "%")))  # An ARFF header may be longer.
            character_count += len(line)
    return lines


def _parse_records(lines: list[str], delimiter: str) -> list[tuple[int, list[str]]]:
    """Return (last line number, cells) for each non-blank row."""
    reader = csv.reader((line.removeprefix("\ufeff") for line in lines), delimiter=delimiter)
    return [(reader.line_num, row) for row in reader if "".join(row).strip()]


def _find_modal_width(records: list[tuple[int, list[str]]]) -> tuple[int, int]:
    """Return (row count, width) for the most frequent row width above 1."""
    widths = Counter(len(row) for _, row in records if len(row) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 1))


def _is_data_row(row: list[str]) -> bool:
    """Return whether at least half of `row` is numbers, other than the consecutive column names of pandas."""
    parsed_cells = (number_parsing.parse_number(cell.strip().lower(), ".") for cell in row if cell.strip())
    numbers = [number for number in parsed_cells if number is not None]
    is_consecutive = all(number == numbers[0] + index for index, number in enumerate(numbers))
    return 2 * len(numbers) >= len(row) and not is_consecutive


def detect_dialect(file: TableFile, column_names: Sequence[str] = ()) -> CsvDialect:
    """Return the dialect of `file`, which has no header if `column_names` is given. Raises DataError."""
    lines = _read_sample_lines(file)
    if declared := parse_declared_header(lines):
        data_offset = sum(map(len, lines[: declared.line_count]))
        return CsvDialect(declared.delimiter, declared.names, data_offset, ".", declared.replacements)
    csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_ROW_BYTES))
    records_by_delimiter = {delimiter: _parse_records(lines, delimiter) for delimiter in _DELIMITERS}
    delimiter = max(records_by_delimiter, key=lambda delimiter: _find_modal_width(records_by_delimiter[delimiter])[0])
    records = records_by_delimiter[delimiter]
    if not records:
        raise DataError(f"{file.path} is empty. A table needs a header row and rows of values.")
    _, width = _find_modal_width(records)
    # Some writers end each row with a delimiter, but not the header.
    has_trailing_delimiter = not any(row[-1].strip() for _, row in records if len(row) == width)
    mismatched_width = 0
    for index, (line_number, row) in enumerate(records):
        # Skip a title row, which a spreadsheet pads to `width` with empty cells.
        if 2 * sum(bool(cell.strip()) for cell in row) <= width - has_trailing_delimiter:
            continue
        if not width - has_trailing_delimiter <= len(row) <= width:
            mismatched_width = len(row)
        elif mismatched_width and any(cell.strip().replace(".", "", 1).isdigit() for cell in row):
            raise DataError(
                f"{file.path}: the header has {mismatched_width} cells, but rows have {width}. Correct the header."
            )
        else:
            cells = {cell for _, row in islice(records, index + 1, None) for cell in row}
            header = (*row, *[""] * (width - len(row)))
            data_offset = sum(map(len, lines[:line_number]))
            if column_names := column_names or find_published_header(row):
                if len(column_names) != len(row):
                    raise DataError(f"--columns has {len(column_names)} names, but {file.path} has {len(row)} columns.")
                header = (*column_names, *header[len(row) :])
                data_offset = sum(map(len, lines[: line_number - 1])) + lines[line_number - 1].startswith("\ufeff")
            elif _is_data_row(row):
                raise DataError(
                    f"{file.path} has no header: line {line_number} holds values. "
                    f"Name its {len(row)} columns with --columns, or add a header row."
                )
            decimal_mark = number_parsing.detect_decimal_mark(cells)
            # In a comma-separated file with decimal points, a quoted "80,53" is a tshark list.
            return CsvDialect(
                delimiter, header, data_offset, "." if (decimal_mark, delimiter) == ("both", ",") else decimal_mark
            )
    raise DataError(f"{file.path} has no header in its first {MAX_SAMPLE_LINES} lines. Add a row of column names.")
