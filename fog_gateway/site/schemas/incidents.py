"""The models of incidents and verdicts."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fog_gateway.site.schemas.base import ApiSchema, Host, NextCursor, Note
from fog_gateway.site.schemas.labels import SiteLabel
from wire.messages.verdicts import MAX_EXPIRY_SECONDS, VerdictKind

SILENT_CLASS = "Silent"  # the class of the incident raised when a device stops reporting
MAX_BULK_VERDICTS = 200

Severity = Literal["low", "medium", "high"]


class Judgement(ApiSchema):
    """The request body of an operator's verdict on an incident."""

    kind: VerdictKind
    attack: str | None = Field(default=None, max_length=200, description="The true class, for `correct`.")
    expires_seconds: int | None = Field(
        default=None, ge=1, le=MAX_EXPIRY_SECONDS, description="The lifetime of the exception, for `dismiss`."
    )
    note: Note = ""

    @model_validator(mode="after")
    def _validate_class(self) -> Self:
        if (self.kind == "correct") != bool(self.attack):
            raise ValueError("`class` is required with kind `correct`, and not allowed otherwise")
        if self.expires_seconds and self.kind != "dismiss":
            raise ValueError("`expires_seconds` is allowed only with kind `dismiss`")
        return self


class BulkJudgement(Judgement):
    incidents: list[Annotated[str, Field(max_length=64)]] = Field(min_length=1, max_length=MAX_BULK_VERDICTS)


class BulkResult(ApiSchema):
    updated: list[str]
    missing: list[str] = Field(description="The ids that the history does not have.")


class Verdict(ApiSchema):
    """An operator's verdict and its outcome."""

    kind: VerdictKind
    attack: str | None = None
    expires_seconds: int | None = None
    time: float
    outcome: Literal["pending", "applied", "refused", "noted"] = Field(
        description="`pending` until the agent answers. A Silent incident has no rows, so it is only `noted`."
    )
    detail: str = Field(default="", description="The label that the agent made, or why it made none.")
    note: str = ""
    user: str | None = None


class Provenance(ApiSchema):
    """The origin of an incident's class."""

    round: int | None = Field(default=None, description="Since this round, the model gives the incident its class.")
    sites: list[str] = Field(default=[], description="The contributors. Empty if they cannot be determined.")
    detail: str


class Evidence(ApiSchema):
    kind: str = Field(description="Such as `ports`, `domain`, `request`, `operation` or `conversation`.")
    value: str = Field(description="Text from packets, which an attacker may have chosen.")


class Activity(ApiSchema):
    """The number of flagged rows in consecutive intervals."""

    start: float
    interval_seconds: int
    counts: list[int]


class Incident(ApiSchema):
    """The latest state of an incident."""

    id: str = Field(description="The alert's `blockhfl.incident`.")
    number: int = Field(default=0, description="Sequence number, in order of arrival at the gateway.")
    attack: str
    state: Literal["new", "update", "end"]
    agent: str | None = None
    sensor: str | None = None
    first: float
    last: float
    count: int = Field(default=0, description="Flagged rows.")
    confidence: float | None = None
    source: str | None = Field(default=None, description="Null unless one host dominates. For MITM, the attacker.")
    source_port: int | None = None
    source_mac: str | None = None
    destination: str | None = Field(default=None, description="Null unless one host dominates.")
    destination_port: int | None = None
    protocol: str | None = None
    sources: dict[str, int] = Field(default={})
    destinations: dict[str, int] = Field(default={})
    source_count: int | None = Field(default=None, description="Distinct addresses. Null if the agent sent none.")
    destination_count: int | None = None
    source_ranges: list[str] = Field(default=[], description="Each is an address, or `FIRST-LAST`.")
    destination_ranges: list[str] = Field(default=[])
    impersonated: list[str] = Field(default=[], description="For MITM, the addresses that were forged.")
    activity: Activity | None = None
    summary: str | None = Field(default=None, description="One sentence. Null if the agent sent none.")
    evidence: list[Evidence] = Field(default=[])
    techniques: list[str] = Field(default=[], description="MITRE ATT&CK technique ids.")
    features: dict[str, float | None] = Field(default={})
    round: int | None = None
    cid: str | None = None
    inputs: dict[str, float] = Field(default={}, description="The non-zero features of its most confident row.")
    verdict: Verdict | None = None
    label: SiteLabel | None = Field(default=None, description="The label that its verdict made, with its outcome.")
    effective_class: str = Field(default="", description="The corrected class, or else `class`.")
    severity: Severity = "medium"
    active: bool = Field(default=False, description="It is an attack that has neither ended nor been dismissed.")
    source_text: str | None = Field(default=None, description="An IP or MAC address, or text such as `40 sources`.")
    destination_text: str | None = None
    hosts: dict[str, Host] = Field(default={}, description="The assets of its IP and MAC addresses.")

    def describe_host(self, text: str | None) -> str | None:
        """Return `text`, with its asset's name if it is the address of a named one."""
        host = self.hosts.get(text or "")
        return f"{host.name} ({text})" if host and host.name else text


class Incidents(ApiSchema):
    items: list[Incident]
    next: NextCursor
    total: int | None = Field(default=None, description="Matches on all pages. Null with `address` or `asset`.")


class SensorChoice(ApiSchema):
    name: str
    retired: bool = Field(description="It has incidents, and is not among the site's devices.")


class FilterChoices(ApiSchema):
    classes: list[str]
    sensors: list[SensorChoice]


class TimelineEvent(ApiSchema):
    time: float
    kind: Literal["first", "received", "last", "verdict"]
    text: str


class AttackTechnique(ApiSchema):
    """A MITRE ATT&CK technique."""

    id: str
    name: str
    tactic: str
    url: str


class Explanation(ApiSchema):
    timeline: list[TimelineEvent] = Field(description="Oldest first.")
    next_steps: list[str]
    techniques: list[AttackTechnique]
    related: list[Incident] = Field(description="The newest other incidents of its source and its destination.")
