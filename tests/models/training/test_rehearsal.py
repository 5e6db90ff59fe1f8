import numpy as np
import pytest

from models import starter
from models.model import Model
from models.recipe import PRESETS
from models.training import rehearsal
from models.training.numba_trainer import predict_probabilities, prepare_training_plan
from tests.support import fixtures


@pytest.fixture(scope="module")
def starter_plan():
    return prepare_training_plan(starter.load_model(), starter.load_validation_set().select_rows(np.arange(2)), seed=0)


def test_paper_preset_adds_no_synthetic_rows():
    model = Model.create_genesis(PRESETS["paper"], fixtures.VALIDATION_SET, seed=0)
    plan = prepare_training_plan(model, fixtures.make_rows(3000), seed=0)
    assert not plan.logit_offsets.any()
    assert [(sorted(order), rate) for order, rate in plan.iter_epochs()] == [(list(range(3000)), 1e-3)] * 5


def test_only_a_sensor_model_has_reference_rows():
    assert not len(starter.load_reference_rows(fixtures.SCHEMA))
    assert starter.load_reference_rows(starter.load_model().schema).count_rows_by_class()[:5].all()


def test_small_training_set_is_repeated_and_learning_rate_decays(starter_plan):
    orders, rates = zip(*starter_plan.iter_epochs(), strict=True)
    assert rates == pytest.approx([0.01, 0.008, 0.006, 0.004, 0.002])
    assert np.bincount(orders[0].clip(max=2)).tolist() == [16, 16, rehearsal.MIN_SYNTHETIC_ROWS_PER_EPOCH]


def test_reference_targets_are_the_predictions_of_the_parent(starter_plan):
    scores = predict_probabilities(starter.load_model(), starter_plan.synthetic_features) * np.exp(
        starter_plan.logit_offsets
    )
    np.testing.assert_allclose(starter_plan.synthetic_targets, scores / scores.sum(axis=1, keepdims=True), atol=1e-5)


def test_missing_attack_class_has_a_lower_offset_than_a_missing_normal_class():
    normal, _, scan = rehearsal.compute_logit_offsets(fixtures.GENESIS_MODEL, np.array([0, 300, 0]))
    assert scan == pytest.approx(rehearsal.MISSING_CLASS_OFFSET_FACTOR * normal) and normal < 0
