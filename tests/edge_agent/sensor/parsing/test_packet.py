from collections import Counter

import numpy as np
import pytest

from edge_agent.sensor.codes import FragmentPosition, RejectReason, TcpProbe
from edge_agent.sensor.parsing.tunnels import MAX_TUNNEL_DEPTH
from tests.edge_agent.sensor.tshark_oracle import run_tshark
from tests.support import packet_builders
from tests.support.content_samples import (
    NEIGHBOR_FRAMES,
    TUNNEL_ENCAPSULATIONS,
    ExtractedRows,
    build_probe_frame,
    build_request,
    build_tcp_frames,
    build_udp_frame,
)
from tests.support.packet_builders import CLIENT_IPV6, SERVER_IPV6, build_ethernet_frame, build_ip_packet


def run_tshark_on_frames(frames, field_names, tmp_path):
    path = tmp_path / "frames.pcap"
    path.write_bytes(packet_builders.build_pcap(frames))
    return run_tshark(path, field_names)


@pytest.mark.parametrize("name", TUNNEL_ENCAPSULATIONS)
def test_tunnelled_packet_has_the_fields_of_the_inner_packet(name, tmp_path):
    frames = build_tcp_frames(build_request("/?a=1+or+1=1"), port=80)
    tunnelled_frames = list(map(TUNNEL_ENCAPSULATIONS[name], frames))
    assert run_tshark_on_frames(tunnelled_frames, ["http.request.method"], tmp_path)[3] == ["GET"]
    actual, expected = ExtractedRows(tunnelled_frames), ExtractedRows(frames)
    assert np.array_equal(actual.block.features[:, 1:], expected.block.features[:, 1:])  # all but frame.len
    assert actual.block.packets["source"].tolist() == expected.block.packets["source"].tolist()


def test_each_reject_reason_is_counted():
    nested_frame = build_udp_frame(b"x", 7001)
    for _ in range(MAX_TUNNEL_DEPTH + 1):
        nested_frame = TUNNEL_ENCAPSULATIONS["gre"](nested_frame)
    packets = (
        b"\x41" + bytes(30),
        build_ip_packet(50, bytes(8)),
        build_ip_packet(17, bytes(8), fragment=3),
        build_ip_packet(6, bytes(20)),
        build_ip_packet(17, bytes(8)),
        build_ip_packet(1, b"\x08"),
        build_ip_packet(47, b"\0\0\x08\0"),
    )
    frames = [
        bytes(5),
        bytes(12) + b"\x88\xcc" + bytes(46),
        bytes(12) + b"\x08\x06\0",
        *map(build_ethernet_frame, packets),
        nested_frame,
        build_udp_frame(b"\xff" * 20),
        *build_tcp_frames(build_request()),
    ]
    assert ExtractedRows(frames).block.unparsed_counts == Counter(
        reason.name.lower() for reason in RejectReason if reason
    )


def test_fragment_positions_are_reported_for_ipv4_and_ipv6():
    datagram = packet_builders.build_udp_datagram(4011, 4012, bytes(40))[:16]
    packets = [build_ip_packet(17, datagram, fragment=field) for field in (0x2000, 0x2002, 4)]
    for field in 1, 17, 32:
        packets.append(build_ip_packet(44, bytes([17, 0, 0, field, 0, 0, 0, 1]) + datagram, CLIENT_IPV6, SERVER_IPV6))
    rows = ExtractedRows(map(build_ethernet_frame, packets))
    assert rows["ip.fragment"] == [FragmentPosition.FIRST, FragmentPosition.MIDDLE, FragmentPosition.LAST] * 2
    assert not rows.block.unparsed_counts


@pytest.mark.parametrize(
    ("flags", "options", "expected"),
    [
        (0xC2, b"\2\4\5\xb4\1\3\3\7", TcpProbe.NONE),
        (0x10, b"\1\1\x08\x0a" + bytes(8) + b"\1\1\5\x0a" + bytes(8), TcpProbe.NONE),
        (0, b"", TcpProbe.NO_FLAGS),
        (0x29, b"", TcpProbe.NO_ACK),
        (3, b"", TcpProbe.CONFLICTING_FLAGS),
        (0x802, b"", TcpProbe.UNUSED_FIELD),
        (2, b"\1\1\x08\x0a\xff\xff\xff\xff\0\0\0\0", TcpProbe.ODD_OPTIONS),
        (0x10, b"\1\1\x08\x0a" + bytes(8) + b"\2\4\1\x09", TcpProbe.ODD_OPTIONS),
    ],
)
def test_tcp_probe_is_classified(flags, options, expected):
    assert ExtractedRows([build_probe_frame(flags, options)]).get_column("tcp.probe") == [expected]


def test_neighbor_discovery_matches_tshark(tmp_path):
    names = ["icmpv6.nd.na.flag", "icmpv6.nd.ra.flag.prf", "icmpv6.nd.ra.router_lifetime"]
    (neighbor_flags, _, _), (_, preference, lifetime), _ = run_tshark_on_frames(NEIGHBOR_FRAMES, names, tmp_path)
    rows = ExtractedRows(NEIGHBOR_FRAMES)
    assert rows["nd.flags"] == [int(neighbor_flags, 0) >> 29, 8 + int(preference)]
    assert rows["nd.router_lifetime"] == [int(lifetime)]


def test_arp_for_the_senders_own_address_is_gratuitous():
    request = packet_builders.build_arp_packet(1)
    frames = map(build_ethernet_frame, (request, request[:24] + request[14:18]))
    assert ExtractedRows(frames).get_column("arp.gratuitous") == [0, 1]
