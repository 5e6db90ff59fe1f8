"""Benign device discovery that resembles sweeps or reflection."""

import json
import struct

from edge_agent.sensor.protocols import TCP_ACK, TCP_RST
from tools.traffic.builder import TcpConnection, TrafficBuilder
from tools.traffic.headers import BROADCAST_MAC, Host
from tools.traffic.protocols import dns, http, services


def add_device_announcements(builder: TrafficBuilder) -> None:
    """Add mDNS host names, SSDP notifications, NetBIOS queries and vendors' broadcasts."""
    rng, broadcast = builder.rng, Host.from_address("255.255.255.255")
    mdns_group, ssdp_group = Host.from_address("224.0.0.251"), Host.from_address("239.255.255.250")
    for _ in range(builder.sample_count(1, 20)):
        device, name = (
            builder.allocate_local_host(),
            f"{builder.sample_word(3, 10)}-{rng.randbytes(rng.choice((2, 6, 16))).hex()}",
        )
        vendor_port, protocols = (
            rng.choice((1982, 6666, 9999, 10001, 17500, 20002, 56700, 57621)),
            rng.sample(range(4), 2),
        )
        for time in builder.generate_times(builder.sample_log_uniform(1, 60), 15):
            match rng.choice(protocols):
                case 0:
                    record = (
                        dns.encode_name(f"{name}.local") + struct.pack(">HHIH", dns.A, 0x8001, 120, 4) + device.address
                    )
                    builder.add_datagram(
                        time, device, mdns_group, (5353, 5353), struct.pack(">6H", 0, 0x8400, 0, 1, 0, 0) + record
                    )
                case 1:
                    for _ in range(rng.randint(3, 10)):
                        builder.add_udp_exchange(
                            time,
                            device,
                            ssdp_group,
                            1900,
                            services.build_ssdp_message(builder, "NOTIFY * HTTP/1.1"),
                            None,
                        )
                case 2:
                    encoded_name = "".join(
                        chr(65 + (byte >> 4)) + chr(65 + (byte & 15))
                        for byte in builder.sample_word(4, 15).upper().ljust(16).encode()
                    )
                    query = dns.build_exchange(rng.getrandbits(16), encoded_name, 32, [])[0]
                    builder.add_datagram(
                        time, device, Host(device.address[:3] + b"\xff", BROADCAST_MAC), (137, 137), query
                    )
                case _:
                    builder.add_udp_exchange(
                        time, device, broadcast, vendor_port, json.dumps({"id": name}).encode(), None
                    )


def add_hub_setup(builder: TrafficBuilder) -> None:
    """Add a hub that searches by SSDP, contacts the devices that respond, and probes a few other addresses."""
    rng, hub, start = builder.rng, builder.allocate_local_host(), builder.sample_time() / 2
    devices = [builder.allocate_local_host() for _ in range(builder.sample_count(2, 30))]
    port, service_ports = builder.allocate_port(), rng.sample((80, 443, 554, 1400, 8008, 8060), rng.randint(1, 3))
    search = services.build_ssdp_message(builder, "M-SEARCH * HTTP/1.1")
    builder.add_datagram(start, hub, Host.from_address("239.255.255.250"), (port, 1900), search)
    for device in devices:
        time, source_port = start + rng.random(), rng.choice((1900, builder.allocate_port()))
        for _ in range(builder.sample_count(1, 12)):
            builder.add_datagram(
                time, device, hub, (source_port, port), services.build_ssdp_message(builder, "HTTP/1.1 200 OK")
            )
        builder.add_arp_exchange(time + 0.1, hub, device)
        for service_port in service_ports:
            if builder.sample_bernoulli(0.3):
                TcpConnection(builder, time + 0.2, hub, device, service_port).attempt_connection(TCP_RST | TCP_ACK)
            else:
                builder.open_connection(time + 0.2, hub, device, service_port).close()
        http.HttpClient(builder, hub, device, 49152).send_request(time + 0.5, "/description.xml")
    for _ in range(builder.sample_count(1, 12)):
        absent_host, time = builder.allocate_local_host(), start + rng.uniform(0, 5)
        for attempt in range(3):
            builder.add_arp_exchange(time + attempt, hub, absent_host, responds=False)
