"""A `run` site joins a fleet whose other site has a separate gateway, agent, sensor and Mosquitto."""

import shutil
import subprocess
from contextlib import ExitStack

import pytest
from msgspec.structs import replace

from edge_agent.baseline.store import BaselineStore
from edge_agent.sensor.settings import SensorSettings
from fog_gateway.membership.certificate_authority import get_tls_paths
from tests.support import services
from tests.support.command import read_until, start_command
from tests.support.environment import wait_until
from tests.support.fleet import invoke_cli, run_kit_broker
from tests.support.site_api import create_api_client
from tests.support.site_process import ApiReader, start_site
from tools import traffic
from tools.embedded.ports import reserve_port
from tools.errors import RunError
from tools.traffic import ATTACKER_ADDRESS, PLC_ADDRESS, SERVER_ADDRESS, attack
from wire.errors import BlockHflError
from wire.http.token import read_token
from wire.mqtt import topics
from wire.mqtt.connection import MqttConnection
from wire.settings.loader import load_settings

pytestmark = pytest.mark.slow

WRITER_ADDRESS, OTHER_WRITER_ADDRESS = "192.168.1.77", "192.168.1.88"


class FleetSite(ApiReader):
    """The fleet's site `north`, with a SIEM reader that subscribes to every topic."""

    def __init__(self, directory, stack):
        self.kits = directory / "fleet" / "kits"
        self.fleet_options = ["--fleet", str(directory / "fleet")]
        grpc_port, broker_port, http_port = (stack.enter_context(reserve_port()) for _ in range(3))
        address = f"north=127.0.0.1:{grpc_port},broker=127.0.0.1:{broker_port},http=127.0.0.1:{http_port}"
        chain_url, store = stack.enter_context(services.run_anvil()), str(directory / "store")
        invoke_cli(["init", "--chain", chain_url, "--ipfs", store, "--fund", "--site", address, *self.fleet_options])
        for role, name in (("agent", "pi"), ("sensor", "door"), ("reader", "siem")):
            invoke_cli(["enroll", role, name, "--site", "north", "--offline", *self.fleet_options])
        stack.enter_context(run_kit_broker(self.kits / "north"))
        self.siem_topics = []
        broker = load_settings(self.kits / "door" / "sensor.toml", SensorSettings).broker
        siem_broker = replace(broker, tls=get_tls_paths(self.kits / "siem"))
        stack.enter_context(MqttConnection(siem_broker, "siem", ["#"], lambda topic, _: self.siem_topics.append(topic)))
        with (self.kits / "north" / "gateway.toml").open("a") as settings_file:
            settings_file.write("\n[timing]\ninterval = 0\npoll = 0.5\n")
        gateway = stack.enter_context(start_command("gateway", cwd=self.kits / "north"))
        agent = stack.enter_context(start_command("agent", cwd=self.kits / "pi"))
        self.sensor = stack.enter_context(
            start_command("sensor", "--read", "-", cwd=self.kits / "door", stdin=subprocess.PIPE)
        )
        for process in (gateway, agent, self.sensor):
            read_until(process, '"listening"')
        token = read_token(self.kits / "north" / "north-state" / "api.token")
        self.api = stack.enter_context(create_api_client(f"127.0.0.1:{http_port}", token))
        self.sensor.stdin.buffer.write(traffic.Capture(()).encode_header())

    def send_capture(self, capture):
        self.sensor.stdin.buffer.write(capture.encode_records())
        self.sensor.stdin.flush()


@pytest.fixture(scope="module")
def north(tmp_path_factory):
    with ExitStack() as stack:
        yield FleetSite(tmp_path_factory.mktemp("north"), stack)


def test_gateway_stores_packets_that_a_reader_cannot_receive(north, tmp_path):
    scan = attack("syn_scan", ATTACKER_ADDRESS, SERVER_ADDRESS, 5, 0.5)
    north.send_capture(traffic.site(0, 10).merged(scan))
    incident = north.wait_for_incident("class=Scanning")
    packets = north.download_packets(incident, tmp_path, min(len(scan), 1000))
    assert [int(packet[2]) for packet in packets] == [len(frame.data) for frame in scan.frames[:1000]]
    # The broker delivers in order, so a later status proves that the reader has received all that it will.
    message_count = len(north.siem_topics)
    wait_until(lambda: topics.format_status_topic("north", "door") in north.siem_topics[message_count:])
    assert {topics.parse_topic_kind(topic) for topic in north.siem_topics} <= {"alerts", "status", "certificates"}


def test_joined_site_keeps_its_state_and_its_label_teaches_the_fleet(north, tmp_path, closed_port):
    state_directory, kit_directory = tmp_path / "state", tmp_path / "south"
    state_directory.mkdir()
    (state_directory / "agent.toml").write_text("[baseline]\nlearning_hours = 0.025\n")
    with start_site(state_directory, "--read", "-") as site:
        site.send_capture(traffic.site(0, 150).merged(attack("modbus_writes", WRITER_ADDRESS, PLC_ADDRESS, 120, 20)))
        incident = site.wait_for_incident(f"class=Unknown&address={WRITER_ADDRESS}")
        verdict = {"kind": "correct", "class": "Injection"}
        site.api.post(f"/api/incidents/{incident['id']}/verdict", json=verdict).raise_for_status()
        site.wait_for(lambda: [label["outcome"] for label in site.get_json("labels")] == ["learnt"])
        incident_ids = {item["id"] for item in site.list_incidents()}
        site.stop_cleanly()
    baseline_keys = {entry.key for entry in BaselineStore(state_directory / "agent").list_entries()}
    north.send_capture(attack("modbus_writes", "192.168.1.87", PLC_ADDRESS, 1000, 20, seed=1))

    with reserve_port() as grpc_port:
        invoke_cli(["enroll", "gateway", f"south=127.0.0.1:{grpc_port}", "--fund", *north.fleet_options])
        shutil.copytree(north.kits / "south", kit_directory)
        settings_path, join_command = (
            kit_directory / "gateway.toml",
            ["join", str(kit_directory), "--state", str(state_directory)],
        )
        # As on a machine of its own, the fleet's store is not available there.
        settings_text = settings_path.read_text().replace(
            str(north.kits.parents[1] / "store"), f"http://127.0.0.1:{closed_port}"
        )
        settings_path.write_text(settings_text.replace("chain_id = ", "chain_id = 1"))
        with pytest.raises(BlockHflError, match="the federation is on chain"):
            invoke_cli(join_command)
        assert not list(state_directory.glob("*kit*")) + list(state_directory.glob(".join*"))
        settings_path.write_text(settings_text)
        assert "joined the fleet as south" in invoke_cli(join_command)
        with pytest.raises(RunError, match="joined a fleet already"):
            invoke_cli(join_command)
        shutil.rmtree(kit_directory)

        with start_site(state_directory, "--read", "-") as site:
            (label,) = site.wait_for(
                lambda: [item for item in site.get_json("labels") if item["outcome"] == "learnt" and item["round"] > 1]
            )
            assert site.get_json("site")["name"] == "south"
            assert {item["id"] for item in site.list_incidents()} == incident_ids
            assert site.wait_for(lambda: site.get_json("rounds")["items"][0]["signers"] == ["north", "south"])
            north.wait_for(lambda: label["round"] in [device["round"] for device in north.get_json("devices")])
            assert not north.list_incidents("class=Injection")
            north.send_capture(attack("modbus_writes", OTHER_WRITER_ADDRESS, PLC_ADDRESS, 2000, 20, seed=2))
            taught_incident = north.wait_for_incident(f"class=Injection&address={OTHER_WRITER_ADDRESS}")
            assert north.get_json(f"incidents/{taught_incident['id']}/provenance")["sites"] == ["south"]
            site.stop_cleanly()
    assert {entry.key for entry in BaselineStore(state_directory / "agent").list_entries()} >= baseline_keys != set()
