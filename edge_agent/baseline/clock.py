"""The time for which a site has been observed. An outage or a step of a sensor's clock barely advances it."""

import numpy as np

from models.arrays import AnyArray

MAX_GAP_SECONDS = 3600  # the most that a period without packets counts

_MAX_SENSORS = 256
_MAX_REORDERING_SECONDS = 60


class ObservationClock:
    def __init__(self) -> None:
        self.seconds = 0.0
        self._sensor_states: dict[str | None, tuple[float, float]] = {}  # (latest packet time, its clock value)

    def advance_clock(self, sensor: str | None, times_ns: AnyArray) -> AnyArray:
        """Return the clock's value at each of a sensor's packet times. It never decreases."""
        times = times_ns / 1e9
        last_time, last_seconds = self._sensor_states.pop(sensor, (times[0], self.seconds))
        if times[0] < last_time - _MAX_REORDERING_SECONDS:
            last_time = times[0]
        times = np.maximum.accumulate(np.append(last_time, times))
        # Each sensor advances its own value, so that several sensors do not count the same period twice.
        clocks: AnyArray = np.maximum(last_seconds + np.minimum(np.diff(times), MAX_GAP_SECONDS).cumsum(), self.seconds)
        self.seconds = float(clocks[-1])
        self._sensor_states[sensor] = (float(times[-1]), self.seconds)
        if len(self._sensor_states) > _MAX_SENSORS:
            del self._sensor_states[next(iter(self._sensor_states))]
        return clocks
