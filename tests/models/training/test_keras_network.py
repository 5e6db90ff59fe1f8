"""Compares the kernels with Keras."""

import sys

import numpy as np
import pytest

from models.errors import DataError
from models.kernels.adam import BETA_1
from models.kernels.classifier import TrainingTargets
from models.kernels.network_state import CompiledNetwork
from models.training import keras_network, keras_trainer
from models.training.numba_trainer import predict_probabilities, train_update
from tests.support.environment import require_extra
from tests.support.networks import NETWORK_NAMES, assert_weights_close, make_random_model, make_random_rows

pytestmark = pytest.mark.slow

LEARNING_RATE = 1e-3


@pytest.fixture
def tf():
    require_extra("tensorflow", "tensorflow")
    return keras_network.import_tensorflow()


def build_networks(network, rows, batch_size):
    model = make_random_model(network, rows)
    offsets = np.linspace(-2, 1, len(rows.schema.classes), dtype=np.float32)
    reference = keras_network.build_keras_network(model, rows.x, offsets)
    reference.compile_model(LEARNING_RATE, run_eagerly=True)
    return CompiledNetwork(model, rows.x, batch_size, offsets), reference


@pytest.mark.parametrize("network", NETWORK_NAMES)
def test_predictions_agree(tf, network):
    rows = make_random_rows(50)
    model = make_random_model(network, rows)
    reference = keras_network.build_keras_network(model, rows.x)
    np.testing.assert_allclose(
        predict_probabilities(model, rows.x), tf.nn.softmax(reference.keras_model(reference.inputs)), rtol=1e-5
    )


@pytest.mark.parametrize("network", NETWORK_NAMES)
@pytest.mark.parametrize(("row_count", "class_count", "density"), [(32, 15, 0.2), (7, 70, 1), (1, 2, 0.5)])
def test_gradients_and_an_adam_step_agree(tf, network, row_count, class_count, density):
    rows = make_random_rows(row_count, class_count=class_count, density=density)
    actual, reference = build_networks(network, rows, row_count)
    with tf.GradientTape() as tape:
        loss = reference.keras_model.loss(rows.y, reference.keras_model(reference.inputs))
    gradients = [tf.convert_to_tensor(gradient) for gradient in tape.gradient(loss, reference.keras_model.weights)]
    reference.keras_model.train_on_batch(reference.inputs, rows.y)
    actual.train_epoch(TrainingTargets(rows.y), np.arange(row_count), LEARNING_RATE)

    assert all(np.any(gradient) for gradient in gradients)
    assert_weights_close(actual.get_first_moment() * (1 / (1 - BETA_1)), reference.to_weights(gradients), 1e-4, 1e-7)
    assert_weights_close(actual.compute_update(), reference.compute_update(), atol=LEARNING_RATE / 500)


@pytest.mark.parametrize("network", NETWORK_NAMES)
def test_duplicate_rows_each_contribute_their_label(tf, network):
    rows = make_random_rows(70, feature_count=3, density=0.2)
    actual, reference = build_networks(network, rows, 70)
    actual.train_epoch(TrainingTargets(rows.y), np.tile(np.arange(70), 3), LEARNING_RATE)
    for _ in range(3):
        reference.keras_model.train_on_batch(reference.inputs, rows.y)
    assert len(np.unique(rows.x, axis=0)) < 35
    assert_weights_close(actual.compute_update(), reference.compute_update(), atol=LEARNING_RATE / 100)


def test_the_cnn_agrees_over_many_steps_and_a_short_last_batch(tf):
    rows = make_random_rows(77)
    actual, reference = build_networks("cnn", rows, 8)
    for _ in range(2):
        actual.train_epoch(TrainingTargets(rows.y), np.arange(77), LEARNING_RATE)
        for start in range(0, 77, 8):
            reference.keras_model.train_on_batch(reference.inputs[start : start + 8], rows.y[start : start + 8])
    assert_weights_close(actual.compute_update(), reference.compute_update(), atol=LEARNING_RATE / 100)


def test_the_default_network_agrees_over_many_steps_that_touch_every_bucket(tf):
    rows = make_random_rows(16)
    actual, reference = build_networks("buckets", rows, 16)
    actual.train_epoch(TrainingTargets(rows.y), np.tile(np.arange(16), 10), LEARNING_RATE)
    for _ in range(10):
        reference.keras_model.train_on_batch(reference.inputs, rows.y)
    assert_weights_close(actual.compute_update(), reference.compute_update(), atol=LEARNING_RATE / 100)


def test_keras_trainer_uses_the_same_training_plan(tf):
    # All rows have the same buckets, since only Keras updates embedding rows that a batch does not use.
    rows = make_random_rows(60, class_count=3)
    rows.x[:] = np.arange(9)
    model = make_random_model("buckets", rows, epochs=2, batch_size=256, learning_rate=LEARNING_RATE)
    model = model.apply_update(train_update(model, rows, seed=0))
    actual, reference = (
        trainer(model, rows.select_rows(rows.y == 0), 1) for trainer in (train_update, keras_trainer.train_update)
    )
    assert_weights_close(actual, reference, atol=LEARNING_RATE / 100)


def test_a_missing_tensorflow_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(DataError, match=r"pip install .*\[tensorflow\]"):
        keras_network.import_tensorflow()


def test_both_trainers_apply_the_same_proximal_term(tf):
    rows = make_random_rows(64)
    plain_model, model = (
        make_random_model("cnn", rows, epochs=3, batch_size=8, learning_rate=LEARNING_RATE, **options)
        for options in ({}, {"proximal_mu": 5.0})
    )
    expected = train_update(model, rows, seed=0)
    assert expected.l2_norm < 0.7 * train_update(plain_model, rows, seed=0).l2_norm
    # The second call reuses the traced network, and must not depend on the first.
    keras_trainer.train_update(model.apply_update(expected), rows, seed=1)
    assert_weights_close(keras_trainer.train_update(model, rows, seed=0), expected, atol=LEARNING_RATE / 20)
