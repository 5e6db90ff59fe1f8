"""The traffic profile in the models and updates of release 0.1.0: counts of buckets by class and group of rows.

A profile discloses the sites' traffic, so this release neither builds nor samples one. It reads and sums them only to
load those files, and to recompute the rounds that 0.1.0 gateways merged.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from models.arrays import AnyArray, FloatArray
from models.encoding import BUCKETS_PER_FEATURE
from models.errors import DataError
from models.schema import Schema

GROUPS_PER_CLASS = 29  # a prime, and small enough for every key to fit 32 bits
MAX_ROWS_PER_CLASS = 255  # in the profile of one update
MAX_PROFILE_ENTRIES = 1 << 18
_ROUNDING_TOLERANCE = 1.001  # a gateway's mean of profiles is rounded to float32


@dataclass(frozen=True, eq=False)
class TrafficProfile:
    """Sparse counts. Each group has one key per bucket, followed by one key for its row count."""

    keys: NDArray[np.uint32] = field(default_factory=lambda: np.empty(0, np.uint32))  # ascending
    counts: FloatArray = field(default_factory=lambda: np.empty(0, np.float32))

    def __add__(self, other: TrafficProfile) -> TrafficProfile:
        """Sum the counts, and retain the MAX_PROFILE_ENTRIES largest."""
        keys, indices = np.unique(np.concatenate([self.keys, other.keys]), return_inverse=True)
        counts = np.zeros(len(keys), np.float32)
        counts[indices[: len(self.keys)]] = self.counts
        counts[indices[len(self.keys) :]] += other.counts
        if len(keys) <= MAX_PROFILE_ENTRIES:
            return TrafficProfile(keys, counts)
        # Ties retain the later key, so a group's row count is never evicted before its buckets.
        retained = np.sort(np.argsort(counts, kind="stable")[-MAX_PROFILE_ENTRIES:])
        return TrafficProfile(keys[retained], counts[retained])

    def to_tensors(self, as_uint8: bool = False) -> Mapping[str, AnyArray]:
        """Return the tensors to store. `as_uint8` is lossless for an agent's profile."""
        counts = self.counts.astype(np.uint8) if as_uint8 else self.counts
        return {"profile_keys": self.keys, "profile_counts": counts} if len(self.keys) else {}

    @classmethod
    def pop_from_tensors(cls, tensors: dict[str, AnyArray]) -> TrafficProfile:
        """Remove the profile from `tensors` and return it. The stored counts may be uint8."""
        keys, counts = tensors.pop("profile_keys", cls().keys), tensors.pop("profile_counts", cls().counts)
        return cls(keys, counts.astype(np.float32) if counts.dtype == np.uint8 else counts)

    def validate_structure(self, schema: Schema) -> None:
        keys, counts = self.keys, self.counts
        if keys.dtype != np.uint32 or counts.dtype != np.float32 or not keys.shape == counts.shape == (keys.size,):
            raise DataError("the profile must be a one-dimensional array of uint32 keys with one float32 count each")
        key_count = len(schema.classes) * GROUPS_PER_CLASS * _get_keys_per_group(schema)
        if len(keys) > MAX_PROFILE_ENTRIES or (keys >= key_count).any() or (keys[1:] <= keys[:-1]).any():
            raise DataError(
                "the profile's keys are too many, out of range or out of order: "
                f"expected at most {MAX_PROFILE_ENTRIES:,} ascending keys below {key_count:,}"
            )
        if not (np.isfinite(counts) & (counts >= 0)).all():
            raise DataError("the profile holds a count that is negative or not finite")

    def validate_update_counts(self, schema: Schema) -> None:
        """Raise DataError for counts that neither a 0.1.0 agent nor a mean of such agents' profiles produces."""
        group_sizes = self.compute_group_sizes(schema)
        if (group_sizes.sum(axis=1) > MAX_ROWS_PER_CLASS * _ROUNDING_TOLERANCE).any():
            raise DataError(f"an update's profile may count at most {MAX_ROWS_PER_CLASS} rows of a class")
        stride = _get_keys_per_group(schema)
        groups, slots = np.divmod(self.keys.astype(np.int64), stride)
        _, feature_indices = np.unique(groups * stride + slots // BUCKETS_PER_FEATURE, return_inverse=True)
        feature_counts = np.bincount(feature_indices, self.counts)[feature_indices]
        if (feature_counts > group_sizes.take(groups) * _ROUNDING_TOLERANCE).any():
            excess = (feature_counts - group_sizes.take(groups)).max()
            raise DataError(f"an update's profile has a feature count that exceeds its group's row count by {excess:g}")

    def compute_group_sizes(self, schema: Schema) -> NDArray[np.float64]:
        """Return the row counts, indexed by class and group."""
        groups, slots = np.divmod(self.keys, _get_keys_per_group(schema))
        is_row_count = slots == _get_keys_per_group(schema) - 1
        group_sizes = np.zeros((len(schema.classes), GROUPS_PER_CLASS))
        group_sizes.put(groups[is_row_count], self.counts[is_row_count])
        return group_sizes


def _get_keys_per_group(schema: Schema) -> int:
    return len(schema.features) * BUCKETS_PER_FEATURE + 1
