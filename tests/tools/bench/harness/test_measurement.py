import itertools
import os
import threading

import pytest

from tools.bench.harness.measurement import BenchmarkComparison, Measurement, pin_to_one_core, sample_interleaved


def test_measurement_has_the_median_and_relative_range():
    measurement = Measurement.from_samples("ours", [9, 14, 10])
    assert (measurement.median, measurement.spread) == (10, 0.5)


def test_ratio_above_one_favours_blockhfl():
    small, large = Measurement.from_samples("a", [2]), Measurement.from_samples("b", [8])
    assert BenchmarkComparison.from_measurements("speed", "rows/s", large, small, "").ratio == 4
    assert BenchmarkComparison.from_measurements("memory", "MB", small, large, "", higher_is_better=False).ratio == 4


def test_samplers_alternate_and_the_first_iteration_is_discarded():
    next_count = itertools.count().__next__
    assert sample_interleaved(next_count, next_count, repeats=2) == [[2, 4], [3, 5]]


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system cannot pin threads")
def test_running_threads_are_pinned_and_restored():
    original_cores, finished = os.sched_getaffinity(0), threading.Event()
    thread = threading.Thread(target=finished.wait, daemon=True)
    thread.start()
    with pin_to_one_core():
        assert len(os.sched_getaffinity(thread.native_id)) == 1
    assert os.sched_getaffinity(thread.native_id) == os.sched_getaffinity(0) == original_cores
    finished.set()
