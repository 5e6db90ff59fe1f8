"""What a capture point does to traffic: VLAN tags, and mirrors of one direction."""

import random
import struct

from tools.traffic.capture import Capture


def add_vlan_tags(capture: Capture, rng: random.Random) -> Capture:
    """Return `capture` with one 802.1Q tag on every frame, or sometimes two."""
    tags = b"".join(struct.pack(">HH", 0x8100, rng.randint(1, 4094)) for _ in range(rng.choice((1, 1, 1, 2))))
    frames = tuple(frame._replace(data=frame.data[:12] + tags + frame.data[12:]) for frame in capture.frames)
    return Capture(frames, capture.cooked)


def keep_one_direction(capture: Capture, keeps_initiator: bool) -> Capture:
    """Return, for each pair of MACs, the frames of the one that sent first, or else those of the other."""
    initiators: dict[frozenset[bytes], bytes] = {}
    frames = []
    for frame in capture.frames:
        destination, source = frame.data[:6], frame.data[6:12]
        is_initiator = initiators.setdefault(frozenset((destination, source)), source) == source
        if is_initiator == keeps_initiator or destination[0] & 1:
            frames.append(frame)
    return Capture(tuple(frames), capture.cooked)
