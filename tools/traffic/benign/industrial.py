"""Benign industrial protocols: polling with occasional writes, and controller broadcasts."""

import struct

from tools.traffic import messages
from tools.traffic.builder import TrafficBuilder
from tools.traffic.headers import BROADCAST_MAC, Host

type _Exchange = tuple[bytes, bytes]


def _build_s7_message(sequence: int, is_response: bool, parameters: bytes, data: bytes = b"") -> bytes:
    header = struct.pack(">BBHHHH", 0x32, 3 if is_response else 1, 0, sequence, len(parameters), len(data))
    body = b"\x02\xf0\x80" + header + bytes(2 * is_response) + parameters + data
    return struct.pack(">BxH", 3, len(body) + 4) + body


def _build_s7_exchange(sequence: int, is_write: bool, values: bytes) -> _Exchange:
    if not sequence:
        setup = bytes.fromhex("f0000001000101e0")
        return _build_s7_message(0, False, setup), _build_s7_message(0, True, setup)
    function = bytes([4 + is_write, 1])
    item = b"\x12\x0a\x10\x02" + struct.pack(">HHB3x", len(values), 1, 0x84)
    data = b"\x04" + (8 * len(values)).to_bytes(2) + values
    return (
        _build_s7_message(sequence, False, function + item, (b"\x00" + data) * is_write),
        _build_s7_message(sequence, True, function, b"\xff" + data * (not is_write)),
    )


def _append_dnp3_crc(block: bytes) -> bytes:
    crc = 0
    for byte in block:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0xA6BC * (crc & 1)
    return block + (crc ^ 0xFFFF).to_bytes(2, "little")


def _build_dnp3_message(sequence: int, is_response: bool, application_data: bytes) -> bytes:
    data = bytes([0xC0 | sequence % 64, 0xC0 | sequence % 16]) + application_data
    control_and_addresses = (0x44, 1, 10) if is_response else (0xC4, 10, 1)
    header = struct.pack("<2sBBHH", b"\x05\x64", len(data) + 5, *control_and_addresses)
    return b"".join(map(_append_dnp3_crc, (header, *(data[start : start + 16] for start in range(0, len(data), 16)))))


def _build_dnp3_exchange(sequence: int, is_write: bool, values: bytes) -> _Exchange:
    if is_write:
        output = b"\x29\x02\x17\x01\x00" + values[:2] + b"\x00"
        request, response = b"\x05" + output, output
    else:
        request, response = b"\x01\x3c\x01\x06", bytes([30, 4, 0, 0, len(values) // 2 - 1]) + values
    return _build_dnp3_message(sequence, False, request), _build_dnp3_message(
        sequence, True, b"\x81\x00\x00" + response
    )


def _build_iec104_exchange(sequence: int, is_write: bool, values: bytes) -> _Exchange:
    if not sequence:
        return b"\x68\x04\x07\x00\x00\x00", b"\x68\x04\x0b\x00\x00\x00"
    type_id, element = (45, bytes([1, 0, 0, values[0] & 1])) if is_write else (100, b"\x00\x00\x00\x14")
    request, response = (
        struct.pack(
            "<BBHHBBHH", 0x68, 14, 2 * sequence - 2, 2 * (sequence - 1 + is_response), type_id, 1, 6 + is_response, 1
        )
        + element
        for is_response in (0, 1)
    )
    return request, response


def _build_enip_exchange(sequence: int, is_write: bool, values: bytes) -> _Exchange:
    def encapsulate(command: int, data: bytes) -> bytes:
        return struct.pack("<HHI16x", command, len(data), bool(sequence)) + data

    if not sequence:
        return encapsulate(0x65, b"\x01\x00\x00\x00"), encapsulate(0x65, b"\x01\x00\x00\x00")
    service = 0x10 if is_write else 0x0E
    request, response = (
        encapsulate(0x6F, struct.pack("<IHHIHH", 0, 10, 2, 0, 0xB2, len(message)) + message)
        for message in (
            bytes([service]) + b"\x03\x20\x04\x24\x64\x30\x03" + values * is_write,
            bytes([service | 0x80, 0, 0, 0]) + values * (not is_write),
        )
    )
    return request, response


def add_controller_polling(builder: TrafficBuilder) -> None:
    """Add a master that polls controllers over S7comm, DNP3, IEC 104 or EtherNet/IP."""
    rng, master, device_count = builder.rng, builder.allocate_local_host(), builder.sample_count(1, 12)
    port, build_exchange = rng.choice(
        (
            (102, _build_s7_exchange),
            (20000, _build_dnp3_exchange),
            (2404, _build_iec104_exchange),
            (44818, _build_enip_exchange),
        )
    )
    period_seconds, write_fraction = builder.sample_log_uniform(0.01, 10), rng.choice((0, 0.02, 0.1, 0.5))
    for _ in range(device_count):
        connection = builder.open_connection(rng.random(), master, builder.allocate_local_host(), port)
        if port == 102:
            parameters = "00c0010ac1020100c2020102"
            request, confirmation = (
                bytes.fromhex(f"0300001611{header}{parameters}") for header in ("e000000001", "d000010001")
            )
            connection.exchange_messages(request, confirmation)
        value_bytes = 2 * builder.sample_count(1, 40)
        for sequence, time in enumerate(builder.generate_times(period_seconds, 400 // device_count, connection.time)):
            connection.time = max(connection.time, time)
            exchange = build_exchange(sequence, builder.sample_bernoulli(write_fraction), rng.randbytes(value_bytes))
            connection.exchange_messages(*exchange, acknowledged=builder.sample_bernoulli(0.5))


def add_modbus_gateway_polling(builder: TrafficBuilder) -> None:
    """Add cyclic polls of up to 24 units behind one gateway. Some units are offline or lack a register."""
    rng, port = builder.rng, builder.rng.choice((502, 502, 502, 503, 5020))
    connection = builder.open_connection(0, *builder.sample_host_pair(0), port)
    unit_count = builder.sample_count(1, 24)
    unit_ids = range(1, unit_count + 1) if builder.sample_bernoulli(0.6) else rng.sample(range(1, 248), unit_count)
    polls = [
        (unit_id, function_code, builder.sample_count(1, 60), rng.choice((2, 6, 11)) * builder.sample_bernoulli(0.15))
        for unit_id in unit_ids
        for function_code in rng.sample((1, 2, 3, 4), builder.sample_count(1, 3))
    ]
    for index, time in enumerate(builder.generate_times(builder.sample_log_uniform(0.01, 2), 500, 0)):
        unit_id, function_code, quantity, exception_code = polls[index % len(polls)]
        if builder.sample_bernoulli(0.03):
            function_code = rng.choice((5, 6, 15, 16))
        request, response = (message[7:] for message in messages.build_modbus_exchange(index, function_code, quantity))
        if exception_code:
            response = bytes([function_code | 0x80, exception_code])
        connection.time = max(connection.time, time)
        request, response = (messages.build_modbus_message(index, unit_id, pdu) for pdu in (request, response))
        connection.exchange_messages(request, response)


def add_controller_broadcasts(builder: TrafficBuilder) -> None:
    """Add UDP between a controller and a station, in which the port changes with each datagram."""
    rng, controller, station = builder.rng, builder.allocate_local_host(), builder.allocate_local_host()
    broadcast = rng.choice(
        (Host.from_address("255.255.255.255"), Host(controller.address[:3] + b"\xff", BROADCAST_MAC))
    )
    service_port, header, mode = (
        rng.randint(1025, 30000),
        rng.randbytes(6),
        rng.choice(("announce", "broadcast", "broadcast", "unicast")),
    )
    request_bytes, response_bytes = builder.sample_count(4, 120), builder.sample_count(4, 400)
    for time in builder.generate_times(builder.sample_log_uniform(0.005, 3), builder.sample_count(50, 600)):
        port, request = builder.allocate_port(), header + rng.randbytes(2) + bytes(request_bytes)
        if mode == "announce":
            builder.add_datagram(time, controller, broadcast, (port, service_port), request)
            continue
        builder.add_datagram(
            time, station, controller if mode == "unicast" else broadcast, (port, service_port), request
        )
        recipient = station if mode == "unicast" else broadcast
        builder.add_datagram(time + 0.002, controller, recipient, (service_port, port), header + bytes(response_bytes))
