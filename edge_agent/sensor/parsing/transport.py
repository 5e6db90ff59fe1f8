"""Parses TCP and UDP, including the fields that tshark derives from a conversation's earlier packets."""

from edge_agent.sensor.capture.frames import ByteArray
from edge_agent.sensor.hash_table import StructuredRecord
from edge_agent.sensor.parsing.byte_readers import hash_bytes, mix_hash, read_u16, read_u32
from edge_agent.sensor.parsing.columns import COLUMNS, FieldRow
from edge_agent.sensor.parsing.conversations import find_or_insert_conversation, reset_session
from edge_agent.sensor.protocols import TCP_ACK, TCP_FIN, TCP_RST, TCP_SYN
from models.arrays import AnyArray, CountArray
from models.kernels.decorators import compile_inline

# Field offsets and minimum length of each header.
DESTINATION_PORT, PORTS_BYTES = 2, 4
TCP_SEQUENCE, TCP_ACK_NUMBER, _TCP_FLAGS, _TCP_WINDOW, _TCP_CHECKSUM, _TCP_HEADER_BYTES = 4, 8, 12, 14, 16, 20
UDP_LENGTH, UDP_HEADER_BYTES = 4, 8

FRAME_COUNTER, UDP_STREAM_COUNTER = range(2)  # indices into ParserState.counters

_HAS_INITIAL_SEQ, _HAS_NEXT_SEQ, _HAS_ACK, _HAS_NEXT_MESSAGE = 1, 2, 4, 8  # bits of a direction's `valid_fields`
# A larger length probably comes from a stream captured mid-message, and must not suppress further parsing.
_MAX_MESSAGE_BYTES = 1 << 20
_SEQ_MASK = 0xFFFFFFFF
# Added to the eviction priority of an open connection, so that a flood of half-open ones cannot evict it.
_RETENTION_NS = 3600 * 10**9
_UDP_SESSION_TIMEOUT_NS = 30 * 10**9


@compile_inline
def compute_conversation_key(
    data: ByteArray, addresses_offset: int, address_length: int, ports_offset: int
) -> tuple[int, int]:
    """Return a key that both directions share, and this packet's direction: 0 or 1."""
    destination_offset = addresses_offset + address_length
    source = mix_hash(hash_bytes(data, addresses_offset, destination_offset), read_u16(data, ports_offset))
    destination_hash = hash_bytes(data, destination_offset, destination_offset + address_length)
    destination = mix_hash(destination_hash, read_u16(data, ports_offset + DESTINATION_PORT))
    key = mix_hash(mix_hash(address_length, min(source, destination)), max(source, destination))
    return key, 1 if source < destination else 0


@compile_inline
def _is_seq_before(seq: int, other_seq: int) -> bool:
    return (seq - other_seq) & _SEQ_MASK > _SEQ_MASK >> 1


@compile_inline
def parse_tcp_header(data: ByteArray, offset: int, end: int, row: FieldRow) -> int:
    """Fill the TCP header fields. Return the header length, or 0 if the header is truncated or invalid."""
    if offset + _TCP_HEADER_BYTES > end or read_u16(data, offset + _TCP_FLAGS) >> 12 < 5:
        return 0
    header_length = 4 * (read_u16(data, offset + _TCP_FLAGS) >> 12)
    flags = read_u16(data, offset + _TCP_FLAGS) & 0xFFF
    row[COLUMNS.tcp_hdr_len] = header_length
    row[COLUMNS.tcp_flags], row[COLUMNS.tcp_flags_ack] = flags, flags & TCP_ACK != 0
    row[COLUMNS.tcp_seq] = read_u32(data, offset + TCP_SEQUENCE)
    row[COLUMNS.tcp_ack] = row[COLUMNS.tcp_ack_raw] = read_u32(data, offset + TCP_ACK_NUMBER)
    row[COLUMNS.tcp_window_size_value] = read_u16(data, offset + _TCP_WINDOW)
    row[COLUMNS.tcp_checksum] = read_u16(data, offset + _TCP_CHECKSUM)
    row[COLUMNS.tcp_connection_syn] = flags & (TCP_SYN | TCP_ACK) == TCP_SYN
    row[COLUMNS.tcp_connection_synack] = flags & (TCP_SYN | TCP_ACK) == TCP_SYN | TCP_ACK
    row[COLUMNS.tcp_connection_fin], row[COLUMNS.tcp_connection_rst] = (flags & TCP_FIN != 0, flags & TCP_RST != 0)
    return header_length


@compile_inline
def track_tcp_connection(
    data: ByteArray, offset: int, table: AnyArray, key: int, direction: int, timestamp_ns: int, row: FieldRow
) -> int:
    """Convert tcp.seq and tcp.ack to relative numbers, and return the connection's index in `table`."""
    seq, ack = read_u32(data, offset + TCP_SEQUENCE), read_u32(data, offset + TCP_ACK_NUMBER)
    flags = read_u16(data, offset + _TCP_FLAGS)
    index, is_new = find_or_insert_conversation(table, key)
    entry = table[index]
    initial_seq, valid_fields = entry["initial_seq"], entry["valid_fields"]
    is_syn = flags & (TCP_SYN | TCP_ACK) == TCP_SYN
    has_initial_seq = valid_fields[direction] & _HAS_INITIAL_SEQ
    is_reopened = is_syn and has_initial_seq and (seq != initial_seq[direction] or entry["closed"])
    if is_new or is_reopened:
        valid_fields[0] = valid_fields[1] = entry["closed"] = entry["mqtt_version"] = 0
        reset_session(entry["session"])
    if flags & TCP_SYN:
        entry["session"]["client"] = 1 + (direction if is_syn else 1 - direction)
    if flags & TCP_SYN or not valid_fields[direction] & _HAS_INITIAL_SEQ:
        initial_seq[direction] = seq if flags & TCP_SYN else seq - 1
        valid_fields[direction] |= _HAS_INITIAL_SEQ
    row[COLUMNS.tcp_seq] = (seq - initial_seq[direction]) & _SEQ_MASK
    if flags & TCP_ACK:
        if not valid_fields[1 - direction] & _HAS_INITIAL_SEQ:
            initial_seq[1 - direction] = ack - 1
        row[COLUMNS.tcp_ack] = (ack - initial_seq[1 - direction]) & _SEQ_MASK
        entry["last_ack"][direction] = ack
        valid_fields[direction] |= _HAS_ACK
        valid_fields[1 - direction] |= _HAS_INITIAL_SEQ
    if flags & (TCP_FIN | TCP_RST):
        entry["closed"] = 1
    is_open = valid_fields[0] & valid_fields[1] & _HAS_ACK and not entry["closed"]
    entry["eviction_priority"] = timestamp_ns + (_RETENTION_NS if is_open else 1)
    return index


@compile_inline
def is_repeated_segment(entry: StructuredRecord, direction: int, seq: int, payload_length: int) -> bool:
    """Return whether the segment ends before the direction's next new byte. Call this before `advance_sequence`."""
    has_next_seq = entry["valid_fields"][direction] & _HAS_NEXT_SEQ != 0
    return has_next_seq and not _is_seq_before(entry["next_seq"][direction] + 0, seq + payload_length)


@compile_inline
def advance_sequence(
    data: ByteArray, offset: int, payload_length: int, entry: StructuredRecord, direction: int
) -> bool:
    """Update the direction's next sequence number. Return False for a retransmission that tshark does not decode."""
    seq, flags = read_u32(data, offset + TCP_SEQUENCE), read_u16(data, offset + _TCP_FLAGS)
    end_seq = (seq + payload_length + (1 if flags & (TCP_SYN | TCP_FIN) else 0)) & _SEQ_MASK
    expected_seq, valid_fields = entry["next_seq"][direction] + 0, entry["valid_fields"]
    if not valid_fields[direction] & _HAS_NEXT_SEQ or _is_seq_before(expected_seq, end_seq):
        entry["next_seq"][direction] = end_seq
    is_retransmission = valid_fields[direction] & _HAS_NEXT_SEQ != 0 and _is_seq_before(seq, expected_seq)
    valid_fields[direction] |= _HAS_NEXT_SEQ
    if is_retransmission and (seq + 1) & _SEQ_MASK == expected_seq:
        return payload_length > 1  # a segment of at most 1 byte is a keep-alive
    # tshark decodes a spurious retransmission, whose bytes the peer has already acknowledged.
    peer_ack = entry["last_ack"][1 - direction] + 0
    is_spurious = valid_fields[1 - direction] & _HAS_ACK != 0 and not _is_seq_before(peer_ack, end_seq)
    return is_spurious or not is_retransmission


@compile_inline
def count_continuation_bytes(entry: StructuredRecord, direction: int, seq: int) -> int:
    """Return the number of bytes from `seq` that belong to a message begun in an earlier segment."""
    remaining_bytes: int = (entry["next_message_seq"][direction] - seq) & _SEQ_MASK
    if entry["valid_fields"][direction] & _HAS_NEXT_MESSAGE and remaining_bytes <= _MAX_MESSAGE_BYTES:
        return remaining_bytes
    entry["valid_fields"][direction] &= ~_HAS_NEXT_MESSAGE
    return 0


@compile_inline
def set_next_message_sequence(entry: StructuredRecord, direction: int, seq: int) -> None:
    entry["next_message_seq"][direction] = seq
    entry["valid_fields"][direction] |= _HAS_NEXT_MESSAGE


@compile_inline
def track_udp_stream(
    table: AnyArray, key: int, timestamp_ns: int, is_quoted: bool, counters: CountArray, row: FieldRow
) -> int:
    """Fill the UDP stream fields, and return the stream's index in `table`."""
    index, is_new = find_or_insert_conversation(table, key)
    entry = table[index]
    if is_new:
        entry["stream"], entry["last_seen"] = counters[UDP_STREAM_COUNTER], timestamp_ns
        counters[UDP_STREAM_COUNTER] += 1
    if is_new or timestamp_ns - entry["last_seen"] > _UDP_SESSION_TIMEOUT_NS:
        reset_session(entry["session"])
    row[COLUMNS.udp_stream] = entry["stream"]
    if not is_quoted:
        row[COLUMNS.udp_time_delta], entry["last_seen"] = (timestamp_ns - entry["last_seen"]) / 1e9, timestamp_ns
    # A stream with more than one packet survives a flood of single-packet streams.
    entry["eviction_priority"] = timestamp_ns + (1 if is_new else _RETENTION_NS)
    return index
