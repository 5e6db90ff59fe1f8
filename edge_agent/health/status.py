"""The liveness, readiness and metrics that an agent or a sensor serves over HTTP."""

import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from wire.service.readiness import ReadinessCheck

HEARTBEAT_TIMEOUT_SECONDS = 120.0  # A slow device may compile a kernel during one iteration.
MAX_UNACKNOWLEDGED_SECONDS = 30


class Heartbeat:
    """Detects a loop that has stalled, or whose thread has ended."""

    def __init__(self) -> None:
        self._last_progress: tuple[threading.Thread, float] | None = None

    def record_progress(self) -> None:
        self._last_progress = threading.current_thread(), time.monotonic()

    @property
    def idle_seconds(self) -> float:
        """The time since the last progress: 0 before the loop has started, and infinite after its thread has ended."""
        if self._last_progress is None:
            return 0.0
        thread, progress_time = self._last_progress
        return time.monotonic() - progress_time if thread.is_alive() else math.inf

    @property
    def is_stalled(self) -> bool:
        return self.idle_seconds > HEARTBEAT_TIMEOUT_SECONDS


@dataclass(frozen=True)
class HealthStatus:
    role: str
    heartbeats: Sequence[Heartbeat]
    get_readiness_errors: ReadinessCheck
    get_metrics: Callable[[], Mapping[str, object]]  # keyed by the field names of the MQTT status

    @property
    def is_alive(self) -> bool:
        return not any(heartbeat.is_stalled for heartbeat in self.heartbeats)
