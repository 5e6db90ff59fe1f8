"""Kernels that index the packet records in a buffer of pcap or pcapng data."""

from edge_agent.sensor.capture.frames import ByteArray
from edge_agent.sensor.parsing.byte_readers import read_u8, read_u32
from models.arrays import CountArray
from models.kernels.decorators import compile_inline, compile_kernel

MAX_RECORD_BYTES = 1 << 24

# The rows of an index, which has a column for each packet.
INDEX_FRAME_OFFSET, INDEX_CAPTURED_LENGTH, INDEX_WIRE_LENGTH, INDEX_TIMESTAMP, INDEX_LINK_TYPE = range(5)
# The columns of a table of interfaces.
INTERFACE_TICKS_PER_SECOND, INTERFACE_TIME_OFFSET, INTERFACE_SNAP_LENGTH, INTERFACE_LINK_TYPE = range(4)
INTERFACE_RECORD_HEADER_BYTES, INTERFACE_COLUMN_COUNT = 4, 5  # The header size applies to pcap only.
# The reasons for which indexing stops.
STOP_INCOMPLETE_RECORD, STOP_INDEX_FULL, STOP_METADATA_BLOCK, STOP_CORRUPT_RECORD = range(4)

SECTION_HEADER_BLOCK, INTERFACE_DESCRIPTION_BLOCK = 0x0A0D0D0A, 1
_OBSOLETE_PACKET_BLOCK, _SIMPLE_PACKET_BLOCK, _ENHANCED_PACKET_BLOCK = 2, 3, 6
_MAX_EPOCH_SECONDS = 9 * 10**9  # the limit for nanosecond timestamps in 63 bits

# Offsets in a pcap record.
_RECORD_FRACTION, _RECORD_CAPTURED_LENGTH, _RECORD_WIRE_LENGTH = 4, 8, 12
# Offsets in a pcapng block. A packet's wire length is the word before its data, and a block ends with its length.
BLOCK_LENGTH, BLOCK_BODY, _BLOCK_TICKS_HIGH, _BLOCK_TICKS_LOW, _BLOCK_CAPTURED_LENGTH = 4, 8, 12, 16, 20
_SIMPLE_BLOCK_DATA, _BLOCK_DATA = 12, 28
WORD_BYTES, _MIN_BLOCK_BYTES = 4, 12


@compile_inline
def _read_uint32(data: ByteArray, offset: int, is_big_endian: bool) -> int:
    if is_big_endian:
        return read_u32(data, offset)
    low = read_u8(data, offset) | read_u8(data, offset + 1) << 8
    return low | read_u8(data, offset + 2) << 16 | read_u8(data, offset + 3) << 24


@compile_inline
def _convert_ticks_to_ns(ticks: int, ticks_per_second: int, offset_seconds: int) -> int:
    seconds = min(max(ticks // ticks_per_second + offset_seconds, 0), _MAX_EPOCH_SECONDS)
    remainder = ticks % ticks_per_second
    return seconds * 10**9 + (
        remainder * 10**9 // ticks_per_second if ticks_per_second < 1 << 33 else int(remainder / ticks_per_second * 1e9)
    )


@compile_kernel
def index_pcap(
    data: ByteArray, offset: int, is_big_endian: bool, interfaces: CountArray, index: CountArray
) -> tuple[int, int, int]:
    """Fill `index` with the records from `offset`. Return the packet count, the next offset and a STOP_ reason."""
    header_bytes = interfaces[0, INTERFACE_RECORD_HEADER_BYTES]
    tick_ns = 10**9 // interfaces[0, INTERFACE_TICKS_PER_SECOND]
    for packet_count in range(index.shape[1]):
        if offset + header_bytes > len(data):
            return packet_count, offset, STOP_INCOMPLETE_RECORD
        captured_length = _read_uint32(data, offset + _RECORD_CAPTURED_LENGTH, is_big_endian)
        if captured_length > MAX_RECORD_BYTES:
            return packet_count, offset, STOP_CORRUPT_RECORD
        if offset + header_bytes + captured_length > len(data):
            return packet_count, offset, STOP_INCOMPLETE_RECORD
        index[INDEX_FRAME_OFFSET, packet_count] = offset + header_bytes
        index[INDEX_CAPTURED_LENGTH, packet_count] = captured_length
        index[INDEX_WIRE_LENGTH, packet_count] = _read_uint32(data, offset + _RECORD_WIRE_LENGTH, is_big_endian)
        fraction_ns = _read_uint32(data, offset + _RECORD_FRACTION, is_big_endian) * tick_ns
        index[INDEX_TIMESTAMP, packet_count] = _read_uint32(data, offset, is_big_endian) * 10**9 + fraction_ns
        index[INDEX_LINK_TYPE, packet_count] = interfaces[0, INTERFACE_LINK_TYPE]
        offset += header_bytes + captured_length
    return index.shape[1], offset, STOP_INDEX_FULL


@compile_kernel
def index_pcapng(
    data: ByteArray, offset: int, is_big_endian: bool, interfaces: CountArray, index: CountArray
) -> tuple[int, int, int]:
    """Like `index_pcap`, but also stop at a section header block or an interface description block."""
    packet_count = 0
    while packet_count < index.shape[1]:
        if offset + _MIN_BLOCK_BYTES > len(data):
            return packet_count, offset, STOP_INCOMPLETE_RECORD
        block_type = _read_uint32(data, offset, is_big_endian)
        block_length = _read_uint32(data, offset + BLOCK_LENGTH, is_big_endian)
        if block_type == SECTION_HEADER_BLOCK:
            return packet_count, offset, STOP_METADATA_BLOCK
        if block_length < _MIN_BLOCK_BYTES or block_length > MAX_RECORD_BYTES or block_length & 3:
            return packet_count, offset, STOP_CORRUPT_RECORD
        if offset + block_length > len(data):
            return packet_count, offset, STOP_INCOMPLETE_RECORD
        if _read_uint32(data, offset + block_length - WORD_BYTES, is_big_endian) != block_length:
            return packet_count, offset, STOP_CORRUPT_RECORD
        if block_type == INTERFACE_DESCRIPTION_BLOCK:
            return packet_count, offset, STOP_METADATA_BLOCK
        if block_type in (_ENHANCED_PACKET_BLOCK, _OBSOLETE_PACKET_BLOCK, _SIMPLE_PACKET_BLOCK):
            data_offset = _SIMPLE_BLOCK_DATA if block_type == _SIMPLE_PACKET_BLOCK else _BLOCK_DATA
            max_length = block_length - data_offset - WORD_BYTES
            interface_id = (
                0 if block_type == _SIMPLE_PACKET_BLOCK else _read_uint32(data, offset + BLOCK_BODY, is_big_endian)
            )
            if block_type == _OBSOLETE_PACKET_BLOCK:
                interface_id = interface_id >> 16 if is_big_endian else interface_id & 0xFFFF
            if max_length < 0 or interface_id >= len(interfaces):
                return packet_count, offset, STOP_CORRUPT_RECORD
            wire_length = _read_uint32(data, offset + data_offset - WORD_BYTES, is_big_endian)
            if block_type == _SIMPLE_PACKET_BLOCK:
                captured_length, timestamp_ns = min(wire_length, max_length, interfaces[0, INTERFACE_SNAP_LENGTH]), 0
            else:
                captured_length = _read_uint32(data, offset + _BLOCK_CAPTURED_LENGTH, is_big_endian)
                ticks = _read_uint32(data, offset + _BLOCK_TICKS_HIGH, is_big_endian) << 32
                ticks |= _read_uint32(data, offset + _BLOCK_TICKS_LOW, is_big_endian)
                timestamp_ns = _convert_ticks_to_ns(
                    ticks,
                    interfaces[interface_id, INTERFACE_TICKS_PER_SECOND],
                    interfaces[interface_id, INTERFACE_TIME_OFFSET],
                )
            if captured_length > max_length:
                return packet_count, offset, STOP_CORRUPT_RECORD
            index[INDEX_FRAME_OFFSET, packet_count] = offset + data_offset
            index[INDEX_CAPTURED_LENGTH, packet_count] = captured_length
            index[INDEX_WIRE_LENGTH, packet_count] = wire_length
            index[INDEX_TIMESTAMP, packet_count] = timestamp_ns
            index[INDEX_LINK_TYPE, packet_count] = interfaces[interface_id, INTERFACE_LINK_TYPE]
            packet_count += 1
        offset += block_length
    return packet_count, offset, STOP_INDEX_FULL
