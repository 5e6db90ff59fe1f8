"""Real services and commands, stopped by signals.

SHUTDOWN_TRIALS is the number of random SIGTERMs for each service, and SHUTDOWN_SEED their seed.
"""

import contextlib
import os
import random
import signal
import socket
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace

from edge_agent.sensor.settings import SensorSettings
from fog_gateway.rounds.timing import RoundTiming
from fog_gateway.settings import SiteHttpSettings
from tests.support import fixtures, services
from tests.support.command import COMMAND, filter_running_processes, read_until, start_command
from tests.support.environment import wait_until
from tools.embedded.ports import reserve_port
from tools.federation.bootstrap import ExternalServices, create_federation
from tools.federation.experiment import ExperimentPlan, prepare_experiment
from tools.federation.provisioning import NodeProvisioner
from tools.traffic import site
from wire.settings import loader
from wire.settings.sections import BrokerSettings

STOP_TIMEOUT_SECONDS = 5
TRIAL_COUNT = int(os.environ.get("SHUTDOWN_TRIALS", "5"))
SEED = int(os.environ.get("SHUTDOWN_SEED", "0"))
ROLES = ("sensor", "agent", "gateway")
READY_EVENTS = {"sensor": '"listening"', "agent": '"installed"', "gateway": '"listening"'}


class Deployment:
    """Settings for one service of each role, with a real broker and chain."""

    def __init__(self, directory, stack):
        self._directory, self._start_count = directory, 0
        broker = BrokerSettings(
            host="127.0.0.1", port=stack.enter_context(services.run_mosquitto(directory / "broker"))
        )
        experiment = prepare_experiment(fixtures.make_rows(300), ExperimentPlan(agents=1, gateways=1))
        nodes = NodeProvisioner(stack.enter_context(create_federation(experiment, ExternalServices())), stack)
        http = SiteHttpSettings(listen=f"127.0.0.1:{stack.enter_context(reserve_port())}")
        self._capture = site(seed=0, seconds=1).to_bytes()
        self.settings = {
            "sensor": SensorSettings(site="site-1", broker=broker),
            "agent": nodes.provision_agent(experiment.shards[0], broker),
            "gateway": replace(nodes.provision_gateway("site-1", RoundTiming()), broker=broker, http=http),
        }

    @contextlib.contextmanager
    def start_service(self, role, **changes):
        """Each agent has a new state directory, so it installs a model and starts a trainer."""
        self._start_count += 1
        directory = self._directory / str(self._start_count)
        directory.mkdir()
        if role == "agent":
            changes["state"] = directory
        path = directory / "settings.toml"
        path.write_bytes(loader.encode_settings(replace(self.settings[role], **changes)))
        options = ("--read", "-") if role == "sensor" else ()
        with start_command(role, path, *options, stdin=subprocess.PIPE, start_new_session=True) as process:
            try:
                if role == "sensor":  # The pipe stays open, so the sensor then blocks in a read.
                    os.write(process.stdin.fileno(), self._capture[:4096])
                yield process
            finally:
                if process.poll() is None:
                    process.kill()
        assert not list(directory.rglob("*.partial"))

    @contextlib.contextmanager
    def start_dependencies(self, role):
        with contextlib.ExitStack() as stack:
            if role == "agent":
                read_until(stack.enter_context(self.start_service("gateway", http=None)), '"listening"')
            yield


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Deployment(tmp_path_factory.mktemp("deployment"), stack)


def has_sigterm_handler(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return bool(int(status.partition("SigCgt:")[2].split()[0], 16) >> (signal.SIGTERM - 1) & 1)


def get_session_processes(session_id):
    processes = []
    for process in psutil.process_iter():
        with contextlib.suppress(ProcessLookupError):
            if os.getsid(process.pid) == session_id:
                processes.append(process)
    return filter_running_processes(processes)


def assert_stops(process, while_suspended=False, expected_status=0):
    """Send SIGTERM, check the exit, and return its duration in seconds."""
    # Only the interpreter's own start-up has no handler.
    expected_statuses = {expected_status} | (set() if has_sigterm_handler(process) else {-signal.SIGTERM})
    if while_suspended:
        process.suspend()
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
    start_time = time.monotonic()
    process.terminate()
    if while_suspended:
        process.resume()
    status = process.wait(STOP_TIMEOUT_SECONDS)
    duration = time.monotonic() - start_time
    assert not get_session_processes(process.pid)
    output = process.stdout.read()
    assert status in expected_statuses, output
    assert "Traceback" not in output
    return duration


def test_agent_stops_immediately_after_installing_a_model(deployment):
    with deployment.start_dependencies("agent"), deployment.start_service("agent") as agent:
        read_until(agent, '"installed"')
        assert_stops(agent)


@pytest.mark.parametrize("role", ROLES)
def test_service_stops_on_sigterm_sent_while_suspended(deployment, role):
    with deployment.start_service(role) as process:
        read_until(process, '"listening"')
        assert_stops(process, while_suspended=True)


@pytest.mark.parametrize("role", ROLES)
def test_service_stops_during_imports(deployment, role):
    with deployment.start_service(role) as process:
        wait_until(lambda: has_sigterm_handler(process))
        assert_stops(process)


@pytest.mark.slow
@pytest.mark.parametrize("role", ROLES)
def test_service_stops_while_its_peers_hang(deployment, role):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        changes = {"broker": BrokerSettings(host="127.0.0.1", port=port)}
        if role != "sensor":
            changes |= dict.fromkeys(("chain", "store"), f"http://127.0.0.1:{port}")
        if role == "agent":
            changes["gateway"] = replace(deployment.settings[role].gateway, dial=f"127.0.0.1:{port}")
        listener.settimeout(60)
        with deployment.start_service(role, **changes) as process, contextlib.ExitStack() as stack:
            for _ in range({"sensor": 1, "gateway": 2, "agent": 3}[role]):
                stack.enter_context(listener.accept()[0])
            assert_stops(process)


@pytest.mark.slow
@pytest.mark.parametrize("line", ["Starting", "Dashboard of"])
def test_demo_stops_and_removes_its_directory(tmp_path, line):
    with start_command("demo", env=os.environ | {"TMPDIR": str(tmp_path)}, start_new_session=True) as demo:
        read_until(demo, line)
        descendants = demo.children(recursive=True)
        assert_stops(demo)
    assert not filter_running_processes(descendants)
    assert not list(tmp_path.glob("blockhfl-*"))


def test_interrupted_command_leaves_no_output(tmp_path):
    command = [*COMMAND, "extract", "-", "-o", tmp_path / "rows.csv"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with psutil.Popen(command, text=True, start_new_session=True, **pipes) as process:
        wait_until(lambda: list(tmp_path.rglob("rows.csv")), 300)
        assert_stops(process, expected_status=130)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.timeout(120 + 30 * TRIAL_COUNT)
@pytest.mark.parametrize("role", ROLES)
def test_sigterm_at_random_times_stops_service(deployment, role):
    """Of each 10 trials, one signals at the ready event, and one while the service is suspended."""
    rng, durations, startup_seconds = random.Random(f"{SEED} {role}"), [], 0.0
    with deployment.start_dependencies(role):
        for index in range(TRIAL_COUNT):
            with deployment.start_service(role) as process:
                start_time = time.monotonic()
                if index % 10 < 2:
                    read_until(process, READY_EVENTS[role])
                    startup_seconds = time.monotonic() - start_time
                else:  # Squared, so that the first milliseconds are sampled too.
                    time.sleep(0.001 + 1.5 * startup_seconds * rng.random() ** 2)
                durations.append(assert_stops(process, while_suspended=index % 10 == 1))
    print(f"{role}: {len(durations)} stops, the longest in {max(durations):.2f} s")
