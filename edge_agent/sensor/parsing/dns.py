"""Parses the header and first question of DNS, mDNS and LLMNR messages."""

from edge_agent.sensor.capture.frames import ByteArray
from edge_agent.sensor.parsing.byte_readers import copy_bytes, mix_hash, read_u8, read_u16
from edge_agent.sensor.parsing.columns import COLUMNS, FieldRow
from edge_agent.sensor.parsing.conversations import find_or_insert_conversation
from models.arrays import AnyArray
from models.kernels.decorators import compile_helper, compile_inline

DNS_PORT, MDNS_PORT, LLMNR_PORT = 53, 5353, 5355
MAX_NAME_BYTES = 255
ROOT_NAME = "<Root>"  # tshark's text for the empty name

_ROOT_LENGTH = len(ROOT_NAME)
_DOT = ord(".")
_POINTER_PREFIX = 0xC0
_MAX_POINTERS, _POINTER_BYTES, _MAX_LABEL_BYTES = 16, 2, 63
_FLAGS_OFFSET, _QUESTION_COUNT_OFFSET, HEADER_BYTES = 2, 4, 12
_QCLASS_OFFSET, QUESTION_FIELDS_BYTES = 2, 4  # from the end of the question's name
_RETRANSMISSION_TIMEOUT_NS = 5 * 10**9  # a later query with the same ID is not a retransmission


@compile_helper
def read_name(
    data: ByteArray, message_offset: int, offset: int, end: int, name: ByteArray, label_starts: ByteArray
) -> tuple[int, int, int]:
    """Copy the name at `offset` to `name`, and the offset of each label in it to `label_starts`.

    Return the name's length, or -1 if it is malformed, its end offset in `data`, and its label count.
    """
    name_length = name_end = pointer_count = label_count = 0
    while offset < end and pointer_count <= _MAX_POINTERS:
        label_length = read_u8(data, offset)
        label_end = offset + 1 + label_length
        if label_length == 0:
            name[name_length] = 0
            return name_length, name_end or label_end, label_count
        if label_length >= _POINTER_PREFIX and offset + _POINTER_BYTES <= end:
            name_end = name_end or offset + _POINTER_BYTES
            offset, pointer_count = message_offset + (read_u16(data, offset) & 0x3FFF), pointer_count + 1
        elif label_length > _MAX_LABEL_BYTES or label_end > end or name_length + 1 + label_length > MAX_NAME_BYTES:
            break
        else:
            if name_length:
                name[name_length] = _DOT
                name_length += 1
            label_starts[label_count] = name_length
            label_count += 1
            copy_bytes(data, offset + 1, label_length, name, name_length)
            offset, name_length = label_end, name_length + label_length
    return -1, 0, 0


@compile_inline
def parse_dns(
    data: ByteArray, offset: int, end: int, port: int, row: FieldRow, name_buffer: ByteArray, label_starts: ByteArray
) -> bool:
    """Fill the DNS fields, and return whether the message has a complete header."""
    if offset + HEADER_BYTES > end:
        return False
    flags = read_u16(data, offset + _FLAGS_OFFSET)
    row[COLUMNS.dns_flags_response] = flags >> 15
    row[COLUMNS.dns_flags_rcode] = flags & 15 if flags >> 15 else 0
    if read_u16(data, offset + _QUESTION_COUNT_OFFSET):
        name_length, name_end, _ = read_name(data, offset, offset + HEADER_BYTES, end, name_buffer, label_starts)
        if name_length >= 0 and name_end + QUESTION_FIELDS_BYTES <= end:
            row[COLUMNS.dns_qry_name] = 1
            row[COLUMNS.dns_qry_name_len] = 0 if name_length == 1 else name_length or _ROOT_LENGTH  # matches tshark
            row[COLUMNS.dns_qry_type] = read_u16(data, name_end)
            row[COLUMNS.dns_qry_qu] = read_u8(data, name_end + _QCLASS_OFFSET) >> 7 if port == MDNS_PORT else 0
    return True


@compile_inline
def is_question_malformed(data: ByteArray, offset: int, row: FieldRow) -> bool:
    """Return whether the message that `parse_dns` accepted declares a question that could not be read."""
    return read_u16(data, offset + _QUESTION_COUNT_OFFSET) != 0 and not row[COLUMNS.dns_qry_name]


@compile_inline
def track_dns_transaction(
    data: ByteArray, offset: int, table: AnyArray, key: int, frame_number: int, timestamp_ns: int, row: FieldRow
) -> None:
    """Set the retransmission fields if the conversation already had a query or response with this transaction ID."""
    index, is_new = find_or_insert_conversation(table, mix_hash(key, read_u16(data, offset)))
    entry = table[index]
    is_pending = not is_new and entry["query_frame"] != 0 and not entry["response_frame"]
    if is_new:
        entry["query_frame"] = entry["response_frame"] = entry["eviction_priority"] = 0
    if row[COLUMNS.dns_flags_response]:
        row[COLUMNS.dns_retransmission] = entry["response_frame"] != 0
        if entry["query_frame"]:
            entry["response_frame"] = frame_number
    elif is_pending and timestamp_ns - entry["eviction_priority"] < _RETRANSMISSION_TIMEOUT_NS:
        row[COLUMNS.dns_retransmission] = row[COLUMNS.dns_retransmit_request] = 1
        row[COLUMNS.dns_retransmit_request_in] = entry["query_frame"]
    else:
        entry["query_frame"], entry["response_frame"], entry["eviction_priority"] = frame_number, 0, timestamp_ns
