"""IPv6 neighbour discovery frames."""

import struct
from dataclasses import replace

from tools.traffic import headers
from tools.traffic.headers import Host

ALL_NODES = Host.from_address("ff02::1")
ROUTER_FLAG, SOLICITED_FLAG, OVERRIDE_FLAG = 0x80, 0x40, 0x20


def derive_link_local(host: Host) -> Host:
    """Return `host` with the EUI-64 link-local address of its MAC."""
    mac = host.mac
    return replace(host, address=b"\xfe\x80" + bytes(6) + bytes([mac[0] ^ 2]) + mac[1:3] + b"\xff\xfe" + mac[3:])


def build_solicitation(source: Host, target: Host, unicast: bool = False) -> bytes:
    group = Host(b"\xff\x02" + bytes(9) + b"\x01\xff" + target.address[-3:], b"\x33\x33\xff" + target.address[-3:])
    option = b"\x01\x01" + source.mac if any(source.address) else b""
    return _build_frame(source, target if unicast else group, 135, bytes(4) + target.address + option)


def build_advertisement(source: Host, destination: Host, flags: int) -> bytes:
    return _build_frame(source, destination, 136, bytes([flags, 0, 0, 0]) + source.address + b"\x02\x01" + source.mac)


def build_router_solicitation(source: Host) -> bytes:
    return _build_frame(source, Host.from_address("ff02::2"), 133, bytes(4) + b"\x01\x01" + source.mac)


def build_router_advertisement(router: Host, subnet_id: int, lifetime_seconds: int, is_preferred: bool) -> bytes:
    prefix = struct.pack(">BBBBII4xIHH8x", 3, 4, 64, 0xC0, 86400, 14400, 0x20010DB8, 0, subnet_id)
    body = struct.pack(">BBHII", 64, 8 * is_preferred, lifetime_seconds, 0, 0) + prefix + b"\x01\x01" + router.mac
    return _build_frame(router, ALL_NODES, 134, body)


def _build_frame(source: Host, destination: Host, icmp_type: int, body: bytes) -> bytes:
    frame = headers.build_icmp_frame(source, destination, icmp_type, 0, body)
    return frame[:21] + b"\xff" + frame[22:]  # RFC 4861 requires a hop limit of 255.
