"""Splits a table that is too wide for a printed page into parts with fewer columns."""

import math
from dataclasses import dataclass

from tools.report.document import DataTable

# Widths are in digits, in the print style of templates/report.html with a wide font such as DejaVu Sans.
_PAGE_WIDTHS = {"numbers": 98, "matrix": 112}
_CELL_PADDING = {"numbers": 1.6, "matrix": 1.1}
_MAX_LABEL_WIDTH = 24
_VERTICAL_HEADING_LINE_LENGTH = 28
_VERTICAL_HEADING_LINE_WIDTH = 2


@dataclass(frozen=True)
class TablePart:
    headings: list[str]
    rows: list[list[str]]


def split_table(table: DataTable) -> list[TablePart]:
    """Return the formatted cells of `table`, in parts that each fit an A4 page and repeat the key columns."""
    headings, rows = [column.heading for column in table.columns], table.format_rows()
    if table.layout == "text":
        return [TablePart(headings, rows)]
    widths = [
        _estimate_width(table, index, [row[index] for row in rows]) + _CELL_PADDING[table.layout]
        for index in range(len(headings))
    ]
    key_indices = list(range(table.key_count))
    groups = [key_indices.copy()]
    for index in range(table.key_count, len(headings)):
        group_width = sum(widths[member] for member in groups[-1])
        if len(groups[-1]) > table.key_count and group_width + widths[index] > _PAGE_WIDTHS[table.layout]:
            groups.append(key_indices.copy())
        groups[-1].append(index)
    return [
        TablePart([headings[index] for index in group], [[row[index] for index in group] for row in rows])
        for group in groups
    ]


def _estimate_width(table: DataTable, index: int, cells: list[str]) -> int:
    """Return the minimum width of column `index`. A heading wraps at a space, and an interval before its ±."""
    heading = table.columns[index].heading
    if table.layout == "matrix" and index >= table.key_count:
        heading_width = _VERTICAL_HEADING_LINE_WIDTH * math.ceil(len(heading) / _VERTICAL_HEADING_LINE_LENGTH)
    else:
        heading_width = min(_MAX_LABEL_WIDTH, max(map(len, heading.split()), default=0))
    cell_width = max((len(line) for cell in cells for line in cell.replace(" ± ", "\n± ").splitlines()), default=0)
    return max(heading_width, min(_MAX_LABEL_WIDTH, cell_width))
