"""Encodes a table as CSV or LaTeX. Text stays text in both."""

import csv
import io
import re
import textwrap

from pylatexenc.latexencode import unicode_to_latex

from models.tables.cells import escape_text
from tools.report.document import CellValue, Column, DataTable
from tools.report.intervals import SummaryStatistics
from tools.report.table_layout import TablePart, split_table

# A float cannot break across pages, so a table with more rows is a longtable.
_MAX_FLOAT_ROWS = 40
_HEADING_COLUMNS = 10
_LONG_WORD_PATTERN = re.compile(r"(\S{24})(?=\S{8})")
_PLAIN_NUMBER_PATTERN = re.compile(r"(0|[1-9]\d{0,14})(\.\d+)?(e-?\d+)?", re.ASCII)
_PREAMBLE = r"% Requires \usepackage{booktabs,graphicx,longtable}"


def encode_csv(table: DataTable) -> bytes:
    """Return `table` in its headings' units, unrounded. A confidence interval is two more columns."""
    csv_columns: list[list[str]] = []
    for index, column in enumerate(table.columns):
        values = [row[index] for row in table.rows]
        csv_columns.append([escape_text(column.heading), *(_format_csv_cell(column, value) for value in values)])
        if any(isinstance(value, SummaryStatistics) for value in values):
            for name, sign in (("low", -1), ("high", 1)):
                bounds = [
                    value.compute_bound(sign) if isinstance(value, SummaryStatistics) else None for value in values
                ]
                heading = escape_text(f"{column.heading} CI {name}")
                csv_columns.append([heading, *(_format_csv_cell(column, bound) for bound in bounds)])
    buffer = io.StringIO()
    csv.writer(buffer).writerows(zip(*csv_columns, strict=True))
    return buffer.getvalue().encode("utf-8-sig")  # Excel reads UTF-8 only after a byte order mark.


def _format_csv_cell(column: Column, value: CellValue) -> str:
    match value:
        case None:
            return ""
        case str():
            return value if _PLAIN_NUMBER_PATTERN.fullmatch(value) else escape_text(value)
        case SummaryStatistics(mean=mean):
            return _format_csv_cell(column, mean)
        case int() if column.scale == 1:
            return str(value)
        case _:
            return f"{value * column.scale:.12g}"


def encode_latex(table: DataTable) -> bytes:
    """Return `table` as LaTeX source for `\\input`, with the label `tab:NAME`."""
    lines = [_PREAMBLE]
    for index, part in enumerate(split_table(table)):
        caption = (
            rf"\caption{{{escape_latex(table.caption)}}}\label{{tab:{table.name}}}"
            if index == 0
            else rf"\caption{{More columns of Table~\ref{{tab:{table.name}}}.}}"
        )
        lines += _build_latex_environment(table, part, caption)
    return "\n".join([*lines, ""]).encode()


def _build_latex_environment(table: DataTable, part: TablePart, caption: str) -> list[str]:
    key_count, value_count = table.key_count, len(part.headings) - table.key_count
    alignment = "l" * key_count + "r" * value_count
    if table.layout == "text":
        alignment = rf"*{{{key_count}}}{{p{{0.18\linewidth}}}}p{{{0.92 - 0.22 * key_count:.2f}\linewidth}}"
    headings = [
        _format_latex_heading(heading, table.layout == "matrix" and index >= key_count)
        for index, heading in enumerate(part.headings)
    ]
    head = [r"\toprule", " & ".join(headings) + r" \\", r"\midrule"]
    # The braces keep a leading [ or * from being an argument of the previous row's \\.
    body = ["{}" + " & ".join(map(escape_latex, row)) + r" \\" for row in part.rows]
    if len(body) > _MAX_FLOAT_ROWS:
        return [
            r"{\scriptsize\setlength{\tabcolsep}{3pt}",
            rf"\begin{{longtable}}{{{alignment}}}",
            *(caption + r" \\", *head, r"\endfirsthead", *head, r"\endhead", *body, r"\bottomrule"),
            r"\end{longtable}}",
        ]
    return [
        r"\begin{table}[htbp]\centering",
        caption,
        r"\small\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        *(rf"\begin{{tabular}}{{{alignment}}}", *head, *body, r"\bottomrule", r"\end{tabular}}"),
        r"\end{table}",
    ]


def _format_latex_heading(heading: str, is_vertical: bool) -> str:
    if is_vertical:
        return rf"\rotatebox{{90}}{{{escape_latex(heading)}}}"
    lines = textwrap.wrap(heading, _HEADING_COLUMNS, break_long_words=False)
    return r"\shortstack{" + r"\\{}".join(map(escape_latex, lines)) + "}"


def escape_latex(text: str) -> str:
    """Return LaTeX source that typesets `text`. A character without a LaTeX command is left as it is."""
    printable_text = "".join(character if character.isprintable() else " " for character in text)
    pieces = filter(None, _LONG_WORD_PATTERN.split(printable_text))
    source = r"\allowbreak{}".join(unicode_to_latex(piece, unknown_char_warning=False) for piece in pieces)
    # The default font encoding prints | as a dash, and joins -- and !` into ligatures.
    return re.sub(r"(-(?=-)|[!?](?=`))", r"\1{}", source).replace("|", r"\textbar{}")
