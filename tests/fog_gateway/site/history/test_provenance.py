import numpy as np
import pytest

from chain.records.manifest import Manifest, SignedInput
from chain.stores.store import DirectoryStore
from fog_gateway.site.history.provenance import ProvenanceTracer
from fog_gateway.site.schemas import Exclusion, Score
from models.aggregation import update_file
from models.weights import Weights
from tests.support import fixtures
from tests.support.site_api import make_incident, make_round_record

FLOOD_INPUTS = {"size": 1, "flags": 100, "rate": 1}


def make_bias_update(class_index, bias):
    tensors = {name: np.zeros_like(tensor) for name, tensor in fixtures.GENESIS_MODEL.weights.tensors.items()}
    tensors["output_bias"][class_index] = bias
    return Weights(tensors, fixtures.GENESIS_MODEL.weights.buckets)


@pytest.fixture
def store(tmp_path, history):
    """Round 0 predicts Normal. In round 2, site b makes it Flood. Round 4 rolls back to 0, and round 5 to 2."""
    store = DirectoryStore(tmp_path / "blocks")
    updates = {"a": make_bias_update(2, 0.01), "b": make_bias_update(1, 11)}
    genesis = fixtures.GENESIS_MODEL.apply_update(make_bias_update(0, 5))
    learnt = genesis.apply_update(updates["b"])
    models = [genesis, genesis, learnt, learnt.apply_update(updates["a"]), genesis, learnt]
    kinds = ["published", "held", "merged", "merged", "published", "published"]
    update_cids = [store.put_block(update_file.encode_update(update)) for update in updates.values()]
    inputs = tuple(
        SignedInput.create_signed(fixtures.ANCHOR, key, 1, cid, cid, 1)
        for key, cid in zip(fixtures.GATEWAY_KEYS, update_cids, strict=False)
    )
    for round_number, (model, kind) in enumerate(zip(models, kinds, strict=True)):
        cid = store.put_block(model.to_bytes())
        manifest = Manifest(round_number, cid, kind, fixtures.OWNER_KEY.address, cid, cid, 0, 0, 0, inputs, (0, 0))
        scores = [Score(site=site, accuracy=1, agents=1) for site in updates]
        fields = {"kind": kind, "cid": cid, "manifest": store.put_block(manifest.to_bytes()), "scores": scores}
        history.upsert_round(make_round_record(round_number).model_copy(update=fields))
    return store


def trace_incident(history, store, **fields):
    incident = make_incident("one", **{"inputs": FLOOD_INPUTS} | fields)
    provenance = ProvenanceTracer(history, store.get_block).trace_incident(incident)
    return provenance.round, provenance.sites


@pytest.mark.parametrize("alert_round", [2, 3, 5])
def test_class_is_traced_to_the_round_and_site_that_taught_it(history, store, alert_round):
    assert trace_incident(history, store, round=alert_round) == (2, ["b"])


def test_class_of_the_genesis_model_is_traced_to_the_owner(history, store):
    assert trace_incident(history, store, round=4, attack="Normal") == (0, ["owner"])


def test_no_site_is_named_without_the_parent_model_or_the_inputs(history, store):
    assert trace_incident(history, store, round=3, inputs={}) == (None, [])
    store.remove_block(history.list_rounds(1).items[0].cid)
    assert trace_incident(history, store, round=3) == (2, [])


@pytest.mark.parametrize(
    ("accuracy", "exclusions", "expected_reason"),
    [
        (None, [], "No site sent an update"),
        (None, [Exclusion(site="a", agent="pi", reason="harms-parent")], "Check the labels of pi at a"),
        (0.5, [Exclusion(site="a", reason="harms-parent")], "Check the labels of a"),
        (0.5, [], "The updates of a lowered the validation accuracy"),
    ],
)
def test_held_round_has_a_reason(history, accuracy, exclusions, expected_reason):
    fields = {"kind": "held", "scores": [Score(site="a", accuracy=accuracy, agents=1)], "exclusions": exclusions}
    history.upsert_round(make_round_record(1).model_copy(update=fields))
    assert expected_reason in history.list_rounds().items[0].reason
