import json
from functools import partial

import numpy as np
import pytest

from tests.support.environment import require_extra
from tests.support.networks import make_random_model, make_random_rows
from tools.bench import runner, train
from tools.bench.harness import datasets, flop_count
from tools.bench.harness.measurement import sample_interleaved

pytestmark = pytest.mark.slow


def test_both_networks_are_compared_with_keras_and_sgemm(monkeypatch, capsys):
    require_extra("tensorflow", "tensorflow")
    monkeypatch.setattr(datasets, "GENERATED_ROWS", 70)
    monkeypatch.setattr(train, "LARGE_ROWS", 96)
    monkeypatch.setattr(train, "sample_interleaved", partial(sample_interleaved, repeats=1))
    runner.run_benchmarks(["train"], True, [])
    comparisons = {
        comparison["case"]: comparison for comparison in json.loads(capsys.readouterr().out)["benchmarks"]["train"]
    }
    assert "96 generated rows" in comparisons["default network, large"]["method"]
    for case in "default network", "default network, later round", "paper's CNN":
        assert "64 generated rows" in comparisons[case]["method"]
    for case in "default network", "paper's CNN":
        arithmetic = comparisons[f"{case}, arithmetic"]
        assert "sgemm" in arithmetic["peer"]["name"]
        flops_per_row = int(arithmetic["method"].split()[0].replace(",", ""))
        expected_gflops = comparisons[case]["ours"]["median"] * flops_per_row / 1e9
        assert arithmetic["ours"]["median"] == pytest.approx(expected_gflops, rel=1e-3)


def test_duplicate_rows_in_a_batch_are_counted_once():
    model = make_random_model("buckets", make_random_rows(1, feature_count=3, class_count=2))
    row = np.float32([[1, 0, 2]])
    row_flops, adam_flops = 2 * 2 * 64 + 6 * 32 * (64 + 2), 12 * (2 * 64 + 32 * (64 + 2))
    assert flop_count.count_flops_per_row(model, row) == row_flops + adam_flops
    assert flop_count.count_flops_per_row(model, np.tile(row, (32, 1))) == (row_flops + adam_flops) / 32
