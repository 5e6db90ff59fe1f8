"""Measures how the round time grows with the number of agents. Each size is compared with the next smaller one.

A ratio of 1 or more means that the growth is at most linear.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from models.rows import LabeledRows
from tools.bench.harness.datasets import load_benchmark_rows
from tools.bench.harness.measurement import BenchmarkComparison, compare_samples
from tools.bench.harness.replay import (
    UNTIMED_ROUNDS,
    UpdateRecording,
    compute_round_durations,
    compute_time_per_agent,
    replay_recording,
)
from tools.errors import RunError
from tools.federation import in_process
from tools.federation.bootstrap import ExternalServices, create_federation
from tools.federation.experiment import Experiment, ExperimentPlan, prepare_experiment

GATEWAY_COUNT = 7
GRPC_AGENT_COUNTS = (16, 64, 256)
IN_PROCESS_AGENT_COUNTS = (60, 250, 1000)
AGENT_PROCESS_COUNT = 4
ROUND_COUNT = 3
ROWS_PER_AGENT = 256

_CLASS_DISTRIBUTION_COUNT = 16  # assigned to the agents round-robin
_MIB = 1 << 20


def compute_memory_bound(
    agent_count: int, gateway_count: int, update_bytes: int, model_bytes: int, validation_bytes: int
) -> int:
    """Return the maximum resident bytes of a gateway that serves `agent_count` agents."""
    return (
        250 * _MIB  # the interpreter and the libraries, Numba's compiler included
        + 8 * validation_bytes
        + 16 * gateway_count * model_bytes
        + agent_count * (_MIB // 4 + 12 * update_bytes + 2 * model_bytes)
    )


def run_benchmark(data_paths: Sequence[Path]) -> list[BenchmarkComparison]:
    rows, source = load_benchmark_rows(data_paths)
    setup_description = (
        f"{ROUND_COUNT} rounds, {GATEWAY_COUNT} gateways, the embedded chain, {ROWS_PER_AGENT} {source} for each agent"
    )
    return [*_compare_over_grpc(rows, setup_description), *_compare_in_process(rows, setup_description)]


def _compare_over_grpc(rows: LabeledRows, setup_description: str) -> list[BenchmarkComparison]:
    round_seconds: dict[int, list[float]] = {}
    memory_comparisons = []
    # The largest size is repeated with one gateway, whose memory use is then dominated by its agents.
    for agent_count, gateway_count in [
        *((agent_count, GATEWAY_COUNT) for agent_count in GRPC_AGENT_COUNTS),
        (GRPC_AGENT_COUNTS[-1], 1),
    ]:
        recording = UpdateRecording.from_experiment(_create_experiment(rows, agent_count, gateway_count))
        result = replay_recording(recording, agents_per_process=-(-agent_count // AGENT_PROCESS_COUNT))
        round_seconds.setdefault(agent_count, result.round_seconds)
        memory_comparisons.append(_compare_memory_with_bound(recording, result.gateway_peak_rss_bytes))
    method = f"{setup_description}; TLS, agents in {AGENT_PROCESS_COUNT} processes, updates trained beforehand."
    return [*_compare_sizes("over gRPC", round_seconds, method), *memory_comparisons]


def _compare_in_process(rows: LabeledRows, setup_description: str) -> list[BenchmarkComparison]:
    round_seconds = {}
    for agent_count in IN_PROCESS_AGENT_COUNTS:
        experiment = _create_experiment(rows, agent_count, GATEWAY_COUNT)
        with create_federation(experiment, ExternalServices()) as federation:
            round_seconds[agent_count] = compute_round_durations(in_process.run_in_process(federation), experiment)
    return _compare_sizes("in process", round_seconds, f"{setup_description}; training included.")


def _create_experiment(rows: LabeledRows, agent_count: int, gateway_count: int) -> Experiment:
    """Every agent samples ROWS_PER_AGENT rows, so that only `agent_count` varies between sizes."""
    base_experiment = prepare_experiment(
        rows, ExperimentPlan(_CLASS_DISTRIBUTION_COUNT, gateway_count, UNTIMED_ROUNDS + ROUND_COUNT)
    )
    source_shards, rng = [shard for shard in base_experiment.shards if len(shard.train)], np.random.default_rng(0)
    shards = []
    for index in range(agent_count):
        source_shard = source_shards[index % len(source_shards)]
        sampled_rows = source_shard.train.select_rows(rng.integers(len(source_shard.train), size=ROWS_PER_AGENT))
        site = base_experiment.sites[index % gateway_count]
        shards.append(replace(source_shard, agent=f"agent-{index + 1}", site=site, seed=index, train=sampled_rows))
    return replace(base_experiment, plan=replace(base_experiment.plan, agents=agent_count), shards=tuple(shards))


def _compare_sizes(mode: str, round_seconds: Mapping[int, Sequence[float]], method: str) -> list[BenchmarkComparison]:
    measurements = [
        compute_time_per_agent(f"{agent_count:,} agents", durations, agent_count)
        for agent_count, durations in round_seconds.items()
    ]
    return [
        BenchmarkComparison.from_measurements(
            f"{larger.name} {mode}", "ms/agent", larger, smaller, method, higher_is_better=False
        )
        for smaller, larger in pairwise(measurements)
    ]


def _compare_memory_with_bound(recording: UpdateRecording, peak_bytes: int) -> BenchmarkComparison:
    experiment = recording.experiment
    agent_count, gateway_count = len(experiment.get_site_agents(experiment.sites[0])), len(experiment.sites)
    update_bytes, model_bytes = recording.mean_update_bytes, len(recording.final_model_bytes)
    bound_bytes = compute_memory_bound(
        agent_count, gateway_count, update_bytes, model_bytes, len(experiment.validation.to_bytes())
    )
    if peak_bytes > bound_bytes:
        raise RunError(
            f"A gateway with {agent_count} agents took {peak_bytes:,} bytes, above its bound of {bound_bytes:,}."
        )
    case = f"a gateway with {agent_count} agents"
    method = f"Peak RSS, maximum of {gateway_count}; updates of {update_bytes:,} bytes, a model of {model_bytes:,}."
    return compare_samples(case, "MiB", [peak_bytes / _MIB], "the stated bound", [bound_bytes / _MIB], method)
