"""The API's model of a notification channel. It has no part of the channel's URL except the scheme."""

from typing import Literal

from pydantic import Field

from fog_gateway.settings import Severity
from fog_gateway.site.schemas import ApiSchema

TestOutcome = Literal["pending", "sent", "failed"]


class ChannelStatus(ApiSchema):
    name: str
    scheme: str = Field(description="The scheme of its URL, such as `mailtos`. Empty if the URL is not valid.")
    classes: list[str] = Field(description="Empty if it sends every class.")
    min_severity: Severity
    max_messages: int
    period_seconds: float
    queued: int = Field(description="Notifications that wait for delivery.")
    held: int = Field(description="Notifications that the next digest counts.")
    sent: int
    last_sent: float | None
    error: str | None = Field(description="Why the latest delivery failed. Null if it succeeded.")
    failing_since: float | None
    test: TestOutcome | None = Field(description="The outcome of the latest test since the gateway started.")
