"""The split of a data set whose test rows are given by `--test` or `--split-by`."""

import numpy as np

from models.arrays import AnyArray, IntArray
from models.errors import DataError
from models.sampling import SplitIndices, split_stratified


def split_with_test_mask(y: IntArray, test_mask: AnyArray, seed: int) -> SplitIndices:
    """Return the masked rows as the test split, and split each class of the others 90/10 for training and validation.

    Raises DataError if the test split is empty, or the other rows have fewer than 2 classes.
    """
    test_indices, other_indices = np.flatnonzero(test_mask), np.flatnonzero(~test_mask)
    if (class_count := len(np.unique(y[other_indices]))) < 2 or not len(test_indices):
        raise DataError(
            f"The split has {len(test_indices):,} test rows and {class_count} training classes; "
            "it needs at least 1 and 2. Check --test or --split-by."
        )
    split, rng = split_stratified(y[other_indices], seed), np.random.default_rng(seed)
    train_indices = rng.permutation(other_indices[np.concatenate([split.train, split.test])])
    return SplitIndices(train_indices, other_indices[split.validation], rng.permutation(test_indices))
