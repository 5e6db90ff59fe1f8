import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from models import starter
from models.kernels.inputs import PatternEncoder
from models.kernels.pattern_embedder import embed_patterns
from models.runtimes.embedder import Embedder

CELLS = np.float32([1, 2, 3, 80, 502, 1e6, -1, 1e-35, np.inf, np.nan])


@pytest.fixture(scope="module")
def schema():
    return starter.load_model().schema


@pytest.fixture(scope="module")
def embedder():
    return Embedder(starter.load_model())


@given(extra_count=st.integers(0, 70), seed=st.integers(0, 99), is_sorted=st.booleans())
def test_patterns_match_the_embedder_for_any_column_layout(schema, embedder, extra_count, seed, is_sorted):
    rng, feature_count = np.random.default_rng(seed), len(schema.features)
    shape, column_count = (20, feature_count), feature_count + extra_count
    features = np.where(rng.random(shape) < 0.2, rng.choice(CELLS, shape), 0)[rng.integers(0, 20, 500)]
    column_indices = rng.permutation(column_count)[:feature_count]
    if is_sorted:
        column_indices.sort()
    values = rng.random((len(features), column_count), np.float32)
    values[:, column_indices] = features
    sums, pattern_indices = embed_patterns(embedder.table, PatternEncoder(schema, column_indices, column_count), values)
    # The order of the columns is the order of the additions, so only another order changes the rounding.
    np.testing.assert_allclose(sums[pattern_indices], embedder(features), rtol=0, atol=0 if is_sorted else 1e-3)
    assert len(sums) < len(features) / 4


def test_another_column_count_is_rejected(schema):
    encoder = PatternEncoder(schema, np.arange(len(schema.features)), 300)
    with pytest.raises(ValueError, match="x has 2 columns; column_count is 300"):
        encoder.encode_rows(np.zeros((1, 2), np.float32))
