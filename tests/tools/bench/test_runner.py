import pytest

from models.errors import DataError
from tools.bench import runner, train
from tools.bench.harness.measurement import BenchmarkComparison, Measurement


def test_an_unknown_name_lists_the_benchmarks():
    with pytest.raises(DataError, match=r'no benchmark "trian".*train'):
        runner.run_benchmarks(["trian"], False, [])


def test_table_shows_measurements_peer_method_and_machine(monkeypatch, capsys):
    comparison = BenchmarkComparison.from_measurements(
        "toy",
        "rows/s",
        Measurement.from_samples("ours", [2700, 3300]),
        Measurement.from_samples("Other", [1.5]),
        "[b].csv",
    )
    monkeypatch.setattr(runner, "BENCHMARK_MODULES", {"train": train.__name__})
    monkeypatch.setattr(train, "run_benchmark", lambda data: [comparison])
    runner.run_benchmarks([], False, [])
    output = capsys.readouterr().out
    for text in "train: toy", "3,000 (20%)", "1.5 (0%)", "2000.0x", "Peer: Other. [b].csv", "Machine: ":
        assert text in output
