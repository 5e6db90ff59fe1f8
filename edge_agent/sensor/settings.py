"""The schema of sensor.toml, and its command-line overrides."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from wire.errors import WireError
from wire.http.token import TOKEN_FILE_NAME
from wire.messages.health import MAX_CANARY_INTERVAL_SECONDS
from wire.messages.packets import pack_address
from wire.settings.loader import load_settings
from wire.settings.sections import NAME_PATTERN, BrokerSettings, ListenerSettings, NodeName, SettingsSection

DEFAULT_SETTINGS_PATH = Path("sensor.toml")


class SensorSettings(SettingsSection, frozen=True, kw_only=True):
    name: NodeName = "sensor"
    site: NodeName
    interface: str | None = None
    # Addresses of the site's agents, gateways and other sensors. Their broker traffic is ignored.
    nodes: tuple[str, ...] = ()
    packet_megabytes: Annotated[float, Meta(ge=0, le=4096)] = 16  # of recent frames in memory, for incidents' captures
    serve_packets: bool = False  # through a broker without TLS, where anyone might request them
    canary_seconds: Annotated[float, Meta(ge=0.1, le=MAX_CANARY_INTERVAL_SECONDS)] = 10  # between test attacks
    broker: BrokerSettings
    http: ListenerSettings | None = None  # serves health and metrics; if None, the sensor opens no listening socket

    def __post_init__(self) -> None:
        for address in self.nodes:
            pack_address(address)


def resolve_sensor_settings(
    path: Path | None,
    environment: Mapping[str, str] | None = None,
    *,
    interface: str | None,
    broker: str | None,
    site: str | None,
    name: str | None,
) -> SensorSettings:
    """Return the settings in `path` or sensor.toml, overridden by the keyword arguments. Raises WireError.

    No file is read if `path` is None and both `broker` and `site` are set.
    """
    for option, value in (("--site", site), ("--name", name)):
        if value is not None and not NAME_PATTERN.match(value):
            raise WireError(f"{option} takes up to 40 lower-case letters, digits and hyphens.")
    broker_override = None if broker is None else BrokerSettings.from_url(broker)
    if path is None and broker_override and site:
        settings = SensorSettings(site=site, broker=broker_override)
    elif path or DEFAULT_SETTINGS_PATH.exists():
        path = path or DEFAULT_SETTINGS_PATH
        settings = load_settings(path, SensorSettings, environment)
        if settings.http and settings.http.token is None:  # A sensor has no state directory.
            settings = replace(settings, http=replace(settings.http, token=path.absolute().with_name(TOKEN_FILE_NAME)))
    else:
        raise WireError(f"There is no {DEFAULT_SETTINGS_PATH} here. Name a settings file, or give --broker and --site.")
    return replace(
        settings,
        name=name or settings.name,
        site=site or settings.site,
        interface=interface or settings.interface,
        broker=broker_override or settings.broker,
    )
