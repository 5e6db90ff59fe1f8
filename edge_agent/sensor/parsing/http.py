"""Parses an HTTP/1 start line, and the headers that follow it in the same segment."""

import numpy as np

from edge_agent.sensor.capture.frames import ByteArray
from edge_agent.sensor.parsing.byte_readers import read_u8
from edge_agent.sensor.parsing.columns import COLUMNS, FieldRow
from edge_agent.sensor.parsing.text_spans import PacketSpans, record_span
from models.kernels.decorators import compile_helper, compile_inline

SSDP_PORT, HTTPS_PORT = 1900, 443


def encode_keywords(*keywords: str) -> ByteArray:
    """Return a matrix with one null-terminated keyword per row."""
    return np.array([keyword.encode() for keyword in keywords], "S24").view(np.uint8).reshape(len(keywords), -1)


_METHODS = """
    GET POST HEAD PUT DELETE OPTIONS PATCH CONNECT TRACE M-SEARCH NOTIFY SUBSCRIBE UNSUBSCRIBE PROPFIND
    PROPPATCH MKCOL COPY MOVE LOCK UNLOCK SEARCH REPORT MERGE LINK UNLINK PURGE
    """.split()  # noqa: SIM905
_KEYWORDS = encode_keywords("HTTP/", "referer:", "content-length:", *(f"{method} " for method in _METHODS))
_VERSION, _REFERER, _CONTENT_LENGTH, _FIRST_METHOD = range(4)
_IGNORE_CASE, _MAX_DECIMAL_DIGITS = 0x20, 19
_CR, _LF, _SPACE, _TAB, _ZERO, _NINE, _A, _Z = b"\r\n \t09AZ"


@compile_inline
def _match_keyword(data: ByteArray, offset: int, end: int, keyword: int, case_mask: int) -> int:
    """Return the end offset of `_KEYWORDS[keyword]` if it occurs at `offset`, and otherwise 0."""
    for index in range(_KEYWORDS.shape[1]):
        if _KEYWORDS[keyword, index] == 0:
            return offset + index
        if offset + index >= end or read_u8(data, offset + index) | case_mask != _KEYWORDS[keyword, index]:
            break
    return 0


@compile_inline
def _find_line_end(data: ByteArray, offset: int, end: int) -> tuple[int, int]:
    """Return the end offset of the line, and the start offset of the next."""
    while offset < end and read_u8(data, offset) != _LF and read_u8(data, offset) != _CR:
        offset += 1
    is_crlf = offset + 1 < end and read_u8(data, offset) == _CR and read_u8(data, offset + 1) == _LF
    return offset, offset + (2 if is_crlf else 1)


@compile_inline
def _skip_whitespace(data: ByteArray, offset: int, end: int) -> int:
    while offset < end and (read_u8(data, offset) == _SPACE or read_u8(data, offset) == _TAB):
        offset += 1
    return offset


@compile_inline
def _find_next_token(data: ByteArray, offset: int, end: int) -> int:
    while offset < end and read_u8(data, offset) != _SPACE:
        offset += 1
    return _skip_whitespace(data, offset, end)


@compile_inline
def parse_decimal(data: ByteArray, offset: int, end: int) -> float:
    number, end = 0.0, min(end, offset + _MAX_DECIMAL_DIGITS)
    while offset < end and _ZERO <= read_u8(data, offset) <= _NINE:
        number = 10 * number + (read_u8(data, offset) - _ZERO)
        offset += 1
    return number


@compile_inline
def _read_headers(data: ByteArray, offset: int, end: int, row: FieldRow, spans: PacketSpans) -> None:
    has_length = False
    while offset < end:
        line_end, next_line = _find_line_end(data, offset, end)
        if line_end == offset:
            return
        referer_start = _match_keyword(data, offset, line_end, _REFERER, _IGNORE_CASE)
        length_start = _match_keyword(data, offset, line_end, _CONTENT_LENGTH, _IGNORE_CASE)
        if referer_start:
            record_span(spans, COLUMNS.http_referer, _skip_whitespace(data, referer_start, line_end), line_end)
        elif length_start and not has_length:
            row[COLUMNS.http_content_length] = parse_decimal(
                data, _skip_whitespace(data, length_start, line_end), line_end
            )
            has_length = True
        offset = next_line


@compile_helper
def find_method_end(data: ByteArray, offset: int, end: int) -> int:
    """Return the offset after the request method at `offset < end` and its space, or 0 if there is none."""
    if not _A <= read_u8(data, offset) <= _Z:
        return 0
    for keyword in range(_FIRST_METHOD, len(_KEYWORDS)):
        method_end = _match_keyword(data, offset, end, keyword, 0)
        if method_end:
            return method_end
    return 0


@compile_helper
def parse_http(data: ByteArray, offset: int, end: int, row: FieldRow, spans: PacketSpans) -> bool:
    """Fill the HTTP fields, and return whether a request or response starts at `offset`."""
    if offset >= end or not _A <= read_u8(data, offset) <= _Z:
        return False
    is_response, method_end = _match_keyword(data, offset, end, _VERSION, 0) > 0, find_method_end(data, offset, end)
    if not (is_response or method_end):
        return False
    line_end, next_line = _find_line_end(data, offset, end)
    second_token = _find_next_token(data, offset, line_end)
    if is_response:
        row[COLUMNS.http_response], row[COLUMNS.http_response_code] = 1, parse_decimal(data, second_token, line_end)
    else:
        record_span(spans, COLUMNS.http_request_method, offset, method_end - 1)
        record_span(spans, COLUMNS.http_request_version, _find_next_token(data, second_token, line_end), line_end)
    _read_headers(data, next_line, end, row, spans)
    return True
