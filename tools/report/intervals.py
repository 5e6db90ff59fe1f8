"""Statistics over seeds, with confidence intervals from Student's t distribution."""

import math
import statistics
from collections.abc import Iterable
from functools import cache
from typing import Self

import numpy as np
from msgspec import Struct

CONFIDENCE_LEVEL = 0.95

_INTEGRATION_POINTS = 20_001


class SummaryStatistics(Struct, frozen=True):
    mean: float
    deviation: float | None  # the sample's standard deviation; None for one value
    low: float  # the minimum
    high: float  # the maximum
    margin: float | None = None  # half the width of the mean's confidence interval; None for one value
    count: int | None = None  # None in the reports of release 0.1.0

    @classmethod
    def from_values(cls, values: Iterable[float | None]) -> Self | None:
        """Return the statistics of the values that are not None, or None if there are none."""
        if not (samples := [value for value in values if value is not None]):
            return None
        count, deviation, margin = len(samples), None, None
        if count > 1:
            deviation = statistics.stdev(samples)
            margin = compute_critical_value(count - 1) * deviation / math.sqrt(count)
        return cls(statistics.fmean(samples), deviation, min(samples), max(samples), margin, count)

    def compute_bound(self, sign: int) -> float | None:
        """Return the confidence interval's lower bound for `sign` -1, and its upper bound for 1."""
        return None if self.margin is None else self.mean + sign * self.margin


@cache
def compute_critical_value(degrees_of_freedom: int) -> float:
    """Return the two-sided critical value of Student's t at CONFIDENCE_LEVEL. SciPy is not a dependency."""
    # With t = sqrt(n) tan(angle), the angle's density is proportional to cos(angle)^(n - 1) on a finite interval.
    angles = np.linspace(0, math.pi / 2, _INTEGRATION_POINTS)
    density = np.cos(angles) ** (degrees_of_freedom - 1)
    integral = np.r_[0, np.cumsum(density[1:] + density[:-1])]
    return math.sqrt(degrees_of_freedom) * math.tan(np.interp(CONFIDENCE_LEVEL * integral[-1], integral, angles))


def describe_intervals(seeds: Iterable[int]) -> str:
    """Return a sentence that states what the values in a table of statistics over `seeds` are."""
    names = list(map(str, seeds))
    if len(names) == 1:
        return f"Values are from one seed ({names[0]}), so there is no confidence interval."
    return f"Values are means over {len(names):,} seeds ± the {CONFIDENCE_LEVEL:.0%} confidence interval (Student's t)."
