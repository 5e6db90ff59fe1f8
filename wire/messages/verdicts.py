"""An operator's verdict, as a request from the gateway to an agent, and the agent's response."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

MAX_VERDICT_BYTES = 4096
MAX_DETAIL_CHARACTERS = 400
MAX_PENDING_VERDICTS = 16  # in flight from a gateway to one agent
MAX_EXPIRY_SECONDS = 3650 * 24 * 3600

VerdictKind = Literal["confirm", "correct", "dismiss", "false-alarm", "withdraw"]
IncidentId = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_-]{1,64}\Z")]


class IncidentEndpoints(msgspec.Struct, frozen=True, omit_defaults=True):
    """What an exception needs of an incident. An end with too many addresses to list has none."""

    attack: str = msgspec.field(name="class")
    sources: tuple[str, ...] = ()
    destinations: tuple[str, ...] = ()
    mac: str | None = None  # only if it is what identifies the attacker
    port: Annotated[int, Meta(ge=0, le=65535)] | None = None  # of the destination


class VerdictRequest(msgspec.Struct, frozen=True, omit_defaults=True):
    incident: IncidentId
    time: float  # creation time, which distinguishes a new verdict from a retransmission
    kind: VerdictKind
    attack: str | None = msgspec.field(name="class", default=None)
    expires_seconds: Annotated[int, Meta(ge=1, le=MAX_EXPIRY_SECONDS)] | None = None  # the lifetime of a dismissal
    endpoints: IncidentEndpoints | None = None  # for a dismissal, in case the agent no longer has the incident's rows


class VerdictResponse(msgspec.Struct, frozen=True):
    incident: IncidentId
    time: float
    applied: bool
    detail: Annotated[str, Meta(max_length=MAX_DETAIL_CHARACTERS)]
