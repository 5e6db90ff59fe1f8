"""The text forms of IP addresses, address ranges and MAC addresses in messages."""

import re
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

IpAddress = IPv4Address | IPv6Address

PRIVATE_NETWORKS = tuple(
    map(
        ip_network,
        ("10.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7", "fe80::/10"),
    )
)

_MAC_PATTERN = re.compile(
    r"[0-9a-f]{2}([:-]?)[0-9a-f]{2}(\1[0-9a-f]{2}){4}|[0-9a-f]{4}\.[0-9a-f]{4}\.[0-9a-f]{4}", re.ASCII | re.IGNORECASE
)
_LOCAL_MAC_BIT = 2


def is_private_address(address: IpAddress) -> bool:
    """Return whether `address` is in PRIVATE_NETWORKS. Unlike for `is_private`, documentation ranges are public."""
    return any(address in network for network in PRIVATE_NETWORKS)


def parse_range(text: str) -> tuple[IpAddress, IpAddress]:
    """Return the first and last address of `ADDRESS` or `FIRST-LAST`. Raises ValueError for any other text."""
    first_text, separator, last_text = text.partition("-")
    first = ip_address(first_text)
    last = ip_address(last_text) if separator else first
    if first.version != last.version or int(last) < int(first) or "%" in text:
        raise ValueError(f"{text[:100]!r} is not an address range")
    return first, last


def format_range(first: IpAddress, last: IpAddress) -> str:
    return str(first) if first == last else f"{first}-{last}"


def parse_mac(text: str) -> str | None:
    """Return a MAC address in any usual notation as `aa:bb:cc:dd:ee:ff`, or None if `text` is not one."""
    match = _MAC_PATTERN.fullmatch(text.strip())
    return bytes.fromhex(re.sub(r"[:.-]", "", match[0])).hex(":") if match else None


def find_vendor(mac: str) -> str | None:
    """Return the organization that registered the prefix of `mac`, or None if there is none."""
    return None if int(mac[:2], 16) & _LOCAL_MAC_BIT else _find_organization(mac[:8].replace(":", "-"))


@lru_cache(1024)
def _find_organization(prefix: str) -> str | None:
    import netaddr  # It loads the IEEE registry's index.

    try:
        return str(netaddr.OUI(prefix).registration()["org"]).strip(" ,")
    except netaddr.NotRegisteredError:
        return None
