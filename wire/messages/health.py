"""What a device's status says about its health. docs/operations.md explains the canary and lists the problems."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

MAX_DEVICE_PROBLEMS = 16
MAX_PROBLEM_CHARACTERS = 400
MAX_REPORTED_SENSORS = 256
MAX_CANARY_INTERVAL_SECONDS = 20  # Three intervals fit in the gateway's timeout.

Severity = Literal["error", "warning"]
# The part of the path from packet to stored alert, or from label to global model, that a problem affects.
HealthLink = Literal[
    "capture", "parsing", "broker", "scoring", "model", "delivery", "history", "storage", "device", "settings",
    "training", "chain", "store", "quorum",
]  # fmt: skip
# detected: it would have opened an incident. rejected: the model reads columns that the sensor lacks. Otherwise it was
# scored and not flagged: by a model with no class for it (unclassified), by one that has such a class but was trained
# on a table (unrecognized), or by one that was trained on a sensor's rows (missed).
CanaryOutcome = Literal["detected", "unclassified", "unrecognized", "missed", "rejected"]

_Count = Annotated[int, Meta(ge=0, le=1 << 62)]
_Name = Annotated[str, Meta(max_length=40)]
_Text = Annotated[str, Meta(max_length=MAX_PROBLEM_CHARACTERS)]


class NodeProblem(msgspec.Struct, frozen=True):
    """A problem that a node has found in itself."""

    link: HealthLink
    code: Annotated[str, Meta(pattern=r"^[a-z_]{1,40}\Z")]
    cause: _Text
    remedy: _Text = ""
    severity: Severity = "error"

    @classmethod
    def create(cls, link: HealthLink, code: str, cause: str, remedy: str, severity: Severity = "error") -> NodeProblem:
        """Truncate the texts, since a gateway rejects the whole status if one is too long."""
        return cls(link, code, cause[:MAX_PROBLEM_CHARACTERS], remedy[:MAX_PROBLEM_CHARACTERS], severity)

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}".rstrip()


class CanaryResult(msgspec.Struct, frozen=True, array_like=True):
    sensor: _Name
    outcome: CanaryOutcome


class DeviceHealth(msgspec.Struct, frozen=True, omit_defaults=True):
    problems: Annotated[tuple[NodeProblem, ...], Meta(max_length=MAX_DEVICE_PROBLEMS)] = ()
    # An agent's fields.
    sensors: Annotated[tuple[_Name, ...], Meta(max_length=MAX_REPORTED_SENSORS)] = ()  # empty if it scores all
    canaries: Annotated[tuple[CanaryResult, ...], Meta(max_length=MAX_REPORTED_SENSORS)] = ()  # since its last status
    # A sensor's fields.
    interface: _Name | None = None
    canary_seconds: Annotated[float, Meta(gt=0, le=MAX_CANARY_INTERVAL_SECONDS)] | None = None
    unicast: _Count = 0  # packets, without Block-HFL's own
    unicast_unparsed: _Count = 0
