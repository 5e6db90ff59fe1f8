"""The model of what a device has lost between its packets and the history."""

from pydantic import Field

from fog_gateway.site.schemas.base import ApiSchema
from wire.messages.status import DeviceRole


class DeviceLosses(ApiSchema):
    """Totals over all the runs of a device."""

    name: str
    role: DeviceRole
    time: float = Field(description="Of the latest increase, by the gateway's clock.")
    packets_missed: int = Field(default=0, description="The kernel's capture ring was full.")
    rows_dropped: int = Field(default=0, description="A buffer was full, or the device stopped while it held them.")
    rows_lost: int = Field(default=0, description="Missing from a sensor's sequence at this agent.")
    rows_unconfirmed: int = Field(
        default=0, description="This sensor ended before an agent acknowledged them. They may have been scored."
    )
    rows_unchecked: int = Field(default=0, description="Scored, but skipped by the overloaded conversation baseline.")
    alerts_dropped: int = Field(
        default=0, description="The agent's outbox was full or damaged, or the gateway's backlog was full."
    )
    interruptions: int = Field(default=0, description="Runs of this sensor that ended without a clean stop.")

    def get_counts(self) -> dict[str, int]:
        return self.model_dump(exclude={"name", "role", "time"})
