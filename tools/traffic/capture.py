"""Timestamped, labelled frames and their pcap encoding."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import BinaryIO, NamedTuple

from edge_agent.sensor.capture.frames import LINKTYPE_ETHERNET, LINKTYPE_LINUX_SLL

NORMAL_LABEL = "Normal"
DEFAULT_EPOCH_SECONDS = 1_700_000_000  # the default Unix timestamp of time 0

_ARPHRD_ETHER = 1


class LabeledFrame(NamedTuple):
    time: float  # seconds
    data: bytes  # Ethernet
    label: str


@dataclass(frozen=True)
class Capture:
    """Frames sorted by time. If `cooked`, they are written with Linux cooked headers, as by `tcpdump -i any`."""

    frames: tuple[LabeledFrame, ...]
    cooked: bool = False

    @classmethod
    def from_frames(cls, frames: Iterable[LabeledFrame], cooked: bool = False) -> Capture:
        return cls(tuple(sorted(frames, key=lambda frame: frame.time)), cooked)

    def __len__(self) -> int:
        return len(self.frames)

    @property
    def labels(self) -> list[str]:
        return [frame.label for frame in self.frames]

    def merged(self, *others: Capture) -> Capture:
        return Capture.from_frames(chain(self.frames, *(other.frames for other in others)), self.cooked)

    def shift_time(self, offset_seconds: float) -> Capture:
        frames = tuple(LabeledFrame(time + offset_seconds, data, label) for time, data, label in self.frames)
        return Capture(frames, self.cooked)

    def slice_time(self, start: float, end: float) -> Capture:
        return Capture(tuple(frame for frame in self.frames if start <= frame.time < end), self.cooked)

    def filter_by_label(self, label: str) -> Capture:
        return Capture(tuple(frame for frame in self.frames if frame.label == label), self.cooked)

    def encode_header(self) -> bytes:
        link_type = LINKTYPE_LINUX_SLL if self.cooked else LINKTYPE_ETHERNET
        return struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 262144, link_type)

    def encode_records(self, epoch: float = DEFAULT_EPOCH_SECONDS) -> bytes:
        """Return the packet records. A pcap stream is one header, followed by the records of any number of captures."""
        parts = []
        for time, data, _ in self.frames:
            if self.cooked:
                data = struct.pack(">HHH8s", data[0] & 1, _ARPHRD_ETHER, 6, data[6:12]) + data[12:]
            timestamp = divmod(round((epoch + time) * 1e6), 1_000_000)
            parts += [struct.pack("<IIII", *timestamp, len(data), len(data)), data]
        return b"".join(parts)

    def to_bytes(self, epoch: float = DEFAULT_EPOCH_SECONDS) -> bytes:
        return self.encode_header() + self.encode_records(epoch)

    def write(self, target: Path | BinaryIO, epoch: float = DEFAULT_EPOCH_SECONDS) -> None:
        (target.write_bytes if isinstance(target, Path) else target.write)(self.to_bytes(epoch))
