"""The keys under which the host index lists an incident, and the key ranges that a filter searches.

A key is a kind, an address and a port, so that a subnet, an address and `address:port` are each one range of keys.
The hosts of a sweep have one key for each block of 256 addresses, with the first and last of them in that block.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from ipaddress import ip_address, ip_network
from itertools import islice
from typing import NamedTuple

from fog_gateway.site.history.incident_fields import get_attacker_mac
from fog_gateway.site.schemas import Incident
from wire.messages.addresses import IpAddress, parse_mac, parse_range
from wire.messages.alerts import MAX_RANGE_BLOCKS

_MAC_KIND, _RANGE_KIND_OFFSET = 0, 0x10  # The kind of a single address is its IP version.
_MAX_PORT, _MAX_BYTE = 0xFFFF, 0xFF
_ATTACKER_MAC_PORT = 1  # A MAC address has no port, so that part of its key says whether it is the attacker's.
_ENDPOINT_PATTERN = re.compile(r"(?:\[(?P<ipv6>.+)\]|(?P<ipv4>[\d.]+)):(?P<port>\d{1,5})", re.ASCII)


class HostEntry(NamedTuple):
    key: bytes
    low: int = 0  # the range of the addresses' last byte
    high: int = _MAX_BYTE

    @property
    def is_range(self) -> bool:
        return self.key[0] > _RANGE_KIND_OFFSET


class HostProbe(NamedTuple):
    """Matches the entries from `first_key` to `last_key` whose range overlaps the one from `low` to `high`."""

    first_key: bytes
    last_key: bytes
    low: int = 0
    high: int = _MAX_BYTE

    @property
    def is_partial_block(self) -> bool:
        return (self.low, self.high) != (0, _MAX_BYTE)


def list_entries(incident: Incident) -> set[HostEntry]:
    entries = {
        *_list_end_entries(
            [incident.source, *incident.sources, *incident.impersonated], incident.source_ranges, incident.source_port
        ),
        *_list_end_entries(
            [incident.destination, *incident.destinations], incident.destination_ranges, incident.destination_port
        ),
    }
    if mac := parse_mac(incident.source_mac or ""):
        entries.add(HostEntry(_encode_mac(mac, _ATTACKER_MAC_PORT if get_attacker_mac(incident) else 0)))
    return entries


def parse_host_filter(text: str) -> list[HostProbe]:
    """Return the probes of an IP address, `address:port`, a subnet or a MAC address. Raises ValueError otherwise."""
    if mac := parse_mac(text := text.strip()):
        return [HostProbe(_encode_mac(mac, 0), _encode_mac(mac, _ATTACKER_MAC_PORT))]
    with suppress(ValueError):
        if (match := _ENDPOINT_PATTERN.fullmatch(text)) is None:
            network = ip_network(text, strict=False)
            return _build_probes(network.network_address, network.broadcast_address, 0, _MAX_PORT)
        if 0 < (port := int(match["port"])) <= _MAX_PORT:
            address = ip_address(match["ipv6"] or match["ipv4"])
            return _build_probes(address, address, port, port)
    raise ValueError("give an IP address, an address and a port (10.0.0.7:80), a subnet (10.0.0.0/24) or a MAC address")


def build_device_probes(addresses: Iterable[str | None], attacker_macs: Iterable[str | None]) -> list[HostProbe]:
    """Return the probes of the IP `addresses`, and of incidents whose attacker is known by one of `attacker_macs`."""
    macs = filter(None, (parse_mac(mac or "") for mac in attacker_macs))
    probes = [HostProbe(key := _encode_mac(mac, _ATTACKER_MAC_PORT), key) for mac in macs]
    for address in _parse_addresses(addresses):
        probes += _build_probes(address, address, 0, _MAX_PORT)
    return probes


def _build_probes(first: IpAddress, last: IpAddress, first_port: int, last_port: int) -> list[HostProbe]:
    return [
        HostProbe(_encode_address(first, first_port), _encode_address(last, last_port)),
        HostProbe(_encode_block(first, first_port), _encode_block(last, last_port), first.packed[-1], last.packed[-1]),
    ]


def _list_end_entries(addresses: list[str | None], ranges: list[str], port: int | None) -> Iterator[HostEntry]:
    port = port if port and 0 < port <= _MAX_PORT else 0
    yield from (HostEntry(_encode_address(address, port)) for address in _parse_addresses(addresses))
    yield from islice(_split_ranges(ranges, port), 2 * MAX_RANGE_BLOCKS)


def _split_ranges(ranges: list[str], port: int) -> Iterator[HostEntry]:
    for text in ranges:
        with suppress(ValueError):
            first, last = parse_range(text)
            if first == last:
                yield HostEntry(_encode_address(first, port))
                continue
            start, end = int(first), int(last)
            for block_start in range(start & ~_MAX_BYTE, end + 1, _MAX_BYTE + 1):
                key = _encode_block(type(first)(block_start), port)
                yield HostEntry(key, max(start - block_start, 0), min(end - block_start, _MAX_BYTE))


def _parse_addresses(texts: Iterable[str | None]) -> Iterator[IpAddress]:
    """Skip any text that is no address, as in a damaged record."""
    for text in set(filter(None, texts)):
        with suppress(ValueError):
            yield ip_address(text)


def _encode_address(address: IpAddress, port: int) -> bytes:
    return bytes([address.version]) + address.packed + port.to_bytes(2)


def _encode_block(address: IpAddress, port: int) -> bytes:
    return bytes([_RANGE_KIND_OFFSET + address.version]) + address.packed[:-1] + port.to_bytes(2)


def _encode_mac(mac: str, port: int) -> bytes:
    return bytes([_MAC_KIND]) + bytes.fromhex(mac.replace(":", "")) + port.to_bytes(2)
