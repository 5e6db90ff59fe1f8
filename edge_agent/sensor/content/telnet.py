"""Follows Telnet logins, and scores the commands with which bots such as Mirai spread."""

import numpy as np

from edge_agent.sensor.codes import AppProtocol, LoginEvent, SenderRole
from edge_agent.sensor.content import rule_tables
from edge_agent.sensor.content.annotation_log import AnnotationLog, append_to_draft, commit_draft
from edge_agent.sensor.content.parsed_block import ParsedBlock
from edge_agent.sensor.content.rule_matcher import (
    MatcherState,
    clear_matches,
    compute_score,
    has_match,
    match_rules,
    merge_matches,
)
from edge_agent.sensor.content.rule_tables import WORD_COUNT, build_group_mask
from edge_agent.sensor.content.rules import RuleGroup
from edge_agent.sensor.hash_table import StructuredRecord
from edge_agent.sensor.parsing.byte_readers import copy_bytes, hash_bytes, read_u8
from edge_agent.sensor.parsing.columns import COLUMNS
from edge_agent.sensor.parsing.conversations import find_or_insert_conversation
from models.arrays import AnyArray, CountArray
from models.kernels.decorators import compile_inline, compile_kernel
from wire.messages.annotations import AnnotationKind

_MAX_SCANNED_BYTES = 2048  # of a segment
_INTERPRET_AS_COMMAND = 0xFF
_IDLE, _PROMPTED, _ATTEMPTED, _FAILED, _LOGGED_IN = range(5)
_TABLE_SIZE = 1 << 12
_SESSION_DTYPE = np.dtype([("key", "i8"), ("eviction_priority", "i8"), ("phase", "i8"), ("matched", "i8", WORD_COUNT)])

_BOT_COMMANDS = build_group_mask(RuleGroup.BOT_COMMAND)
_PASSWORD_PROMPTS = build_group_mask(RuleGroup.PASSWORD_PROMPT)
_LOGIN_PROMPTS = build_group_mask(RuleGroup.LOGIN_PROMPT)
_LOGIN_FAILURES = build_group_mask(RuleGroup.LOGIN_FAILURE)
_SHELL_PROMPTS = build_group_mask(RuleGroup.SHELL_PROMPT)


def create_telnet_table() -> AnyArray:
    return np.zeros(_TABLE_SIZE, _SESSION_DTYPE)


@compile_inline
def _track_server_text(session: StructuredRecord, matched: CountArray, is_two_way: bool) -> int:
    """Update the login phase from a server's segment, and return its login event."""
    phase, event = session["phase"], LoginEvent.NONE.value
    is_password_prompt = has_match(matched, _PASSWORD_PROMPTS)
    # On a one-way mirror, the attempt that follows a prompt is not visible.
    is_pending = phase == _ATTEMPTED or (phase == _PROMPTED and not is_two_way)
    is_prompted_again = is_pending and (is_password_prompt or has_match(matched, _LOGIN_PROMPTS))
    if is_prompted_again or ((is_pending or phase == _IDLE) and has_match(matched, _LOGIN_FAILURES)):
        phase, event = _FAILED, LoginEvent.FAILURE.value
    elif has_match(matched, _SHELL_PROMPTS):
        phase, event = _LOGGED_IN, LoginEvent.SUCCESS.value if is_pending else event
    session["phase"] = _PROMPTED if is_password_prompt else phase
    return event


@compile_kernel
def analyze_telnet(block: ParsedBlock, sessions: AnyArray, matcher: MatcherState, log: AnnotationLog) -> None:
    """Fill app.login and telnet.shell_tokens. A shell on an unidentified TCP connection is scored too."""
    for message in block.messages:
        is_telnet, role = message["protocol"] == AppProtocol.TELNET.value, message["role"]
        if not is_telnet and (message["protocol"] != AppProtocol.UNKNOWN.value or role == SenderRole.SERVER.value):
            continue
        row, packet = block.features[message["row"]], block.packets[message["row"]]
        length = min(message["end"] - message["start"], _MAX_SCANNED_BYTES)
        start = message["end"] - length if role == SenderRole.SERVER.value else message["start"]
        copy_bytes(block.data, start, length, matcher.text, 0)
        clear_matches(matcher.matched)
        match_rules(matcher, length, rule_tables.START, rule_tables.END)
        if not is_telnet and not has_match(matcher.matched, _BOT_COMMANDS):
            continue
        index, is_new = find_or_insert_conversation(sessions, message["key"])
        session = sessions[index]
        session["eviction_priority"] = packet["time"]
        if is_new or message["is_first"]:
            session["phase"] = _IDLE
            clear_matches(session["matched"])
        if role == SenderRole.SERVER.value:
            row[COLUMNS.app_login] = _track_server_text(session, matcher.matched, message["is_two_way"] != 0)
        elif session["phase"] == _PROMPTED and read_u8(block.data, start) != _INTERPRET_AS_COMMAND:
            session["phase"], row[COLUMNS.app_login] = _ATTEMPTED, LoginEvent.ATTEMPT.value
            if length > 1:  # not a single keystroke
                block.details[message["row"]]["credential_hash"] = hash_bytes(block.data, start, start + length) | 1
        elif merge_matches(session["matched"], matcher.matched, _BOT_COMMANDS):
            score = row[COLUMNS.telnet_shell_tokens] = compute_score(session["matched"], RuleGroup.BOT_COMMAND.value)
            if score > 1:  # A single word, such as "system", may be a password whose prompt was not captured.
                draft_length = append_to_draft(log, 0, block.data, start, start + length)
                commit_draft(log, draft_length, AnnotationKind.SHELL_COMMAND.value, message["row"], packet)
