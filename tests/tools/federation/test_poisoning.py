from dataclasses import replace

import pytest
from msgspec import structs

from models.privacy.budget import PrivacyBudget
from models.recipe import PRESETS
from tests.support import fixtures
from tools.federation.experiment import ExperimentPlan, PoisoningAttack, prepare_experiment
from tools.federation.poisoning import poison_updates


@pytest.mark.parametrize("name", ["label-flip", "sign-flip"])
def test_poisoned_updates_of_a_private_run_depend_only_on_the_synthetic_rows(name):
    plan = ExperimentPlan(
        agents=1,
        gateways=1,
        recipe=structs.replace(PRESETS["default"], merge="by-rows"),
        attack=PoisoningAttack(name, agents=1, gateways=1),
        privacy=PrivacyBudget(8, releases=1),
    )
    experiment = prepare_experiment(fixtures.make_rows(300), plan)
    (shard,), parent = experiment.shards, experiment.genesis
    honest_updates = {shard.agent: shard.train_update(parent, 1, "numba")[0]}
    synthetic_experiment = replace(experiment, shards=(replace(shard, train=shard.released_rows, privacy=None),))
    expected = poison_updates(synthetic_experiment, parent, 1, honest_updates)
    assert poison_updates(experiment, parent, 1, honest_updates) == expected
