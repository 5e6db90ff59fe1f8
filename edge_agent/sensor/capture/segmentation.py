"""Splits the TCP frames that offloading has joined (GRO) or not yet split (TSO, GSO) into those of the wire.

The kernel's segment size is not in the ring, so segments are cut at the interface's MTU.
"""

import socket
import struct

import numpy as np

from edge_agent.sensor.capture.frames import LINKTYPE_ETHERNET, FrameBatch

_VLAN_ETHER_TYPES, _IP_ETHER_TYPES = (b"\x81\x00", b"\x88\xa8"), (b"\x08\x00", b"\x86\xdd")
_ETHERNET_BYTES, _VLAN_BYTES, _IPV6_BYTES, _MIN_TCP_BYTES = 14, 4, 40, 20
_IPV4_LENGTH, _IPV4_ID, _IPV4_FRAGMENT, _IPV4_PROTOCOL, _IPV6_LENGTH, _IPV6_NEXT_HEADER = 2, 4, 6, 9, 4, 6
_IPV4_FRAGMENT_MASK = 0x3FFF
_TCP_SEQUENCE, _TCP_HEADER_LENGTH, _TCP_FLAGS = 4, 12, 13
_LAST_SEGMENT_FLAGS, _FIRST_SEGMENT_FLAGS = 0x09, 0x80  # FIN and PSH; CWR
_UINT16, _UINT32 = struct.Struct("!H"), struct.Struct("!I")


def split_offloaded_frames(frames: FrameBatch, mtu: int) -> FrameBatch:
    """Return `frames` with each TCP packet of over `mtu` bytes replaced by its segments."""
    link_bytes = np.where(frames.link_types == LINKTYPE_ETHERNET, _ETHERNET_BYTES, 0)
    oversized_indices = np.flatnonzero(frames.captured_lengths > mtu + link_bytes).tolist()
    if not oversized_indices:
        return frames
    segment_counts, segments = np.ones(len(frames), np.int64), list[bytes]()
    for index in oversized_indices:
        frame = frames.data[frames.offsets[index] :][: frames.captured_lengths[index]].tobytes()
        frame_segments = _split_frame(frame, int(link_bytes[index]), mtu)
        segment_counts[index] = len(frame_segments)
        segments += frame_segments
    offsets, lengths, timestamps_ns, link_types, uncaptured_lengths = (
        np.repeat(array, segment_counts).astype(np.int64)
        for array in (
            *(frames.offsets, frames.captured_lengths, frames.timestamps_ns, frames.link_types),
            frames.wire_lengths - frames.captured_lengths,
        )
    )
    is_segment = np.isin(np.repeat(np.arange(len(frames)), segment_counts), oversized_indices)
    lengths[is_segment] = [*map(len, segments)]
    offsets[is_segment] = len(frames.data) + lengths[is_segment].cumsum() - lengths[is_segment]
    data = np.frombuffer(b"".join([frames.data.data, *segments]), np.uint8)
    return FrameBatch(data, offsets, lengths, lengths + uncaptured_lengths, timestamps_ns, link_types)


def _split_frame(frame: bytes, ip_offset: int, mtu: int) -> list[bytes]:
    """Return the segments of `frame`, or only `frame` if it is not a whole TCP packet. Checksums are not updated."""
    if ip_offset:
        while frame[ip_offset - 2 : ip_offset] in _VLAN_ETHER_TYPES:
            ip_offset += _VLAN_BYTES
        if frame[ip_offset - 2 : ip_offset] not in _IP_ETHER_TYPES:
            return [frame]
    if len(frame) - ip_offset <= max(mtu, _IPV6_BYTES + 2 * _MIN_TCP_BYTES):
        return [frame]
    if is_ipv4 := frame[ip_offset] >> 4 == 4:
        is_fragment = _UINT16.unpack_from(frame, ip_offset + _IPV4_FRAGMENT)[0] & _IPV4_FRAGMENT_MASK
        is_tcp = frame[ip_offset + _IPV4_PROTOCOL] == socket.IPPROTO_TCP and not is_fragment
        tcp_offset = ip_offset + 4 * (frame[ip_offset] & 0xF)
        length_offset, length_start = ip_offset + _IPV4_LENGTH, ip_offset
    else:
        is_tcp = frame[ip_offset] >> 4 == 6 and frame[ip_offset + _IPV6_NEXT_HEADER] == socket.IPPROTO_TCP
        tcp_offset = length_start = ip_offset + _IPV6_BYTES
        length_offset = ip_offset + _IPV6_LENGTH
    payload_offset = tcp_offset + 4 * (frame[tcp_offset + _TCP_HEADER_LENGTH] >> 4)
    segment_bytes = mtu - (payload_offset - ip_offset)
    # The length is 0 in a packet of over 64 KiB, and with some drivers. Any other mismatch is malformed.
    is_whole = _UINT16.unpack_from(frame, length_offset)[0] in (0, len(frame) - length_start)
    if not (is_tcp and is_whole and segment_bytes > 0 and payload_offset - tcp_offset >= _MIN_TCP_BYTES):
        return [frame]
    header, flags, segments = bytearray(frame[:payload_offset]), frame[tcp_offset + _TCP_FLAGS], []
    (sequence,), (ip_id,) = (
        _UINT32.unpack_from(frame, tcp_offset + _TCP_SEQUENCE),
        _UINT16.unpack_from(frame, ip_offset + _IPV4_ID),
    )
    for index, start in enumerate(range(payload_offset, len(frame), segment_bytes)):
        payload, is_last = frame[start : start + segment_bytes], start + segment_bytes >= len(frame)
        _UINT16.pack_into(header, length_offset, (payload_offset - length_start + len(payload)) & 0xFFFF)
        _UINT32.pack_into(header, tcp_offset + _TCP_SEQUENCE, (sequence + start - payload_offset) & 0xFFFFFFFF)
        if is_ipv4:
            _UINT16.pack_into(header, ip_offset + _IPV4_ID, (ip_id + index) & 0xFFFF)
        cleared_flags = (0 if is_last else _LAST_SEGMENT_FLAGS) | (_FIRST_SEGMENT_FLAGS if index else 0)
        header[tcp_offset + _TCP_FLAGS] = flags & ~cleared_flags
        segments.append(bytes(header) + payload)
    return segments
