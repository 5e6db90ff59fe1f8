"""Tests of live capture. All interfaces and packets stay in namespaces that the test creates."""

import random
import socket
import subprocess
from contextlib import ExitStack, closing

import numpy as np
import pytest

from edge_agent.health.status import Heartbeat
from edge_agent.sensor.capture.interface import InterfaceCapture
from edge_agent.sensor.extractor import FEATURE_NAMES, FeatureExtractor
from edge_agent.sensor.health import SensorHealth
from tests.support.command import COMMAND, read_until, run_failing_command, start_command
from tests.support.environment import require_program, wait_until
from tests.support.namespaces import create_namespaces, create_veth_pair
from tests.support.sensor_subscriber import (
    BROKER_PORT,
    build_sensor_arguments,
    run_anonymous_broker,
    subscribe_to_sensor,
)
from wire.errors import WireError

pytestmark = pytest.mark.slow

UDP_PORT = 9999


@pytest.fixture
def isolated_namespace():
    with create_namespaces(1) as (namespace,), namespace.enter_namespace():
        yield namespace


def send_datagrams(datagram_count, payload_bytes=10):
    """Send datagrams to a socket on the current namespace's loopback interface."""
    with socket.socket(type=socket.SOCK_DGRAM) as udp_socket:
        udp_socket.bind(("127.0.0.1", UDP_PORT))
        for _ in range(datagram_count):
            udp_socket.sendto(bytes(payload_bytes), ("127.0.0.1", UDP_PORT))


def test_self_traffic_is_ignored_across_reconnections_and_other_clients_are_not(tmp_path):
    with create_namespaces(2) as (server, device):
        create_veth_pair(server, "10.9.0.1/24", device, "10.9.0.2/24")
        with (
            device.enter_namespace(),
            start_command(*build_sensor_arguments(BROKER_PORT, "--interface", "wire", host="10.9.0.1")) as process,
        ):
            read_until(process, "Cannot reach the MQTT broker")
            with server.enter_namespace(), run_anonymous_broker(tmp_path):
                read_until(process, '"listening"')
            read_until(process, "Cannot reach the MQTT broker")
            with (
                server.enter_namespace(),
                run_anonymous_broker(tmp_path),
                subscribe_to_sensor(BROKER_PORT) as collector,
            ):
                read_until(process, '"listening"')
                with device.enter_namespace(), socket.create_connection(("10.9.0.1", BROKER_PORT)) as other_client:
                    port = other_client.getsockname()[1]
                    wait_until(lambda: (collector.packets["source_port"] == port).sum() == 2)
                    packets, features = collector.packets, collector.features
                process.terminate()
                assert process.wait() == 0
                wait_until(lambda: collector.status.get("online") is False)
    tcp_rows = np.flatnonzero(packets["protocol"] == socket.IPPROTO_TCP)
    assert packets["source_port"][tcp_rows].tolist() == [port, BROKER_PORT, port]
    # The sensor has connected to this service at least three times, and those connections are not counted.
    assert features[
        tcp_rows[0], [FEATURE_NAMES.index("flow.opens"), FEATURE_NAMES.index("service.connections")]
    ].tolist() == [1, 0]
    assert collector.status["packets"] - collector.status["published"] == collector.status["ignored"] > 10


def test_loopback_packets_are_not_duplicated(isolated_namespace):
    with closing(InterfaceCapture("lo")) as interface:
        send_datagrams(2000)
        send_datagrams(1, payload_bytes=1000)
        lengths = []
        wait_until(
            lambda: (frames := interface.read_frames()) and (lengths.extend(frames.captured_lengths) or 1042 in lengths)
        )
        assert lengths == [52] * 2000 + [1042]
        assert interface.count_missed_packets() == 0


def test_ring_overflow_is_counted(isolated_namespace):
    with closing(InterfaceCapture("lo")) as interface:
        send_datagrams(400, payload_bytes=60_000)
        captured_count = 0
        while (frames := interface.read_frames()) is not None:
            captured_count += len(frames)
        assert 0 < captured_count < 400
        assert interface.count_missed_packets() == 400 - captured_count


def test_capture_resumes_after_link_down_and_interface_recreation(caplog):
    def is_datagram_captured(payload_bytes):
        with sender_namespace.enter_namespace(), socket.socket(type=socket.SOCK_DGRAM) as sender:
            sender.sendto(bytes(payload_bytes), ("10.9.0.1", UDP_PORT))
        return (frames := interface.read_frames()) and payload_bytes + 42 in frames.captured_lengths

    with create_namespaces(2) as (capture_namespace, sender_namespace), capture_namespace.enter_namespace():
        create_veth_pair(capture_namespace, "10.9.0.1/24", sender_namespace, "10.9.0.2/24")
        with closing(InterfaceCapture("wire")) as interface:
            assert "promiscuity 1" in capture_namespace.run_ip("-d", "link", "show", "wire")
            capture_namespace.run_ip("link", "set", "wire", "down")
            wait_until(lambda: interface.read_frames() is None and "is down" in caplog.text)
            capture_namespace.run_ip("link", "set", "wire", "up")
            wait_until(lambda: is_datagram_captured(300))
            capture_namespace.run_ip("link", "delete", "wire")
            wait_until(lambda: interface.read_frames() is None)
            create_veth_pair(capture_namespace, "10.9.0.1/24", sender_namespace, "10.9.0.2/24")
            wait_until(lambda: is_datagram_captured(400))


def test_missing_capability_error_explains_how_to_grant_it(isolated_namespace):
    drop_net_raw = [require_program("setpriv"), "--bounding-set=-net_raw", "--inh-caps=-net_raw"]
    result = subprocess.run(
        [*drop_net_raw, *COMMAND, *build_sensor_arguments(BROKER_PORT, "--interface", "lo")], capture_output=True
    )
    assert result.returncode == 1
    assert result.stderr.startswith(b"blockhfl: Capturing on lo needs")
    assert b"AmbientCapabilities=CAP_NET_RAW" in result.stderr


def test_unknown_interface_error_lists_the_interfaces(isolated_namespace):
    assert "Choose from: lo" in run_failing_command(*build_sensor_arguments(BROKER_PORT, "--interface", "eht0"))


def test_monitor_mode_interface_is_rejected(isolated_namespace, monkeypatch):
    radiotap_address = ("lo", 0, 0, 803, b"")
    monkeypatch.setattr(socket.socket, "getsockname", lambda _: radiotap_address)
    with pytest.raises(WireError, match="monitor-mode"):
        InterfaceCapture("lo")


def test_sensor_reports_an_interface_without_a_carrier():
    health = SensorHealth(10, Heartbeat(), [])
    health.interface_name = "wire"
    with create_namespaces(2) as (namespace, peer_namespace), namespace.enter_namespace():
        assert [problem.code for problem in health.list_problems()] == ["interface_down"]
        create_veth_pair(namespace, "10.9.0.1/24", peer_namespace, "10.9.0.2/24")
        wait_until(lambda: not health.list_problems())
        peer_namespace.run_ip("link", "set", "wire", "down")
        assert [problem.code for problem in wait_until(health.list_problems)] == ["interface_down"]


@pytest.mark.parametrize(("server_host", "client_host"), [("10.9.0.1", "10.9.0.2"), ("fd00::1", "fd00::2")])
def test_offloaded_frames_are_split_into_the_segments_of_the_wire(server_host, client_host):
    payload, family = random.Random(0).randbytes(60_000), socket.AF_INET6 if ":" in server_host else socket.AF_INET
    with create_namespaces(2) as (server, client), ExitStack() as stack:
        create_veth_pair(server, f"{server_host}/24", client, f"{client_host}/24")
        with server.enter_namespace():
            listener = stack.enter_context(socket.create_server((server_host, 9999), family=family))
        with client.enter_namespace():
            interface = stack.enter_context(closing(InterfaceCapture("wire")))
            stack.enter_context(socket.create_connection((server_host, 9999), 30)).sendall(payload)
            assert stack.enter_context(listener.accept()[0]).recv(len(payload), socket.MSG_WAITALL) == payload
            extractor, segments, frame_lengths = FeatureExtractor(), {}, set()
            columns = [FEATURE_NAMES.index(name) for name in ("tcp.seq", "tcp.len")]

            def read_segments():
                if frames := interface.read_frames():
                    frame_lengths.update(frames.wire_lengths.tolist())
                    values = extractor.extract_block(frames).features[:, columns].astype(int).tolist()
                    for (sequence, length), end in zip(values, frames.offsets + frames.captured_lengths, strict=True):
                        if length:
                            segments[sequence] = frames.data[end - length : end].tobytes()
                return sum(map(len, segments.values())) >= len(payload)

            wait_until(read_segments)
    assert max(frame_lengths) == 1514
    assert b"".join(segments[sequence] for sequence in sorted(segments)) == payload
