import dataclasses

import numpy as np
import pytest
from msgspec.structs import replace

from chain.cid import compute_cid
from chain.errors import RejectedError
from chain.records.manifest import MergeExclusion, SignedInput
from fog_gateway.rounds.aggregator import LOSS_TOLERANCE_MILLIONTHS
from fog_gateway.rounds.election import rank_gateways
from fog_gateway.rounds.validator import InputWithUpdate, RoundValidator
from models.aggregation import update_file
from models.aggregation.screen import BrierLoss
from models.model import Model
from models.profile import TrafficProfile
from models.rows import LabeledRows
from tests.support import fixtures
from tests.support.fixtures import ANCHOR, GATEWAY_KEYS


def make_input(validator, key, data):
    cid = compute_cid(data) if data else None
    return InputWithUpdate(
        SignedInput.create_signed(ANCHOR, key, validator.round_number, validator.parent_cid, cid, bool(data) + 0), data
    )


def build_proposal(validator, updates):
    inputs = [make_input(validator, key, data) for key, data in zip(GATEWAY_KEYS, updates, strict=False)]
    return validator.build_proposal(GATEWAY_KEYS[0].address, inputs)


@pytest.fixture(scope="module")
def honest_outcome():
    return build_proposal(
        RoundValidator(fixtures.make_parent_state()),
        [fixtures.train_update(seed=1), fixtures.train_update(seed=2), b""],
    )


def validate_manifest(manifest, outcome):
    updates_by_cid = {gateway_input.input.update: gateway_input.update for gateway_input in outcome.inputs}
    return RoundValidator(fixtures.make_parent_state()).validate_proposal(
        manifest, [updates_by_cid.get(signed_input.update, b"") for signed_input in manifest.inputs]
    )


def test_highest_score_ranks_first_and_ties_rotate():
    assert rank_gateways({"a": 5, "b": 9, "c": 7}, "parent") == ["b", "c", "a"]
    assert {rank_gateways({"a": 1, "b": 1, "c": 1}, f"parent {index}")[0] for index in range(30)} == {"a", "b", "c"}


def test_model_is_parent_plus_weighted_mean_of_nonempty_inputs(honest_outcome):
    updates = [
        update_file.decode_update(gateway_input.update, fixtures.GENESIS_MODEL.spec)
        for gateway_input in honest_outcome.inputs
        if gateway_input.update
    ]
    norms = [
        np.linalg.norm(np.concatenate([tensor.ravel() for tensor in update.tensors.values()])) for update in updates
    ]
    mean = np.average([update.tensors["hidden"] for update in updates], axis=0, weights=norms)
    expected = fixtures.GENESIS_MODEL.weights.tensors["hidden"] + mean
    np.testing.assert_allclose(
        Model.from_bytes(honest_outcome.model_bytes).weights.tensors["hidden"], expected, atol=1e-6
    )
    assert (honest_outcome.manifest.kind, honest_outcome.manifest.correct) == ("merged", 60)


def test_peer_recomputes_identical_outcome(honest_outcome):
    assert validate_manifest(honest_outcome.manifest, honest_outcome) == honest_outcome


FORGERIES = {
    "another model": lambda manifest: replace(manifest, model=compute_cid(b"backdoor")),
    "an inflated score": lambda manifest: replace(manifest, scores=tuple(score or 30 for score in manifest.scores)),
    "a deflated count": lambda manifest: replace(manifest, correct=manifest.correct - 5),
    "a lower best": lambda manifest: replace(manifest, best=0),
    "another validation set": lambda manifest: replace(manifest, validation=compute_cid(b"easy")),
    "a needless hold": lambda manifest: replace(manifest, kind="held"),
    "a skipped round": lambda manifest: replace(manifest, round=2),
    "one input twice": lambda manifest: replace(
        manifest, inputs=manifest.inputs[:1] * 2, scores=manifest.scores[:1] * 2
    ),
    "no quorum of inputs": lambda manifest: replace(manifest, inputs=manifest.inputs[:1], scores=manifest.scores[:1]),
    "a made-up loss": lambda manifest: replace(
        manifest, losses=(manifest.losses[0] + 2 * LOSS_TOLERANCE_MILLIONTHS, *manifest.losses[1:])
    ),
    "a skipped screen": lambda manifest: replace(manifest, losses=()),
    "a needless trial": lambda manifest: replace(manifest, losses=(*manifest.losses, 0)),
    "a needless exclusion": lambda manifest: replace(
        manifest, excluded=(MergeExclusion(GATEWAY_KEYS[1].address, "harms-merge"),)
    ),
    "a forged input": lambda manifest: replace(
        manifest, inputs=(replace(manifest.inputs[0], agents=9), *manifest.inputs[1:])
    ),
}


@pytest.mark.parametrize("forgery", FORGERIES)
def test_forged_manifest_is_rejected(honest_outcome, forgery):
    with pytest.raises(RejectedError):
        validate_manifest(FORGERIES[forgery](honest_outcome.manifest), honest_outcome)


def test_input_from_non_member_is_rejected():
    validator = RoundValidator(fixtures.make_parent_state())
    with pytest.raises(RejectedError, match="not on the roster"):
        validator.validate_input(make_input(validator, GATEWAY_KEYS[5], b""))


def train_mislabeled_update(model):
    rows = fixtures.make_rows(3000)
    return fixtures.train_update(model, training_rows=LabeledRows(rows.schema, rows.x, (rows.y + 1) % 3))


def replace_recipe(model, **changes):
    return Model(replace(model.spec, recipe=replace(model.spec.recipe, **changes)), model.weights)


def test_excluded_agents_are_signed_and_logged(honest_outcome, caplog):
    trained_model = Model.from_bytes(honest_outcome.model_bytes)
    validator, updates = (
        RoundValidator(fixtures.make_parent_state(model=trained_model)),
        {"ann": fixtures.train_update(trained_model)},
    )
    site_input = validator.build_input(GATEWAY_KEYS[0], updates | {"eve": train_mislabeled_update(trained_model)})
    assert (site_input.input.agents, site_input.input.excluded) == (1, (MergeExclusion("eve", "harms-merge"),))
    assert site_input.update == validator.build_input(GATEWAY_KEYS[0], updates).update
    assert "eve harms-merge" in caplog.text


def test_poisoned_input_is_excluded_and_leader_cannot_include_it(honest_outcome, caplog):
    trained_model = Model.from_bytes(honest_outcome.model_bytes)
    validator, honest_update = (
        RoundValidator(fixtures.make_parent_state(model=trained_model)),
        fixtures.train_update(trained_model),
    )
    outcome = build_proposal(validator, [honest_update, train_mislabeled_update(trained_model)])
    assert outcome.manifest.excluded == (MergeExclusion(GATEWAY_KEYS[1].address, "harms-merge"),)
    assert f"{GATEWAY_KEYS[1].address} harms-merge" in caplog.text
    assert outcome.model_bytes == build_proposal(validator, [honest_update, b""]).model_bytes
    updates = [gateway_input.update for gateway_input in outcome.inputs]
    assert RoundValidator(validator.parent_state).validate_proposal(outcome.manifest, updates) == outcome
    with pytest.raises(RejectedError, match="of the screen"):
        validator.validate_proposal(
            replace(outcome.manifest, losses=outcome.manifest.losses[:1] * 3, excluded=()), updates
        )


def test_peer_uses_leader_losses_within_tolerance(honest_outcome, monkeypatch):
    trained_model = replace_recipe(Model.from_bytes(honest_outcome.model_bytes), screen_margin=0.0)
    parent_state = fixtures.make_parent_state(model=trained_model)
    zero_update = update_file.encode_update(
        update_file.decode_update(fixtures.train_update(trained_model), trained_model.spec) * 0
    )
    with monkeypatch.context() as loss_patch:
        compute_loss, loss_offsets = BrierLoss.compute_loss, iter([0, 1])
        loss_patch.setattr(BrierLoss, "compute_loss", lambda *arguments: compute_loss(*arguments) + next(loss_offsets))
        outcome = build_proposal(RoundValidator(parent_state), [zero_update, b""])
    assert outcome.manifest.excluded
    assert not build_proposal(RoundValidator(parent_state), [zero_update, b""]).manifest.excluded
    assert (
        RoundValidator(parent_state).validate_proposal(
            outcome.manifest, [gateway_input.update for gateway_input in outcome.inputs]
        )
        == outcome
    )


@pytest.mark.parametrize("screen_margin", [None, 0.005])
def test_candidate_beyond_hold_margin_holds_round(honest_outcome, screen_margin):
    trained_model = replace_recipe(Model.from_bytes(honest_outcome.model_bytes), screen_margin=screen_margin)
    mislabeled_update = train_mislabeled_update(trained_model)
    held_outcome = build_proposal(
        RoundValidator(fixtures.make_parent_state(model=trained_model)), [mislabeled_update, mislabeled_update]
    )
    assert (held_outcome.manifest.kind, held_outcome.manifest.round, held_outcome.manifest.best) == ("held", 1, 60)
    assert held_outcome.model_bytes == trained_model.to_bytes()


@pytest.fixture(scope="module")
def profiled_parent_state():
    profile = TrafficProfile(np.uint32([1, 3 * 512]), np.float32([5, 5]))
    weights = dataclasses.replace(fixtures.GENESIS_MODEL.weights, profile=profile)
    return fixtures.make_parent_state(model=Model(fixtures.GENESIS_MODEL.spec, weights))


def test_merged_round_drops_the_profile_of_a_release_0_1_0_model(profiled_parent_state):
    outcome = build_proposal(RoundValidator(profiled_parent_state), [fixtures.train_update(), b""])
    assert outcome.manifest.kind == "merged" and not len(Model.from_bytes(outcome.model_bytes).weights.profile.keys)


@pytest.mark.parametrize("is_parent_profile", [True, False])
def test_proposal_may_keep_only_the_profile_that_release_0_1_0_computes(profiled_parent_state, is_parent_profile):
    outcome = build_proposal(RoundValidator(profiled_parent_state), [fixtures.train_update(), b""])
    model, profile = Model.from_bytes(outcome.model_bytes), profiled_parent_state.model.weights.profile
    weights = dataclasses.replace(model.weights, profile=profile if is_parent_profile else profile + profile)
    model_bytes = Model(model.spec, weights).to_bytes()
    arguments = replace(outcome.manifest, model=compute_cid(model_bytes)), [item.update for item in outcome.inputs]
    if is_parent_profile:
        assert RoundValidator(profiled_parent_state).validate_proposal(*arguments).model_bytes == model_bytes
    else:
        with pytest.raises(RejectedError, match="differs"):
            RoundValidator(profiled_parent_state).validate_proposal(*arguments)
