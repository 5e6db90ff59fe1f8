"""Learns how long each source of traffic is normally quiet, to tell a quiet night from a dead mirror port.

Time counts only while the source reports, so neither an outage nor a clock step is a quiet period.
"""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

DAY_SECONDS = 24 * 3600
REMEMBERED_DAYS = 8  # so that the last weekend is always among them
QUIET_FACTOR = 2

_Seconds = Annotated[float, Meta(ge=0)]


class TrafficHistory(msgspec.Struct):
    interface: str | None = None
    has_traffic: bool = False
    observed_seconds: _Seconds = 0.0
    quiet_seconds: _Seconds = 0.0  # since the last packet
    longest_quiet_seconds: dict[int, _Seconds] = {}  # of the periods that have ended, by observed day
    reported_quiet_seconds: dict[int, _Seconds] = {}  # likewise, of the periods that exceeded the limit

    def record_interval(self, seconds: float, has_traffic: bool, min_limit_seconds: float) -> None:
        if not has_traffic:
            self.observed_seconds += seconds
            self.quiet_seconds += seconds
            return
        day = int(self.observed_seconds // DAY_SECONDS)
        if self.has_traffic:  # The wait for the first packet is no quiet period.
            self._learn_quiet_period(day, self.compute_quiet_limit(min_limit_seconds))
        self.longest_quiet_seconds = _select_recent_days(self.longest_quiet_seconds, day)
        self.reported_quiet_seconds = _select_recent_days(self.reported_quiet_seconds, day)
        self.observed_seconds += seconds
        self.has_traffic, self.quiet_seconds = True, 0.0

    def _learn_quiet_period(self, day: int, limit_seconds: float) -> None:
        """A period above `limit_seconds` may be an outage, so it counts only up to the length of one on another day."""
        seconds, reported = self.quiet_seconds, self.reported_quiet_seconds
        if seconds > limit_seconds:
            reported[day] = max(reported.get(day, 0), seconds)
            # The normal periods do not expire during an outage.
            outage_days = int(seconds // DAY_SECONDS)
            self.longest_quiet_seconds = {
                other + outage_days: length for other, length in self.longest_quiet_seconds.items()
            }
            seconds = min(seconds, max((reported[other] for other in reported if other != day), default=0))
        self.longest_quiet_seconds[day] = max(self.longest_quiet_seconds.get(day, 0), seconds)

    def compute_quiet_limit(self, min_seconds: float) -> float:
        """Return the `quiet_seconds` above which the traffic counts as stopped."""
        if not self.has_traffic:
            return min_seconds
        if self.observed_seconds - self.quiet_seconds < DAY_SECONDS:  # It has not seen a whole night yet.
            return DAY_SECONDS
        return max(min_seconds, QUIET_FACTOR * max(self.longest_quiet_seconds.values(), default=0))


def _select_recent_days(seconds_by_day: dict[int, float], day: int) -> dict[int, float]:
    return {other: seconds for other, seconds in seconds_by_day.items() if other > day - REMEMBERED_DAYS}


class TrafficRecord(msgspec.Struct):
    """The format of traffic.json."""

    devices: dict[str, TrafficHistory] = {}
    version: Literal[1] = 1
