import numpy as np
import pytest

from models import encoding
from models.privacy import accountant, histogram, synthesis
from models.privacy.budget import PrivacyBudget, PrivacyCost
from models.rows import LabeledRows
from tests.support import fixtures
from tests.support.networks import make_random_rows

COST = accountant.compute_release_cost(PrivacyBudget(4, releases=1))


def test_synthetic_rows_have_the_frequent_buckets_of_each_class():
    rows = fixtures.make_rows(900)
    synthetic = synthesis.synthesize_rows(rows, COST)
    assert synthetic.count_rows_by_class() == pytest.approx([300] * 3, abs=50)
    assert (synthetic.x[np.arange(len(synthetic)), synthetic.y] == 96).mean() > 0.85


def test_no_rows_give_at_most_noise():
    assert len(synthesis.synthesize_rows(fixtures.make_rows(0), COST)) < 60


def record_queries(monkeypatch, rows):
    """Return the counts, rho per squared count and delta of each query, with noised results that ignore row 0."""
    queries = []

    def release_dense_counts(counts, scale):
        queries.append((counts, 1 / (2 * scale**2), 0))
        return np.full(len(counts), 100.0)

    def release_sparse_counts(counts, cost):
        queries.append((np.array([counts.sum()]), cost.rho, cost.delta))
        return np.where(counts >= 40, 100, 0)

    monkeypatch.setattr(histogram, "release_dense_counts", release_dense_counts)
    monkeypatch.setattr(histogram, "release_sparse_counts", release_sparse_counts)
    return queries, synthesis.synthesize_rows(rows, COST)


@pytest.mark.parametrize("added_row", [[5, 5, 5], [7, 0, 9e9], [3, 1, 3], [0, 0, 0], [np.nan, -2, np.inf]])
def test_one_row_costs_at_most_the_release_and_acts_only_through_the_noised_counts(monkeypatch, added_row):
    spread = np.geomspace(2, 1e6, 60)
    x = np.concatenate([np.full((60, 3), 5), np.column_stack([spread, 0 * spread, spread])]).astype(np.float32)
    rows = LabeledRows(fixtures.SCHEMA, x, np.arange(120, dtype=np.int32) % 2)
    neighbour = LabeledRows(rows.schema, np.vstack([np.float32(added_row), x]), np.insert(rows.y, 0, 2))
    create_generator = np.random.default_rng
    monkeypatch.setattr(np.random, "default_rng", lambda: create_generator(0))
    queries, synthetic = record_queries(monkeypatch, rows)
    neighbour_queries, neighbour_synthetic = record_queries(monkeypatch, neighbour)
    rho = sum(np.square(a[0] - b[0]).sum() * a[1] for a, b in zip(queries, neighbour_queries, strict=True))
    assert 0 < rho <= COST.rho * (1 + 1e-12)
    assert sum(delta for _, _, delta in queries) <= COST.delta
    assert synthetic.to_bytes() == neighbour_synthetic.to_bytes()


def test_unique_row_is_not_among_the_synthetic_rows():
    rows = make_random_rows(40, feature_count=6, class_count=2, density=1.0)
    real_rows, synthetic_rows = (
        set(map(bytes, encoding.encode_buckets(rows.schema, x)))
        for x in (rows.x, synthesis.synthesize_rows(rows, PrivacyCost(0.3, 1e-9)).x)
    )
    assert synthetic_rows and not real_rows & synthetic_rows
