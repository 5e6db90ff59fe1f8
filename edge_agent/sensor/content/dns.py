"""Measures DNS names, matches responses with queries, and reads the names that mDNS hosts announce."""

from typing import NamedTuple

import numpy as np

from edge_agent.sensor.capture.frames import ByteArray
from edge_agent.sensor.codes import AppProtocol
from edge_agent.sensor.content.annotation_log import AnnotationLog, append_to_draft, commit_draft
from edge_agent.sensor.content.parsed_block import ParsedBlock
from edge_agent.sensor.hash_table import StructuredRecord
from edge_agent.sensor.parsing.byte_readers import hash_bytes, mix_hash, read_u8, read_u16
from edge_agent.sensor.parsing.columns import COLUMNS
from edge_agent.sensor.parsing.conversations import find_or_insert_conversation
from edge_agent.sensor.parsing.dns import HEADER_BYTES, MAX_NAME_BYTES, QUESTION_FIELDS_BYTES, read_name
from edge_agent.sensor.parsing.payload_shape import compute_entropy
from edge_agent.sensor.protocols import IPV4_ADDRESS_BYTES, IPV6_ADDRESS_BYTES
from models.arrays import AnyArray, FloatArray
from models.kernels.decorators import compile_helper, compile_inline, compile_kernel
from wire.messages.annotations import AnnotationKind

_QUESTION_COUNT, _ANSWER_COUNT = 4, 6
_RECORD_DATA_LENGTH, _RECORD_FIELDS_BYTES = 8, 10  # from the end of the record's name
_TYPE_A, _TYPE_AAAA, _NAME_ERROR = 1, 28, 3
_MAX_RECORDS = 32
_NAME_ERROR_BIT = 1 << 62  # in a set of answers; each address sets one of the lower bits
_CONFLICT_INTERVAL_NS = 5 * 10**9
_MIN_RETRY_INTERVAL_NS = 10**7  # a quicker repeat of a query is a mirror port's duplicate
_MAX_TOP_LEVEL_BYTES = 18  # a longer last label is data, sent directly to a tunnel's server
_MAX_IPV4_REVERSE_BYTES, _IPV6_REVERSE_BYTES = len("255.255.255.255"), 63
_QUERY_TABLE_SIZE = 1 << 14
_QUERY_DTYPE = np.dtype([(name, "i8") for name in ("key", "eviction_priority", "answers", "is_retried")])
_LOWER_CASE = np.frombuffer(bytes(range(256)).lower(), np.uint8)

# Second-level labels under which country-code registries delegate domains, as in co.uk and com.au.
_REGISTRY_LABELS = (
    b"ac ad biz co com ed edu go gob gouv gov govt gr gv info ltd me mil ne net nhs nom or org plc sch web"
)
_REGISTRY_CODES = np.array([int.from_bytes(label) for label in _REGISTRY_LABELS.split()])
_ARPA, _IN_ADDR, _IP6 = (int.from_bytes(label) for label in (b"arpa", b"in-addr", b"ip6"))


class DnsState(NamedTuple):
    queries: AnyArray
    name: ByteArray
    label_starts: ByteArray
    byte_counts: ByteArray


def create_dns_state() -> DnsState:
    return DnsState(np.zeros(_QUERY_TABLE_SIZE, _QUERY_DTYPE), *np.zeros((3, MAX_NAME_BYTES + 1), np.uint8))


@compile_inline
def _pack_label(name: ByteArray, start: int, end: int) -> int:
    """Return a label of at most 7 bytes as a big-endian integer, and a longer one as 0."""
    if end - start > 7:
        return 0
    code = 0
    for index in range(start, end):
        code = code << 8 | read_u8(name, index)
    return code


@compile_inline
def _find_parent_start(state: DnsState, name_length: int, label_count: int) -> tuple[int, int]:
    """Return the offset of the registered domain in the name, and the length of the subdomain before it."""
    if label_count < 2:
        return 0, 0
    last_start, second_start = (
        read_u8(state.label_starts, label_count - 1),
        read_u8(state.label_starts, label_count - 2),
    )
    if name_length - last_start > _MAX_TOP_LEVEL_BYTES:
        return name_length, name_length
    second_label, parent_start = _pack_label(state.name, second_start, last_start - 1), second_start
    if _pack_label(state.name, last_start, name_length) == _ARPA:
        is_ipv4 = second_label == _IN_ADDR and second_start <= _MAX_IPV4_REVERSE_BYTES + 1
        is_ipv6 = second_label == _IP6 and second_start == 2 * (label_count - 2) <= _IPV6_REVERSE_BYTES + 1
        if is_ipv4 or is_ipv6:
            return second_start, 0
    elif label_count > 2 and name_length - last_start == 2:
        for code in _REGISTRY_CODES:
            if code == second_label:
                parent_start = read_u8(state.label_starts, label_count - 3)
    return parent_start, max(parent_start - 1, 0)


@compile_inline
def _skip_address_labels(state: DnsState, label_count: int) -> int:
    """Return the offset after a leading IPv4 address, or 0. A blocklist is queried for many, but they are no tunnel."""
    if label_count <= IPV4_ADDRESS_BYTES:
        return 0
    offset = read_u8(state.label_starts, IPV4_ADDRESS_BYTES)
    if offset > _MAX_IPV4_REVERSE_BYTES + 1:
        return 0
    for index in range(offset):
        if not (state.name[index] == ord(".") or ord("0") <= state.name[index] <= ord("9")):
            return 0
    return offset


@compile_helper
def _measure_name(
    state: DnsState, name_length: int, label_count: int, row: FloatArray, details: StructuredRecord
) -> None:
    longest_label, label_end = 0, name_length
    for index in range(label_count - 1, -1, -1):
        longest_label = max(longest_label, label_end - read_u8(state.label_starts, index))
        label_end = read_u8(state.label_starts, index) - 1
    # Resolvers randomize the case of a name, so it is no part of the name's identity or entropy.
    for index in range(name_length):
        state.name[index] = _LOWER_CASE[state.name[index]]
    parent_start, subdomain_length = _find_parent_start(state, name_length, label_count)
    details["name_hash"] = hash_bytes(state.name, _skip_address_labels(state, label_count), name_length) | 1
    details["parent_hash"] = hash_bytes(state.name, parent_start, name_length) | 1
    row[COLUMNS.dns_label_len], row[COLUMNS.dns_subdomain_len] = longest_label, subdomain_length
    if subdomain_length:
        row[COLUMNS.dns_entropy] = int(10 * compute_entropy(state.name, 0, subdomain_length, state.byte_counts) + 0.5)


@compile_helper
def _read_addresses(data: ByteArray, start: int, end: int, state: DnsState, host_address: ByteArray) -> tuple[int, int]:
    """Return the answers' addresses as a bit set, and the offset of a record with `host_address`, or else 0."""
    question_count, offset = read_u16(data, start + _QUESTION_COUNT), start + HEADER_BYTES
    address_bits = host_record = 0
    for index in range(min(question_count + read_u16(data, start + _ANSWER_COUNT), _MAX_RECORDS)):
        name_length, name_end, _ = read_name(data, start, offset, end, state.name, state.label_starts)
        if name_length < 0 or name_end + _RECORD_FIELDS_BYTES > end:
            break
        if index < question_count:
            offset = name_end + QUESTION_FIELDS_BYTES
            continue
        record_offset, record_type = offset, read_u16(data, name_end)
        value_offset, value_length = name_end + _RECORD_FIELDS_BYTES, read_u16(data, name_end + _RECORD_DATA_LENGTH)
        offset = value_offset + value_length
        address_length = IPV4_ADDRESS_BYTES if record_type == _TYPE_A else IPV6_ADDRESS_BYTES
        if record_type in (_TYPE_A, _TYPE_AAAA) and value_length == address_length and offset <= end:
            address_hash = hash_bytes(data, value_offset, offset)
            address_bits |= 1 << (address_hash & 0xFFFFFF) % 62
            if address_hash == hash_bytes(host_address, IPV6_ADDRESS_BYTES - address_length, IPV6_ADDRESS_BYTES):
                host_record = record_offset
    return address_bits, host_record


@compile_inline
def _track_query(block: ParsedBlock, message: StructuredRecord, state: DnsState) -> None:
    """Record a query, or set dns.unsolicited and dns.conflict on a response."""
    row, packet = block.features[message["row"]], block.packets[message["row"]]
    question = mix_hash(block.details[message["row"]]["name_hash"], int(row[COLUMNS.dns_qry_type]))
    key = mix_hash(mix_hash(message["key"], read_u16(block.data, message["start"])), question)
    index, is_new = find_or_insert_conversation(state.queries, key)
    query = state.queries[index]
    elapsed_ns = packet["time"] - query["eviction_priority"]
    if not row[COLUMNS.dns_flags_response]:
        # A server answers each copy of a retried query, and may rotate its addresses between them.
        query["is_retried"] = not is_new and _MIN_RETRY_INTERVAL_NS < elapsed_ns < 6 * _CONFLICT_INTERVAL_NS
        query["answers"], query["eviction_priority"] = 0, packet["time"]
    elif is_new:
        query["key"] = query["eviction_priority"] = 0
        row[COLUMNS.dns_unsolicited] = 2 if message["is_two_way"] else 1
    else:
        answers = _read_addresses(block.data, message["start"], message["end"], state, packet["source"])[0]
        answers = _NAME_ERROR_BIT if row[COLUMNS.dns_flags_rcode] == _NAME_ERROR else answers
        is_disjoint = answers != 0 and query["answers"] != 0 and not answers & query["answers"]
        row[COLUMNS.dns_conflict] = is_disjoint and elapsed_ns < _CONFLICT_INTERVAL_NS and not query["is_retried"]
        query["answers"] |= answers


@compile_kernel
def analyze_dns(block: ParsedBlock, state: DnsState, log: AnnotationLog) -> None:
    """Fill the derived DNS columns. A DNS or mDNS message has a complete header at its `start`."""
    data = block.data
    for message in block.messages:
        is_unicast = message["protocol"] == AppProtocol.DNS.value
        if not is_unicast and message["protocol"] != AppProtocol.MDNS.value:
            continue
        row_index, start, end = message["row"], message["start"], message["end"]
        row, packet = block.features[row_index], block.packets[row_index]
        is_response = row[COLUMNS.dns_flags_response] != 0
        name_offset = start + HEADER_BYTES if is_unicast and row[COLUMNS.dns_qry_name] else 0
        if is_response and not is_unicast:
            name_offset = _read_addresses(data, start, end, state, packet["source"])[1]
        if not name_offset:
            continue
        name_length, _, label_count = read_name(data, start, name_offset, end, state.name, state.label_starts)
        draft_length = append_to_draft(log, 0, state.name, 0, name_length)
        if is_unicast:
            _measure_name(state, name_length, label_count, row, block.details[row_index])
            if not message["is_tcp"]:
                _track_query(block, message, state)
        is_evidence = not (is_unicast and is_response) or row[COLUMNS.dns_unsolicited] + row[COLUMNS.dns_conflict] > 0
        if draft_length and is_evidence:
            kind = AnnotationKind.DNS_NAME.value if is_unicast else AnnotationKind.MDNS_NAME.value
            commit_draft(log, draft_length, kind, row_index, packet)
