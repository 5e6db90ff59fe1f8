import io
import os
import subprocess
import sys

import numpy as np
import pytest

from edge_agent.sensor.capture import pcap_reader
from edge_agent.sensor.extractor import FEATURES, FeatureExtractor, FrameBatch, read_capture
from edge_agent.sensor.fields import COLUMN_INDEX_BY_NAME
from edge_agent.sensor.parsing.conversations import TCP_TABLE_SIZE
from models.schema import encode_text
from models.tables import known_formats
from tests.edge_agent.sensor.tshark_oracle import compare_with_tshark, run_tshark
from tests.support import packet_builders
from tests.support.environment import REPOSITORY_ROOT, require_shared_data
from wire.messages.packets import ETHER_TYPE_ARP, format_address

NO_REASSEMBLY_OPTIONS = ["-o", "ip.defragment:FALSE", "-o", "ipv6.defragment:FALSE"]


def extract_rows(frames, link_type=1):
    blocks = list(read_capture(io.BytesIO(packet_builders.build_pcap(frames, link_type))))
    return np.concatenate([block.features for block in blocks]), np.concatenate([block.packets for block in blocks])


def test_features_include_every_edge_iiotset_column():
    used_columns = [
        name for name in known_formats.EDGE_IIOTSET_COLUMNS if name not in known_formats.EDGE_IIOTSET_DROPPED_COLUMNS
    ]
    assert len(used_columns) == 46
    assert set(map(known_formats.get_known_feature, used_columns)) <= set(FEATURES)


@pytest.mark.slow
def test_fields_match_tshark_on_public_captures():
    paths = sorted(require_shared_data("captures").iterdir())
    assert len(paths) >= 12
    for path in paths:
        frame_count, mismatches = compare_with_tshark(path)
        assert len(mismatches) <= frame_count / 1000, (path.name, list(mismatches.items())[:5])


@pytest.mark.parametrize("name", packet_builders.LINK_ENCAPSULATIONS)
def test_fields_match_tshark_for_every_protocol_and_link_type(name, tmp_path):
    link_type, encapsulate = packet_builders.LINK_ENCAPSULATIONS[name]
    packets = [
        packet for packet in packet_builders.build_protocol_samples() if packet[0] or name not in ("raw", "loopback")
    ]
    path = tmp_path / "generated.pcap"
    path.write_bytes(packet_builders.build_pcap(map(encapsulate, packets), link_type))
    assert compare_with_tshark(path, *NO_REASSEMBLY_OPTIONS) == (len(packets), {})


def test_streams_are_distinguished_by_each_address_and_port():
    hosts = [(f"192.0.2.{index}", packet_builders.SERVER_IPV4) for index in range(3, 23)] + [
        (f"2001:db8::{index}", packet_builders.SERVER_IPV6) for index in range(3, 23)
    ]
    ports = [(53, index) for index in range(4000, 4005)] + [(index, 53) for index in range(4000, 4005)]
    packets = [
        packet_builders.build_ip_packet(17, packet_builders.build_udp_datagram(*pair, b""), *addresses)
        for addresses in hosts
        for pair in ports
    ]
    features, _ = extract_rows(packets * 2, 101)
    assert features[:, COLUMN_INDEX_BY_NAME["udp.stream"]].tolist() == list(range(len(packets))) * 2


def test_addresses_and_ports_match_tshark(tmp_path):
    packets = [packet for packet in packet_builders.build_protocol_samples() if packet[0]]
    path = tmp_path / "generated.pcap"
    path.write_bytes(packet_builders.build_pcap(packets, 101))
    names = ["ip.src", "ipv6.src", "ip.dst", "ipv6.dst", "tcp.srcport", "udp.srcport", "tcp.dstport", "udp.dstport"]
    for packet, cells in zip(
        extract_rows(packets, 101)[1], run_tshark(path, names, *NO_REASSEMBLY_OPTIONS), strict=True
    ):
        source, target, *ports = (
            first_cell + second_cell for first_cell, second_cell in zip(cells[::2], cells[1::2], strict=True)
        )
        assert format_address(packet["source"].tobytes()) == source
        assert format_address(packet["destination"].tobytes()) == target
        # An ICMP error's record does not take the ports of the packet that it quotes.
        expected = [int(port or 0) * (packet["protocol"] in (6, 17)) for port in ports]
        assert [packet["source_port"], packet["destination_port"]] == expected


def test_arp_record_uses_the_sender_fields():
    sender_mac = bytes(range(2, 8))
    _, (packet,) = extract_rows([packet_builders.build_ethernet_frame(packet_builders.build_arp_packet(2, sender_mac))])
    assert (packet["ether_type"], packet["source_mac"].tobytes()) == (ETHER_TYPE_ARP, sender_mac + b"\0\0")
    assert [format_address(packet[field].tobytes()) for field in ("source", "destination")] == [
        packet_builders.CLIENT_IPV4,
        packet_builders.SERVER_IPV4,
    ]


def test_cooked_broadcast_and_outgoing_arp_request_are_not_unicast():
    link_type, encapsulate = packet_builders.LINK_ENCAPSULATIONS["cooked"]
    types_and_opcodes = (0, 1), (1, 1), (4, 1), (4, 2)
    features, _ = extract_rows(
        [
            bytes([0, packet_type]) + encapsulate(packet_builders.build_arp_packet(opcode))[2:]
            for packet_type, opcode in types_and_opcodes
        ],
        link_type,
    )
    assert features[:, COLUMN_INDEX_BY_NAME["eth.dst.ig"]].tolist() == [0, 1, 1, 0]


def test_rows_do_not_depend_on_batch_size(monkeypatch):
    frames = list(map(packet_builders.build_ethernet_frame, packet_builders.build_protocol_samples()))
    features, packets = extract_rows(frames)
    monkeypatch.setattr(pcap_reader, "MAX_BATCH_FRAMES", 3)
    assert [array.tobytes() for array in extract_rows(frames)] == [features.tobytes(), packets.tobytes()]


def test_syn_flood_does_not_evict_an_open_connection():
    *initial_packets, publish = packet_builders.build_tcp_session(
        4000, 1883, [b"\xc0\0", packet_builders.build_mqtt_packet(0x30, packet_builders.encode_length_prefixed(b"t"))]
    )[:5]
    extractor = FeatureExtractor()

    def extract_features(frames, time):
        frame_count, frame_length = frames.shape
        frame_arrays = (np.full(frame_count, value) for value in (frame_length, frame_length, time, 101))
        return extractor.extract_block(
            FrameBatch(frames.ravel(), np.arange(frame_count) * frame_length, *frame_arrays)
        ).features

    def build_frame_matrix(packet):
        return np.frombuffer(packet, np.uint8)[None]

    for packet in initial_packets:
        extract_features(build_frame_matrix(packet), 1)
    flood = build_frame_matrix(
        packet_builders.build_ip_packet(6, packet_builders.build_tcp_segment(1, 1883, 5, 0, packet_builders.TCP_SYN))
    ).repeat(TCP_TABLE_SIZE // 8, axis=0)
    for step in range(40):
        flood[:, 12:16] = np.random.default_rng(step).integers(256, size=(len(flood), 4))
        extract_features(flood, 2 + step)
    (row,) = extract_features(build_frame_matrix(publish), 99)
    assert (row[COLUMN_INDEX_BY_NAME["tcp.seq"]], row[COLUMN_INDEX_BY_NAME["mqtt.topic"]]) == (3, encode_text("t"))


@pytest.mark.slow
@pytest.mark.timeout(600)  # It compiles the sensor again, with bounds checks.
def test_fuzzing_finds_no_crash_and_no_read_out_of_bounds():
    # Kernels compiled with bounds checks need a separate cache directory.
    cache_directory = REPOSITORY_ROOT / ".pytest_cache" / "numba-with-bounds-checks"
    result = subprocess.run(
        [sys.executable, "-m", "tests.edge_agent.sensor.fuzz"],
        cwd=REPOSITORY_ROOT,
        env={**os.environ, "NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(cache_directory)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-3000:]


def test_the_docs_list_every_field():
    page = (REPOSITORY_ROOT / "docs" / "sensor.md").read_text("utf-8")
    assert [name for name in COLUMN_INDEX_BY_NAME if f"`{name}`" not in page] == []
