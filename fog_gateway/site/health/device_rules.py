"""Finds the broken link between a site's packets and its history. It has no clock and no I/O."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property

from fog_gateway.site.health.activity import DeviceActivity
from fog_gateway.site.health.schemas import HealthArea, HealthProblem
from fog_gateway.site.health.traffic_history import TrafficHistory
from fog_gateway.site.schemas import Device
from wire.messages.health import CanaryOutcome, HealthLink, Severity
from wire.protocol import PROTOCOL_VERSION

CANARY_TIMEOUT_INTERVALS = 3
MIN_ERROR_LOSS_FRACTION = 0.01
MIN_ERROR_MALFORMED_MESSAGES = 3
MIN_UNPARSED_PACKETS, MIN_UNPARSED_FRACTION = 20, 0.9

_RIGHTS_HINT = "the broker's access rights allow it (`blockhfl doctor` checks them)"
_MIRROR_HINT = "Check `interface`, the cable and the switch's mirror session, with `blockhfl doctor` on the sensor."

# A rule yields None while it cannot decide yet.
type Findings = Iterator[HealthProblem | None]


@dataclass(frozen=True)
class DeviceRules:
    """Times are monotonic. `activities` has the devices that are online, by role and name."""

    devices: Sequence[Device]
    activities: Mapping[tuple[str, str], DeviceActivity]
    traffic: Mapping[str, TrafficHistory]
    subscribed_since: float
    now: float
    timeout_seconds: float

    @cached_property
    def agents(self) -> dict[str, DeviceActivity]:
        return self._select_reporting("agent")

    @cached_property
    def sensors(self) -> dict[str, DeviceActivity]:
        return self._select_reporting("sensor")

    def _select_reporting(self, role: str) -> dict[str, DeviceActivity]:
        activities = self.activities.items()
        return {name: item for (other, name), item in activities if other == role and not self._is_past(item.last_seen)}

    def find_problems(self) -> Findings:
        roles = {device.role for device in self.devices}
        if "agent" not in roles:
            remedy = f"Start an agent, and check that {_RIGHTS_HINT}."
            problem = _build_problem(
                "scoring", "no_agent", None, "No agent has reported, so nothing is scored.", remedy
            )
            yield problem if self._is_past(self.subscribed_since) else None
        for device in self.devices:
            activity = (self.agents if device.role == "agent" else self.sensors).get(device.name)
            if activity is None:
                yield self._describe_absence(device)
                continue
            if device.problem:
                code = "sensor_outdated" if device.outdated_sensors else "protocol_mismatch"
                yield _build_problem("device", code, device.name, device.problem, "", "warning")
            if activity.status.protocol not in (None, PROTOCOL_VERSION):
                continue  # Its counters are not read.
            for reported in activity.status.health.problems if activity.status.health else ():
                cause = f"{device.name}: {_escape_text(reported.cause)}"
                remedy = _escape_text(reported.remedy)
                yield _build_problem(reported.link, reported.code, device.name, cause, remedy, reported.severity)
            yield from self._check_losses(device.name, activity)
            if device.role == "sensor":
                yield from self._check_capture(device.name, activity)
                yield from self._check_scoring(device.name, activity)
            else:
                yield from self._check_agent(device.name, activity)
                if "sensor" not in roles:
                    yield from self._check_third_party_rows(device.name, activity)

    def summarize_canaries(self) -> str:
        outcomes = [set(self._get_canaries(sensor).values()) for sensor in self.sensors.values()]
        detected_count = sum("detected" in sensor_outcomes for sensor_outcomes in outcomes)
        if detected_count:
            return f"A test attack was detected and stored for {detected_count:,} of {len(outcomes):,} sensors."
        if any("unclassified" in sensor_outcomes for sensor_outcomes in outcomes):
            return "A test attack was scored and stored, but the model has no class for scans or floods."
        return "No test attack has been detected, so health follows from the devices' counters."

    def _is_past(self, start: float, fraction: float = 1.0) -> bool:
        return self.now - start > fraction * self.timeout_seconds

    def _sum_recent(self, activity: DeviceActivity, *names: str) -> int:
        return sum(activity.sum_increases(name, self.now - self.timeout_seconds) for name in names)

    def _compute_canary_timeout(self, sensor: DeviceActivity) -> float:
        interval = sensor.status.health and sensor.status.health.canary_seconds
        return max(self.timeout_seconds, CANARY_TIMEOUT_INTERVALS * (interval or 0))

    def _get_canaries(self, sensor: DeviceActivity) -> dict[str, CanaryOutcome]:
        start = self.now - self._compute_canary_timeout(sensor)
        return {agent: outcome for agent, (time, outcome) in sensor.canaries.items() if time >= start}

    def _describe_absence(self, device: Device) -> HealthProblem | None:
        name, subject = device.name, f"The {device.role} {device.name}"
        if device.stopped:
            has_substitute = self.agents if device.role == "agent" else self.sensors
            remedy = "Start it, or revoke it if it is retired."
            severity: Severity = "warning" if has_substitute else "error"
            return _build_problem("device", "device_stopped", name, f"{subject} was stopped.", remedy, severity)
        if device.state == "offline":
            cause = f"{subject} is offline: it crashed or lost its connection."
            return _build_problem("device", "device_offline", name, cause, "Check its power, its network and its log.")
        if device.state != "silent" and not self._is_past(self.subscribed_since):
            return None
        remedy = f"Check that it runs, that it reaches the broker, and that {_RIGHTS_HINT}."
        return _build_problem("device", "device_silent", name, f"{subject} sends no status.", remedy)

    def _check_losses(self, name: str, activity: DeviceActivity) -> Findings:
        period = f"in the last {self.timeout_seconds:g} s"
        processed_count = self._sum_recent(activity, "scored", "published")
        if lost_count := self._sum_recent(activity, "dropped", "lost", "missed"):
            is_major = lost_count >= MIN_ERROR_LOSS_FRACTION * (lost_count + processed_count)
            cause = f"{name} has lost {lost_count:,} of {lost_count + processed_count:,} rows {period}."
            remedy = "Check its load and its connection, or divide the traffic among more devices."
            yield _build_problem("delivery", "rows_lost", name, cause, remedy, "error" if is_major else "warning")
        if alert_count := self._sum_recent(activity, "alerts_dropped"):
            cause = f"{name} has dropped {alert_count:,} alerts {period}."
            yield _build_problem("delivery", "alerts_lost", name, cause, "Check its disk and its connection.")
        if message_count := self._sum_recent(activity, "malformed"):
            is_major = message_count >= MIN_ERROR_MALFORMED_MESSAGES and not processed_count
            cause = f"{name} could not use {message_count:,} messages {period}, and scored {processed_count:,} rows."
            remedy = "Its log names the sender and the error."
            yield _build_problem("scoring", "rows_malformed", name, cause, remedy, "error" if is_major else "warning")

    def _check_capture(self, name: str, sensor: DeviceActivity) -> Findings:
        status = sensor.status
        if status.health and any(problem.link == "capture" for problem in status.health.problems):
            return  # The sensor has named a more precise cause.
        packet_count, unparsed_count = self._sum_recent(sensor, "unicast"), self._sum_recent(sensor, "unicast_unparsed")
        if unparsed_count >= max(MIN_UNPARSED_PACKETS, MIN_UNPARSED_FRACTION * packet_count):
            reason = _escape_text(max(status.unparsed, key=status.unparsed.__getitem__, default="")[:40])
            cause = f"{name} cannot parse {unparsed_count:,} of its last {packet_count:,} unicast frames ({reason})."
            remedy = "Mirror whole Ethernet or IP packets, in an encapsulation that the sensor reads."
            yield _build_problem("parsing", "frames_unparsed", name, cause, remedy)
        if (traffic := self.traffic.get(name)) is None:
            return
        is_quiet_too_long = traffic.quiet_seconds > traffic.compute_quiet_limit(self.timeout_seconds)
        if not traffic.has_traffic:
            captured = "only broadcast and multicast packets" if status.packets > status.ignored else "no packet"
            problem = _build_problem("capture", "no_packets", name, f"{name} has captured {captured}.", _MIRROR_HINT)
            yield problem if is_quiet_too_long else None
        elif is_quiet_too_long:
            cause = f"{name} has captured no unicast packet {_describe_quiet_period(traffic)}."
            yield _build_problem("capture", "traffic_stopped", name, cause, _MIRROR_HINT)

    def _check_scoring(self, name: str, sensor: DeviceActivity) -> Findings:
        if self._get_canaries(sensor) or not self.agents:
            return  # `_check_agent` and `_describe_absence` report the rest.
        covering_agents = [agent for agent in self.agents.values() if _covers_sensor(agent, name)]
        if not covering_agents:
            listed = {other for agent in self.agents.values() for other in _list_sensors(agent)} - self.sensors.keys()
            cause = f"No agent scores the rows of {name}."
            if listed:
                cause += f" An agent lists {', '.join(map(ascii, sorted(listed)[:3]))}, which sends no status."
            remedy = "Add it to `sensors` in an agent's settings, and to that agent's `enroll --sensors`."
            problem = _build_problem("scoring", "sensor_unscored", name, cause, remedy)
            yield problem if self._is_past(sensor.online_since) else None
            return
        if not (scoring_agents := [agent for agent in covering_agents if agent.status.cid]):
            return
        remedy = f"Check the agent's `sensors` and its load, and that {_RIGHTS_HINT}."
        health = sensor.status.health
        if health and health.canary_seconds and all(agent.status.health for agent in scoring_agents):
            start = max(sensor.online_since, min(agent.online_since for agent in scoring_agents))
            cause = f"The test attack of {name} does not reach the history, so its rows may not be scored."
            problem = _build_problem("broker", "canary_lost", name, cause, remedy)
            yield problem if self.now - start > self._compute_canary_timeout(sensor) else None
            return
        # The margins allow for the delay between the sensor's status and the agent's.
        margin = self.timeout_seconds / 4
        start = max(self.now - 3 * margin, *(agent.online_since + margin for agent in scoring_agents))
        row_count = sensor.sum_increases("published", start, self.now - margin)
        if row_count and not any(self._sum_recent(agent, "scored") for agent in scoring_agents):
            yield _build_problem("scoring", "sensor_unscored", name, f"No agent scores the rows of {name}.", remedy)

    def _check_agent(self, name: str, agent: DeviceActivity) -> Findings:
        status = agent.status
        if status.cid is None:
            remedy = "Check its connection to the gateway with `blockhfl doctor`, and read its log."
            problem = _build_problem("model", "no_model", name, f"{name} has no model, so it scores nothing.", remedy)
            yield problem if self._is_past(agent.online_since, 0.5) else None
        if status.delivery and status.delivery.unacknowledged_seconds > self.timeout_seconds / 2:
            cause = f"{status.delivery.unacknowledged:,} alerts of {name} have not reached the history."
            problem = _build_problem("delivery", "alerts_undelivered", name, cause, f"Check that {_RIGHTS_HINT}.")
            yield problem if self._is_past(agent.online_since, 0.5) else None
        outcomes = {self._get_canaries(sensor).get(name) for sensor in self.sensors.values() if name in sensor.canaries}
        if "rejected" in outcomes:
            cause = f"The model of {name} reads columns that its sensors lack, so it cannot score their rows."
            yield _build_problem("model", "model_incompatible", name, cause, "Publish a model for the sensor's rows.")
        elif outcomes & {"missed", "unrecognized"}:
            cause = f"The model of {name} flags neither the port scan nor the SYN flood of the test attack."
            remedy = "Roll back to an earlier round, or run `blockhfl publish --starter`."
            severity: Severity = "error" if "missed" in outcomes else "warning"
            yield _build_problem("model", "canary_missed", name, cause, remedy, severity)

    def _check_third_party_rows(self, name: str, agent: DeviceActivity) -> Findings:
        """A third-party sensor sends no status and no canary, so only the agent's count of rows shows it."""
        if (traffic := self.traffic.get(name)) is None or agent.status.cid is None:
            return
        is_quiet_too_long = traffic.quiet_seconds > traffic.compute_quiet_limit(self.timeout_seconds)
        remedy = f"Start a sensor. Check the agent's `sensors`, and that {_RIGHTS_HINT}."
        if not traffic.has_traffic:
            cause = f"No sensor has reported, and {name} has scored no row."
            yield _build_problem("capture", "no_sensor", name, cause, remedy) if is_quiet_too_long else None
        elif is_quiet_too_long:
            cause = f"{name} has scored no row {_describe_quiet_period(traffic)}."
            yield _build_problem("capture", "traffic_stopped", name, cause, remedy)


def _list_sensors(agent: DeviceActivity) -> Sequence[str]:
    return agent.status.health.sensors if agent.status.health else ()


def _covers_sensor(agent: DeviceActivity, sensor: str) -> bool:
    return not (names := _list_sensors(agent)) or sensor in names


def _describe_quiet_period(traffic: TrafficHistory) -> str:
    return f"for {timedelta(seconds=round(traffic.quiet_seconds))}, which is unusually long for it"


def _escape_text(text: str) -> str:
    """Escape the control characters in a device's text, which a terminal or a log would interpret."""
    return text if text.isprintable() else ascii(text)


def _build_problem(
    link: HealthLink, code: str, device: str | None, cause: str, remedy: str, severity: Severity = "error"
) -> HealthProblem:
    area: HealthArea = "learning" if link == "training" else "detection"
    return HealthProblem(area=area, link=link, code=code, severity=severity, device=device, cause=cause, remedy=remedy)
