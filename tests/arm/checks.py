"""`make arm`: agents and gateways under aarch64 emulation. The file name excludes it from `make test`."""

import pickle
import subprocess

import numpy as np
import pytest
from msgspec.structs import replace

from edge_agent.labeling.label_store import LabelStore
from models.aggregation import update_file
from models.aggregation.validation import count_correct_predictions
from models.model import Model
from models.recipe import Recipe
from models.rows import LabeledRows
from models.training.numba_trainer import predict_probabilities, train_update
from tests.arm import merging
from tests.support import command, fixtures
from tests.support.agent_harness import FakeGateway, make_head, make_model_bytes, open_agent_harness
from tests.support.command import read_until
from tests.support.environment import REPOSITORY_ROOT, wait_until
from tests.support.row_batches import FEATURES_BY_CLASS, make_row_batch
from tools.traffic.synthetic_rows import generate_rows
from wire.messages import batch
from wire.rpc import gateway_pb2 as pb

ARM_PYTHON_PATH = REPOSITORY_ROOT / ".tools" / "arm" / "python"
TIMEOUT_SECONDS = 900

pytestmark = pytest.mark.timeout(2 * TIMEOUT_SECONDS)


@pytest.fixture
def uploads(monkeypatch):
    received = []

    def record_update(self, request, context):
        received.append(request.data)
        return pb.Received()

    monkeypatch.setattr(FakeGateway, "Submit", record_update)
    return received


@pytest.fixture
def harness(tmp_path, monkeypatch, uploads):
    """A harness whose agent is emulated. The broker and the gateway are native."""
    monkeypatch.setattr(command, "COMMAND", [ARM_PYTHON_PATH, *command.COMMAND[1:]])
    with open_agent_harness(tmp_path) as harness:
        yield harness


@pytest.mark.parametrize(("runtime", "display_name"), [("onnx", "ONNX Runtime"), ("tflite", "LiteRT")])
def test_agent_installs_only_a_quorum_signed_head_and_scores_as_on_x86(harness, runtime, display_name):
    rows = fixtures.make_rows(300)
    with harness.run_agent(runtime=runtime) as agent:
        assert agent.name().startswith("qemu-aarch64")
        assert f"scores with {display_name}" in harness.startup_output
        harness.gateway.publish_round(1, keys=fixtures.GATEWAY_KEYS[:1])
        assert '"installed"' not in read_until(agent, "quorum")
        cid = harness.gateway.publish_round(2)
        assert cid in read_until(agent, '"installed"')
        harness.publish_rows(batch.encode_batch(7, 0, rows.schema.feature_names, rows.x))
        harness.wait_until_scored(len(rows))
    wait_until(lambda: not harness.status["online"])
    final_alerts = {alert["class"]: alert for alert in harness.alerts if alert["state"] == "end"}
    assert {name: alert["count"] for name, alert in final_alerts.items()} == {"Flood": 100, "Scan": 100}
    max_probabilities = predict_probabilities(Model.from_bytes(make_model_bytes(2)), rows.x).max(axis=0)
    assert [final_alerts[name]["confidence"] for name in ("Flood", "Scan")] == pytest.approx(
        max_probabilities[1:], abs=1e-3
    )


@pytest.mark.parametrize("network", ["buckets", "cnn"])
def test_agent_trains_on_its_labels(harness, uploads, tmp_path, network):
    parent = Model.create_genesis(Recipe(network=network), fixtures.VALIDATION_SET, seed=0)
    head = make_head(1, model_bytes := parent.to_bytes())
    LabelStore(tmp_path / "state").add_labels(
        "all", {name: [make_row_batch(name, [("::1", "::2")] * 200)] for name in FEATURES_BY_CLASS}
    )
    harness.gateway.blocks[head.model] = model_bytes
    harness.gateway.set_view(fixtures.make_certificate(head, fixtures.GATEWAY_KEYS[:2]), fixtures.make_roster())
    harness.gateway.view.accepting = True
    with harness.run_agent():
        trained_model = parent.apply_update(
            update_file.decode_update(wait_until(lambda: uploads, TIMEOUT_SECONDS)[0], parent.spec)
        )
    probe = LabeledRows(fixtures.SCHEMA, np.float32(list(FEATURES_BY_CLASS.values())), np.arange(3, dtype=np.int32))
    assert count_correct_predictions(parent, probe) < count_correct_predictions(trained_model, probe) == 3


@pytest.mark.parametrize("recipe", [Recipe(), Recipe(network="cnn", merge="median")], ids=["buckets", "cnn"])
def test_gateway_screens_and_merges_to_the_same_cid_as_on_x86(tmp_path, recipe):
    validation = generate_rows(1000, seed=0)
    model = Model.create_genesis(replace(recipe, hold_margin=1.0), validation, seed=0)
    model = model.apply_update(train_update(model, generate_rows(2000, seed=1), 1))

    def train_honest_update(seed):
        return fixtures.train_update(model, seed, generate_rows(2000, seed))

    def train_poisoned_update(seed):
        rows = generate_rows(2000, seed)
        return fixtures.train_update(model, seed, LabeledRows(rows.schema, rows.x, np.roll(rows.y, 1)))

    site_updates = [
        {"a": train_honest_update(2), "b": train_honest_update(3), "c": train_poisoned_update(4)},
        {"d": train_honest_update(5)},
        {"e": train_honest_update(6)},
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fixtures, "VALIDATION_SET", validation)
        parent_state = fixtures.make_parent_state(model=model)
    x86_proposal = merging.build_proposal(parent_state, site_updates)
    assert x86_proposal.manifest.kind == "merged" and x86_proposal.manifest.losses
    assert [
        exclusion.sender for signed_input in x86_proposal.manifest.inputs for exclusion in signed_input.excluded
    ] == ["c"]

    request_path, response_path = tmp_path / "request", tmp_path / "response"
    request_path.write_bytes(pickle.dumps((parent_state, site_updates, x86_proposal)))
    subprocess.run([ARM_PYTHON_PATH, "-P", "-m", merging.__name__, request_path, response_path], check=True)
    arm_proposal, countersigned = pickle.loads(response_path.read_bytes())
    assert (arm_proposal.manifest.model, arm_proposal.inputs) == (x86_proposal.manifest.model, x86_proposal.inputs)
    assert countersigned == x86_proposal
    assert merging.validate_proposal(parent_state, arm_proposal) == arm_proposal
