"""The most recent frames of a sensor, in fixed memory. Nothing is written to disk."""

import secrets
import threading
from itertools import pairwise

import numpy as np

from edge_agent.alerts.host_group import compute_host_keys, get_mac_keys
from edge_agent.packet_filter import RowMask
from edge_agent.sensor.capture.frames import FrameBatch
from models.arrays import AnyArray
from wire.messages.captures import CapturedFrame, CaptureRequest, CaptureResponse, FrameCursor, FrameFilter
from wire.messages.packets import PACKET_DTYPE, PacketRecords

# `position` is the frame's offset in all the bytes ever written, of which the ring holds the last.
_LOCATION_DTYPE = np.dtype([("position", "<i8"), ("length", "<u4"), ("wire_length", "<u4"), ("link_type", "<u2")])
_DATA_BYTES_PER_SLOT = 182  # With its two records, a slot takes 256 bytes.
_SLOT_BYTES = _DATA_BYTES_PER_SLOT + _LOCATION_DTYPE.itemsize + PACKET_DTYPE.itemsize
_MAX_GAP_BYTES = 4096


class FrameRing:
    """Appending a batch takes a few array copies, and no work for each frame in Python. It is thread-safe."""

    def __init__(self, capacity_bytes: int) -> None:
        self.slot_count = max(capacity_bytes // _SLOT_BYTES, 1)
        self.data_capacity = self.slot_count * _DATA_BYTES_PER_SLOT
        self.frame_count = self.byte_count = 0  # appended since the start
        self._data = np.zeros(self.data_capacity, np.uint8)
        # Records are copied as bytes, since NumPy assigns structured arrays one field at a time.
        self._locations = np.zeros(self.slot_count * _LOCATION_DTYPE.itemsize, np.uint8)
        self._packets = np.zeros(self.slot_count * PACKET_DTYPE.itemsize, np.uint8)
        self._stream_id = secrets.randbits(63)
        self._lock = threading.Lock()

    def append_frames(self, frames: FrameBatch, packets: PacketRecords) -> None:
        """Append `frames`, which are in the order of their offsets, with their records in `packets`."""
        if not len(frames):
            return
        starts = frames.offsets.astype(np.int64)
        ends = starts + frames.captured_lengths
        # Record headers between frames are copied too. A larger gap, such as ignored frames, starts a new span.
        span_bounds = np.flatnonzero(starts[1:] - ends[:-1] > _MAX_GAP_BYTES) + 1
        locations = np.empty(len(frames), _LOCATION_DTYPE)
        locations["length"], locations["wire_length"] = frames.captured_lengths, frames.wire_lengths
        locations["link_type"] = frames.link_types
        with self._lock:
            for first, stop in pairwise([0, *span_bounds.tolist(), len(frames)]):
                span = frames.data[starts[first] : ends[stop - 1]]
                locations["position"][first:stop] = starts[first:stop] + (self.byte_count - starts[first])
                _write_circular(self._data, self.byte_count, span)
                self.byte_count += len(span)
            for ring, records in ((self._locations, locations), (self._packets, np.ascontiguousarray(packets))):
                _write_circular(ring, self.frame_count * records.itemsize, records.view(np.uint8))
            self.frame_count += len(frames)

    def select_frames(self, request: CaptureRequest) -> CaptureResponse:
        """Return the earliest frames that match `request` and are still in the ring."""
        with self._lock:
            indices = self._find_frame_indices(request)
            locations = self._locations.view(_LOCATION_DTYPE)[indices % self.slot_count]
            # A pcap file has one link type, whereas a pcapng input may have several.
            is_same_link = locations["link_type"] == locations["link_type"][:1]
            indices, locations = indices[is_same_link], locations[is_same_link]
            fitting_count = int(locations["length"].cumsum().searchsorted(request.max_bytes, "right"))
            frame_count = min(fitting_count, request.max_frames)
            times_ns = self._packets.view(PACKET_DTYPE)["time"][indices[:frame_count] % self.slot_count]
            frames = tuple(
                CapturedFrame(time_ns, wire_length, _read_circular(self._data, position, length))
                for time_ns, (position, length, wire_length, _) in zip(
                    times_ns.tolist(), locations[:frame_count].tolist(), strict=True
                )
            )
        return CaptureResponse(
            request.incident,
            request_cursor=request.cursor,
            next_cursor=FrameCursor(self._stream_id, int(indices[frame_count - 1]) + 1) if frames else request.cursor,
            link_type=int(locations["link_type"][0]) if frames else 0,
            frames=frames,
            is_truncated=frame_count < len(indices),
        )

    def _find_frame_indices(self, request: CaptureRequest) -> AnyArray:
        """Return the ascending indices, counted from the sensor's start, of the matching frames."""
        used_count = min(self.frame_count, self.slot_count)
        is_intact = self._locations.view(_LOCATION_DTYPE)["position"] >= self.byte_count - self.data_capacity
        is_match = _match_packets(self._packets.view(PACKET_DTYPE)[:used_count], request.filter)
        oldest_index = self.frame_count - used_count
        slots = np.flatnonzero(is_match & is_intact[:used_count])
        indices = np.sort(oldest_index + (slots - oldest_index) % self.slot_count)
        return indices[indices >= request.cursor.index] if request.cursor.stream == self._stream_id else indices


def _match_packets(packets: PacketRecords, frame_filter: FrameFilter) -> RowMask:
    sources, destinations = compute_host_keys(packets["source"]), compute_host_keys(packets["destination"])
    hosts, peers = (
        compute_host_keys(np.frombuffer(b"".join(addresses), np.uint8).reshape(-1, 16))
        for addresses in (frame_filter.hosts, frame_filter.peers)
    )
    matches = np.zeros(len(packets), np.bool_)
    for host_keys, peer_keys in ((sources, destinations), (destinations, sources)):
        matches |= np.isin(host_keys, hosts) & (np.isin(peer_keys, peers) if len(peers) else True)
    if frame_filter.source_mac:
        matches |= get_mac_keys(packets) == int.from_bytes(frame_filter.source_mac, "little")
    matches &= (packets["time"] >= frame_filter.start_ns) & (packets["time"] <= frame_filter.end_ns)
    return matches


def _write_circular(ring: AnyArray, position: int, values: AnyArray) -> None:
    """Write `values` from `position` modulo the length of `ring`. Only the last ones remain if they are longer."""
    skipped_count = max(len(values) - len(ring), 0)
    values, start = values[skipped_count:], (position + skipped_count) % len(ring)
    head_count = min(len(values), len(ring) - start)
    ring[start : start + head_count] = values[:head_count]
    ring[: len(values) - head_count] = values[head_count:]


def _read_circular(ring: AnyArray, position: int, length: int) -> bytes:
    head = ring[position % len(ring) :][:length]
    return head.tobytes() + ring[: length - len(head)].tobytes()
