import subprocess

import numpy as np
import pytest

from edge_agent.sensor import row_buffer
from edge_agent.sensor.extractor import FEATURE_NAMES, read_capture
from edge_agent.sensor.publisher import RowPublisher
from edge_agent.sensor.self_traffic_filter import SelfTrafficFilter
from edge_agent.sensor.settings import SensorSettings, resolve_sensor_settings
from tests.support import services
from tests.support.command import run_command, run_failing_command, start_command
from tests.support.content_samples import MDNS_FRAME
from tests.support.environment import require_shared_data, wait_until
from tests.support.packet_builders import build_pcap
from tests.support.sensor_subscriber import build_sensor_arguments, subscribe_to_sensor
from wire.errors import WireError
from wire.messages.packets import PACKET_DTYPE, pack_address
from wire.mqtt.network_loop import TcpEndpoints
from wire.settings.sections import BrokerSettings

pytestmark = pytest.mark.slow


@pytest.fixture
def port(tmp_path):
    with services.run_mosquitto(tmp_path) as port:
        yield port


def test_all_rows_of_a_file_are_published_before_exit(port):
    capture = require_shared_data("captures/ModbusTCP.pcap")
    blocks = list(read_capture(capture))
    with subscribe_to_sensor(port) as collector:
        assert '"listening"' in run_command(*build_sensor_arguments(port, "--read", capture))
        wait_until(lambda: collector.status.get("online") is False)
    assert np.array_equal(collector.features, np.concatenate([block.features for block in blocks]))
    assert np.array_equal(collector.packets, np.concatenate([block.packets for block in blocks]))
    assert (collector.status["published"], collector.status["dropped"]) == (len(collector.features), 0)


def test_pipe_rows_are_published_and_a_killed_sensor_goes_offline(port):
    with (
        subscribe_to_sensor(port) as collector,
        start_command(*build_sensor_arguments(port, "--read", "-"), stdin=subprocess.PIPE) as process,
    ):
        process.stdin.buffer.write(require_shared_data("captures/icmp_echo.pcapng").read_bytes())
        process.stdin.flush()
        wait_until(lambda: len(collector.packets) == 8 and collector.status.get("online"))
        process.kill()
        wait_until(lambda: collector.status == {"role": "sensor", "online": False})


def test_file_replay_fails_without_a_broker(closed_port, tmp_path):
    (tmp_path / "empty.pcap").touch()
    assert "Cannot reach the MQTT broker" in run_failing_command(
        *build_sensor_arguments(closed_port, "--read", tmp_path / "empty.pcap")
    )


def test_rows_are_queued_until_connected_and_overflow_is_counted(tmp_path, monkeypatch, closed_port):
    monkeypatch.setattr(row_buffer, "MAX_BUFFER_BYTES", 1 << 20)
    port = closed_port
    settings = SensorSettings(site="site", broker=BrokerSettings(host="127.0.0.1", port=port))
    features = np.arange(20_000, dtype=np.float32)[:, None].repeat(len(FEATURE_NAMES), axis=1)
    row_publisher = RowPublisher(settings, FEATURE_NAMES, lambda endpoints: None, rows_per_second=None)
    row_publisher.enqueue_rows(features, np.zeros(len(features), PACKET_DTYPE))
    with services.run_mosquitto(tmp_path, port), subscribe_to_sensor(port) as collector:
        with row_publisher:
            row_publisher.connection.connect_in_background()
            row_publisher.wait_until_acknowledged()
        wait_until(lambda: collector.status.get("online") is False)
    assert 0 < len(collector.features) < len(features) / 4
    assert np.array_equal(collector.features, features[: len(collector.features)])
    assert collector.status["dropped"] == len(features) - len(collector.features)


@pytest.mark.parametrize(
    ("client", "server", "protocol", "is_self_traffic"),
    [
        (("10.0.0.2", 4000), ("10.0.0.1", 1883), 6, True),
        (("10.0.0.2", 4001), ("10.0.0.1", 1883), 6, True),  # after a reconnection
        (("10.0.0.2", 4002), ("10.0.0.1", 1883), 6, False),  # another program on the sensor's host
        (("10.0.0.66", 4000), ("10.0.0.1", 1883), 6, False),
        (("10.0.0.2", 4000), ("10.0.0.66", 1883), 6, False),
        (("10.0.0.2", 4000), ("10.0.0.1", 1883), 17, False),
        (("10.0.0.0", 5000), ("10.0.0.1", 1883), 6, True),  # a listed node
        (("10.0.0.0", 5000), ("10.0.0.1", 22), 6, False),
        (("10.0.0.0", 5000), ("10.0.0.66", 1883), 6, False),
        (("10.0.0.66", 1883), ("10.0.0.0", 22), 6, False),
    ],
)
def test_filter_matches_only_block_hfl_connections(client, server, protocol, is_self_traffic):
    traffic_filter = SelfTrafficFilter(1883, ["10.0.0.0"])
    for local_port in (4000, 4001):
        traffic_filter.add_connection(TcpEndpoints(("10.0.0.2", local_port), ("10.0.0.1", 1883)))
    packets = np.zeros(2, PACKET_DTYPE)
    packets["protocol"] = protocol
    for field, endpoints in (("source", (client, server)), ("destination", (server, client))):
        packets[field] = [list(pack_address(address)) for address, _ in endpoints]
        packets[f"{field}_port"] = [port for _, port in endpoints]
    assert traffic_filter.match_packets(packets).tolist() == [is_self_traffic, is_self_traffic]


def test_options_override_the_settings_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sensor.toml").write_text('name = "a"\nsite = "b"\ninterface = "c"\nbroker.host = "d"\n')
    settings = resolve_sensor_settings(None, interface=None, broker="mqtt://me:p%40ss@[::1]", site=None, name="e")
    broker = BrokerSettings(host="::1", username="me", password="p@ss")
    assert settings == SensorSettings(name="e", site="b", interface="c", broker=broker)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"site": "a/#"}, "--site takes"),
        ({"site": "a"}, "no sensor.toml"),
        *(({"broker": url}, "takes a URL") for url in ("host", "http://a", "mqtt://a:0", "mqtt://a:x")),
    ],
)
def test_invalid_options_are_rejected(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(WireError, match=message):
        resolve_sensor_settings(None, **dict.fromkeys(("interface", "broker", "site", "name")) | options)


def test_annotations_keep_their_rows_and_unparsed_packets_are_counted(port, tmp_path):
    lldp_frame = bytes(12) + b"\x88\xcc" + bytes(46)
    path = tmp_path / "names.pcap"
    path.write_bytes(build_pcap([*[lldp_frame] * (row_buffer.MAX_BATCH_ROWS + 5), MDNS_FRAME]))
    with subscribe_to_sensor(port) as collector:
        run_command(*build_sensor_arguments(port, "--read", path))
        wait_until(lambda: collector.status.get("online") is False)
    annotations = [
        (message.first + item.row, item.text) for message in collector.batches.values() for item in message.annotations
    ]
    assert annotations == [(row_buffer.MAX_BATCH_ROWS + 5, "lamp.local")]
    assert collector.status["unparsed"]["unsupported_ether_type"] == row_buffer.MAX_BATCH_ROWS + 5
