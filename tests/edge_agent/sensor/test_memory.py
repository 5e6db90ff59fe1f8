import struct

import numpy as np
import psutil
import pytest

from edge_agent.sensor.extractor import FEATURE_NAMES, FeatureExtractor, FrameBatch
from edge_agent.sensor.protocols import TCP_ACK, TCP_SYN

PACKET_COUNT, HOST_COUNT, BLOCK_SIZE = 10_000_000, 100_000, 4000
FRAME_BYTES, SOURCE_MAC_OFFSET, SOURCE_ADDRESS_OFFSET, SOURCE_PORT_OFFSET = 128, 6, 26, 34
PLACEHOLDER = b"########"  # replaced by a different text in each packet


def build_frame(protocol, segment):
    header = struct.pack("!BxH4xBBxx4x4B", 0x45, 20 + len(segment), 64, protocol, 10, 200, 0, 1)
    return b"\x02\xff\0\0\0\x01\x02\0\0\0\0\0\x08\0" + header + segment


def build_tcp_frame(port, flags, payload=b""):
    return build_frame(6, struct.pack("!xxHIIBBH4x", port, 1, 1, 0x50, flags, 1024) + payload)


def build_dns_frame():
    query = struct.pack("!6H", 1, 0x100, 1, 0, 0, 0) + b"\x04host\x08" + PLACEHOLDER + b"\x03com\0\0\x01\0\x01"
    return build_frame(17, struct.pack("!xxHHxx", 53, 8 + len(query)) + query)


def generate_blocks():
    """Yield SYNs, Modbus reads, DNS queries and HTTP requests, each in a new flow from one of HOST_COUNT hosts."""
    rng = np.random.default_rng(0)
    templates = [
        build_tcp_frame(443, TCP_SYN),
        build_tcp_frame(502, TCP_ACK, bytes.fromhex("000100000006010300000001")),
        build_dns_frame(),
        build_tcp_frame(80, TCP_ACK, b"GET /" + PLACEHOLDER + b" HTTP/1.1\r\nHost: a\r\n\r\n"),
    ]
    kinds = rng.choice(len(templates), BLOCK_SIZE, p=[0.95, 0.02, 0.02, 0.01])
    frames = np.array([list(template.ljust(FRAME_BYTES, b"\0")) for template in templates], np.uint8)[kinds]
    lengths = np.array([len(template) for template in templates])[kinds]
    text_offsets = np.array([template.find(PLACEHOLDER) for template in templates])[kinds]
    text_rows = np.flatnonzero(text_offsets > 0)[:, None]
    text_columns = text_offsets[text_rows] + np.arange(len(PLACEHOLDER))
    for start in range(0, PACKET_COUNT, BLOCK_SIZE):
        indices = start + np.arange(BLOCK_SIZE)
        addresses = ((10 << 24) + 1 + indices % HOST_COUNT).astype(">u4").view(np.uint8).reshape(-1, 4)
        ports = (32768 + indices // HOST_COUNT).astype(">u2").view(np.uint8).reshape(-1, 2)
        frames[:, SOURCE_ADDRESS_OFFSET : SOURCE_ADDRESS_OFFSET + 4] = addresses
        frames[:, SOURCE_MAC_OFFSET + 2 : SOURCE_MAC_OFFSET + 6] = addresses
        frames[:, SOURCE_PORT_OFFSET : SOURCE_PORT_OFFSET + 2] = ports
        frames[text_rows, text_columns] = rng.integers(ord("a"), ord("z"), text_columns.shape)
        offsets, timestamps_ns = np.arange(BLOCK_SIZE) * FRAME_BYTES, 10**18 + indices * 100_000
        yield FrameBatch(frames.ravel(), offsets, lengths, lengths, timestamps_ns, np.ones(BLOCK_SIZE, np.int64))


@pytest.mark.slow
def test_memory_is_flat_over_ten_million_packets_from_100_000_hosts():
    extractor, process, virtual_sizes = FeatureExtractor(), psutil.Process(), []
    for frames in generate_blocks():
        block = extractor.extract_block(frames)
        # Measure virtual size: resident size also grows when the kernel merges pages into huge pages.
        virtual_sizes.append(process.memory_info().vms)
    assert not block.unparsed_counts
    assert len({annotation.kind for annotation in block.annotations}) == 3
    assert block.features[:, FEATURE_NAMES.index("target.sources")].max() > HOST_COUNT / 4
    warmup_count = len(virtual_sizes) // 10
    assert max(virtual_sizes[warmup_count:]) - max(virtual_sizes[:warmup_count]) < 4 << 20
