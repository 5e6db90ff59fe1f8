"""The mean of updates' embedding rows, in which each row is weighted by its own L2 norm.

A plain mean would dilute a row that only one site has trained with the zero rows of all other sites.
"""

from dataclasses import dataclass, replace

import numpy as np

from models.weights import EMBEDDING_TENSOR, Weights


@dataclass(frozen=True, eq=False)
class BucketSums:
    """For each bucket, the weighted sum of the updates' rows and, in a last column, the sum of their weights."""

    _sums: Weights

    @classmethod
    def from_update(cls, update: Weights) -> BucketSums:
        rows = update.tensors[EMBEDDING_TENSOR].astype(np.float64)
        norms = np.sqrt(np.cumsum(np.square(rows), axis=1)[:, -1:])  # A cumulative sum has a fixed order.
        return cls(Weights({EMBEDDING_TENSOR: np.hstack([rows * norms, norms])}, update.buckets))

    def __add__(self, other: BucketSums) -> BucketSums:
        return BucketSums(self._sums + other._sums)

    def replace_embedding(self, mean_update: Weights) -> Weights:
        """Return `mean_update`, which is a mean of the same updates, with the weighted means as its embedding."""
        sums = self._sums.reindex_embedding(mean_update.buckets).tensors[EMBEDDING_TENSOR]
        totals, norms = sums[:, :-1], sums[:, -1:]
        embedding = np.divide(totals, norms, out=np.zeros(totals.shape), where=norms > 0).astype(np.float32)
        return replace(mean_update, tensors={**mean_update.tensors, EMBEDDING_TENSOR: embedding})
