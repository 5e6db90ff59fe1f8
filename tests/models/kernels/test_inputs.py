import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from models import encoding
from models.kernels.inputs import encode_sparse_rows
from models.schema import Feature, Schema
from tests.support.networks import make_random_rows


@given(row_count=st.integers(0, 200), feature_count=st.integers(1, 20), density=st.sampled_from([0, 0.1, 0.5, 1]))
@example(row_count=200, feature_count=1024, density=0.5)
@example(row_count=20_000, feature_count=7, density=0.5)
def test_sparse_rows_match_dense_encoding_for_any_shape(row_count, feature_count, density):
    rows = make_random_rows(row_count, feature_count, density=density)
    assert_matches_dense_encoding(rows.schema, rows.x)


@given(st.lists(st.floats(width=32), min_size=1))
def test_sparse_rows_match_dense_encoding_for_any_value_and_kind(values):
    features = tuple(Feature(kind, kind) for kind in ("number", "presence", "text"))
    assert_matches_dense_encoding(Schema(features, ("a", "b"), ()), np.float32([values] * 3).T)


def assert_matches_dense_encoding(schema, x):
    sparse, buckets = encode_sparse_rows(schema, x)
    actual = [
        buckets[
            sparse.embedding_indices[sparse.pattern_offsets[pattern] : sparse.pattern_offsets[pattern + 1]]
        ].tolist()
        for pattern in sparse.pattern_indices
    ]
    assert actual == [row[row >= 0].tolist() for row in encoding.encode_buckets(schema, x)]


def test_rows_in_the_same_buckets_share_a_pattern():
    x = np.float32([[1, 0], [1.2, 0], [0, 1], [0, 1.1], [1.25, 0]])
    sparse, _ = encode_sparse_rows(make_random_rows(0, feature_count=2).schema, x)
    assert sparse.pattern_indices.tolist() == [0, 0, 1, 1, 2]
