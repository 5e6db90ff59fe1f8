"""Compares a workload on a capture with the fastest of tshark, dpkt and NFStream, which only parse it."""

import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec

from edge_agent.sensor.fields import TSHARK_FEATURES
from models.errors import DataError
from tools.bench import peers
from tools.bench.harness import command_timer, datasets
from tools.bench.harness.datasets import CaptureFile
from tools.bench.harness.measurement import BenchmarkComparison, Measurement, pin_to_one_core, sample_interleaved
from tools.errors import RunError

REPEATS = 3
MIN_STEADY_STATE_PACKETS = 5_000  # With fewer, a rate without start-up would be mostly noise.
_MIN_DURATION_SECONDS = 1e-3
_MAX_SLOWDOWN = 1.5  # A peer within this factor of the fastest in a trial is sampled further.

_PEER_DESCRIPTIONS = {
    "tshark": "tshark (the per-packet fields)",
    "dpkt": "dpkt (decoding as far as TCP or UDP)",
    "nfstream": "NFStream (flows, without nDPI or statistics)",
}
_TSHARK_COMMAND = [
    *("tshark", "-n", "-o", "tcp.desegment_tcp_streams:FALSE", "-T", "fields", "-E", "occurrence=f"),
    *(argument for feature in TSHARK_FEATURES for argument in ("-e", feature.name)),
]
_READING_DECODER = msgspec.json.Decoder(tuple[int, float])

Sampler = Callable[[], float]


@dataclass(frozen=True)
class CaptureWorkload:
    """Block-HFL's workload. Each job returns its packet count, and `check_output` validates the command's output."""

    steady_state_jobs: Mapping[str, Callable[[Path], int]]
    build_command: Callable[[Path], list[str]]
    check_output: Callable[[CaptureFile, Path], bool]


def _compute_packet_rate(capture: CaptureFile, cpu_seconds: float, startup_seconds: float) -> float:
    """Return packets per CPU second, excluding `startup_seconds`, the time for a single-packet capture."""
    return capture.packet_count / max(cpu_seconds - startup_seconds, _MIN_DURATION_SECONDS)


def _measure_job_rate(job: Callable[[Path], int], capture: CaptureFile, single_packet_capture: CaptureFile) -> float:
    def measure_cpu_seconds(file: CaptureFile) -> float:
        start = time.process_time()
        if job(file.path) != file.packet_count:
            raise RunError(f"Block-HFL did not process every packet of {file.name}.")
        return time.process_time() - start

    *_, startup_seconds, cpu_seconds = map(measure_cpu_seconds, (single_packet_capture, single_packet_capture, capture))
    return _compute_packet_rate(capture, cpu_seconds, startup_seconds)


class _PeerRunner:
    def __init__(self, single_packet_capture: CaptureFile, directory: Path) -> None:
        if not shutil.which("tshark"):
            raise DataError("This benchmark needs its peers. Install tshark.")
        self._output_path = directory / "peer.out"
        self._single_packet_capture = single_packet_capture

    def measure_wall_seconds(self, peer: str, capture: CaptureFile) -> float:
        return self._run_peer(peer, [capture], meter_count=0)[0]

    def measure_rate(self, peer: str, capture: CaptureFile) -> float:
        """The first single-packet capture absorbs the import time."""
        _, (*_, startup_seconds, cpu_seconds) = self._run_peer(
            peer, [self._single_packet_capture, self._single_packet_capture, capture], meter_count=1
        )
        return _compute_packet_rate(capture, cpu_seconds, startup_seconds)

    def _run_peer(self, peer: str, captures: Sequence[CaptureFile], meter_count: int) -> tuple[float, list[float]]:
        """Return the wall time of the last command, and the CPU seconds for each capture."""
        if peer == "tshark":
            usages = [
                command_timer.measure_command([*_TSHARK_COMMAND, "-r", str(file.path)], self._output_path)
                for file in captures[-2:]
            ]
            usage, cpu_seconds = usages[-1], [usage.cpu_seconds for usage in usages]
            packet_count = command_timer.count_lines(self._output_path)
        else:
            command = peers.build_peer_command("capture_reader", peer, meter_count, *(file.path for file in captures))
            usage = command_timer.measure_command(command, self._output_path)
            readings = _READING_DECODER.decode_lines(self._output_path.read_bytes())
            packet_count, cpu_seconds = readings[-1][0], [seconds for _, seconds in readings]
        capture = captures[-1]
        if packet_count != capture.packet_count and not (
            peer == "nfstream" and 2 * packet_count > capture.packet_count
        ):
            raise RunError(f"{peer} read {packet_count:,} of the packets in {capture.name}. Give another capture.")
        return usage.wall_seconds, cpu_seconds


def compare_with_peers(
    workload: CaptureWorkload, data_paths: Sequence[Path], directory: Path
) -> list[BenchmarkComparison]:
    """Return the comparisons on the captures in `data_paths`, or on generated captures if there are none."""
    single_packet_capture, user_captures = (
        datasets.generate_single_packet_capture(directory),
        datasets.load_capture_files(data_paths),
    )
    peer_runner = _PeerRunner(single_packet_capture, directory)
    comparisons: list[BenchmarkComparison] = []
    fastest_peers = list(_PEER_DESCRIPTIONS)
    for capture in user_captures or datasets.generate_scenario_captures(directory):
        if not user_captures or capture.packet_count >= MIN_STEADY_STATE_PACKETS:
            with pin_to_one_core() as pinning:
                trial_rates = {peer: peer_runner.measure_rate(peer, capture) for peer in _PEER_DESCRIPTIONS}
                fastest_peers = [
                    peer for peer, rate in trial_rates.items() if rate * _MAX_SLOWDOWN >= max(trial_rates.values())
                ]
                samplers = {peer: partial(peer_runner.measure_rate, peer, capture) for peer in fastest_peers}
                rates = ", ".join(f"{peer} {rate:,.0f}" for peer, rate in trial_rates.items())
                method = f"{capture.packet_count:,} packets, {pinning}, each less a 1-packet run. Trials: {rates}."
                comparisons += _compare_steady_state(workload, capture, single_packet_capture, samplers, method)
    for capture in user_captures or datasets.generate_small_and_large_captures(directory):
        # The slower peers would take minutes on the large capture, whose traffic is that of the last trials.
        peer_names = (
            fastest_peers
            if not user_captures and capture.packet_count > datasets.CAPTURE_PACKET_COUNT
            else _PEER_DESCRIPTIONS
        )
        samplers = {peer: partial(peer_runner.measure_wall_seconds, peer, capture) for peer in peer_names}
        comparisons.append(_compare_command(workload, capture, samplers, directory / "blockhfl.out"))
    return comparisons


def _compare_steady_state(
    workload: CaptureWorkload,
    capture: CaptureFile,
    single_packet_capture: CaptureFile,
    peer_samplers: Mapping[str, Sampler],
    method: str,
) -> Iterator[BenchmarkComparison]:
    job_samplers = [
        partial(_measure_job_rate, job, capture, single_packet_capture) for job in workload.steady_state_jobs.values()
    ]
    samples = sample_interleaved(*job_samplers, *peer_samplers.values(), repeats=REPEATS)
    fastest = max(
        _summarize_peers(peer_samplers, samples[len(job_samplers) :]), key=lambda measurement: measurement.median
    )
    for name, blockhfl_samples in zip(workload.steady_state_jobs, samples, strict=False):
        yield BenchmarkComparison.from_measurements(
            f"{name}, {capture.name}",
            "packets/CPU s",
            Measurement.from_samples("Block-HFL", blockhfl_samples),
            fastest,
            method,
        )


def _compare_command(
    workload: CaptureWorkload, capture: CaptureFile, peer_samplers: Mapping[str, Sampler], output: Path
) -> BenchmarkComparison:
    blockhfl_samples, *peer_samples = sample_interleaved(
        lambda: command_timer.measure_command(workload.build_command(capture.path), output).wall_seconds,
        *peer_samplers.values(),
        repeats=REPEATS,
    )
    if not workload.check_output(capture, output):
        raise RunError(f"Block-HFL's command produced incorrect output for {capture.name}.")
    fastest = min(_summarize_peers(peer_samplers, peer_samples), key=lambda measurement: measurement.median)
    method = f"{capture.packet_count:,} packets, from start to exit, on any cores."
    case = f"whole command, {capture.name}"
    return BenchmarkComparison.from_measurements(
        case, "s", Measurement.from_samples("Block-HFL", blockhfl_samples), fastest, method, higher_is_better=False
    )


def _summarize_peers(peer_samplers: Mapping[str, Sampler], samples: Sequence[Sequence[float]]) -> list[Measurement]:
    return [
        Measurement.from_samples(_PEER_DESCRIPTIONS[peer], peer_samples)
        for peer, peer_samples in zip(peer_samplers, samples, strict=True)
    ]
