"""Small seeded models and rows, and a NumPy reference implementation of both networks."""

from dataclasses import replace

import numpy as np

from models import encoding
from models.dimensions import CONV_KERNEL_SIZE
from models.model import Model
from models.recipe import Recipe
from models.rows import LabeledRows
from models.schema import Feature, Schema
from models.weights import Weights

NETWORK_NAMES = ("buckets", "cnn")


def make_random_rows(row_count, feature_count=9, class_count=5, density=0.3, seed=0):
    rng = np.random.default_rng(seed)
    schema = Schema(tuple(Feature(f"f{i}") for i in range(feature_count)), tuple(map(str, range(class_count))), ())
    x = rng.integers(1, 9, (row_count, feature_count)) * (rng.random((row_count, feature_count)) < density)
    return LabeledRows(schema, x.astype(np.float32), rng.integers(class_count, size=row_count, dtype=np.int32))


def make_random_model(network, rows, **recipe_options):
    """Return a model with no zero weight and an embedding row for every second bucket in `rows`."""
    rng = np.random.default_rng(1)
    feature_bounds = np.repeat(np.float32([[0], [8]]), rows.x.shape[1], axis=1)
    model = Model.create_genesis(Recipe(network, **recipe_options), rows, seed=0, scaling_features=feature_bounds)
    buckets = encoding.encode_buckets(rows.schema, rows.x)
    weights = model.weights.reindex_embedding(np.unique(buckets[buckets >= 0])[::2])
    tensors = {
        name: tensor + rng.normal(0, 0.05, tensor.shape).astype(np.float32) for name, tensor in weights.tensors.items()
    }
    return replace(model, weights=Weights(tensors, weights.buckets))


def compute_reference_probabilities(model, x):
    tensors = {name: tensor.astype(np.float64) for name, tensor in model.weights.tensors.items()}
    if model.spec.recipe.network == "buckets":
        buckets = encoding.encode_buckets(model.schema, x)
        activations = (buckets[:, :, None] == model.weights.buckets).sum(axis=1) @ tensors["embedding"] + tensors[
            "embedding_bias"
        ]
    else:
        scaled = encoding.scale_min_max(x, *model.spec.feature_bounds)
        windows = np.lib.stride_tricks.sliding_window_view(scaled, CONV_KERNEL_SIZE, axis=1)
        activations = (windows @ tensors["conv"] + tensors["conv_bias"]).reshape(len(x), len(tensors["hidden"]))
    logits = (activations.clip(0) @ tensors["hidden"] + tensors["hidden_bias"]).clip(0) @ tensors["output"] + tensors[
        "output_bias"
    ]
    exp_logits = np.exp(logits - logits.max(axis=1, keepdims=True))
    return exp_logits / exp_logits.sum(axis=1, keepdims=True)


def assert_weights_close(actual, expected, rtol=0.0, atol=0.0):
    np.testing.assert_array_equal(actual.buckets, expected.buckets)
    assert actual.tensors.keys() == expected.tensors.keys()
    for name, tensor in actual.tensors.items():
        np.testing.assert_allclose(tensor, expected.tensors[name], rtol, atol, err_msg=name)
