"""Compares a round without training with a Flower round whose clients echo the weights."""

from collections.abc import Sequence
from pathlib import Path

from models.recipe import PRESETS
from tools.bench.harness import flower
from tools.bench.harness.datasets import load_benchmark_rows
from tools.bench.harness.measurement import BenchmarkComparison
from tools.bench.harness.replay import UNTIMED_ROUNDS, UpdateRecording, compute_time_per_agent, replay_recording
from tools.federation.experiment import ExperimentPlan, prepare_experiment

AGENT_COUNT = 16
GATEWAY_COUNT = 3
ROUND_COUNT = 15
CASES = {"default network": PRESETS["default"], "paper's CNN": PRESETS["paper"]}


def run_benchmark(data_paths: Sequence[Path]) -> list[BenchmarkComparison]:
    rows, source = load_benchmark_rows(data_paths)
    comparisons = []
    for case, recipe in CASES.items():
        plan = ExperimentPlan(AGENT_COUNT, GATEWAY_COUNT, UNTIMED_ROUNDS + ROUND_COUNT, recipe=recipe)
        recording = UpdateRecording.from_experiment(prepare_experiment(rows, plan))
        upload_bytes, download_bytes = recording.mean_update_bytes, len(recording.final_model_bytes)
        with flower.start_echo_run(AGENT_COUNT, (upload_bytes + download_bytes) // 2, plan.rounds) as run:
            flower_rounds = run.wait_for_rounds()[1:-1]
        peer_name = f"Flower {flower_rounds[0].version} (start_server, FedAvg; no TLS, checks or disk)"
        measurement = compute_time_per_agent(
            "Block-HFL", replay_recording(recording, agents_per_process=1).round_seconds, AGENT_COUNT
        )
        method = (
            f"{ROUND_COUNT} rounds of {AGENT_COUNT} agents or clients, a process each. Block-HFL: "
            f"{GATEWAY_COUNT} gateways, TLS and the embedded chain, until the last agent has installed the model; "
            f"{upload_bytes:,} bytes up, trained beforehand on {len(rows):,} {source}, and {download_bytes:,} down. "
            "Flower's messages carry the mean each way."
        )
        measurements = (
            measurement,
            compute_time_per_agent(peer_name, [round.seconds for round in flower_rounds], AGENT_COUNT),
        )
        comparisons.append(
            BenchmarkComparison.from_measurements(case, "ms/agent", *measurements, method, higher_is_better=False)
        )
    return comparisons
