"""Runs the scripts in docs/api.md against a running site, with their addresses mapped to loopback."""

import json
import random
import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from signal import SIGKILL

import pytest

from chain.cid import compute_cid
from tests.support import services
from tests.support.command import read_until, run_command, start_command
from tests.support.environment import REPOSITORY_ROOT, require_program, wait_until
from tests.support.fleet import invoke_cli, run_kit_broker

pytestmark = pytest.mark.slow


def choose_loopback_host():
    return f"127.{random.randrange(1, 255)}.{random.randrange(255)}.1"


def read_examples(host, eve_path, replacements):
    """Return the collector, sensor and fetch scripts, and the sensor's CSV input."""
    page = (REPOSITORY_ROOT / "docs" / "api.md").read_text().partition("\n## Integrations\n")[2]
    for old, new in {"192.0.2.1": host, "/var/log/blockhfl/eve.json": str(eve_path), **replacements}.items():
        page = page.replace(old, new)
    return [block for language in ("python", "csv") for block in re.findall(rf"```{language}\n(.*?)```", page, re.S)]


@contextmanager
def run_script(script, kit_directory):
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=kit_directory, stdin=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until_saved(kits, content):
    database_path = kits / "site-1" / "broker" / "mosquitto.db"
    wait_until(lambda: database_path.exists() and content in database_path.read_bytes())


def wait_for_session(kits):
    wait_until_saved(kits, b"blockhfl/site-1/certificates/siem")


def test_alerts_and_scripts_survive_a_broker_crash_and_a_renewal(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    host, kits, eve_path = choose_loopback_host(), tmp_path / "fleet" / "kits", tmp_path / "eve.json"
    collector_script, sensor_script, _, rows = read_examples(host, eve_path, {})
    with services.run_anvil() as chain:
        invoke_cli(f"init --chain {chain} --ipfs blocks --fund --site site-1={host}")
    for role, name in (("agent", "pi-1"), ("sensor", "door"), ("reader", "siem")):
        invoke_cli(f"enroll {role} {name} --site site-1 --offline")
    with (kits / "site-1" / "broker" / "rights.acl").open("a") as acl_file:  # pi-1 replaces the gateway's renewer.
        acl_file.write("user pi-1\ntopic write blockhfl/site-1/certificates/siem\n")

    def publish_message(topic, payload):
        options = ["--cafile", "authority.pem", "--cert", "tls.pem", "--key", "tls.key", "-h", host, "-p", "8883"]
        command = [require_program("mosquitto_pub"), *options, "-q", "1", "-t", f"blockhfl/site-1/{topic}", "-s"]
        subprocess.run(command, cwd=kits / "pi-1", input=payload, text=True, check=True)

    certificate_path = kits / "siem" / "tls.pem"
    renewed_certificate = "renewed\n" + certificate_path.read_text()
    with run_kit_broker(kits / "site-1", SIGKILL):
        with run_script(collector_script, kits / "siem"):
            wait_for_session(kits)
        publish_message("certificates/siem", renewed_certificate)
        publish_message("alerts/pi-1", "queued alert")
        wait_until_saved(kits, b"queued alert")
    with run_script(collector_script, kits / "siem"), run_script(sensor_script, kits / "door") as sensor:
        with run_kit_broker(kits / "site-1", SIGKILL):
            wait_until(lambda: eve_path.exists() and "queued alert" in eve_path.read_text())
        sensor.stdin.write(rows)
        sensor.stdin.close()
        with run_kit_broker(kits / "site-1"):
            publish_message("alerts/pi-1", "later alert")
            wait_until(lambda: "later alert" in eve_path.read_text())
            assert sensor.wait(60) == 0
    assert certificate_path.read_text().startswith(renewed_certificate)


def test_documented_sensor_siem_and_fetch_scripts_work(tmp_path, closed_port):
    host, http_port = choose_loopback_host(), closed_port
    kits, eve_path = tmp_path / "fleet" / "kits", tmp_path / "eve.json"
    with ExitStack() as stack:
        chain, store = map(stack.enter_context, (services.run_anvil(), services.run_kubo(tmp_path / "ipfs")))
        replacements = {":7480": f":{http_port}", "/tcp/5001": f"/tcp/{store.rpartition(':')[2]}"}
        collector_script, sensor_script, fetch_script, rows = read_examples(host, eve_path, replacements)
        site = f"site-1={host},http=127.0.0.1:{http_port}"
        run_command("init", "--chain", chain, "--ipfs", store, "--fund", "--site", site, cwd=tmp_path)
        for role, name in (("agent", "pi-1"), ("sensor", "door"), ("reader", "siem")):
            run_command("enroll", role, name, "--site", "site-1", cwd=tmp_path)
        stack.enter_context(run_kit_broker(kits / "site-1"))
        stack.enter_context(start_command("gateway", cwd=kits / "site-1"))
        read_until(stack.enter_context(start_command("agent", cwd=kits / "pi-1")), '"listening"')

        with run_script(collector_script, kits / "siem"):  # Create the session, then stay offline during the alert.
            wait_for_session(kits)
        subprocess.run([sys.executable, "-c", sensor_script], cwd=kits / "door", input=rows, text=True, check=True)
        with run_script(collector_script, kits / "siem"):
            wait_until(lambda: eve_path.exists() and eve_path.read_text())
        details = json.loads(eve_path.read_text().splitlines()[0])["blockhfl"]
        assert (details["class"], details["sensor"], details["state"]) == ("DDoS", "door", "new")

        # The API reports the head slightly later than the agents receive it.
        wait_until(lambda: subprocess.run([sys.executable, "-c", fetch_script], cwd=kits / "site-1").returncode == 0)
    assert compute_cid((kits / "site-1" / "model.safetensors").read_bytes()) == details["cid"]
