"""Benign peer-to-peer traffic, media streams and large datagrams that resemble sweeps or floods."""

import struct

from edge_agent.sensor.protocols import TCP_ACK, TCP_RST
from tools.traffic.builder import TcpConnection, TrafficBuilder
from tools.traffic.headers import Host
from tools.traffic.protocols import dns


def _build_stun_message(message_type: int, transaction_id: bytes) -> bytes:
    return struct.pack(">HHI12sHHI", message_type, 8, 0x2112A442, transaction_id, 0x24, 4, 0x6E001EFF)


def _add_rtp_stream(
    builder: TrafficBuilder, start: float, hosts: tuple[Host, Host], ports: tuple[int, int], is_video: bool
) -> None:
    """Add audio at 50 packets per second, or video in bursts of one picture."""
    stream_id, burst_size = builder.rng.getrandbits(32), builder.sample_count(1, 40) if is_video else 1
    payload = builder.rng.randbytes(builder.rng.randint(1000, 1400) if is_video else 160)
    times = builder.generate_times(0.033 if is_video else 0.02, (2500 if is_video else 400) // burst_size, start)
    for index, time in enumerate(times):
        for step in range(burst_size):
            header = struct.pack(">BBHII", 0x80, 96, index * burst_size + step, index * 3000, stream_id)
            builder.add_datagram(time + step * 0.0001, *hosts, ports, header + payload)


def add_call_setup(builder: TrafficBuilder) -> None:
    """Add ICE connectivity checks, most of them unanswered, and then media with one peer."""
    rng, client, start, port = (
        builder.rng,
        builder.allocate_local_host(),
        builder.sample_time() / 2,
        builder.allocate_port(),
    )
    peers = [builder.sample_remote_host() for _ in range(builder.sample_count(2, 20))] + [builder.allocate_local_host()]
    candidates = [(rng.choice(peers), rng.randint(10000, 65000)) for _ in range(builder.sample_count(4, 50))]
    for index, (peer, peer_port) in enumerate(candidates):
        is_reachable, transaction_id = index == 0 or builder.sample_bernoulli(0.15), rng.randbytes(12)
        time = start + index * 0.02
        for attempt in range(1 if is_reachable else rng.randint(2, 7)):
            builder.add_datagram(
                time + 0.1 * (2**attempt - 1), client, peer, (port, peer_port), _build_stun_message(1, transaction_id)
            )
        if is_reachable:
            builder.add_datagram(
                time + 0.05, peer, client, (peer_port, port), _build_stun_message(0x101, transaction_id)
            )
    peer, peer_port = candidates[0]
    _add_rtp_stream(builder, start + 1, (client, peer), (port, peer_port), False)
    _add_rtp_stream(builder, start + 1, (peer, client), (peer_port, port), builder.sample_bernoulli(0.3))


def add_peer_to_peer(builder: TrafficBuilder) -> None:
    """Add a distributed hash table's look-ups and connections to peers, many of which have left."""
    rng, client, port = builder.rng, builder.allocate_local_host(), builder.allocate_port()
    active_fraction, tcp_fraction, node_id = rng.uniform(0.2, 0.7), rng.choice((0, 0.2, 0.7)), rng.randbytes(20)
    for time in builder.generate_times(builder.sample_log_uniform(0.01, 1), builder.sample_count(30, 400)):
        peer, is_active = builder.sample_remote_host(), builder.sample_bernoulli(active_fraction)
        peer_port = rng.choice((6881, 51413, *rng.sample(range(1025, 65536), 5)))
        if not builder.sample_bernoulli(tcp_fraction):
            builder.add_datagram(
                time, client, peer, (port, peer_port), b"d1:ad2:id20:%be1:q4:ping1:t2:aa1:y1:qe" % node_id
            )
            if is_active:
                builder.add_datagram(
                    time + 0.1, peer, client, (peer_port, port), b"d1:rd2:id20:%be1:t2:aa1:y1:re" % rng.randbytes(20)
                )
        elif is_active:
            handshake = b"\x13BitTorrent protocol" + bytes(8) + node_id + rng.randbytes(20)
            builder.open_connection(time, client, peer, peer_port).exchange_messages(handshake, handshake).close()
        else:
            TcpConnection(builder, time, client, peer, peer_port).attempt_connection(
                rng.choice((0, TCP_RST | TCP_ACK)), attempt_count=rng.randint(1, 3)
            )


def add_one_way_video(builder: TrafficBuilder) -> None:
    hosts, ports = builder.sample_host_pair(0.3), (builder.allocate_port(), builder.rng.randrange(5004, 60000, 2))
    _add_rtp_stream(
        builder,
        builder.sample_time() / 2,
        hosts if builder.sample_bernoulli(0.6) else (hosts[1], hosts[0]),
        ports,
        True,
    )


def add_quic_download(builder: TrafficBuilder) -> None:
    rng, (client, server), port = builder.rng, builder.sample_host_pair(1), builder.allocate_port()
    start, connection_id = builder.sample_time() / 2, rng.randbytes(8)
    initial = b"\xc3\x00\x00\x00\x01\x08" + connection_id + b"\x00\x00\x44\x9e" + rng.randbytes(1182)
    builder.add_datagram(start, client, server, (port, 443), initial)
    acknowledgement_interval = rng.choice((2, 10, 20))
    for index, time in enumerate(
        builder.generate_times(builder.sample_log_uniform(0.0001, 0.02), builder.sample_count(100, 2500), start + 0.03)
    ):
        builder.add_datagram(time, server, client, (443, port), b"\x43" + rng.randbytes(1249))
        if index % acknowledgement_interval == 0:
            builder.add_datagram(
                time + 0.00005, client, server, (port, 443), b"\x41" + connection_id + rng.randbytes(24)
            )


def add_fragmented_datagrams(builder: TrafficBuilder) -> None:
    """Add UDP responses that exceed the MTU: NFS reads, IKE certificates or DNSSEC keys."""
    rng, (client, server), client_port = builder.rng, builder.sample_host_pair(0.4), builder.allocate_port()
    port = rng.choice((2049, 2049, 500, 53))
    block_bytes = rng.choice((4096, 8192, 32768))
    period_seconds = builder.sample_log_uniform(*((0.002, 0.5) if port == 2049 else (1, 30)))
    for index, time in enumerate(
        builder.generate_times(period_seconds, 2_500_000 // block_bytes if port == 2049 else 30)
    ):
        if port == 2049:
            request = struct.pack(">6I16xI32xQI", index, 0, 2, 100003, 3, 6, 32, index * block_bytes, block_bytes)
            response = struct.pack(">II24xIII", index, 1, block_bytes, 0, block_bytes) + rng.randbytes(block_bytes)
        elif port == 500:
            request, response = (
                struct.pack(">16s4BII2xH", b"initiateresponds", 46, 0x20, 35, flags, index, size + 32, size + 4)
                + rng.randbytes(size)
                for flags, size in ((8, rng.randint(1600, 3000)), (32, rng.randint(1600, 4000)))
            )
        else:
            records = [dns.sample_record(builder, dns.DNSKEY, 516) for _ in range(rng.randint(3, 6))]
            request, response = dns.build_exchange(index, dns.sample_domain(builder), dns.DNSKEY, records, edns=True)
        builder.add_datagram(time, client, server, (client_port, port), request)
        builder.add_datagram(time + 0.001, server, client, (port, client_port), response)
