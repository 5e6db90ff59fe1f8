"""Limits on the sensor's rates and fan-outs, from a site's clean traffic."""

from dataclasses import dataclass

import numpy as np

from models.arrays import FloatArray
from models.schema import Schema

VOLUME_FEATURE_NAMES = frozenset(
    {"flow.rate", "service.rate", "target.rate", "pair.ports", "source.peers", "target.sources", "target.half_open"}
)
# A limit is this multiple of the largest clean value, and at least the minimum.
LIMIT_FACTOR, MIN_LIMIT = 4, 200


@dataclass(frozen=True, eq=False)
class VolumeLimits:
    columns: list[int]
    limits: FloatArray

    @classmethod
    def from_clean_rows(cls, schema: Schema, x: FloatArray) -> VolumeLimits | None:
        """Return the limits for the clean rows `x`, or None if `schema` has no volume feature."""
        columns = [column for column, name in enumerate(schema.feature_names) if name in VOLUME_FEATURE_NAMES]
        if not columns:
            return None
        return cls(columns, np.fmax(LIMIT_FACTOR * np.fmax.reduce(x[:, columns], initial=0), np.float32(MIN_LIMIT)))

    def compute_scores(self, x: FloatArray) -> FloatArray:
        """Return each row's largest ratio of a value to its limit. A score above 1 is anomalous."""
        scores: FloatArray = np.fmax.reduce(x[:, self.columns] / self.limits, axis=1, initial=0)
        return scores

    def find_exceeded_columns(self, row: FloatArray) -> list[int]:
        """Return the columns of `row` that exceed their limits, largest ratio first."""
        ratios = row[self.columns] / self.limits
        return [self.columns[index] for index in np.argsort(-ratios, kind="stable") if ratios[index] > 1]
