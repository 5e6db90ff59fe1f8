"""The settings sections that several roles share."""

import contextlib
import re
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated
from urllib.parse import unquote, urlsplit

import msgspec
from msgspec import Meta

from wire.errors import WireError

# Names appear in MQTT topics, certificates and file names, so they contain no character special to those.
NAME_PATTERN = re.compile(r"\A[a-z0-9][a-z0-9-]{0,39}\Z")
NodeName = Annotated[str, Meta(pattern=NAME_PATTERN.pattern)]
PositiveSeconds = Annotated[float, Meta(gt=0)]


class SettingsSection(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """The base of all sections. An unknown key is an error, so that a typo is not silently ignored."""


class TlsSettings(SettingsSection, frozen=True):
    authority: Path
    certificate: Path
    key: Path


class GatewayEndpoint(SettingsSection, frozen=True):
    """`name` is the name in the gateway's certificate, and `dial` is its `host:port`."""

    name: NodeName
    dial: str


class BrokerSettings(SettingsSection, frozen=True):
    host: str
    port: Annotated[int, Meta(ge=1, le=65535)] = 1883
    username: str | None = None
    password: str | None = None
    tls: TlsSettings | None = None

    def __post_init__(self) -> None:
        try:
            if not self.host.encode("idna"):
                raise UnicodeError
        except UnicodeError:
            raise ValueError(f"{self.host!r} is not a host name or address") from None

    @classmethod
    def from_url(cls, url: str) -> BrokerSettings:
        # The error message omits the URL, which may contain a password.
        with contextlib.suppress(ValueError):
            url_parts = urlsplit(url)
            if url_parts.scheme == "mqtt" and url_parts.hostname and url_parts.port != 0:
                username, password = (
                    unquote(credential) if credential else None
                    for credential in (url_parts.username, url_parts.password)
                )
                return cls(host=url_parts.hostname, port=url_parts.port or 1883, username=username, password=password)
        raise WireError("--broker takes a URL such as mqtt://127.0.0.1:1883.")

    def __repr__(self) -> str:
        return f"{self.host}:{self.port}"


class ListenerSettings(SettingsSection, frozen=True):
    """The address and credentials of a node's HTTP server."""

    listen: str
    token: Path | None = None  # generated if the file is missing
    # For clients that check a host name. Without them, TLS uses the node's own certificate.
    certificate: Path | None = None
    key: Path | None = None

    def __post_init__(self) -> None:
        if (self.certificate is None) != (self.key is None):
            raise ValueError("set both `certificate` and `key`, or neither")
        _parse_listen_address(self.listen)

    @property
    def address(self) -> tuple[str, int]:
        return _parse_listen_address(self.listen)

    @property
    def uses_tls(self) -> bool:
        return self.certificate is not None or not ip_address(self.address[0]).is_loopback


def _parse_listen_address(listen: str) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        url_parts = urlsplit(f"//{listen}")
        if url_parts.port and url_parts.netloc == listen:
            return str(ip_address(url_parts.hostname or "")), url_parts.port
    raise ValueError("`listen` takes an IP address and a port, such as 127.0.0.1:7480 or [::]:8443")
