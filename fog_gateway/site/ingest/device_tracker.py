"""Tracks device liveness. A device that stops reporting opens a Silent incident, which ends when it reports again."""

import logging
import math
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from fog_gateway.site.health.monitor import HealthMonitor
from fog_gateway.site.history.database import MAX_DEVICES, HistoryDatabase
from fog_gateway.site.ingest.stale_incidents import StaleIncidentSweeper
from fog_gateway.site.schemas import SILENT_CLASS, Device, Incident
from wire.messages.health import CanaryResult
from wire.messages.status import StatusMessage
from wire.protocol import describe_version_mismatch

log = logging.getLogger(__name__)

MIN_RATE_WINDOW_SECONDS = 2.0  # Delayed status messages arrive in a burst, which would inflate the rate.
# A broker that stops first publishes the will of every client, and those devices are not at fault.
WILL_DELAY_SECONDS = 2.0


@dataclass(frozen=True)
class ClockReading:
    wall_time: float  # for stored timestamps
    monotonic_time: float  # for durations, which must not depend on clock adjustments


@dataclass(frozen=True)
class _DeviceActivity:
    last_seen: float
    window_start: float
    window_start_rows: int


class DeviceTracker:
    """Not thread-safe. `on_silence` is called at the start and the end of each Silent incident."""

    def __init__(
        self,
        history: HistoryDatabase,
        silence_timeout_seconds: float,
        on_silence: Callable[[Incident, Device], None] = lambda incident, device: None,
        health_monitor: HealthMonitor | None = None,
    ) -> None:
        self._on_silence, self._health_monitor = on_silence, health_monitor or HealthMonitor()
        self._history, self._silence_timeout_seconds = history, silence_timeout_seconds
        self._activities: dict[tuple[str, str], _DeviceActivity] = {}
        self._will_times: dict[tuple[str, str], float] = {}
        self._incident_sweeper = StaleIncidentSweeper(history)

    def record_status(self, name: str, status: StatusMessage, now: ClockReading) -> None:
        key = status.role, name
        previous = self._history.get_device(*key)
        if not status.online:
            self._record_offline(name, status, previous, now)
            return
        self._will_times.pop(key, None)
        row_count, rate = status.scored + status.published, previous.rate if previous else 0.0
        activity = self._activities.get(key)
        if activity is None or row_count < activity.window_start_rows:
            activity = _DeviceActivity(now.monotonic_time, now.monotonic_time, row_count)
        if (elapsed := now.monotonic_time - activity.window_start) >= MIN_RATE_WINDOW_SECONDS:
            rate, activity = (
                (row_count - activity.window_start_rows) / elapsed,
                _DeviceActivity(now.monotonic_time, now.monotonic_time, row_count),
            )
        device = Device(
            name=name,
            role=status.role,
            state="online",
            last_contact=now.wall_time,
            round=status.round,
            cid=status.cid,
            model_age_seconds=status.model_age_seconds,
            rate=round(rate, 2),
            rows=row_count,
            dropped=status.dropped + status.lost + status.missed,
            malformed=status.malformed,
            alerts=status.alerts,
            protocol=status.protocol,
            outdated_sensors=list(status.outdated_sensors),
            problem=describe_version_mismatch(name, status.protocol) or _describe_outdated_sensors(name, status),
            canary=previous.canary if previous else None,
            last_canary=previous.last_canary if previous else None,
        )
        if previous or len(self._history.list_devices()) < MAX_DEVICES:  # Health must not depend on the write.
            self._health_monitor.record_status(name, status, now.monotonic_time)
        self._history.upsert_device(device)
        if device.problem and (previous is None or key not in self._activities or previous.problem is None):
            log.warning("%s", device.problem)
        self._activities[key] = _DeviceActivity(now.monotonic_time, activity.window_start, activity.window_start_rows)
        if previous:
            self._end_silence(previous, now)
        for result in status.health.canaries if status.health and status.role == "agent" else ():
            self._store_canary(name, result, now)

    def _record_offline(self, name: str, status: StatusMessage, previous: Device | None, now: ClockReading) -> None:
        is_clean_stop = status.protocol is not None  # A last will has no such field.
        if previous is None:  # A retained message that predates this gateway's history.
            device = Device(name=name, role=status.role, state="offline", last_contact=None, stopped=is_clean_stop)
            self._history.upsert_device(device)
        elif is_clean_stop:
            self._end_silence(previous, now)
            self._set_state(previous.model_copy(update={"stopped": True, "silence": None}), "offline")
        elif previous.state in ("online", "silent"):
            # An unknown device gets the whole timeout: the broker may have retained this will when it stopped.
            self._will_times.setdefault((status.role, name), now.monotonic_time)

    def _store_canary(self, agent: str, result: CanaryResult, now: ClockReading) -> None:
        """The canary counts only once the history has stored its outcome."""
        if sensor := self._history.get_device("sensor", result.sensor):
            update = {"canary": result.outcome, "last_canary": now.wall_time}
            self._history.upsert_device(sensor.model_copy(update=update), must_write=True)
            self._health_monitor.record_canary(result.sensor, agent, result.outcome, now.monotonic_time)

    def check_timeouts(self, subscribed_since: float, now: ClockReading) -> None:
        """Apply the last wills, and time out devices and incidents, counting only time after `subscribed_since`."""
        for device in self._history.list_devices():
            key = device.role, device.name
            will_time, activity = self._will_times.get(key, math.inf), self._activities.get(key)
            silent_since = max(subscribed_since, activity.last_seen) if activity else subscribed_since
            if now.monotonic_time - will_time >= WILL_DELAY_SECONDS:
                self._mark_unavailable(device, "offline", now)
            elif (
                device.state in ("online", "unknown")
                and now.monotonic_time - silent_since > self._silence_timeout_seconds
            ):
                self._mark_unavailable(device, "silent", now)
        self._incident_sweeper.end_stale_incidents(subscribed_since, now.monotonic_time)

    def mark_unknown(self) -> None:
        """Record that the gateway cannot see its devices, since it is not connected to the broker."""
        self._will_times.clear()
        for device in self._history.list_devices():
            if device.state == "online":
                self._set_state(device, "unknown")

    def remove_device(self, name: str, now: ClockReading) -> None:
        for device in self._history.list_devices():
            if device.name == name:
                self._forget_activity(device)
                self._end_silence(device, now)
                self._end_attacks(device)
                self._history.delete_device(device)

    def _forget_activity(self, device: Device) -> None:
        self._activities.pop((device.role, device.name), None)
        self._will_times.pop((device.role, device.name), None)
        self._health_monitor.forget_activity(device.role, device.name)

    def _set_state(self, device: Device, state: Literal["offline", "silent", "unknown"]) -> None:
        self._forget_activity(device)
        self._history.upsert_device(device.model_copy(update={"state": state, "rate": 0.0}))

    def _end_attacks(self, device: Device) -> None:
        """End the incidents of an agent that may never report their end. A later update reopens one."""
        if device.role == "agent":
            self._history.end_open_incidents(device.name)

    def _mark_unavailable(self, device: Device, state: Literal["offline", "silent"], now: ClockReading) -> None:
        incident_id = device.silence or secrets.token_hex(8)
        if device.silence is None:
            self._end_attacks(device)
            incident = Incident(
                id=incident_id,
                attack=SILENT_CLASS,
                state="new",
                agent=device.name if device.role == "agent" else None,
                sensor=device.name if device.role == "sensor" else None,
                first=device.last_contact or now.wall_time,
                last=now.wall_time,
            )
            self._record_silence(device, incident)
        self._set_state(device.model_copy(update={"silence": incident_id}), state)

    def _end_silence(self, device: Device, now: ClockReading) -> None:
        if device.silence and (incident := self._history.get_incident(device.silence)):
            self._record_silence(device, incident.model_copy(update={"state": "end", "last": now.wall_time}))

    def _record_silence(self, device: Device, incident: Incident) -> None:
        self._history.upsert_incidents(incident)
        self._on_silence(incident, device)


def _describe_outdated_sensors(agent: str, status: StatusMessage) -> str | None:
    if not status.outdated_sensors:
        return None
    names = ", ".join(map(repr, status.outdated_sensors))  # `repr` escapes control characters.
    return f"{agent} has sensors that are too old for some detections: {names}. Upgrade Block-HFL on them."
