import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.tables.number_parsing import detect_decimal_mark, parse_number


@given(st.floats(-1e12, 1e12), st.sampled_from([".,", ",.", ", ", ".'"]))
def test_grouped_numbers_keep_their_value(number, marks):
    text = f"{number:,.3f}".translate(str.maketrans(".,", marks))
    assert parse_number(text, marks[0]) == float(f"{number:.3f}")


@pytest.mark.parametrize("text", ["192.168.100.200", "-", "e5", "1,2,3", "0x", "tcp", ",", "1.2.3"])
def test_non_numeric_text_parses_as_none(text):
    assert parse_number(text, ",") is None


@given(st.text("0123.,-+e x\u2212", min_size=1, max_size=8), st.sampled_from(".,"))
def test_any_cell_is_a_number_or_text(text, mark):
    assert isinstance(parse_number(text, mark), float | None)


def test_only_unambiguous_cells_determine_the_decimal_mark():
    assert detect_decimal_mark(["1,234", "0.5"]) == "."
    assert detect_decimal_mark(["1.234", "0,125", "10.0.0.1"]) == ","
    assert detect_decimal_mark(["1.234", "1,234", "7"]) is None
