from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from models.aggregation import defence, merge, update_file
from models.recipe import PRESETS
from models.weights import Weights
from tests.support import fixtures

RECIPE = PRESETS["default"]


def make_update(rows_by_bucket, bias=0.0):
    embedding = np.float32([np.full(64, value) for value in rows_by_bucket.values()]).reshape(-1, 64)
    tensors = {**(fixtures.GENESIS_MODEL.weights * 0).tensors, "embedding": embedding}
    return Weights(tensors | {"output_bias": np.float32([bias, 0, 0])}, np.int32(list(rows_by_bucket)))


def test_row_of_one_site_is_not_diluted_and_shared_rows_are_weighted_by_their_norms():
    updates = [make_update({1: 0.5, 2: 0.25}), make_update({2: -0.75}), make_update({3: 0.0}, bias=9)]
    merged = merge.aggregate_updates(updates, RECIPE)
    assert merged.buckets.tolist() == [1, 2, 3]
    assert merged.tensors["embedding"][:, 0].tolist() == [0.5, -0.5, 0]
    plain = merge.aggregate_updates(updates, structs.replace(RECIPE, merge_by_bucket=False))
    assert plain.tensors["embedding"][0, 0] < 0.2


@pytest.mark.parametrize(("step", "expected_bias"), [(1, 1), (3, 1.5), (7, 1.75), (10, None), (-1, None)])
def test_update_that_overshoots_is_scaled_down_and_one_that_only_harms_is_excluded(step, expected_bias):
    def compute_loss(weights):
        """The minimum is at a bias of 1, and a bias of 2 equals the parent's loss."""
        return round(10_000 * (weights.tensors["output_bias"][0] - 1) ** 2)

    parent = replace(fixtures.GENESIS_MODEL, spec=structs.replace(fixtures.GENESIS_MODEL.spec, recipe=RECIPE))
    updates = {"agent": update_file.encode_update(make_update({}, bias=step))}
    merged, exclusions = defence.merge_site_updates(updates, parent, compute_loss)
    assert (merged and merged.tensors["output_bias"][0]) == expected_bias
    assert list(exclusions) == (["agent"] if expected_bias is None else [])
