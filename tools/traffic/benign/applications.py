"""Benign application traffic. Each public function adds one activity to a TrafficBuilder."""

from edge_agent.sensor.protocols import TCP_ACK, TCP_SYN
from tools.traffic import headers, messages
from tools.traffic.builder import (
    BROKER_ADDRESS,
    PLC_ADDRESS,
    ROUTER_ADDRESS,
    SERVER_ADDRESS,
    TcpConnection,
    TrafficBuilder,
)
from tools.traffic.headers import Host

_ECN_FLAGS = 0xC0


def add_mqtt_fleet(builder: TrafficBuilder) -> None:
    """Add devices that connect at once, as after a power failure, and then publish. Some fleets share one address."""
    rng, client_count, is_ipv6 = builder.rng, builder.sample_count(3, 300), builder.sample_bernoulli(0.1)
    if builder.sample_bernoulli(0.2):
        broker = builder.sample_remote_host(is_ipv6)
    else:
        broker = builder.allocate_local_host(is_ipv6) if is_ipv6 else Host.from_address(BROKER_ADDRESS)
    clients = [builder.allocate_local_host(is_ipv6) for _ in range(client_count)]
    if builder.sample_bernoulli(0.35):
        clients = [clients[0]] * min(client_count, 100)
        if builder.sample_bernoulli(0.3):
            broker = Host.from_address("127.0.0.1")
            clients = [broker] * len(clients)
    stagger_seconds = builder.sample_log_uniform(0.0001, 0.5)
    period_seconds = builder.sample_log_uniform(0.5, 60)
    round_trip_seconds = builder.sample_round_trip_time(broker)
    qos, keep_alive = rng.randrange(2), rng.choice((0, 10, 30, 60, 120, 600, 65535))
    password = builder.sample_word(0, 12)
    for index, client in enumerate(clients):
        connection = TcpConnection(builder, index * stagger_seconds, client, broker, 1883, round_trip_seconds)
        connection.perform_handshake()
        connect = messages.build_mqtt_connect(builder.sample_word(0, 23), keep_alive, password)
        connection.exchange_messages(connect, messages.build_mqtt_connack())
        topic = builder.sample_word(3, 50)
        payload_bytes = builder.sample_count(1, 1200)
        is_subscriber = builder.sample_bernoulli(0.3)
        if is_subscriber:
            suback = messages.build_mqtt_packet(0x90, b"\x00\x01\x00")
            connection.exchange_messages(messages.build_mqtt_subscribe(topic), suback)
        start = connection.time + rng.uniform(0, period_seconds)
        for time in builder.generate_times(period_seconds, 1200 // client_count, start):
            connection.time = time
            if builder.sample_bernoulli(0.1):
                connection.exchange_messages(messages.MQTT_PINGREQ, messages.MQTT_PINGRESP)
            direction = int(is_subscriber and builder.sample_bernoulli(0.7))
            publish = messages.build_mqtt_publish(topic, payload_bytes, qos)
            connection.send_payload(direction, publish, acknowledged=not qos)
            if qos:
                connection.send_payload(1 - direction, messages.build_mqtt_packet(0x40, b"\x00\x02"))


def add_short_mqtt_sessions(builder: TrafficBuilder) -> None:
    """Add a client that connects once per message, or that retries with an outdated password."""
    client, has_wrong_password = builder.allocate_local_host(), builder.sample_bernoulli(0.4)
    period_seconds = builder.sample_log_uniform(12, 60) if has_wrong_password else builder.sample_log_uniform(0.2, 30)
    for time in builder.generate_times(period_seconds, 250):
        connection = TcpConnection(builder, time, client, Host.from_address(BROKER_ADDRESS), 1883).perform_handshake()
        connect = messages.build_mqtt_connect(builder.sample_word(0, 23), 60, builder.sample_word(0, 12))
        connection.exchange_messages(connect, messages.build_mqtt_connack(5 * has_wrong_password))
        if not has_wrong_password:
            connection.send_payload(0, messages.build_mqtt_publish("state", builder.sample_count(1, 200), 0))
            connection.send_payload(0, messages.MQTT_DISCONNECT)
        connection.close()


def add_modbus_polling(builder: TrafficBuilder) -> None:
    rng, master, device_count = builder.rng, builder.allocate_local_host(), builder.sample_count(1, 60)
    period_seconds = builder.sample_log_uniform(0.01, 3)
    stagger_seconds = builder.sample_log_uniform(0.0001, 0.05)
    reconnects = builder.sample_bernoulli(0.15)
    function_codes = rng.choices((1, 2, 3, 3, 4, 4, 5, 6, 15, 16), k=rng.randint(1, 6))
    for index in range(device_count):
        device = builder.allocate_local_host() if index else Host.from_address(PLC_ADDRESS)
        builder.add_arp_exchange(index * stagger_seconds, master, device)
        connection = TcpConnection(builder, index * stagger_seconds + 0.01, master, device, 502).perform_handshake()
        poll_period = max(period_seconds, 0.3 * reconnects)
        for transaction_id, time in enumerate(
            builder.generate_times(poll_period, 1200 // device_count, connection.time)
        ):
            connection.time = max(connection.time, time)
            if reconnects:
                connection.close()
                connection = TcpConnection(builder, connection.time, master, device, 502).perform_handshake()
            function_code = function_codes[transaction_id % len(function_codes)]
            quantity = builder.sample_count(1, 125 if function_code <= 4 else 16)
            request, response = messages.build_modbus_exchange(transaction_id, function_code, quantity)
            connection.exchange_messages(request, response, acknowledged=builder.sample_bernoulli(0.4))


def add_web_browsing(builder: TrafficBuilder) -> None:
    """Add page loads, each of which resolves many names and contacts many hosts at once."""
    rng, is_ipv6 = builder.rng, builder.sample_bernoulli(0.2)
    client = builder.allocate_local_host(is_ipv6)
    has_remote_resolver = is_ipv6 or builder.sample_bernoulli(0.5)
    resolver = builder.sample_remote_host(is_ipv6) if has_remote_resolver else Host.from_address(ROUTER_ADDRESS)
    syn_flags = TCP_SYN | _ECN_FLAGS * builder.sample_bernoulli(0.2)
    for start in builder.generate_times(builder.sample_log_uniform(2, 30), 5):
        load_seconds = builder.sample_log_uniform(0.02, 3)
        for _ in range(builder.sample_count(1, 50)):
            time, server = start + rng.uniform(0, load_seconds), builder.sample_remote_host(is_ipv6)
            name = builder.sample_word(2, 40) + ".example"
            for query_type, answer in rng.sample(((1, bytes(4)), (28, bytes(16)), (65, b"")), rng.randint(1, 3)):
                query_id, response_code = rng.getrandbits(16), 3 * builder.sample_bernoulli(0.05)
                dns_messages = messages.build_dns_exchange(query_id, name, query_type, answer, response_code)
                builder.add_udp_exchange(time, client, resolver, 53, *dns_messages)
            if builder.sample_bernoulli(0.04):
                TcpConnection(builder, time, client, server, 443).attempt_connection(flags=syn_flags, attempt_count=3)
            elif builder.sample_bernoulli(0.15):
                builder.add_udp_exchange(time + 0.05, client, server, 443, bytes(rng.randint(1200, 1350)), bytes(1200))
            elif builder.sample_bernoulli(0.6):
                _add_web_requests(builder, time + 0.05, client, server, syn_flags)


def _add_web_requests(builder: TrafficBuilder, time: float, client: Host, server: Host, syn_flags: int) -> None:
    uses_tls, round_trip_seconds = builder.sample_bernoulli(0.6), builder.sample_round_trip_time(server)
    port = 443 if uses_tls else 80
    for _ in range(builder.sample_count(1, 6)):
        connection = TcpConnection(builder, time, client, server, port, round_trip_seconds).perform_handshake(syn_flags)
        for _ in range(builder.sample_count(1, 3)):
            response_bytes = builder.sample_count(20, 6000)
            status_code = builder.rng.choice((200, 200, 200, 204, 301, 302, 304, 403, 404))
            if uses_tls:
                request = messages.build_tls_record(builder.sample_count(30, 1400))
                response = messages.build_tls_record(response_bytes)
            else:
                request = messages.build_http_request("GET", "/" + "p" * builder.sample_count(1, 1200))
                response = messages.build_http_response(status_code, response_bytes)
            connection.exchange_messages(request, response)
        connection.time += builder.sample_log_uniform(0.001, 60)
        connection.close()


def add_http_polling(builder: TrafficBuilder) -> None:
    """Add an API client, which may open a connection per request, or get a 401 challenge before each response."""
    client, server = builder.allocate_local_host(), Host.from_address(SERVER_ADDRESS)
    method = builder.rng.choice(("GET", "GET", "POST", "PUT", "HEAD"))
    is_persistent, is_challenged = builder.sample_bernoulli(0.4), builder.sample_bernoulli(0.3)
    path = "/" + builder.sample_word(1, 80)
    request = messages.build_http_request(method, path, builder.sample_count(2, 900) * (method[0] == "P"))
    connection = TcpConnection(builder, 0, client, server, 80).perform_handshake()
    for time in builder.generate_times(builder.sample_log_uniform(0.02 if is_persistent else 0.1, 10), 400):
        connection.time = max(connection.time, time)
        if not is_persistent:
            connection.close()
            connection = TcpConnection(builder, connection.time, client, server, 80).perform_handshake()
        if is_challenged:
            connection.exchange_messages(request, messages.build_http_response(401, 20))
        connection.exchange_messages(request, messages.build_http_response(200, builder.sample_count(2, 1400)))


def add_bulk_transfer(builder: TrafficBuilder) -> None:
    server = builder.sample_remote_host() if builder.sample_bernoulli(0.5) else Host.from_address(SERVER_ADDRESS)
    start, client, port = builder.sample_time() / 2, builder.allocate_local_host(), builder.rng.choice((22, 443, 445))
    connection = TcpConnection(builder, start, client, server, port).perform_handshake()
    direction, pause_seconds = builder.rng.randrange(2), builder.sample_log_uniform(0.00001, 0.1)
    for _ in range(builder.sample_count(10, 300)):
        connection.send_payload(direction, messages.build_tls_record(8000))
        connection.time += pause_seconds
    connection.close()


def add_udp_tunnel(builder: TrafficBuilder) -> None:
    """Add high-rate bidirectional UDP, as in a VPN, a voice call or QUIC."""
    client = builder.allocate_local_host()
    server = builder.sample_remote_host()
    ports = (builder.allocate_port(), 51820)
    upstream_fraction = builder.rng.uniform(0.1, 0.9)
    for time in builder.generate_times(builder.sample_log_uniform(0.0001, 0.05), 2000, builder.sample_time() / 2):
        payload = bytes(builder.sample_count(30, 1420))
        if builder.sample_bernoulli(upstream_fraction):
            builder.add_frame(time, headers.build_udp_frame(client, server, ports, payload))
        else:
            builder.add_frame(time, headers.build_udp_frame(server, client, ports[::-1], payload))


def add_ftp_transfers(builder: TrafficBuilder) -> None:
    """Add passive FTP, which uses a new server port for each file."""
    client, server = builder.allocate_local_host(), Host.from_address(SERVER_ADDRESS)
    control = TcpConnection(builder, builder.sample_time() / 2, client, server, 21).perform_handshake()
    for time in builder.generate_times(builder.sample_log_uniform(0.05, 5), builder.sample_count(2, 60), control.time):
        control.time = time
        control.exchange_messages(b"PASV\r\n", b"227 Entering Passive Mode\r\n")
        transfer = TcpConnection(builder, control.time, client, server, builder.allocate_port()).perform_handshake()
        transfer.send_payload(0, bytes(900)).close()


def add_remote_logins(builder: TrafficBuilder) -> None:
    """Add up to 8 logins to each of up to 12 hosts."""
    client, start = builder.allocate_local_host(), builder.sample_time() / 2
    for _ in range(builder.sample_count(1, 12)):
        server, port = builder.allocate_local_host(), builder.rng.choice((22, 22, 23, 3389))
        for time in builder.generate_times(builder.sample_log_uniform(0.3, 20), builder.sample_count(1, 8), start):
            connection = TcpConnection(builder, time, client, server, port).perform_handshake()
            for _ in range(builder.sample_count(2, 10)):
                connection.exchange_messages(bytes(builder.sample_count(1, 900)), bytes(builder.sample_count(1, 900)))
            connection.close()


def add_udp_streams(builder: TrafficBuilder) -> None:
    """Add one-way UDP: a camera's video stream, or the logs and readings of many devices."""
    if builder.sample_bernoulli(0.2):
        receiver = Host.from_address("239.1.1.1")
    else:
        receiver = builder.sample_remote_host() if builder.sample_bernoulli(0.3) else Host.from_address(SERVER_ADDRESS)
    sender_count, is_video = (1, True) if builder.sample_bernoulli(0.5) else (builder.sample_count(1, 80), False)
    period_seconds = builder.sample_log_uniform(0.002, 0.05) if is_video else builder.sample_log_uniform(0.5, 20)
    uses_new_ports = not is_video and builder.sample_bernoulli(0.3)
    for _ in range(sender_count):
        sender = builder.allocate_local_host()
        port = builder.allocate_port()
        payload_bytes = builder.sample_count(100 if is_video else 10, 1472)
        for time in builder.generate_times(period_seconds, 2000 // sender_count):
            ports = (builder.allocate_port() if uses_new_ports else port, 5004 if is_video else 8125)
            payload = bytes(payload_bytes if builder.sample_bernoulli(0.7) else builder.sample_count(10, payload_bytes))
            builder.add_frame(time, headers.build_udp_frame(sender, receiver, ports, payload))


def add_public_server_traffic(builder: TrafficBuilder) -> None:
    """Add connections to the site's server, each from a new remote client."""
    server, port = Host.from_address(SERVER_ADDRESS), builder.rng.choice((443, 8883))
    for time in builder.generate_times(builder.sample_log_uniform(0.05, 2), 400):
        client, round_trip_seconds = builder.sample_remote_host(), builder.sample_log_uniform(0.005, 0.3)
        connection = TcpConnection(builder, time, client, server, port, round_trip_seconds)
        if builder.sample_bernoulli(0.03):
            connection.attempt_connection(TCP_SYN | TCP_ACK)
        else:
            connection.perform_handshake()
            response = messages.build_tls_record(builder.sample_count(50, 2000))
            connection.exchange_messages(messages.build_tls_record(300), response).close()
