"""Decides a site's health from its gateway's observations and its devices' counters. It has no clock and no I/O."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from fog_gateway.site.health.device_rules import DeviceRules
from fog_gateway.site.health.schemas import HealthArea, HealthProblem, SiteHealth
from wire.messages.health import HealthLink, NodeProblem, Severity

FailureCode = Literal["chain_unreachable", "commit_failed", "store_unwritable", "roster_mismatch", "rights_outdated"]

_FAILURES: dict[FailureCode, tuple[HealthArea, HealthLink, Severity, str]] = {
    "chain_unreachable": ("learning", "chain", "error", "No round can commit until the chain can be read."),
    "commit_failed": ("learning", "chain", "error", "Check the gateway's funds with `blockhfl doctor`."),
    "store_unwritable": ("learning", "store", "error", "The gateway signs no round until its store works."),
    "roster_mismatch": ("learning", "quorum", "warning", "Ask the owner to enroll the gateway again."),
    "rights_outdated": ("detection", "broker", "warning", "Run `blockhfl doctor` in the gateway's kit."),
}


@dataclass(frozen=True)
class GatewayObservation:
    """The state of a gateway's own connections. Durations are in seconds."""

    has_head: bool = True
    unreachable_broker: str | None = None  # its address
    history_error: str | None = None
    failures: Mapping[FailureCode, tuple[str, float]] = field(default_factory=dict)  # the cause, and its duration
    quorum: int = 0
    is_on_roster: bool = True
    peer_silences: Mapping[str, float] = field(default_factory=dict)  # of the roster's other gateways, by name
    damage: Sequence[NodeProblem] = ()


def assess_health(gateway: GatewayObservation, device_rules: DeviceRules | None, timeout_seconds: float) -> SiteHealth:
    """Return the site's health. `device_rules` is None if the gateway has no broker, or cannot reach it."""
    problems = [*_check_gateway(gateway), *_check_learning(gateway, timeout_seconds)]
    if device_rules is None:
        return SiteHealth.from_problems(problems, "off", "" if gateway.unreachable_broker else "It has no devices.")
    findings = list(device_rules.find_problems())
    # A canary that cannot be stored has a more precise cause.
    problems += (item for item in findings if item and not (gateway.history_error and item.code == "canary_lost"))
    state: Literal["starting", "ok"] = "starting" if any(item is None for item in findings) else "ok"
    return SiteHealth.from_problems(problems, state, device_rules.summarize_canaries())


def _check_gateway(gateway: GatewayObservation) -> Iterator[HealthProblem]:
    if gateway.unreachable_broker:
        cause = f"The gateway is not connected to its broker at {gateway.unreachable_broker}."
        remedy = "Start the broker. Until then, the state of the devices is unknown."
        yield _build_problem("detection", "broker", "broker_unreachable", cause, remedy)
    if gateway.history_error:
        yield _build_problem("detection", "history", "history_unwritable", gateway.history_error, "")
    for damage in gateway.damage:
        yield _build_problem("detection", damage.link, damage.code, damage.cause, damage.remedy, damage.severity)


def _check_learning(gateway: GatewayObservation, timeout_seconds: float) -> Iterator[HealthProblem]:
    if not gateway.has_head:
        cause, remedy = "The gateway has no head yet.", "Check the chain and the store."
        yield _build_problem("learning", "chain", "no_head", cause, remedy)
    for code, (cause, duration) in gateway.failures.items():
        if duration > timeout_seconds / 2:  # A single failed request is retried.
            area, link, severity, remedy = _FAILURES[code]
            yield _build_problem(area, link, code, " ".join(cause.split()), remedy, severity)
    unreachable_peers = sorted(name for name, silence in gateway.peer_silences.items() if silence > timeout_seconds)
    reachable_count = gateway.is_on_roster + len(gateway.peer_silences) - len(unreachable_peers)
    if unreachable_peers:
        cause = f"The gateway cannot reach {', '.join(unreachable_peers)}."
        remedy = "Start them, or check the connections with `blockhfl doctor`."
        if reachable_count < gateway.quorum:
            cause += f" A round needs {gateway.quorum} gateways and has {reachable_count}, so none can commit."
            yield _build_problem("learning", "quorum", "no_quorum", cause, remedy)
        else:
            yield _build_problem("learning", "quorum", "peer_unreachable", cause, remedy, "warning")


def _build_problem(
    area: HealthArea, link: HealthLink, code: str, cause: str, remedy: str, severity: Severity = "error"
) -> HealthProblem:
    return HealthProblem(area=area, link=link, code=code, severity=severity, cause=cause, remedy=remedy)
