"""Collects the devices' status messages and canary outcomes, and keeps the latest assessment."""

import copy
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from fog_gateway.site.health.activity import MAX_WINDOW_SECONDS, DeviceActivity, read_counters
from fog_gateway.site.health.assessment import GatewayObservation, assess_health
from fog_gateway.site.health.device_rules import DeviceRules
from fog_gateway.site.health.schemas import HealthProblem, SiteHealth
from fog_gateway.site.health.traffic_history import TrafficHistory, TrafficRecord
from fog_gateway.site.schemas import Device
from wire.messages.health import CanaryOutcome
from wire.messages.status import StatusMessage
from wire.storage.state_file import StateFile

SAVE_INTERVAL_SECONDS = 600
MAX_ASSESSMENT_AGE_SECONDS = 60

_STALLED_PROBLEM = HealthProblem(
    area="detection",
    link="history",
    code="history_unwritable",
    severity="error",
    cause="The gateway is blocked, so its health is unknown.",
    remedy="Check its disk, and restart it.",
)


class HealthMonitor:
    """Thread-safe. Times are monotonic. Without `traffic_path`, the quiet periods are learnt anew at each start."""

    def __init__(self, timeout_seconds: float = MAX_WINDOW_SECONDS, traffic_path: Path | None = None) -> None:
        self.timeout_seconds = min(timeout_seconds, MAX_WINDOW_SECONDS)
        self._lock = threading.Lock()
        self._activities: dict[tuple[str, str], DeviceActivity] = {}
        self._traffic_file = StateFile(traffic_path, TrafficRecord)
        self._traffic = copy.deepcopy(self._traffic_file.load_record() or TrafficRecord()).devices
        self._next_save_time = 0.0
        self._assessment = SiteHealth(detection="starting", learning="starting"), time.monotonic()

    def get_health(self) -> SiteHealth:
        health, assessment_time = self._assessment
        if time.monotonic() - assessment_time > MAX_ASSESSMENT_AGE_SECONDS:
            return SiteHealth.from_problems([_STALLED_PROBLEM, *health.problems])
        return health

    def record_status(self, name: str, status: StatusMessage, now: float) -> None:
        """Record the status of a device that is online."""
        with self._lock:
            activity = self._activities.get((status.role, name))
            is_continuous = activity is not None and now - activity.last_seen <= self.timeout_seconds
            elapsed_seconds = now - activity.last_seen if activity and is_continuous else 0.0
            if activity:
                activity.record_status(status, now)
                activity.online_since = activity.online_since if is_continuous else now
            else:
                self._activities[status.role, name] = DeviceActivity(status, now, now)
            self._record_traffic(name, status, activity, elapsed_seconds, now)

    def _record_traffic(
        self, name: str, status: StatusMessage, activity: DeviceActivity | None, elapsed_seconds: float, now: float
    ) -> None:
        health, counter = status.health, "unicast" if status.role == "sensor" else "scored"
        interface = health.interface if health else None
        if name not in self._traffic or self._traffic[name].interface != interface:
            self._traffic[name] = TrafficHistory(interface)
        if health and any(problem.link == "capture" for problem in health.problems):
            return  # A link that is down must not count as a normal quiet period.
        traffic = self._traffic[name]
        has_traffic = bool(activity.sum_increases(counter, now) if activity else read_counters(status)[counter])
        if has_traffic and not traffic.has_traffic:
            self._next_save_time = 0.0
        if activity or not traffic.has_traffic:  # A first status does not say when its packets arrived.
            traffic.record_interval(elapsed_seconds, has_traffic, self.timeout_seconds)

    def record_canary(self, sensor: str, agent: str, outcome: CanaryOutcome, now: float) -> None:
        with self._lock:
            if activity := self._activities.get(("sensor", sensor)):
                activity.canaries[agent] = now, outcome

    def forget_activity(self, role: str, name: str) -> None:
        with self._lock:
            self._activities.pop((role, name), None)

    def update_health(
        self, gateway: GatewayObservation, devices: Sequence[Device], subscribed_since: float | None, now: float
    ) -> SiteHealth:
        """Assess and return the health. `subscribed_since` is None unless the gateway is connected to a broker."""
        with self._lock:
            device_rules = None
            if subscribed_since is not None:
                device_rules = DeviceRules(
                    devices, self._activities, self._traffic, subscribed_since, now, self.timeout_seconds
                )
            health = assess_health(gateway, device_rules, self.timeout_seconds)
        self._assessment = health, time.monotonic()
        if now >= self._next_save_time:
            self._next_save_time = now + SAVE_INTERVAL_SECONDS
            self.save_traffic(devices)
        return health

    def save_traffic(self, devices: Sequence[Device]) -> None:
        """Store the traffic histories of `devices`, and delete those of removed devices."""
        with self._lock:
            names = {device.name for device in devices} | {name for _, name in self._activities}
            self._traffic = {name: traffic for name, traffic in self._traffic.items() if name in names}
            record = TrafficRecord(copy.deepcopy(self._traffic))
        if record.devices:
            self._traffic_file.save_record(record)
