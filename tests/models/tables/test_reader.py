"""All file formats and CSV dialects of one table give the same rows."""

import csv
import gzip
import io
import re
import subprocess
import sys
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.errors import DataError
from models.schema import Feature, Schema, encode_text
from models.tables import TableOptions, csv_reader, load_dataset, stream_chunks

CLEAN_CSV = "bytes,seconds,proto,label\n1200,0.5,tcp,Normal\n0,1.234,udp,dos\n16,2500.25,,Normal\n7,0,tcp,scan\n"
HEADER, *LINES = CLEAN_CSV.splitlines(keepends=True)
BODY = "".join(LINES)
SEMICOLON_CSV = CLEAN_CSV.replace(",", ";")


def assert_expected_rows(*paths):
    dataset = load_dataset(paths)
    rows, tcp, udp = dataset.rows, encode_text("tcp"), encode_text("udp")
    assert rows.schema.feature_names == ("bytes", "proto", "seconds")
    assert [name.lower() for name in rows.schema.classes] == ["normal", "dos", "scan"]
    assert rows.x.ravel() == pytest.approx([1200, tcp, 0.5, 0, udp, 1.234, 16, 0, 2500.25, 7, tcp, 0])
    assert (rows.y.tolist(), dataset.rows_read) == ([0, 1, 0, 2], 4)


def build_zip(**members):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


CSV_VARIANTS = {
    "clean": CLEAN_CSV,
    "semicolons": SEMICOLON_CSV,
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "bars": CLEAN_CSV.replace(",", "|"),
    "decimal commas": SEMICOLON_CSV.replace(".", ","),
    "quoted decimal commas": re.sub(r"(\d+)\.(\d+)", r'"\1,\2"', CLEAN_CSV),
    "thousands points": SEMICOLON_CSV.replace(".", ",").replace("1200", "1.200").replace("2500", "2.500"),
    "thousands commas": CLEAN_CSV.replace("1200", '"1,200"').replace("2500.25", '"2,500.25"'),
    "bom": "\ufeff" + CLEAN_CSV,
    "crlf": CLEAN_CSV.replace("\n", "\r\n"),
    "cr": CLEAN_CSV.replace("\n", "\r"),
    "no last line ending": CLEAN_CSV.strip(),
    "title": "Café traffic, March\n\n" + CLEAN_CSV,
    "padded title": "Traffic;;;\n;;;\n" + SEMICOLON_CSV,
    "blank rows": "\n" + HEADER + "\n,,,\n  \n,\n" + BODY + ",,,\n\n",
    "comments": "# exported\n" + CLEAN_CSV + "# end\n",
    "reordered": "".join(",".join(line.split(",")[::-1]) + "\n" for line in CLEAN_CSV.splitlines()),
    "UTF-16": CLEAN_CSV.encode("utf-16"),
    "Windows-1252 title": ("Café traffic\n" + CLEAN_CSV).encode("cp1252"),
    "upper case": CLEAN_CSV.upper(),
    "padded cells": CLEAN_CSV.replace(",", " , "),
    "all quoted": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN_CSV),
    "trailing delimiters": CLEAN_CSV.replace("\n", ",\n"),
    "trailing delimiters on rows only": HEADER + BODY.replace("\n", ",\n"),
    "joined files": HEADER + LINES[0] + "\ufeff" + HEADER + "".join(LINES[1:]),
    "hex": CLEAN_CSV.replace("16,", "0x00000010,"),
    "missing values": CLEAN_CSV.replace("\n0,", "\nN/A,").replace("7,0,", "7,NaN,"),
    "a column twice": "".join(f"{line.split(',')[0]},{line}\n" for line in CLEAN_CSV.splitlines()),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variant_gives_the_same_rows(write_table_file, variant):
    assert_expected_rows(write_table_file(CSV_VARIANTS[variant]))


def test_compressed_files_give_the_same_rows(write_table_file):
    assert_expected_rows(write_table_file(gzip.compress(CLEAN_CSV.encode()), "table.csv.gz"))
    assert_expected_rows(write_table_file(build_zip(**{"table": CLEAN_CSV, "__MACOSX/._table": b"\0\5"}), "one.zip"))
    members = {"a.csv": HEADER + LINES[0], "b.csv": HEADER + "".join(LINES[1:]), "README": "Hello"}
    assert_expected_rows(write_table_file(build_zip(**members), "several.zip"))


def test_directory_of_mixed_dialects_gives_the_same_rows(write_table_file):
    write_table_file(HEADER + LINES[0], "data/a.csv")
    write_table_file(HEADER, "data/b.csv")
    write_table_file("Hello", "data/README.md")
    assert_expected_rows(
        write_table_file((HEADER + "".join(LINES[1:])).upper().replace(",", "\t"), "data/c.tsv").parent
    )


def test_parquet_gives_the_same_rows(tmp_path):
    columns = {
        "Bytes": [1200, None, 16, 7],
        "seconds": [0.5, 1.234, 2500.25, float("nan")],
        "proto": pa.array(["tcp", "udp", None, "tcp"]).dictionary_encode(),
        "label": ["Normal", "dos", "Normal", "scan"],
        "nested": [[1], [2], [], []],
    }
    path = tmp_path / "table.parquet"
    pq.write_table(pa.table(columns), path)
    with pytest.raises(DataError, match=r'"nested" holds list.*--drop'):
        load_dataset([path])
    assert len(load_dataset([path], TableOptions(drop_columns=("nested",))).rows) == 4
    pq.write_table(pa.table(columns).drop_columns("nested"), path, row_group_size=3)
    assert_expected_rows(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "", "is empty"),
        ("t.csv", "\ufeff\n \n", "is empty"),
        ("t.csv", HEADER, "No row of t.csv has a label"),
        ("t.csv", BODY, "no header.* --columns"),
        ("t.csv", b"\0\1\x81\x8d" * 9, "is not text"),
        ("t.xlsx", CLEAN_CSV, "Cannot read the workbook"),
        ("t.csv", CLEAN_CSV + "1,2", "row 5 has 2"),
        ("t.csv", "more," + CLEAN_CSV, "header has 5 cells, but rows have 4"),
        ("t.csv", CLEAN_CSV + '1,2,tcp,"dos\n' + BODY, "never closed"),
        ("t.csv", CLEAN_CSV + '1,2,tcp,"dos\n' + BODY * 40_000, "over 1 MiB"),
        ("t.csv", "a" * (2 << 20), "over 1 MiB"),
        ("t.csv", "a;label\n1,234;dos\n5;normal\n", '"a": "1,234" may have a decimal mark'),
        ("t.csv", "a;b;label\n1.234;0,5;dos\n5;0.5;normal\n", '"a": "1.234" may have a decimal mark'),
        ("t.csv", "a,A,label\n1,2,dos\n", 'different columns named "a"'),
        ("t.csv.gz", gzip.compress(CLEAN_CSV.encode())[:-12], "Cannot read"),
        ("t.zip", CLEAN_CSV, "Cannot read"),
        ("t.zip", build_zip(a="", b=""), "contains no table"),
        ("t.parquet", CLEAN_CSV, "Cannot read"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "archive",  # Archive bytes include a timestamp.
)
def test_invalid_file_is_rejected(write_table_file, name, content, message):
    with pytest.raises(DataError, match=message):
        load_dataset([write_table_file(content, name)])


def test_missing_file_is_rejected(tmp_path):
    with pytest.raises(DataError, match=r"gone\.csv: No such file"):
        load_dataset([tmp_path / "gone.csv"])


@given(st.lists(st.text('ab,"\n\r é', max_size=8), min_size=2, max_size=30), st.integers(32, 64), st.booleans())
def test_rows_are_independent_of_block_boundaries(tmp_path_factory, notes, block_bytes, quote_all):
    path = tmp_path_factory.getbasetemp() / "blocks.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL)
        writer.writerow(["note", "size", "label"])
        writer.writerows([f"x{note}", 3 * row, ("normal", "dos")[row % 2]] for row, note in enumerate(notes))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(csv_reader, "BLOCK_BYTES", block_bytes)
        x = load_dataset([path]).rows.x
    assert x[:, -1].tolist() == list(range(0, 3 * len(notes), 3))
    assert x[:, 0].tolist() == [encode_text(f"x{note}") for note in notes]


@given(
    st.lists(
        st.sampled_from(
            ["1,2,x", "-0,,", ",,x", ",,", "a,b,c", "0x1F,n/a,", " 3 ,1e400,", '"4",nan,"y,\nz"', "# note", "5,-2.5,6"]
        ),
        max_size=20,
    ),
    st.integers(16, 64),
)
def test_typed_parser_matches_string_parser(tmp_path_factory, lines, block_bytes):
    path = tmp_path_factory.getbasetemp() / "ways.csv"
    path.write_text("\n".join(["a,b,c", "7,8,9", *lines]))
    schema = Schema((Feature("a"), Feature("b", "text")), ("Normal", "dos"), ("Normal",))

    def read_chunks():
        return [(chunk.first_row_index, chunk.x.tobytes()) for chunk in stream_chunks([path], schema)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(csv_reader, "BLOCK_BYTES", block_bytes)
        fast_path_chunks = read_chunks()
        patch.setattr(csv_reader, "_parse_typed_block", lambda *_: None)
        assert fast_path_chunks == read_chunks()


def test_a_quote_inside_a_cell_is_literal(write_table_file):
    assert load_dataset([write_table_file('a,label\n3" disk,normal\nx,dos\n')]).rows.x[0, 0] == encode_text('3" disk')


def test_stopping_early_exits_cleanly_and_pandas_is_never_imported(write_table_file, tmp_path):
    pq.write_table(pa.table({"a": [1, None], "b": [True, None], "label": ["normal", "x"]}), tmp_path / "t.parquet")
    small_path = write_table_file(
        CSV_VARIANTS["decimal commas"] + ";;;\n" + CSV_VARIANTS["decimal commas"], "small.csv"
    )
    large_path = write_table_file(gzip.compress((HEADER + BODY * 200_000).encode()), "large.csv.gz")
    script = """
import sys
from pathlib import Path
from models.tables import load_dataset, stream_chunks
parquet, small, large = map(Path, sys.argv[1:])
load_dataset([parquet])
chunks = stream_chunks([large], load_dataset([small]).rows.schema, with_labels=True)
next(chunks)
assert "pandas" not in sys.modules
"""
    subprocess.run(
        [sys.executable, "-c", script, tmp_path / "t.parquet", small_path, large_path], check=True, timeout=60
    )
