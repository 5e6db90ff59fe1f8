"""Parses MQTT 3.1, 3.1.1 and 5. Each field comes from the segment's first message that has it."""

from edge_agent.sensor.capture.frames import ByteArray
from edge_agent.sensor.hash_table import StructuredRecord
from edge_agent.sensor.parsing.byte_readers import read_u8, read_u16
from edge_agent.sensor.parsing.columns import COLUMNS, FieldRow
from edge_agent.sensor.parsing.text_spans import PacketSpans, record_span
from edge_agent.sensor.protocols import MQTT_CONNACK, MQTT_CONNECT, MQTT_PUBLISH, MQTT_SUBSCRIBE, MQTT_UNSUBSCRIBE
from models.kernels.decorators import compile_inline

MQTT_PORT = 1883

_REMAINING_LENGTH_OFFSET, _MIN_MESSAGE_BYTES, _MAX_VARINT_BYTES = 1, 2, 4
_STRING_PREFIX_BYTES, _PACKET_ID_BYTES = 2, 2
_CONNECT_FLAGS_OFFSET, _KEEP_ALIVE_OFFSET, _CONNECT_FIELDS_BYTES = 1, 2, 4  # from the protocol version
_RETURN_CODE_OFFSET, _CONNACK_BYTES = 1, 2


@compile_inline
def _read_varint(data: ByteArray, offset: int, end: int) -> tuple[int, int]:
    """Return the variable-length integer at `offset`, or -1 if it is truncated or too long, and its end offset."""
    value = 0
    for index in range(min(_MAX_VARINT_BYTES, end - offset)):
        value |= (read_u8(data, offset + index) & 0x7F) << 7 * index
        if read_u8(data, offset + index) < 0x80:
            return value, offset + index + 1
    return -1, end


@compile_inline
def _read_string(
    data: ByteArray, offset: int, end: int, row: FieldRow, spans: PacketSpans, length_column: int, text_column: int
) -> int:
    """Record the length and text of a length-prefixed string, and return its end offset."""
    if offset + _STRING_PREFIX_BYTES > end:
        return end
    row[length_column] = read_u16(data, offset)
    string_end = offset + _STRING_PREFIX_BYTES + read_u16(data, offset)
    if string_end <= end:
        record_span(spans, text_column, offset + _STRING_PREFIX_BYTES, string_end)
    return string_end


@compile_inline
def _read_connect(
    data: ByteArray, offset: int, end: int, row: FieldRow, spans: PacketSpans, connection: StructuredRecord
) -> None:
    offset = _read_string(data, offset, end, row, spans, COLUMNS.mqtt_proto_len, COLUMNS.mqtt_protoname)
    if offset < end:
        row[COLUMNS.mqtt_ver] = connection["mqtt_version"] = read_u8(data, offset)
    if offset + _CONNECT_FLAGS_OFFSET < end:
        flags = read_u8(data, offset + _CONNECT_FLAGS_OFFSET)
        row[COLUMNS.mqtt_conflags], row[COLUMNS.mqtt_conflag_cleansess] = flags, flags >> 1 & 1
    if offset + _CONNECT_FIELDS_BYTES <= end:
        row[COLUMNS.mqtt_kalive] = read_u16(data, offset + _KEEP_ALIVE_OFFSET)


@compile_inline
def parse_mqtt(
    data: ByteArray, offset: int, end: int, row: FieldRow, spans: PacketSpans, connection: StructuredRecord
) -> int:
    """Fill the MQTT fields, and return the end offset of the last message, which may exceed `end`."""
    first_offset, has_connect, has_connack, has_topic = offset, False, False, False
    while offset + _MIN_MESSAGE_BYTES <= end:
        message_type, version = read_u8(data, offset) >> 4, connection["mqtt_version"]
        length, body_offset = _read_varint(data, offset + _REMAINING_LENGTH_OFFSET, end)
        if length < 0:
            break
        body_end = min(body_offset + length, end)
        if offset == first_offset:
            row[COLUMNS.mqtt_hdrflags] = read_u8(data, offset)
            row[COLUMNS.mqtt_msgtype], row[COLUMNS.mqtt_len] = message_type, length
        if message_type == MQTT_CONNECT and not has_connect:
            _read_connect(data, body_offset, body_end, row, spans, connection)
            has_connect = True
        elif message_type == MQTT_CONNACK and not has_connack and body_offset + _CONNACK_BYTES <= body_end:
            row[COLUMNS.mqtt_conack_flags] = read_u8(data, body_offset) if version != 3 else 0
            row[COLUMNS.mqtt_conack_val] = read_u8(data, body_offset + _RETURN_CODE_OFFSET) if version != 5 else 0
            has_connack = True
        elif message_type in (MQTT_PUBLISH, MQTT_SUBSCRIBE, MQTT_UNSUBSCRIBE) and not has_topic:
            topic_offset = body_offset if message_type == MQTT_PUBLISH else body_offset + _PACKET_ID_BYTES
            if message_type != MQTT_PUBLISH and version == 5:
                properties_length, topic_offset = _read_varint(data, topic_offset, body_end)
                topic_offset += max(properties_length, 0)
            _read_string(data, topic_offset, body_end, row, spans, COLUMNS.mqtt_topic_len, COLUMNS.mqtt_topic)
            has_topic = topic_offset + _STRING_PREFIX_BYTES <= body_end
        offset = body_offset + length
    return offset
