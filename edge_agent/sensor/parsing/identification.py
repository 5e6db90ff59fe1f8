"""Identifies a conversation's protocol from its payloads, by matching all signatures in parallel, one bit each."""

import math
import re
from functools import cache

import numpy as np

from edge_agent.sensor.capture.frames import ByteArray
from edge_agent.sensor.codes import AppProtocol, LoginEvent, SenderRole
from edge_agent.sensor.hash_table import StructuredRecord
from edge_agent.sensor.parsing.byte_readers import read_u8, read_u32
from edge_agent.sensor.parsing.signatures import SESSION_SIGNATURES, TCP_SIGNATURES, UDP_SIGNATURES, Signature
from models.arrays import AnyArray
from models.kernels.decorators import compile_helper, compile_inline

# After this many payloads in a direction, only signatures that random bytes are unlikely to match are tried.
EARLY_PAYLOAD_COUNT = 8
_MIN_SPECIFIC_BITS = 30

_WORD_BITS, _MAX_PATTERN_BYTES = 62, 32
_END_OF_PAYLOAD = 256  # the symbol at each position past the last byte
_ATOM = re.compile(rb"(\[(?:\\.|[^\]])+\]|\\x..|\\.|.)(?:\{(\d+)\})?", re.DOTALL)
# Rows of _CANDIDATES. The row of an identified conversation is _FIRST_SESSION_CONTEXT plus its protocol.
_UDP_CONTEXT, _TCP_CONTEXT, _LATE_CONTEXT_OFFSET, _FIRST_SESSION_CONTEXT = 0, 1, 2, 4
_PROMPT_ENDINGS = tuple(int.from_bytes(ending) for ending in (b"ogin", b"word", b"name"))
_COLON, _SPACE = b": "
_MAX_PROMPT_BYTES = 512

_UNKNOWN, _TELNET, _VNC = AppProtocol.UNKNOWN.value, AppProtocol.TELNET.value, AppProtocol.VNC.value
_CLIENT, _SERVER = SenderRole.CLIENT.value, SenderRole.SERVER.value
_ATTEMPT, _SUCCESS = LoginEvent.ATTEMPT.value, LoginEvent.SUCCESS.value
_PROTOCOL, _ROLE, _LOGIN, _PORT, _REQUIRES_ATTEMPT, _LENGTH_OFFSET, _LENGTH_BYTES, _EXCLUDED_BYTES, _IS_LITTLE = range(
    9
)


@cache
def _list_atom_symbols(atom: bytes, ignores_case: bool) -> list[int]:
    if atom == b"$":
        return [_END_OF_PAYLOAD]
    return list(b"".join(re.findall(atom, bytes(range(256)), re.DOTALL | (re.IGNORECASE if ignores_case else 0))))


def _build_tables() -> tuple[AnyArray, AnyArray, AnyArray]:
    """Return the bit masks by (word, position, symbol), the candidate masks by (context, word), and the attributes."""
    signatures_by_context = {_TCP_CONTEXT: list(TCP_SIGNATURES), _UDP_CONTEXT: list(UDP_SIGNATURES)} | {
        _FIRST_SESSION_CONTEXT + protocol: _list_session_signatures(protocol) for protocol in AppProtocol
    }
    patterns = [
        (signature, pattern, context)
        for context, signatures in signatures_by_context.items()
        for signature in signatures
        for pattern in signature.pattern.split(b"|")
    ]
    word_count = math.ceil(len(patterns) / _WORD_BITS)
    masks = np.zeros((word_count, _MAX_PATTERN_BYTES, _END_OF_PAYLOAD + 1), np.int64)
    candidates = np.zeros((_FIRST_SESSION_CONTEXT + len(AppProtocol), word_count), np.int64)
    attributes = []
    for index, (signature, pattern, context) in enumerate(patterns):
        word, bit = index // _WORD_BITS, 1 << index % _WORD_BITS
        atoms = [atom for atom, count in _ATOM.findall(pattern) for _ in range(int(count or 1))]
        specific_bits = 8.0 * signature.length.byte_count + (16 if signature.port else 0)
        for position, atom in enumerate(atoms):
            symbols = _list_atom_symbols(atom, signature.ignores_case)
            masks[word, position, symbols] |= bit
            specific_bits += math.log2(256 / len(symbols))
        masks[word, len(atoms) :] |= bit
        candidates[context, word] |= bit
        if context < _FIRST_SESSION_CONTEXT and specific_bits >= _MIN_SPECIFIC_BITS:
            candidates[context + _LATE_CONTEXT_OFFSET, word] |= bit
        protocol, _, role, login, length, port, _, requires_attempt = signature
        attributes.append((protocol, role, login, port, requires_attempt, *length))
    return masks, candidates, np.array(attributes, np.int64)


def _list_session_signatures(protocol: AppProtocol) -> list[Signature]:
    identifying = (signature for signature in TCP_SIGNATURES if signature.protocol == protocol and signature.login)
    return [*SESSION_SIGNATURES.get(protocol, ()), *identifying]


_MASKS, _CANDIDATES, _ATTRIBUTES = _build_tables()
_HAS_CANDIDATES = _CANDIDATES.any(axis=1)


@compile_inline
def _has_valid_length(data: ByteArray, offset: int, end: int, payload_length: int, index: int) -> bool:
    field_offset, byte_count = offset + _ATTRIBUTES[index, _LENGTH_OFFSET], _ATTRIBUTES[index, _LENGTH_BYTES]
    if field_offset + byte_count > end:
        return False
    length = 0
    for position in range(byte_count):
        shift = 8 * (position if _ATTRIBUTES[index, _IS_LITTLE] else byte_count - 1 - position)
        length |= read_u8(data, field_offset + position) << shift
    return bool(byte_count == 0 or length + _ATTRIBUTES[index, _EXCLUDED_BYTES] == payload_length)


@compile_inline
def get_sender_role(session: StructuredRecord, direction: int) -> int:
    if not session["client"]:
        return 0
    return _CLIENT if session["client"] == direction + 1 else _SERVER


@compile_inline
def set_sender_role(session: StructuredRecord, direction: int, role: int) -> None:
    """Record the role of the sender in `direction`, unless the roles are known."""
    if role and not session["client"]:
        session["client"] = 1 + (direction if role == _CLIENT else 1 - direction)


@compile_inline
def _ends_with_prompt(data: ByteArray, offset: int, end: int) -> bool:
    if end - offset > _MAX_PROMPT_BYTES:
        return False
    colon_offset = end - 2 if read_u8(data, end - 1) == _SPACE else end - 1
    if colon_offset - 4 < offset or read_u8(data, colon_offset) != _COLON:
        return False
    return read_u32(data, colon_offset - 4) in _PROMPT_ENDINGS


@compile_inline
def _apply_signature(index: int, session: StructuredRecord, direction: int, source_port: int) -> int:
    """Update `session` with the signature `index`. Return its login event, or -1 if it contradicts the session."""
    role, login, port = _ATTRIBUTES[index, _ROLE], _ATTRIBUTES[index, _LOGIN], _ATTRIBUTES[index, _PORT]
    known_role = get_sender_role(session, direction)
    if login and role and known_role and role != known_role:
        return -1
    if _ATTRIBUTES[index, _REQUIRES_ATTEMPT] and not session["is_login_pending"]:
        return -1
    if session["protocol"] == _VNC and session["is_logged_in"]:
        return -1
    session["protocol"] = _ATTRIBUTES[index, _PROTOCOL]
    set_sender_role(session, direction, role or (port and (_SERVER if source_port == port else _CLIENT)))
    if login == _ATTEMPT and get_sender_role(session, direction) == _SERVER:
        return 0  # an SSH server's banner
    if login:
        session["is_login_pending"], session["is_logged_in"] = login == _ATTEMPT, login == _SUCCESS
    return int(login)


@compile_helper
def identify_payload(
    data: ByteArray,
    offset: int,
    end: int,
    payload_length: int,
    is_tcp: bool,
    ports: tuple[int, int],
    session: StructuredRecord,
    direction: int,
) -> int:
    """Update the protocol and roles of `session` from a payload with `offset < end`, and return its login event."""
    is_early = session["payload_counts"][direction] < EARLY_PAYLOAD_COUNT
    context = _FIRST_SESSION_CONTEXT + session["protocol"]
    if session["protocol"] == _UNKNOWN:
        context = (_TCP_CONTEXT if is_tcp else _UDP_CONTEXT) + (0 if is_early else _LATE_CONTEXT_OFFSET)
    if not _HAS_CANDIDATES[context]:
        return 0
    for word in range(_CANDIDATES.shape[1]):
        matches, position = _CANDIDATES[context, word], 0
        while matches and position < _MAX_PATTERN_BYTES:
            symbol = read_u8(data, offset + position) if offset + position < end else _END_OF_PAYLOAD
            matches &= _MASKS[word, position, symbol]
            position += 1
        index = word * _WORD_BITS
        while matches:
            if matches & 1:
                port = _ATTRIBUTES[index, _PORT]
                has_port = port == 0 or port == ports[0] or port == ports[1]
                if has_port and _has_valid_length(data, offset, end, payload_length, index):
                    login = _apply_signature(index, session, direction, ports[0])
                    if login >= 0:
                        return login
            matches, index = matches >> 1, index + 1
    may_prompt = is_tcp and is_early and get_sender_role(session, direction) != _CLIENT
    if may_prompt and session["protocol"] == _UNKNOWN and _ends_with_prompt(data, offset, end):
        session["protocol"] = _TELNET
        set_sender_role(session, direction, _SERVER)
    return 0
