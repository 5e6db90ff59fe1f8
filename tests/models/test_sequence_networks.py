"""The LSTM and the transformer: their federation, exports and hot swap."""

from dataclasses import replace

import numpy as np
import pytest

from chain.cid import compute_cid
from edge_agent.updater.updater import load_installed_model
from models.export import export_model
from models.model import Model
from models.runtimes import selection
from models.runtimes.scorer import Scorer
from models.tables import stream_chunks
from models.training import backends, keras_network
from models.training.labels import predict_classes
from models.weights import Weights
from tests.support import fixtures
from tests.support.agent_harness import make_head, open_agent_harness
from tests.support.command import read_until
from tests.support.environment import require_extra, require_shared_data, wait_until
from tests.support.experiments import invoke_federate
from tests.support.legacy_tflite import score_with_legacy_tflite
from tests.support.networks import make_random_model, make_random_rows
from tests.support.stub_modules import create_stub_environment
from tools.verification import RunDirectorySource, verify_rounds
from wire.messages import batch

SEQUENCE_NETWORKS = ("lstm", "transformer")
for_each_network = pytest.mark.parametrize("network", SEQUENCE_NETWORKS)


def score_with_runtime(name, model, x):
    require_extra("ai_edge_litert", "tflite")
    return Scorer(model, selection.load_runtime(name))(x)


@pytest.mark.slow
@for_each_network
def test_federated_model_agrees_with_keras_in_every_runtime(network, tmp_path):
    require_extra("tensorflow", "tensorflow")
    sample_path = require_shared_data("edge-iiotset/sample.csv")
    (subset_path := tmp_path / "subset.csv").write_text("".join(sample_path.read_text().splitlines(True)[:5000]))
    options = "--network", network, "--epochs", 2, "--gateways", 2, "--alpha", 100, "--merge", "mean"
    report, _ = invoke_federate(tmp_path / "run", subset_path, *options)
    assert report["test"]["accuracy"] > report["test"]["per_class"]["Normal"]["rows"] / report["test"]["rows"] + 0.03
    assert [manifest.kind for manifest in verify_rounds(RunDirectorySource(tmp_path / "run"))] == [
        "published",
        "merged",
    ]

    model = Model.from_file(tmp_path / "run" / "model.safetensors")
    x = np.concatenate([chunk.x for chunk in stream_chunks([sample_path], model.schema)])
    reference, tf = keras_network.build_keras_network(model, x), keras_network.import_tensorflow()
    expected = tf.nn.softmax(reference.keras_model(reference.inputs)).numpy()
    assert len(np.unique(expected.argmax(axis=1))) > 1
    for actual in (
        *(score_with_runtime(name, model, x) for name in ("onnx", "tflite")),
        backends.predict_probabilities(model, x),
    ):
        assert np.mean(actual.argmax(axis=1) == expected.argmax(axis=1)) >= 0.999
        np.testing.assert_allclose(actual, expected, atol=1e-4)

    (tmp_path / "model.keras").write_bytes(export_model(model, "keras"))
    exported_model = tf.keras.models.load_model(tmp_path / "model.keras", safe_mode=True)
    np.testing.assert_allclose(exported_model(x[:200]), expected[:200], atol=1e-4)


@for_each_network
@pytest.mark.parametrize("feature_count", [1, 9, 1024])
def test_runtimes_agree_for_any_feature_count_and_special_values(network, feature_count):
    rows = make_random_rows(40, feature_count)
    model = Model.from_bytes(make_random_model(network, rows).to_bytes())
    rows.x[:4, 0] = np.nan, np.inf, -np.inf, 1e-45
    expected = backends.predict_probabilities(model, rows.x)
    assert np.array_equal(predict_classes(model, rows.x), expected.argmax(axis=1))
    for name in ("onnx", "tflite"):
        np.testing.assert_allclose(score_with_runtime(name, model, rows.x), expected, atol=1e-5)


@for_each_network
def test_tflite_file_runs_on_tflite_runtime_2_14(network, tmp_path):
    rows = make_random_rows(40, 37)
    model = make_random_model(network, rows)
    expected = backends.predict_probabilities(model, rows.x)
    np.testing.assert_allclose(score_with_legacy_tflite(model, rows.x, tmp_path), expected, atol=1e-5)


@pytest.mark.slow
def test_agent_without_tensorflow_swaps_in_both_networks_and_refuses_a_plugin(tmp_path):
    rows = fixtures.make_rows(30)
    environment = create_stub_environment(tmp_path, tensorflow="raise ImportError", keras="raise ImportError")

    def publish_model(round_number, model):
        model_bytes = harness.gateway.blocks[compute_cid(model.to_bytes())] = model.to_bytes()
        certificate = fixtures.make_certificate(make_head(round_number, model_bytes), fixtures.GATEWAY_KEYS[:2])
        harness.gateway.set_view(certificate, fixtures.make_roster())

    with open_agent_harness(tmp_path) as harness, harness.run_agent(environment) as agent:
        for class_index, network in enumerate(SEQUENCE_NETWORKS, 1):
            model = make_random_model(network, rows)
            output_bias = 9 * np.eye(3, dtype=np.float32)[class_index]
            model = replace(model, weights=Weights({**model.weights.tensors, "output_bias": output_bias}))
            publish_model(class_index, model)
            read_until(agent, '"installed"')
            harness.publish_rows(batch.encode_batch(7, class_index * len(rows), rows.schema.feature_names, rows.x))
            expected = class_index, rows.schema.classes[class_index]
            wait_until(
                lambda expected=expected: expected in [(alert["round"], alert["class"]) for alert in harness.alerts]
            )
        publish_model(3, make_random_model("lstm", rows, merge="plugin"))
        read_until(agent, "A fleet never loads code from a model")
        assert load_installed_model(tmp_path / "state").to_bytes() == model.to_bytes()
