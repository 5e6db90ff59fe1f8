"""Spoofed address resolution, routers and DNS responses."""

from collections.abc import Iterator
from dataclasses import replace

from edge_agent.sensor.protocols import ARP_REPLY, ARP_REQUEST
from tools.traffic import headers, messages
from tools.traffic.builder import ROUTER_ADDRESS, TcpConnection, TrafficBuilder
from tools.traffic.capture import NORMAL_LABEL
from tools.traffic.headers import BROADCAST_MAC, Host
from tools.traffic.protocols import dns, neighbor_discovery


def add_arp_poisoning(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    """Impersonate the router to `target`, and sometimes the reverse, and then relay the target's traffic."""
    rng, router = builder.rng, Host.from_address(ROUTER_ADDRESS)
    servers = [builder.sample_remote_host() for _ in range(builder.sample_count(1, 10))]
    start = min(2, builder.duration_seconds / 4)
    benign_builder = replace(builder, label=NORMAL_LABEL)
    if builder.sample_bernoulli(0.5):
        benign_builder.add_arp_exchange(0, target, router)
    for server in servers:
        benign_builder.add_udp_exchange(0.01, target, server, 123, bytes(48), bytes(48))
    opcodes = rng.choice(((ARP_REPLY,),) * 2 + ((ARP_REQUEST, ARP_REPLY),) * 2 + ((ARP_REQUEST,),))
    impersonations = [(router, target), (target, router)][: rng.randint(1, 2)]
    for time in builder.generate_times(builder.sample_log_uniform(0.5, 30), 100, start):
        for impersonated, victim in impersonations:
            spoofed_host = replace(impersonated, mac=attacker.mac)
            for opcode in opcodes:
                builder.add_frame(time, headers.build_arp_frame(spoofed_host, victim, opcode, victim.mac))
                if opcode == ARP_REQUEST:
                    reply = headers.build_arp_frame(victim, spoofed_host, ARP_REPLY, attacker.mac)
                    builder.add_response_frame(time, reply)
    for time in builder.generate_times(builder.sample_log_uniform(5, 60), 3, start + 1):
        builder.add_frame(time, headers.build_arp_frame(attacker, router, ARP_REQUEST, BROADCAST_MAC))

    relay_builder = replace(benign_builder, frames=[])
    for time in builder.generate_times(builder.sample_log_uniform(0.1, 3), 60, start + 0.1):
        server = replace(rng.choice(servers), mac=attacker.mac)
        if builder.sample_bernoulli(0.3):
            query, response = messages.build_dns_exchange(1, builder.sample_word(3, 30), 1, bytes(4))
            relay_builder.add_udp_exchange(time, target, server, 53, query, response)
            continue
        response_bytes = builder.sample_count(20, 4000)
        connection = TcpConnection(relay_builder, time, target, server, rng.choice((80, 80, 443))).perform_handshake()
        response = messages.build_http_response(200, response_bytes)
        connection.exchange_messages(messages.build_http_request("GET", "/"), response).close()
    for time, data, _ in relay_builder.frames:
        (builder.add_frame if data[6:12] == attacker.mac else builder.add_response_frame)(time, data)


def _generate_spoofing_times(builder: TrafficBuilder) -> Iterator[float]:
    """Yield the times of a spoofer's refreshes, which start after the legitimate traffic."""
    period_seconds = builder.sample_variant((0.2, 10), (12, 20))
    return builder.generate_times(period_seconds, builder.sample_count(15, 150), min(2, builder.duration_seconds / 4))


def add_broadcast_arp_poisoning(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    """Claim the router's address, and sometimes other hosts' addresses, in broadcasts."""
    rng, router = builder.rng, Host.from_address(ROUTER_ADDRESS)
    owners = [router, *(builder.allocate_local_host() for _ in range(rng.choice((0, 0, 1, 8))))]
    opcode = rng.choice((ARP_REPLY, ARP_REPLY, ARP_REQUEST))
    is_gratuitous = opcode == ARP_REQUEST or builder.sample_bernoulli(0.5)
    benign_builder = replace(builder, label=NORMAL_LABEL)
    for owner in owners:
        for time in builder.generate_times(builder.sample_log_uniform(5, 60), 10, 0):
            benign_builder.add_arp_exchange(time, target, owner)
    if builder.sample_bernoulli(0.7):
        benign_builder.add_arp_exchange(0.1, attacker, router)
    for time in _generate_spoofing_times(builder):
        for owner in owners:
            spoofed_host = replace(owner, mac=attacker.mac)
            recipient = Host(owner.address if is_gratuitous else bytes(4), BROADCAST_MAC)
            builder.add_frame(time, headers.build_arp_frame(spoofed_host, recipient, opcode, BROADCAST_MAC))


def add_neighbor_spoofing(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    """Override neighbours' advertisements with the attacker's MAC, on solicitation or unprompted."""
    victim = neighbor_discovery.derive_link_local(target)
    owners = [
        Host.from_address(ROUTER_ADDRESS),
        *(builder.allocate_local_host() for _ in range(builder.rng.choice((0, 1, 5)))),
    ]
    owners = [neighbor_discovery.derive_link_local(owner) for owner in owners]
    is_reactive = builder.sample_bernoulli(0.5)
    recipient = victim if is_reactive or builder.sample_bernoulli(0.5) else neighbor_discovery.ALL_NODES
    solicited_flags = neighbor_discovery.SOLICITED_FLAG | neighbor_discovery.OVERRIDE_FLAG
    flags = solicited_flags if is_reactive else neighbor_discovery.OVERRIDE_FLAG
    flags |= builder.rng.choice((0, neighbor_discovery.ROUTER_FLAG))

    def add_resolution(time: float, owner: Host) -> None:
        builder.add_response_frame(time, neighbor_discovery.build_solicitation(victim, owner))
        builder.add_response_frame(time + 0.001, neighbor_discovery.build_advertisement(owner, victim, solicited_flags))

    for owner in owners:
        add_resolution(0, owner)
    for time in _generate_spoofing_times(builder):
        owner = builder.rng.choice(owners)
        if is_reactive:
            add_resolution(time, owner)
        frame = neighbor_discovery.build_advertisement(replace(owner, mac=attacker.mac), recipient, flags)
        for delay_seconds in (0.0005, 0.005)[: 1 + is_reactive]:
            builder.add_frame(time + delay_seconds, frame)


def add_router_spoofing(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    """Advertise a preferred rogue router, withdraw the real one in its name, or advertise many random routers."""
    router = neighbor_discovery.derive_link_local(Host.from_address(ROUTER_ADDRESS))
    rogue, mode = (
        neighbor_discovery.derive_link_local(attacker),
        builder.rng.choice(("rogue", "rogue", "withdraw", "many")),
    )
    for time in builder.generate_times(builder.sample_log_uniform(20, 200), 20, 0):
        builder.add_response_frame(time, neighbor_discovery.build_router_advertisement(router, 1, 1800, False))
    for time in _generate_spoofing_times(builder):
        if mode == "withdraw":
            builder.add_frame(
                time, neighbor_discovery.build_router_advertisement(replace(router, mac=attacker.mac), 1, 0, False)
            )
        for index in range(10 if mode == "many" else 1):
            source, subnet_id = rogue, 0xBAD
            if mode == "many":
                source = replace(rogue, address=rogue.address[:8] + builder.rng.randbytes(8))
                subnet_id = builder.rng.getrandbits(16)
            builder.add_frame(
                time + index * 0.001, neighbor_discovery.build_router_advertisement(source, subnet_id, 2048, True)
            )


def add_dns_spoofing(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    """Race the resolver with a conflicting response. An off-path attacker also has to guess the transaction id."""
    rng = builder.rng
    resolver = builder.sample_remote_host(target.is_ipv6)
    if not target.is_ipv6 and builder.sample_bernoulli(0.5):
        resolver = Host.from_address(ROUTER_ADDRESS)
    forger, guess_count = replace(resolver, mac=attacker.mac), rng.choice((0, 0, builder.sample_count(20, 100)))
    record_type = builder.choose_variant((dns.A, dns.A, dns.AAAA), (dns.MX, dns.CNAME))
    forged_record = dns.sample_record(builder, record_type)
    for time in builder.generate_times(builder.sample_log_uniform(0.2, 10), builder.sample_count(5, 30), 0):
        name, query_id, port = "www." + dns.sample_domain(builder), rng.getrandbits(16), builder.allocate_port()
        query, response = dns.build_exchange(query_id, name, record_type, [dns.sample_record(builder, record_type)])
        builder.add_response_frame(time, headers.build_udp_frame(target, resolver, (port, 53), query))
        for index, forged_id in enumerate(rng.sample(range(65536), guess_count) or [query_id], 1):
            forged_response = dns.build_exchange(forged_id, name, record_type, [forged_record])[1]
            builder.add_datagram(time + index * 0.0002, forger, target, (53, port), forged_response)
        builder.add_response_frame(
            time + rng.uniform(0.021, 0.1), headers.build_udp_frame(resolver, target, (53, port), response)
        )
