from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.aggregation import defence, merge, screen, update_file
from models.aggregation.screen import BrierLoss
from models.errors import DataError
from models.profile import MAX_ROWS_PER_CLASS, TrafficProfile
from models.recipe import PRESETS, Recipe
from models.rows import LabeledRows
from models.training.numba_trainer import train_update
from models.weights import Weights
from tests.support import fixtures

SPEC = fixtures.GENESIS_MODEL.spec
LOSS_FUNCTION = BrierLoss(fixtures.VALIDATION_SET, SPEC).compute_loss
ROW_COUNT_KEY = 3 * 512  # the key of the first group's row count


def make_vector(*values):
    return Weights({"w": np.float32(values)})


@pytest.fixture(scope="module")
def parent():
    return fixtures.GENESIS_MODEL.apply_update(train_update(fixtures.GENESIS_MODEL, fixtures.make_rows(150), 0))


@pytest.fixture(scope="module")
def poisoned_update(parent):
    rows = fixtures.make_rows(3000)
    return train_update(parent, LabeledRows(rows.schema, rows.x, (rows.y + 1) % 3), 0)


@pytest.mark.parametrize(("rule", "expected"), [("median", [3, 0]), ("trimmed-mean", [4, 0])])
def test_robust_merge_rules_ignore_outliers(rule, expected):
    updates = [make_vector(900, 0), make_vector(2, -900), make_vector(3, 0), make_vector(1, 0), make_vector(7, 0)]
    assert merge.aggregate_updates(updates, Recipe(merge=rule)).tensors["w"].tolist() == expected


@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1, max_size=8))
def test_clipping_scales_only_updates_above_the_max_norm(values):
    clipped_norm = merge.clip_update(make_vector(*values), Recipe(clip=5)).l2_norm
    assert clipped_norm == pytest.approx(min(5, make_vector(*values).l2_norm))


def test_updates_are_clipped_except_with_the_paper_preset(poisoned_update):
    oversized_update = update_file.encode_update(poisoned_update * 1e30)
    assert defence.merge_updates([oversized_update], SPEC).l2_norm == pytest.approx(SPEC.recipe.clip)
    assert merge.clip_update(poisoned_update, PRESETS["paper"]) is poisoned_update


def test_colluding_majority_is_excluded(parent, poisoned_update):
    honest_update = fixtures.train_update(parent)
    updates = {"ann": honest_update} | {
        f"eve-{n}": update_file.encode_update(poisoned_update * (1 + n)) for n in range(3)
    }
    aggregate, exclusions = defence.merge_site_updates(updates, parent, LOSS_FUNCTION)
    assert exclusions == {f"eve-{n}": "harms-merge" for n in range(3)}
    assert update_file.encode_update(aggregate) == update_file.encode_update(
        defence.merge_updates([honest_update], SPEC)
    )


def test_single_update_is_screened_against_the_parent_model(parent, poisoned_update):
    assert defence.merge_site_updates({"eve": update_file.encode_update(poisoned_update)}, parent, LOSS_FUNCTION) == (
        None,
        {"eve": "harms-parent"},
    )


def test_update_that_only_reduces_an_improvement_is_accepted():
    update = train_update(fixtures.GENESIS_MODEL, fixtures.make_rows(150), 0)
    assert screen.find_harmful_updates([update, update * 0.01, update * 0], fixtures.GENESIS_MODEL, LOSS_FUNCTION) == {}


def test_poisoned_update_among_many_is_excluded_with_linear_loss_evaluations():
    # The loss is the first output bias, so among 200 updates the poisoned one adds 1/20 of the margin.
    zero_update, losses = fixtures.GENESIS_MODEL.weights * 0, []

    def make_biased_update(value):
        return replace(zero_update, tensors={**zero_update.tensors, "output_bias": np.float32([value, 1, 0])})

    def compute_loss(weights):
        losses.append(round(screen.MAX_LOSS * float(weights.tensors["output_bias"][0])))
        return losses[-1]

    assert screen.find_harmful_updates(
        [make_biased_update(0.05)] + [make_biased_update(0)] * 200, fixtures.GENESIS_MODEL, compute_loss
    ) == {0: "harms-merge"}
    assert len(losses) == 204


def encode_profile_update(keys, counts):
    return update_file.encode_update(
        replace(fixtures.GENESIS_MODEL.weights * 0, profile=TrafficProfile(np.uint32(keys), np.float32(counts)))
    )


@pytest.mark.parametrize(
    ("keys", "counts"),
    [([ROW_COUNT_KEY, 2 * ROW_COUNT_KEY + 1], [MAX_ROWS_PER_CLASS, 5]), ([1, 2, ROW_COUNT_KEY], [5, 5, 9]), ([1], [5])],
)
def test_inconsistent_profile_is_rejected(keys, counts):
    with pytest.raises(DataError, match="profile"):
        update_file.decode_update(encode_profile_update(keys, counts), SPEC)


def test_site_merge_discards_the_profile_of_a_release_0_1_0_agent():
    updates = {"ann": encode_profile_update([1, ROW_COUNT_KEY], [5, 5])}
    aggregate, exclusions = defence.merge_site_updates(updates, fixtures.GENESIS_MODEL, LOSS_FUNCTION)
    assert (len(aggregate.profile.keys), exclusions) == (0, {})
