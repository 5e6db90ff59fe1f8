"""The models of the asset inventory."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from fog_gateway.site.schemas.base import ApiSchema
from wire.messages.inventory import MAX_NAME_CHARACTERS, ConversationStatus

AssetOrder = Literal["address", "name", "last_seen", "first_seen"]
_NextOffset = Annotated[int | None, Field(description="`offset` for the next page, if there is one.")]


class Asset(ApiSchema):
    """A device on the site's network. Times are by the sensor's clock."""

    id: str = Field(description="Its MAC address, or else the first IP address that it used.")
    name: str | None = Field(default=None, description="Given by an operator.")
    display_name: str | None = Field(default=None, description="`name`, or else the latest announced name.")
    addresses: list[str] = Field(description="The latest first.")
    mac: str | None
    vendor: str | None
    announced_names: list[str] = Field(description="From DHCP and mDNS, so the device has chosen them.")
    agents: list[str]
    services_offered: list[str] = Field(default=[])
    services_used: list[str] = Field(default=[])
    first_seen: float
    last_seen: float
    learning: bool = Field(description="Its conversations are still being learnt.")


class Assets(ApiSchema):
    items: list[Asset]
    total: int
    next: _NextOffset


class AssetName(ApiSchema):
    name: str | None = Field(max_length=MAX_NAME_CHARACTERS, description="Null or empty removes the name.")

    @field_validator("name")
    @classmethod
    def _normalize_name(cls, name: str | None) -> str | None:
        if not (name := " ".join((name or "").split())).isprintable():
            raise ValueError("a name cannot have control characters")
        return name or None


class AssetConversation(ApiSchema):
    agent: str
    direction: Literal["outbound", "inbound"] = Field(description="`outbound` if the asset is the client.")
    peer: str = Field(description="An IP or MAC address, `external` or `broadcast`.")
    peer_asset: str | None
    peer_name: str | None
    service: str
    operation: str | None = Field(description="For an industrial protocol, such as `read` or `write`.")
    status: ConversationStatus
    answered: bool
    first_seen: float
    last_seen: float
    incident: str | None = Field(description="The incident that reported it as new.")


class AssetConversations(ApiSchema):
    items: list[AssetConversation]
    total: int
    next: _NextOffset
