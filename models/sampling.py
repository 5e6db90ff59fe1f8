"""Stratified train/validation/test splits, and non-IID partitions of rows among agents."""

import math
from dataclasses import dataclass

import numpy as np

from models.arrays import IndexArray, IntArray
from models.errors import DataError

HOLDOUT_FRACTION = 0.1  # of the rows for validation, and the same fraction for the test set


@dataclass(frozen=True, eq=False)
class SplitIndices:
    """The row indices of each split, in random order."""

    train: IndexArray
    validation: IndexArray
    test: IndexArray


def split_stratified(y: IntArray, seed: int) -> SplitIndices:
    """Split each class 80/10/10. A class with under 3 rows fills the training split first, then the test split.

    Raises DataError if the validation split would be empty.
    """
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(y))
    shuffled_labels = y[order]
    split_ids = np.zeros(len(y), np.int8)
    for label in np.unique(y):
        row_indices = np.flatnonzero(shuffled_labels == label)
        holdout_count = max(1, round(len(row_indices) * HOLDOUT_FRACTION))
        test_count, validation_count = holdout_count * (len(row_indices) >= 2), holdout_count * (len(row_indices) >= 3)
        split_ids[row_indices[:validation_count]] = 1
        split_ids[row_indices[validation_count : validation_count + test_count]] = 2
    if not (split_ids == 1).any():
        raise DataError(
            f"Too few distinct rows ({len(y)}) to split into training, validation and test. "
            "At least one class needs 3 rows: give more data."
        )
    # A class's held-out rows are its first in `order`, so without a shuffle rare classes would cluster at one end.
    return SplitIndices(*(rng.permutation(order[split_ids == split_id]) for split_id in range(3)))


def partition_dirichlet(y: IntArray, agent_count: int, alpha: float, seed: int) -> IntArray:
    """Return each row's agent index, drawn per class (Hsu, Qi and Brown, arXiv 1909.06335).

    A smaller `alpha` concentrates a class on fewer agents. An agent without rows takes one from the largest agent.
    Raises DataError if `agent_count` or `alpha` is out of range.
    """
    if agent_count < 1 or not 0 < alpha < math.inf:
        raise DataError("--agents must be at least 1, and --alpha a finite number above 0.")
    if agent_count > len(y):
        raise DataError(f"{agent_count} agents cannot share {len(y)} rows. Lower --agents, or give more data.")
    rng = np.random.default_rng(seed)
    agent_indices = np.empty(len(y), np.int32)
    for label in np.unique(y):
        row_indices = rng.permutation(np.flatnonzero(y == label))
        boundaries = np.rint(np.cumsum(rng.dirichlet(np.full(agent_count, alpha)))[:-1] * len(row_indices))
        agent_indices[row_indices] = np.searchsorted(boundaries, np.arange(len(row_indices)), side="right")
    row_counts = np.bincount(agent_indices, minlength=agent_count)
    for empty_agent in np.flatnonzero(row_counts == 0):
        largest_agent = row_counts.argmax()
        agent_indices[rng.choice(np.flatnonzero(agent_indices == largest_agent))] = empty_agent
        row_counts[largest_agent] -= 1
    return agent_indices
