"""Benign address assignment and redundancy that resemble spoofing."""

import struct
from dataclasses import replace

from edge_agent.sensor.protocols import ARP_REPLY, ARP_REQUEST
from tools.traffic import headers
from tools.traffic.builder import ROUTER_ADDRESS, TrafficBuilder
from tools.traffic.headers import BROADCAST_MAC, Host
from tools.traffic.protocols import dns, neighbor_discovery


def _add_announcements(builder: TrafficBuilder, time: float, host: Host, announcement_count: int) -> None:
    frame = headers.build_arp_frame(
        host, host, builder.rng.choice((ARP_REQUEST, ARP_REQUEST, ARP_REPLY)), BROADCAST_MAC
    )
    interval_seconds = builder.rng.choice((0.001, 0.5, 1, 2))
    for index in range(announcement_count):
        builder.add_frame(time + index * interval_seconds, frame)


def _add_dhcp_exchange(builder: TrafficBuilder, time: float, device: Host, host_name: str) -> None:
    router, transaction_id = Host.from_address(ROUTER_ADDRESS), builder.rng.getrandbits(32)
    for step, message_type in enumerate((1, 2, 3, 5)):
        is_reply = step % 2
        message = struct.pack(
            ">4BI8x4s8x16s192xI3B",
            1 + is_reply,
            1,
            6,
            0,
            transaction_id,
            device.address * is_reply,
            device.mac,
            0x63825363,
            53,
            1,
            message_type,
        )
        if is_reply:
            options = b"\x33\x04\x00\x01\x51\x80\x36\x04" + router.address + b"\xff"
            builder.add_datagram(time + step * 0.02, router, device, (67, 68), message + options)
        else:
            options = b"\x32\x04" + device.address + bytes([12, len(host_name)]) + host_name.encode() + b"\xff"
            builder.add_datagram(
                time + step * 0.02,
                replace(device, address=bytes(4)),
                Host.from_address("255.255.255.255"),
                (68, 67),
                message + options,
            )


def add_lease_changes(builder: TrafficBuilder) -> None:
    """Add devices that boot, lease an address and announce it. Some take over the address of a device that left."""
    router = Host.from_address(ROUTER_ADDRESS)
    for _ in range(builder.sample_count(1, 8)):
        device, host_name, time = builder.allocate_local_host(), builder.sample_word(4, 16), builder.sample_time() / 2
        for _ in range(builder.rng.randint(1, 2)):
            _add_dhcp_exchange(builder, time, device, host_name)
            builder.add_arp_exchange(time + 0.2, replace(device, address=bytes(4)), device, responds=False)
            _add_announcements(builder, time + 1, device, builder.rng.randint(1, 5))
            builder.add_arp_exchange(time + 1.5, device, router)
            dns.add_lookup(builder, time + 2, (device, router), dns.sample_domain(builder))
            time += builder.sample_log_uniform(15, 300)
            if builder.sample_bernoulli(0.5):
                device = replace(builder.allocate_local_host(), mac=device.mac)
            else:
                device, host_name = replace(device, mac=builder.allocate_local_host().mac), builder.sample_word(4, 16)


def add_vrrp_failover(builder: TrafficBuilder) -> None:
    """Add VRRP advertisements and a failover. The virtual address has a virtual MAC, or the master's own."""
    client, virtual_router, *routers = (builder.allocate_local_host() for _ in range(4))
    failover_time, has_virtual_mac = builder.sample_time(), builder.sample_bernoulli(0.5)
    if has_virtual_mac:
        routers = [replace(router, mac=b"\x00\x00\x5e\x00\x01\x01") for router in routers]
    fields, addresses = b"\x21\x01\x64\x01\x00\x01", virtual_router.address + bytes(8)
    advertisement = fields + headers.compute_checksum(fields + addresses) + addresses
    for time in builder.generate_times(1, 200, max(0, failover_time - 100)):
        builder.add_frame(
            time,
            headers.build_raw_ip_frame(
                routers[time >= failover_time], Host.from_address("224.0.0.18"), 112, advertisement
            ),
        )
    for time in builder.generate_times(30, 20, 0):
        builder.add_arp_exchange(time, client, replace(virtual_router, mac=routers[time >= failover_time].mac))
    _add_announcements(builder, failover_time, replace(virtual_router, mac=routers[1].mac), builder.rng.randint(1, 5))


def add_proxy_arp(builder: TrafficBuilder) -> None:
    """Add a router or wireless bridge that answers requests for the addresses behind it."""
    proxy_mac, clients = builder.allocate_local_host().mac, [builder.allocate_local_host() for _ in range(3)]
    for _ in range(builder.sample_count(2, 40)):
        host = replace(builder.allocate_local_host(), mac=proxy_mac)
        for time in builder.generate_times(builder.sample_log_uniform(20, 120), 6):
            client = builder.rng.choice(clients)
            builder.add_arp_exchange(time, client, host)
            builder.add_ping(time + 0.02, client, host, 0.003)


def add_ipv6_autoconfiguration(builder: TrafficBuilder) -> None:
    """Add one or two routers, and hosts that perform SLAAC, duplicate address detection and neighbour resolution."""
    rng = builder.rng
    routers = [neighbor_discovery.derive_link_local(builder.allocate_local_host()) for _ in range(rng.randint(1, 2))]
    advertisements = [
        neighbor_discovery.build_router_advertisement(
            router, 1 + index * rng.randrange(2), rng.choice((0, 1800, 1800, 9000)), builder.sample_bernoulli(0.2)
        )
        for index, router in enumerate(routers)
    ]
    for frame in advertisements:
        for time in builder.generate_times(builder.sample_log_uniform(4, 300), 60):
            builder.add_frame(time, frame)
    solicited_flags = neighbor_discovery.SOLICITED_FLAG | neighbor_discovery.OVERRIDE_FLAG
    for _ in range(builder.sample_count(1, 20)):
        device, start = neighbor_discovery.derive_link_local(builder.allocate_local_host()), builder.sample_time() / 2
        builder.add_frame(start, neighbor_discovery.build_router_solicitation(device))
        for frame in advertisements:
            builder.add_frame(start + rng.uniform(0.01, 0.5), frame)
        global_hosts = (
            replace(device, address=b"\x20\x01\x0d\xb8\x00\x00\x00\x01" + rng.randbytes(8))
            for _ in range(rng.randint(1, 3))
        )
        for host in (device, *global_hosts):
            builder.add_frame(
                start + 0.6, neighbor_discovery.build_solicitation(replace(host, address=bytes(16)), host)
            )
            for index in range(rng.choice((0, 0, 1, 3))):
                frame = neighbor_discovery.build_advertisement(
                    host, neighbor_discovery.ALL_NODES, neighbor_discovery.OVERRIDE_FLAG
                )
                builder.add_frame(start + 2 + index, frame)
            for time in builder.generate_times(builder.sample_log_uniform(15, 90), 6, start + 2):
                requester, responder = rng.sample((host, rng.choice(routers)), 2)
                flags = solicited_flags | neighbor_discovery.ROUTER_FLAG * (responder in routers)
                builder.add_frame(
                    time, neighbor_discovery.build_solicitation(requester, responder, builder.sample_bernoulli(0.6))
                )
                builder.add_frame(time + 0.001, neighbor_discovery.build_advertisement(responder, requester, flags))
