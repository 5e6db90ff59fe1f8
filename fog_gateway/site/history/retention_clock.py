"""The time from which retention is measured. Deletion is irreversible, so it ignores a transient clock step."""

from collections import deque

WINDOW_SECONDS = 3600


class RetentionClock:
    def __init__(self) -> None:
        self._samples: deque[tuple[float, float]] = deque()  # (monotonic time, wall time), covering WINDOW_SECONDS

    def record_time(self, monotonic_time: float, wall_time: float) -> float:
        """Return the minimum wall time of the last WINDOW_SECONDS, or 0 until the samples cover that window."""
        samples, window_start = self._samples, monotonic_time - WINDOW_SECONDS
        samples.append((monotonic_time, wall_time))
        while len(samples) > 1 and samples[1][0] <= window_start:
            samples.popleft()
        return min(sample_time for _, sample_time in samples) if samples[0][0] <= window_start else 0
