"""A stored label: its kind, and its outcome."""

import time
from dataclasses import dataclass

from edge_agent.alerts.exception_rule import ExceptionRule
from wire.messages.labels import LabelKind, LabelState

# The values of the `use` column.
PURPOSE_ATTACK = ""
PURPOSE_FALSE_ALARM = "false-alarm"  # The model is wrong for every site.
PURPOSE_DISMISSED = "dismissed"  # The traffic is allowed at this site. It also extends an existing baseline.
PURPOSE_CLEAN = "clean"
PURPOSE_BASELINE = "baseline"  # clean rows that also define the site's baseline

INCIDENT_SUBJECT_PREFIX = "incident "

_KINDS_BY_PURPOSE: dict[str, LabelKind] = {
    PURPOSE_ATTACK: "attack",
    PURPOSE_FALSE_ALARM: "false-alarm",
    PURPOSE_DISMISSED: "exception",
    PURPOSE_CLEAN: "clean",
    PURPOSE_BASELINE: "baseline",
}
PURPOSES = frozenset(_KINDS_BY_PURPOSE)


@dataclass(frozen=True)
class TrainingOutcome:
    """The result of a label that teaches the fleet. `detail` gives the cause and the remedy of a rejection."""

    state: LabelState = "pending"
    round: int | None = None
    recall: float | None = None
    detail: str = ""


@dataclass(frozen=True)
class Label:
    id: int
    time: float
    class_name: str
    row_count: int
    subject: str
    purpose: str
    exception: ExceptionRule | None = None
    expiry_time: float | None = None  # Unix seconds
    match_count: int = 0  # the rows that `exception` has suppressed
    outcome: TrainingOutcome = TrainingOutcome()
    note: str = ""  # describes the rows that were left out

    @property
    def kind(self) -> LabelKind:
        is_baseline_entry = self.purpose == PURPOSE_DISMISSED and self.exception is None
        return "baseline-entry" if is_baseline_entry else _KINDS_BY_PURPOSE[self.purpose]

    @property
    def teaches_fleet(self) -> bool:
        return self.purpose in (PURPOSE_ATTACK, PURPOSE_FALSE_ALARM)

    @property
    def incident_id(self) -> str | None:
        is_incident = self.subject.startswith(INCIDENT_SUBJECT_PREFIX)
        return self.subject.removeprefix(INCIDENT_SUBJECT_PREFIX) if is_incident else None

    @property
    def state(self) -> LabelState:
        if self.teaches_fleet:
            return self.outcome.state
        return "expired" if self.expiry_time is not None and self.expiry_time <= time.time() else "active"
