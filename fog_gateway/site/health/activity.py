"""What the gateway remembers of its devices' status messages. It has no clock and no I/O."""

from collections import defaultdict, deque
from dataclasses import dataclass, field

from wire.messages.health import CanaryOutcome
from wire.messages.status import StatusMessage

MAX_WINDOW_SECONDS = 60
_MAX_WINDOW_SAMPLES = 128  # A device sends one status a second.

_STATUS_COUNTERS = ("published", "scored", "dropped", "lost", "missed", "malformed", "alerts_dropped")


def read_counters(status: StatusMessage) -> dict[str, int]:
    counters = {name: getattr(status, name) for name in _STATUS_COUNTERS}
    health = status.health
    # A sensor of release 0.1.0 does not count unicast packets separately.
    counters["unicast"] = health.unicast if health else status.published
    counters["unicast_unparsed"] = health.unicast_unparsed if health else 0
    return counters


@dataclass
class DeviceActivity:
    """A device's status since it came online. Times are monotonic."""

    status: StatusMessage
    online_since: float
    last_seen: float
    # By counter: the time and size of each recent increase.
    increases: defaultdict[str, deque[tuple[float, int]]] = field(
        default_factory=lambda: defaultdict(lambda: deque(maxlen=_MAX_WINDOW_SAMPLES))
    )
    canaries: dict[str, tuple[float, CanaryOutcome]] = field(default_factory=dict)  # a sensor's latest, by agent

    def record_status(self, status: StatusMessage, now: float) -> None:
        previous_counters = read_counters(self.status)
        for name, count in read_counters(status).items():
            # A lower count means that the device has restarted.
            if increase := count - previous_counters[name] if count >= previous_counters[name] else count:
                self.increases[name].append((now, increase))
        self.status, self.last_seen = status, now

    def sum_increases(self, name: str, start: float, end: float = float("inf")) -> int:
        """Return the increase of the counter `name` from the time `start` to `end`."""
        return sum(increase for time, increase in self.increases.get(name, ()) if start <= time <= end)
