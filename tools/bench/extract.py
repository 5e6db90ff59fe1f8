"""Benchmarks a capture's conversion to features: `read_capture` alone, and with writing the table."""

from collections.abc import Sequence
from pathlib import Path

from pyarrow import parquet

from edge_agent.sensor.extractor import read_capture
from tools.bench.harness import capture_comparison
from tools.bench.harness.measurement import BenchmarkComparison
from tools.files.extract import extract_to_table
from tools.processes.supervisor import build_blockhfl_command
from wire.service.shutdown import temporary_directory


def run_benchmark(data_paths: Sequence[Path]) -> list[BenchmarkComparison]:
    with temporary_directory() as directory_name:
        directory = Path(directory_name)
        table_path = directory / "command.parquet"
        workload = capture_comparison.CaptureWorkload(
            steady_state_jobs={
                "features": lambda capture: sum(map(len, read_capture(capture))),
                "to Parquet": lambda capture: extract_to_table([capture], None, directory / "rows.parquet"),
                "to CSV": lambda capture: extract_to_table([capture], None, directory / "rows.csv"),
            },
            build_command=lambda capture: build_blockhfl_command("extract", capture, "-o", table_path),
            check_output=lambda capture, _: parquet.read_metadata(table_path).num_rows == capture.packet_count,
        )
        return capture_comparison.compare_with_peers(workload, data_paths, directory)
