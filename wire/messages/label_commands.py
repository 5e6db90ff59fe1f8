"""A gateway's command to add, expire or remove a label. The agent answers it with a VerdictResponse."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from wire.messages.verdicts import MAX_EXPIRY_SECONDS, IncidentId

MAX_TIME_SECONDS = 1 << 32

LabelAction = Literal["missed", "clean", "exception", "expire", "remove"]
_Time = Annotated[float, Meta(ge=0, le=MAX_TIME_SECONDS)]


class LabelCommand(msgspec.Struct, frozen=True, omit_defaults=True):
    id: IncidentId  # returned as the response's `incident`
    time: float
    action: LabelAction
    attack: str | None = msgspec.field(name="class", default=None)
    start: _Time = 0
    end: _Time = 0
    source: str | None = None
    destination: str | None = None
    port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    baseline: bool = False
    label: int = 0
    subject: str = ""  # of `label`, whose number an agent that lost its state may have given to another
    expires_seconds: Annotated[int, Meta(ge=0, le=MAX_EXPIRY_SECONDS)] | None = None
