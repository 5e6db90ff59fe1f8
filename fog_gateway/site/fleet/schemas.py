"""The API's models of the fleet view."""

from typing import Literal

from pydantic import Field

from fog_gateway.site.schemas import ApiSchema

Contact = Literal["local", "connecting", "reachable", "unreachable", "outdated", "refused"]


class FleetCounts(ApiSchema):
    devices: int
    devices_online: int
    unjudged: int = Field(description="Incidents with no verdict.")
    active: int = Field(description="Attacks in progress.")
    by_class: dict[str, int]


class FleetSite(ApiSchema):
    """A site's latest summary, which is kept while its gateway is unreachable."""

    name: str
    contact: Contact = Field(description="`outdated` if its gateway runs a release with no fleet view.")
    received: float | None = Field(default=None, description="When the summary arrived. Null if none has.")
    round: int | None = None
    detection: str = Field(default="unknown", description="As in a site's `health`, or `unknown`.")
    learning: str = "unknown"
    counts: FleetCounts | None = Field(default=None, description="Null if it has no history, or does not share it.")
