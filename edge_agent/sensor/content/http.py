"""Scores the attack syntax in HTTP requests, line by line and across segments, and follows their logins."""

from typing import NamedTuple

import numpy as np

from edge_agent.sensor.capture.frames import ByteArray
from edge_agent.sensor.codes import AppProtocol, LoginEvent, SenderRole
from edge_agent.sensor.content import rule_matcher, rule_tables
from edge_agent.sensor.content.annotation_log import HAS_TOKENS, AnnotationLog, append_to_draft, commit_draft
from edge_agent.sensor.content.escapes import decode_escapes
from edge_agent.sensor.content.parsed_block import ParsedBlock
from edge_agent.sensor.content.rule_matcher import NO_TOKEN, MatcherState
from edge_agent.sensor.content.rule_tables import WORD_COUNT, build_group_mask
from edge_agent.sensor.content.rules import CONVINCING_WEIGHT, RuleGroup
from edge_agent.sensor.hash_table import StructuredRecord
from edge_agent.sensor.parsing.byte_readers import copy_bytes, hash_bytes, read_u8
from edge_agent.sensor.parsing.columns import COLUMNS
from edge_agent.sensor.parsing.conversations import find_or_insert_conversation
from edge_agent.sensor.parsing.http import encode_keywords, find_method_end, parse_decimal
from models.arrays import AnyArray, FloatArray
from models.kernels.decorators import compile_helper, compile_inline, compile_kernel
from wire.messages.annotations import AnnotationKind

MAX_BODY_BYTES = 128 << 10  # the remainder of a body is not scanned
MAX_BINARY_BYTES = 4096  # of a binary body, which is scanned for server-side code alone

_TAIL_BYTES, _PATH_BYTES, _TABLE_SIZE = 512, 120, 1 << 12
_UNKNOWN_LENGTH, _SEQ_MASK = 1 << 60, 0xFFFFFFFF
_INCOMPLETE_RETENTION_NS = 60 * 10**9
_MAX_PASSWORD_BYTES, _VALUE_SEPARATORS = 64, tuple(b"&,<")
_LF, _CR, _TAB, _SPACE, _QUESTION_MARK, _SEMICOLON = b"\n\r\t ?;"
_REFUSAL_CODES = (401, 403, 407)
_LOWER_CASE = np.frombuffer(bytes(range(256)).lower(), np.uint8)

_IDLE, _REQUEST_LINE, _HEADERS, _BODY = range(4)  # phases of a request
# What a line is. Each has a row in _GROUP_MASKS.
_TARGET, _HEADER, _USER_AGENT, _TEXT_BODY, _FORM_PART, _FILE_BODY = range(6)
_ATTACK_GROUPS = (RuleGroup.SQL, RuleGroup.SCRIPT, RuleGroup.TRAVERSAL, RuleGroup.SHELL, RuleGroup.CODE)
_ATTACKS = build_group_mask(*_ATTACK_GROUPS)
_GROUP_MASKS = np.array(
    [
        _ATTACKS,
        _ATTACKS,
        _ATTACKS | build_group_mask(RuleGroup.SCANNER),
        _ATTACKS,
        _ATTACKS,
        build_group_mask(RuleGroup.CODE),
    ]
)
_FILE_PARTS = build_group_mask(RuleGroup.FILE_PART)
_SCORE_COLUMNS = np.array(
    [getattr(COLUMNS, f"http_{group.name.lower()}_tokens") for group in _ATTACK_GROUPS] + [COLUMNS.http_scanner_agent]
)

_NAMES = encode_keywords(
    *("host:", "user-agent:", "content-length:", "content-type:", "transfer-encoding:", "content-encoding:"),
    *(
        "authorization:",
        "proxy-authorization:",
        "content-disposition",
        "basic ",
        "multipart/",
        "urlencoded",
        "json",
        "xml",
        "text/plain",
    ),
)
_HOST, _AGENT, _LENGTH, _TYPE, _TRANSFER_ENCODING, _CONTENT_ENCODING, _AUTHORIZATION, _PROXY_AUTHORIZATION = range(8)
_DISPOSITION, _BASIC, _MULTIPART, _FIRST_TEXT_TYPE = range(8, 12)

_REQUEST_DTYPE = np.dtype(
    [
        *((name, "i8") for name in ("key", "eviction_priority", "next_seq", "remaining_bytes", "scan_budget")),
        *((name, "i8") for name in ("tail_length", "path_length")),
        *((name, "u1") for name in ("phase", "line_kind", "body_kind", "is_multipart", "is_cut")),
        *((name, "u1") for name in ("has_authorization", "has_password")),
        ("matched", "i8", WORD_COUNT),
        ("path", "u1", _PATH_BYTES),  # the method and path, for annotations
        ("tail", "u1", _TAIL_BYTES),  # the end of an incomplete line; `is_cut` is set if its start is lost
    ],
    align=True,
)


class HttpState(NamedTuple):
    requests: AnyArray
    line: ByteArray  # the current line, not decoded


def create_http_state() -> HttpState:
    return HttpState(np.zeros(_TABLE_SIZE, _REQUEST_DTYPE), np.zeros(rule_matcher.MAX_TEXT_BYTES, np.uint8))


@compile_inline
def _match_name(line: ByteArray, offset: int, length: int, name: int) -> int:
    """Return the end offset of `_NAMES[name]` if it occurs at `offset` in any case, and otherwise 0."""
    index = 0
    while _NAMES[name, index]:
        if offset + index >= length or _LOWER_CASE[line[offset + index]] != _NAMES[name, index]:
            return 0
        index += 1
    return offset + index


@compile_inline
def _start_request(request: StructuredRecord) -> None:
    request["phase"], request["body_kind"], request["scan_budget"] = _REQUEST_LINE, _TEXT_BODY, MAX_BODY_BYTES
    request["remaining_bytes"] = request["tail_length"] = request["path_length"] = request["is_cut"] = 0
    request["is_multipart"] = request["has_authorization"] = request["has_password"] = 0
    rule_matcher.clear_matches(request["matched"])


@compile_helper
def _read_request_line(line: ByteArray, length: int, request: StructuredRecord, details: StructuredRecord) -> None:
    path_start = 0
    while path_start < length and line[path_start] != _SPACE:
        path_start += 1
    path_end = path_start = min(path_start + 1, length)
    while path_end < length and read_u8(line, path_end) not in (_SPACE, _QUESTION_MARK, _SEMICOLON):
        path_end += 1
    details["name_hash"] = hash_bytes(line, path_start, path_end) | 1
    request["path_length"] = min(path_end, _PATH_BYTES)
    copy_bytes(line, 0, min(path_end, _PATH_BYTES), request["path"], 0)


@compile_helper
def _read_header(
    line: ByteArray, length: int, request: StructuredRecord, row: FloatArray, details: StructuredRecord
) -> None:
    """Update `request` from a header line, which may be incomplete and then be passed again."""
    name, value_offset = 0, _match_name(line, 0, length, 0)
    while name < _DISPOSITION and not value_offset:
        name += 1
        value_offset = _match_name(line, 0, length, name)
    while value_offset < length and line[value_offset] == _SPACE:
        value_offset += 1
    request["line_kind"] = _USER_AGENT if name == _AGENT else _HEADER
    if name == _HOST:
        details["parent_hash"] = hash_bytes(line, value_offset, length) | 1
    elif name == _LENGTH:
        request["remaining_bytes"] = int(min(parse_decimal(line, value_offset, length), _UNKNOWN_LENGTH))
    elif name == _TRANSFER_ENCODING:
        request["remaining_bytes"] = _UNKNOWN_LENGTH
    elif name == _CONTENT_ENCODING:
        request["scan_budget"] = MAX_BINARY_BYTES
    elif name == _TYPE:
        request["is_multipart"] = _match_name(line, value_offset, length, _MULTIPART) != 0
        request["body_kind"] = _FILE_BODY
        for offset in range(value_offset, min(length, _PATH_BYTES)):
            for text_type in range(_FIRST_TEXT_TYPE, len(_NAMES)):
                if _match_name(line, offset, length, text_type) and not request["is_multipart"]:
                    request["body_kind"] = _TEXT_BODY
    elif name in (_AUTHORIZATION, _PROXY_AUTHORIZATION) and not request["has_authorization"]:
        request["has_authorization"], row[COLUMNS.app_login] = 1, LoginEvent.ATTEMPT.value
        if _match_name(line, value_offset, length, _BASIC):
            details["credential_hash"] = hash_bytes(line, value_offset, length) | 1


@compile_inline
def _is_binary(data: ByteArray, offset: int, end: int) -> bool:
    control_count = 0
    for index in range(offset, end):
        value = read_u8(data, index)
        control_count += value < _SPACE and value != _LF and value != _CR and value != _TAB
    return control_count >= 4 and 32 * control_count > end - offset


@compile_inline
def _hash_password(text: ByteArray, offset: int, end: int) -> int:
    value_end = offset
    while value_end < min(end, offset + _MAX_PASSWORD_BYTES) and read_u8(text, value_end) not in _VALUE_SEPARATORS:
        value_end += 1
    return hash_bytes(text, offset, value_end) | 1


@compile_helper
def _scan_line(
    line: ByteArray, length: int, is_complete: bool, request: StructuredRecord, matcher: MatcherState
) -> tuple[int, int]:
    """Set `matcher.matched` from the decoded line. Return a password's offset or 0, and the decoded length."""
    copy_bytes(line, 0, length, matcher.text, 0)
    if request["line_kind"] != _FILE_BODY:
        length = decode_escapes(matcher.text, length)
    first_token = rule_tables.REQUEST if request["line_kind"] == _TARGET else rule_tables.START
    first_token, last_token = (
        NO_TOKEN if request["is_cut"] else first_token,
        rule_tables.END if is_complete else NO_TOKEN,
    )
    rule_matcher.clear_matches(matcher.matched)
    # The text is matched with its comments too, since they hide nothing from a shell or a browser.
    password_offset = rule_matcher.match_rules(matcher, length, first_token, last_token)
    if rule_matcher.blank_sql_comments(matcher.text, length):
        rule_matcher.match_rules(matcher, length, first_token, last_token)
    return password_offset, length


@compile_inline
def _draft_evidence(log: AnnotationLog, line: ByteArray, length: int, request: StructuredRecord) -> int:
    """Draft the path and the matching line. A value whose field name is not in the line may be a password."""
    if request["line_kind"] == _TARGET and not request["is_cut"]:
        return append_to_draft(log, 0, line, 0, length)
    draft_length = append_to_draft(log, 0, request["path"], 0, request["path_length"])
    if request["is_cut"] or request["line_kind"] == _FORM_PART:
        return draft_length
    log.draft[draft_length] = _LF
    return append_to_draft(log, draft_length + 1, line, 0, length)


@compile_inline
def _classify_line(
    line: ByteArray, length: int, request: StructuredRecord, row: FloatArray, details: StructuredRecord
) -> None:
    """Set the request's `line_kind` from the start of a line."""
    if request["phase"] == _REQUEST_LINE:
        request["line_kind"] = _TARGET
        _read_request_line(line, length, request, details)
    elif request["phase"] == _HEADERS:
        _read_header(line, length, request, row, details)
    elif request["is_multipart"] and _match_name(line, 0, length, _DISPOSITION):
        request["line_kind"], request["body_kind"] = _HEADER, _FORM_PART
    else:
        request["line_kind"] = request["body_kind"]


@compile_inline
def _finish_line(line: ByteArray, length: int, is_complete: bool, request: StructuredRecord) -> None:
    """Buffer the end of an incomplete line, or advance the phase after a complete one."""
    if not is_complete:
        request["tail_length"] = tail_length = min(length, _TAIL_BYTES)
        request["is_cut"] |= length > _TAIL_BYTES
        copy_bytes(line, length - tail_length, tail_length, request["tail"], 0)
        return
    request["tail_length"] = request["is_cut"] = 0
    if request["phase"] == _REQUEST_LINE:
        request["phase"] = _HEADERS
    elif request["phase"] != _BODY and length == 0:
        request["phase"] = _BODY
    if request["phase"] == _BODY and request["remaining_bytes"] <= 0:
        request["phase"] = _IDLE


@compile_inline
def _scan_segment(
    block: ParsedBlock,
    message: StructuredRecord,
    request: StructuredRecord,
    state: HttpState,
    matcher: MatcherState,
    log: AnnotationLog,
) -> None:
    data, line, offset, end = block.data, state.line, message["start"], message["end"]
    row, packet, details = block.features[message["row"]], block.packets[message["row"]], block.details[message["row"]]
    evidence_length, is_body_checked, has_path = 0, False, False
    while offset < end:
        if request["phase"] == _IDLE:
            if find_method_end(data, offset, end):
                _start_request(request)
            else:  # Exploits often omit or understate Content-Length.
                request["phase"], request["remaining_bytes"] = _BODY, _UNKNOWN_LENGTH
        is_body = request["phase"] == _BODY
        line_limit = min(end, offset + request["remaining_bytes"]) if is_body else end
        if is_body and not is_body_checked and request["scan_budget"] > 0:
            is_body_checked = True
            if _is_binary(data, offset, line_limit):
                request["scan_budget"] = min(request["scan_budget"], MAX_BINARY_BYTES)
                request["body_kind"] = request["line_kind"] = _FILE_BODY
        is_skipped = is_body and request["scan_budget"] <= 0
        line_end = line_limit if is_skipped else offset
        while line_end < line_limit and read_u8(data, line_end) != _LF:
            line_end += 1
        next_offset = min(line_end + 1, line_limit)
        if is_body:
            request["remaining_bytes"] -= next_offset - offset
            request["scan_budget"] -= next_offset - offset
        is_complete = line_end < line_limit or (is_body and request["remaining_bytes"] <= 0)
        length = 0
        if not is_skipped:
            tail_length = request["tail_length"]
            length = min(tail_length + line_end - offset, len(line))
            copy_bytes(request["tail"], 0, tail_length, line, 0)
            copy_bytes(data, offset, length - tail_length, line, tail_length)
            length -= is_complete and length > 0 and line[length - 1] == _CR
        if length:
            if not request["is_cut"]:
                _classify_line(line, length, request, row, details)
            kind = request["line_kind"]
            has_path |= kind == _TARGET and is_complete
            password_offset, text_length = _scan_line(line, length, is_complete, request, matcher)
            if is_body and kind == _HEADER and rule_matcher.has_match(matcher.matched, _FILE_PARTS):
                request["body_kind"] = _FILE_BODY
            if password_offset and not request["has_password"] and kind != _FILE_BODY and (is_body or kind == _TARGET):
                request["has_password"], row[COLUMNS.app_login] = 1, LoginEvent.ATTEMPT.value
                if kind != _HEADER:  # a multipart field's value is on a later line
                    details["credential_hash"] = _hash_password(matcher.text, password_offset, text_length)
            if rule_matcher.merge_matches(request["matched"], matcher.matched, _GROUP_MASKS[kind]):
                for group in range(len(_SCORE_COLUMNS)):
                    column, score = _SCORE_COLUMNS[group], rule_matcher.compute_score(request["matched"], group)
                    is_scanner = group == RuleGroup.SCANNER.value
                    if score > row[column] and (score >= CONVINCING_WEIGHT or (is_scanner and not evidence_length)):
                        evidence_length = _draft_evidence(log, line, length, request)
                    row[column] = max(row[column], min(score, 1) if is_scanner else score)
        _finish_line(line, length, is_complete, request)
        offset = next_offset
    kind = AnnotationKind.HTTP_REQUEST.value + (HAS_TOKENS if evidence_length else 0)
    if has_path and not evidence_length:
        evidence_length = append_to_draft(log, 0, request["path"], 0, request["path_length"])
    if evidence_length:
        commit_draft(log, evidence_length, kind, message["row"], packet)


@compile_kernel
def analyze_http(block: ParsedBlock, state: HttpState, matcher: MatcherState, log: AnnotationLog) -> None:
    """Fill the token columns and app.login."""
    for message in block.messages:
        if message["protocol"] != AppProtocol.HTTP.value:
            continue
        row = block.features[message["row"]]
        status_code = int(row[COLUMNS.http_response_code])
        if message["role"] == SenderRole.SERVER.value and not status_code:
            continue
        index, is_new = find_or_insert_conversation(state.requests, message["key"])
        request = state.requests[index]
        if is_new or message["is_first"]:
            _start_request(request)
            request["next_seq"] = message["seq"]
            request["phase"] = _REQUEST_LINE if message["is_first"] and not status_code else _IDLE
            if is_new and not message["is_first"]:
                request["body_kind"] = _FILE_BODY  # The headers that describe these bytes were not seen.
        if status_code in _REFUSAL_CODES:
            row[COLUMNS.app_login] = LoginEvent.FAILURE.value
        elif 200 <= status_code < 400 and request["has_authorization"]:
            row[COLUMNS.app_login] = LoginEvent.SUCCESS.value
        elif not status_code:
            gap_bytes = (message["seq"] - request["next_seq"]) & _SEQ_MASK
            if gap_bytes:
                request["tail_length"], request["is_cut"] = 0, 1
                request["remaining_bytes"] -= gap_bytes
                if request["phase"] == _BODY and request["remaining_bytes"] <= 0:
                    request["phase"] = _IDLE
            is_inside_request = request["phase"] != _IDLE and request["remaining_bytes"] < _UNKNOWN_LENGTH // 2
            if (gap_bytes or not is_inside_request) and find_method_end(block.data, message["start"], message["end"]):
                _start_request(request)
            request["next_seq"] = message["seq"] + message["end"] - message["start"]
            _scan_segment(block, message, request, state, matcher, log)
        # A flood of complete requests does not evict an incomplete one.
        retention_ns = 0 if request["phase"] == _IDLE else _INCOMPLETE_RETENTION_NS
        request["eviction_priority"] = block.packets[message["row"]]["time"] + retention_ns
