"""Parses IPv4, IPv6, ICMP and ICMPv6. Fragments are not reassembled; the first one has the transport header."""

from typing import NamedTuple

from edge_agent.sensor.capture.frames import ByteArray
from edge_agent.sensor.codes import FragmentPosition
from edge_agent.sensor.parsing.byte_readers import read_u8, read_u16, read_u32
from edge_agent.sensor.parsing.columns import COLUMNS, FieldRow
from models.kernels.decorators import compile_inline

NO_OFFSET = -1

# Field offsets and minimum length of each header.
_IPV4_TOTAL_LENGTH, _IPV4_FRAGMENT, _IPV4_TTL, _IPV4_PROTOCOL, _IPV4_ADDRESSES, _IPV4_BYTES = 2, 6, 8, 9, 12, 20
_IPV6_PAYLOAD_LENGTH, _IPV6_NEXT_HEADER, _IPV6_HOP_LIMIT, _IPV6_ADDRESSES, _IPV6_BYTES = 4, 6, 7, 8, 40
_IPV4_ID = _EXTENSION_ID = 4
_EXTENSION_LENGTH, _EXTENSION_FRAGMENT, _EXTENSION_BYTES = 1, 2, 8
_ICMP_CODE, _ICMP_CHECKSUM, _ICMP_REST, _ICMP_QUOTE_LENGTH, _ICMP_SEQUENCE, ICMP_HEADER_BYTES = 1, 2, 4, 5, 6, 8

_HOP_BY_HOP, _ROUTING, _FRAGMENT, _AUTHENTICATION, _OPTIONS = 0, 43, 44, 51, 60
_UNREACHABLE, _QUENCH, _REDIRECT, _TIME_EXCEEDED, _BAD_PARAMETER = 3, 4, 5, 11, 12
_SEQUENCED_TYPES = (0, 8, 13, 14, 15, 16, 17, 18)  # echo, timestamp, information and mask
_FRAGMENTATION_NEEDED = 4  # a code of _UNREACHABLE


class DatagramLayout(NamedTuple):
    """`addresses_offset` is NO_OFFSET if the fixed header is invalid, and `payload_offset` if any header is."""

    protocol: int
    addresses_offset: int
    payload_offset: int
    payload_end: int  # as declared, within the frame's length on the wire
    fragment: int  # FragmentPosition
    fragment_id: int


@compile_inline
def _get_fragment_position(fragment_offset: int, has_more: int) -> int:
    if fragment_offset:
        return FragmentPosition.MIDDLE.value if has_more else FragmentPosition.LAST.value
    return FragmentPosition.FIRST.value if has_more else FragmentPosition.NONE.value


@compile_inline
def parse_ipv4(data: ByteArray, offset: int, end: int, wire_end: int, row: FieldRow, is_quoted: bool) -> DatagramLayout:
    if offset + _IPV4_BYTES > end or read_u8(data, offset) >> 4 != 4 or read_u8(data, offset) & 15 < 5:
        return DatagramLayout(0, NO_OFFSET, NO_OFFSET, 0, 0, 0)
    header_length = 4 * (read_u8(data, offset) & 15)
    # With TCP segmentation offload, the total length is 0.
    total_length = read_u16(data, offset + _IPV4_TOTAL_LENGTH) or wire_end - offset
    if total_length < header_length:
        return DatagramLayout(0, NO_OFFSET, NO_OFFSET, 0, 0, 0)
    protocol, fragment_field = read_u8(data, offset + _IPV4_PROTOCOL), read_u16(data, offset + _IPV4_FRAGMENT)
    fragment_offset = fragment_field & 0x1FFF
    if not is_quoted:
        row[COLUMNS.ip_proto], row[COLUMNS.ip_ttl] = protocol, read_u8(data, offset + _IPV4_TTL)
        row[COLUMNS.ip_flags_mf], row[COLUMNS.ip_frag_offset] = fragment_field >> 13 & 1, fragment_offset
    fragment = _get_fragment_position(fragment_offset, fragment_field >> 13 & 1)
    payload_end, fragment_id = min(offset + total_length, wire_end), read_u16(data, offset + _IPV4_ID)
    return DatagramLayout(
        protocol, offset + _IPV4_ADDRESSES, offset + header_length, payload_end, fragment, fragment_id
    )


@compile_inline
def parse_ipv6(data: ByteArray, offset: int, end: int, wire_end: int, row: FieldRow, is_quoted: bool) -> DatagramLayout:
    if offset + _IPV6_BYTES > end or read_u8(data, offset) >> 4 != 6:
        return DatagramLayout(0, NO_OFFSET, NO_OFFSET, 0, 0, 0)
    protocol, addresses_offset = read_u8(data, offset + _IPV6_NEXT_HEADER), offset + _IPV6_ADDRESSES
    payload_length = read_u16(data, offset + _IPV6_PAYLOAD_LENGTH)
    if not is_quoted:
        row[COLUMNS.ipv6_nxt], row[COLUMNS.ipv6_hlim] = protocol, read_u8(data, offset + _IPV6_HOP_LIMIT)
    offset += _IPV6_BYTES
    payload_end = min(offset + payload_length, wire_end) if payload_length else wire_end
    fragment = fragment_id = 0
    while (
        protocol in (_HOP_BY_HOP, _ROUTING, _FRAGMENT, _AUTHENTICATION, _OPTIONS)
        and fragment <= FragmentPosition.FIRST.value
    ):
        if offset + _EXTENSION_BYTES > min(end, payload_end):
            return DatagramLayout(protocol, addresses_offset, NO_OFFSET, 0, fragment, fragment_id)
        if protocol == _FRAGMENT:
            fragment_field, fragment_id = (
                read_u16(data, offset + _EXTENSION_FRAGMENT),
                read_u32(data, offset + _EXTENSION_ID),
            )
            fragment = _get_fragment_position(fragment_field >> 3, fragment_field & 1)
        length_units = 0 if protocol == _FRAGMENT else read_u8(data, offset + _EXTENSION_LENGTH)
        extension_length = _EXTENSION_BYTES + length_units * (4 if protocol == _AUTHENTICATION else 8)
        protocol, offset = read_u8(data, offset), offset + extension_length
    return DatagramLayout(protocol, addresses_offset, offset, payload_end, fragment, fragment_id)


@compile_inline
def parse_icmp(data: ByteArray, offset: int, end: int, row: FieldRow) -> bool:
    """Fill the ICMP fields, and return whether the message is an error that quotes the offending packet."""
    rest_offset = offset + _ICMP_REST
    if rest_offset > end:
        return False
    icmp_type, code = read_u8(data, offset), read_u8(data, offset + _ICMP_CODE)
    row[COLUMNS.icmp_type], row[COLUMNS.icmp_code] = icmp_type, code
    row[COLUMNS.icmp_checksum] = read_u16(data, offset + _ICMP_CHECKSUM)
    if offset + ICMP_HEADER_BYTES > end:
        return False
    has_quote_length = read_u8(data, offset + _ICMP_QUOTE_LENGTH) != 0 and icmp_type != _QUENCH  # RFC 4884
    if icmp_type in _SEQUENCED_TYPES:
        sequence = read_u16(data, offset + _ICMP_SEQUENCE)
        row[COLUMNS.icmp_seq_le] = sequence >> 8 | (sequence & 0xFF) << 8
    elif icmp_type == _UNREACHABLE and code == _FRAGMENTATION_NEEDED:
        row[COLUMNS.icmp_unused] = read_u8(data, rest_offset) if has_quote_length else read_u16(data, rest_offset)
    elif icmp_type in (_UNREACHABLE, _QUENCH, _TIME_EXCEEDED):
        row[COLUMNS.icmp_unused] = read_u8(data, rest_offset) if has_quote_length else read_u32(data, rest_offset)
    return icmp_type in (_UNREACHABLE, _QUENCH, _REDIRECT, _TIME_EXCEEDED, _BAD_PARAMETER)


@compile_inline
def parse_icmpv6(data: ByteArray, offset: int, end: int, row: FieldRow) -> bool:
    if offset >= end:
        return False
    row[COLUMNS.icmpv6_type] = read_u8(data, offset)
    return 1 <= read_u8(data, offset) <= 4
