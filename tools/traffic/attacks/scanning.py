"""Port scans, host sweeps and service enumeration."""

from collections.abc import Iterator, Sequence

from edge_agent.sensor.protocols import TCP_ACK, TCP_FIN, TCP_PSH, TCP_RST, TCP_SYN, TCP_URG
from tools.traffic import headers, messages
from tools.traffic.attacks.pacing import generate_paced_times
from tools.traffic.builder import TcpConnection, TrafficBuilder
from tools.traffic.headers import Host
from tools.traffic.protocols import http

_COMMON_PORTS = (
    *(21, 22, 23, 25, 53, 80, 81, 88, 102, 110, 111, 113, 135, 139, 143, 199, 389, 443, 445, 465, 502, 548, 554, 587),
    *(631, 993, 995, 1025, 1433, 1720, 1723, 1883, 2049, 3306, 3389, 5060, 5432, 5900, 8000, 8080, 8443, 8888, 9100),
)
_PROBED_NAMES = (
    *("admin", "backup", "config", "test", "phpmyadmin", "manager/html", ".git/HEAD", ".env", "wp-login", "old"),
    *("server-status", "cgi-bin/status", "console", "db", "setup", "install", "phpinfo", "login", ".htaccess", "tmp"),
)
# The shortest valid request body of each function that does not take an address and a quantity.
_MODBUS_PROBE_BODIES = {
    **dict.fromkeys((7, 11, 12, 17), ""),
    15: "000000010100",
    16: "00000001020000",
    20: "0706000100000001",
    21: "09060001000000010000",
    22: "0000ffff0000",
    23: "0000000100000001020000",
    24: "0000",
    43: "0e0100",
}
_SCANNER_AGENTS = ("Mozilla/5.00 (Nikto/2.1.6)", "gobuster/3.6", "Mozilla/5.0 (compatible; Nmap Scripting Engine)")
_FINGERPRINT_OPTIONS = bytes.fromhex("03030a0102040109080affffffff000000000402")


def _generate_port_probes(builder: TrafficBuilder, min_rate: float, max_rate: float) -> Iterator[tuple[float, int]]:
    ports = builder.rng.sample(range(1, 10000), builder.sample_count(100, 2000))
    return zip(generate_paced_times(builder, min_rate, max_rate, len(ports)), ports, strict=False)


def _add_port_scan(
    builder: TrafficBuilder, attacker: Host, target: Host, flags: int, completes_handshake: bool = False
) -> None:
    is_filtered = builder.sample_bernoulli(0.5)
    open_fraction = builder.sample_log_uniform(0.002, 0.1)
    round_trip_seconds = builder.sample_round_trip_time(target)
    attempt_count = builder.rng.choice((1, 2)) if is_filtered else 1
    retries_from_new_port = builder.sample_bernoulli(0.5)
    for time, port in _generate_port_probes(builder, 1, 20000):
        connection = TcpConnection(builder, time, attacker, target, port, round_trip_seconds)
        if flags == TCP_SYN and builder.sample_bernoulli(open_fraction):
            if completes_handshake:
                connection.perform_handshake().close()
            else:
                connection.attempt_connection(TCP_SYN | TCP_ACK).send_segment(0, TCP_RST)
            continue
        response_flags = 0 if is_filtered else TCP_RST | TCP_ACK
        connection.attempt_connection(response_flags, flags, 1 if retries_from_new_port else attempt_count)
        if retries_from_new_port and attempt_count > 1:
            TcpConnection(builder, time + 1, attacker, target, port).attempt_connection(flags=flags)


def add_syn_scan(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    _add_port_scan(builder, attacker, target, TCP_SYN)


def add_connect_scan(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    _add_port_scan(builder, attacker, target, TCP_SYN, completes_handshake=True)


def add_stealth_scan(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    flags = builder.rng.choice((0, TCP_FIN, TCP_FIN | TCP_PSH | TCP_URG, TCP_ACK, TCP_FIN | TCP_ACK))
    _add_port_scan(builder, attacker, target, flags)


def add_udp_scan(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    unreachable_fraction, payload_bytes = builder.rng.random(), builder.rng.choice((0, 0, 8, 40))
    for time, port in _generate_port_probes(builder, 2, 5000):
        frame = headers.build_udp_frame(attacker, target, (builder.allocate_port(), port), bytes(payload_bytes))
        builder.add_frame(time, frame)
        if builder.sample_bernoulli(unreachable_fraction):
            builder.add_port_unreachable(time + 0.001, target, attacker, frame)


def _generate_sweep_hosts(builder: TrafficBuilder, target: Host) -> Iterator[tuple[float, Host, bool]]:
    """Yield a time, a host in the target's /16 network, and whether that host is active."""
    active_fraction, host_count = builder.sample_log_uniform(0.01, 0.3), builder.rng.choice((254, 254, 1000))
    for index, time in enumerate(generate_paced_times(builder, 2, 5000, host_count)):
        address = target.address[:-2] + (0x8001 + index).to_bytes(2)
        yield time, Host(address, b"\x02\x00" + address[-4:]), builder.sample_bernoulli(active_fraction)


def add_ping_sweep(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    for time, host, is_active in _generate_sweep_hosts(builder, target):
        builder.add_ping(time, attacker, host, 0.002 if is_active else None)


def add_arp_sweep(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    attempt_count = builder.rng.randint(1, 3)
    for time, host, is_active in _generate_sweep_hosts(builder, target):
        for attempt in range(1 if is_active else attempt_count):
            builder.add_arp_exchange(time + attempt, attacker, host, is_active)


def add_service_sweep(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    """Probe up to 3 ports on every host, as a worm does."""
    ports = builder.rng.sample((22, 23, 80, 445, 502, 1883), builder.sample_count(1, 3))
    uses_udp = builder.sample_bernoulli(0.2)
    for time, host, is_active in _generate_sweep_hosts(builder, target):
        if uses_udp:
            request = bytes(builder.sample_count(4, 100))
            builder.add_udp_exchange(time, attacker, host, 5683, request, bytes(40) if is_active else None)
            continue
        for port in ports:
            connection = TcpConnection(builder, time, attacker, host, port)
            connection.attempt_connection(is_active * builder.rng.choice((TCP_RST | TCP_ACK, TCP_SYN | TCP_ACK)))


def add_port_checks(builder: TrafficBuilder, monitor: Host, target: Host) -> None:
    """Add benign traffic that resembles a scan: `monitor` checks 30 open and closed ports every 10 seconds."""
    for start in builder.generate_times(10, 1000, 0):
        for index in range(30):
            connection = TcpConnection(builder, start + index * 0.05, monitor, target, 8000 + index, 0.001)
            if index % 3:
                connection.attempt_connection(TCP_RST | TCP_ACK)
            else:
                connection.perform_handshake().close()


def _sample_ports(builder: TrafficBuilder, port_count: int) -> list[int]:
    """Return common ports first, a consecutive range, or random ports. The held-out variant has only high ports."""
    rng = builder.rng
    match builder.choose_variant(("common", "common", "consecutive", "random"), ("high",)):
        case "common":
            ports = rng.sample(_COMMON_PORTS, len(_COMMON_PORTS)) + rng.sample(range(1, 10000), port_count)
            return list(dict.fromkeys(ports))[:port_count]
        case "consecutive":
            first_port = builder.sample_count(1, 9000)
            return list(range(first_port, first_port + port_count))
        case order:
            return rng.sample(range(40000, 65536) if order == "high" else range(1, 30000), port_count)


def _add_probes(builder: TrafficBuilder, attacker: Host, probes: Sequence[tuple[float, Host, int]], flags: int) -> None:
    """Add a TCP probe for each time, host and port. Raw-socket scanners keep one source port."""
    client_port = builder.allocate_port() * builder.sample_bernoulli(0.6)
    response_fraction, open_fraction = builder.rng.choice((0, 0.1, 1, 1)), builder.sample_log_uniform(0.01, 0.2)
    if len({host for _, host, _ in probes}) > 1:
        response_fraction = builder.sample_log_uniform(0.01, 0.4)
    for time, host, port in probes:
        connection = TcpConnection(builder, time, attacker, host, port, client_port=client_port)
        if flags == TCP_SYN and builder.sample_bernoulli(open_fraction * (response_fraction or 0.3)):
            if client_port:
                connection.attempt_connection(TCP_SYN | TCP_ACK).send_segment(0, TCP_RST)
            else:
                connection.perform_handshake().close()
        else:
            reset_flags = TCP_RST if flags & TCP_ACK else TCP_RST | TCP_ACK
            connection.attempt_connection(reset_flags * builder.sample_bernoulli(response_fraction), flags)


def _add_timed_scan(
    builder: TrafficBuilder, attacker: Host, target: Host, period_seconds: float, port_count: int
) -> None:
    schedule = zip(
        builder.generate_times(period_seconds, port_count, 0), _sample_ports(builder, port_count), strict=False
    )
    flags = builder.rng.choice((*[TCP_SYN] * 8, TCP_ACK, TCP_FIN))
    _add_probes(builder, attacker, [(time, target, port) for time, port in schedule], flags)


def add_slow_scan(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    _add_timed_scan(builder, attacker, target, builder.sample_log_uniform(5, 30), builder.sample_count(30, 180))


def add_burst_scan(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    port_count = builder.sample_count(15, 100)
    _add_timed_scan(builder, attacker, target, builder.sample_log_uniform(0.002, 0.8) / port_count, port_count)


def _generate_subnet_hosts(builder: TrafficBuilder, target: Host) -> Iterator[tuple[float, Host]]:
    """Yield a time for each of 64 to 512 addresses near `target`, in ascending or random order."""
    host_count, first_address = builder.rng.choice((64, 128, 254, 254, 512)), int.from_bytes(target.address) & ~255
    offsets = range(1, host_count + 1)
    order = builder.rng.sample(offsets, host_count) if builder.sample_bernoulli(0.4) else offsets
    times = builder.generate_times(1 / builder.sample_variant((2, 5000), (0.8, 1.5)), host_count, 0)
    for time, offset in zip(times, order, strict=False):
        address = (first_address + offset).to_bytes(len(target.address))
        yield time, Host(address, b"\x02\x00" + address[-4:])


def add_tcp_sweep(builder: TrafficBuilder, attacker: Host, target: Host, flags: int) -> None:
    ports = builder.rng.sample([port for port in _COMMON_PORTS if port != 23], builder.sample_count(1, 3))
    probes = [(time, host, port) for time, host in _generate_subnet_hosts(builder, target) for port in ports]
    _add_probes(builder, attacker, probes, flags)


def add_icmp_sweep(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    """Send echo, timestamp or address mask requests to a subnet."""
    request_types = (8,) if target.is_ipv6 else builder.rng.choice(((8,), (8,), (13,), (8, 13), (17,)))
    active_fraction, payload_bytes = builder.sample_log_uniform(0.01, 0.3), builder.rng.choice((0, 0, 8, 32, 56))
    for time, host in _generate_subnet_hosts(builder, target):
        is_active = builder.sample_bernoulli(active_fraction)
        for request_type in request_types:
            if request_type == 8:
                builder.add_ping(time, attacker, host, 0.002 if is_active else None, payload_bytes)
                continue
            body = builder.rng.randbytes(4) + bytes(12 if request_type == 13 else 4)
            builder.add_frame(time, headers.build_icmp_frame(attacker, host, request_type, 0, body))
            if is_active:
                reply = headers.build_icmp_frame(host, attacker, request_type + 1, 0, body)
                builder.add_response_frame(time + 0.002, reply)


def add_arp_scan(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    active_fraction, retry_seconds = builder.sample_log_uniform(0.01, 0.3), builder.sample_log_uniform(0.1, 3)
    attempt_count = builder.rng.randint(1, 2)
    for time, host in _generate_subnet_hosts(builder, target):
        is_active = builder.sample_bernoulli(active_fraction)
        for attempt in range(1 if is_active else attempt_count):
            builder.add_arp_exchange(time + attempt * retry_seconds, attacker, host, is_active)


def add_protocol_scan(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    """Send an empty IP packet for each protocol number, and valid headers for ICMP, TCP and UDP."""
    protocols, unreachable_fraction = builder.rng.sample(range(256), 256), builder.rng.choice((0, 0.05, 1))
    times = builder.generate_times(1 / builder.sample_variant((2, 3000), (0.8, 1.5)), 256, 0)
    for time, protocol in zip(times, protocols, strict=False):
        if protocol == 1:
            builder.add_ping(time, attacker, target, 0.001, 0)
        elif protocol == 6:
            TcpConnection(builder, time, attacker, target, 80).attempt_connection(TCP_RST, TCP_ACK)
        elif protocol == 17:
            builder.add_udp_exchange(time, attacker, target, 40125, b"", None)
        else:
            frame = headers.build_raw_ip_frame(attacker, target, protocol, b"")
            builder.add_frame(time, frame)
            if builder.sample_bernoulli(unreachable_fraction):
                reply = headers.build_icmp_frame(target, attacker, 3, 2, bytes(4) + frame[14:])
                builder.add_response_frame(time + 0.001, reply)


def add_os_fingerprinting(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    """Add the probe sequence that Nmap documents for OS detection, sometimes after a short port scan."""
    rng, time = builder.rng, 0.0
    if builder.sample_bernoulli(0.4):
        add_burst_scan(builder, attacker, target)
        time = 1.0
    open_port, closed_port = builder.choose_variant(_COMMON_PORTS, (49153, 62078)), rng.choice((1, 7, 30001))
    accepted, reset = TCP_SYN | TCP_ACK, TCP_RST | TCP_ACK
    probes = (
        *((open_port, TCP_SYN, window, accepted) for window in (1, 63, 4, 4, 16, 512)),
        (open_port, TCP_SYN | 0xC0, 3, accepted),
        (open_port, 0, 128, 0),
        (open_port, TCP_SYN | TCP_FIN | TCP_URG | TCP_PSH, 256, 0),
        (open_port, TCP_ACK, 1024, TCP_RST),
        (closed_port, TCP_SYN, 31337, reset),
        (closed_port, TCP_ACK, 32768, TCP_RST),
        (closed_port, TCP_FIN | TCP_PSH | TCP_URG, 65535, reset),
    )
    for _ in range(rng.randint(1, 5)):
        for port, flags, window, response_flags in probes:
            ports, seq = (builder.allocate_port(), port), rng.getrandbits(32)
            frame = headers.build_tcp_frame(attacker, target, ports, flags, seq, 1, b"", _FINGERPRINT_OPTIONS, window)
            for attempt in range(1 if response_flags else 3):
                builder.add_frame(time + attempt * 0.2, frame)
            if response_flags:
                reply = headers.build_tcp_frame(target, attacker, ports[::-1], response_flags, 0, seq + 1)
                builder.add_response_frame(time + 0.001, reply)
            if response_flags == accepted:
                builder.add_frame(time + 0.0011, headers.build_tcp_frame(attacker, target, ports, TCP_RST, seq + 1, 0))
            time += 0.1 if flags == TCP_SYN else 0.025
        for payload_bytes in (120, 150):
            builder.add_ping(time, attacker, target, 0.001, payload_bytes)
        frame = headers.build_udp_frame(
            attacker, target, (builder.allocate_port(), rng.randint(30000, 45000)), b"C" * 300
        )
        builder.add_frame(time, frame)
        builder.add_port_unreachable(time + 0.001, target, attacker, frame)
        time += rng.uniform(1, 3)


def add_web_scan(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    """Request a word list of paths, nearly all of which are missing."""
    rng, client = builder.rng, http.HttpClient(builder, attacker, target)
    client.sample_tool_agent(_SCANNER_AGENTS)
    method, missing_status = rng.choice(("GET", "GET", "GET", "HEAD")), rng.choice((404, 404, 404, 404, 403))
    extensions = rng.choice((("",), ("", "/"), ("", ".php", ".bak", ".txt", ".cgi", ".asp", ".zip")))
    for time in builder.generate_times(builder.sample_log_uniform(0.002, 1), builder.sample_count(60, 500), 0):
        name = rng.choice(_PROBED_NAMES) if builder.sample_bernoulli(0.2) else builder.sample_word(2, 12)
        status_code = missing_status if builder.sample_bernoulli(0.93) else rng.choice((200, 301, 401, 403, 500))
        client.send_request(time, f"/{name}{rng.choice(extensions)}", status_code, method=method, response_bytes=270)


def add_modbus_enumeration(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    """Try consecutive unit ids or function codes."""
    rng, port = builder.rng, builder.choose_variant((502, 502, 502, 5020), (1502, 10502))
    enumerates_units, reconnects = builder.sample_bernoulli(0.55), builder.sample_bernoulli(0.4)
    unit_probe = rng.choice((b"\x11", b"\x2b\x0e\x01\x00", b"\x03\x00\x00\x00\x01", b"\x04\x00\x01\x00\x01"))
    is_silent = enumerates_units and builder.sample_bernoulli(0.3)
    probe_count = builder.sample_count(30, 247 if enumerates_units else 127)
    connection = None
    for index, time in enumerate(builder.generate_times(builder.sample_log_uniform(0.003, 2), probe_count, 0), 1):
        connection = connection or builder.open_connection(time, attacker, target, port)
        connection.time = max(connection.time, time)
        unit_id, pdu = (
            (index, unit_probe)
            if enumerates_units
            else (1, bytes([index]) + bytes.fromhex(_MODBUS_PROBE_BODIES.get(index, "00000001")))
        )
        connection.send_payload(0, messages.build_modbus_message(index, unit_id, pdu), acknowledged=is_silent)
        if not is_silent:
            exception = bytes([pdu[0] | 0x80, 11 if enumerates_units else 1])
            response = pdu[:1] + b"\x02\x00\x07" if unit_id == 1 and pdu[0] in (3, 4) else exception
            connection.time += 0.002
            connection.send_payload(1, messages.build_modbus_message(index, unit_id, response))
        if reconnects:
            connection.close()
            connection = None
