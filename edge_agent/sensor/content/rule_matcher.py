"""Splits text into tokens, and matches all rules against them in one pass."""

import string
from typing import NamedTuple

import numpy as np

from edge_agent.sensor.capture.frames import ByteArray
from edge_agent.sensor.content import rule_tables as tables
from edge_agent.sensor.content.rule_tables import KEYWORD_TABLE, RULE_ATTRIBUTES, WORD_COUNT
from edge_agent.sensor.content.rules import CONVINCING_WEIGHT, RuleGroup
from edge_agent.sensor.parsing.byte_readers import read_u8
from models.arrays import CountArray
from models.kernels.decorators import compile_helper, compile_inline

MAX_TEXT_BYTES = 1 << 17  # exceeds the largest IP packet plus a buffered partial line
MAX_SCORE = 15
NO_TOKEN = 0  # as a first or last token, for text that is cut at that end

_PUNCTUATION, _SPACE, _LINE_BREAK, _DIGIT, _LETTER = range(5)
_CLASSES = np.full(256, _LETTER, np.uint8)
_CLASSES[list(string.punctuation.replace("_", "").encode())] = _PUNCTUATION
_CLASSES[[*range(33), ord("+"), 0x7F, 0xA0]] = _SPACE
_CLASSES[list(b"\0\n")] = _LINE_BREAK
_CLASSES[list(string.digits.encode())] = _DIGIT
_LOWER_CASE = np.frombuffer(bytes(range(256)).lower(), np.uint8)
_OPEN, _MINUS, _SLASH, _LESS, _AMPERSAND, _DOLLAR, _STAR, _EXCLAMATION, _ZERO, _X = b"(-/<&$*!0x"
_EQUALS, _QUOTE, _GREATER, _CLOSE_BRACKET = b'=">]'
_PASSWORD_ENDINGS = tuple(int.from_bytes(ending) for ending in (b"ssword", b"passwd"))
_PASSWORD_NAMES = tuple(int.from_bytes(name) for name in (b"pass", b"pwd", b"pw", b"psw"))


class MatcherState(NamedTuple):
    text: ByteArray
    active: CountArray  # the automaton's state
    matched: CountArray  # every bit that was active in the last text


def create_matcher_state() -> MatcherState:
    return MatcherState(np.zeros(MAX_TEXT_BYTES, np.uint8), *np.zeros((2, WORD_COUNT), np.int64))


@compile_inline
def _advance_automaton(active: CountArray, matched: CountArray, token: int) -> None:
    # A line break separates shell commands, but is white space in every other rule.
    retained = -1 if token == tables.NEWLINE else 0
    for word in range(WORD_COUNT):
        previous = active[word]
        bits = (previous << 1 | tables.FIRST_BITS[word] | previous & tables.REPEATED_BITS[word]) & tables.TOKEN_MASKS[
            np.uint64(token), word
        ]
        bounded = bits | tables.LAST_OPTIONAL_BITS[word]
        bits |= tables.OPTIONAL_BITS[word] & (~(bounded - tables.BEFORE_OPTIONAL_BITS[word]) ^ bounded)
        active[word] = bits | previous & retained
        matched[word] |= bits


@compile_inline
def _read_word(text: ByteArray, offset: int, end: int) -> tuple[int, int, bool]:
    """Return the token of the word at `offset`, its end offset, and whether it names a password field."""
    word_hash = ending = 0
    while offset < end and _CLASSES[read_u8(text, offset)] >= _DIGIT:
        character = read_u8(_LOWER_CASE, read_u8(text, offset))
        word_hash = (word_hash * tables.KEYWORD_HASH_MULTIPLIER + character) & tables.KEYWORD_HASH_MASK
        ending, offset = (ending << 8 | character) & 0xFFFFFFFFFFFF, offset + 1
    slot = word_hash & tables.KEYWORD_SLOT_MASK
    while KEYWORD_TABLE[slot, 1] and KEYWORD_TABLE[slot, 0] != word_hash:
        slot = (slot + 1) & tables.KEYWORD_SLOT_MASK
    return (
        KEYWORD_TABLE[slot, 1] or tables.UNKNOWN_WORD,
        offset,
        ending in _PASSWORD_ENDINGS or ending in _PASSWORD_NAMES,
    )


@compile_inline
def _read_punctuation(text: ByteArray, offset: int, end: int) -> tuple[int, int]:
    character, following = read_u8(text, offset), read_u8(text, offset + 1) if offset + 1 < end else 0
    previous_class = _CLASSES[read_u8(text, offset - 1)] if offset else _PUNCTUATION
    if character == _MINUS and following == _MINUS:
        is_long_option = previous_class == _SPACE and offset + 2 < end and _CLASSES[text[offset + 2]] == _LETTER
        return tables.OPTION if is_long_option else tables.COMMENT, offset + 2
    if character == _AMPERSAND and following == _AMPERSAND:
        return tables.AND_AND, offset + 2
    if character == _DOLLAR and following == _OPEN:
        return tables.SUBSHELL, offset + 2
    if character == _OPEN and previous_class == _LETTER:
        character = tables.CALL
    elif character == _MINUS and previous_class == _SPACE and _CLASSES[following] == _LETTER:
        character = tables.OPTION
    elif character == _SLASH and previous_class == _SPACE and _CLASSES[following] != _SPACE:
        character = tables.ROOT
    elif character == _LESS and _CLASSES[following] == _LETTER:
        character = tables.TAG
    return character, offset + 1


@compile_helper
def match_rules(state: MatcherState, length: int, first_token: int, last_token: int) -> int:
    """Add the matches in `state.text[:length]` to `state.matched`. Return a password field's value offset, or 0."""
    text, active, matched = state
    for word in range(WORD_COUNT):
        active[word] = 0
    offset, password_offset, token, is_finished = 0, 0, first_token, False
    while first_token == NO_TOKEN and offset < length and _CLASSES[text[offset]] >= _DIGIT:
        offset += 1  # the remainder of a cut word
    while True:
        _advance_automaton(active, matched, token)
        while offset < length and _CLASSES[read_u8(text, offset)] == _SPACE:
            offset += 1
        if is_finished:
            return password_offset
        character_class = _CLASSES[read_u8(text, offset)] if offset < length else _SPACE
        if character_class == _SPACE:
            token, is_finished = last_token, True
        elif character_class == _PUNCTUATION:
            token, offset = _read_punctuation(text, offset, length)
        elif character_class == _LINE_BREAK:
            token, offset = tables.NEWLINE, offset + 1
        elif character_class == _DIGIT:
            is_hex = offset + 1 < length and text[offset] == _ZERO and text[offset + 1] == _X
            while offset < length and (
                _CLASSES[text[offset]] == _DIGIT or (is_hex and _CLASSES[text[offset]] == _LETTER)
            ):
                offset += 1
            token = tables.NUMBER
        else:
            token, offset, is_password = _read_word(text, offset, length)
            if offset == length and last_token == NO_TOKEN:
                return password_offset  # the word may continue in the next segment
            if is_password and offset < length and read_u8(text, offset) in (_EQUALS, _QUOTE, _GREATER, _CLOSE_BRACKET):
                password_offset = password_offset or offset + 1


@compile_helper
def blank_sql_comments(text: ByteArray, length: int) -> bool:
    """Replace each /* comment */ with spaces, except the code in MySQL's /*! form. Return whether there is any."""
    comment_start, has_comment = -1, False
    for offset in range(1, length):
        if read_u8(text, offset) == _STAR and read_u8(text, offset - 1) == _SLASH and comment_start < 0:
            comment_start = offset - 1
        elif read_u8(text, offset) == _SLASH and read_u8(text, offset - 1) == _STAR and 0 <= comment_start < offset - 2:
            blank_end = offset
            if text[comment_start + 2] == _EXCLAMATION:
                blank_end = comment_start + 3
                while _CLASSES[text[blank_end]] == _DIGIT:
                    blank_end += 1
            for index in range(comment_start, blank_end):
                text[index] = ord(" ")
            text[offset - 1] = text[offset] = ord(" ")
            comment_start, has_comment = -1, True
    return has_comment


@compile_inline
def clear_matches(matched: CountArray) -> None:
    for word in range(WORD_COUNT):
        matched[word] = 0


@compile_inline
def has_match(matched: CountArray, group_mask: CountArray) -> bool:
    bits = 0
    for word in range(WORD_COUNT):
        bits |= matched[word] & group_mask[word]
    return bits != 0


@compile_inline
def merge_matches(total: CountArray, matched: CountArray, group_mask: CountArray) -> bool:
    """Add the rules of `group_mask` in `matched` to `total`, and return whether any is new."""
    new_bits = 0
    for word in range(WORD_COUNT):
        new_bits |= matched[word] & group_mask[word] & ~total[word]
        total[word] |= matched[word] & group_mask[word]
    return new_bits != 0


@compile_helper
def compute_score(matched: CountArray, group: int) -> int:
    convincing_score = weak_score = 0
    for rule in range(len(RULE_ATTRIBUTES)):
        word, last_bit, weight = RULE_ATTRIBUTES[rule, 0], RULE_ATTRIBUTES[rule, 1], RULE_ATTRIBUTES[rule, 3]
        if RULE_ATTRIBUTES[rule, 2] == group and matched[word] & last_bit:
            if weight >= CONVINCING_WEIGHT or group == RuleGroup.BOT_COMMAND.value:
                convincing_score += weight
            else:
                weak_score += weight
    return min(convincing_score + min(weak_score, CONVINCING_WEIGHT - 1), MAX_SCORE)
