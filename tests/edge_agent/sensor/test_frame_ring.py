import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from edge_agent.sensor.capture.frames import FrameBatch
from edge_agent.sensor.frame_ring import FrameRing
from wire.messages.captures import CaptureRequest, FrameFilter
from wire.messages.packets import PACKET_DTYPE, pack_address

HOSTS = [pack_address(address) for address in ("10.0.0.1", "10.0.0.2", "2001:db8::1")]
REQUEST = CaptureRequest("incident", FrameFilter(0, 1 << 62, (HOSTS[0],)))


def append_frames(ring, frames, gap_bytes=16):
    """Append `frames`, each a tuple of its data, its source's index and its destination's index in HOSTS."""
    lengths = np.array([len(data) for data, *_ in frames], np.int64)
    buffer = np.frombuffer(b"".join(bytes(gap_bytes) + data for data, *_ in frames), np.uint8)
    packets = np.zeros(len(frames), PACKET_DTYPE)
    packets["time"] = ring.frame_count + np.arange(len(frames))
    for packet, (_, source, destination) in zip(packets, frames, strict=True):
        packet["source"], packet["destination"] = (list(HOSTS[index]) for index in (source, destination))
        packet["source_mac"][0] = source + 1
    offsets = (lengths + gap_bytes).cumsum() - lengths
    ring.append_frames(
        FrameBatch(buffer, offsets, lengths, lengths + 4, packets["time"], np.ones_like(lengths)), packets
    )


_frames = st.tuples(
    st.integers(0, 2000).map(lambda size: np.random.default_rng(size).bytes(size)), *[st.integers(0, 2)] * 2
)


@given(st.lists(st.tuples(st.lists(_frames, max_size=30), st.sampled_from([0, 16, 5000])), max_size=10))
def test_ring_returns_every_recent_matching_frame_intact(batches):
    ring, all_frames = FrameRing(20 * 256), [frame for frames, _ in batches for frame in frames]
    for frames, gap_bytes in batches:
        append_frames(ring, frames, gap_bytes)
    response = ring.select_frames(REQUEST)
    matches = [(index, len(data) + 4, data) for index, (data, *ends) in enumerate(all_frames) if 0 in ends]
    assert [(frame.time_ns, frame.wire_length, frame.data) for frame in response.frames] == matches[
        len(matches) - len(response.frames) :
    ]
    stored_bytes = np.cumsum([len(data) + 16 for data, *_ in all_frames[::-1][: ring.slot_count]])
    recent_count = np.count_nonzero(stored_bytes <= ring.data_capacity)
    assert len(response.frames) >= sum(index >= len(all_frames) - recent_count for index, *_ in matches)


def test_filter_selects_by_peer_period_and_mac():
    append_frames(ring := FrameRing(1 << 16), [(b"a", 0, 1), (b"b", 1, 0), (b"c", 0, 2), (b"d", 2, 1), (b"e", 0, 1)])

    def select_data(**fields):
        request = replace(REQUEST, filter=replace(REQUEST.filter, **fields))
        return b"".join(frame.data for frame in ring.select_frames(request).frames)

    assert select_data() == b"abce"
    assert select_data(peers=(HOSTS[1],)) == b"abe"
    assert select_data(start_ns=1, end_ns=2) == b"bc"
    assert select_data(hosts=(), source_mac=b"\3\0\0\0\0\0") == b"d"


def test_cursor_continues_after_a_limit_and_is_ignored_after_a_restart():
    ring, restarted_ring = FrameRing(1 << 16), FrameRing(1 << 16)
    for item in (ring, restarted_ring):
        append_frames(item, [(bytes([index]) * 10, 0, 1) for index in range(5)])
    for limit in ({"max_frames": 2}, {"max_bytes": 29}):
        response = ring.select_frames(replace(REQUEST, **limit))
        assert (len(response.frames), response.is_truncated) == (2, True)
    request = replace(REQUEST, cursor=response.next_cursor)
    assert [frame.data[0] for frame in ring.select_frames(request).frames] == [2, 3, 4]
    assert not ring.select_frames(request).is_truncated
    assert len(restarted_ring.select_frames(request).frames) == 5
