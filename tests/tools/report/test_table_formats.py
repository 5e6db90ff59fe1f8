import csv

import pytest

from tools.report.document import Column, DataTable
from tools.report.intervals import SummaryStatistics
from tools.report.table_formats import encode_csv, encode_latex, escape_latex
from tools.report.table_layout import split_table


def decode_csv(table):
    return list(csv.reader(encode_csv(table).decode("utf-8-sig").splitlines(keepends=True)))


def test_csv_has_unrounded_numbers_in_the_heading_unit_and_interval_columns():
    columns = [Column("Alpha"), Column.for_score("Accuracy"), Column("Rows"), Column("Change", 2, 100)]
    rows = [("0.5", SummaryStatistics(0.912345, 0.1, 0, 1, 0.01, 5), 12_345, -0.00125), ("1", None, 0, None)]
    assert decode_csv(DataTable("t", "", columns, rows)) == [
        ["Alpha", "Accuracy (%)", "Accuracy (%) CI low", "Accuracy (%) CI high", "Rows", "Change"],
        ["0.5", "91.2345", "90.2345", "92.2345", "12345", "-0.125"],
        ["1", "", "", "", "0", ""],
    ]


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "007", "1-2", "TRUE"])
def test_csv_text_is_neither_a_formula_nor_converted(name):
    assert decode_csv(DataTable("t", "", [Column(name)], [(name,)])) == [[f"'{name}"], [f"'{name}"]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a_b 5% $x$ & #1", r"a\_b 5\% \$x\$ \& \#1"),
        (r"\input{x}", r"{\textbackslash}input\{x\}"),
        ("<a|b>", r"\ensuremath{<}a\textbar{}b\ensuremath{>}"),
        ("--drop\n\n~^", r"-{}-drop  {\textasciitilde}{\textasciicircum}"),
        ("1 ± 2", r"1 \ensuremath{\pm} 2"),
    ],
)
def test_latex_text_is_escaped(text, expected):
    assert escape_latex(text) == expected


@pytest.mark.parametrize(("row_count", "environment"), [(2, "tabular"), (41, "longtable")])
def test_latex_table_escapes_its_caption_headings_and_cells(row_count, environment):
    table = DataTable("t", "5% a_b", [Column("a&b"), Column.for_score("F1")], [("[x]_$", 0.5)] * row_count)
    source = encode_latex(table).decode()
    assert rf"\begin{{{environment}}}{{lr}}" in source and r"\caption{5\% a\_b}\label{tab:t}" in source
    assert r"\shortstack{a\&b} & \shortstack{F1 (\%)} \\" in source
    assert source.count(r"{}[x]\_\$ & 50.00 \\") == row_count


def test_wide_table_is_split_without_losing_a_column():
    columns = [Column("Class"), *(Column(f"class {index}") for index in range(60))]
    parts = split_table(DataTable("t", "", columns, [("key", *range(100, 160))], layout="matrix"))
    assert len(parts) > 1 and all(part.rows[0][0] == "key" for part in parts)
    assert [cell for part in parts for cell in part.rows[0][1:]] == list(map(str, range(100, 160)))
