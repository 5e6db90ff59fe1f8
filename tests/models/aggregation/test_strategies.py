"""FedAvg, FedProx, FedAdam and Krum, as gateways apply them to encoded updates."""

import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from fog_gateway.rounds.aggregator import RoundAggregator
from models import starter, tensor_file
from models.aggregation import fedadam, fedavg, krum, update_file
from models.errors import DataError
from models.model import Model, ModelSpec
from models.recipe import PRESETS, Recipe
from models.weight_vectors import flatten_weights, unflatten_weights
from models.weights import Weights
from tests.support import fixtures
from tests.support.environment import require_benchmark_peers
from tools.bench import peers
from tools.commands.federation import build_federate_job, federate

ROW_COUNTS = (10, 2000, 35, 700, 1, 90, 400)
ALL_BUCKETS = np.arange(40, dtype=np.int32)


def make_genesis(*options):
    recipe = build_federate_job(federate.make_context("federate", ["rows.csv", *options])).plan.recipe
    return Model.create_genesis(recipe, fixtures.VALIDATION_SET, seed=0)


def make_update(rng, scale=0.05):
    """Return a random update, with about half of the embedding rows."""
    template = fixtures.GENESIS_MODEL.weights.reindex_embedding(ALL_BUCKETS[rng.random(len(ALL_BUCKETS)) < 0.5])
    return unflatten_weights(rng.normal(0, scale, len(flatten_weights(template))), template)


def to_dense_vector(weights):
    return flatten_weights(weights.reindex_embedding(ALL_BUCKETS))


def run_round(parent, updates, site_count):
    """Return the next model, through the update and model file formats and both tiers."""
    aggregator = RoundAggregator(parent, fixtures.VALIDATION_SET, site_count)
    uploads = [
        (f"agent-{index}", update_file.encode_update(fedavg.attach_row_count(update, row_count, parent.spec.recipe)))
        for index, (update, row_count) in enumerate(zip(updates, ROW_COUNTS, strict=True))
    ]
    inputs = tuple(aggregator.merge_site_updates(dict(uploads[site::site_count]))[0] for site in range(site_count))
    return Model.from_bytes(aggregator.select_model(inputs, 0, 0)[0].to_bytes())


@pytest.mark.slow
def test_strategies_agree_with_flower(tmp_path):
    require_benchmark_peers()
    rng = np.random.default_rng(0)
    rounds = [[make_update(rng, scale) for scale in rng.uniform(0.048, 0.052, len(ROW_COUNTS))] for _ in range(6)]
    for updates in rounds:
        updates[:4] = [updates[0] + update * 0.01 for update in updates[:4]]  # a cluster, so that f matters to Krum
    np.savez(
        tmp_path / "inputs.npz",
        genesis=to_dense_vector(fixtures.GENESIS_MODEL.weights),
        updates=[[to_dense_vector(update) for update in updates] for updates in rounds],
        row_counts=ROW_COUNTS,
    )
    oracle_path = Path(__file__).with_name("flower_oracle.py")
    subprocess.run(
        [peers.find_peer_python(), "-P", oracle_path, tmp_path / "inputs.npz", tmp_path / "models.npz"],
        env=peers.build_peer_environment() | {"FLWR_HOME": str(tmp_path)},
        check=True,
    )
    flower_models = np.load(tmp_path / "models.npz")
    assert not np.allclose(flower_models["krum"], flower_models["krum-0"])
    # Flower has one tier. That equals two tiers for a mean by rows, but not for Krum.
    cases = [(name, ["--strategy", name], sites) for name in ("fedavg", "fedprox", "fedadam") for sites in (1, 3)]
    cases += [("krum", ["--strategy", "krum"], 1), ("krum-0", ["--strategy", "krum", "--krum-attackers", "0"], 7)]
    for name, options, site_count in cases:
        model = make_genesis(*options)
        for updates, expected in zip(rounds, flower_models[name], strict=True):
            model = run_round(model, updates, site_count)
            np.testing.assert_allclose(to_dense_vector(model.weights), expected, rtol=0, atol=2e-6, err_msg=name)


@given(st.integers(0, 2**32), st.integers(5, 11))
def test_krum_selects_an_honest_update_despite_colluding_attackers(seed, update_count):
    rng, attacker_count = np.random.default_rng(seed), krum.count_tolerated_attackers(update_count)
    honest = [Weights({"w": rng.normal(0, 1, 20).astype(np.float32)}) for _ in range(update_count - attacker_count)]
    selected = krum.aggregate_krum([Weights({"w": np.full(20, 9, np.float32)})] * attacker_count + honest)
    assert any(selected.tensors is update.tensors for update in honest)


def test_only_a_merge_by_rows_discloses_the_row_count():
    update = make_update(np.random.default_rng(0))
    assert b"rows" not in update_file.encode_update(fedavg.attach_row_count(update, 77, Recipe()))
    spec = make_genesis("--merge", "by-rows").spec
    data = update_file.encode_update(fedavg.attach_row_count(update, 77, spec.recipe), quantize=True)
    assert fedavg.get_row_count(update_file.decode_update(data, spec)) == 77
    with pytest.raises(DataError, match="rows"):
        update_file.decode_update(data.replace(b":77", b":-7"), spec)


def test_presets_have_only_the_fields_of_the_first_release():
    assert starter.load_model().to_bytes() == starter.MODEL_PATH.read_bytes()
    for recipe in PRESETS.values():
        data = Model.create_genesis(recipe, fixtures.VALIDATION_SET, seed=0).to_bytes()
        assert not any(name in data for name in (b"krum", b"proximal", b"server", b"plugins", b"disclosure"))
    assert make_genesis("--preset", "paper").spec.version == 1
    assert make_genesis("--preset", "paper", "--strategy", "fedavg").spec.version == 2


def test_fedadam_state_stays_loadable_after_an_extreme_update():
    update = make_update(np.random.default_rng(0), scale=1e37)
    model = Model.from_bytes(fedadam.apply_fedadam(make_genesis("--strategy", "fedadam"), update).to_bytes())
    assert model.server_state.step_count == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: tensors.pop("server.first_moment"),
        lambda tensors: tensors.update({"server.second_moment": -tensors["server.second_moment"]}),
        lambda tensors: tensors.update({"server.first_moment": tensors["server.first_moment"][1:]}),
        lambda tensors: tensors.update({"server.step_count": np.int32([1 << 30])}),
    ],
)
def test_invalid_fedadam_state_is_rejected(change):
    model = fedadam.apply_fedadam(make_genesis("--strategy", "fedadam"), make_update(np.random.default_rng(0)))
    spec, tensors = tensor_file.decode_tensor_file(model.to_bytes(), ModelSpec)
    change(tensors)
    with pytest.raises(DataError, match="FedAdam"):
        Model.from_bytes(tensor_file.encode_tensor_file(spec, tensors))


def test_fedadam_state_is_rejected_under_another_recipe():
    model = fedadam.apply_fedadam(make_genesis("--strategy", "fedadam"), make_update(np.random.default_rng(0)))
    with pytest.raises(DataError, match="tensors"):
        Model.from_bytes(replace(model, spec=structs.replace(model.spec, recipe=Recipe())).to_bytes())
