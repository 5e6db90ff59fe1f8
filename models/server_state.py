"""FedAdam's state between rounds. It is stored in the model file, so any gateway or auditor can recompute a round."""

from dataclasses import dataclass

import numpy as np

from models.arrays import AnyArray, IntArray
from models.errors import DataError
from models.weight_vectors import flatten_weights, unflatten_weights
from models.weights import Weights

# From this step on, the bias correction is exactly 1 in float64, so the count stops.
MAX_STEP_COUNT = 4096

_TENSOR_NAMES = ("server.first_moment", "server.second_moment", "server.step_count")


@dataclass(frozen=True, eq=False)
class ServerAdamState:
    first_moment: Weights
    second_moment: Weights
    step_count: int

    def flatten_moments(self, buckets: IntArray) -> tuple[AnyArray, AnyArray]:
        """Return both moments as vectors that have the embedding rows of `buckets`."""
        first, second = (moment.reindex_embedding(buckets) for moment in (self.first_moment, self.second_moment))
        return flatten_weights(first), flatten_weights(second)

    @classmethod
    def from_vectors(cls, first: AnyArray, second: AnyArray, step_count: int, weights: Weights) -> ServerAdamState:
        """Return the state whose moments have the layout of `weights`."""
        template = Weights(weights.tensors, weights.buckets)
        return cls(unflatten_weights(first, template), unflatten_weights(second, template), step_count)

    def to_tensors(self, buckets: IntArray) -> dict[str, AnyArray]:
        moments = (moment.astype(np.float32) for moment in self.flatten_moments(buckets))
        return dict(zip(_TENSOR_NAMES, (*moments, np.array([self.step_count], np.int32)), strict=True))

    @staticmethod
    def pop_tensors(tensors: dict[str, AnyArray]) -> dict[str, AnyArray]:
        return {name: tensors.pop(name) for name in _TENSOR_NAMES if name in tensors}

    @classmethod
    def from_tensors(cls, tensors: dict[str, AnyArray], weights: Weights) -> ServerAdamState:
        """Return the state. Raises DataError unless `tensors` are a valid state for `weights`."""
        first, second, step_count = (tensors.get(name, np.empty(0)) for name in _TENSOR_NAMES)
        size = sum(tensor.size for tensor in weights.tensors.values())
        has_valid_moments = all(
            moment.dtype == np.float32 and moment.shape == (size,) and np.isfinite(moment).all()
            for moment in (first, second)
        )
        if not has_valid_moments or (second < 0).any():
            raise DataError(f"FedAdam's moments must each be {size} finite float32 values, the second not negative")
        if step_count.dtype != np.int32 or step_count.shape != (1,) or not 0 < step_count[0] <= MAX_STEP_COUNT:
            raise DataError(f"FedAdam's step count must be one int32 from 1 to {MAX_STEP_COUNT}")
        return cls.from_vectors(first, second, int(step_count[0]), weights)
