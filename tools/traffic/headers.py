"""Hosts, and builders of their Ethernet, ARP, IP and transport headers."""

import struct
from dataclasses import dataclass
from ipaddress import ip_address
from socket import IPPROTO_FRAGMENT, IPPROTO_ICMP, IPPROTO_ICMPV6, IPPROTO_TCP, IPPROTO_UDP

from edge_agent.sensor.protocols import ARP_REPLY, TCP_ACK, TCP_SYN

BROADCAST_MAC = b"\xff" * 6
ROUTER_MAC = b"\x02\x00\xc0\xa8\x01\x01"


@dataclass(frozen=True)
class Host:
    address: bytes
    mac: bytes

    @classmethod
    def from_address(cls, address_text: str) -> Host:
        """Derive the MAC from the address, so that separate captures agree. A public address gets ROUTER_MAC."""
        address = ip_address(address_text)
        packed = address.packed
        if address.is_multicast:
            return cls(packed, b"\x33\x33" + packed[-4:] if address.version == 6 else b"\x01\x00\x5e" + packed[-3:])
        if packed == b"\xff" * 4:
            return cls(packed, BROADCAST_MAC)
        if address.is_loopback:
            return cls(packed, bytes(6))
        return cls(packed, ROUTER_MAC if address.is_global else b"\x02\x00" + packed[-4:])

    @property
    def is_ipv6(self) -> bool:
        return len(self.address) == 16


def build_arp_frame(sender: Host, target: Host, opcode: int, destination_mac: bytes) -> bytes:
    target_mac = target.mac if opcode == ARP_REPLY else bytes(6)
    body = struct.pack(">HHBBH", 1, 0x0800, 6, 4, opcode) + sender.mac + sender.address + target_mac + target.address
    return destination_mac + sender.mac + b"\x08\x06" + body


def build_tcp_frame(
    source: Host,
    destination: Host,
    ports: tuple[int, int],
    flags: int,
    seq: int,
    ack: int,
    payload: bytes = b"",
    options: bytes | None = None,
    window: int = 64240,
) -> bytes:
    if options is None:
        options = b"\x02\x04\x05\xb4" if flags & TCP_SYN else b""
    seq_and_ack = (seq & 0xFFFFFFFF, ack & 0xFFFFFFFF if flags & TCP_ACK else 0)
    header = struct.pack(">HHIIBBHHH", *ports, *seq_and_ack, (20 + len(options)) << 2, flags, window, 0, 0)
    return _build_ip_frame(source, destination, IPPROTO_TCP, header + options + payload, 16)


def build_udp_frame(source: Host, destination: Host, ports: tuple[int, int], payload: bytes) -> bytes:
    return _build_ip_frame(
        source, destination, IPPROTO_UDP, struct.pack(">HHHH", *ports, 8 + len(payload), 0) + payload, 6
    )


def build_icmp_frame(source: Host, destination: Host, icmp_type: int, code: int, body: bytes) -> bytes:
    protocol = IPPROTO_ICMPV6 if source.is_ipv6 else IPPROTO_ICMP
    return _build_ip_frame(source, destination, protocol, bytes([icmp_type, code, 0, 0]) + body, 2)


def _build_ip_frame(source: Host, destination: Host, protocol: int, segment: bytes, checksum_offset: int) -> bytes:
    addresses = source.address + destination.address
    pseudo_header = b"" if protocol == IPPROTO_ICMP else addresses + struct.pack(">HH", protocol, len(segment))
    segment = segment[:checksum_offset] + compute_checksum(pseudo_header + segment) + segment[checksum_offset + 2 :]
    return build_raw_ip_frame(source, destination, protocol, segment)


def build_raw_ip_frame(
    source: Host,
    destination: Host,
    protocol: int,
    payload: bytes,
    identification: int = 0,
    fragment_field: int = 0x4000,
) -> bytes:
    """Return an IP frame that carries `payload` unchanged. The last two parameters apply to IPv4."""
    addresses = source.address + destination.address
    if source.is_ipv6:
        header = b"\x86\xdd" + struct.pack(">IHBB", 6 << 28, len(payload), protocol, 64)
    else:
        fields = struct.pack(">BBHHHBB", 0x45, 0, 20 + len(payload), identification, fragment_field, 64, protocol)
        header = b"\x08\x00" + fields + compute_checksum(fields + addresses)
    return destination.mac + source.mac + header + addresses + payload


def fragment_frame(frame: bytes, identification: int, fragment_bytes: int = 0) -> list[bytes]:
    """Split an untagged IP `frame`. `fragment_bytes` is a multiple of 8, or 0 to fill an MTU of 1,500 bytes."""
    is_ipv6 = frame[12:14] == b"\x86\xdd"
    protocol, source_address, destination_address, payload = (
        (frame[20], frame[22:38], frame[38:54], frame[54:])
        if is_ipv6
        else (frame[23], frame[26:30], frame[30:34], frame[34:])
    )
    hosts = Host(source_address, frame[6:12]), Host(destination_address, frame[:6])
    fragment_bytes = fragment_bytes or (1448 if is_ipv6 else 1480)
    fragments = []
    for offset in range(0, len(payload), fragment_bytes):
        data, has_more = payload[offset : offset + fragment_bytes], offset + fragment_bytes < len(payload)
        if is_ipv6:
            header = struct.pack(">BxHI", protocol, offset | has_more, identification)
            fragments.append(build_raw_ip_frame(*hosts, IPPROTO_FRAGMENT, header + data))
        else:
            fragments.append(build_raw_ip_frame(*hosts, protocol, data, identification, has_more << 13 | offset // 8))
    return fragments


def compute_checksum(data: bytes) -> bytes:
    # The ones' complement sum of the 16-bit words equals `data`, read as one integer, modulo 65535.
    return (0xFFFF - (int.from_bytes(data) << 8 * (len(data) & 1)) % 0xFFFF).to_bytes(2)
