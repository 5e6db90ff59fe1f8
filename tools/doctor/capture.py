"""Checks that a sensor has capture permission and receives the traffic of other hosts."""

import socket
import time
from collections.abc import Iterator
from contextlib import closing
from ipaddress import ip_address

from edge_agent.sensor.capture.frames import LINKTYPE_ETHERNET, FrameBatch
from edge_agent.sensor.capture.interface import InterfaceCapture
from tools.doctor.checks import CheckResult
from wire.errors import WireError

MAX_HOST_PAIRS = 1 << 16
MIRROR_PORT_HINT = "Use a mirror port or a tap, or run the sensor on the router. On a quiet network, raise --seconds."

_VLAN_ETHERTYPES, _IP_ETHERTYPES = (b"\x81\x00", b"\x88\xa8"), (b"\x08\x00", b"\x86\xdd")
_HEADER_BYTES = 64


def check_capture_permission(interface_name: str) -> CheckResult:
    InterfaceCapture(interface_name).close()
    return CheckResult("ok", f"This user may capture on {interface_name}.")


def check_port_mirroring(interface_name: str, timeout_seconds: float) -> CheckResult:
    """Pass on bidirectional unicast between other hosts; any switch port receives broadcast and flooded frames."""
    try:
        interface = InterfaceCapture(interface_name)
    except WireError:
        return CheckResult("skip", f"Cannot capture on {interface_name}.")
    deadline, packet_count, host_pairs = time.monotonic() + timeout_seconds, 0, set[tuple[bytes, bytes]]()
    with closing(interface):
        while time.monotonic() < deadline:
            if not (frames := interface.read_frames()):
                continue
            packet_count += len(frames)
            for source, destination in _iter_unicast_addresses(frames):
                if (destination, source) in host_pairs:
                    pair = f"{ip_address(destination)} and {ip_address(source)}"
                    return CheckResult("ok", f"{interface_name} sees traffic between other hosts, such as {pair}.")
                if len(host_pairs) < MAX_HOST_PAIRS and not (
                    _is_local_address(source, interface_name) or _is_local_address(destination, interface_name)
                ):
                    host_pairs.add((source, destination))
    prefix = f"In {timeout_seconds:g} s, {interface_name} saw"
    if host_pairs:
        return CheckResult("warn", f"{prefix} other hosts' packets, but no replies.", "Mirror both directions.")
    if packet_count:
        return CheckResult(
            "fail", f"{prefix} only this host's traffic and broadcasts ({packet_count:,} packets).", MIRROR_PORT_HINT
        )
    return CheckResult("fail", f"{prefix} no packet.", f"Check that it is up and has a cable. {MIRROR_PORT_HINT}")


def _iter_unicast_addresses(frames: FrameBatch) -> Iterator[tuple[bytes, bytes]]:
    """Yield the (source, destination) addresses of each unicast IP packet in `frames`."""
    for start, length, link_type in zip(frames.offsets, frames.captured_lengths, frames.link_types, strict=True):
        header = frames.data[start : start + min(length, _HEADER_BYTES)].tobytes()
        if link_type == LINKTYPE_ETHERNET:
            offset = 12
            while header[offset : offset + 2] in _VLAN_ETHERTYPES:
                offset += 4
            if header[offset : offset + 2] not in _IP_ETHERTYPES or header[0] & 1:
                continue
            header = header[offset + 2 :]
        if len(header) >= 20 and header[0] >> 4 == 4:
            yield header[12:16], header[16:20]
        elif len(header) >= 40 and header[0] >> 4 == 6:
            yield header[8:24], header[24:40]


def _is_local_address(packed_address: bytes, interface: str) -> bool:
    """Return whether `packed_address` is local, by binding a socket to it. No packet is sent."""
    address = ip_address(packed_address)
    family, scope = (
        (socket.AF_INET, ()) if address.version == 4 else (socket.AF_INET6, (0, socket.if_nametoindex(interface)))
    )
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.bind((str(address), 0, *scope))
    except OSError:
        return False
    return True
