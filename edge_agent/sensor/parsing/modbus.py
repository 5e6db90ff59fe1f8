"""Parses the first Modbus/TCP message of a segment."""

from edge_agent.sensor.capture.frames import ByteArray
from edge_agent.sensor.parsing.byte_readers import read_u8, read_u16
from edge_agent.sensor.parsing.columns import COLUMNS, FieldRow
from models.kernels.decorators import compile_inline

MODBUS_PORT = 502

# Field offsets. The length field counts the bytes from the unit ID on.
_PROTOCOL_ID, _LENGTH, _UNIT_ID, _FUNCTION_CODE, _MIN_MESSAGE_BYTES = 2, 4, 6, 7, 8


@compile_inline
def parse_modbus(data: ByteArray, offset: int, end: int, row: FieldRow) -> int:
    """Fill the Modbus fields, and return the end offset of the last message, which may exceed `end`."""
    first_offset = offset
    while offset + _MIN_MESSAGE_BYTES <= end:
        length = read_u16(data, offset + _LENGTH)
        if read_u16(data, offset + _PROTOCOL_ID) != 0 or _UNIT_ID + length < _MIN_MESSAGE_BYTES:
            break
        if offset == first_offset:
            row[COLUMNS.mbtcp_trans_id], row[COLUMNS.mbtcp_len] = read_u16(data, offset), length
            row[COLUMNS.mbtcp_unit_id] = read_u8(data, offset + _UNIT_ID)
            row[COLUMNS.modbus_func_code] = read_u8(data, offset + _FUNCTION_CODE) & 0x7F
        offset += _UNIT_ID + length
    return offset
