"""The response of a gateway's /readyz."""

from typing import Literal

from fog_gateway.site.health.schemas import SiteHealth

ReadinessScope = Literal["site", "gateway"]

# These depend on no device and no peer, so a probe that waits for them cannot block the nodes that would clear them.
_GATEWAY_CODES = frozenset({"no_head", "broker_unreachable", "history_unwritable"})


def format_readiness(health: SiteHealth, scope: ReadinessScope, is_trusted: bool) -> tuple[str, int]:
    """Return the body and the status code. Only a trusted client gets the causes, which name devices and addresses."""
    problems = [
        problem
        for problem in health.problems
        if scope == "site" or (problem.code in _GATEWAY_CODES and problem.device is None)
    ]
    is_ready = all(problem.severity != "error" for problem in problems)
    lines = (
        f"{problem.severity} {problem.area} {problem.link} {problem.code}" + (f": {problem}" if is_trusted else "")
        for problem in problems
    )
    return "\n".join(["ok" if is_ready else "not ready", *dict.fromkeys(lines), ""]), 200 if is_ready else 503
