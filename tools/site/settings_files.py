"""A site's gateway.toml, agent.toml and sensor.toml: the user's settings, merged with those that `run` manages.

The files are complete, so the commands that read a node's settings, such as `status` and `label`, work beside them.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path

import msgspec
import tomlkit
from msgspec.structs import replace
from tomlkit.exceptions import TOMLKitError

from edge_agent.sensor.settings import SensorSettings
from edge_agent.settings import AgentSettings
from fog_gateway.settings import GatewaySettings
from tools.fleet.addresses import HostPort
from tools.fleet.kit_privacy import load_kit_budget
from tools.site.state_directory import StateDirectory
from wire.errors import WireError
from wire.settings import environment, loader
from wire.settings.sections import BrokerSettings, GatewayEndpoint, SettingsSection, TlsSettings
from wire.storage.atomic_file import write_atomically

log = logging.getLogger(__name__)

AGENT_NAME, SENSOR_NAME = "local-agent", "local-sensor"

_SETTINGS_TYPES = (GatewaySettings, AgentSettings, SensorSettings)
# The gateway's keys that come from the standalone federation or the fleet's kit.
_FEDERATION_KEYS = (
    *("name", "listen", "key", "chain", "store", "finality"),
    *("directory", "site_authority", "anchor", "tls", "timing", "peers"),
)
# The managed keys that a variable may override. Any other would disconnect a role, or move state out of a backup.
_OVERRIDABLE_KEYS = ("chain", "store", "finality", "timing")
_SETTINGS_HINT = "Correct the setting; docs/settings.md lists the keys."
_HEADER = """\
# Add your settings to this file, and restart blockhfl run. docs/settings.md lists the keys.
# Your keys and comments are kept. The keys that blockhfl run wrote here are rewritten at each start.
"""


@dataclass(frozen=True)
class SiteSettings:
    gateway: GatewaySettings
    agent: AgentSettings
    sensor: SensorSettings


@dataclass(frozen=True)
class SiteWiring:
    """What connects the three roles in this run. `federation` has the keys of _FEDERATION_KEYS."""

    federation: GatewaySettings
    agent_tls: TlsSettings
    broker: BrokerSettings
    http_listen: str
    interface: str | None


def merge_settings(state: StateDirectory, wiring: SiteWiring, variables: Mapping[str, str]) -> SiteSettings:
    """Update the three files, and return their settings with the overrides in `variables`.

    Raises WireError or RunError.
    """
    federation, broker = wiring.federation, wiring.broker
    gateway_values = {key: getattr(federation, key) for key in _FEDERATION_KEYS} | {
        "state": state.gateway_path,
        "agents": (AGENT_NAME,),
        "broker": broker,
        "http.listen": wiring.http_listen,
    }
    # The broker's password is known only to this process and to the owner of these files.
    agent_values = {
        "name": AGENT_NAME,
        "state": state.agent_path,
        "accept_labels": True,
        "anchor": federation.anchor,
        "tls": wiring.agent_tls,
        "gateway": GatewayEndpoint(name=federation.name, dial=_get_local_address(federation.listen)),
        "broker": broker,
    }
    sensor_values = {
        "name": SENSOR_NAME,
        "site": federation.name,
        "interface": wiring.interface,
        "serve_packets": True,
        "broker": broker,
    }
    gateway_variables, agent_variables, sensor_variables = _split_variables(variables)
    return SiteSettings(
        _merge_file(state.get_settings_path("gateway"), GatewaySettings, gateway_values, gateway_variables),
        _apply_fleet_budget(
            _merge_file(state.get_settings_path("agent"), AgentSettings, agent_values, agent_variables), state
        ),
        _merge_file(state.get_settings_path("sensor"), SensorSettings, sensor_values, sensor_variables),
    )


def _apply_fleet_budget(agent: AgentSettings, state: StateDirectory) -> AgentSettings:
    """Return `agent` with the joined fleet's privacy budget, unless it has its own."""
    return replace(
        agent, training=replace(agent.training, privacy=agent.training.privacy or load_kit_budget(state.kit_path))
    )


def _get_local_address(listen: str) -> str:
    address = HostPort.from_string(listen)
    is_wildcard = address.host in map(str, map(ip_address, ("0.0.0.0", "::")))
    return f"127.0.0.1:{address.port}" if is_wildcard else listen


def _split_variables(variables: Mapping[str, str]) -> list[dict[str, str]]:
    """Give each variable to the first of _SETTINGS_TYPES that accepts it. The gateway reports any other."""
    variables_by_type: dict[type, dict[str, str]] = {settings_type: {} for settings_type in _SETTINGS_TYPES}
    for name, text in variables.items():
        if name.startswith(environment.VARIABLE_PREFIX):
            matching_types = (item for item in _SETTINGS_TYPES if name in environment.list_variables(item))
            variables_by_type[next(matching_types, GatewaySettings)][name] = text
    return list(variables_by_type.values())


def _merge_file[Settings: SettingsSection](
    path: Path, settings_type: type[Settings], managed_values: Mapping[str, object], variables: Mapping[str, str]
) -> Settings:
    """Set `managed_values`, whose keys may be dotted, in the file `path`. An empty value removes its key."""

    def encode_path(value: Path) -> str:
        return str(value.relative_to(path.parent) if value.is_relative_to(path.parent) else value)

    for override in environment.read_overrides(variables, settings_type):
        if (key := override.key[0]) in managed_values and key not in _OVERRIDABLE_KEYS:
            raise WireError(
                f"{override.variable} overrides `{key}`, which blockhfl run sets itself.",
                hint="Unset it. --state selects the state directory, and --interface the interface.",
            )
    try:
        text = path.read_text("utf-8-sig") if path.exists() else _HEADER
        document = tomlkit.parse(text)
        for dotted_key, value in managed_values.items():
            section, _, key = dotted_key.rpartition(".")
            table = document.setdefault(section, tomlkit.table()) if section else document
            if not isinstance(table, dict):
                raise WireError(f"{path}: `{section}` must be a table.", hint=_SETTINGS_HINT)
            if not (plain_value := msgspec.to_builtins(value, enc_hook=encode_path)):
                table.pop(key, None)
            elif isinstance(plain_value, dict) and isinstance(table.get(key), dict):
                # In place, since replacing a table would drop the comments that follow it.
                for stale_key in table[key].keys() - plain_value.keys():
                    del table[key][stale_key]
                table[key].update(plain_value)
            else:
                table[key] = list(plain_value) if isinstance(plain_value, tuple) else plain_value
    except (TOMLKitError, UnicodeDecodeError) as error:
        raise WireError(f"{path}: {error}.", hint=_SETTINGS_HINT) from None
    settings = loader.parse_settings(content := tomlkit.dumps(document).encode(), path, settings_type, variables)
    try:
        write_atomically(path, content, 0o600)
    except OSError as error:
        log.warning("Cannot update %s: %s. Commands that read it may not find this run.", path, error.strerror)
    return settings
