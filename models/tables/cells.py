"""Conversion of table cells to values, independent of their text format.

A cell is one float64: a number, 0 for a missing value, or for text a NaN whose payload holds a hash of the text
and its `encode_text` code. A column can thus be stored before its kind is known, and cells compare by their bits.

pyarrow's `to_numpy`, `array` and `scalar` import pandas where it is installed, so this package calls none of them.
"""

import zlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from models.arrays import AnyArray, FloatArray, IntArray
from models.schema import MAX_CATEGORY_VALUE, MAX_TEXT_CODE, Feature, encode_text, normalize_name, normalize_text
from models.tables import number_parsing
from wire.spreadsheet import TEXT_PREFIX, escape_cell

CellArray = NDArray[np.float64]

# A category feature with this suffix holds a 16-bit hash of the text column without it.
WIDE_HASH_SUFFIX = "#hash"
# A column with this suffix holds the `encode_text` codes of the text feature without it.
TEXT_CODE_SUFFIX = "#code"

_QUIET_NAN = 0x7FF8 << 48
_CODE_BITS = MAX_TEXT_CODE.bit_length()
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_TRIAL_CAST_CELLS = 64


def hash_text(text: str) -> int:
    return zlib.crc32(normalize_text(text).encode())


def _encode_text_cell(text: str) -> int:
    value = text.removeprefix(TEXT_PREFIX)
    digest = (value != text) << 32 | hash_text(value)  # An escaped keyword must differ from the keyword.
    return _QUIET_NAN | digest << _CODE_BITS | encode_text(value)


# Keywords that are valid in a numeric column, by their cell bits.
_KEYWORD_VALUES = {
    _encode_text_cell(keyword): value
    for value, keywords in ((1, "true yes"), (0, "false no na n/a #n/a <na> null none - ?"))
    for keyword in keywords.split()
}


def escape_text(text: str) -> str:
    """Return `text` escaped so that `parse_column` and spreadsheets read it as text, not as a formula or number."""
    if (escaped := escape_cell(text)) != text or not text:
        return escaped
    is_number = number_parsing.parse_number(normalize_name(text), ".") is not None
    return TEXT_PREFIX + text if is_number or _encode_text_cell(text) in _KEYWORD_VALUES else text


def _to_numpy(array: pa.Array, dtype: type[np.generic]) -> AnyArray:
    return np.frombuffer(array.buffers()[1], dtype, array.offset + len(array))[array.offset :]


def dictionary_encode(column: pa.Array) -> tuple[list[str], IntArray]:
    """Return the distinct values of `column` as text, and each row's index into them."""
    encoded = column.cast(pa.string()).dictionary_encode(null_encoding="encode")
    return [text or "" for text in encoded.dictionary.to_pylist()], _to_numpy(encoded.indices, np.int32)


def _try_cast(column: pa.Array, data_type: pa.DataType) -> pa.Array | None:
    try:
        # A failing cast still scans every cell, slowly, so a prefix is cast first.
        column[:_TRIAL_CAST_CELLS].cast(data_type, safe=False)
        return column.cast(data_type, safe=False)
    except pa.ArrowInvalid:
        return None


def cast_to_floats(column: pa.Array, decimal_mark: number_parsing.DecimalMark) -> pa.Array | None:
    """Return `column` as float64, or None unless it has only decimal numbers without thousands separators."""
    if pa.types.is_string(column.type) and decimal_mark in (",", "both"):
        if pc.any(pc.match_substring(column, ".")).as_py():
            return None
        if decimal_mark == ",":
            column = pc.replace_substring(column, ",", ".")
    return _try_cast(column, pa.float64())


def _cast_to_numbers(column: pa.Array, decimal_mark: number_parsing.DecimalMark) -> CellArray | None:
    if (floats := cast_to_floats(column, decimal_mark)) is None:
        if (integers := _try_cast(column, pa.uint64())) is None:  # The integer cast accepts hexadecimal.
            return None
        floats = integers.cast(pa.float64(), safe=False)
    numbers = _to_numpy(floats, np.float64)
    return np.where(_to_numpy(column.is_null().cast(pa.int8()), np.bool_), 0, numbers) if column.null_count else numbers


def _replace_nan_with_zero(numbers: CellArray) -> CellArray:
    cells = numbers + 0.0  # The addition also normalizes -0.0.
    cells[np.isnan(cells)] = 0
    return cells


def parse_column(column: pa.Array, decimal_mark: number_parsing.DecimalMark) -> CellArray:
    """Return the cells of a numeric or string column. Raises DataError for an ambiguous decimal mark."""
    if (cast_numbers := _cast_to_numbers(column, decimal_mark)) is not None:
        return _replace_nan_with_zero(cast_numbers)
    raw_texts, inverse_indices = dictionary_encode(column)
    texts = [normalize_name(text) for text in raw_texts]
    if decimal_mark == "both" or (decimal_mark is None and any("," in text for text in texts)):
        decimal_mark = number_parsing.detect_decimal_mark(texts) or decimal_mark
    numbers = [number_parsing.parse_number(text, decimal_mark) if text else 0.0 for text in texts]
    values = _replace_nan_with_zero(np.array([number or 0.0 for number in numbers]))
    text_indices = [index for index, number in enumerate(numbers) if number is None]
    values.view(np.uint64)[text_indices] = [_encode_text_cell(raw_texts[index]) for index in text_indices]
    return values[inverse_indices]


def has_text(cells: CellArray) -> bool:
    return bool(np.isnan(cells.max(initial=0)))


def convert_keywords_to_numbers(cells: CellArray) -> CellArray:
    """Return `cells` with keywords converted (`true` to 1, `n/a` to 0). Other text is unchanged."""
    if has_text(cells):
        cells = cells.copy()
        for bits, value in _KEYWORD_VALUES.items():
            cells[cells.view(np.uint64) == bits] = value
    return cells


def count_non_numeric_cells(cells: CellArray) -> int:
    return int(np.isnan(convert_keywords_to_numbers(cells)).sum()) if has_text(cells) else 0


def compute_text_hashes(cells: CellArray) -> NDArray[np.int64]:
    """Return the CRC-32 of each cell's normalized text, or -1 for an absent cell."""
    bits = cells.view(np.int64)
    hashes = np.where(bits & MAX_TEXT_CODE, bits >> _CODE_BITS & 0xFFFFFFFF, -1)
    is_nonzero_number = np.abs(cells) > 0
    numbers, inverse_indices = np.unique(cells[is_nonzero_number], return_inverse=True)
    hashes[is_nonzero_number] = np.array([hash_text(repr(number)) for number in numbers.tolist()])[inverse_indices]
    return hashes


def to_wide_hashes(cells: CellArray) -> CellArray:
    """Return the cells of the wide hash feature of a text column: 1 to MAX_CATEGORY_VALUE, or 0 if absent."""
    hashes = compute_text_hashes(cells)
    return np.where(hashes < 0, 0.0, 1.0 + hashes % MAX_CATEGORY_VALUE)


def to_feature_values(cells: CellArray, feature: Feature) -> FloatArray:
    """Return `cells` as model input. Text is 0 in a number feature and 1 in a presence feature."""
    if feature.kind == "text":
        hashes = compute_text_hashes(cells)
        return np.where(hashes < 0, 0, 1 + hashes % MAX_TEXT_CODE).astype(np.float32)
    if has_text(cells):
        cells = convert_keywords_to_numbers(cells)
        cells = np.where(np.isnan(cells), float(feature.kind == "presence"), cells)
    return cells.clip(-_FLOAT32_MAX, _FLOAT32_MAX).astype(np.float32)
