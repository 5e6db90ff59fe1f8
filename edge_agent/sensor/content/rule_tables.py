"""Compiles the rules to a bit-parallel automaton over tokens, in which each element of a rule is one bit.

The method is Shift-And with optional and repeated elements, from Navarro and Raffinot, "Flexible Pattern Matching in
Strings" (2002), section 4.5. Matching takes constant time for each token, whatever the input.
"""

import re
import string
from functools import cache

import numpy as np

from edge_agent.sensor.content.rules import RULES, TOKEN_SETS, RuleGroup
from models.arrays import CountArray

# An ASCII punctuation character is its own token number. A keyword's number follows those of the special tokens.
_SPECIAL_NAMES = "START REQUEST END NEWLINE NUMBER UNKNOWN_WORD CALL OPTION ROOT TAG COMMENT AND_AND SUBSHELL"
_SPECIAL_TOKENS = {name: token for token, name in enumerate(_SPECIAL_NAMES.split(), 128)}
START, REQUEST, END, NEWLINE, NUMBER, UNKNOWN_WORD, CALL, OPTION, ROOT, TAG, COMMENT, AND_AND, SUBSHELL = (
    _SPECIAL_TOKENS.values()
)
# The tokens that a character also matches: `(` directly after a word, `-` and `/` after a space, `<` before a letter.
_VARIANTS = {"(": CALL, "-": OPTION, "/": ROOT, "<": TAG}

_RULE_LIST = [
    (group, weight, line.split()) for (group, weight), text in RULES.items() for line in text.strip().splitlines()
]
_KEYWORDS = sorted(set(re.findall(r"\b[a-z_][a-z0-9_]*", " ".join((*RULES.values(), *TOKEN_SETS.values())))))
_KEYWORD_TOKENS = {keyword: token for token, keyword in enumerate(_KEYWORDS, SUBSHELL + 1)}
_TOKEN_COUNT = SUBSHELL + 1 + len(_KEYWORDS)
_WORD_BITS = 62
_QUANTIFIED_ELEMENT = re.compile(r"\[(.+)\]([?*+])")

KEYWORD_HASH_MULTIPLIER, KEYWORD_HASH_MASK, KEYWORD_SLOT_MASK = 1_000_003, (1 << 42) - 1, 4095


@cache
def _resolve_element(element: str) -> frozenset[int]:
    if element.startswith("~"):
        return frozenset(range(_TOKEN_COUNT)) - _resolve_element(element[1:])
    if "|" in element:
        return frozenset().union(*map(_resolve_element, element.split("|")))
    if element in TOKEN_SETS:
        return _resolve_element(TOKEN_SETS[element])
    if element == "WORD":
        return frozenset((UNKNOWN_WORD, *_KEYWORD_TOKENS.values()))
    if element == "PIPE":
        return frozenset(b"|")
    if element in string.punctuation:
        return frozenset((ord(element), _VARIANTS.get(element, ord(element))))
    return frozenset(((_SPECIAL_TOKENS | _KEYWORD_TOKENS)[element],))


def _build_keyword_table() -> CountArray:
    """Return an open-addressing table of (hash, token) rows."""
    table = np.zeros((KEYWORD_SLOT_MASK + 1, 2), np.int64)
    for keyword, token in _KEYWORD_TOKENS.items():
        keyword_hash = 0
        for character in keyword.encode():
            keyword_hash = (keyword_hash * KEYWORD_HASH_MULTIPLIER + character) & KEYWORD_HASH_MASK
        slot = keyword_hash & KEYWORD_SLOT_MASK
        while table[slot, 1]:
            slot = (slot + 1) & KEYWORD_SLOT_MASK
        table[slot] = keyword_hash, token
    return table


def _assign_bits() -> list[tuple[int, int]]:
    """Return the word and first bit of each rule. No rule spans two words."""
    used_bits, positions = [0] * len(_RULE_LIST), []
    for *_, elements in _RULE_LIST:
        word = next(word for word, bit_count in enumerate(used_bits) if bit_count + len(elements) <= _WORD_BITS)
        positions.append((word, used_bits[word]))
        used_bits[word] += len(elements)
    return positions


_POSITIONS = _assign_bits()
WORD_COUNT = -(-(1 + max(_POSITIONS)[0]) // 4) * 4  # a multiple of the SIMD width


def _build_masks() -> tuple[CountArray, CountArray, CountArray]:
    token_masks = np.zeros((_TOKEN_COUNT, WORD_COUNT), np.int64)
    first_bits, repeated_bits, optional_bits = element_masks = np.zeros((3, WORD_COUNT), np.int64)
    rule_attributes = []
    for (group, weight, elements), (word, first_bit) in zip(_RULE_LIST, _POSITIONS, strict=True):
        first_bits[word] |= 1 << first_bit
        for bit, element in enumerate(elements, first_bit):
            match = _QUANTIFIED_ELEMENT.fullmatch(element)
            token_masks[list(_resolve_element(match[1] if match else element)), word] |= 1 << bit
            repeated_bits[word] |= bool(match and match[2] in "*+") << bit
            optional_bits[word] |= bool(match and match[2] in "*?") << bit
        rule_attributes.append((word, 1 << first_bit + len(elements) - 1, group, weight))
    return token_masks, element_masks, np.array(rule_attributes, np.int64)


KEYWORD_TABLE = _build_keyword_table()
# RULE_ATTRIBUTES has a row of (word, last bit, group, weight) for each rule.
TOKEN_MASKS, (FIRST_BITS, REPEATED_BITS, OPTIONAL_BITS), RULE_ATTRIBUTES = _build_masks()
BEFORE_OPTIONAL_BITS = OPTIONAL_BITS >> 1 & ~OPTIONAL_BITS
LAST_OPTIONAL_BITS = OPTIONAL_BITS & ~(OPTIONAL_BITS >> 1)


def build_group_mask(*groups: RuleGroup) -> CountArray:
    """Return the last bits of the rules in `groups`."""
    mask = np.zeros(WORD_COUNT, np.int64)
    for word, last_bit, group, _ in RULE_ATTRIBUTES.tolist():
        mask[word] |= last_bit if group in groups else 0
    return mask
