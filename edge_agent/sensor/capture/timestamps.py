"""Replaces a capture's zeroed timestamps, with which no timeout would elapse and no counter decay."""

import logging
from dataclasses import replace

import numpy as np

from edge_agent.sensor.capture.frames import FrameBatch

log = logging.getLogger(__name__)

ASSUMED_INTERVAL_NS = 2_000_000  # Of the generated attacks, a UDP scan is missed at 1 ms, and an HTTP flood at 3 ms.


class TimestampFiller:
    """A packet with time 0 is placed ASSUMED_INTERVAL_NS after its predecessor. The first packet may be at time 0."""

    def __init__(self, source_name: str) -> None:
        self._source_name = source_name
        self._last_time_ns = -ASSUMED_INTERVAL_NS
        self._has_warned = False

    def fill_timestamps(self, frames: FrameBatch) -> FrameBatch:
        if not frames.timestamps_ns.all():
            times = np.concatenate([[self._last_time_ns], frames.timestamps_ns])
            positions = np.arange(len(times))
            last_valid = np.maximum.accumulate(np.where(times != 0, positions, 0))
            filled_times = (times[last_valid] + (positions - last_valid) * ASSUMED_INTERVAL_NS)[1:]
            if not self._has_warned and (filled_times != frames.timestamps_ns).any():
                self._has_warned = True
                log.warning(
                    "%s has packets with no timestamp. Each is taken to be %g ms after its predecessor, so the rates "
                    "are guesses: an attack may be missed, and normal traffic may be flagged.",
                    self._source_name,
                    ASSUMED_INTERVAL_NS / 1e6,
                )
            frames = replace(frames, timestamps_ns=filled_times)
        self._last_time_ns = int(frames.timestamps_ns[-1])
        return frames
