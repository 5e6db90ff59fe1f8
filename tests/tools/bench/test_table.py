import pytest

from tests.support.environment import require_benchmark_peers, require_extra
from tools.bench import table
from tools.bench.harness import datasets
from tools.errors import RunError

pytestmark = pytest.mark.slow


def test_blockhfl_and_pandas_agree_on_the_same_table(monkeypatch):
    require_extra("tensorflow", "tensorflow")
    require_benchmark_peers()
    monkeypatch.setattr(datasets, "GENERATED_ROWS", 2000)
    monkeypatch.setattr(table, "ROW_COUNT", 3000)
    monkeypatch.setattr(table, "REPEATS", 1)
    comparisons = table.run_benchmark([])
    assert [(comparison.case, comparison.unit) for comparison in comparisons] == [
        ("evaluate", "s"),
        ("evaluate, peak memory", "MiB"),
        ("detect", "s"),
        ("detect, peak memory", "MiB"),
    ]


@pytest.mark.parametrize(
    ("command", "blockhfl_output", "peer_output", "message"),
    [
        ("evaluate", '{"rows": 1000, "accuracy": 0.9}', '{"rows": 999, "accuracy": 0.9}', "every row"),
        ("evaluate", '{"rows": 1000, "accuracy": 0.9}', '{"rows": 1000, "accuracy": 0.8}', "900 rows against 800"),
        ("detect", "{}\n{}\n{}\n", "{}\n", "3 rows against 1"),
        ("detect", "", "", "0 rows against 0"),
    ],
)
def test_mismatched_outputs_are_rejected(monkeypatch, tmp_path, command, blockhfl_output, peer_output, message):
    monkeypatch.setattr(table, "ROW_COUNT", 1000)
    (tmp_path / "blockhfl.out").write_text(blockhfl_output)
    (tmp_path / "peer.out").write_text(peer_output)
    with pytest.raises(RunError, match=message):
        table.check_outputs_agree(command, tmp_path / "blockhfl.out", tmp_path / "peer.out")
