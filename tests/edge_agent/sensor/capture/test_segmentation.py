import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from edge_agent.sensor.capture.frames import LINKTYPE_ETHERNET, FrameBatch
from edge_agent.sensor.capture.segmentation import split_offloaded_frames
from tests.support.packet_builders import build_ethernet_frame, build_ip_packet, build_tcp_segment, build_udp_datagram

FIN_PSH_ACK, ACK = 0x19, 0x10


def split_frames(frames, mtu):
    lengths = np.array([*map(len, frames)])
    times, link_types = np.arange(len(frames)), np.full(len(frames), LINKTYPE_ETHERNET)
    data = np.frombuffer(b"".join(frames), np.uint8)
    result = split_offloaded_frames(
        FrameBatch(data, lengths.cumsum() - lengths, lengths, lengths, times, link_types), mtu
    )
    spans = zip(result.offsets, result.captured_lengths, strict=True)
    return [result.data[offset : offset + length].tobytes() for offset, length in spans], result.timestamps_ns.tolist()


def build_tcp_frame(sequence, flags, payload, vlan_tags=b""):
    return build_ethernet_frame(build_ip_packet(6, build_tcp_segment(1, 2, sequence, 0, flags, payload)), vlan_tags)


def test_only_tcp_is_split_and_only_the_last_segment_has_fin():
    datagram = build_ethernet_frame(build_ip_packet(17, build_udp_datagram(1, 2, bytes(3000))))
    frames, times = split_frames([datagram, build_tcp_frame(2**32 - 1, FIN_PSH_ACK, bytes(3000)), datagram[:60]], 1500)
    assert times == [0, 1, 1, 1, 2] and (frames[0], frames[-1]) == (datagram, datagram[:60])
    fields = [(len(frame), int.from_bytes(frame[38:42]), frame[47]) for frame in frames[1:4]]
    assert fields == [(1514, 2**32 - 1, ACK), (1514, 1459, ACK), (134, 2919, FIN_PSH_ACK)]


@given(st.dictionaries(st.integers(12, 70), st.integers(0, 255), max_size=4), st.integers(68, 200), st.integers(0, 200))
def test_damaged_header_never_raises(byte_by_offset, mtu, cut_bytes):
    frame = bytearray(build_tcp_frame(1, ACK, bytes(200), b"\x81\0\0\1"))
    for offset, value in byte_by_offset.items():
        frame[offset] = value
    frame = bytes(frame[: len(frame) - cut_bytes])
    frames, _ = split_frames([frame], mtu)
    assert frames == [frame] or all(len(segment) <= mtu + 18 for segment in frames)
