"""End-to-end test from live packets to an alert, with real services in two network namespaces."""

import json
import socket
import subprocess
from contextlib import ExitStack

import pytest
from msgspec.structs import replace

from edge_agent.settings import AgentSettings
from models import starter
from tests.support.agent_harness import open_agent_harness
from tests.support.command import read_until, start_command
from tests.support.environment import require_program, wait_until
from tests.support.namespaces import create_namespaces, create_veth_pair
from tests.support.sensor_subscriber import BROKER_PORT, build_sensor_arguments, run_anonymous_broker
from wire.mqtt import topics
from wire.mqtt.connection import MqttConnection
from wire.settings import loader
from wire.settings.sections import BrokerSettings

pytestmark = pytest.mark.slow

SERVER, DEVICE, SCANNER = "10.9.0.1", "10.9.0.2", "10.9.0.66"
PORTS = range(1, 301)
LOCAL_BROKER = BrokerSettings(host="127.0.0.1", port=BROKER_PORT)


def install_starter_model(directory, monkeypatch):
    """Install the model and return the agent's settings path. The gateway's threads must not enter a namespace."""
    monkeypatch.setattr("tests.support.agent_harness.make_model_bytes", lambda round: starter.MODEL_PATH.read_bytes())
    with open_agent_harness(directory) as harness:
        harness.gateway.publish_round(1)
        with harness.run_agent():
            wait_until(lambda: harness.status.get("round") == 1)
    harness.settings_path.write_bytes(
        loader.encode_settings(replace(loader.load_settings(harness.settings_path, AgentSettings), broker=LOCAL_BROKER))
    )
    return harness.settings_path


def publish_readings():
    readings = "".join(f"{20 + index / 10}\n" for index in range(30))
    command = [require_program("mosquitto_pub"), "-h", SERVER, "-q", "1", "-t", "plant/temperature", "-l"]
    subprocess.run(command, input=readings, text=True, check=True, timeout=30)


def scan_ports():
    for port in PORTS:
        with socket.socket() as probe:
            probe.settimeout(1)
            probe.bind((SCANNER, 0))
            probe.connect_ex((SERVER, port))


def test_port_scan_raises_exactly_one_incident(tmp_path, monkeypatch):
    alerts, status = [], {}

    def record_message(topic, payload):
        if "/alerts/" in topic:
            alerts.append(json.loads(payload))
        else:
            status[topics.parse_device_name(topic)] = json.loads(payload)

    with create_namespaces(2) as (server, device), ExitStack() as stack:
        agent_settings = install_starter_model(tmp_path, monkeypatch)
        create_veth_pair(server, f"{SERVER}/24", device, f"{DEVICE}/24")
        device.run_ip("address", "add", f"{SCANNER}/24", "dev", "wire")
        with server.enter_namespace():
            stack.enter_context(run_anonymous_broker(tmp_path))
            subscriptions = [topics.format_alerts_topic("site", "+"), topics.format_status_topic("site", "+")]
            stack.enter_context(MqttConnection(LOCAL_BROKER, "operator", subscriptions, record_message))
            agent = stack.enter_context(start_command("agent", agent_settings))
        read_until(agent, '"listening"')
        with device.enter_namespace():
            # The sensor publishes over the interface that it captures on.
            sensor = stack.enter_context(
                start_command(*build_sensor_arguments(BROKER_PORT, "--interface", "wire", host=SERVER))
            )
            read_until(sensor, '"listening"')
            publish_readings()
            scan_ports()
            publish_readings()
        wait_until(lambda: alerts and status.get("sensor", {}).get("published", 0) > 2 * len(PORTS))
        sensor.terminate()
        assert sensor.wait() == 0
        wait_until(lambda: not status["sensor"]["online"])
        wait_until(lambda: status.get("pi", {}).get("scored") == status["sensor"]["published"])
        agent.terminate()
        wait_until(lambda: not status["pi"]["online"])

    incidents = {
        (alert["blockhfl"]["incident"], alert["blockhfl"]["class"], alert["src_ip"], alert["dest_ip"])
        for alert in alerts
    }
    assert [incident[1:] for incident in incidents] == [("Scanning", SCANNER, SERVER)]
    assert status["sensor"]["dropped"] == status["sensor"]["missed"] == 0
