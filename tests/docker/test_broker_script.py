"""The script with which systemd, Compose and Kubernetes start Mosquitto."""

import getpass
import os
import socket
import subprocess
from pathlib import Path

import pytest

from tests.docker.definitions import DOCKER_DIRECTORY
from tests.support import services
from tests.support.environment import require_program
from wire.mqtt.connection import MqttConnection
from wire.settings.sections import BrokerSettings
from wire.storage.damage_report import list_damage_problems

SCRIPT_PATH = DOCKER_DIRECTORY / "kubernetes" / "base" / "broker.sh"
READY_PATTERN = r"mosquitto version \S+ running"


@pytest.fixture
def command(tmp_path, closed_port):
    """The command that starts a broker in `tmp_path`, whose database holds a retained message."""
    (tmp_path / "mosquitto.conf").write_text(
        f"listener {closed_port} 127.0.0.1\nallow_anonymous true\npersistence true\nuser {getpass.getuser()}\n"
    )
    search_path = f"{Path(require_program('mosquitto')).parent}{os.pathsep}{os.environ['PATH']}"
    command = ["env", "-C", tmp_path, f"PATH={search_path}", "sh", SCRIPT_PATH]
    broker = BrokerSettings(host="127.0.0.1", port=closed_port)
    with services.run_service(command, READY_PATTERN), MqttConnection(broker, "test") as connection:
        connection.publish_message("topic", bytes(1000), retain=True).wait_for_publish(30)
    return command


@pytest.mark.parametrize("byte_count", [0, 10, 500])
def test_truncated_database_is_set_aside_and_reported(command, tmp_path, byte_count):
    path = tmp_path / "mosquitto.db"
    path.write_bytes(data := path.read_bytes()[:byte_count])
    with services.run_service(command, READY_PATTERN):
        assert [path.read_bytes() for path in tmp_path.glob("mosquitto.db.damaged-*")] == [data]
    assert "mosquitto.db was damaged" in list_damage_problems([tmp_path])[0].cause


def test_busy_port_is_not_taken_for_damage(command, tmp_path, closed_port):
    data = (tmp_path / "mosquitto.db").read_bytes()
    with socket.create_server(("127.0.0.1", closed_port)):
        assert subprocess.run(command, capture_output=True, timeout=60).returncode == 1
    assert (tmp_path / "mosquitto.db").read_bytes() == data and not list_damage_problems([tmp_path])


@pytest.mark.parametrize("name", ["compose.yaml", "kubernetes/base/gateway.yaml", "systemd/blockhfl-broker@.service"])
def test_each_definition_starts_the_broker_through_the_script(name):
    text = (DOCKER_DIRECTORY / name).read_text()
    assert "/broker.sh" in text and "mosquitto.conf" not in text
