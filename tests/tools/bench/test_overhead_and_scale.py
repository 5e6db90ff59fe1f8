import pytest

from tests.support import environment, fixtures
from tools.bench import overhead, scale
from tools.bench.harness import replay
from tools.errors import RunError
from tools.federation.experiment import ExperimentPlan, prepare_experiment

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def reduce_workload(monkeypatch):
    for module in (overhead, scale):
        monkeypatch.setattr(module, "load_benchmark_rows", lambda _: (fixtures.make_rows(600), "tiny rows"))
        monkeypatch.setattr(module, "GATEWAY_COUNT", 1)
        monkeypatch.setattr(module, "ROUND_COUNT", 2)


def test_overhead_times_each_round_of_blockhfl_and_flower(monkeypatch):
    environment.require_benchmark_peers()
    monkeypatch.setattr(overhead, "AGENT_COUNT", 2)
    monkeypatch.delitem(overhead.CASES, "paper's CNN")
    (comparison,) = overhead.run_benchmark([])
    assert len(comparison.ours.samples) == len(comparison.peer.samples) == 2


def test_scale_compares_each_size_with_the_previous_size(monkeypatch):
    for name, value in {
        "GRPC_AGENT_COUNTS": (2, 3),
        "IN_PROCESS_AGENT_COUNTS": (2, 5),
        "AGENT_PROCESS_COUNT": 1,
    }.items():
        monkeypatch.setattr(scale, name, value)
    compared_sizes = [
        (comparison.case, comparison.peer.name)
        for comparison in scale.run_benchmark([])
        if comparison.unit == "ms/agent"
    ]
    assert compared_sizes == [("3 agents over gRPC", "2 agents"), ("5 agents in process", "2 agents")]


def test_replay_with_a_different_final_model_is_rejected():
    recording = replay.UpdateRecording.from_experiment(
        prepare_experiment(fixtures.make_rows(600), ExperimentPlan(agents=1, gateways=1, rounds=1))
    )
    recording.updates["agent-1", 1] = fixtures.train_update(seed=9)
    with pytest.raises(RunError, match="did not give the model"):
        replay.replay_recording(recording, agents_per_process=1)
