"""Builders of well-formed application-layer messages."""

import struct

MQTT_PINGREQ, MQTT_PINGRESP, MQTT_DISCONNECT = b"\xc0\x00", b"\xd0\x00", b"\xe0\x00"


def build_mqtt_packet(header_byte: int, body: bytes) -> bytes:
    """Return an MQTT control packet. `body` must be shorter than 16 KiB."""
    length = len(body)
    return bytes([header_byte, length] if length < 128 else [header_byte, length & 127 | 128, length >> 7]) + body


def build_mqtt_connect(client_id: str, keep_alive_seconds: int, password: str = "") -> bytes:
    credentials = _encode_length_prefixed("device") + _encode_length_prefixed(password) if password else b""
    options = struct.pack(">BBH", 4, 0xC2 if password else 2, keep_alive_seconds)
    body = _encode_length_prefixed("MQTT") + options + _encode_length_prefixed(client_id) + credentials
    return build_mqtt_packet(0x10, body)


def build_mqtt_connack(return_code: int = 0) -> bytes:
    return build_mqtt_packet(0x20, bytes([0, return_code]))


def build_mqtt_subscribe(topic: str) -> bytes:
    return build_mqtt_packet(0x82, b"\x00\x01" + _encode_length_prefixed(topic) + b"\x00")


def build_mqtt_publish(topic: str, payload_bytes: int, qos: int) -> bytes:
    return build_mqtt_packet(0x30 | qos << 1, _encode_length_prefixed(topic) + b"\x00\x02" * qos + b"7" * payload_bytes)


def build_modbus_exchange(transaction_id: int, function_code: int, quantity: int) -> tuple[bytes, bytes]:
    """Return a request for `quantity` registers or coils, and its response."""
    address_range = struct.pack(">HH", 0, quantity)
    byte_count = (quantity + 7) // 8 if function_code in (1, 2, 15) else 2 * quantity
    values = bytes([byte_count]) + bytes(byte_count)
    bodies = (
        (address_range, values)
        if function_code <= 4
        else (address_range, address_range)
        if function_code <= 6
        else (address_range + values, address_range)
    )
    request, response = (
        struct.pack(">HHHBB", transaction_id & 0xFFFF, 0, len(body) + 2, 1, function_code) + body for body in bodies
    )
    return request, response


def build_modbus_message(transaction_id: int, unit_id: int, pdu: bytes) -> bytes:
    return struct.pack(">HHHB", transaction_id & 0xFFFF, 0, len(pdu) + 1, unit_id) + pdu


def build_http_request(method: str, path: str, body_bytes: int = 0) -> bytes:
    length_header = f"Content-Length: {body_bytes}\r\n" if body_bytes else ""
    return f"{method} {path} HTTP/1.1\r\nHost: site.example\r\n{length_header}\r\n".encode() + b"a" * body_bytes


def build_http_response(status_code: int, body_bytes: int) -> bytes:
    return f"HTTP/1.1 {status_code} Status\r\nContent-Length: {body_bytes}\r\n\r\n".encode() + b"a" * body_bytes


def build_dns_exchange(
    transaction_id: int, name: str, query_type: int, answer: bytes = b"", response_code: int = 0
) -> tuple[bytes, bytes]:
    """Return a query for `name`, and its response."""
    labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
    question = labels + struct.pack(">BHH", 0, query_type, 1)
    record = struct.pack(">HHHIH", 0xC00C, query_type, 1, 60, len(answer)) + answer if answer else b""
    return (
        struct.pack(">6H", transaction_id, 0x0100, 1, 0, 0, 0) + question,
        struct.pack(">6H", transaction_id, 0x8180 | response_code, 1, bool(answer), 0, 0) + question + record,
    )


def build_dns_txt_data(text_length: int) -> bytes:
    """Return the RDATA of a TXT record. `text_length` must be at most 255."""
    return bytes([text_length]) + b"t" * text_length


def build_tls_record(payload_bytes: int) -> bytes:
    return struct.pack(">BHH", 23, 0x0303, payload_bytes) + bytes(payload_bytes)


def _encode_length_prefixed(text: str) -> bytes:
    return len(text).to_bytes(2) + text.encode()
