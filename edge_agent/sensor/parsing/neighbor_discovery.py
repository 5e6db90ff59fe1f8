"""Parses IPv6 neighbour discovery (RFC 4861)."""

from edge_agent.sensor.capture.frames import ByteArray
from edge_agent.sensor.hash_table import StructuredRecord
from edge_agent.sensor.parsing.byte_readers import read_little_endian, read_u8, read_u16
from edge_agent.sensor.parsing.columns import COLUMNS, FieldRow
from edge_agent.sensor.protocols import MAC_BYTES
from models.kernels.decorators import compile_inline

_ROUTER_SOLICITATION, _ROUTER_ADVERTISEMENT, _NEIGHBOR_SOLICITATION, _NEIGHBOR_ADVERTISEMENT = range(133, 137)
_HEADER_BYTES = (8, 16, 24, 24)  # of each of those types
_NEIGHBOR_FLAGS, _ROUTER_FLAGS, _ROUTER_LIFETIME, _TARGET = 4, 5, 6, 8
_SOURCE_ADDRESS_OPTION, _TARGET_ADDRESS_OPTION = 1, 2
_OPTION_LENGTH, _OPTION_VALUE, _OPTION_UNIT_BYTES = 1, 2, 8
_ROUTER_ADVERTISEMENT_FLAG = 8  # in nd.flags


@compile_inline
def parse_neighbor_discovery(data: ByteArray, offset: int, end: int, row: FieldRow, details: StructuredRecord) -> None:
    """Parse the ICMPv6 message at `offset < end`, if it is a solicitation or an advertisement."""
    message_type = read_u8(data, offset)
    if not _ROUTER_SOLICITATION <= message_type <= _NEIGHBOR_ADVERTISEMENT:
        return
    option_offset = offset + _HEADER_BYTES[message_type - _ROUTER_SOLICITATION]
    if option_offset > end:
        return
    if message_type == _ROUTER_ADVERTISEMENT:
        row[COLUMNS.nd_flags] = _ROUTER_ADVERTISEMENT_FLAG | read_u8(data, offset + _ROUTER_FLAGS) >> 3 & 3
        row[COLUMNS.nd_router_lifetime] = read_u16(data, offset + _ROUTER_LIFETIME)
    elif message_type >= _NEIGHBOR_SOLICITATION:
        for word in range(2):
            details["nd_target"][word] = read_little_endian(data, offset + _TARGET + 8 * word, 8)
    address_option = _SOURCE_ADDRESS_OPTION
    if message_type == _NEIGHBOR_ADVERTISEMENT:
        row[COLUMNS.nd_flags], address_option = read_u8(data, offset + _NEIGHBOR_FLAGS) >> 5, _TARGET_ADDRESS_OPTION
    while option_offset + _OPTION_UNIT_BYTES <= end and read_u8(data, option_offset + _OPTION_LENGTH):
        if read_u8(data, option_offset) == address_option:
            details["link_mac"] = read_little_endian(data, option_offset + _OPTION_VALUE, MAC_BYTES)
        option_offset += _OPTION_UNIT_BYTES * read_u8(data, option_offset + _OPTION_LENGTH)
