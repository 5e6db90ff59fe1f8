"""Converts packet timestamps, which may come from several clocks or step back, to one monotonic time."""

import numpy as np

from edge_agent.sensor.hash_table import StructuredRecord
from models.kernels.decorators import compile_inline

# A merged capture interleaves clocks. Each has an offset that maps its timestamps to `now`.
_CLOCK_COUNT = 4
CLOCK_DTYPE = np.dtype([("now", "f8"), ("offsets", "f8", _CLOCK_COUNT), ("used_at", "f8", _CLOCK_COUNT)])
_MAX_REORDERING_SECONDS, _MAX_SKEW_SECONDS, _MAX_STEP_SECONDS = 1.0, 60.0, 86_400.0


@compile_inline
def advance_clock(clock: StructuredRecord, timestamp_ns: int) -> float:
    """Return monotonic packet time in seconds, using the clock for which `timestamp_ns` is the smallest step.

    A timestamp that is in the past of every clock replaces the least recently used one, and adds no time.
    """
    timestamp = timestamp_ns * 1e-9
    selected, oldest, step_seconds, backward_seconds = -1, 0, np.inf, np.inf
    for index in range(_CLOCK_COUNT):
        if clock.used_at[index] < clock.used_at[oldest]:
            oldest = index
        if not clock.used_at[index]:
            continue
        candidate_step = timestamp + clock.offsets[index] - clock.now
        if candidate_step < -_MAX_REORDERING_SECONDS:
            backward_seconds = min(backward_seconds, -candidate_step)
        elif candidate_step < step_seconds:
            selected, step_seconds = index, candidate_step
    # A short step back of one clock is more likely than a long step forward of another.
    if step_seconds > max(backward_seconds, _MAX_SKEW_SECONDS):
        step_seconds, selected = np.inf, -1
    if selected < 0:
        selected = oldest
    else:
        clock.now += min(max(step_seconds, 0.0), _MAX_STEP_SECONDS)
    if step_seconds > _MAX_STEP_SECONDS:
        clock.offsets[selected] = clock.now - timestamp
    # The added second distinguishes a clock that was used at time 0 from an unused one.
    clock.used_at[selected] = clock.now + 1
    now: float = clock.now
    return now
