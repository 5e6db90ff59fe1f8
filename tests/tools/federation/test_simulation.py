from dataclasses import replace

import pytest

from models.recipe import PRESETS
from models.tables import load_dataset
from tests.support import fixtures
from tests.support.command import run_command, write_csv
from tools.federation.experiment import ExperimentPlan, prepare_experiment
from tools.federation.simulation import simulate_federation, simulate_rounds, train_honest_update
from tools.traffic.synthetic_rows import generate_rows

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("preset", PRESETS)
def test_simulation_matches_model_of_federate(tmp_path, preset):
    table_path = write_csv(tmp_path / "rows.csv", generate_rows(1500, seed=0))
    options = "--agents", 5, "--gateways", 3, "--rounds", 3, "--preset", preset
    run_command("federate", table_path, "--in-process", *options, "--out", tmp_path)
    experiment = prepare_experiment(load_dataset([table_path]).rows, ExperimentPlan(5, 3, 3, recipe=PRESETS[preset]))
    assert simulate_federation(experiment).to_bytes() == (tmp_path / "model.safetensors").read_bytes()


def test_harmful_round_is_held():
    def train_with_flipped_labels(shard, parent, round_number):
        rows = replace(shard.train, y=(shard.train.y + 1) % 3) if round_number == 3 else shard.train
        return train_honest_update(replace(shard, train=rows), parent, round_number)

    first_model, second_model, third_model = simulate_rounds(
        prepare_experiment(fixtures.make_rows(3000), ExperimentPlan(agents=1, rounds=3)), train_with_flipped_labels
    )
    assert first_model is not second_model is third_model
