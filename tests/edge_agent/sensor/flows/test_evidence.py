"""The columns that separate an attack from benign traffic that resembles it."""

import io
import random
from dataclasses import replace

import numpy as np
import pytest

from edge_agent.sensor.codes import SenderRole
from edge_agent.sensor.extractor import FEATURE_NAMES, read_capture
from edge_agent.sensor.flows.features import FlowTracker
from edge_agent.sensor.protocols import ARP_REQUEST, TCP_ACK, TCP_RST, TCP_SYN
from tools.traffic import ATTACKER_ADDRESS, SERVER_ADDRESS, Capture, headers, link
from tools.traffic.builder import TcpConnection, TrafficBuilder
from tools.traffic.headers import BROADCAST_MAC, Host
from tools.traffic.protocols import dns, http, logins

CLIENT, SERVER = Host.from_address(ATTACKER_ADDRESS), Host.from_address(SERVER_ADDRESS)


@pytest.fixture
def builder():
    return TrafficBuilder(random.Random(0), 10_000)


def extract_columns(builder, keeps_initiator=None):
    """Return each column by name. `keeps_initiator` selects one direction, and None keeps both."""
    capture = Capture.from_frames(builder.frames)
    if keeps_initiator is not None:
        capture = link.keep_one_direction(capture, keeps_initiator)
    rows = np.concatenate([block.features for block in read_capture(io.BytesIO(capture.to_bytes()))])
    return dict(zip(FEATURE_NAMES, rows.T, strict=True))


@pytest.mark.parametrize("keeps_initiator", [None, True, False])
def test_roles_are_correct_in_either_direction_alone(builder, keeps_initiator):
    builder.open_connection(0, CLIENT, SERVER, 60_999).exchange_messages(b"request", b"response").close()
    columns = extract_columns(builder, keeps_initiator)
    assert set(columns["flow.server_port"]) == {60_999}
    assert columns["flow.answered"][[0, -1]].tolist() == [0, 1]


def test_server_that_sends_first_in_a_mid_flow_capture_is_recognized(builder):
    connection = TcpConnection(builder, 0, CLIENT, SERVER, 8443)
    connection.send_payload(1, b"\x00" * 40)
    assert extract_columns(builder)["flow.role"].tolist() == [SenderRole.SERVER, SenderRole.CLIENT]


def test_shape_is_on_the_first_payloads_and_the_first_fin(builder):
    for session_index in range(6):
        connection = builder.open_connection(30 * session_index, CLIENT, SERVER, 7000, 0.001)
        for size in range(10, 20):
            connection.exchange_messages(b"a" * size, b"b" * 10 * size)
        connection.close()
    columns = extract_columns(builder)
    shape_indices = np.flatnonzero(columns["flow.client_bytes"])
    assert len(shape_indices) == 6 * (4 + 4 + 1)
    expected = {"flow.client_size_1": 10, "flow.client_size_2": 11, "flow.server_size_1": 100}
    expected |= {"flow.client_bytes": 145, "flow.server_bytes": 1450, "service.period": 30, "service.regularity": 8}
    assert {name: columns[name][shape_indices[-1]] for name in expected} == expected


@pytest.mark.parametrize(("interval_seconds", "expected_count"), [(0, 28), (60, 22)])
def test_failed_ports_count_without_a_timeout_and_for_an_hour(builder, interval_seconds, expected_count):
    for port in range(1, 31):
        TcpConnection(builder, port * interval_seconds, CLIENT, SERVER, port).attempt_connection()
    assert extract_columns(builder)["scan.ports"][-1] == expected_count


@pytest.mark.parametrize("keeps_initiator", [None, True, False])
def test_successful_connections_are_not_failed_ports(builder, keeps_initiator):
    for port in range(1, 31):
        builder.open_connection(port, CLIENT, SERVER, port).close()
    assert not extract_columns(builder, keeps_initiator)["scan.ports"].any()


def test_resets_show_a_scan_whose_probes_were_not_captured(builder):
    for port in range(1, 31):
        TcpConnection(builder, port / 100, CLIENT, SERVER, port, 0.001).attempt_connection(TCP_RST | TCP_ACK)
    assert extract_columns(builder, keeps_initiator=False)["scan.ports"][-1] == 29


def test_broadcasts_are_not_probes(builder):
    for port in range(1, 100):
        builder.add_datagram(port / 10, CLIENT, Host.from_address("255.255.255.255"), (5560, port), b"")
    columns = extract_columns(builder)
    assert columns["flow.multicast"].all()
    assert not columns["scan.ports"].any()


@pytest.mark.parametrize("shift_seconds", [5, 1_700_000_000])
def test_interleaved_clocks_give_the_counts_of_one_clock(builder, shift_seconds):
    for port in range(1, 201):
        TcpConnection(builder, port / 100, CLIENT, SERVER, port).attempt_connection(flags=TCP_SYN)
    (block,) = read_capture(io.BytesIO(Capture.from_frames(builder.frames).to_bytes()))
    packets, rows, column = block.packets.copy(), block.features.copy(), FEATURE_NAMES.index("pair.ports")
    packets["time"][1::2] -= shift_seconds * 10**9
    FlowTracker().compute_features(packets, rows)
    assert rows[-1, column] == pytest.approx(block.features[-1, column], abs=1)


@pytest.mark.parametrize("keeps_initiator", [None, True])
@pytest.mark.parametrize(("succeeds", "expected_count"), [(True, 0), (False, 18)])
def test_only_failed_ssh_sessions_are_counted(builder, keeps_initiator, succeeds, expected_count):
    for index in range(20):
        connection = builder.open_connection(index * 5, CLIENT, SERVER, 902, 0.001)
        logins.add_ssh_login(connection, [("root", "secret")], succeeds)
        connection.close()
    assert extract_columns(builder, keeps_initiator)["login.sessions"].max() == pytest.approx(expected_count, abs=1)


@pytest.mark.parametrize(("password_count", "expected_count"), [(1, 1), (20, 20)])
def test_repeated_password_is_one_guess(builder, password_count, expected_count):
    for index in range(20):
        connection = builder.open_connection(index, CLIENT, SERVER, 21, 0.001)
        logins.add_ftp_login(connection, [("root", f"pin{index % password_count:04}")], False)
    assert extract_columns(builder)["login.guesses"].max() == expected_count


@pytest.mark.parametrize(("path_count", "expected_count"), [(2, 2), (30, 29)])
def test_repeated_missing_path_is_one_error(builder, path_count, expected_count):
    client = http.HttpClient(builder, CLIENT, SERVER)
    for index in range(30):
        client.send_request(index / 5, f"/{index % path_count}", 404)
    assert extract_columns(builder)["service.errors"].max() == pytest.approx(expected_count, abs=1)


@pytest.mark.parametrize(("name_count", "expected_bytes"), [(2, 100), (20, 1000)])
def test_repeated_subdomain_is_counted_once(builder, name_count, expected_bytes):
    for index in range(20):
        dns.add_lookup(builder, index / 100, (CLIENT, SERVER), f"{index % name_count:050}.example.com")
    assert extract_columns(builder)["domain.new_bytes"].max() == pytest.approx(expected_bytes, rel=0.03)


@pytest.mark.parametrize(("kept_fragments", "expected_count"), [(slice(None, None, -1), 0), (slice(1), 49)])
def test_only_incomplete_datagrams_are_counted(builder, kept_fragments, expected_count):
    frame = headers.build_udp_frame(CLIENT, SERVER, (40_000, 2049), bytes(4000))
    for index in range(50):
        for fragment in headers.fragment_frame(frame, index)[kept_fragments]:
            builder.add_frame(index / 1000, fragment)
    assert extract_columns(builder)["target.fragments"][-1] == expected_count


@pytest.mark.parametrize(("interval_seconds", "expected_count"), [(1, 1), (10, 3)])
def test_announcements_count_fully_only_after_a_failover_would_have_ended(builder, interval_seconds, expected_count):
    builder.add_arp_exchange(0, CLIENT, SERVER)
    claimant = replace(SERVER, mac=CLIENT.mac)
    for index in range(5):
        frame = headers.build_arp_frame(claimant, claimant, ARP_REQUEST, BROADCAST_MAC)
        builder.add_frame(1 + index * interval_seconds, frame)
    assert extract_columns(builder)["address.announcements"][-1] == expected_count
