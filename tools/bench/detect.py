"""Benchmarks a capture's conversion to alerts with the starter model: features, scores, incidents and JSON."""

from collections.abc import Sequence
from io import BytesIO
from pathlib import Path

from chain.cid import compute_cid
from edge_agent.detection.detector import Detector
from models import starter
from models.runtimes import selection
from tools.bench.harness import capture_comparison, command_timer
from tools.bench.harness.measurement import BenchmarkComparison
from tools.files.detect import detect_files
from tools.processes.supervisor import build_blockhfl_command
from wire.service.shutdown import temporary_directory


def run_benchmark(data_paths: Sequence[Path]) -> list[BenchmarkComparison]:
    model = starter.load_model()
    detector = Detector(model, selection.load_runtime_with_fallback(), compute_cid(model.to_bytes()))

    def count_rows_and_alerts(capture: Path) -> tuple[int, int]:
        return detect_files(detector, [capture], BytesIO())

    workload = capture_comparison.CaptureWorkload(
        steady_state_jobs={"alerts": lambda capture: count_rows_and_alerts(capture)[0]},
        build_command=lambda capture: build_blockhfl_command("detect", capture),
        check_output=lambda capture, output: (
            count_rows_and_alerts(capture.path) == (capture.packet_count, command_timer.count_lines(output))
        ),
    )
    with temporary_directory() as directory:
        return capture_comparison.compare_with_peers(workload, data_paths, Path(directory))
