"""Settings and scripts in docker/ that replace unsafe defaults of Kubo, systemd and anvil."""

import os
import re
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path
from signal import SIGKILL

import psutil
import pytest

from tests.docker.definitions import DOCKER_DIRECTORY, SITE_NAMES, load_stateful_sets
from tests.support.environment import require_program, wait_until
from tests.support.services import call_rpc


def test_kubo_collects_garbage_before_its_volume_is_full():
    script = (DOCKER_DIRECTORY / "kubernetes" / "base" / "kubo.sh").read_text()
    (storage_max_gigabytes,) = re.findall(r"^ipfs config Datastore.StorageMax (\d+)GB$", script, re.M)
    claims = load_stateful_sets(SITE_NAMES[0])["gateway"]["volumeClaimTemplates"]
    (claim,) = (claim for claim in claims if claim["metadata"]["name"] == "kubo")
    assert int(storage_max_gigabytes) < int(claim["spec"]["resources"]["requests"]["storage"].removesuffix("Gi"))


def test_broker_unit_raises_the_file_descriptor_limit():
    unit = (DOCKER_DIRECTORY / "systemd" / "blockhfl-broker@.service").read_text()
    (descriptor_limit,) = re.findall(r"^LimitNOFILE=(\d+)$", unit, re.M)
    assert int(descriptor_limit) > 10_000


@contextmanager
def run_anvil_script(state_directory):
    """Yield the script's process and anvil's URL. Both processes receive SIGKILL on exit."""
    environment = {**os.environ, "PATH": f"{Path(require_program('anvil')).parent}{os.pathsep}{os.environ['PATH']}"}
    command = ["bash", DOCKER_DIRECTORY / "anvil.sh", state_directory, "--port", "0", "--state-interval", "1"]
    with psutil.Popen(command, env=environment, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            address = next(line.split()[-1] for line in process.stdout if line.startswith("Listening on"))
            yield process, f"http://{address}"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, SIGKILL)


@pytest.mark.slow
def test_anvil_state_survives_a_stop_and_an_interrupted_save(tmp_path):
    account, state_path = "0x" + "ab" * 20, tmp_path / "chain.json"
    with run_anvil_script(tmp_path) as (process, url):
        call_rpc(url, "anvil_setBalance", account, "0x1111")
        process.terminate()
        assert process.wait(60) == 0
    with run_anvil_script(tmp_path) as (process, url):
        assert call_rpc(url, "eth_getBalance", account, "latest") == "0x1111"
        call_rpc(url, "anvil_setBalance", account, "0x123456789")
        wait_until(lambda: '"0x123456789"' in state_path.read_text())
    for name in ("dump.json", "previous.json"):
        (tmp_path / name).write_text('{"block":')
    with run_anvil_script(tmp_path) as (process, url):
        assert call_rpc(url, "eth_getBalance", account, "latest") == "0x123456789"
