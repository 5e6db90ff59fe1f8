"""Runs the processes of the MQTT benchmarks: Mosquitto, an agent with its gateway, and the peer's loop."""

import getpass
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from models import starter
from models.rows import LabeledRows
from tools.bench import peers
from tools.bench.harness.command_timer import run_process
from tools.bench.harness.mqtt_client import LoadGenerator
from tools.embedded.ports import LOOPBACK_HOST, reserve_port
from tools.errors import RunError
from tools.federation.bootstrap import ExternalServices, create_federation
from tools.federation.experiment import AgentShard, Experiment, ExperimentPlan
from tools.federation.multiprocess import NO_TIMEOUTS
from tools.federation.provisioning import NodeProvisioner
from tools.processes.supervisor import ProcessSupervisor
from wire.messages import events
from wire.service.shutdown import temporary_directory
from wire.settings.sections import BrokerSettings

SITE_NAME, AGENT_NAME = "site-1", "agent-1"

_START_TIMEOUT_SECONDS = 120
# Lets glibc reuse the peer's large message buffers, instead of mapping new pages for each.
_MALLOC_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(4 << 20), "MALLOC_TRIM_THRESHOLD_": str(8 << 20)}


@contextmanager
def pin_to_cores(cores: Sequence[int]) -> Iterator[None]:
    """Pin the threads and processes that the block starts to `cores`, unless it is empty."""
    with ExitStack() as stack:
        if cores:
            stack.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
            os.sched_setaffinity(0, cores)
        yield


@contextmanager
def run_mosquitto() -> Iterator[int]:
    """Yield the port of a broker with an unbounded in-memory queue. Raises RunError if Mosquitto is missing."""
    program = shutil.which("mosquitto", path=f"{os.environ.get('PATH', '')}{os.pathsep}/usr/sbin")
    if not program:
        raise RunError("The mqtt benchmark needs a broker. Install Mosquitto.")
    with temporary_directory() as directory, reserve_port() as port:
        config_path = Path(directory, "mosquitto.conf")
        config_path.write_text(
            f"listener {port} {LOOPBACK_HOST}\nallow_anonymous true\nset_tcp_nodelay true\nmax_queued_messages 0\n"
            f"user {getpass.getuser()}\nconnection_messages false\n"
        )
        with _run_server([program, "-c", str(config_path)], ready_marker=b" running"):
            yield port


@contextmanager
def run_peer(port: int, site: str, *model: Path, cores: Sequence[int] = ()) -> Iterator[int]:
    """Yields the process id of peers/mqtt_loop.py."""
    script = Path(peers.__file__).with_name("mqtt_loop.py")
    command = [sys.executable, "-P", *map(str, (script, port, site, *model))]
    with ExitStack() as stack:
        with pin_to_cores(cores):
            pid = stack.enter_context(_run_server(command, ready_marker=b"listening"))
        yield pid


@contextmanager
def _run_server(command: list[str], ready_marker: bytes) -> Iterator[int]:
    # A new session, like the agent's, because Linux's autogroup scheduler divides CPU time by session.
    options = {"env": peers.build_peer_environment() | _MALLOC_ENVIRONMENT, "start_new_session": True}
    with run_process(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options) as process:
        assert process.stdout
        line = b""
        for line in process.stdout:
            if ready_marker in line:
                break
        else:
            raise RunError(f"{command[0]} did not start: {line.decode(errors='replace')}")
        yield process.pid


@contextmanager
def run_agent(port: int, labeled_rows: LabeledRows, cores: Sequence[int] = ()) -> Iterator[ProcessSupervisor]:
    """Run an agent with the starter model and default settings. It trains continuously if it has `labeled_rows`."""
    model, empty_rows = starter.load_model(), labeled_rows.select_rows(labeled_rows.y[:0])
    plan = ExperimentPlan(1, 1, rounds=10**6, recipe=model.spec.recipe)
    shard = AgentShard(AGENT_NAME, SITE_NAME, 0, labeled_rows, empty_rows)
    with ExitStack() as stack:
        experiment = Experiment(plan, model, starter.load_validation_set(), empty_rows, (SITE_NAME,), (shard,))
        # The chain models remote machines, so it has a lower priority. On Linux, niceness is per thread.
        with ThreadPoolExecutor(1, initializer=os.nice, initargs=(10 if cores else 0,)) as low_priority_executor:
            federation = low_priority_executor.submit(
                lambda: stack.enter_context(create_federation(experiment, ExternalServices()))
            ).result()
        provisioner = NodeProvisioner(federation, stack)
        supervisor = stack.enter_context(ProcessSupervisor(federation.directory / "logs"))
        provisioner.start_node(supervisor, provisioner.provision_gateway(SITE_NAME, NO_TIMEOUTS))
        settings = provisioner.provision_agent(shard, BrokerSettings(host=LOOPBACK_HOST, port=port))
        with pin_to_cores(cores):
            provisioner.start_node(
                supervisor, replace(settings, training=replace(settings.training, keep_updates=None))
            )
        is_listening, installed_round = False, -1
        while not is_listening or installed_round < bool(len(labeled_rows)):
            match supervisor.poll_event(_START_TIMEOUT_SECONDS):
                case None:
                    raise RunError(f"The agent did not start within {_START_TIMEOUT_SECONDS} seconds.")
                case events.ListeningEvent(node=node):
                    is_listening |= node == AGENT_NAME
                case events.InstalledEvent(round=round):
                    installed_round = round
        yield supervisor


@contextmanager
def run_site(labeled_rows: LabeledRows) -> Iterator[tuple[ProcessSupervisor, LoadGenerator]]:
    """Run a broker and an agent, and yield the agent's supervisor and a client for its site."""
    with (
        run_mosquitto() as port,
        run_agent(port, labeled_rows) as supervisor,
        closing(LoadGenerator(port, SITE_NAME)) as load_generator,
    ):
        yield supervisor, load_generator


def load_labeled_rows(row_count: int) -> LabeledRows:
    """Return `row_count` rows, cycling through the starter model's validation set."""
    validation = starter.load_validation_set()
    return validation.select_rows(np.arange(row_count) % len(validation))
