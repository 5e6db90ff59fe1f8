"""Runs rounds without training: the agents upload recorded updates.

A federation is deterministic, so the replay must end with the recording's final model.
"""

import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import batched, pairwise
from pathlib import Path

from chain.cid import compute_cid
from models.model import Model
from tools.bench.harness.command_timer import read_peak_rss_bytes, run_process
from tools.bench.harness.measurement import Measurement
from tools.errors import RunError
from tools.federation import simulation
from tools.federation.bootstrap import ExternalServices, Federation, create_federation
from tools.federation.experiment import AgentShard, Experiment
from tools.federation.multiprocess import NO_TIMEOUTS
from tools.federation.provisioning import NodeProvisioner
from tools.processes.supervisor import ProcessSupervisor
from wire.messages import events
from wire.settings import loader

# The first round includes connecting and loading kernels. The last is shorter, since no next round overlaps it.
UNTIMED_ROUNDS = 2

_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class UpdateRecording:
    experiment: Experiment
    updates: dict[tuple[str, int], bytes]  # by agent and round
    final_model_bytes: bytes

    @classmethod
    def from_experiment(cls, experiment: Experiment) -> UpdateRecording:
        updates = {}

        def record_update(shard: AgentShard, parent: Model, round: int) -> bytes:
            update_bytes = updates[shard.agent, round] = simulation.train_honest_update(shard, parent, round)
            return update_bytes

        return cls(experiment, updates, simulation.simulate_federation(experiment, record_update).to_bytes())

    @property
    def mean_update_bytes(self) -> int:
        return sum(map(len, self.updates.values())) // len(self.updates)


@dataclass(frozen=True)
class ReplayResult:
    round_seconds: list[float]
    gateway_peak_rss_bytes: int  # the maximum over the gateways


def replay_recording(recording: UpdateRecording, agents_per_process: int) -> ReplayResult:
    with create_federation(recording.experiment, ExternalServices()) as federation, ExitStack() as stack:
        provisioner = NodeProvisioner(federation, stack)
        supervisor = stack.enter_context(ProcessSupervisor(federation.directory / "logs"))
        for site in federation.experiment.sites:
            provisioner.start_node(supervisor, provisioner.provision_gateway(site, NO_TIMEOUTS))
        settings_paths = [
            _provision_replay_agent(federation, provisioner, shard, recording) for shard in federation.experiment.shards
        ]
        groups = list(batched(settings_paths, agents_per_process, strict=False))
        agent_processes = [stack.enter_context(_run_agent_process(group)) for group in groups]
        while any(process.poll() is None for process in agent_processes):
            supervisor.poll_event(_POLL_SECONDS)
            if any(process.returncode for process in agent_processes):
                raise RunError("An agent of the benchmark failed. Its error output is above.")
        lines = [line for group in groups for line in _get_events_path(group).read_bytes().splitlines()]
        if federation.registry.get_certificate().head.model != compute_cid(recording.final_model_bytes):
            raise RunError("The replayed rounds did not give the model of the recording.")
        return ReplayResult(
            compute_round_durations(map(events.parse_event, lines), federation.experiment),
            max(read_peak_rss_bytes(supervisor.get_pid(site)) for site in federation.experiment.sites),
        )


def compute_round_durations(observed_events: Iterable[events.ServiceEvent], experiment: Experiment) -> list[float]:
    """Return the seconds of each timed round. A round ends when the last agent has installed its model."""
    install_times = defaultdict(list)
    for event in observed_events:
        if isinstance(event, events.InstalledEvent):
            install_times[event.round].append(event.time)
    rounds = [install_times[round] for round in range(1, experiment.plan.rounds + 1)]
    if any(len(times) != len(experiment.shards) for times in rounds):
        raise RunError("Not every agent of the benchmark installed every round.")
    return [end - start for start, end in pairwise(map(max, rounds[:-1]))]


def compute_time_per_agent(name: str, round_durations: Iterable[float], agent_count: int) -> Measurement:
    """Return `round_durations` in milliseconds per agent."""
    return Measurement.from_samples(name, [1000 * seconds / agent_count for seconds in round_durations])


def _provision_replay_agent(
    federation: Federation, provisioner: NodeProvisioner, shard: AgentShard, recording: UpdateRecording
) -> Path:
    settings = provisioner.provision_agent(shard, None)
    federation.get_updates_directory(shard).mkdir()
    for round in range(1, federation.experiment.plan.rounds + 1):
        (federation.get_updates_directory(shard) / str(round)).write_bytes(recording.updates[shard.agent, round])
    path = settings.state / "agent.toml"
    path.write_bytes(loader.encode_settings(settings))
    return path


def _get_events_path(group: Sequence[Path]) -> Path:
    return group[0].with_name("events.jsonl")


@contextmanager
def _run_agent_process(group: Sequence[Path]) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-P", "-m", "tools.bench.harness.replay_agents", *map(str, group)]
    with _get_events_path(group).open("wb") as events_file, run_process(command, stdout=events_file) as process:
        yield process
