"""Breaks each link of a running site: kits, a TLS broker with its ACL, a chain, a gateway, an agent, a sensor."""

import json
import os
import subprocess
from contextlib import ExitStack, chdir
from signal import SIGHUP

import pytest
from click.testing import CliRunner

from fog_gateway.membership.certificate_authority import get_tls_paths
from tests.support import services
from tests.support.command import read_until, start_command
from tests.support.environment import wait_until
from tests.support.fleet import invoke_cli, run_kit_broker
from tests.support.site_api import create_api_client
from tools import traffic
from tools.cli import blockhfl
from tools.embedded.ports import reserve_port
from wire.mqtt import topics
from wire.mqtt.connection import MqttConnection
from wire.settings.sections import BrokerSettings

pytestmark = pytest.mark.slow

TIMEOUT_SECONDS = 4


class RunningSite:
    def __init__(self, directory, stack):
        self.stack, self.kits, self.processes = stack, directory / "fleet" / "kits", {}
        self.chain_stack, self.broker_stack = stack.enter_context(ExitStack()), stack.enter_context(ExitStack())
        ports = [stack.enter_context(reserve_port()) for _ in range(5)]
        self.chain_port, self.broker_port, http_port = ports[:3]
        self.chain_options = "--state", str(directory / "chain.json")
        chain_url = self.start_chain()
        site = f"a=127.0.0.1:{ports[3]},broker=127.0.0.1:{self.broker_port},http=127.0.0.1:{http_port}"
        with chdir(directory):
            invoke_cli(f"init --chain {chain_url} --ipfs blocks --fund --site {site} --witness w=127.0.0.1:{ports[4]}")
            for device in ("agent pi", "sensor yard", "reader siem"):
                invoke_cli(f"enroll {device} --site a --offline")
        self.start_broker()
        # Without `mosquitto`, the gateway does not restore the ACL that a test edits.
        settings_path = self.kits / "a" / "gateway.toml"
        settings_path.write_text(settings_path.read_text().replace("\nmosquitto =", "\n# mosquitto ="))
        self.start_gateway()
        token = (self.kits / "a" / "a-state" / "api.token").read_text().strip()
        self.api = stack.enter_context(create_api_client(f"127.0.0.1:{http_port}", token))

    def start_chain(self):
        return self.chain_stack.enter_context(services.run_anvil(*self.chain_options, port=self.chain_port))

    def start_broker(self):
        self.broker_stack.enter_context(run_kit_broker(self.kits / "a"))

    def start_gateway(self):
        self.start_node("a", "gateway", HTTP__SILENT_SECONDS=TIMEOUT_SECONDS, TIMING__POLL=0.5)

    def start_node(self, name, *arguments, **variables):
        environment = os.environ | {f"BLOCKHFL_{key}": str(value) for key, value in variables.items()}
        process = self.processes[name] = self.stack.enter_context(
            start_command(*arguments, cwd=self.kits / name, env=environment, stdin=subprocess.PIPE)
        )
        assert "Traceback" not in read_until(process, '"listening"')

    def stop_node(self, name):
        self.processes[name].terminate()
        assert "Traceback" not in self.processes[name].stdout.read()
        assert self.processes[name].wait() == 0

    def send_to_sensor(self, data):
        self.processes["yard"].stdin.buffer.write(data)
        self.processes["yard"].stdin.flush()

    def replace_acl(self, text):
        broker_directory = self.kits / "a" / "broker"
        (broker_directory / "rights.acl").write_text(text)
        os.kill(int((broker_directory / "mosquitto.pid").read_text()), SIGHUP)

    def wait_for_problems(self, *expected_codes):
        """Wait until the site has exactly `expected_codes`, and return its health."""
        health = {}

        def has_expected_codes():
            health.update(self.api.get("/api/site").json()["health"])
            codes = {problem["code"] for problem in health["problems"]}
            return codes == set(expected_codes) and health["detection"] != "starting"

        try:
            wait_until(has_expected_codes, 90, interval_seconds=0.25)
        except AssertionError:
            pytest.fail(f"expected {expected_codes}: {health}")
        return health

    def run_doctor(self, name):
        with chdir(self.kits / name):
            report = json.loads(CliRunner().invoke(blockhfl, ["doctor", "--json"]).stdout)
        return {check["check"]: check for check in report["checks"]}

    def list_incidents(self):
        return self.api.get("/api/incidents").json()["items"]


def test_each_broken_link_is_named_and_clears(tmp_path):
    with ExitStack() as stack:
        site = RunningSite(tmp_path, stack)
        health = site.wait_for_problems("no_agent", "no_quorum")
        assert (health["detection"], health["learning"]) == ("failed", "failed")
        wait_until(lambda: site.api.get("/readyz?scope=gateway").is_success)
        site.start_node("w", "gateway")

        sensor_port = stack.enter_context(reserve_port())
        sensor_settings_path = site.kits / "yard" / "sensor.toml"
        sensor_settings_path.write_text(
            f'canary_seconds = 0.5\nhttp.listen = "127.0.0.1:{sensor_port}"\n{sensor_settings_path.read_text()}'
        )
        site.start_node("yard", "sensor", "--read", "-")
        site.start_node("pi", "agent", SENSORS='["yrad"]')
        site.wait_for_problems("sensor_unscored", "no_packets")
        cause = "No agent scores the rows of yard. An agent lists 'yrad'"
        assert (response := site.api.get("/readyz")).status_code == 503 and cause in response.text
        assert 'code="sensor_unscored",device="yard"' in site.api.get("/metrics").text
        with chdir(site.kits / "a"):
            assert cause in invoke_cli("status")
        check = site.run_doctor("a")["detection"]
        assert check["state"] == "fail" and cause in check["detail"]

        # The canary is detected, and leaves no trace.
        siem_alerts = []
        broker = BrokerSettings(host="127.0.0.1", port=site.broker_port, tls=get_tls_paths(site.kits / "siem"))
        with MqttConnection(broker, "siem", [topics.format_alerts_topic("a", "+")], lambda *x: siem_alerts.append(x)):
            site.stop_node("pi")
            site.start_node("pi", "agent")
            health = site.wait_for_problems("no_packets")
            wait_until(lambda: "was detected" in site.api.get("/api/site").json()["health"]["summary"])
            devices = site.api.get("/api/devices").json()
        assert [(device["rows"], device["alerts"], device["canary"]) for device in devices] == [
            (0, 0, None),
            (0, 0, "detected"),
        ]
        assert siem_alerts == site.list_incidents() == []
        assert not {"eve.json", "recent.sqlite", "labels.sqlite"} & {
            path.name for path in (site.kits / "pi" / "state").iterdir()
        }

        scan = traffic.attack("syn_scan", seconds=5)
        site.send_to_sensor(scan.to_bytes())
        site.wait_for_problems()
        assert site.api.get("/readyz").text == "ok\n"
        (incident,) = wait_until(site.list_incidents)

        acl_text = (site.kits / "a" / "broker" / "rights.acl").read_text()
        site.replace_acl(acl_text.replace("topic write blockhfl/a/rows/yard\n", ""))
        site.wait_for_problems("canary_lost")
        site.replace_acl(acl_text)
        site.chain_stack.close()
        assert site.wait_for_problems("chain_unreachable")["detection"] == "ok"
        site.start_chain()

        site.broker_stack.close()
        site.wait_for_problems("broker_unreachable")
        assert [(device["state"], device["rate"]) for device in site.api.get("/api/devices").json()] == [
            ("unknown", 0)
        ] * 2
        assert "not connected to its broker" in site.run_doctor("yard")["service"]["detail"]
        site.start_broker()
        site.wait_for_problems()
        assert site.run_doctor("yard")["service"]["state"] == "ok"

        site.processes["pi"].kill()
        site.wait_for_problems("device_offline")
        assert site.api.get(f"/api/incidents/{incident['id']}").json()["state"] == "end"

        # Both nodes start with every state file truncated.
        site.stop_node("a")
        for directory in (site.kits / "pi" / "state", site.kits / "a" / "a-state"):
            for path in directory.iterdir():
                if path.is_file() and path.name != "api.token":
                    os.truncate(path, min(path.stat().st_size // 3, 2000))
        site.start_gateway()
        site.start_node("pi", "agent")
        health = site.wait_for_problems("state_damaged")
        assert health["detection"] == "degraded" and site.api.get("/readyz").is_success
        assert {problem["device"] for problem in health["problems"]} == {None, "pi"}
        assert site.run_doctor("pi")["state"]["state"] == "warn"
        site.send_to_sensor(traffic.attack("syn_scan", "192.168.1.77", start=60, seconds=5).encode_records())
        wait_until(lambda: "192.168.1.77" in [incident["source"] for incident in site.list_incidents()])
        site.stop_node("pi")
