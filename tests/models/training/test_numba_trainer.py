import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from models import encoding, networks
from models.errors import DataError
from models.model import Model
from models.recipe import Recipe
from models.rows import LabeledRows
from models.training.numba_trainer import predict_probabilities, train_update, warm_up_kernels
from models.training.rehearsal import MISSING_CLASS_OFFSET_FACTOR, compute_logit_offsets
from models.weights import Weights
from tests.support.networks import (
    NETWORK_NAMES,
    assert_weights_close,
    compute_reference_probabilities,
    make_random_model,
    make_random_rows,
)

for_each_network = pytest.mark.parametrize("network", NETWORK_NAMES)


def compute_cross_entropy(probabilities, rows):
    return -np.log(probabilities[np.arange(len(rows)), rows.y]).mean()


@for_each_network
@given(
    row_count=st.integers(0, 150),
    feature_count=st.integers(3, 40),
    class_count=st.integers(2, 256),
    density=st.sampled_from([0, 0.2, 1]),
)
@example(row_count=3, feature_count=1024, class_count=256, density=0.1)
def test_predictions_match_the_numpy_reference(network, row_count, feature_count, class_count, density):
    rows = make_random_rows(row_count, feature_count, class_count, density)
    model = make_random_model(network, rows)
    np.testing.assert_allclose(
        predict_probabilities(model, rows.x), compute_reference_probabilities(model, rows.x), rtol=1e-4
    )


@for_each_network
@given(
    row_count=st.integers(1, 70),
    feature_count=st.integers(1, 12),
    class_count=st.integers(2, 256),
    density=st.sampled_from([0, 0.2, 1]),
    batch_size=st.sampled_from([1, 3, 32, 33, 65536]),
)
@example(row_count=3, feature_count=1024, class_count=256, density=0.1, batch_size=2)
def test_any_shape_gives_a_valid_update_that_lowers_the_loss(
    network, row_count, feature_count, class_count, density, batch_size
):
    rows = make_random_rows(row_count, max(feature_count, 3 if network == "cnn" else 1), class_count, density)
    if batch_size < row_count:
        # Mini-batches with conflicting labels can raise a loss that is already near its minimum.
        rows.y[:] = rows.y[0]
    model = make_random_model(network, rows, epochs=2, batch_size=batch_size, learning_rate=1e-5, balance=False)
    update = train_update(model, rows, seed=0)
    networks.validate_weights(update, network, rows.schema)
    before, after = (
        compute_cross_entropy(compute_reference_probabilities(candidate, rows.x), rows)
        for candidate in (model, model.apply_update(update))
    )
    assert after < before


@for_each_network
def test_training_learns_a_rule(network):
    rows = make_random_rows(2000, class_count=4)
    rows = replace(rows, y=((rows.x[:, 0] > 0) + 2 * (rows.x[:, 5] > 0)).astype(np.int32))
    model = Model.create_genesis(Recipe(network, epochs=10), rows, seed=0)
    trained = model.apply_update(train_update(model, rows.select_rows(np.arange(1500)), seed=0))
    assert (predict_probabilities(trained, rows.x[1500:]).argmax(axis=1) == rows.y[1500:]).mean() > 0.97


@for_each_network
def test_update_is_determined_by_the_seed(network):
    rows = make_random_rows(100)
    model = make_random_model(network, rows)
    before = model.to_bytes()
    first, same_seed, other_seed = (
        model.apply_update(train_update(model, rows, seed)).to_bytes() for seed in (1, 1, 2)
    )
    assert first == same_seed != other_seed
    assert model.to_bytes() == before


@for_each_network
def test_empty_training_set_gives_a_zero_update(network):
    rows = make_random_rows(10)
    update = train_update(make_random_model(network, rows), rows.select_rows(np.arange(0)), seed=0)
    networks.validate_weights(update, network, rows.schema)
    assert not any(tensor.any() for tensor in update.tensors.values())


@for_each_network
def test_first_adam_step_equals_the_learning_rate(network):
    rows = make_random_rows(1)
    update = train_update(make_random_model(network, rows, epochs=1, learning_rate=0.01, epsilon=1e-7), rows, seed=0)
    expected = np.where(np.arange(5) == rows.y[0], 0.01, -0.01)
    np.testing.assert_allclose(update.tensors["output_bias"], expected, rtol=1e-3)


def test_update_contains_only_the_buckets_of_the_rows():
    rows = make_random_rows(50)
    subset = rows.select_rows(np.arange(3))
    buckets = encoding.encode_buckets(rows.schema, subset.x)
    assert train_update(make_random_model("buckets", rows), subset, 0).buckets.tolist() == sorted(
        set(buckets[buckets >= 0])
    )


@for_each_network
def test_special_values_and_memory_layouts_are_supported(network):
    rows = make_random_rows(20)
    model = make_random_model(network, rows)
    x = rows.x.copy()
    x[0, :4] = np.nan, np.inf, -np.inf, 1e-42
    fortran_x = np.asfortranarray(x, np.float64)
    fortran_x.flags.writeable = False
    np.testing.assert_allclose(
        predict_probabilities(model, fortran_x), compute_reference_probabilities(model, x), rtol=1e-4
    )
    assert_weights_close(train_update(model, replace(rows, x=fortran_x), 0), train_update(model, replace(rows, x=x), 0))


@for_each_network
def test_prediction_is_independent_of_other_rows_in_the_batch(network):
    rows = make_random_rows(70_000, feature_count=3)
    model = make_random_model(network, rows)
    indices = np.arange(69_999, 0, -997)
    np.testing.assert_array_equal(
        predict_probabilities(model, rows.x)[indices], predict_probabilities(model, rows.x[indices])
    )


def test_extreme_logits_do_not_overflow():
    rows = make_random_rows(4, class_count=3)
    model = make_random_model("buckets", rows)
    tensors = {**model.weights.tensors, "output_bias": np.float32([-1e30, 1e30, 0])}
    model = replace(model, weights=Weights(tensors, model.weights.buckets))
    assert predict_probabilities(model, rows.x).tolist() == [[0, 1, 0]] * 4


def test_logit_offsets_are_the_log_ratio_of_smoothed_priors():
    rows = make_random_rows(6, class_count=2)
    model = make_random_model("buckets", replace(rows, y=np.int32([0, 0, 0, 0, 0, 1])))
    assert model.spec.class_shares == (0.75, 0.25)
    local_rows = replace(rows, y=np.ones(6, np.int32))
    expected = [MISSING_CLASS_OFFSET_FACTOR * math.log(1.5 / 8 / 0.75), math.log(6.5 / 8 / 0.25)]
    assert compute_logit_offsets(model, local_rows.count_rows_by_class()) == pytest.approx(expected)
    assert not compute_logit_offsets(
        make_random_model("buckets", rows, balance=False), local_rows.count_rows_by_class()
    ).any()


def test_balancing_keeps_a_skewed_site_from_shifting_the_prior():
    rows = make_random_rows(2000, class_count=2, density=0)
    skewed = replace(rows, y=(np.arange(2000) % 20 == 0).astype(np.int32))

    def predict_rare_class_probability(balance):
        model = Model.create_genesis(Recipe(balance=balance), rows, seed=0)
        return predict_probabilities(model.apply_update(train_update(model, skewed, 0)), rows.x[:1])[0, 1]

    assert predict_rare_class_probability(False) == pytest.approx(0.05, abs=0.03)
    assert predict_rare_class_probability(True) == pytest.approx(0.5, abs=0.15)


def test_rows_that_do_not_match_the_schema_are_rejected():
    rows = make_random_rows(4)
    model = make_random_model("buckets", rows)
    with pytest.raises(DataError, match="9 features"):
        predict_probabilities(model, rows.x[:, :8])
    with pytest.raises(DataError, match="schema"):
        train_update(model, make_random_rows(4, class_count=6), 0)
    for labels in [0, 0, 0, 5], [0, 0, 0, -1], [0, 0, 0, 0, 0]:
        with pytest.raises(DataError, match="one label"):
            train_update(model, LabeledRows(rows.schema, rows.x, np.int32(labels)), 0)


@for_each_network
def test_warm_up_compiles_every_specialization(network):
    from numba.core import event

    warm_up_kernels(network)
    rows = LabeledRows.from_bytes(make_random_rows(100, feature_count=20, class_count=40).to_bytes())
    model = Model.from_bytes(make_random_model(network, rows, learning_rate=1).to_bytes())
    with event.install_recorder("numba:compiler_lock") as compilations:
        train_update(model, rows, 0)
        predict_probabilities(model, rows.x[::2])
    assert not compilations.buffer
