"""The model of an agent or a sensor."""

from typing import Literal

from pydantic import Field

from fog_gateway.site.schemas.base import ApiSchema
from wire.messages.health import CanaryOutcome
from wire.messages.status import DeviceRole


class Device(ApiSchema):
    name: str
    role: DeviceRole
    state: Literal["online", "offline", "silent", "unknown"] = Field(
        description="`offline` if the device or the broker reported it, `silent` after a status timeout, and "
        "`unknown` if the gateway has had no status since it lost its broker or started."
    )
    stopped: bool = Field(default=False, description="Whether it is offline after a clean stop.")
    last_contact: float | None = Field(description="By the gateway's clock. Null if never seen online.")
    round: int | None = None
    cid: str | None = None
    model_age_seconds: int | None = None
    rate: float = Field(default=0, description="Rows a second, scored or published.")
    rows: int = Field(default=0, description="Since the device started, like the other counters.")
    dropped: int = Field(default=0, description="Rows or packets that were dropped, lost or missed.")
    malformed: int = 0
    alerts: int = 0
    protocol: int | None = Field(default=None, description="The protocol version that the device reports.")
    outdated_sensors: list[str] = Field(
        default=[], description="An agent's sensors that lack columns which its model reads."
    )
    problem: str | None = Field(default=None, description="Describes a protocol version mismatch or outdated sensors.")
    silence: str | None = Field(default=None, description="The id of its open Silent incident.")
    canary: CanaryOutcome | None = Field(default=None, description="The outcome of a sensor's latest canary.")
    last_canary: float | None = Field(default=None, description="When the gateway stored that outcome.")
