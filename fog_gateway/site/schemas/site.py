"""The models of a site's summary."""

from pydantic import Field

from fog_gateway.site.health.schemas import SiteHealth
from fog_gateway.site.schemas.base import ApiSchema
from fog_gateway.site.schemas.losses import DeviceLosses


class Counts(ApiSchema):
    incidents: int
    unjudged: int = Field(description="Incidents with no verdict.")
    active: int = Field(default=0, description="Attacks that have neither ended nor been dismissed.")
    assets: int = 0
    by_class: dict[str, int]
    devices: int
    devices_online: int
    bad_messages: int = Field(description="Since the gateway started.")


class Site(ApiSchema):
    name: str
    time: float = Field(description="The gateway's clock.")
    round: int | None = Field(description="The head.")
    cid: str | None
    classes: list[str]
    normal: list[str] = Field(description="The benign subset of `classes`.")
    problems: list[str] = Field(description="Why the site is not ready: the errors of `health`. Empty if it is.")
    health: SiteHealth
    counts: Counts
    losses: list[DeviceLosses] = Field(default=[], description="Of each device that has lost anything.")
