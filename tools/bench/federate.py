"""Compares the wall time of `federate` with that of Flower with tuned Keras and the paper's CNN.

Block-HFL's time includes reading the table, creating a chain, training the baselines and writing the report.
Flower only trains, on the same shards, already scaled.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from models.recipe import PRESETS
from models.tables import load_dataset
from tools.bench import peers
from tools.bench.harness import command_timer, datasets, flower
from tools.bench.harness.datasets import load_benchmark_rows
from tools.bench.harness.measurement import BenchmarkComparison, compare_samples, sample_interleaved
from tools.errors import RunError
from tools.federation.experiment import Experiment, ExperimentPlan, prepare_experiment
from tools.processes.supervisor import build_blockhfl_command
from tools.report.scores import evaluate_model
from wire.service.shutdown import temporary_directory

REPEATS = 3
CASES = {"processes": (), "--preset paper": ("--preset", "paper"), "--in-process": ("--in-process",)}


@dataclass
class FederateCommandSampler:
    """Each call returns the wall time of one `federate` run, and stores its test accuracy."""

    arguments: Sequence[object]
    plan: ExperimentPlan
    accuracy: float = 0.0

    def __call__(self) -> float:
        with temporary_directory() as output_directory:
            options = ("--agents", self.plan.agents, "--rounds", self.plan.rounds, "--out", output_directory)
            command = build_blockhfl_command("federate", *self.arguments, *options)
            seconds = command_timer.measure_command(command, Path(output_directory, "stdout")).wall_seconds
            report = msgspec.json.decode(Path(output_directory, "report.json").read_bytes())
        if len(report["rounds"]) != self.plan.rounds or not report["baselines"]:
            raise RunError(f"report.json must have {self.plan.rounds} rounds and the baselines.")
        self.accuracy = report["test"]["accuracy"]
        return seconds


@dataclass
class FlowerSampler:
    """Each call returns the wall time from Flower's start to its server's exit, and stores its test accuracy."""

    experiment: Experiment
    accuracy: float = 0.0
    name: str = ""

    def __call__(self) -> float:
        genesis, plan = self.experiment.genesis, self.experiment.plan
        shards = [shard.train for shard in self.experiment.shards if len(shard.train)]
        with flower.start_training_run(genesis, shards, plan.rounds) as run:
            start = time.perf_counter()
            rounds = run.wait_for_training(sum(map(len, shards)), plan.rounds)
            seconds = time.perf_counter() - start
            model = run.load_final_model(genesis)
        self.accuracy = evaluate_model(model, self.experiment.test).accuracy
        self.name = f"Flower {rounds[0].version} with Keras (jit_compile, steps_per_execution, compiled once)"
        return seconds


def run_benchmark(data_paths: Sequence[Path]) -> list[BenchmarkComparison]:
    peers.find_peer_python()
    rows, source = load_benchmark_rows(data_paths)
    plan = ExperimentPlan(recipe=PRESETS["paper"])
    with temporary_directory() as directory:
        if not data_paths:
            data_paths = [Path(directory, "generated.csv")]
            datasets.write_csv_table(rows, len(rows), data_paths[0])
            rows = load_dataset(data_paths).rows
        peer_sampler = FlowerSampler(prepare_experiment(rows, plan))
        samplers = {case: FederateCommandSampler([*data_paths, *options], plan) for case, options in CASES.items()}
        peer_samples, *samples = sample_interleaved(peer_sampler, *samplers.values(), repeats=REPEATS)
    comparisons = []
    for (case, sampler), seconds in zip(samplers.items(), samples, strict=True):
        method = (
            f"{plan.agents} agents, {plan.rounds} rounds of {plan.recipe.epochs} epochs, batch "
            f"{plan.recipe.batch_size}, {len(rows):,} {source}, after a warm-up run. Test accuracy: "
            f"Block-HFL {sampler.accuracy:.1%}, Flower with the paper's CNN {peer_sampler.accuracy:.1%}."
        )
        comparisons.append(compare_samples(case, "s", seconds, peer_sampler.name, peer_samples, method))
    return comparisons
