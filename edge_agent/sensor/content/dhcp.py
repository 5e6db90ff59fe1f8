"""Reads host names and leases from DHCP."""

from edge_agent.sensor.capture.frames import ByteArray
from edge_agent.sensor.codes import AppProtocol
from edge_agent.sensor.content.annotation_log import AnnotationLog, append_to_draft, commit_draft
from edge_agent.sensor.content.parsed_block import ParsedBlock
from edge_agent.sensor.parsing.byte_readers import read_u8, read_u32
from edge_agent.sensor.protocols import IPV4_ADDRESS_BYTES, MAC_BYTES
from models.kernels.decorators import compile_inline, compile_kernel
from wire.messages.annotations import AnnotationKind

_ASSIGNED_ADDRESS, _CLIENT_MAC, _COOKIE, _OPTIONS = 16, 28, 236, 240
_MAGIC_COOKIE, _BOOT_REQUEST, _ACKNOWLEDGEMENT = 0x63825363, 1, 5
_PAD, _HOST_NAME, _LEASE_TIME, _MESSAGE_TYPE, _END = 0, 12, 51, 53, 255
_OPTION_HEADER_BYTES, _LEASE_TIME_BYTES = 2, 4


@compile_inline
def _find_option(data: ByteArray, offset: int, end: int, code: int) -> tuple[int, int]:
    """Return the start and end offsets of the option's value, which are equal if it is absent or truncated."""
    while offset + _OPTION_HEADER_BYTES <= end and read_u8(data, offset) != _END:
        value_end = offset + _OPTION_HEADER_BYTES + read_u8(data, offset + 1)
        if read_u8(data, offset) == code and value_end <= end:
            return offset + _OPTION_HEADER_BYTES, value_end
        offset = offset + 1 if read_u8(data, offset) == _PAD else value_end
    return 0, 0


@compile_kernel
def analyze_dhcp(block: ParsedBlock, log: AnnotationLog) -> None:
    data = block.data
    for message in block.messages:
        start, end = message["start"], message["end"]
        if message["protocol"] != AppProtocol.DHCP.value or start + _OPTIONS > end:
            continue
        if read_u32(data, start + _COOKIE) != _MAGIC_COOKIE:
            continue
        length = append_to_draft(log, 0, data, start + _CLIENT_MAC, start + _CLIENT_MAC + MAC_BYTES)
        if read_u8(data, start) == _BOOT_REQUEST:
            kind = AnnotationKind.DHCP_HOST_NAME.value
            value_start, value_end = _find_option(data, start + _OPTIONS, end, _HOST_NAME)
            is_complete = value_start < value_end
        else:
            kind, address_offset = AnnotationKind.DHCP_LEASE.value, start + _ASSIGNED_ADDRESS
            length = append_to_draft(log, length, data, address_offset, address_offset + IPV4_ADDRESS_BYTES)
            type_start, type_end = _find_option(data, start + _OPTIONS, end, _MESSAGE_TYPE)
            value_start, value_end = _find_option(data, start + _OPTIONS, end, _LEASE_TIME)
            is_acknowledgement = type_start < type_end and read_u8(data, type_start) == _ACKNOWLEDGEMENT
            has_address = read_u32(data, address_offset) != 0
            is_complete = is_acknowledgement and has_address and value_end - value_start == _LEASE_TIME_BYTES
        if is_complete:
            length = append_to_draft(log, length, data, value_start, value_end)
            commit_draft(log, length, kind, message["row"], block.packets[message["row"]])
