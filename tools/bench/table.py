"""Compares the `evaluate` and `detect` commands on a large CSV file with pandas and Keras."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from models.model import Model
from models.recipe import PRESETS
from models.rows import LabeledRows
from models.schema import Feature
from models.training.numba_trainer import train_update
from tools.bench import peers
from tools.bench.harness import command_timer, datasets
from tools.bench.harness.datasets import load_benchmark_rows
from tools.bench.harness.measurement import BenchmarkComparison, compare_samples
from tools.errors import RunError
from tools.processes.supervisor import build_blockhfl_command
from wire.service.shutdown import temporary_directory

ROW_COUNT = 2_000_000
REPEATS = 3
_SMALL_TABLE_DIVISOR = 10  # for a second memory measurement
_TOLERANCE = 1e-3  # A fraction of the rows: the two runtimes can round a near tie differently.


class _EvaluationOutput(msgspec.Struct):
    rows: int
    accuracy: float


def run_benchmark(data_paths: Sequence[Path]) -> list[BenchmarkComparison]:
    peers.find_peer_python()
    rows, source = load_benchmark_rows(data_paths)
    with temporary_directory() as directory_name:
        directory = Path(directory_name)
        datasets.write_csv_table(rows, ROW_COUNT, directory / "large.csv")
        datasets.write_csv_table(rows, ROW_COUNT // _SMALL_TABLE_DIVISOR, directory / "small.csv")
        (directory / "model").write_bytes(_train_model(rows).to_bytes())
        command_timer.measure_command(
            build_blockhfl_command("export", directory / "model", "-o", directory / "model.keras"),
            directory / "blockhfl.out",
        )
        command_timer.measure_command(_build_peer_command("engine", directory), directory / "peer.out")
        engine = (directory / "peer.out").read_text().strip()
        megabytes = (directory / "large.csv").stat().st_size / 1e6
        method = (
            f"{ROW_COUNT:,} rows ({len(rows):,} {source}, repeated) in {megabytes:.0f} MB, "
            f"{len(rows.schema.features)} columns in use, the default network, from start to exit."
        )
        return [
            comparison
            for command in ("evaluate", "detect")
            for comparison in _compare_command(command, engine, directory, method)
        ]


def _train_model(rows: LabeledRows) -> Model:
    """Declare text features numeric, since the CSV file contains their codes."""
    features = tuple(Feature(feature.name) if feature.kind == "text" else feature for feature in rows.schema.features)
    rows = replace(rows, schema=msgspec.structs.replace(rows.schema, features=features))
    genesis = Model.create_genesis(PRESETS["default"], rows, seed=0)
    return genesis.apply_update(train_update(genesis, rows, seed=0))


def _build_peer_command(command: str, directory: Path, *engine: str) -> list[str]:
    return peers.build_peer_command(
        "pandas_keras", command, directory / "model.keras", directory / "large.csv", *engine
    )


def _compare_command(command: str, engine: str, directory: Path, method: str) -> Iterator[BenchmarkComparison]:
    def measure_blockhfl(table_name: str) -> command_timer.ResourceUsage:
        options = ("--json",) if command == "evaluate" else ("--model",)
        return command_timer.measure_command(
            build_blockhfl_command(command, *options, directory / "model", directory / table_name),
            directory / "blockhfl.out",
        )

    # The preceding runs have warmed the caches, and the peer is too slow for a discarded warm-up sample.
    small_usage = measure_blockhfl("small.csv")
    usage_pairs = [
        (
            measure_blockhfl("large.csv"),
            command_timer.measure_command(_build_peer_command(command, directory, engine), directory / "peer.out"),
        )
        for _ in range(REPEATS)
    ]
    check_outputs_agree(command, directory / "blockhfl.out", directory / "peer.out")
    peer_name = f"pandas (its faster engine here: {engine}) and Keras (large batches)"
    usages_by_tool = list(zip(*usage_pairs, strict=True))  # Block-HFL, then the peer
    wall_seconds = [[usage.wall_seconds for usage in usages] for usages in usages_by_tool]
    cpu_seconds = [[usage.cpu_seconds for usage in usages] for usages in usages_by_tool]
    peak_mib = [[usage.peak_rss_kib / 1024 for usage in usages] for usages in usages_by_tool]
    cpu_medians = " and ".join(f"{statistics.median(samples):.1f}" for samples in cpu_seconds)
    description = f"{method} CPU seconds: {cpu_medians}."
    yield compare_samples(command, "s", wall_seconds[0], peer_name, wall_seconds[1], description)
    small_mib = small_usage.peak_rss_kib / 1024
    description = f"The same runs. On {ROW_COUNT // _SMALL_TABLE_DIVISOR:,} rows, Block-HFL takes {small_mib:.0f} MiB."
    yield compare_samples(f"{command}, peak memory", "MiB", peak_mib[0], peer_name, peak_mib[1], description)


def check_outputs_agree(command: str, *output_paths: Path) -> None:
    """Raise RunError unless Block-HFL's and the peer's outputs of `command` agree within the tolerance."""
    if command == "evaluate":
        scores = [msgspec.json.decode(path.read_bytes(), type=_EvaluationOutput) for path in output_paths]
        if any(score.rows != ROW_COUNT for score in scores):
            raise RunError("Block-HFL or the peer did not score every row.")
        row_count, peer_row_count = (round(score.accuracy * ROW_COUNT) for score in scores)
    else:
        row_count, peer_row_count = map(command_timer.count_lines, output_paths)
    if not row_count or abs(row_count - peer_row_count) > _TOLERANCE * ROW_COUNT:
        raise RunError(
            f"Block-HFL and the peer disagree in `{command}`: {row_count:,} rows against {peer_row_count:,}."
        )
