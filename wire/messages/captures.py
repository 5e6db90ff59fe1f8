"""A gateway's request for an incident's frames, and the sensor's response. Both are MessagePack."""

from typing import Annotated

import msgspec
from msgspec import Meta

from wire.messages.verdicts import IncidentId

# The limits of one incident's capture.
MAX_CAPTURE_FRAMES = 1000
MAX_CAPTURE_BYTES = 512 << 10
MAX_FILTER_ADDRESSES = 16
MAX_REQUEST_BYTES = 2048
MAX_RESPONSE_BYTES = MAX_CAPTURE_BYTES + 32 * MAX_CAPTURE_FRAMES + 1024

_Int64 = Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)]
_Addresses = Annotated[
    tuple[Annotated[bytes, Meta(min_length=16, max_length=16)], ...], Meta(max_length=MAX_FILTER_ADDRESSES)
]


class FrameCursor(msgspec.Struct, frozen=True, array_like=True):
    """The frame after the last one that a sensor returned. `stream` is random for each start of the sensor."""

    stream: _Int64 = 0
    index: _Int64 = 0


class FrameFilter(msgspec.Struct, frozen=True):
    """Matches the frames of a period that pass between `hosts` and `peers`, or that `source_mac` sent.

    Addresses have the form of `pack_address`. An empty `peers` matches any address.
    """

    start_ns: _Int64
    end_ns: _Int64
    hosts: _Addresses = ()
    peers: _Addresses = ()
    source_mac: Annotated[bytes, Meta(min_length=6, max_length=6)] | None = None


class CaptureRequest(msgspec.Struct, frozen=True):
    incident: IncidentId
    filter: FrameFilter
    cursor: FrameCursor = FrameCursor()
    max_frames: Annotated[int, Meta(ge=0, le=MAX_CAPTURE_FRAMES)] = MAX_CAPTURE_FRAMES
    max_bytes: Annotated[int, Meta(ge=0, le=MAX_CAPTURE_BYTES)] = MAX_CAPTURE_BYTES


class CapturedFrame(msgspec.Struct, frozen=True, array_like=True):
    time_ns: _Int64
    wire_length: Annotated[int, Meta(ge=0, lt=1 << 32)]
    data: bytes


class CaptureResponse(msgspec.Struct, frozen=True):
    """`request_cursor` repeats the request's cursor, by which the gateway detects a duplicate."""

    incident: IncidentId
    request_cursor: FrameCursor
    next_cursor: FrameCursor
    link_type: Annotated[int, Meta(ge=0, le=0xFFFF)] = 0
    frames: Annotated[tuple[CapturedFrame, ...], Meta(max_length=MAX_CAPTURE_FRAMES)] = ()
    is_truncated: bool = False  # whether more frames matched than the request's limits allow
