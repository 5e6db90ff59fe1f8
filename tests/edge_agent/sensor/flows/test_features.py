import io
import random
from dataclasses import replace

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge_agent.sensor.extractor import FEATURE_NAMES, read_capture
from edge_agent.sensor.fields import COLUMN_INDEX_BY_NAME, COUNTER_FEATURES
from edge_agent.sensor.flows.features import FlowTracker
from edge_agent.sensor.protocols import TCP_ACK, TCP_RST, TCP_SYN
from tools.traffic import (
    ATTACKER_ADDRESS,
    PLC_ADDRESS,
    ROUTER_ADDRESS,
    SERVER_ADDRESS,
    Capture,
    attack,
    headers,
    messages,
    site,
)
from tools.traffic.builder import TcpConnection, TrafficBuilder
from tools.traffic.headers import Host
from wire.messages.packets import PACKET_DTYPE, pack_address

CLIENT, TARGET = Host.from_address(ATTACKER_ADDRESS), Host.from_address(SERVER_ADDRESS)
FIRST_CONTEXT_COLUMN = len(COLUMN_INDEX_BY_NAME)


@pytest.fixture
def builder():
    return TrafficBuilder(random.Random(0), 1000)


def extract_rows(capture):
    blocks = list(read_capture(io.BytesIO(capture.to_bytes())))
    return np.concatenate([block.packets for block in blocks]), np.concatenate([block.features for block in blocks])


def get_nonzero_context(row):
    values = {feature.name: row[FEATURE_NAMES.index(feature.name)] for feature in COUNTER_FEATURES}
    return {name: value for name, value in values.items() if value}


def get_last_context(builder):
    return get_nonzero_context(extract_rows(Capture.from_frames(builder.frames))[1][-1])


def create_connection(builder, time, port=1883, server=TARGET):
    return TcpConnection(builder, time, CLIENT, server, port, round_trip_seconds=0.001)


def test_established_connection_has_no_context_features(builder):
    create_connection(builder, 0).perform_handshake().exchange_messages(b"request", b"response").close()
    first, *other_rows = map(get_nonzero_context, extract_rows(Capture.from_frames(builder.frames))[1])
    assert first == {"flow.opens": 1, "source.stranger": 1}
    assert not any(other_rows)


def test_repeated_ports_and_peers_are_counted_once(builder):
    for step in range(30):
        create_connection(builder, step / 100, port=1 + step % 10).attempt_connection(TCP_RST | TCP_ACK)
        create_connection(builder, step / 100, server=Host.from_address(f"192.168.5.{step % 5}")).attempt_connection(
            TCP_RST | TCP_ACK
        )
    create_connection(builder, 0.4, port=99).attempt_connection()
    context = get_last_context(builder)
    assert (context["pair.ports"], context["source.peers"], context["source.failures"]) == (10, 5, 60)


def test_unanswered_flows_count_as_failures_after_a_delay_and_then_decay(builder):
    for port in range(1, 21):
        create_connection(builder, 0, port).attempt_connection()
    failure_counts = []
    for time in (0.01, 5, 600):
        create_connection(builder, time, server=Host.from_address(PLC_ADDRESS)).attempt_connection()
        failure_counts.append(get_last_context(builder).get("source.failures", 0))
    assert failure_counts == [0, 19, 0]


def test_half_open_and_held_counts_follow_connection_state(builder):
    connections = [create_connection(builder, 0).attempt_connection(TCP_SYN | TCP_ACK) for _ in range(10)]
    for connection in connections[:7]:
        connection.send_segment(0, TCP_ACK)
    for connection in connections[:2]:
        connection.close()
    create_connection(builder, 0.1).attempt_connection()
    context = get_last_context(builder)
    assert (context["service.connections"], context["target.half_open"], context["service.held"]) == (10, 3, 5)


@pytest.mark.parametrize(
    ("port", "refusal", "acceptance"),
    [
        (1883, messages.build_mqtt_connack(5), messages.build_mqtt_connack()),
        (80, messages.build_http_response(401, 0), messages.build_http_response(200, 0)),
    ],
)
def test_successful_login_cancels_one_refusal(builder, port, refusal, acceptance):
    for step, response in enumerate([refusal] * 6 + [acceptance]):
        create_connection(builder, step / 10, port).perform_handshake().send_payload(1, response).close()
    create_connection(builder, 1, port).attempt_connection()
    assert get_last_context(builder)["service.refused"] == 5


def test_arp_poisoning_marks_arp_packets_and_relayed_frames(builder):
    remote, spoofed_router = builder.sample_remote_host(), replace(Host.from_address(ROUTER_ADDRESS), mac=CLIENT.mac)
    builder.add_udp_exchange(0, TARGET, remote, 123, b"time?", b"noon")
    builder.add_arp_exchange(1, CLIENT, TARGET)
    assert get_last_context(builder) == {}
    builder.add_arp_exchange(2, spoofed_router, TARGET, unicast=True)
    builder.add_frame(3, headers.build_arp_frame(spoofed_router, TARGET, 2, TARGET.mac))
    spoofing_counts = {"mac.unicast_requests": 1, "mac.unasked_replies": 1}
    assert get_last_context(builder) == {**spoofing_counts, "mac.claims": 1}
    builder.add_udp_exchange(4, TARGET, replace(remote, mac=CLIENT.mac), 123, b"time?", b"noon")
    assert get_last_context(builder) == {**spoofing_counts, "address.moves": 1, "mac.taken": 1}


@pytest.fixture(scope="module")
def mixed_traffic():
    """Return packets, and their rows as a tracker computes them without the parsers' details."""
    packets, rows = extract_rows(
        site(6, 20).merged(attack("syn_scan", seconds=20), attack("arp_poisoning", seconds=20))
    )
    FlowTracker().compute_features(packets, rows)
    return packets, rows


@settings(max_examples=20, deadline=None, derandomize=True)
@given(split_indices=st.lists(st.integers(0, 3000), max_size=30))
def test_features_do_not_depend_on_block_boundaries(mixed_traffic, split_indices):
    packets, expected = mixed_traffic
    features, tracker = expected.copy(), FlowTracker()
    features[:, FIRST_CONTEXT_COLUMN:] = 7
    for packet_block, rows in zip(
        np.split(packets, sorted(split_indices)), np.split(features, sorted(split_indices)), strict=True
    ):
        tracker.compute_features(packet_block, rows)
    assert np.array_equal(features, expected)


def test_backward_clock_jump_changes_under_one_percent_of_rows(mixed_traffic):
    packets, expected = mixed_traffic[0].copy(), mixed_traffic[1]
    # The time gap at the jump is lost, so put the jump at the smallest gap.
    jump_index = 501 + np.diff(packets["time"][500:1000]).argmin()
    packets["time"][jump_index:] -= 86_400 * 10**9
    features = expected.copy()
    FlowTracker().compute_features(packets, features)
    assert np.mean((features == expected).all(axis=1)) > 0.99


def test_random_records_give_finite_counts():
    rng = np.random.default_rng(0)
    packets = np.frombuffer(rng.bytes(50_000 * PACKET_DTYPE.itemsize), PACKET_DTYPE).copy()
    for name in ("source", "destination", "source_port", "destination_port", "ether_type", "protocol"):
        packets[name] = packets[name][rng.integers(3, size=len(packets))]
    features = rng.choice(np.array([0, 0, 1, 2, 4, 18, 401, -1, 1e30], np.float32), (len(packets), len(FEATURE_NAMES)))
    FlowTracker().compute_features(packets, features)
    assert np.isfinite(features).all()
    assert features[:, FIRST_CONTEXT_COLUMN:].min() == 0


def test_wrong_matrix_shape_is_rejected():
    with pytest.raises(ValueError, match="float32 columns"):
        FlowTracker().compute_features(np.zeros(3, PACKET_DTYPE), np.zeros((2, len(FEATURE_NAMES)), np.float32))


@pytest.mark.slow
def test_ten_million_sources_change_neither_memory_size_nor_other_hosts_counts(builder):
    for step in range(240):
        create_connection(builder, step / 20, port=1 + step, server=Host.from_address(PLC_ADDRESS)).attempt_connection(
            TCP_RST | TCP_ACK
        )
        if step % 10 == 0:
            TcpConnection(
                builder, step / 20 + 0.01, Host.from_address(ROUTER_ADDRESS), Host.from_address(PLC_ADDRESS), 502, 0.001
            ).perform_handshake().close()
    background_packets, expected = extract_rows(Capture.from_frames(builder.frames))
    FlowTracker().compute_features(background_packets, expected)
    block_size, start = 50_000, background_packets["time"][0]
    flood, features = np.zeros(block_size, PACKET_DTYPE), np.zeros((block_size, len(FEATURE_NAMES)), np.float32)
    flood["destination"] = np.frombuffer(pack_address(SERVER_ADDRESS), np.uint8)
    flood["protocol"], flood["source_mac"], features[:, COLUMN_INDEX_BY_NAME["tcp.flags"]] = 6, 2, TCP_SYN
    tracker, actual, virtual_sizes = FlowTracker(), expected.copy(), []
    for step in range(240):
        in_step = (background_packets["time"] - start) // 50_000_000 == step
        rows = actual[in_step]
        tracker.compute_features(background_packets[in_step], rows)
        actual[in_step] = rows
        if step < 40:
            continue
        source_ids = step * block_size + np.arange(block_size)
        flood["source"][:, :8] = (1 + source_ids).view(np.uint8).reshape(block_size, 8)
        flood["time"] = start + step * 50_000_000
        tracker.compute_features(flood, features)
        # Measure virtual size: resident size also grows when the kernel merges pages into huge pages.
        virtual_sizes.append(psutil.Process().memory_info().vms)
    assert virtual_sizes[-1] - virtual_sizes[5] < 2 << 20
    assert get_nonzero_context(features[-1])["target.sources"] > 8_000_000
    assert np.array_equal(actual, expected)
