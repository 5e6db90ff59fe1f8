import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from models.aggregation import fedavg, merge, update_file
from models.errors import DataError
from models.model import Model
from models.recipe import PRESETS
from models.rows import LabeledRows
from models.weights import Weights
from tests.support import fixtures


def make_embedding(rows):
    return Weights({"embedding": np.float32(list(rows.values()))}, np.int32(list(rows)))


@pytest.mark.parametrize("preset", PRESETS)
def test_model_file_is_valid_safetensors_and_round_trips(preset):
    data = Model.create_genesis(PRESETS[preset], fixtures.VALIDATION_SET, seed=1).to_bytes()
    assert Model.from_bytes(data).to_bytes() == data
    assert safetensors.numpy.load(data)["hidden"].shape == (64, 32)


def test_newer_format_version_is_rejected_with_an_upgrade_hint():
    with pytest.raises(DataError, match="Upgrade"):
        Model.from_bytes(fixtures.GENESIS_MODEL.to_bytes().replace(b'version\\":1', b'version\\":3'))


def test_wrong_file_format_is_rejected():
    with pytest.raises(DataError, match="not a Block-HFL model"):
        Model.from_bytes(fixtures.VALIDATION_SET.to_bytes())
    with pytest.raises(DataError, match="not a Block-HFL rows"):
        LabeledRows.from_bytes(fixtures.GENESIS_MODEL.to_bytes())


@given(st.data())
def test_corrupted_model_file_is_rejected_or_structurally_valid(data):
    corrupted = bytearray(fixtures.GENESIS_MODEL.to_bytes())
    corrupted[data.draw(st.integers(0, 1100))] = data.draw(st.integers(0, 255))
    try:
        model = Model.from_bytes(bytes(corrupted[: data.draw(st.sampled_from([None, 7, 500, -1]))]))
    except DataError:
        return
    assert model.weights.tensors["output"].shape == (32, len(model.schema.classes))


def test_mean_treats_a_missing_bucket_as_zero():
    merged = fedavg.aggregate_mean([make_embedding({1: [2, 4], 5: [1, 1]}), make_embedding({5: [3, -1], 9: [8, 0]})])
    assert merged.buckets.tolist() == [1, 5, 9]
    assert merged.tensors["embedding"].tolist() == [[1, 2], [2, 0], [4, 0]]


@pytest.mark.parametrize(("preset", "expected"), [("default", [3, 4]), ("paper", [1.5, 2])])
def test_zero_update_reduces_the_mean_only_with_the_paper_preset(preset, expected):
    nonzero_update, zero_update = make_embedding({1: [3, 4]}), make_embedding({1: [0, 0]})
    assert merge.aggregate_updates([nonzero_update, zero_update], PRESETS[preset]).tensors["embedding"].tolist() == [
        expected
    ]
    assert merge.aggregate_updates([zero_update, zero_update], PRESETS[preset]).tensors["embedding"].tolist() == [
        [0, 0]
    ]


@given(st.integers(0, 1000))
def test_quantization_error_is_at_most_half_a_step(seed):
    rng = np.random.default_rng(seed)
    tensors = fixtures.GENESIS_MODEL.weights.reindex_embedding(np.int32([3, 700])).tensors
    scale = 10 ** rng.uniform(-6, 2)
    exact = Weights(
        {name: np.float32(rng.normal(0, scale, tensor.shape)) for name, tensor in tensors.items()}, np.int32([3, 700])
    )
    rounded = update_file.decode_update(update_file.encode_update(exact, quantize=True), fixtures.GENESIS_MODEL.spec)
    for name, tensor in exact.tensors.items():
        assert np.abs(rounded.tensors[name] - tensor).max() <= np.abs(tensor).max() / 253


@pytest.mark.parametrize(
    "invalid_tensors",
    [
        {"hidden_bias": np.full(32, np.nan, np.float32)},
        {"hidden_bias": np.zeros(31, np.float32)},
        {"hidden_bias": np.zeros(32, np.float64)},
        {"extra": np.zeros(1, np.float32)},
    ],
)
def test_update_with_invalid_tensors_is_rejected(invalid_tensors):
    with pytest.raises(DataError):
        update_file.decode_update(
            update_file.encode_update(Weights({**fixtures.GENESIS_MODEL.weights.tensors, **invalid_tensors})),
            fixtures.GENESIS_MODEL.spec,
        )


@pytest.mark.parametrize("buckets", [[-1, 2], [2, 2], [5, 2], [0, 3 * 512]])
def test_out_of_range_or_unsorted_buckets_are_rejected(buckets):
    tensors = {**fixtures.GENESIS_MODEL.weights.tensors, "embedding": np.ones((2, 64), np.float32)}
    with pytest.raises(DataError, match="buckets"):
        Model.from_bytes(Model(fixtures.GENESIS_MODEL.spec, Weights(tensors, np.int32(buckets))).to_bytes())
