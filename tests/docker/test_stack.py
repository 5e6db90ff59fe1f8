"""The Compose stack, run as local processes, with the commands of docs/containers.md."""

import json
import re
import shlex

import pytest

from tests.docker.definitions import load_compose_project
from tests.docker.engine import create_engine
from tests.support.environment import REPOSITORY_ROOT, wait_until
from tools.traffic import ATTACKER_ADDRESS, PLC_ADDRESS, attack

pytestmark = pytest.mark.slow


def find_documented_command(substring):
    """Return the service and arguments of the `docker compose run` or `exec` line in the docs that has `substring`."""
    text = (REPOSITORY_ROOT / "docs" / "containers.md").read_text().replace(" \\\n    ", " ")
    lines = re.findall(r"^docker compose (?:run --rm|exec) (.*)", text, re.M)
    (command_line,) = (line for line in lines if substring in line)
    return shlex.split(command_line)


def test_stack_becomes_healthy_raises_alert_and_commits_round(tmp_path):
    with create_engine(load_compose_project(), tmp_path) as stack:

        def run_service(*command):
            assert stack.start_service(*command).wait(120) == 0, stack.read_log(command[0])
            return stack.read_log(command[0])

        stack.start_all_services()
        agents = [f"agent-{index}" for index in (1, 2, 3)]

        def wait_for_installed_round(round_number):
            installed_pattern = re.compile(rf'"installed".*"round":{round_number},"cid":"(\w+)"')
            wait_until(lambda: all(installed_pattern.search(stack.read_log(agent)) for agent in agents), 150)
            (cid,) = {installed_pattern.search(stack.read_log(agent))[1] for agent in agents}
            return cid

        genesis_cid = wait_for_installed_round(0)
        status = stack.run_in_service("agent-1", "cat", "/proc/self/status").stdout
        assert re.search(r"^Uid:\t1000\t", status, re.M) and re.search(r"^CapEff:\t0+$", status, re.M)

        siem_command = [*find_documented_command("siem"), "-c", "-i", "siem", "-q", "1"]  # persistent session
        run_service(*siem_command, "-E")
        wait_until(lambda: '"listening"' in stack.read_log("agent-1"))
        run_service(*find_documented_command("door -m"))
        alert = json.loads(run_service(*siem_command))["blockhfl"]
        assert (alert["class"], alert["sensor"]) == ("DDoS", "door")

        kit = stack.get_volume_path("owner") / "fleet" / "kits" / "agent-1"
        attack("modbus_writes", ATTACKER_ADDRESS, PLC_ADDRESS, seconds=20).write(kit / "attack.pcap")
        import_result = stack.run_in_service(*find_documented_command("label import"))
        assert import_result.returncode == 0, import_result.stderr
        assert wait_for_installed_round(1) != genesis_cid

        broker = stack.get_process("broker-1")
        assert stack.stop_service("gateway-1") == 0
        assert stack.is_healthy("broker-1")
        stack.start_service("gateway-1")
        wait_until(lambda: stack.is_healthy("gateway-1"))
        assert stack.get_process("broker-1") == broker

        # Revocation takes effect only if the gateway can signal its broker.
        assert "3 of 3" in run_service(*find_documented_command("revoke"))
        wait_until(lambda: stack.start_service(*find_documented_command("door -m")).wait(60) != 0)
        wait_until(lambda: "certificate verify failed" in stack.read_log("broker-1"))
