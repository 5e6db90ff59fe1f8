"""Benign infrastructure traffic: address resolution, discovery, diagnostics and network failures."""

from dataclasses import replace

from edge_agent.sensor.protocols import ARP_REPLY, ARP_REQUEST, TCP_ACK, TCP_RST
from tools.traffic import headers, messages
from tools.traffic.builder import ROUTER_ADDRESS, SERVER_ADDRESS, TcpConnection, TrafficBuilder
from tools.traffic.headers import BROADCAST_MAC, Host


def add_arp_traffic(builder: TrafficBuilder) -> None:
    """Add ARP lookups, unicast refreshes, announcements and duplicate replies. Some hosts have several addresses."""
    router, period_seconds = Host.from_address(ROUTER_ADDRESS), builder.sample_log_uniform(15, 90)
    for _ in range(builder.sample_count(1, 60)):
        device = builder.allocate_local_host()
        alias_count = builder.sample_count(1, 6) * builder.sample_bernoulli(0.1)
        aliases = [replace(builder.allocate_local_host(), mac=device.mac) for _ in range(alias_count)]
        for host in (device, *aliases):
            for iteration, time in enumerate(builder.generate_times(period_seconds, 10)):
                requester, responder = (host, router) if builder.sample_bernoulli(0.5) else (router, host)
                is_unicast = builder.sample_bernoulli(0.7 if iteration else 0.3)
                builder.add_arp_exchange(time, requester, responder, unicast=is_unicast)
                if builder.sample_bernoulli(0.03):
                    duplicate_reply = headers.build_arp_frame(responder, requester, ARP_REPLY, requester.mac)
                    builder.add_frame(time + 0.02, duplicate_reply)
        if builder.sample_bernoulli(0.15):
            opcode = builder.rng.choice((ARP_REQUEST, ARP_REPLY))
            for time in builder.generate_times(builder.sample_log_uniform(1, 30), builder.sample_count(1, 20)):
                builder.add_frame(time, headers.build_arp_frame(device, device, opcode, BROADCAST_MAC))


def add_dhcp_leases(builder: TrafficBuilder) -> None:
    """Add DHCP exchanges and address conflict probes. In some, another device recently had the address."""
    router, broadcast = Host.from_address(ROUTER_ADDRESS), Host.from_address("255.255.255.255")
    for _ in range(builder.sample_count(1, 10)):
        device, time = builder.allocate_local_host(), builder.sample_time()
        if builder.sample_bernoulli(0.3):
            previous_time = time - builder.sample_log_uniform(1, 60)
            builder.add_arp_exchange(previous_time, replace(device, mac=builder.allocate_local_host().mac), router)
        unconfigured = replace(device, address=bytes(4))
        for delay_seconds in (0.0, 0.1):
            request = headers.build_udp_frame(unconfigured, broadcast, (68, 67), b"\x01\x01\x06" + bytes(297))
            builder.add_frame(time + delay_seconds, request)
            reply = headers.build_udp_frame(router, device, (67, 68), b"\x02\x01\x06" + bytes(297))
            builder.add_frame(time + delay_seconds + 0.05, reply)
        for step in range(1, 5):
            builder.add_arp_exchange(time + step / 2, unconfigured if step < 3 else device, device, responds=False)
        builder.add_arp_exchange(time + 2.5, device, router)
        _add_client_request(builder, time + 3, device, builder.sample_remote_host())


def add_router_failover(builder: TrafficBuilder) -> None:
    """Add a failover: the standby router announces itself, and every remote address moves to its MAC."""
    client = builder.allocate_local_host()
    router = builder.allocate_local_host()
    standby_mac = builder.allocate_local_host().mac
    time = builder.sample_time()
    builder.add_arp_exchange(0, client, router)
    standby_router = replace(router, mac=standby_mac)
    for step in range(builder.rng.randint(0, 3)):
        opcode = builder.rng.choice((ARP_REQUEST, ARP_REPLY))
        announcement = headers.build_arp_frame(standby_router, standby_router, opcode, BROADCAST_MAC)
        builder.add_frame(time + step / 2, announcement)
    for refresh_time in builder.generate_times(builder.sample_log_uniform(10, 60), 5, time + 2):
        builder.add_arp_exchange(refresh_time, standby_router, client, unicast=builder.sample_bernoulli(0.7))
    for _ in range(builder.sample_count(1, 30)):
        server = builder.sample_remote_host()
        _add_client_request(builder, builder.rng.uniform(0, time) - 1, client, server)
        _add_client_request(builder, time + builder.sample_log_uniform(1, 20), client, replace(server, mac=standby_mac))


def add_multipath_traffic(builder: TrafficBuilder) -> None:
    """Add an address whose frames come from two MACs, as with bonded links or a packet captured on both hops."""
    client, server = builder.allocate_local_host(), Host.from_address(SERVER_ADDRESS)
    second_interface = replace(client, mac=builder.allocate_local_host().mac)
    for time in builder.generate_times(builder.sample_log_uniform(0.1, 10), 80):
        _add_client_request(builder, time, builder.rng.choice((client, second_interface)), server)
    for time in builder.generate_times(30, 10):
        builder.add_arp_exchange(time, client, server, unicast=builder.sample_bernoulli(0.5))


def _add_client_request(builder: TrafficBuilder, time: float, client: Host, server: Host) -> None:
    if builder.sample_bernoulli(0.3):
        query, response = messages.build_dns_exchange(1, builder.sample_word(3, 30) + ".example", 1, bytes(4))
        builder.add_udp_exchange(time, client, server, 53, query, response)
    elif builder.sample_bernoulli(0.5):
        connection = TcpConnection(builder, time, client, server, 80).perform_handshake()
        response = messages.build_http_response(200, builder.sample_count(9, 3000))
        connection.exchange_messages(messages.build_http_request("GET", "/"), response).close()
    else:
        connection = TcpConnection(builder, time, client, server, 443).perform_handshake()
        request = messages.build_tls_record(builder.sample_count(9, 900))
        connection.exchange_messages(request, messages.build_tls_record(builder.sample_count(9, 3000))).close()


def add_dns_and_ntp(builder: TrafficBuilder) -> None:
    """Add DNS and NTP clients. At some sites the servers do not respond."""
    rng, router, is_server_up = builder.rng, Host.from_address(ROUTER_ADDRESS), builder.sample_bernoulli(0.85)
    txt_record = (16, messages.build_dns_txt_data(builder.sample_count(10, 255)))
    records = ((1, bytes(4)), (1, bytes(4)), (28, bytes(16)), (12, b""), (33, b""), txt_record)
    for _ in range(builder.sample_count(1, 40)):
        device = builder.allocate_local_host()
        ntp_server = builder.sample_remote_host() if builder.sample_bernoulli(0.5) else router
        for time in builder.generate_times(64, 5):
            ntp_response = b"\x24" + bytes(47) if is_server_up else None
            builder.add_udp_exchange(time, device, ntp_server, 123, b"\x23" + bytes(47), ntp_response)
        for time in builder.generate_times(builder.sample_log_uniform(2, 60), 15):
            query_type, answer = rng.choice(records)
            query_id, name = rng.getrandbits(16), builder.sample_word(2, 40) + ".example"
            query, response = messages.build_dns_exchange(query_id, name, query_type, answer)
            builder.add_udp_exchange(time, device, router, 53, query, response if is_server_up else None)


def add_dns_forwarding(builder: TrafficBuilder) -> None:
    """Add a resolver that forwards all of a site's queries, each from a new port."""
    resolver, upstream = builder.allocate_local_host(), builder.sample_remote_host()
    for time in builder.generate_times(builder.sample_log_uniform(0.02, 0.5), 1500):
        name, query_type = builder.sample_word(2, 60) + ".example", builder.rng.choice((1, 1, 12, 28, 65))
        query, response = messages.build_dns_exchange(builder.rng.getrandbits(16), name, query_type)
        builder.add_udp_exchange(time, resolver, upstream, 53, query, response)


def add_service_discovery(builder: TrafficBuilder) -> None:
    """Add mDNS, SSDP, UDP broadcasts and IPv6 neighbour discovery."""
    devices = [builder.allocate_local_host() for _ in range(builder.sample_count(2, 40))]
    for device in devices:
        ipv6_device = replace(builder.allocate_local_host(ipv6=True), mac=device.mac)
        for time in builder.generate_times(builder.sample_log_uniform(3, 60), 8):
            query = messages.build_dns_exchange(0, f"_{builder.sample_word(3, 20)}._tcp.local", 12)[0]
            sender, group = builder.rng.choice(((device, "224.0.0.251"), (ipv6_device, "ff02::fb")))
            builder.add_frame(time, headers.build_udp_frame(sender, Host.from_address(group), (5353, 5353), query))
            if builder.sample_bernoulli(0.3):
                group_host = Host.from_address("ff02::1:ff00:1")
                solicitation = headers.build_icmp_frame(ipv6_device, group_host, 135, 0, bytes(4) + ipv6_device.address)
                builder.add_frame(time, solicitation)
            if builder.sample_bernoulli(0.3):
                payload = bytes(builder.sample_count(8, 400))
                builder.add_udp_exchange(time, device, Host.from_address("255.255.255.255"), 6667, payload, None)
    for time in builder.generate_times(builder.sample_log_uniform(10, 60), 4):
        port = builder.allocate_port()
        search = headers.build_udp_frame(devices[0], Host.from_address("239.255.255.250"), (port, 1900), bytes(120))
        builder.add_frame(time, search)
        for device in devices[1:]:
            reply = headers.build_udp_frame(device, devices[0], (1900, port), bytes(builder.sample_count(200, 500)))
            builder.add_frame(time + builder.rng.random(), reply)


def add_pings(builder: TrafficBuilder) -> None:
    is_ipv6 = builder.sample_bernoulli(0.2)
    client, payload_bytes = builder.allocate_local_host(is_ipv6), builder.rng.choice((0, 32, 56, 1000))
    host_count = builder.sample_count(1, 30)
    period_seconds = builder.sample_log_uniform(0.1, 2) if host_count < 3 else builder.sample_log_uniform(1, 30)
    start = builder.sample_time() / 2
    for host_index in range(host_count):
        is_remote = builder.sample_bernoulli(0.3)
        server = builder.sample_remote_host(is_ipv6) if is_remote else builder.allocate_local_host(is_ipv6)
        round_trip_seconds = builder.sample_round_trip_time(server) if builder.sample_bernoulli(0.9) else None
        for time in builder.generate_times(period_seconds, 300 // host_count, start + host_index * 0.01):
            builder.add_ping(time, client, server, round_trip_seconds, payload_bytes)


def add_unreachable_server_retries(builder: TrafficBuilder) -> None:
    """Add clients that retry up to 4 servers that are offline or whose service has stopped."""
    servers = [builder.allocate_local_host() for _ in range(builder.sample_count(1, 4))]
    client_count, failure_mode = builder.sample_count(1, 30), builder.rng.randrange(4)
    period_seconds = builder.sample_log_uniform(0.5 if client_count < 4 else 3, 30)
    port = builder.rng.choice((80, 443, 502, 1883))
    for _ in range(client_count):
        client = builder.allocate_local_host()
        for server in servers:
            for time in builder.generate_times(period_seconds, 400 // client_count // len(servers)):
                if failure_mode == 0:
                    builder.add_arp_exchange(time, client, server, responds=False)
                elif failure_mode == 1:
                    TcpConnection(builder, time, client, server, port).attempt_connection(TCP_RST | TCP_ACK)
                elif failure_mode == 2:
                    connection = TcpConnection(builder, time, client, server, port)
                    connection.attempt_connection(attempt_count=builder.sample_count(1, 6))
                else:
                    ports = (builder.allocate_port(), 5683)
                    frame = headers.build_udp_frame(client, server, ports, bytes(builder.sample_count(8, 200)))
                    builder.add_frame(time, frame)
                    builder.add_port_unreachable(time + 0.001, server, client, frame)


def add_traceroute(builder: TrafficBuilder) -> None:
    """Add a UDP traceroute. It resembles a short scan: each probe has a new port, and the target never responds."""
    client, server, time = builder.allocate_local_host(), builder.sample_remote_host(), builder.sample_time()
    for probe_index in range(builder.rng.randint(3, 30)):
        frame = headers.build_udp_frame(client, server, (builder.allocate_port(), 33434 + probe_index), bytes(32))
        builder.add_frame(time + probe_index * 0.02, frame)
        time_exceeded = headers.build_icmp_frame(builder.sample_remote_host(), client, 11, 0, bytes(4) + frame[14:42])
        builder.add_response_frame(time + probe_index * 0.02 + 0.01, time_exceeded)
