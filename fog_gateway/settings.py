"""A gateway's settings file."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from chain.keys import Address
from chain.records.roster import Anchor
from fog_gateway.rounds.timing import RoundTiming
from wire.http.token import TOKEN_FILE_NAME
from wire.settings.sections import (
    BrokerSettings,
    GatewayEndpoint,
    ListenerSettings,
    NodeName,
    PositiveSeconds,
    SettingsSection,
    TlsSettings,
)

Severity = Literal["low", "medium", "high"]


class PeerSettings(GatewayEndpoint, frozen=True):
    address: Address


class SiteHttpSettings(ListenerSettings, frozen=True):
    """Settings of the HTTP API, the dashboard and the history database."""

    listen: str = "127.0.0.1:7480"
    keep_days: Annotated[float, Meta(gt=0, le=36_500)] = 90  # retention of incidents and offline devices
    keep_incidents: Annotated[int, Meta(ge=1, le=1 << 40)] = 1_000_000
    keep_packet_megabytes: Annotated[float, Meta(ge=0, le=1e6)] = 256  # of incidents' captures; 0 requests none
    silent_seconds: PositiveSeconds = 60  # without a status, before a device raises Silent


class NotificationSettings(SettingsSection, frozen=True, kw_only=True):
    """One notification channel."""

    name: NodeName
    url: str  # in Apprise's syntax; it may contain secrets
    classes: tuple[str, ...] = ()  # all classes if empty
    min_severity: Severity = "low"
    max_messages: Annotated[int, Meta(ge=0, le=10_000)] = 5  # of each severity in a period; the rest form a digest
    period_seconds: Annotated[float, Meta(gt=0, le=7 * 86_400)] = 600
    dashboard_url: str | None = None  # the dashboard's address for the recipient, for a link to the incident

    def __repr__(self) -> str:
        return self.name


class GatewaySettings(SettingsSection, frozen=True, kw_only=True):
    name: NodeName  # also the site name
    listen: str
    key: Path
    chain: str
    store: str
    state: Path | None = None  # by default NAME-state, beside the key
    finality: Annotated[int, Meta(ge=0)] = 0  # confirmations before a head is accepted
    keep_rounds: Annotated[int, Meta(ge=0)] = 100  # rounds whose blocks are retained; 0 retains all
    agents: tuple[NodeName, ...] = ()
    directory: Path | None = None  # the owner's list of members, which adds to `agents` and `peers`
    site_authority: Path | None = None  # the certificate and key that renew the site's certificates
    mosquitto: Path | None = None  # the working directory of the site's broker, on this machine
    anchor: Anchor
    tls: TlsSettings
    timing: RoundTiming = RoundTiming()
    peers: tuple[PeerSettings, ...] = ()
    broker: BrokerSettings | None = None  # the site's broker, for alerts and status
    http: SiteHttpSettings | None = None
    notifications: tuple[NotificationSettings, ...] = ()
    share_summary: bool = True  # whether peers may read the site's health and incident counts

    def __post_init__(self) -> None:
        if len({channel.name for channel in self.notifications}) < len(self.notifications):
            raise ValueError("each entry of `notifications` needs a different `name`")

    @property
    def state_directory(self) -> Path:
        return self.state or self.key.parent / f"{self.name}-state"

    @property
    def token_file(self) -> Path:
        return (self.http and self.http.token) or self.state_directory / TOKEN_FILE_NAME
