"""The timestamp and endpoints of a row's packet. They are used for alerts and labels, never as features."""

import socket
from ipaddress import IPv6Address, ip_address
from typing import Any

import numpy as np
from numpy.typing import NDArray

ETHER_TYPE_ARP = 0x0806
_IPV4_MAPPED_PREFIX = bytes(10) + b"\xff\xff"

PACKET_DTYPE = np.dtype(
    [
        ("time", "<i8"),  # nanoseconds since 1970
        # IPv6 or IPv4-mapped addresses. For ARP, the sender and the target. Zero if the packet has none.
        ("source", "u1", 16),
        ("destination", "u1", 16),
        ("source_port", "<u2"),
        ("destination_port", "<u2"),
        ("ether_type", "<u2"),
        ("protocol", "<u2"),  # IP protocol number
        ("source_mac", "u1", 8),  # six bytes, then zeros
    ]
)

PacketRecords = NDArray[Any]


def pack_address(text: str) -> bytes:
    """Return the 16-byte form of `text`. Raises ValueError unless it is an IPv4 or IPv6 address."""
    packed = ip_address(text).packed
    return packed if len(packed) == 16 else _IPV4_MAPPED_PREFIX + packed


def swap_endpoints(packets: PacketRecords) -> PacketRecords:
    """Return a copy of `packets` with the source and destination exchanged, and no source MAC address."""
    swapped = packets.copy()
    for first, second in (("source", "destination"), ("source_port", "destination_port")):
        swapped[first], swapped[second] = packets[second], packets[first]
    swapped["source_mac"] = 0
    return swapped


def format_address(packed: bytes) -> str:
    return socket.inet_ntoa(packed[12:]) if packed.startswith(_IPV4_MAPPED_PREFIX) else str(IPv6Address(packed))
