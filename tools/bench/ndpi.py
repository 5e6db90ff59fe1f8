"""Compares the whole `detect` command with nDPI's `ndpiReader`, which classifies flows by protocol and risk."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from models.errors import DataError
from tools.bench.harness import command_timer, datasets
from tools.bench.harness.datasets import CaptureFile
from tools.bench.harness.measurement import BenchmarkComparison, compare_samples
from tools.errors import RunError
from tools.processes.supervisor import build_blockhfl_command
from wire.service.shutdown import temporary_directory

REPEATS = 3
DIRECTORY_CAPTURE_COUNT = 100


def run_benchmark(data_paths: Sequence[Path]) -> list[BenchmarkComparison]:
    """Compare on each capture, and on a directory of copies of the smallest if it is small."""
    if not shutil.which("ndpiReader"):
        raise DataError("This benchmark needs ndpiReader. Install Debian's libndpi-bin.")
    with temporary_directory() as directory_name:
        directory = Path(directory_name)
        captures = datasets.load_capture_files(data_paths) or datasets.generate_small_and_large_captures(directory)
        cases = [(capture, capture.path) for capture in captures]
        smallest = min(captures, key=lambda capture: capture.packet_count)
        if smallest.packet_count <= datasets.SMALL_CAPTURE_PACKET_COUNT:
            cases.append(_copy_to_directory(smallest, directory / "captures"))
        return [item for case in cases for item in _compare_commands(*case, directory / "output")]


def _copy_to_directory(capture: CaptureFile, directory: Path) -> tuple[CaptureFile, Path]:
    """Return the directory of copies, and a playlist with which one ndpiReader command reads them all."""
    directory.mkdir()
    paths = [shutil.copy(capture.path, directory / f"{index}.pcap") for index in range(DIRECTORY_CAPTURE_COUNT)]
    (playlist := directory.with_suffix(".txt")).write_text("".join(f"{path}\n" for path in paths))
    name = f"{DIRECTORY_CAPTURE_COUNT} copies of {capture.name}"
    return CaptureFile(name, directory, DIRECTORY_CAPTURE_COUNT * capture.packet_count), playlist


def _compare_commands(capture: CaptureFile, peer_input: Path, output_path: Path) -> Iterator[BenchmarkComparison]:
    commands = build_blockhfl_command("detect", capture.path), ["ndpiReader", "-q", "-i", str(peer_input)]
    iterations = [[command_timer.measure_command(item, output_path) for item in commands] for _ in range(1 + REPEATS)]
    # The first iteration fills the caches.
    usages, peer_usages = zip(*iterations[1:], strict=True)
    if any(f"{capture.packet_count:,} rows" not in usage.error_output for usage in usages):
        raise RunError(f"Block-HFL did not process every packet of {capture.name}.")
    method = f"{capture.packet_count:,} packets, from start to exit, on any cores."
    for unit, field in (("s", "wall_seconds"), ("CPU s", "cpu_seconds")):
        samples, peer_samples = ([getattr(usage, field) for usage in side] for side in (usages, peer_usages))
        yield compare_samples(capture.name, unit, samples, "ndpiReader -q -i", peer_samples, method)
