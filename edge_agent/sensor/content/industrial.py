"""Classifies the requests of Modbus, S7comm, DNP3, IEC 60870-5-104 and EtherNet/IP by their effect."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from edge_agent.sensor.capture.frames import ByteArray
from edge_agent.sensor.codes import AppProtocol, IcsOperation, SenderRole
from edge_agent.sensor.content.annotation_log import AnnotationLog, commit_draft
from edge_agent.sensor.content.parsed_block import ParsedBlock
from edge_agent.sensor.parsing.byte_readers import hash_bytes, read_little_endian, read_u8, read_u16
from edge_agent.sensor.parsing.columns import COLUMNS
from models.arrays import CountArray
from models.kernels.decorators import compile_helper, compile_inline, compile_kernel
from wire.messages.annotations import AnnotationKind

_NONE, _OTHER, _READ, _ENUMERATE, _WRITE, _PROGRAM, _STOP = map(int, IcsOperation)
_NO_ADDRESS = -1


class IcsRequest(NamedTuple):
    """One protocol data unit. `operation` is NONE for a response, and `end` is 0 if the bytes are not a valid unit."""

    end: int
    operation: int
    function: int
    unit: int
    address: int


def _build_operation_table(**functions: Iterable[int]) -> CountArray:
    table = np.full(256, _OTHER)
    for name, codes in functions.items():
        table[list(codes)] = IcsOperation[name.upper()]
    return table


_MODBUS_OPERATIONS = _build_operation_table(
    read=(1, 2, 3, 4, 7, 11, 12, 20, 24), write=(5, 6, 15, 16, 21, 22, 23), enumerate=(17, 43), program=(125, 126)
)
_MODBUS_PROTOCOL_ID, _MODBUS_LENGTH, _MODBUS_UNIT, _MODBUS_FUNCTION, _MODBUS_DATA = 2, 4, 6, 7, 8
_MODBUS_REQUEST_BYTES = 12  # up to the address and count
_MODBUS_ADDRESSED_FUNCTIONS = (1, 2, 3, 4, 5, 6, 15, 16, 22, 23)
_MODBUS_DIAGNOSTICS, _MODBUS_RESTART, _MODBUS_LISTEN_ONLY, _MODBUS_UMAS, _MODBUS_EXCEPTION = 8, 1, 4, 90, 0x80
# Schneider's UMAS, inside function 90.
_UMAS_OPERATIONS = _build_operation_table(
    read=(0x20, 0x22, 0x24),
    write=(0x21, 0x23, 0x25),
    enumerate=(0x02,),
    program=(*range(0x30, 0x36), 0x40),
    stop=(0x41,),
)

_S7_OPERATIONS = _build_operation_table(read=(4,), write=(5,), program=(*range(0x1A, 0x20), 0x28), stop=(0x29,))
_TPKT_LENGTH, _TPKT_BYTES, _S7_PROTOCOL_ID, _S7_MESSAGE_TYPE, _S7_FUNCTION = 2, 4, 7, 8, 17
_S7_GROUP, _S7_SUBFUNCTION, _S7_LIST_ID = 22, 23, 29  # in a user data message
_TPKT_VERSION, _S7_MAGIC, _S7_JOB, _S7_USER_DATA, _S7_USER_REQUEST = 0x0300, 0x32, 1, 7, 4
_S7_GROUP_OPERATIONS = _build_operation_table(read=(2, 4, 7), enumerate=(3,))
_S7_CPU_GROUP, _S7_TIME_GROUP, _S7_SET_CLOCK, _S7_IDENTITY_LISTS = 4, 7, (2, 4), (0x11, 0x1C)
_S7_FIRST_GROUP_FUNCTION = 0x100  # ics.function of user data is this plus the function group

_DNP3_OPERATIONS = _build_operation_table(
    read=(1,), write=range(2, 13), program=(15, 16, 17, 19, 25, 27, 31), stop=(13, 14, 18), none=(0, *range(129, 256))
)
_DNP3_LENGTH, _DNP3_DESTINATION, _DNP3_TRANSPORT, _DNP3_FUNCTION, _DNP3_GROUP = 2, 4, 10, 12, 13
_DNP3_MAGIC, _DNP3_FIRST_SEGMENT, _DNP3_COUNTED_HEADER_BYTES, _DNP3_CHUNK_BYTES, _DNP3_CRC_BYTES = (
    0x0564,
    0x40,
    5,
    16,
    2,
)

_IEC104_OPERATIONS = _build_operation_table(
    read=(100, 101, 102),
    write=(*range(45, 65), 103, *range(110, 114)),
    program=range(120, 128),
    stop=(105,),
    none=range(45),
)
_IEC104_CONTROL, _IEC104_TYPE, _IEC104_CAUSE, _IEC104_STATION, _IEC104_ADDRESS, _IEC104_BYTES = 2, 6, 8, 10, 12, 15
_IEC104_MAGIC, _IEC104_REQUEST_CAUSES, _IEC104_FILE_CAUSE = 0x68, (5, 6, 8), 13

_CIP_OPERATIONS = _build_operation_table(
    read=(0x01, 0x03, 0x0E, 0x4C, 0x52, 0x55),
    write=(0x02, 0x04, 0x10, 0x4D, 0x4E, 0x53),
    program=(0x06, 0x08, 0x09, 0x15, 0x16),
    stop=(0x05, 0x07),
    none=range(0x80, 256),
)
_ENIP_LENGTH, _ENIP_HEADER_BYTES, _ENIP_FIRST_ITEM, _ENIP_ITEM_HEADER_BYTES = 2, 24, 32, 4
_ENIP_LIST_COMMANDS, _ENIP_DATA_COMMANDS, _ENIP_CONNECTED_ITEM = (0x04, 0x63, 0x64), (0x6F, 0x70), 0xB1
_CIP_GET_ALL, _CIP_MULTIPLE, _CIP_UNCONNECTED_SEND, _CIP_SEND_HEADER_BYTES = 0x01, 0x0A, 0x52, 4
_CIP_PATH, _CIP_IDENTITY_PATH, _CIP_CONNECTION_MANAGER_PATH = 2, 0x2001, 0x2006


@compile_helper
def _parse_modbus(data: ByteArray, offset: int, end: int, is_server: bool) -> IcsRequest:
    if offset + _MODBUS_DATA > end or read_u16(data, offset + _MODBUS_PROTOCOL_ID):
        return IcsRequest(0, _NONE, 0, 0, 0)
    unit_end = offset + _MODBUS_UNIT + read_u16(data, offset + _MODBUS_LENGTH)
    function = read_u8(data, offset + _MODBUS_FUNCTION)
    operation = _NONE if is_server else _MODBUS_OPERATIONS[function]
    argument = read_u16(data, offset + _MODBUS_DATA) if offset + _MODBUS_DATA + 2 <= min(end, unit_end) else _NO_ADDRESS
    if operation and function == _MODBUS_DIAGNOSTICS and argument in (_MODBUS_RESTART, _MODBUS_LISTEN_ONLY):
        operation = _STOP
    elif operation and function == _MODBUS_UMAS:
        operation = _UMAS_OPERATIONS[argument & 0xFF]
    address = argument if function in _MODBUS_ADDRESSED_FUNCTIONS else _NO_ADDRESS
    is_valid = unit_end >= offset + _MODBUS_DATA
    return IcsRequest(unit_end if is_valid else 0, operation, function, read_u8(data, offset + _MODBUS_UNIT), address)


@compile_helper
def _parse_s7comm(data: ByteArray, offset: int, end: int) -> IcsRequest:
    if offset + _TPKT_BYTES > end or read_u16(data, offset) != _TPKT_VERSION:
        return IcsRequest(0, _NONE, 0, 0, 0)
    unit_end = offset + max(read_u16(data, offset + _TPKT_LENGTH), _TPKT_BYTES)
    end, operation, function = min(end, unit_end), _NONE, 0
    if offset + _S7_FUNCTION < end and read_u8(data, offset + _S7_PROTOCOL_ID) == _S7_MAGIC:
        message_type = read_u8(data, offset + _S7_MESSAGE_TYPE)
        if message_type == _S7_JOB:
            function = read_u8(data, offset + _S7_FUNCTION)
            operation = _S7_OPERATIONS[function]
        elif message_type == _S7_USER_DATA and offset + _S7_SUBFUNCTION < end:
            direction, group = read_u8(data, offset + _S7_GROUP) >> 4, read_u8(data, offset + _S7_GROUP) & 15
            list_id = read_u8(data, offset + _S7_LIST_ID + 1) if offset + _S7_LIST_ID + 1 < end else 0
            operation, function = _S7_GROUP_OPERATIONS[group], _S7_FIRST_GROUP_FUNCTION + group
            if direction != _S7_USER_REQUEST:
                operation = _NONE
            elif group == _S7_CPU_GROUP and list_id in _S7_IDENTITY_LISTS:
                operation = _ENUMERATE
            elif group == _S7_TIME_GROUP and read_u8(data, offset + _S7_SUBFUNCTION) in _S7_SET_CLOCK:
                operation = _WRITE
    return IcsRequest(unit_end, operation, function, 0, _NO_ADDRESS)


@compile_helper
def _parse_dnp3(data: ByteArray, offset: int, end: int) -> IcsRequest:
    if offset + _DNP3_TRANSPORT > end or read_u16(data, offset) != _DNP3_MAGIC:
        return IcsRequest(0, _NONE, 0, 0, 0)
    data_length = max(read_u8(data, offset + _DNP3_LENGTH) - _DNP3_COUNTED_HEADER_BYTES, 0)
    data_end = offset + _DNP3_TRANSPORT + data_length
    unit_end = data_end + _DNP3_CRC_BYTES * ((data_length + _DNP3_CHUNK_BYTES - 1) // _DNP3_CHUNK_BYTES)
    end, operation, function = min(end, data_end), _NONE, 0
    if offset + _DNP3_FUNCTION < end and read_u8(data, offset + _DNP3_TRANSPORT) & _DNP3_FIRST_SEGMENT:
        function = read_u8(data, offset + _DNP3_FUNCTION)
        operation = _DNP3_OPERATIONS[function]
        if operation == _READ and offset + _DNP3_GROUP < end and read_u8(data, offset + _DNP3_GROUP) == 0:
            operation = _ENUMERATE  # group 0 holds the device's attributes
    return IcsRequest(
        unit_end, operation, function, read_little_endian(data, offset + _DNP3_DESTINATION, 2), _NO_ADDRESS
    )


@compile_helper
def _parse_iec104(data: ByteArray, offset: int, end: int, is_server: bool) -> IcsRequest:
    if offset + _IEC104_TYPE > end or read_u8(data, offset) != _IEC104_MAGIC:
        return IcsRequest(0, _NONE, 0, 0, 0)
    unit_end = offset + _IEC104_CONTROL + read_u8(data, offset + 1)
    if offset + _IEC104_BYTES > min(end, unit_end) or read_u8(data, offset + _IEC104_CONTROL) & 1:
        return IcsRequest(unit_end, _NONE, 0, 0, 0)
    type_id, cause = read_u8(data, offset + _IEC104_TYPE), read_u8(data, offset + _IEC104_CAUSE) & 0x3F
    is_request = cause in _IEC104_REQUEST_CAUSES or (cause == _IEC104_FILE_CAUSE and not is_server)
    station, address = (
        read_little_endian(data, offset + _IEC104_STATION, 2),
        read_little_endian(data, offset + _IEC104_ADDRESS, 3),
    )
    return IcsRequest(unit_end, _IEC104_OPERATIONS[type_id] if is_request else _NONE, type_id, station, address)


@compile_inline
def _classify_cip_service(data: ByteArray, offset: int, end: int) -> tuple[int, int, int]:
    """Return the operation and service of the CIP message at `offset`, and the offset of its data."""
    if offset + _CIP_PATH + 2 > end:
        return _NONE, 0, end
    service, path = read_u8(data, offset), read_u16(data, offset + _CIP_PATH)
    operation = _CIP_OPERATIONS[service]
    if operation and path == _CIP_CONNECTION_MANAGER_PATH:
        operation = _OTHER
    elif service == _CIP_GET_ALL and path == _CIP_IDENTITY_PATH:
        operation = _ENUMERATE
    return operation, service, offset + _CIP_PATH + 2 * read_u8(data, offset + 1)


@compile_helper
def _parse_cip(data: ByteArray, offset: int, end: int) -> tuple[int, int]:
    operation, service, offset = _classify_cip_service(data, offset, end)
    if service == _CIP_UNCONNECTED_SEND and operation == _OTHER:
        operation, service, offset = _classify_cip_service(data, offset + _CIP_SEND_HEADER_BYTES, end)
    if service == _CIP_MULTIPLE and offset + 2 <= end:
        for index in range(1, min(read_little_endian(data, offset, 2) + 1, (end - offset) // 2)):
            embedded = _classify_cip_service(data, offset + read_little_endian(data, offset + 2 * index, 2), end)
            if embedded[0] > operation:
                operation, service = embedded[0], embedded[1]
    return operation, service


@compile_helper
def _parse_ethernet_ip(data: ByteArray, offset: int, end: int, is_server: bool) -> IcsRequest:
    if offset + _ENIP_HEADER_BYTES > end or read_u8(data, offset + 1):
        return IcsRequest(0, _NONE, 0, 0, 0)
    function, length = read_u8(data, offset), read_little_endian(data, offset + _ENIP_LENGTH, 2)
    unit_end, item_offset = offset + _ENIP_HEADER_BYTES + length, offset + _ENIP_FIRST_ITEM
    end, operation = min(end, unit_end), _NONE
    if function in _ENIP_LIST_COMMANDS:
        operation = _NONE if length or is_server else _ENUMERATE
    elif function in _ENIP_DATA_COMMANDS and item_offset + _ENIP_ITEM_HEADER_BYTES <= end:
        # The address item precedes the data item.
        item_offset += _ENIP_ITEM_HEADER_BYTES + read_little_endian(data, item_offset + 2, 2)
        if item_offset + _ENIP_ITEM_HEADER_BYTES <= end:
            sequence_bytes = 2 if read_u8(data, item_offset) == _ENIP_CONNECTED_ITEM else 0
            operation, function = _parse_cip(data, item_offset + _ENIP_ITEM_HEADER_BYTES + sequence_bytes, end)
    return IcsRequest(unit_end, operation, function, 0, _NO_ADDRESS)


@compile_kernel
def analyze_industrial(block: ParsedBlock, log: AnnotationLog) -> None:
    """Fill the ics columns from the request with the highest operation in each message."""
    data = block.data
    for message in block.messages:
        protocol, offset, end = np.int64(message["protocol"]), message["start"], message["end"]
        if not AppProtocol.MODBUS.value <= protocol <= AppProtocol.ETHERNET_IP.value:
            continue
        row, is_server = block.features[message["row"]], message["role"] == SenderRole.SERVER.value
        highest = IcsRequest(0, _NONE, 0, 0, 0)
        while offset < end:
            if protocol == AppProtocol.MODBUS.value:
                request = _parse_modbus(data, offset, end, is_server)
                if is_server and request.function & _MODBUS_EXCEPTION and offset + _MODBUS_DATA < min(end, request.end):
                    row[COLUMNS.ics_exception] = read_u8(data, offset + _MODBUS_DATA)
            elif protocol == AppProtocol.S7COMM.value:
                request = _parse_s7comm(data, offset, end)
            elif protocol == AppProtocol.DNP3.value:
                request = _parse_dnp3(data, offset, end)
            elif protocol == AppProtocol.IEC104.value:
                request = _parse_iec104(data, offset, end, is_server)
            else:
                request = _parse_ethernet_ip(data, offset, end, is_server)
            if not request.end:
                break
            if protocol == AppProtocol.MODBUS.value and request.operation > highest.operation:
                request_end = min(offset + _MODBUS_REQUEST_BYTES, request.end, end)
                block.details[message["row"]]["name_hash"] = hash_bytes(data, offset + _MODBUS_UNIT, request_end) | 1
            offset, highest = request.end, request if request.operation > highest.operation else highest
        if highest.operation:
            row[COLUMNS.ics_operation], row[COLUMNS.ics_function] = highest.operation, highest.function
            # A poll's address is omitted, so that a polling cycle is one annotation.
            values = (
                protocol,
                highest.function,
                highest.unit,
                highest.address if highest.operation != _READ else _NO_ADDRESS,
            )
            for index in range(16):  # four little-endian 32-bit integers
                log.draft[index] = values[index // 4] >> 8 * (index % 4) & 0xFF
            commit_draft(log, 16, AnnotationKind.ICS_OPERATION.value, message["row"], block.packets[message["row"]])
