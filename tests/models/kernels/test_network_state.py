from dataclasses import replace

import numpy as np
import pytest

from models.kernels.classifier import TrainingTargets
from models.kernels.network_state import CompiledNetwork
from tests.support.networks import NETWORK_NAMES, assert_weights_close, make_random_model, make_random_rows


def build_network(network, rows, batch_size):
    return CompiledNetwork(make_random_model(network, rows), rows.x, batch_size, np.zeros(5, np.float32))


def test_embedding_row_is_unchanged_by_batches_that_do_not_use_it():
    rows = replace(make_random_rows(2, feature_count=2), x=np.eye(2, dtype=np.float32))
    compiled = build_network("buckets", rows, 1)
    compiled.train_epoch(TrainingTargets(rows.y), np.array([0]), 0.01)
    first_update = compiled.compute_update().tensors["embedding"]
    compiled.train_epoch(TrainingTargets(rows.y), np.array([1, 1]), 0.01)
    second_update = compiled.compute_update().tensors["embedding"]
    assert first_update.any(axis=1).tolist() == [True, False]
    assert second_update[0].tolist() == first_update[0].tolist()
    assert second_update[1].any()


def test_prediction_does_not_affect_later_training():
    rows = make_random_rows(50)
    unscored, scored = build_network("buckets", rows, 8), build_network("buckets", rows, 8)
    scored.predict_probabilities()
    for compiled in unscored, scored:
        compiled.train_epoch(TrainingTargets(rows.y), np.arange(50), 0.01)
    assert_weights_close(unscored.compute_update(), scored.compute_update())


def test_adam_step_count_persists_across_kernel_calls():
    rows = make_random_rows(70_000, feature_count=3)
    single_call, multiple_calls = build_network("buckets", rows, 999), build_network("buckets", rows, 999)
    order = np.arange(len(rows))
    single_call.train_epoch(TrainingTargets(rows.y), order, 0.01)
    for indices in np.split(order, [999, 9990]):
        multiple_calls.train_epoch(TrainingTargets(rows.y), indices, 0.01)
    assert_weights_close(single_call.compute_update(), multiple_calls.compute_update())


@pytest.mark.parametrize("network", NETWORK_NAMES)
def test_moments_decay_to_zero_without_denormals(network):
    rows = make_random_rows(2)
    compiled = build_network(network, rows, 1)
    compiled.train_epoch(TrainingTargets(rows.y), np.array([0]), 1e-6)
    was_nonzero = compiled.get_first_moment().tensors["hidden"] != 0
    compiled.train_epoch(TrainingTargets(rows.y), np.ones(850, np.intp), 1e-6)  # 0.9 ** 850 is denormal
    first_moment = np.abs(compiled.get_first_moment().tensors["hidden"])
    assert (first_moment[was_nonzero] == 0).any()
    assert first_moment[first_moment > 0].min() >= np.finfo(np.float32).smallest_normal
