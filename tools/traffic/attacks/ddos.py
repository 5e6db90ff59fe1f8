"""Floods, reflection and connection exhaustion."""

from collections.abc import Iterator
from dataclasses import replace

from edge_agent.sensor.protocols import TCP_ACK, TCP_FIN, TCP_PSH, TCP_RST, TCP_SYN
from tools.traffic import headers, messages
from tools.traffic.attacks.pacing import generate_paced_times
from tools.traffic.builder import TcpConnection, TrafficBuilder
from tools.traffic.headers import Host
from tools.traffic.protocols import dns, logins, services


def _generate_flood_sources(builder: TrafficBuilder, attacker: Host, is_spoofed: bool) -> Iterator[tuple[float, Host]]:
    """Yield each packet's time and source. A spoofed flood has random sources, or a botnet of up to 500."""
    bot_count = builder.sample_count(20, 500) * builder.sample_bernoulli(0.25)
    bots = [builder.sample_remote_host(attacker.is_ipv6) for _ in range(bot_count)]
    for time in generate_paced_times(builder, 200 if is_spoofed else 1500, 200000, builder.sample_count(2000, 6000)):
        source = attacker
        if is_spoofed:
            source = builder.rng.choice(bots) if bots else builder.sample_remote_host(attacker.is_ipv6)
        yield time, replace(source, mac=attacker.mac)


def _add_tcp_flood(builder: TrafficBuilder, attacker: Host, target: Host, is_spoofed: bool, flags: int) -> None:
    port = builder.rng.choice((22, 80, 443, 502, 1883, 8080))
    round_trip_seconds = builder.sample_log_uniform(0.0001, 0.01)
    responses = (0, TCP_RST | TCP_ACK, TCP_SYN | TCP_ACK) if flags == TCP_SYN else (0, TCP_RST)
    response_flags = builder.rng.choice(responses) * (not flags & TCP_RST)
    for time, source in _generate_flood_sources(builder, attacker, is_spoofed):
        TcpConnection(builder, time, source, target, port, round_trip_seconds).attempt_connection(response_flags, flags)


def add_syn_flood(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    _add_tcp_flood(builder, attacker, target, False, TCP_SYN)


def add_spoofed_syn_flood(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    _add_tcp_flood(builder, attacker, target, True, TCP_SYN)


def add_ack_flood(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    flags = builder.rng.choice((TCP_ACK, TCP_ACK, TCP_ACK | TCP_PSH, TCP_SYN | TCP_ACK, TCP_RST, TCP_FIN | TCP_ACK))
    _add_tcp_flood(builder, attacker, target, builder.sample_bernoulli(0.6), flags)


def add_udp_flood(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    source_port = builder.allocate_port() * builder.sample_bernoulli(0.4)
    port = builder.allocate_port()
    payload_bytes = builder.sample_count(1, 1472) * builder.sample_bernoulli(0.7)
    for time, source in _generate_flood_sources(builder, attacker, builder.sample_bernoulli(0.5)):
        ports = (source_port or builder.allocate_port(), port)
        payload = bytes(payload_bytes or builder.sample_count(1, 1472))
        builder.add_frame(time, headers.build_udp_frame(source, target, ports, payload))


def add_dns_reflection(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    name, txt_data = builder.sample_word(3, 20) + ".example", messages.build_dns_txt_data(builder.sample_count(50, 255))
    _, response = messages.build_dns_exchange(1, name, 16, txt_data)
    for time in generate_paced_times(builder, 1500, 100000, 4000):
        reflector = builder.sample_remote_host(target.is_ipv6)
        builder.add_frame(time, headers.build_udp_frame(reflector, target, (53, builder.allocate_port()), response))


def add_ping_flood(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    round_trip_seconds, payload_bytes = 0.0002 if builder.sample_bernoulli(0.6) else None, builder.sample_count(1, 1400)
    for time, source in _generate_flood_sources(builder, attacker, builder.sample_bernoulli(0.4)):
        builder.add_ping(time, source, target, round_trip_seconds, payload_bytes)


def add_http_flood(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    request = messages.build_http_request("GET", "/" + builder.sample_word(0, 200))
    round_trip_seconds = builder.sample_log_uniform(0.0001, 0.02)
    for time in generate_paced_times(builder, 150, 5000, 1000):
        connection = TcpConnection(builder, time, attacker, target, 80, round_trip_seconds).perform_handshake()
        connection.exchange_messages(request, messages.build_http_response(200, 100)).close()


def add_slow_connections(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    """Exhaust the server's connections, and keep each one open with minimal traffic."""
    port, round_trip_seconds = builder.rng.choice((80, 443, 1883, 1883)), builder.sample_log_uniform(0.00005, 0.1)
    for time in generate_paced_times(builder, 10, 20000, builder.sample_count(500, 2000)):
        connection = TcpConnection(builder, time, attacker, target, port, round_trip_seconds).perform_handshake()
        if port == 1883:
            connect = messages.build_mqtt_connect(builder.sample_word(1, 23), builder.rng.choice((60, 600, 65535)))
            connection.exchange_messages(connect, messages.build_mqtt_connack())
        elif port == 80:
            connection.send_payload(0, messages.build_http_request("GET", "/")[:-2])


def _build_reflected_payload(builder: TrafficBuilder, port: int) -> bytes:
    """Return a large response of the UDP service on `port`."""
    match port:
        case 53:
            record_type = builder.rng.choice((dns.TXT, dns.DNSKEY))
            records = [dns.sample_record(builder, record_type, 260) for _ in range(builder.rng.randint(2, 14))]
            return dns.build_exchange(1, dns.sample_domain(builder), record_type, records)[1]
        case 123:
            return b"\xd7\x00\x03\x2a\x00\x06\x00\x48" + bytes(432)
        case 161:
            return services.build_snmp_exchange(1, builder.sample_count(300, 3000))[1]
        case 1900:
            return services.build_ssdp_message(builder, "HTTP/1.1 200 OK")
        case 11211:
            return b"\x00\x01\x00\x00\x00\x01\x00\x00" + b"STAT curr_items 1000\r\n" * 63
        case 3702:
            return b"<Envelope>" + b"<ProbeMatch>device</ProbeMatch>" * builder.rng.randint(20, 90) + b"</Envelope>"
        case 5683:
            return b"\x60\x45\x00\x01\xc1\x28\xff" + b"</sensors/value>;ct=0," * builder.rng.randint(10, 50)
        case 17 | 19:
            return (bytes(range(33, 105)) + b"\r\n") * builder.sample_count(4, 60)
        case _:
            return builder.rng.randbytes(builder.sample_count(100, 3000))


def _generate_reflectors(builder: TrafficBuilder, target: Host) -> Iterator[tuple[float, Host, int]]:
    """Yield each packet's time, its reflector and its destination port."""
    reflectors = [builder.sample_remote_host(target.is_ipv6) for _ in range(builder.sample_count(30, 2000))]
    fixed_port = builder.rng.choice((0, 0, 80, 443, builder.allocate_port()))
    for time in generate_paced_times(builder, 200, 100000, builder.sample_count(800, 3000)):
        yield time, builder.rng.choice(reflectors), fixed_port or builder.rng.randint(1024, 65535)


def add_udp_reflection(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    """Add the responses that `target` receives to requests that it never sent."""
    training_ports = (19, 53, 123, 161, 1900, 11211, 5683, *builder.rng.sample(range(20000, 32000), 3))
    port = builder.choose_variant(training_ports, (17, 3702, 10001))
    payloads = [_build_reflected_payload(builder, port) for _ in range(builder.sample_count(1, 6))]
    for time, reflector, target_port in _generate_reflectors(builder, target):
        builder.add_datagram(time, reflector, target, (port, target_port), builder.rng.choice(payloads))


def add_syn_ack_reflection(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    rng, reset_fraction = builder.rng, builder.rng.choice((0, 0.1, 0.3))
    ports = builder.choose_variant(((80,), (443,), (80, 443), (21, 22, 25, 80, 443)), ((179,), (7547, 5060)))
    for time, reflector, target_port in _generate_reflectors(builder, target):
        flags = TCP_ACK | (TCP_RST if builder.sample_bernoulli(reset_fraction) else TCP_SYN)
        port_pair = (rng.choice(ports), target_port)
        frame = headers.build_tcp_frame(reflector, target, port_pair, flags, rng.getrandbits(32), rng.getrandbits(32))
        builder.add_frame(time, frame)


def add_fragment_flood(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    """Add fragments of UDP or ICMP datagrams, most often of datagrams that never complete."""
    rng, fragment_bytes = builder.rng, builder.choose_variant((8, 64, 512, 1024, 1448, 0, 0), (24, 256, 800))
    payload = rng.randbytes((fragment_bytes or 1448) * builder.sample_count(2, 12))
    kept_fragments = rng.choice((slice(None), slice(1), slice(1, None), slice(-1), slice(1, 2)))
    is_icmp, is_spoofed, port = builder.sample_bernoulli(0.3), builder.sample_bernoulli(0.5), builder.allocate_port()
    frame_count = builder.sample_count(1500, 4000)
    for time in generate_paced_times(builder, 500, 50000, frame_count):
        source = replace(builder.sample_remote_host(target.is_ipv6), mac=attacker.mac) if is_spoofed else attacker
        if is_icmp:
            frame = headers.build_icmp_frame(source, target, 128 if target.is_ipv6 else 8, 0, payload)
        else:
            frame = headers.build_udp_frame(source, target, (builder.allocate_port(), port), payload)
        for fragment in headers.fragment_frame(frame, rng.getrandbits(16), fragment_bytes)[kept_fragments]:
            builder.add_frame(time, fragment)
        if len(builder.frames) >= frame_count:
            return


def add_mqtt_publish_flood(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    rng, port = builder.rng, builder.choose_variant((1883, 1883, 1883, 1884), (11883, 21883))
    connections = [
        builder.open_connection(0, attacker, target, port, 0.001) for _ in range(builder.sample_count(1, 50))
    ]
    for connection in connections:
        logins.add_mqtt_login(connection, [("", "")], True)
    qos, payload_bytes = rng.choice((0, 0, 1)), builder.sample_count(1, 4000)
    publish = messages.build_mqtt_publish(builder.sample_word(1, 40), payload_bytes, qos)
    # A sender that outruns the network coalesces small messages into one segment.
    batch_size = max(1, rng.choice((0, 0, 1400)) // len(publish))
    for index, time in enumerate(generate_paced_times(builder, 1000, 50000, builder.sample_count(2000, 4000))):
        connection = rng.choice(connections)
        connection.time = max(connection.time, time)
        connection.send_payload(0, publish * batch_size, acknowledged=not qos and index % 2 == 0)
        if qos:
            connection.send_payload(1, messages.build_mqtt_packet(0x40, b"\x00\x02") * batch_size, acknowledged=False)
