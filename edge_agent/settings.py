"""An agent's settings file."""

from ipaddress import ip_network
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, field

from chain.records.roster import Anchor
from models.model import MAX_MODEL_BYTES
from models.privacy.budget import PrivacyBudget
from models.recipe import TrainerName
from models.runtimes import RuntimeName
from wire.settings.sections import (
    BrokerSettings,
    GatewayEndpoint,
    ListenerSettings,
    NodeName,
    SettingsSection,
    TlsSettings,
)


class TrainingSettings(SettingsSection, frozen=True):
    rows: Path | None = None  # a file of labelled rows, to train on besides the operator's labels
    rounds: Annotated[int, Meta(ge=0)] = 3  # the number of rounds that new labels open
    seed: Annotated[int, Meta(ge=0)] = 0
    trainer: TrainerName = "numba"
    keep_updates: Path | None = None  # a directory for a copy of each update, for experiments
    privacy: PrivacyBudget | None = None  # differential privacy for all of the agent's updates


class InferenceSettings(SettingsSection, frozen=True):
    runtime: RuntimeName = "onnx"  # If it fails to load, the agent logs a warning and uses another.
    providers: tuple[str, ...] = ()  # ONNX Runtime's execution providers, best first


class MuteRule(SettingsSection, frozen=True):
    """Rows that match every field that is set raise no alert. `port` matches either end of a flow."""

    address: str | None = None  # or a CIDR range
    port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    attack: str | None = field(name="class", default=None)
    direction: Literal["from", "to", "both"] = "from"  # whether `address` initiates the flow, is its target, or either

    def __post_init__(self) -> None:
        if (self.address, self.port, self.attack) == (None, None, None):
            raise ValueError("a mute needs an address, a port or a class")
        if self.address is not None:
            ip_network(self.address, strict=False)

    def __str__(self) -> str:
        preposition = "from or to" if self.direction == "both" else self.direction
        address, port = self.address and f"{preposition} {self.address}", self.port and f"on port {self.port}"
        return " ".join(part for part in (self.attack or "any class", address, port) if part)


class AlertSettings(SettingsSection, frozen=True):
    file: Path | None = None  # by default eve.json in the state directory
    file_megabytes: Annotated[float, Meta(ge=0.01, le=1e6)] = 32  # including the one rotated file
    mute: tuple[MuteRule, ...] = ()


class BaselineSettings(SettingsSection, frozen=True):
    enabled: bool = True
    learning_hours: Annotated[float, Meta(ge=0, le=24 * 365)] = 72  # for each device
    networks: tuple[str, ...] = ()  # the site's public CIDR ranges

    def __post_init__(self) -> None:
        for network in self.networks:
            ip_network(network, strict=False)


class DownloadLimits(SettingsSection, frozen=True):
    """Size and time limits for downloads from a model source."""

    model_bytes: Annotated[int, Meta(ge=1 << 16, le=MAX_MODEL_BYTES)] = MAX_MODEL_BYTES
    record_bytes: Annotated[int, Meta(ge=1 << 13, le=1 << 20)] = 1 << 14  # a certificate or a roster
    fetch_seconds: Annotated[float, Meta(gt=0, le=86_400)] = 120  # for the gateway to send a complete model


class AgentSettings(SettingsSection, frozen=True, kw_only=True):
    name: NodeName
    state: Path
    # Additional sources of heads and blocks, besides the gateway.
    chain: str | None = None
    store: str | None = None
    sensors: tuple[NodeName, ...] = ()  # the sensors to score; empty means all of the site's
    recent_megabytes: Annotated[float, Meta(ge=0, le=1e6)] = 64  # of recent rows, retained for labelling
    accept_labels: bool = False  # from a broker without TLS, where anyone might publish them
    anchor: Anchor
    tls: TlsSettings
    gateway: GatewayEndpoint  # its name is the site's
    broker: BrokerSettings | None = None  # without one, the agent only trains
    http: ListenerSettings | None = None  # health and metrics; without it, the agent opens no port
    inference: InferenceSettings = InferenceSettings()
    alerts: AlertSettings = AlertSettings()
    baseline: BaselineSettings = BaselineSettings()
    training: TrainingSettings = TrainingSettings()
    limits: DownloadLimits = DownloadLimits()
