"""Parsing and validation of a site's network addresses."""

import re
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address

from tools.errors import RunError

_DNS_LABEL = "[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_HOST_NAME_PATTERN = re.compile(rf"(?=.{{1,253}}\Z)({_DNS_LABEL}\.)*(?![0-9]+\Z){_DNS_LABEL}")
_HOST_PORT_PATTERN = re.compile(r"(?:\[(?P<bracketed>.*)\]|(?P<plain>[^:]*))(?::(?P<port>[0-9]{1,5}))?")


def parse_ip_address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        return None if "%" in host else ip_address(host)  # A zone ID is valid only on its own host.
    except ValueError:
        return None


@dataclass(frozen=True)
class HostPort:
    host: str
    port: int

    @classmethod
    def from_string(cls, text: str, default_port: int = 0) -> HostPort:
        """Parse `host[:port]`, using `default_port` if `text` has no port. Raises RunError if it is invalid."""
        host = text.lower()
        if match := _HOST_PORT_PATTERN.fullmatch(host):
            host, default_port = (match["bracketed"] or match["plain"] or "", int(match["port"] or default_port))
        if not (parse_ip_address(host) or _HOST_NAME_PATTERN.fullmatch(host)) or not 0 < default_port < 1 << 16:
            raise RunError(
                f"{text[:80]!r} is not an address. Write it as gw.example.org, 192.0.2.1:7443 or [2001:db8::1]:7443."
            )
        # The host becomes a name in the broker's certificate, where it must not parse as a node identity.
        if host.rpartition(".")[2] == "blockhfl":
            raise RunError(f"Names that end in .blockhfl are reserved for certificates. Rename {host}.")
        return cls(str(parse_ip_address(host) or host), default_port)

    def require_connectable(self) -> HostPort:
        if (ip := parse_ip_address(self.host)) and ip.is_unspecified:
            raise RunError(f"{self.host} is not a connectable address. Give the machine's host name or address.")
        return self

    @property
    def is_loopback(self) -> bool:
        return ip.is_loopback if (ip := parse_ip_address(self.host)) else self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
