import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.errors import DataError
from models.sampling import split_stratified


def make_labels(*counts):
    return np.repeat(np.arange(len(counts), dtype=np.int32), counts)


def test_each_class_is_split_80_10_10_with_training_filled_first():
    y = make_labels(1000, 50, 3, 2, 1)
    split = split_stratified(y, 0)
    counts = [np.bincount(y[indices], minlength=5).tolist() for indices in (split.train, split.validation, split.test)]
    assert counts == [[800, 40, 1, 1, 1], [100, 5, 1, 0, 0], [100, 5, 1, 1, 0]]


@given(st.lists(st.integers(0, 40), max_size=6), st.integers(0, 99))
def test_every_row_is_in_exactly_one_split(counts, seed):
    y = make_labels(3, *counts)
    split = split_stratified(y, seed)
    assert sorted([*split.train, *split.validation, *split.test]) == list(range(len(y)))
    assert set(y[split.train]) == set(y)


def test_split_is_determined_by_the_seed():
    y = make_labels(100, 100)
    assert split_stratified(y, 1).test.tolist() == split_stratified(y, 1).test.tolist()
    assert set(split_stratified(y, 1).test) != set(split_stratified(y, 2).test)


@pytest.mark.parametrize("counts", [(0,), (1, 1), (2, 2)])
def test_too_few_rows_are_rejected(counts):
    with pytest.raises(DataError, match="Too few"):
        split_stratified(make_labels(*counts), 0)
