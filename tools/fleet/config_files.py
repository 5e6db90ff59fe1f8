"""Generation of a kit's commented TOML settings and Mosquitto configuration."""

from pathlib import Path

import msgspec
import tomlkit
from tomlkit.items import Table

from fog_gateway.membership.mosquitto import ACL_FILE_NAME, CRL_FILE_NAME, PID_FILE_NAME
from tools.fleet.addresses import HostPort
from wire.messages.batch import MAX_PAYLOAD_BYTES
from wire.settings.sections import SettingsSection

_TOML_HEADER = "Paths are relative to this file. docs/settings.md lists every key and its environment variable."
_COMMENTS = {
    "name": "Must match this node's certificate.",
    "listen": "The gRPC listen address. Other nodes may connect through a different address.",
    "key": "Signs rounds and pays for gas.",
    "chain": "An Ethereum JSON-RPC node.",
    "store": "The RPC API of this machine's Kubo. Never open that port to the network.",
    "state": "The installed model, labels and queued alerts. Save it with blockhfl backup.",
    "directory": "The fleet's members, signed by the owner. The gateway keeps it up to date.",
    "site_authority": "Renews the certificates of this gateway, its broker and its devices.",
    "mosquitto": "The directory of the site's broker. The gateway keeps its ACL up to date.",
    "sensors": "The sensors whose rows this agent scores.",
    "interface": "The network interface to capture on.",
    "nodes": "Machines whose traffic with the broker is not scored. Set by blockhfl enroll.",
    "[anchor]": "This node's root of trust. Do not change it.",
    "[tls]": "This node's certificate.",
    "[gateway]": "The site's gateway.",
    "[broker]": "The site's MQTT broker.",
    "[http]": "The API and dashboard. The gateway creates their token, api.token, in its state directory.",
}
_MQTT_HEADER_BYTES = 1024
# Mosquitto's default is 1,800. Each save rewrites every queue, so saving on each change would stall the broker.
AUTOSAVE_INTERVAL_SECONDS = 5


def encode_commented_toml(settings: SettingsSection, kit_directory: Path) -> bytes:
    """Return `settings` as TOML with a comment for each key in _COMMENTS, and paths relative to `kit_directory`."""

    def encode_path(path: Path) -> str:
        return str(path.relative_to(kit_directory) if path.is_relative_to(kit_directory) else path)

    document = tomlkit.document().add(tomlkit.comment(_TOML_HEADER)).add(tomlkit.nl())
    values = tomlkit.item(msgspec.to_builtins(settings, enc_hook=encode_path))  # Orders tables after scalars.
    for key, value in values.items():
        if isinstance(value, Table) and (comment := _COMMENTS.get(f"[{key}]")):
            value.comment(comment)
        elif comment := _COMMENTS.get(key):
            document.add(tomlkit.comment(comment))
        document.add(key, value)
    return document.as_string().encode()


def render_mosquitto_config(address: HostPort) -> str:
    """Return a site's mosquitto.conf, which requires TLS, client certificates and per-client topic ACLs."""
    return f"""\
# Start it in this directory, as the gateway's user: mosquitto -c mosquitto.conf
listener {address.port}{f" {address.host}" if address.is_loopback else ""}
cafile authority.pem
certfile tls.pem
keyfile tls.key
crlfile {CRL_FILE_NAME}

# The client ID is the certificate's name, so a client cannot take over another's session.
require_certificate true
use_identity_as_username true
use_username_as_clientid true
allow_anonymous false
acl_file {ACL_FILE_NAME}

# The gateway keeps the certificate, the CRL and the ACL up to date, and then signals this process.
pid_file {PID_FILE_NAME}

# A disconnected client's queue is saved to disk, and limited to 100,000 messages and 256 MiB.
persistence true
autosave_interval {AUTOSAVE_INTERVAL_SECONDS}
max_queued_messages 100000
max_queued_bytes {256 << 20}
max_packet_size {MAX_PAYLOAD_BYTES + _MQTT_HEADER_BYTES}
set_tcp_nodelay true
"""
