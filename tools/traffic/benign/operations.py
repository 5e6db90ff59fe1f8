"""Benign monitoring, administration and cloud connections that resemble scans or guessing."""

from edge_agent.sensor.protocols import TCP_ACK, TCP_RST
from tools.traffic import messages
from tools.traffic.builder import TcpConnection, TrafficBuilder
from tools.traffic.protocols import dns, logins, services, tls


def add_monitoring(builder: TrafficBuilder) -> None:
    """Add repeated ping, SNMP and TCP checks of a fixed list of hosts, most of which are up."""
    rng, monitor, host_count = builder.rng, builder.allocate_local_host(), builder.sample_count(5, 120)
    ports = rng.sample((22, 80, 443, 445, 502, 1883, 3306, 3389, 8080, 9100), rng.randint(0, 4))
    period_seconds, stagger_seconds = rng.choice((10, 30, 60, 300)), builder.sample_log_uniform(0.001, 0.3)
    uses_snmp, down_fraction = builder.sample_bernoulli(0.5), rng.uniform(0, 0.15)
    max_check_count = int(min(max(600, builder.duration_seconds), 10_000))
    times = list(builder.generate_times(period_seconds, max(2, max_check_count // host_count // (len(ports) + 1))))
    for index in range(host_count):
        host, is_up = builder.allocate_local_host(), not builder.sample_bernoulli(down_fraction)
        closed_ports = [port for port in ports if builder.sample_bernoulli(0.1)]
        for time in (start + index * stagger_seconds for start in times):
            builder.add_arp_exchange(time, monitor, host, is_up)
            builder.add_ping(time + 0.01, monitor, host, 0.001 if is_up else None)
            if uses_snmp:
                request, response = services.build_snmp_exchange(rng.getrandbits(16), builder.sample_count(4, 900))
                builder.add_udp_exchange(time + 0.02, monitor, host, 161, request, response if is_up else None)
            for port in ports:
                connection = TcpConnection(builder, time + 0.03, monitor, host, port)
                if not is_up or port in closed_ports:
                    connection.attempt_connection((TCP_RST | TCP_ACK) * is_up)
                else:
                    connection.perform_handshake().send_payload(1, b"SSH-2.0-OpenSSH_9.6\r\n" * (port == 22)).close()


def add_scripted_ssh(builder: TrafficBuilder) -> None:
    """Add short SSH sessions that succeed, as configuration management and backups make."""
    client, port = (
        builder.allocate_local_host(),
        builder.rng.choice((22, 22, 22, 2222, builder.rng.randint(1024, 30000))),
    )
    server_count, period_seconds = builder.sample_count(1, 12), builder.sample_log_uniform(1, 60)
    for _ in range(server_count):
        server = builder.allocate_local_host()
        for time in builder.generate_times(period_seconds, 40 // server_count):
            connection = builder.open_connection(time, client, server, port)
            logins.add_ssh_login(connection, [("deploy", "")], True)
            connection.close()


def add_successful_logins(builder: TrafficBuilder) -> None:
    """Add repeated logins that succeed, the first of them after up to two mistyped passwords."""
    add_login, port, max_count = builder.rng.choice(
        (
            (logins.add_ssh_login, 22, 4),
            (logins.add_telnet_login, 23, 30),
            (logins.add_ftp_login, 21, 60),
            (logins.add_pop3_login, 110, 60),
            (logins.add_imap_login, 143, 60),
            (logins.add_smtp_login, 587, 60),
            (logins.add_vnc_login, 5900, 4),
            (logins.add_rdp_login, 3389, 4),
        )
    )
    hosts, failure_count = builder.sample_host_pair(0.3), builder.rng.randint(0, 2)
    password = builder.sample_word(6, 14)
    for index, time in enumerate(
        builder.generate_times(builder.sample_log_uniform(2, 60), failure_count + builder.sample_count(1, max_count))
    ):
        connection, succeeds = builder.open_connection(time, *hosts, port), index >= failure_count
        add_login(connection, [("admin", password if succeeds else builder.sample_word(6, 14))], succeeds)
        if port == 23 and succeeds:
            for command in builder.rng.sample(("enable", "show version", "uptime", "cat /proc/meminfo", "ls /tmp"), 3):
                connection.exchange_messages(
                    f"{command}\r\n".encode(), b"status: ok\r\n" * builder.sample_count(1, 60) + b"# "
                )
        connection.close()


def add_cloud_retries(builder: TrafficBuilder) -> None:
    """Add a device that retries a few dead addresses and fallback ports for the whole capture."""
    rng, device = builder.rng, builder.allocate_local_host()
    servers = [builder.sample_remote_host() for _ in range(builder.sample_count(1, 8))]
    ports = rng.sample((80, 443, 1883, 5223, 8443, 8883, rng.randint(1024, 60000)), builder.sample_count(1, 4))
    response_flags, uses_udp = rng.choice((0, 0, TCP_RST | TCP_ACK)), builder.sample_bernoulli(0.25)
    period_seconds = max(builder.sample_log_uniform(1, 60), builder.duration_seconds / 400)
    for time in builder.generate_times(period_seconds, 500):
        server, port = rng.choice(servers), rng.choice(ports)
        if uses_udp:
            builder.add_udp_exchange(time, device, server, 32100, b"\xf1\x00\x00\x00", None)
        else:
            connection = TcpConnection(builder, time, device, server, port)
            connection.attempt_connection(response_flags, attempt_count=1 if response_flags else rng.randint(1, 4))


def add_encrypted_sessions(builder: TrafficBuilder) -> None:
    """Add TLS or a proprietary binary protocol on any port, as periodic reports or long sessions."""
    rng = builder.rng
    for _ in range(builder.sample_count(1, 6)):
        hosts, name, magic = builder.sample_host_pair(0.7), dns.sample_domain(builder), rng.randbytes(4)
        port = rng.choice((443, 443, 993, 5223, 8443, 8883, rng.randint(1024, 65000), rng.randint(1024, 65000)))
        uses_tls, is_encrypted = port < 1024 or builder.sample_bernoulli(0.5), builder.sample_bernoulli(0.5)
        sizes, pause_seconds = (
            (builder.sample_count(8, 900), builder.sample_count(8, 4000)),
            builder.sample_log_uniform(0.01, 30),
        )
        message_count = builder.sample_count(1, 20)
        for time in builder.generate_times(builder.sample_log_uniform(1, 120), 60 // (message_count + 1)):
            connection = builder.open_connection(time, *hosts, port)
            if uses_tls:
                tls.add_handshake(connection, name)
            for _ in range(message_count):
                request, response = (
                    tls.build_record(rng, size)
                    if uses_tls
                    else magic + size.to_bytes(2) + (rng.randbytes(size) if is_encrypted else bytes(size))
                    for size in (size + rng.choice((0, 0, 16, 48)) for size in sizes)
                )
                connection.exchange_messages(request, response)
                connection.time += pause_seconds * (message_count > 1)
            connection.close()


def add_busy_mqtt_publisher(builder: TrafficBuilder) -> None:
    """Add a gateway that publishes 10 to 200 messages per second, sometimes after it flushes a backlog."""
    connection = builder.open_connection(
        0, *builder.sample_host_pair(0.2), builder.rng.choice((1883, 1883, 1884)), 0.002
    )
    logins.add_mqtt_login(connection, [("", builder.sample_word(0, 12))], True)
    topics = [f"plant/{builder.sample_word(3, 20)}" for _ in range(builder.sample_count(1, 50))]
    backlog_times = [0.0] * builder.sample_count(10, 200) * builder.sample_bernoulli(0.3)
    payload_bytes, qos = builder.sample_count(4, 1200), builder.rng.randrange(2)
    for time in (
        *backlog_times,
        *builder.generate_times(builder.sample_log_uniform(0.005, 0.1), builder.sample_count(300, 2000), 0),
    ):
        connection.time = max(connection.time, time)
        connection.send_payload(0, messages.build_mqtt_publish(builder.rng.choice(topics), payload_bytes, qos), not qos)
        if qos:
            connection.send_payload(1, messages.build_mqtt_packet(0x40, b"\x00\x02"), acknowledged=False)
