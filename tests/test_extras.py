"""Each role runs in an environment that has only its own extra, and a missing extra is named."""

import json
import subprocess

import pytest

from tests.support import command, fixtures, services
from tests.support.agent_harness import open_agent_harness
from tests.support.command import read_until, run_command, run_failing_command
from tests.support.environment import REPOSITORY_ROOT, wait_until
from tests.support.role_environment import create_role_environment, resolve_distributions
from tests.support.sensor_subscriber import build_sensor_arguments, subscribe_to_sensor
from tools.traffic import attack
from wire.extras import describe_missing_extra
from wire.messages import batch
from wire.rpc.gateway_pb2 import View

IMPORT_ALL_SCRIPT = """
import importlib, pathlib, sys
for package in sys.argv[1:]:
    for path in pathlib.Path(package).rglob("*.py"):
        importlib.import_module(".".join(path.with_suffix("").parts).removesuffix(".__init__"))
"""


@pytest.fixture
def install_extras(tmp_path, monkeypatch):
    """Return a function after which `run_command` has only the given extras. It returns that Python."""

    def install(*extras):
        python = create_role_environment(tmp_path / "-".join(("environment", *extras)), *extras)
        monkeypatch.setattr(command, "COMMAND", [python, *command.COMMAND[1:]])
        return python

    return install


@pytest.fixture
def capture_path(tmp_path):
    attack("syn_scan", seconds=2, seed=1).write(tmp_path / "scan.pcap")
    return tmp_path / "scan.pcap"


@pytest.mark.parametrize(
    ("extra", "unneeded_names"),
    [
        ("sensor", {"onnxruntime", "grpcio", "netaddr", "aiohttp", "pyarrow", "web3", "matplotlib"}),
        ("agent", {"numba", "aiohttp", "pydantic", "opendp", "pyarrow", "web3", "matplotlib"}),
        ("gateway", {"onnxruntime", "pyarrow", "py-evm", "matplotlib"}),
    ],
)
def test_role_installs_no_large_package_of_another_role(extra, unneeded_names):
    assert unneeded_names <= resolve_distributions(["all"]) - resolve_distributions([extra])


@pytest.mark.parametrize("module_name", ["wire.missing", "json.missing", None])
def test_defect_is_not_reported_as_a_missing_extra(module_name):
    assert describe_missing_extra(ModuleNotFoundError(name=module_name), "all") is None


@pytest.mark.slow
def test_sensor_publishes_rows_and_diagnoses_itself(install_extras, capture_path, tmp_path):
    install_extras("sensor")
    with services.run_mosquitto(tmp_path) as port, subscribe_to_sensor(port) as collector:
        run_command(*build_sensor_arguments(port, "--read", capture_path))
        wait_until(lambda: collector.status.get("online") is False)
        (tmp_path / "sensor.toml").write_text(
            f'name = "door"\nsite = "site"\nbroker = {{host = "127.0.0.1", port = {port}}}'
        )
        assert json.loads(run_command("doctor", tmp_path / "sensor.toml", "--json"))["ok"]
    assert len(collector.features) == collector.status["published"] > 0


@pytest.mark.slow
def test_agent_detects_and_names_the_extras_for_training_and_a_chain(install_extras, tmp_path, closed_port):
    install_extras("agent")
    rows = fixtures.make_rows(30)
    (tmp_path / "rows").write_bytes(rows.to_bytes())
    with open_agent_harness(tmp_path) as harness:
        harness.update_settings(training={"rows": str(tmp_path / "rows")})
        with harness.run_agent() as agent:
            harness.gateway.publish_round(1)
            read_until(agent, '"installed"')
            with harness.gateway.view_changed:
                view = harness.gateway.view
                harness.gateway.view = View(certificate=view.certificate, roster=view.roster, accepting=True, open=True)
            assert "Traceback" not in read_until(agent, 'pip install ".[training]"')
            harness.publish_rows(batch.encode_batch(7, 0, rows.schema.feature_names, rows.x))
            wait_until(lambda: {alert["class"] for alert in harness.alerts} == {"Flood", "Scan"})
        harness.settings_path.write_text(
            f'chain = "http://127.0.0.1:{closed_port}"\n{harness.settings_path.read_text()}'
        )
        assert 'pip install ".[chain]"' in run_failing_command("agent", harness.settings_path)


@pytest.mark.slow
def test_device_with_a_sensor_and_an_agent_reads_captures(install_extras, capture_path):
    install_extras("sensor", "agent")
    assert "Scanning" in {
        json.loads(line)["blockhfl"]["class"] for line in run_command("detect", capture_path).splitlines()
    }


@pytest.mark.slow
def test_chain_extra_has_an_agents_clients_for_a_chain_and_kubo(install_extras):
    python = install_extras("agent", "chain")
    subprocess.run([python, "-c", "import chain.ethereum.registry, chain.stores.kubo, tools.doctor.chain"], check=True)


@pytest.mark.slow
def test_gateway_imports_each_of_its_modules(install_extras):
    python = install_extras("gateway")
    subprocess.run(
        [python, "-c", IMPORT_ALL_SCRIPT, "fog_gateway", "chain", "tools/status"], cwd=REPOSITORY_ROOT, check=True
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "extra"),
    [
        ("sensor --broker mqtt://127.0.0.1:1 --site site --read empty.toml", "sensor"),
        ("agent empty.toml", "agent"),
        ("gateway empty.toml", "gateway"),
        ("federate rows.csv", "all"),
    ],
)
def test_missing_extra_is_named_in_one_line(install_extras, tmp_path, arguments, extra):
    python = install_extras()
    (tmp_path / "empty.toml").touch()
    result = subprocess.run([*command.COMMAND, *arguments.split()], cwd=tmp_path, capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and f'{python} -m pip install ".[{extra}]"' in line
