"""Asks a running service for its health, and looks for state files that were set aside."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tools.doctor.checks import CheckResult
from tools.status.local_client import LocalHttpClient, ServiceNotRunningError
from wire.settings.sections import ListenerSettings, TlsSettings
from wire.storage.damage_report import list_damage_problems

if TYPE_CHECKING:
    from fog_gateway.settings import GatewaySettings
    from fog_gateway.site.health.schemas import HealthArea

SERVICE_HINT = "Check `http` in the settings, and read the service's log."


def check_site_health(settings: GatewaySettings, area: HealthArea) -> CheckResult:
    from tools.status.client import SiteApiClient  # A device has no pydantic.

    try:
        health = SiteApiClient(settings).fetch_site().health
    except ServiceNotRunningError:
        return CheckResult("skip", "The gateway is not running.")
    state = health.detection if area == "detection" else health.learning
    if problems := [problem for problem in health.problems if problem.area == area]:
        detail = " ".join(f"{problem.cause} ({problem.code})" for problem in problems)
        remedy = " ".join(dict.fromkeys(problem.remedy for problem in problems if problem.remedy))
        return CheckResult("fail" if state == "failed" else "warn", detail, remedy or SERVICE_HINT)
    if state in ("starting", "off"):
        return CheckResult("skip", "It is still being verified." if state == "starting" else "The site has no broker.")
    return CheckResult("ok", health.summary if area == "detection" else "The chain, the store and a quorum respond.")


def check_device_readiness(role: str, http: ListenerSettings, token_file: Path, tls: TlsSettings | None) -> CheckResult:
    try:
        response = LocalHttpClient(role, http, token_file, tls.certificate if tls else None).send_get("/readyz")
    except ServiceNotRunningError:
        return CheckResult("skip", f"The {role} is not running.")
    if response.status == 200:
        return CheckResult("ok", f"The {role} runs, and is ready.")
    return CheckResult("fail", " ".join(response.data.decode(errors="replace").split()), f"Read the {role}'s log.")


def check_state_files(directories: Sequence[Path]) -> CheckResult:
    if not (problems := list_damage_problems(directories)):
        return CheckResult("ok", "No state file has been damaged recently.")
    remedies = dict.fromkeys(problem.remedy for problem in problems)
    return CheckResult("warn", " ".join(problem.cause for problem in problems), " ".join(remedies))
