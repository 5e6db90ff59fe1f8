import functools
import io
import json
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest
from click.testing import CliRunner

from models import encoding
from models.export import export_model, is_exported_model
from models.model import Model
from models.recipe import PRESETS
from models.rows import LabeledRows
from models.runtimes import selection
from models.runtimes.scorer import Scorer
from models.schema import Feature, Schema
from models.tables import TableOptions, load_dataset, stream_chunks
from models.training.numba_trainer import predict_probabilities, train_update
from models.weights import Weights
from tests.support.command import run_command
from tests.support.environment import require_extra, require_shared_data
from tests.support.legacy_tflite import score_with_legacy_tflite
from tools.cli import blockhfl

SCHEMA = Schema((Feature("a"), Feature("b", "presence"), Feature("c", "text")), ("x", "y", "z"), ("x",))
FORMATS = ("onnx", "tflite", "keras", "scorer")  # The scorer computes the first layer outside the graph.


def predict_with_export(export_format, model, x, directory):
    if export_format == "keras":
        require_extra("tensorflow", "tensorflow")
        (directory / "model.keras").write_bytes(export_model(model, export_format))
        import keras

        network = keras.saving.load_model(directory / "model.keras", safe_mode=True)
        return np.concatenate([network(batch) for batch in np.array_split(x, 4)])
    if export_format == "scorer":
        return Scorer(model, selection.load_runtime("onnx", stamp_directory=directory))(x)
    if export_format == "tflite":
        require_extra("ai_edge_litert", "tflite")
    predict = selection.load_runtime(export_format, stamp_directory=directory).load_model(model, embedded_input=False)
    return np.concatenate([predict(x[start : start + 256]) for start in range(0, len(x), 256)])


@functools.cache
def train_on_sample(preset):
    """Return a model trained for one round, and all rows of the sample, including duplicates."""
    paths = [require_shared_data("edge-iiotset/sample.csv")]
    rows = load_dataset(paths, TableOptions()).rows
    model = Model.create_genesis(PRESETS[preset], rows, seed=0)
    training_rows = LabeledRows(rows.schema, rows.x[::5].copy(), rows.y[::5].copy())
    return model.apply_update(train_update(model, training_rows, seed=0)), np.concatenate(
        [chunk.x for chunk in stream_chunks(paths, rows.schema)]
    )


def make_boundary_rows():
    """Return each bucket edge and its adjacent floats, with both signs, and the special float values."""
    edges = np.append(encoding.BUCKET_EDGES, encoding.MIN_PRESENT_MAGNITUDE)
    adjacent_values = np.concatenate(
        [np.nextafter(edges, np.float32(0)), edges, np.nextafter(edges, np.float32("inf"))]
    )
    values = np.concatenate(
        [adjacent_values, -adjacent_values, np.float32([0, -0.0, 1e-45, 3e38, -3e38, np.inf, -np.inf, np.nan])]
    )
    return np.stack([values] * 3, axis=1)


def make_dense_model(preset):
    """Return a model with a distinct embedding per bucket, so that a wrong bucket changes the output."""
    rng = np.random.default_rng(0)
    rows = LabeledRows(SCHEMA, np.float32([[-5, 0, 0], [900, 1, 511]]), np.int32([0, 1]))
    model = Model.create_genesis(PRESETS[preset], rows, seed=0)
    weights = model.weights
    if preset == "default":
        weights = weights.reindex_embedding(np.arange(3 * encoding.BUCKETS_PER_FEATURE, dtype=np.int32))
    tensors = {name: np.float32(rng.normal(0, 0.25, tensor.shape)) for name, tensor in weights.tensors.items()}
    return Model(model.spec, Weights(tensors, weights.buckets))


def test_buckets_have_four_exact_edges_per_doubling():
    x = np.float32([[1, 0, 0], [1.2499, 7, 3], [1.25, -9, 511], [2, np.nan, 0], [-1, 1e9, 0]])
    assert (encoding.encode_buckets(SCHEMA, x) - [0, 512, 1024])[:, 0].tolist() == [80, 80, 81, 84, 336]
    assert encoding.encode_buckets(SCHEMA, x)[:, 1].tolist() == [-1, 512, 512, -1, 512]
    assert encoding.encode_buckets(SCHEMA, x)[:, 2].tolist() == [-1, 1027, 1535, -1, -1]


@pytest.mark.slow
@pytest.mark.parametrize("export_format", FORMATS)
@pytest.mark.parametrize("preset", PRESETS)
def test_export_matches_trainer_on_bucket_edges_nan_and_infinity(preset, export_format, tmp_path):
    model, x = make_dense_model(preset), make_boundary_rows()
    actual = predict_with_export(export_format, model, x, tmp_path)
    assert np.isfinite(actual).all()
    np.testing.assert_allclose(actual, predict_probabilities(model, x), atol=1e-5)


@pytest.mark.parametrize("export_format", FORMATS)
def test_untrained_model_scores_all_zero_rows(export_format, tmp_path):
    x = np.zeros((5, 3), np.float32)
    model = Model.create_genesis(PRESETS["default"], LabeledRows(SCHEMA, x, np.zeros(5, np.int32)), seed=0)
    np.testing.assert_allclose(
        predict_with_export(export_format, model, x, tmp_path), predict_probabilities(model, x), atol=1e-6
    )


@pytest.mark.slow
@pytest.mark.parametrize("preset", PRESETS)
def test_all_runtimes_predict_the_same_classes_on_real_rows(preset, tmp_path):
    model, x = train_on_sample(preset)
    expected = predict_probabilities(model, x)
    actual = [predict_with_export(export_format, model, x, tmp_path) for export_format in FORMATS]
    classes = np.argmax(actual, axis=2)
    assert len(np.unique(classes)) > 2
    assert (classes == classes[0]).all(axis=0).mean() >= 0.9999
    np.testing.assert_allclose(actual, [expected] * len(FORMATS), atol=1e-4)


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("row_source", ["boundary", "real"])
def test_the_tflite_file_runs_on_tflite_runtime_2_14(row_source, preset, tmp_path):
    model, x = train_on_sample(preset) if row_source == "real" else (make_dense_model(preset), make_boundary_rows())
    np.testing.assert_allclose(score_with_legacy_tflite(model, x, tmp_path), predict_probabilities(model, x), atol=1e-4)


def read_onnx_metadata(data):
    onnx.checker.check_model(data, full_check=True)
    return onnxruntime.InferenceSession(data).get_modelmeta().custom_metadata_map


def read_tflite_metadata(data):
    from ai_edge_litert.schema_py_generated import ModelT

    root = ModelT.InitFromPackedBuf(data)
    return {entry.name.decode(): root.buffers[entry.buffer].data.tobytes() for entry in root.metadata}


def read_keras_metadata(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name.removesuffix(".json"): archive.read(name) for name in archive.namelist()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("export_format", "read_metadata"),
    [("onnx", read_onnx_metadata), ("tflite", read_tflite_metadata), ("keras", read_keras_metadata)],
)
def test_export_command_writes_feature_and_class_metadata(export_format, read_metadata, tmp_path):
    if export_format != "onnx":
        require_extra(*{"tflite": ("ai_edge_litert", "tflite"), "keras": ("tensorflow", "tensorflow")}[export_format])
    (tmp_path / "model").write_bytes(make_dense_model("default").to_bytes())
    run_command("export", tmp_path / "model", "--format", export_format, "-o", tmp_path / "out")
    metadata = read_metadata((tmp_path / "out").read_bytes())
    assert json.loads(metadata["features"]) == ["a", "b", "c"]
    assert json.loads(metadata["classes"]) == ["x", "y", "z"]
    assert json.loads(metadata["text_features"]) == ["c"]
    assert is_exported_model(tmp_path / "out")


def test_export_command_overwrites_only_an_earlier_export(tmp_path):
    model_path, output_path = tmp_path / "model", tmp_path / "labels.sqlite"
    model_path.write_bytes(make_dense_model("default").to_bytes())
    output_path.write_bytes(original_content := b"SQLite format 3\0text_features")
    arguments = ["export", str(model_path), "-o", str(output_path)]
    assert "not an earlier export" in CliRunner().invoke(blockhfl, arguments).output
    assert output_path.read_bytes() == original_content
    output_path.unlink()
    assert [CliRunner().invoke(blockhfl, arguments).exit_code for _ in range(2)] == [0, 0]
