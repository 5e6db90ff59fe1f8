"""The models of labels and exceptions, and of the requests that change them."""

from contextlib import suppress
from ipaddress import ip_address, ip_network
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from fog_gateway.site.schemas.base import ApiSchema, Host, NextCursor, Note
from wire.messages.addresses import parse_mac
from wire.messages.label_commands import MAX_TIME_SECONDS, LabelAction
from wire.messages.labels import LabelKind, LabelState
from wire.messages.verdicts import MAX_EXPIRY_SECONDS


def _normalize_network(text: str) -> str:
    with suppress(ValueError):
        if "%" not in text:
            network = ip_network(text.strip(), strict=False)
            return str(network if network.num_addresses > 1 else network.network_address)
    raise ValueError("give an IP address or a subnet")


def _normalize_address(text: str) -> str:
    with suppress(ValueError):
        return str(ip_address(ip_address(text.strip()).packed))
    raise ValueError("give one address. For a subnet, use a mute rule in the agent's settings")


_Network = Annotated[str, AfterValidator(_normalize_network), Field(description="An IP address or a subnet.")]
_Address = Annotated[str, AfterValidator(_normalize_address)]
_AddressOrMac = Annotated[str, AfterValidator(lambda text: parse_mac(text) or _normalize_address(text))]
_Port = Annotated[int, Field(ge=1, le=65535)]
_Time = Annotated[float, Field(ge=0, le=MAX_TIME_SECONDS, description="By the sensor's clock.")]
_ClassName = Annotated[str, Field(min_length=1, max_length=200)]


class SiteLabel(ApiSchema):
    """A label, exception or mute rule, as its agent last reported it."""

    agent: str
    id: int | None = Field(default=None, description="Its number on the agent. Null for a mute rule.")
    kind: LabelKind
    attack: str | None = None
    subject: str
    incident: str | None = None
    rows: int = 0
    outcome: LabelState
    round: int | None = Field(default=None, description="The round that learnt it.")
    recall: float | None = Field(default=None, description="The share of its rows that this model gives its class.")
    detail: str = Field(default="", description="Why it was rejected and what to do, or which rows were left out.")
    rule: str | None = Field(default=None, description="The traffic whose alerts it suppresses.")
    matches: int | None = Field(default=None, description="Suppressed rows.")
    expires: float | None = None
    hosts: dict[str, Host] = Field(default={}, description="The assets of the addresses in `subject` and `rule`.")


class NewLabel(ApiSchema):
    agent: str | None = Field(default=None, description="By default, every agent of the site.")
    note: Note = ""


class LabeledPeriod(NewLabel):
    start: _Time
    end: _Time
    source: _Network | None = None
    destination: _Network | None = None
    port: _Port | None = None

    @model_validator(mode="after")
    def _validate_period(self) -> Self:
        if self.end < self.start:
            raise ValueError("`end` is before `start`")
        return self


class MissedAttack(LabeledPeriod):
    """Packets of a recent period that were an attack, and raised no alert."""

    attack: _ClassName

    @model_validator(mode="after")
    def _validate_selection(self) -> Self:
        if not (self.source or self.destination or self.port):
            raise ValueError("specify the attack's packets with `source`, `destination` or `port`")
        return self


class CleanPeriod(LabeledPeriod):
    """A recent period that held no attack, apart from what was flagged in it."""

    baseline: bool = Field(default=False, description="Also raise Unknown for traffic unlike this.")


class NewException(NewLabel):
    """Traffic that raises no alert at this site. A field that is null matches everything."""

    attack: _ClassName | None = Field(default=None, description="Null matches every class except Unknown.")
    source: _AddressOrMac | None = Field(default=None, description="The IP or MAC address that initiates the flows.")
    destination: _Address | None = None
    port: _Port | None = Field(default=None, description="Of the destination.")
    expires_seconds: int | None = Field(default=None, ge=1, le=MAX_EXPIRY_SECONDS)

    @model_validator(mode="after")
    def _validate_selection(self) -> Self:
        if not (self.source or self.destination):
            raise ValueError("an exception needs a `source` or a `destination`")
        return self


class LabelExpiry(ApiSchema):
    expires_seconds: int | None = Field(ge=0, le=MAX_EXPIRY_SECONDS, description="0 is now, and null is never.")


class LabelRequest(ApiSchema):
    """A change of an agent's labels, which the gateway stores until the agent responds."""

    number: int = 0
    time: float
    user: str
    agent: str
    action: LabelAction
    label: int | None = Field(default=None, description="The `id` of the label, for `expire` and `remove`.")
    incident: str | None = Field(default=None, description="The incident of that label.")
    description: str
    note: str = ""
    outcome: Literal["pending", "applied", "refused", "cancelled"] = "pending"
    detail: str = Field(default="", description="The label that the agent changed, or why it changed none.")
    hosts: dict[str, Host] = Field(default={}, description="The assets of the addresses in `description`.")


class LabelRequests(ApiSchema):
    items: list[LabelRequest]
    next: NextCursor
