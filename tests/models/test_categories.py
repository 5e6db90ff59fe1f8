import json
from http import HTTPStatus

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from models import encoding, vocabularies
from models.anomaly.baseline import AnomalyBaseline
from models.errors import DataError
from models.model import Model
from models.recipe import Recipe
from models.rows import LabeledRows
from models.schema import MAX_VOCABULARIES, Feature, Schema
from models.training.numba_trainer import predict_probabilities, train_update
from models.weights import Weights
from tests.models.kernels.test_inputs import assert_matches_dense_encoding
from tests.models.test_export import FORMATS, predict_with_export
from tests.support.environment import require_extra

PORT = Feature("port", "category", vocabularies.SERVICE_PORTS)
FLAGS = Feature("flags", "category")
RECORD_TYPE = Feature("type", "category", vocabularies.DNS_RECORD_TYPES)
FEATURES = (Feature("size"), PORT, Feature("topic", "text"), FLAGS, Feature("sum", "presence"), RECORD_TYPE)
ALL_VALUES = np.arange(1, 65_536)
SPECIAL_VALUES = [0, -0.0, 1e-45, 1e-31, 0.5, 0.99999994, 22.999998, -1, -22, 511.5, 512, 65_535, 65_535.5, 65_536,
                  65_537, 65_558, 2**31, 2**32, 3e38, -3e38, np.inf, -np.inf, np.nan]  # fmt: skip


def make_schema(*features):
    return Schema(features, ("Normal", "Attack"), ("Normal",))


def encode_values(feature, values):
    return encoding.encode_buckets(make_schema(feature), np.float32(values)[:, None])[:, 0]


def make_rows(seed=0):
    """Return rows of vocabulary values, other integers, fractions, arbitrary bit patterns and SPECIAL_VALUES."""
    rng = np.random.default_rng(seed)
    bit_patterns = rng.integers(2**32, size=300, dtype=np.uint32).view(np.float32)
    parts = (PORT.categories, rng.integers(600, size=300), rng.uniform(-9, 70_000, 300), SPECIAL_VALUES)
    values = np.concatenate([*map(np.float32, parts), bit_patterns[~np.isnan(bit_patterns)]])
    x = np.column_stack([rng.permutation(values) for _ in FEATURES])
    return LabeledRows(make_schema(*FEATURES), x, rng.integers(2, size=len(x), dtype=np.int32))


def make_dense_model():
    """Return a model with a distinct embedding per bucket, so that a wrong bucket changes the output."""
    rng, model = np.random.default_rng(0), Model.create_genesis(Recipe(), make_rows(), seed=0)
    weights = model.weights.reindex_embedding(np.arange(len(FEATURES) * encoding.BUCKETS_PER_FEATURE, dtype=np.int32))
    tensors = {name: np.float32(rng.normal(0, 0.2, tensor.shape)) for name, tensor in weights.tensors.items()}
    return Model(model.spec, Weights(tensors, weights.buckets))


def read_header(data):
    return json.loads(json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]["blockhfl"])


@pytest.mark.parametrize(
    ("feature", "values"),
    [
        pytest.param(FLAGS, range(1, 512), id="tcp-flags"),
        pytest.param(FLAGS, list(HTTPStatus), id="http-status"),
        pytest.param(RECORD_TYPE, [*range(1, 265), 32768, 32769], id="dns-types"),
        pytest.param(Feature("code", "category", vocabularies.ONE_BYTE_CODES), range(1, 256), id="one-byte"),
        pytest.param(PORT, [20, 21, 22, 23, 102, 502, 1883, 2323, 44818, 47808, *PORT.categories], id="ports"),
    ],
)
def test_value_of_a_small_set_shares_its_code_with_no_other_value(feature, values):
    value_counts = np.bincount(encode_values(feature, [*ALL_VALUES, -1, 65_536]))
    assert (value_counts[encode_values(feature, values)] == 1).all()


def test_unlisted_ports_are_spread_evenly_and_differ_from_nearby_ports():
    codes = encode_values(PORT, ALL_VALUES)
    for distance in range(1, 200):
        assert (codes[distance:] != codes[:-distance]).all()
    shared_counts = np.bincount(codes)[len(PORT.categories) + 1 :]
    assert len(shared_counts) >= 256 and shared_counts.max() < 1.1 * shared_counts.min()


def test_fraction_is_rounded_down_and_out_of_range_values_share_one_code():
    values = [22, 22.9, 0, np.nan, 0.5, -22, 65_536, 65_558, np.inf, -np.inf]
    assert encode_values(FLAGS, values).tolist() == [22, 22, -1, -1, 0, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("feature", [PORT, FLAGS, RECORD_TYPE], ids=lambda feature: feature.name)
def test_decoded_bucket_encodes_to_the_same_bucket(feature):
    buckets = np.arange(encoding.BUCKETS_PER_FEATURE)
    assert (encode_values(feature, encoding.decode_buckets(make_schema(feature), buckets)) == buckets).all()


@given(st.lists(st.floats(width=32) | st.integers(-2, 66_000)))
def test_numba_encoder_matches_dense_encoding(values):
    x = np.float32([values + SPECIAL_VALUES] * len(FEATURES)).T
    assert_matches_dense_encoding(make_schema(*FEATURES), x)


@pytest.mark.parametrize("export_format", FORMATS)
@pytest.mark.slow
def test_export_matches_trainer(export_format, tmp_path):
    model, x = make_dense_model(), make_rows(seed=1).x
    actual = predict_with_export(export_format, model, x, tmp_path)
    np.testing.assert_allclose(actual, predict_probabilities(model, x), atol=1e-5)


def test_keras_training_network_matches_numba():
    require_extra("tensorflow", "tensorflow")
    from models.training.keras_network import build_keras_network, import_tensorflow

    model, x = make_dense_model(), make_rows(seed=2).x
    network = build_keras_network(model, x)
    actual = import_tensorflow().nn.softmax(network.keras_model(network.inputs))
    np.testing.assert_allclose(actual, predict_probabilities(model, x), atol=1e-5)


def test_model_separates_adjacent_ports():
    ports = np.tile(np.float32([20, 21, 22, 23, 40_000, 40_001]), 200)
    rows = LabeledRows(make_schema(PORT), ports[:, None], np.int32(ports % 2))
    model = Model.create_genesis(Recipe(), rows, seed=0)
    model = model.apply_update(train_update(model, rows, seed=0))
    assert (predict_probabilities(model, rows.x).argmax(axis=1) == rows.y).all()


def test_anomaly_baseline_flags_an_unseen_adjacent_port():
    baseline = AnomalyBaseline.from_clean_rows(make_schema(PORT), np.full((1000, 1), 22, np.float32))
    assert (baseline.compute_scores(np.float32([[22], [23]])) > 1).tolist() == [False, True]


@pytest.mark.parametrize(("feature", "expected_version"), [(Feature("size"), 1), (FLAGS, 2), (PORT, 2)])
def test_file_has_the_lowest_version_that_stores_its_schema(feature, expected_version):
    rows = LabeledRows(make_schema(feature), np.float32([[1]]), np.int32([0]))
    model = Model.create_genesis(Recipe(), rows, seed=0)
    for data in (rows.to_bytes(), model.to_bytes()):
        assert read_header(data)["version"] == expected_version
        assert (b"vocabulary" in data) == (feature is PORT)
    assert Model.from_bytes(model.to_bytes()).spec == model.spec
    assert LabeledRows.from_bytes(rows.to_bytes()).schema == rows.schema


@pytest.mark.parametrize("vocabulary", [b"[1111,1111]", b"[0,   2222]", b"[1,  65536]", b"[-111,2222]", b"[         ]"])
def test_file_with_an_invalid_vocabulary_is_rejected(vocabulary):
    rows = LabeledRows(make_schema(Feature("a", "category", (1111, 2222))), np.float32([[1]]), np.int32([0]))
    with pytest.raises(DataError, match="the vocabulary of a must have"):
        LabeledRows.from_bytes(rows.to_bytes().replace(b"[1111,2222]", vocabulary))


def test_vocabulary_count_is_bounded():
    with pytest.raises(ValueError, match="distinct vocabularies"):
        make_schema(*(Feature(str(i), "category", (i + 1,)) for i in range(MAX_VOCABULARIES + 1)))
