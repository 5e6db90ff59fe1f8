"""Live capture on a Linux interface through a TPACKET_V3 ring. linux/if_packet.h defines the structures."""

import ctypes
import errno
import fcntl
import mmap
import select
import socket
import struct
import sys
from contextlib import ExitStack

import numpy as np

from edge_agent.sensor.capture.frames import LINKTYPE_ETHERNET, LINKTYPE_RAW, FrameBatch
from edge_agent.sensor.capture.segmentation import split_offloaded_frames
from wire.errors import WireError
from wire.service.error_log import RepeatedErrorLog

RING_BLOCK_BYTES = 128 << 10  # fits the 64 KiB frames of segmentation offload
RING_BLOCK_COUNT = 128
BLOCK_TIMEOUT_MILLISECONDS = 40  # the kernel then releases a partly filled block
READ_TIMEOUT_SECONDS = 0.5

_SOL_PACKET, _ADD_MEMBERSHIP, _RX_RING, _STATISTICS, _VERSION = 263, 1, 5, 6, 10
_TPACKET_V3, _PROMISCUOUS, _ALL_PROTOCOLS, _OUTGOING = 2, 1, 3, 4
_ETHERNET_DEVICE, _LOOPBACK_DEVICE = 1, 772
# ARPHRD values from linux/if_arp.h whose frames start with neither an Ethernet nor an IP header.
_UNSUPPORTED_DEVICES = {
    32: "InfiniBand",
    280: "CAN",
    **dict.fromkeys((801, 802, 803), "Wi-Fi monitor-mode"),
    **dict.fromkeys((804, 805), "IEEE 802.15.4"),
    824: "netlink",
}
_TP_STATUS_USER, _TP_STATUS_VLAN_VALID = 1, 16
_BLOCK_HEADER = struct.Struct("8xIIII")  # status, frame count, first frame's offset, block length
_BLOCK_STATUS_OFFSET, _VLAN_TAG_BYTES = 8, 4
_GET_FLAGS, _GET_MTU, _RUNNING_FLAG, _MAX_MTU = 0x8913, 0x8921, 0x40, 1 << 16  # from linux/sockios.h and linux/if.h
_INTERFACE_REQUEST = struct.Struct("16si20x")
_UINT32 = struct.Struct("I")
# BPF program: load the packet type; drop the packet if it is outgoing, and otherwise accept all its bytes.
_ATTACH_FILTER = 26
_INBOUND_FILTER = ((0x20, 0, 0, 0xFFFFF004), (0x15, 0, 1, _OUTGOING), (0x06, 0, 0, 0), (0x06, 0, 0, RING_BLOCK_BYTES))
_FRAME_HEADER_DTYPE = np.dtype(
    [
        *((name, "u4") for name in ("next", "seconds", "nanoseconds", "length", "wire_length", "status")),
        ("offset", "u2"),
    ]
)


class CapturePermissionError(WireError):
    """The process lacks CAP_NET_RAW."""


class _PacketRing:
    def __init__(self, interface_name: str) -> None:
        interface_index = socket.if_nametoindex(interface_name)
        with ExitStack() as stack:
            # With protocol 0 the socket receives no packets until it is bound to the interface with a protocol.
            self.socket = stack.enter_context(socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0))
            self.socket.setsockopt(_SOL_PACKET, _VERSION, _TPACKET_V3)
            geometry = (RING_BLOCK_BYTES, RING_BLOCK_COUNT)  # size and count, of blocks and then of frames
            ring_request = struct.pack("7I", *geometry, *geometry, BLOCK_TIMEOUT_MILLISECONDS, 0, 0)
            self.socket.setsockopt(_SOL_PACKET, _RX_RING, ring_request)
            self._buffer = stack.enter_context(mmap.mmap(self.socket.fileno(), RING_BLOCK_BYTES * RING_BLOCK_COUNT))
            membership = struct.pack("iHH8x", interface_index, _PROMISCUOUS, 0)
            self.socket.setsockopt(_SOL_PACKET, _ADD_MEMBERSHIP, membership)
            self.socket.bind((interface_name, 0))
            hardware_type = self.socket.getsockname()[3]
            if device_kind := _UNSUPPORTED_DEVICES.get(hardware_type):
                raise WireError(
                    f"{interface_name} delivers {device_kind} frames (ARPHRD {hardware_type}), which the sensor "
                    "cannot parse.",
                    hint="Capture on an Ethernet or raw IP interface, such as the access point's own.",
                )
            if hardware_type == _LOOPBACK_DEVICE:  # loopback delivers each packet twice: outgoing and incoming
                bytecode = ctypes.create_string_buffer(
                    b"".join(struct.pack("HBBI", *instruction) for instruction in _INBOUND_FILTER)
                )
                program = struct.pack("HP", len(_INBOUND_FILTER), ctypes.addressof(bytecode))
                self.socket.setsockopt(socket.SOL_SOCKET, _ATTACH_FILTER, program)
            self.socket.bind((interface_name, _ALL_PROTOCOLS))
            self.close = stack.pop_all().close
        self.is_loopback = hardware_type == _LOOPBACK_DEVICE
        self._link_type = LINKTYPE_ETHERNET if hardware_type in (_ETHERNET_DEVICE, _LOOPBACK_DEVICE) else LINKTYPE_RAW
        self._block_offset = 0
        self._mtu = _read_interface_value(interface_name, _GET_MTU) or _MAX_MTU

    def read_drop_count(self) -> int:
        """Return the number of packets that the kernel dropped since the last call."""
        return int(struct.unpack("III", self.socket.getsockopt(_SOL_PACKET, _STATISTICS, 12))[1])

    def read_block(self) -> FrameBatch | None:
        status, frame_count, first_offset, block_length = _BLOCK_HEADER.unpack_from(self._buffer, self._block_offset)
        if not status & _TP_STATUS_USER:
            return None
        block = self._buffer[self._block_offset : self._block_offset + block_length]
        # One store: pack_into would first clear the word, and might then overwrite the kernel's next status.
        with memoryview(self._buffer).cast("I") as words:
            words[(self._block_offset + _BLOCK_STATUS_OFFSET) // _UINT32.size] = 0
        self._block_offset = (self._block_offset + RING_BLOCK_BYTES) % len(self._buffer)
        return split_offloaded_frames(self._parse_block(block, frame_count, first_offset), self._mtu)

    def _parse_block(self, block: bytes, frame_count: int, offset: int) -> FrameBatch:
        header_offsets = []
        for _ in range(frame_count):
            header_offsets.append(offset)
            offset += _UINT32.unpack_from(block, offset)[0]
        data, offsets = np.frombuffer(block, np.uint8), np.array(header_offsets, np.int64)
        headers = data[offsets[:, None] + np.arange(_FRAME_HEADER_DTYPE.itemsize)].view(_FRAME_HEADER_DTYPE)[:, 0]
        return FrameBatch(
            data,
            offsets + headers["offset"],
            headers["length"],
            # Count a VLAN tag that the kernel stripped, as a capture file would.
            headers["wire_length"] + _VLAN_TAG_BYTES * (headers["status"] & _TP_STATUS_VLAN_VALID != 0),
            headers["seconds"].astype(np.int64) * 10**9 + headers["nanoseconds"],
            np.full(frame_count, self._link_type),
        )


class InterfaceCapture:
    """Promiscuous capture that resumes after the interface goes down or is recreated."""

    def __init__(self, interface_name: str) -> None:
        if sys.platform != "linux":
            raise WireError("Live capture needs Linux.", hint="Use `tcpdump -U -w - | blockhfl sensor --read -`.")
        if interface_name not in (interface_names := _list_interfaces()):
            raise WireError(
                f"There is no interface {interface_name!r}.", hint=f"Choose from: {', '.join(interface_names)}."
            )
        self._interface_name = interface_name
        self._error_log = RepeatedErrorLog(f"Capturing on {interface_name} again.")
        self._missed_count = 0
        try:
            self._ring = _PacketRing(interface_name)
        except PermissionError:
            raise CapturePermissionError(
                f"Capturing on {interface_name} needs the CAP_NET_RAW capability.",
                hint="Put AmbientCapabilities=CAP_NET_RAW in the systemd unit, give the container "
                "--cap-add NET_RAW --entrypoint with-net-raw, or run the command with sudo.",
            ) from None

    @property
    def is_loopback(self) -> bool:
        return bool(self._ring.is_loopback)

    def close(self) -> None:
        self._ring.close()

    def count_missed_packets(self) -> int:
        """Return the total number of packets that the kernel dropped because the ring was full."""
        self._missed_count += self._ring.read_drop_count()
        return self._missed_count

    def read_frames(self) -> FrameBatch | None:
        """Return the next frames, or None if none arrives within READ_TIMEOUT_SECONDS."""
        if (frames := self._ring.read_block()) is None:
            select.select([self._ring.socket], [], [], READ_TIMEOUT_SECONDS)
            frames = self._ring.read_block()
        if frames is None:
            self._reopen_if_replaced()
        elif len(frames):
            self._error_log.log_recovery()
        return frames

    def _reopen_if_replaced(self) -> None:
        # Reading the error clears it. The kernel itself resumes when the same interface comes up.
        if self._ring.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == errno.ENETDOWN:
            self._error_log.log_failure(
                f"The interface {self._interface_name} is down. Capture resumes when it is back."
            )
        if self._ring.socket.getsockname()[0] or self._interface_name not in _list_interfaces():
            return
        try:
            ring = _PacketRing(self._interface_name)
        except (OSError, WireError) as error:
            self._error_log.log_failure(f"Cannot capture on {self._interface_name} yet: {error}.")
        else:
            self.count_missed_packets()
            self._ring.close()
            self._ring = ring


def is_interface_running(interface_name: str) -> bool:
    """Return whether the interface exists, is up and has a carrier."""
    return bool(_read_interface_value(interface_name, _GET_FLAGS) & _RUNNING_FLAG)


def _read_interface_value(interface_name: str, request_code: int) -> int:
    """Return the result of the ioctl `request_code`, or 0 if the interface does not exist."""
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as control_socket:
            response = fcntl.ioctl(control_socket, request_code, _INTERFACE_REQUEST.pack(interface_name.encode(), 0))
    except OSError:
        return 0
    return int(_INTERFACE_REQUEST.unpack(response)[1])


def _list_interfaces() -> list[str]:
    return [interface_name for _, interface_name in socket.if_nameindex()]
