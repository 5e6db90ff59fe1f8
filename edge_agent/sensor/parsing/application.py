"""Identifies a TCP or UDP payload, parses it, and describes it for content analysis."""

from typing import NamedTuple

import numpy as np

from edge_agent.sensor.capture.frames import ByteArray
from edge_agent.sensor.codes import AppProtocol, LoginEvent, RejectReason, SenderRole
from edge_agent.sensor.details import SHAPE_PAYLOAD_COUNT
from edge_agent.sensor.hash_table import StructuredRecord
from edge_agent.sensor.parsing import transport
from edge_agent.sensor.parsing.byte_readers import hash_bytes, read_u8, read_u16
from edge_agent.sensor.parsing.columns import COLUMNS, FieldRow
from edge_agent.sensor.parsing.dns import (
    DNS_PORT,
    LLMNR_PORT,
    MDNS_PORT,
    is_question_malformed,
    parse_dns,
    track_dns_transaction,
)
from edge_agent.sensor.parsing.http import HTTPS_PORT, SSDP_PORT, parse_http
from edge_agent.sensor.parsing.identification import (
    EARLY_PAYLOAD_COUNT,
    get_sender_role,
    identify_payload,
    set_sender_role,
)
from edge_agent.sensor.parsing.modbus import MODBUS_PORT, parse_modbus
from edge_agent.sensor.parsing.mqtt import MQTT_PORT, parse_mqtt
from edge_agent.sensor.parsing.payload_shape import count_printable_bytes, measure_payload
from edge_agent.sensor.parsing.state import ParserState
from models.kernels.decorators import compile_helper, compile_inline

_UNKNOWN, _HTTP, _MQTT, _DNS, _MDNS, _LLMNR, _MODBUS, _SSDP, _TELNET, _IMAP, _SMTP = (
    AppProtocol[name].value
    for name in ("UNKNOWN", "HTTP", "MQTT", "DNS", "MDNS", "LLMNR", "MODBUS", "SSDP", "TELNET", "IMAP", "SMTP")
)
_CLIENT, _SERVER = SenderRole.CLIENT.value, SenderRole.SERVER.value
_PASSWORD_LINE_PROTOCOLS = tuple(AppProtocol[name].value for name in ("FTP", "POP3", "REDIS", "IMAP", "SMTP"))
_ANALYZED_NAMES = ("HTTP", "TELNET", "DNS", "MDNS", "DHCP", "MODBUS", "S7COMM", "DNP3", "IEC104", "ETHERNET_IP")
_IS_ANALYZED = np.isin(np.arange(len(AppProtocol)), [AppProtocol[name] for name in _ANALYZED_NAMES])
_DNS_LENGTH_PREFIX_BYTES = 2  # over TCP
_MAX_PAYLOAD_COUNT, _TEXT_PREFIX_BYTES = 255, 8
_MQTT_PASSWORD_FLAG, _BARE_SMTP_AUTH_BYTES = 0x40, len("AUTH CRAM-MD5\r\n")
_METHOD_PREFIXES = tuple(int.from_bytes(prefix) for prefix in (b"G", b"GE", b"GET", b"P", b"PO", b"POS", b"POST"))


class Payload(NamedTuple):
    start: int
    end: int  # of the captured bytes
    length: int  # on the wire
    key: int  # of the conversation
    direction: int
    ports: tuple[int, int]  # source and destination
    is_tcp: bool


@compile_inline
def _get_service_port(ports: tuple[int, int]) -> int:
    """Return the lower of the two ports that belongs to a parsed protocol, or 0 if neither does."""
    for port in (min(ports[0], ports[1]), max(ports[0], ports[1])):
        if port in (DNS_PORT, HTTPS_PORT, MODBUS_PORT, MQTT_PORT, SSDP_PORT, MDNS_PORT, LLMNR_PORT):
            return port
    return 0


@compile_inline
def _select_parser(payload: Payload, session: StructuredRecord, service_port: int) -> int:
    """Return the conversation's protocol or, if that is unknown, the one that its port suggests."""
    if session["protocol"] != _UNKNOWN:
        return int(session["protocol"])
    if service_port == DNS_PORT or (not payload.is_tcp and service_port in (MDNS_PORT, LLMNR_PORT)):
        return _DNS
    if service_port == MODBUS_PORT:
        return _MODBUS
    return _MQTT if service_port == MQTT_PORT and payload.is_tcp else _UNKNOWN


@compile_helper
def _hash_credential(data: ByteArray, offset: int, end: int, protocol: int, row: FieldRow) -> int:
    """Return the hash of a login attempt's plain password, or 0 if it has none."""
    if protocol == _MQTT and int(row[COLUMNS.mqtt_conflags]) & _MQTT_PASSWORD_FLAG:
        for start in range(end - 1, offset + 2, -1):  # the password is the last length-prefixed field
            if read_u16(data, start - 2) == end - start:
                return hash_bytes(data, start, end) | 1
    if protocol not in _PASSWORD_LINE_PROTOCOLS or (protocol == _SMTP and end - offset <= _BARE_SMTP_AUTH_BYTES):
        return 0
    while protocol == _IMAP and offset < end and read_u8(data, offset) != ord(" "):
        offset += 1  # the tag
    return hash_bytes(data, offset, end) | 1


@compile_inline
def _is_text(data: ByteArray, payload: Payload) -> bool:
    prefix_length = min(payload.end - payload.start, _TEXT_PREFIX_BYTES)
    return count_printable_bytes(data, payload.start, payload.start + prefix_length) > prefix_length - 2


@compile_inline
def describe_payload(
    data: ByteArray,
    payload: Payload,
    session: StructuredRecord,
    state: ParserState,
    row: FieldRow,
    details: StructuredRecord,
    message: StructuredRecord,
) -> bool:
    """Count a payload that has been parsed, and complete `message`. Return whether it needs content analysis."""
    protocol, counts, direction = session["protocol"], session["payload_counts"], payload.direction
    if protocol == _MODBUS:  # A write and its response are identical, so only the ports are left to compare.
        set_sender_role(session, direction, _SERVER if payload.ports[0] < payload.ports[1] else _CLIENT)
    if counts[direction] < SHAPE_PAYLOAD_COUNT:
        measure_payload(data, payload.start, payload.end, protocol, state.byte_counts, details)
    if row[COLUMNS.app_login] == LoginEvent.ATTEMPT.value:
        details["credential_hash"] = _hash_credential(data, payload.start, payload.end, protocol, row)
    message["key"], message["is_tcp"], message["role"] = (
        payload.key,
        payload.is_tcp,
        get_sender_role(session, direction),
    )
    message["is_first"], message["is_two_way"] = counts[0] + counts[1] == 0, counts[1 - direction] != 0
    counts[direction] = min(counts[direction] + 1, _MAX_PAYLOAD_COUNT)
    if message["protocol"] == _UNKNOWN:
        return (
            payload.is_tcp
            and protocol == _UNKNOWN
            and counts[direction] <= EARLY_PAYLOAD_COUNT
            and _is_text(data, payload)
        )
    return bool(_IS_ANALYZED[message["protocol"]])


@compile_inline
def identify_session(data: ByteArray, payload: Payload, session: StructuredRecord, row: FieldRow) -> None:
    start, end, length, _, direction, ports, is_tcp = payload
    row[COLUMNS.app_login] = identify_payload(data, start, end, length, is_tcp, ports, session, direction)


@compile_inline
def parse_tcp_payload(
    data: ByteArray,
    payload: Payload,
    seq: int,
    connection: StructuredRecord,
    state: ParserState,
    row: FieldRow,
    dns_name: ByteArray,
    message: StructuredRecord,
) -> None:
    """Fill the application fields, and the protocol and offsets of `message`."""
    session, direction, end = connection["session"], payload.direction, payload.end
    service_port = _get_service_port(payload.ports)
    protocol = _select_parser(payload, session, service_port)
    message_end = offset = payload.start + transport.count_continuation_bytes(connection, direction, seq)
    if protocol == _MQTT:
        message_end = parse_mqtt(data, offset, end, row, state.spans, connection)
        if message_end == end and row[COLUMNS.mqtt_msgtype]:
            session["protocol"] = _MQTT
    elif protocol == _MODBUS:
        message_end = parse_modbus(data, offset, end, row)
    elif protocol == _DNS and offset + _DNS_LENGTH_PREFIX_BYTES <= end:
        length, offset = read_u16(data, offset), offset + _DNS_LENGTH_PREFIX_BYTES
        message_end = offset + length
        end = min(message_end, end)
        parse_dns(data, offset, end, service_port, row, dns_name, state.label_starts)
        row[COLUMNS.dns_response_len] = length * row[COLUMNS.dns_flags_response]
    elif parse_http(data, offset, end, row, state.spans):
        row[COLUMNS.http_tls_port] = service_port == HTTPS_PORT
        if protocol in (_UNKNOWN, _TELNET):  # Telnet may have been inferred from the port
            session["protocol"] = protocol = _HTTP
            set_sender_role(session, direction, _SERVER if row[COLUMNS.http_response] else _CLIENT)
    elif protocol == _UNKNOWN and _is_method_prefix(data, payload, session):
        session["protocol"] = protocol = _HTTP
    if message_end > payload.start + payload.length:
        transport.set_next_message_sequence(connection, direction, seq + message_end - payload.start)
    message["protocol"], message["start"], message["end"], message["seq"] = protocol, min(offset, end), end, seq


@compile_inline
def _is_method_prefix(data: ByteArray, payload: Payload, session: StructuredRecord) -> bool:
    """Return whether a client's first payload is the start of GET or POST, split to evade inspection."""
    if payload.length > len("POST") or session["payload_counts"][0] + session["payload_counts"][1]:
        return False
    prefix = 0
    for offset in range(payload.start, payload.end):
        prefix = prefix << 8 | read_u8(data, offset)
    return prefix in _METHOD_PREFIXES


@compile_inline
def parse_udp_payload(
    data: ByteArray,
    payload: Payload,
    session: StructuredRecord,
    timestamp_ns: int,
    is_quoted: bool,
    state: ParserState,
    row: FieldRow,
    dns_name: ByteArray,
    details: StructuredRecord,
    message: StructuredRecord,
) -> None:
    """Fill the application fields, and the protocol and offsets of `message`."""
    offset, end, service_port = payload.start, payload.end, _get_service_port(payload.ports)
    protocol = _select_parser(payload, session, service_port)
    if protocol in (_DNS, _MDNS, _LLMNR):
        has_header = parse_dns(data, offset, end, service_port, row, dns_name, state.label_starts)
        if has_header and not is_quoted:
            frame_number = state.counters[transport.FRAME_COUNTER]
            track_dns_transaction(data, offset, state.dns, payload.key, frame_number, timestamp_ns, row)
            row[COLUMNS.dns_response_len] = payload.length * row[COLUMNS.dns_flags_response]
        if not is_quoted and (not has_header or is_question_malformed(data, offset, row)):
            details["reject_reason"], protocol = RejectReason.MALFORMED_DNS.value, _UNKNOWN
    elif protocol == _SSDP or service_port == SSDP_PORT:
        parse_http(data, offset, end, row, state.spans)
    elif protocol == _MODBUS:
        parse_modbus(data, offset, end, row)
    message["protocol"], message["start"], message["end"] = protocol, offset, end
