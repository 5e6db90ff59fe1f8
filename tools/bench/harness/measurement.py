"""The result types of the benchmarks, and their sampling functions."""

import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct

DEFAULT_REPEATS = 7
_RATE_UNITS = ("rows/s", "rows/CPU s", "packets/CPU s", "GFLOP/CPU s")


class Measurement(Struct, frozen=True):
    name: str
    median: float
    spread: float  # (highest - lowest) / median
    samples: tuple[float, ...]

    @classmethod
    def from_samples(cls, name: str, samples: Sequence[float]) -> Measurement:
        median = statistics.median(samples)
        return cls(name, median, (max(samples) - min(samples)) / median, tuple(samples))


class BenchmarkComparison(Struct, frozen=True):
    case: str
    unit: str
    ours: Measurement
    peer: Measurement
    ratio: float  # of the medians; above 1, Block-HFL is better
    method: str

    @classmethod
    def from_measurements(
        cls, case: str, unit: str, ours: Measurement, peer: Measurement, method: str, *, higher_is_better: bool = True
    ) -> BenchmarkComparison:
        ratio = ours.median / peer.median if higher_is_better else peer.median / ours.median
        return cls(case, unit, ours, peer, ratio, method)


def compare_samples(
    case: str, unit: str, samples: Sequence[float], peer_name: str, peer_samples: Sequence[float], method: str
) -> BenchmarkComparison:
    """Compare Block-HFL's `samples` with the peer's. Higher is better if `unit` is a rate, and lower otherwise."""
    measurements = Measurement.from_samples("Block-HFL", samples), Measurement.from_samples(peer_name, peer_samples)
    return BenchmarkComparison.from_measurements(
        case, unit, *measurements, method, higher_is_better=unit in _RATE_UNITS
    )


def sample_interleaved(*samplers: Callable[[], float], repeats: int = DEFAULT_REPEATS) -> list[list[float]]:
    """Return `repeats` samples of each sampler, taken round-robin so that a drift in speed affects all equally.

    One extra first iteration is discarded, since it includes compilation and cold caches.
    """
    iterations = [[sampler() for sampler in samplers] for _ in range(1 + repeats)]
    return [list(samples) for samples in zip(*iterations[1:], strict=True)]


def create_cpu_rate_sampler(unit_count: float, workload: Callable[[], object]) -> Callable[[], float]:
    """Return a sampler of units per CPU second, which is less sensitive to other load than wall time."""

    def take_sample() -> float:
        start = time.process_time()
        workload()
        return unit_count / (time.process_time() - start)

    return take_sample


@contextmanager
def pin_to_one_core() -> Iterator[str]:
    """Pin this process's threads to one core if the platform can, and yield a description for the report."""
    if not hasattr(os, "sched_setaffinity"):
        yield "not pinned to a core"
        return
    original_cores = os.sched_getaffinity(0)
    _set_thread_affinities({max(original_cores)})
    try:
        yield "pinned to one core"
    finally:
        _set_thread_affinities(original_cores)


def _set_thread_affinities(cores: set[int]) -> None:
    for task_directory in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(task_directory.name), cores)
