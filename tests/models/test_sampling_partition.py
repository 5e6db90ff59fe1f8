import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.errors import DataError
from models.sampling import partition_dirichlet


@given(st.integers(1, 30), st.integers(0, 50), st.floats(1e-4, 100), st.integers(0, 99))
def test_every_agent_gets_a_row(agent_count, extra_row_count, alpha, seed):
    y = np.arange(agent_count + extra_row_count, dtype=np.int32) % 3
    agent_indices = partition_dirichlet(y, agent_count, alpha, seed)
    assert len(agent_indices) == len(y)
    assert set(agent_indices) == set(range(agent_count))
    assert (agent_indices == partition_dirichlet(y, agent_count, alpha, seed)).all()


@pytest.mark.parametrize("alpha", [0.1, 0.5, 10])
def test_class_fractions_have_dirichlet_variance(alpha):
    y = np.repeat(np.arange(200, dtype=np.int32), 500)
    fractions = np.bincount(y * 4 + partition_dirichlet(y, 4, alpha, 0), minlength=800) / 500
    assert fractions.var() == pytest.approx(0.25 * 0.75 / (4 * alpha + 1), rel=0.15)


@pytest.mark.parametrize(
    ("agent_count", "alpha", "message"),
    [(6, 0.5, "6 agents cannot share 5 rows"), (0, 0.5, "--agents"), (2, 0, "--alpha"), (2, np.nan, "--alpha")],
)
def test_invalid_arguments_are_rejected(agent_count, alpha, message):
    with pytest.raises(DataError, match=message):
        partition_dirichlet(np.zeros(5, np.int32), agent_count, alpha, 0)
