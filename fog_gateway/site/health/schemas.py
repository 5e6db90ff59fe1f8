"""A site's health, as the API returns it. docs/operations.md lists the codes."""

from collections.abc import Collection, Iterable
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from wire.messages.health import HealthLink, Severity

MAX_LISTED_PROBLEMS = 100

HealthArea = Literal["detection", "learning"]
HealthState = Literal["ok", "starting", "degraded", "failed", "off"]


class HealthProblem(BaseModel):
    model_config = ConfigDict(frozen=True)

    area: HealthArea
    link: HealthLink
    code: str = Field(description="With `device`, it identifies the problem.")
    severity: Severity
    device: str | None = None
    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}".rstrip()


class SiteHealth(BaseModel):
    model_config = ConfigDict(frozen=True)

    detection: HealthState = Field(
        default="ok", description="`degraded` with only warnings, `starting` until verified, `off` without a broker."
    )
    learning: HealthState = "ok"
    summary: str = Field(default="", description="What the canaries have verified.")
    problems: list[HealthProblem] = Field(default=[], description="Errors first.")

    @classmethod
    def from_problems(
        cls, problems: Iterable[HealthProblem], detection_without_problems: HealthState = "ok", summary: str = ""
    ) -> SiteHealth:
        # A long list is cut at the end, so the problems of the gateway itself precede those of devices.
        ordered = sorted(problems, key=lambda problem: (problem.severity != "error", problem.device is not None))
        return cls(
            detection=_compute_state(ordered, "detection") or detection_without_problems,
            learning=_compute_state(ordered, "learning") or "ok",
            summary=summary,
            problems=ordered[:MAX_LISTED_PROBLEMS],
        )

    def list_errors(self) -> list[str]:
        return [str(problem) for problem in self.problems if problem.severity == "error"]


def _compute_state(problems: Collection[HealthProblem], area: HealthArea) -> HealthState | None:
    severities = {problem.severity for problem in problems if problem.area == area}
    return "failed" if "error" in severities else "degraded" if severities else None
