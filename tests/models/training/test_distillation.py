from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from msgspec import UNSET, structs

from models.model import Model
from models.recipe import PRESETS
from models.training import distillation, rare_classes
from models.training.numba_trainer import predict_probabilities, prepare_training_plan, train_update
from tests.support import fixtures

ROWS = fixtures.make_rows(900)
GENESIS_MODEL = Model.create_genesis(PRESETS["default"], ROWS, seed=0)


@pytest.fixture(scope="module")
def model():
    return GENESIS_MODEL.apply_update(train_update(GENESIS_MODEL, ROWS, seed=0))


def with_recipe(model, **fields):
    return replace(model, spec=structs.replace(model.spec, recipe=structs.replace(model.spec.recipe, **fields)))


def test_generated_rows_favour_the_classes_that_the_agent_lacks(model):
    local_rows, predict = ROWS.select_rows(ROWS.y == 1), partial(predict_probabilities, model)
    x, predictions = distillation.generate_rows(model, local_rows, 512, predict, np.random.default_rng(0))
    assert predictions == pytest.approx(predict(x), abs=1e-5)
    normal_count, local_count, missing_count = np.bincount(predictions.argmax(axis=1))
    assert min(normal_count, missing_count) > local_count


def test_untrained_model_and_ablated_recipe_generate_no_rows(model):
    assert len(prepare_training_plan(model, ROWS, 0).synthetic_features) == distillation.SELECTED_COUNT
    for other_model in (GENESIS_MODEL, with_recipe(model, distillation=UNSET)):
        assert not len(prepare_training_plan(other_model, ROWS, 0).synthetic_features)


@pytest.mark.parametrize(
    ("counts", "expected"), [([9, 5, 5], True), ([0, 6, 4], True), ([9, 9, 1], False), ([9, 0, 0], False)]
)
def test_attack_mix_is_typical_if_it_covers_the_federation(counts, expected):
    assert rare_classes.has_typical_attack_mix(GENESIS_MODEL, np.array(counts)) == expected


def test_only_attack_rows_retain_the_probability_of_a_missing_class():
    rows = ROWS.select_rows(np.array([np.argmax(ROWS.y == 0), np.argmax(ROWS.y == 1)]))
    targets = rare_classes.build_retaining_targets(rows, np.float32([[0.2, 0.3, 0.5]] * 2))
    assert targets == pytest.approx(np.array([[1, 0, 0], [0, 0.55, 0.45]]))


def test_learning_rate_falls_in_each_annealing_cycle():
    recipe = structs.replace(PRESETS["default"], learning_rate=0.7, annealing_rounds=10)
    rates = [recipe.compute_learning_rate(round_number) for round_number in range(1, 12)]
    assert rates == pytest.approx([0.7, 0.7, 0.7, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.7])


def test_proximal_term_shortens_the_update(model):
    norms = [train_update(with_recipe(GENESIS_MODEL, proximal_mu=mu), ROWS, 0).l2_norm for mu in (UNSET, 0.01, 1)]
    assert norms[0] > norms[1] > 3 * norms[2]
