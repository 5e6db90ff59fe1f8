"""A network's tensors, or an update to them.

The embedding is sparse: `buckets` gives the bucket of each stored row, and all other rows are zero. Untrained rows
therefore use no memory, storage or bandwidth.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from models.arrays import FloatArray, IntArray
from models.profile import TrafficProfile
from models.rules import RuleSet

EMBEDDING_TENSOR = "embedding"


@dataclass(frozen=True, eq=False)
class Weights:
    tensors: Mapping[str, FloatArray]
    buckets: IntArray = field(default_factory=lambda: np.empty(0, np.int32))  # ascending
    profile: TrafficProfile = field(default_factory=TrafficProfile)  # empty, except from release 0.1.0
    rule_set: RuleSet = field(default_factory=RuleSet)

    @cached_property
    def l2_norm(self) -> float:
        """The Euclidean norm. A cumulative sum has a fixed order, so the result is bit-identical on every CPU."""
        values = np.concatenate([self.tensors[name].ravel() for name in sorted(self.tensors)], dtype=np.float64)
        return math.sqrt(np.cumsum(np.square(values, out=values), out=values)[-1])

    def reindex_embedding(self, buckets: IntArray) -> Weights:
        """Return these weights with embedding rows for exactly the ascending `buckets`. Tensors may be shared."""
        if EMBEDDING_TENSOR not in self.tensors or np.array_equal(buckets, self.buckets):
            return self
        if len(self.buckets):
            indices = self.buckets.searchsorted(buckets)
            embedding = self.tensors[EMBEDDING_TENSOR].take(indices, axis=0, mode="clip")
            embedding[self.buckets.take(indices, mode="clip") != buckets] = 0
        else:
            embedding = np.zeros((len(buckets), self.tensors[EMBEDDING_TENSOR].shape[1]), np.float32)
        return replace(self, tensors={**self.tensors, EMBEDDING_TENSOR: embedding}, buckets=buckets)

    def __add__(self, other: Weights) -> Weights:
        buckets = compute_bucket_union([self, other])
        left_tensors, right_tensors = self.reindex_embedding(buckets).tensors, other.reindex_embedding(buckets).tensors
        return Weights(
            {name: left_tensors[name] + right_tensors[name] for name in left_tensors},
            buckets,
            self.profile + other.profile,
            self.rule_set + other.rule_set,
        )

    def __mul__(self, factor: float) -> Weights:
        scaled = {name: tensor * np.float32(factor) for name, tensor in self.tensors.items()}
        return replace(self, tensors=scaled)

    def __sub__(self, other: Weights) -> Weights:
        """Return the difference of the tensors, with no profile and no rules."""
        return replace(self + other * -1, profile=TrafficProfile(), rule_set=RuleSet())

    def drop_profile(self) -> Weights:
        return replace(self, profile=TrafficProfile())

    def drop_zero_rows(self) -> Weights:
        """Return these weights without the all-zero embedding rows."""
        if EMBEDDING_TENSOR not in self.tensors:
            return self
        return self.reindex_embedding(self.buckets[self.tensors[EMBEDDING_TENSOR].any(axis=1)])


def compute_bucket_union(weight_sets: Sequence[Weights]) -> IntArray:
    """Return the ascending union. A stable sort merges the sorted runs much faster than `np.unique`."""
    buckets = np.sort(np.concatenate([weights.buckets for weights in weight_sets]), kind="stable")
    return np.concatenate([buckets[:1], buckets[1:][buckets[1:] != buckets[:-1]]])
