import pytest

from models.recipe import PRESETS
from models.tables import load_dataset
from tests.support.command import write_csv
from tests.support.environment import require_benchmark_peers
from tools.bench.federate import FederateCommandSampler, FlowerSampler
from tools.federation.experiment import ExperimentPlan, prepare_experiment
from tools.traffic.synthetic_rows import generate_rows

pytestmark = pytest.mark.slow


def test_flower_and_paper_preset_reach_the_same_accuracy(tmp_path):
    require_benchmark_peers()
    table_path = write_csv(tmp_path / "rows.csv", generate_rows(3000, seed=0))
    plan = ExperimentPlan(agents=1, rounds=2, recipe=PRESETS["paper"])
    command_sampler = FederateCommandSampler([table_path, "--preset", "paper", "--in-process"], plan)
    flower_sampler = FlowerSampler(prepare_experiment(load_dataset([table_path]).rows, plan))
    command_sampler(), flower_sampler()
    assert flower_sampler.accuracy > 0.8
    assert command_sampler.accuracy == pytest.approx(flower_sampler.accuracy, abs=0.05)
