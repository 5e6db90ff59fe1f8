"""Decodes percent, backslash and HTML escapes, and overlong UTF-8, as a lenient web server would."""

import html

import numpy as np

from edge_agent.sensor.capture.frames import ByteArray
from edge_agent.sensor.parsing.byte_readers import read_u8
from models.kernels.decorators import compile_helper, compile_inline

_MAX_PASSES = 3
_MAX_ENTITY_BYTES, _MAX_NAME_BYTES = 12, 7
_PERCENT, _BACKSLASH, _AMPERSAND, _HASH, _SEMICOLON, _U, _X = b"%\\&#;ux"
_LOWER_CASE_BIT, _NON_ASCII, _OVERLONG_3_BYTES = 0x20, 0x80, 0xE0
_FULLWIDTH_FIRST, _FULLWIDTH_LAST, _FULLWIDTH_OFFSET = 0xFF01, 0xFF5E, 0xFEE0
_DIVISION_SLASH, _SET_MINUS = 0x2215, 0x2216

_DIGIT_VALUES = np.array([int(chr(code), 16) if chr(code) in "0123456789abcdefABCDEF" else 99 for code in range(256)])
_STARTS_ESCAPE = np.isin(np.arange(256), list(b"%\\&\xc0\xc1\xe0"))
_JSON_ESCAPES = np.zeros(256, np.int64)
_JSON_ESCAPES[list(b"\"'/\\nrt")] = list(b"\"'/\\\n\r\t")
_ENTITY_NAMES = "lt gt amp quot apos lpar rpar colon sol bsol period grave equals semi Tab NewLine"
_ENTITIES = np.array(
    [(int.from_bytes(name.lower().encode()), ord(html.unescape(f"&{name};"))) for name in _ENTITY_NAMES.split()]
)


@compile_inline
def _read_number(text: ByteArray, offset: int, end: int, base: int) -> tuple[int, int]:
    """Return the value of the digits at `offset`, and their end offset."""
    value = 0
    while offset < end and _DIGIT_VALUES[text[offset]] < base:
        value, offset = value * base + _DIGIT_VALUES[text[offset]], offset + 1
    return value, offset


@compile_inline
def _decode_entity(text: ByteArray, offset: int, end: int) -> tuple[int, int]:
    if read_u8(text, offset + 1) == _HASH:
        is_hex = offset + 2 < end and read_u8(text, offset + 2) | _LOWER_CASE_BIT == _X
        digits_offset = offset + (3 if is_hex else 2)
        value, digits_end = _read_number(
            text, digits_offset, min(end, offset + _MAX_ENTITY_BYTES), 16 if is_hex else 10
        )
        has_semicolon = digits_end < end and read_u8(text, digits_end) == _SEMICOLON
        return value if digits_end > digits_offset else -1, digits_end + has_semicolon
    name = 0
    for index in range(offset + 1, min(end, offset + _MAX_NAME_BYTES + 2)):
        if read_u8(text, index) == _SEMICOLON:
            for entity in range(len(_ENTITIES)):
                if _ENTITIES[entity, 0] == name:
                    return _ENTITIES[entity, 1], index + 1
            break
        name = (name & 0xFFFFFFFFFFFF) << 8 | read_u8(text, index) | _LOWER_CASE_BIT
    return -1, offset


@compile_inline
def _decode_escape(text: ByteArray, offset: int, end: int) -> tuple[int, int]:
    """Return the code point of the escape at `offset < end - 1`, or -1 if there is none, and its end offset."""
    first, second = read_u8(text, offset), read_u8(text, offset + 1)
    if first == _AMPERSAND:
        return _decode_entity(text, offset, end)
    if first == _OVERLONG_3_BYTES:
        is_overlong = second & 0xFE == 0x80 and offset + 2 < end
        return (second & 1) << 6 | read_u8(text, offset + 2) & 0x3F if is_overlong else -1, offset + 3
    if first > _NON_ASCII:
        return (first & 1) << 6 | second & 0x3F, offset + 2
    if second | _LOWER_CASE_BIT == _U:
        digits_offset, digit_count = offset + 2, 4
    elif first == _PERCENT or second == _X:
        digits_offset, digit_count = offset + (1 if first == _PERCENT else 2), 2
    else:
        return _JSON_ESCAPES[second] or -1, offset + 2
    value, digits_end = _read_number(text, digits_offset, min(end, digits_offset + digit_count), 16)
    return value if digits_end == digits_offset + digit_count else -1, digits_end


@compile_helper
def decode_escapes(text: ByteArray, length: int) -> int:
    """Decode `text[:length]` in place, up to three times, and return its new length."""
    for _ in range(_MAX_PASSES):
        offset = decoded_length = 0
        while offset < length:
            value, next_offset = read_u8(text, offset), offset + 1
            if _STARTS_ESCAPE[value] and next_offset < length:
                code, escape_end = _decode_escape(text, offset, length)
                if _FULLWIDTH_FIRST <= code <= _FULLWIDTH_LAST:
                    code -= _FULLWIDTH_OFFSET
                elif code in (_DIVISION_SLASH, _SET_MINUS):
                    code = ord("/")
                if code >= 0:
                    value, next_offset = min(code, 0xFF), escape_end
            text[decoded_length] = value
            offset, decoded_length = next_offset, decoded_length + 1
        if decoded_length == length:
            break
        length = decoded_length
    return length
