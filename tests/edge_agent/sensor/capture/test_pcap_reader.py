import gzip
import io
import os
import struct
import subprocess
import sys
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge_agent.sensor.capture import file_format
from edge_agent.sensor.capture.pcap_reader import read_frames
from edge_agent.sensor.capture.timestamps import ASSUMED_INTERVAL_NS
from models.errors import DataError
from tests.edge_agent.sensor.tshark_oracle import run_tshark
from tests.support import packet_builders

FRAMES = list(map(packet_builders.build_ethernet_frame, packet_builders.build_protocol_samples()[:6]))
PCAP = packet_builders.build_pcap(FRAMES)
PCAPNG = (
    packet_builders.build_section_block()
    + packet_builders.build_interface_block(1)
    + b"".join(packet_builders.build_enhanced_packet_block(frame, 5) for frame in FRAMES)
)


def unpack_frames(frames):
    columns = zip(frames.offsets, frames.captured_lengths, frames.timestamps_ns, frames.link_types, strict=True)
    return [
        (frames.data[offset:][:length].tobytes(), timestamp, link_type)
        for offset, length, timestamp, link_type in columns
    ]


def read_all_frames(data):
    return [frame for frames in read_frames(io.BytesIO(data), "test.pcap") for frame in unpack_frames(frames)]


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("is_nanosecond", [False, True])
def test_pcap_is_read_in_each_byte_order_and_resolution(byte_order, is_nanosecond):
    expected = [
        (frame, packet_builders.START_EPOCH_SECONDS * 10**9 + index * 10**6, 1) for index, frame in enumerate(FRAMES)
    ]
    assert read_all_frames(packet_builders.build_pcap(FRAMES, 1, byte_order, is_nanosecond)) == expected


@pytest.mark.parametrize("byte_order", "<>")
def test_modified_pcap_agrees_with_tshark(tmp_path, byte_order):
    path = tmp_path / "router.eth"
    records = (
        struct.pack(byte_order + "4I8x", 1, index, len(frame), len(frame)) + frame for index, frame in enumerate(FRAMES)
    )
    path.write_bytes(struct.pack(byte_order + "IHH8xII", 0xA1B2CD34, 2, 4, 2048, 1) + b"".join(records))
    assert read_all_frames(path.read_bytes()) == [
        (frame, 10**9 + index * 1000, 1) for index, frame in enumerate(FRAMES)
    ]
    assert [int(size) for (size,) in run_tshark(path, ["frame.cap_len"])] == list(map(len, FRAMES))


def test_link_type_12_is_raw_ip():
    assert read_all_frames(packet_builders.build_pcap(FRAMES, 12)) == read_all_frames(
        packet_builders.build_pcap(FRAMES, 101)
    )


def test_pcapng_sections_interfaces_and_clocks_agree_with_tshark(tmp_path):
    path = tmp_path / "mixed.pcapng"
    path.write_bytes(packet_builders.build_mixed_pcapng())
    tshark_rows = run_tshark(path, ["frame.cap_len", "frame.time_epoch", "eth.type"])
    expected = [
        (int(size), int(timestamp.replace(".", "") or 0), 1 if ether_type else 101)
        for size, timestamp, ether_type in tshark_rows
    ]
    assert len(expected) == 5 and expected[4][1] == 0  # A simple packet block has no timestamp.
    expected[4] = expected[4][0], expected[3][1] + ASSUMED_INTERVAL_NS, expected[4][2]
    assert [
        (len(frame), timestamp, link_type) for frame, timestamp, link_type in read_all_frames(path.read_bytes())
    ] == expected


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.sampled_from([PCAP, packet_builders.build_mixed_pcapng()]), st.integers(1, 200), st.integers(0, 300))
def test_frames_do_not_depend_on_chunk_size_or_gzip_members(data, chunk_bytes, split_offset):
    expected = read_all_frames(data)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(file_format, "CHUNK_BYTES", chunk_bytes)
        assert read_all_frames(data) == expected
        assert read_all_frames(gzip.compress(data[:split_offset]) + gzip.compress(data[split_offset:])) == expected


@pytest.mark.parametrize("truncated", [PCAP[:-1], PCAPNG[:-1], gzip.compress(PCAP, 0)[:-20]], ids=len)
def test_truncated_capture_yields_complete_packets_and_warns(truncated, caplog):
    assert len(read_all_frames(PCAP)) == 6 and not caplog.messages
    assert [frame for frame, _, _ in read_all_frames(truncated)] == FRAMES[:5]
    assert caplog.messages == ["test.pcap is truncated. Its 5 complete packets were read."]


@pytest.mark.parametrize("is_gzipped", [False, True])
def test_pipe_yields_each_frame_on_arrival(is_gzipped):
    compressor = zlib.compressobj(wbits=31)
    read_fd, write_fd = os.pipe()
    with os.fdopen(read_fd, "rb") as source, os.fdopen(write_fd, "wb", buffering=0) as sink:
        stream = read_frames(source, "pipe")
        for index, frame in enumerate(FRAMES):
            record = packet_builders.build_pcap([frame])[24 if index else 0 :]
            sink.write(compressor.compress(record) + compressor.flush(zlib.Z_SYNC_FLUSH) if is_gzipped else record)
            assert [frame_bytes for frame_bytes, _, _ in unpack_frames(next(stream))] == [frame]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not a capture"),
        (b"a,b\n1,2\n", "not a capture"),
        (gzip.compress(b"a,b\n1,2\n", mtime=0), "not a capture"),
        (packet_builders.build_pcap(FRAMES, 127), "link type 127"),
        (PCAP + b"\xff" * 16, "damaged after 6 packets"),
        (PCAPNG + packet_builders.build_enhanced_packet_block(b"x", 0, interface_id=1), "damaged after 6 packets"),
    ],
    ids=range(6),
)
def test_invalid_capture_error_names_the_cause(data, message):
    with pytest.raises(DataError, match=message):
        read_all_frames(data)


def test_unused_interface_may_have_an_unsupported_link_type():
    data = PCAPNG + packet_builders.build_interface_block(127)
    data += packet_builders.build_enhanced_packet_block(FRAMES[0], 0)
    assert len(read_all_frames(data)) == 7


def test_capture_is_detected_by_content(tmp_path):
    path = tmp_path / "file.csv"
    assert not file_format.is_capture_file(path) and not file_format.is_capture_file(tmp_path)
    for data, expected in (PCAP, True), (PCAPNG, True), (b"a,b\n", False), (b"", False):
        for content in data, gzip.compress(data):
            path.write_bytes(content)
            assert file_format.is_capture_file(path) == expected


def test_format_detection_does_not_import_numba():
    code = "import sys, tools.files.extract, edge_agent.sensor.fields; sys.exit('numba' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
