"""Parsing of numbers in hexadecimal, with decimal commas, or with thousands separators."""

import re
from collections.abc import Iterable
from typing import Literal

from models.errors import DataError

DecimalMark = Literal[".", ",", "both"] | None

_GROUP_SEPARATORS = " '\u2019\u00a0\u202f"
_AMBIGUOUS_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # 1.234 is either 1234/1000 or 1234
_IPV4_PATTERN = re.compile(r"((1\d\d|2[0-4]\d|25[0-5]|\d\d?)\.){3}(1\d\d|2[0-4]\d|25[0-5])")
_NUMBER_PATTERNS = {
    mark: re.compile(
        rf"[-+]?([1-9]\d{{0,2}}([{separator}{_GROUP_SEPARATORS}])\d{{3}}(\2\d{{3}})*|\d*)"
        rf"([{mark}]\d+)?(e[-+]?\d+)?"
    )
    for mark, separator in (".,", ",.")
}
_TRANSLATION_TABLES = {
    ".": str.maketrans("", "", "," + _GROUP_SEPARATORS),
    ",": str.maketrans(",", ".", "." + _GROUP_SEPARATORS),
}


def detect_decimal_mark(cells: Iterable[str]) -> DecimalMark:
    """Return the decimal mark that `cells` use unambiguously: ".", ",", "both" or None."""
    unambiguous_cells = [cell for cell in map(str.strip, cells) if not _AMBIGUOUS_PATTERN.fullmatch(cell)]
    has_point, has_comma = (
        any(mark in cell and _NUMBER_PATTERNS[mark].fullmatch(cell) for cell in unambiguous_cells) for mark in ".,"
    )
    return "both" if has_point and has_comma else "." if has_point else "," if has_comma else None


def parse_number(text: str, decimal_mark: DecimalMark) -> float | None:
    """Return the number in stripped, lower-case `text`, or None. Raises DataError for an ambiguous separator."""
    text = text.replace("\u2212", "-")
    if _AMBIGUOUS_PATTERN.fullmatch(text):
        if decimal_mark == "both" or (decimal_mark is None and "," in text):
            raise DataError(
                f'"{text}" may have a decimal mark or a thousands mark. '
                "Save the file with decimal points and no thousands marks."
            )
        return float(text.translate(_TRANSLATION_TABLES[decimal_mark or "."]))
    try:
        return float(int(text, 16)) if text.startswith("0x") else float(text)
    except ValueError, OverflowError:
        pass
    if not _IPV4_PATTERN.fullmatch(text):
        for mark, pattern in _NUMBER_PATTERNS.items():
            if pattern.fullmatch(text) and not text.lstrip("+-").startswith("e") and text.strip("+-"):
                return float(text.translate(_TRANSLATION_TABLES[mark]))
    return None
