"""Finds the frame inside VXLAN, GRE and ERSPAN, with which switches and clouds deliver mirrored traffic."""

from socket import IPPROTO_GRE, IPPROTO_UDP

from edge_agent.sensor.capture.frames import LINKTYPE_ETHERNET, LINKTYPE_RAW, ByteArray
from edge_agent.sensor.parsing.byte_readers import read_u8, read_u16
from edge_agent.sensor.parsing.link import ETHERTYPE_IPV4, ETHERTYPE_IPV6
from edge_agent.sensor.parsing.transport import DESTINATION_PORT, UDP_HEADER_BYTES
from models.kernels.decorators import compile_inline

MAX_TUNNEL_DEPTH = 3
NO_TUNNEL, MALFORMED_TUNNEL = -1, -2  # in place of a link type

_VXLAN_PORTS, _VXLAN_FLAGS, _VXLAN_BYTES = (4789, 8472), 0x08, 8
_GRE_TYPE, _GRE_BYTES, _GRE_OPTION_BYTES = 2, 4, 4
_GRE_CHECKSUM, _GRE_KEY, _GRE_SEQUENCE, _GRE_ROUTING_AND_VERSION = 0x8000, 0x2000, 0x1000, 0x4007
_BRIDGED_ETHERNET, _ERSPAN_1_OR_2, _ERSPAN_3 = 0x6558, 0x88BE, 0x22EB
_ERSPAN_2_BYTES, _ERSPAN_3_BYTES, _ERSPAN_3_SUBHEADER_BYTES = 8, 12, 8
_MIN_INNER_BYTES = 28  # an IPv4 and a UDP header


@compile_inline
def find_inner_frame(data: ByteArray, offset: int, end: int, protocol: int) -> tuple[int, int]:
    """Return the link type and offset of the frame in the IP payload at `offset`."""
    if protocol == IPPROTO_UDP:
        inner_offset = offset + UDP_HEADER_BYTES + _VXLAN_BYTES
        is_vxlan = (
            inner_offset + _MIN_INNER_BYTES <= end
            and read_u16(data, offset + DESTINATION_PORT) in _VXLAN_PORTS
            and read_u16(data, offset + UDP_HEADER_BYTES) == _VXLAN_FLAGS << 8
            and read_u8(data, inner_offset - 1) == 0
        )
        return LINKTYPE_ETHERNET if is_vxlan else NO_TUNNEL, inner_offset
    if protocol != IPPROTO_GRE:
        return NO_TUNNEL, offset
    if offset + _GRE_BYTES > end:
        return MALFORMED_TUNNEL, offset
    flags, payload_type = read_u16(data, offset), read_u16(data, offset + _GRE_TYPE)
    offset += _GRE_BYTES
    for flag in (_GRE_CHECKSUM, _GRE_KEY, _GRE_SEQUENCE):
        offset += _GRE_OPTION_BYTES if flags & flag else 0
    is_ip = payload_type in (ETHERTYPE_IPV4, ETHERTYPE_IPV6)
    if flags & _GRE_ROUTING_AND_VERSION or not (
        is_ip or payload_type in (_BRIDGED_ETHERNET, _ERSPAN_1_OR_2, _ERSPAN_3)
    ):
        return NO_TUNNEL, offset
    if payload_type == _ERSPAN_1_OR_2 and flags & _GRE_SEQUENCE:
        offset += _ERSPAN_2_BYTES
    elif payload_type == _ERSPAN_3:
        offset += _ERSPAN_3_BYTES
        offset += _ERSPAN_3_SUBHEADER_BYTES if offset <= end and read_u8(data, offset - 1) & 1 else 0
    if offset + _MIN_INNER_BYTES > end:
        return MALFORMED_TUNNEL, offset
    return LINKTYPE_RAW if is_ip else LINKTYPE_ETHERNET, offset
