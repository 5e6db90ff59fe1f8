"""The number of an incident's rows over time, in a bounded number of intervals."""

from collections import Counter
from datetime import datetime

import numpy as np

from models.arrays import AnyArray
from wire.messages.alerts import MAX_ACTIVITY_INTERVALS, AlertActivity, format_timestamp

_NANOSECONDS_PER_SECOND = 10**9


class ActivityHistogram:
    """The interval starts at one second, and doubles whenever the rows span more than MAX_ACTIVITY_INTERVALS."""

    def __init__(self) -> None:
        self._interval_seconds = 1
        self._counts: Counter[int] = Counter()  # by the number of intervals since 1970

    @classmethod
    def from_activity(cls, activity: AlertActivity) -> ActivityHistogram:
        histogram = cls()
        histogram._interval_seconds = activity.interval_seconds
        first_index = round(datetime.fromisoformat(activity.start).timestamp() / activity.interval_seconds)
        histogram._counts.update(dict(enumerate(activity.counts, first_index)))
        return histogram

    def add_times(self, times_ns: AnyArray) -> None:
        seconds = np.maximum(times_ns // _NANOSECONDS_PER_SECOND, 0)
        indices, counts = np.unique(seconds // self._interval_seconds, return_counts=True)
        self._counts.update(dict(zip(indices.tolist(), counts.tolist(), strict=True)))
        while self._counts and max(self._counts) - min(self._counts) >= MAX_ACTIVITY_INTERVALS:
            previous_counts, self._counts = self._counts, Counter()
            self._interval_seconds *= 2
            for index, count in previous_counts.items():
                self._counts[index // 2] += count

    def build_activity(self) -> AlertActivity | None:
        if not self._counts:
            return None
        indices = range(min(self._counts), max(self._counts) + 1)
        start = format_timestamp(indices[0] * self._interval_seconds * _NANOSECONDS_PER_SECOND)
        return AlertActivity(start, self._interval_seconds, tuple(self._counts[index] for index in indices))
