"""The canary: a synthetic attack that the sensor parses in memory, and publishes apart from its rows.

It has its own extractor, so it changes no flow state or counter. Its mark is its position in the batch message, which
no packet can influence.
"""

import socket
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from edge_agent.sensor.capture.frames import LINKTYPE_ETHERNET, FrameBatch
from edge_agent.sensor.extractor import FEATURE_NAMES, FeatureExtractor
from wire.messages import batch
from wire.mqtt.connection import MqttConnection

SCAN_PORT_COUNT, FLOOD_PACKET_COUNT = 200, 1000
PUBLISHED_ROWS_PER_ATTACK = 4  # the last probes; an incident needs three

_PACKET_INTERVAL_NS = 200_000
_POLL_INTERVAL_SECONDS = 0.2
_SYN, _RST_ACK = 0x02, 0x14
# Addresses that are reserved for documentation and for benchmarks.
_SCANNER, _SCANNED_HOST, _FLOODED_HOST, _FLOOD_NETWORK = "192.0.2.1", "192.0.2.2", "192.0.2.3", "198.18"
# Ethernet with locally administered addresses, IPv4, and TCP.
_FRAME = struct.Struct("!6s6sH BxHHHBBH4s4s HHIIBBHHH")


def _build_tcp_frame(source: tuple[str, int], destination: tuple[str, int], flags: int) -> bytes:
    addresses = socket.inet_aton(source[0]), socket.inet_aton(destination[0])
    sequence, acknowledgement, window = (1, 0, 1024) if flags == _SYN else (0, 2, 0)
    return _FRAME.pack(
        *(b"\x02\x00" + addresses[1], b"\x02\x00" + addresses[0], 0x0800),
        *(0x45, 40, 1, 0, 64, socket.IPPROTO_TCP, 1, *addresses),
        *(source[1], destination[1], sequence, acknowledgement, 0x50, flags, window, 1, 0),
    )


def build_canary_frames(time_ns: int) -> tuple[FrameBatch, list[int]]:
    """Return a port scan and a SYN flood that start at `time_ns`, and the indices of the frames to publish."""
    frames = []
    for port in range(1, SCAN_PORT_COUNT + 1):
        client, server = (_SCANNER, 40_000), (_SCANNED_HOST, port)
        frames += [_build_tcp_frame(client, server, _SYN), _build_tcp_frame(server, client, _RST_ACK)]
    indices = [*range(0, len(frames), 2)][-PUBLISHED_ROWS_PER_ATTACK:]
    for index in range(FLOOD_PACKET_COUNT):
        client = f"{_FLOOD_NETWORK}.{index // 200}.{index % 200 + 1}", 40_000 + index
        frames.append(_build_tcp_frame(client, (_FLOODED_HOST, 80), _SYN))
    indices += range(len(frames) - PUBLISHED_ROWS_PER_ATTACK, len(frames))
    positions, lengths = np.arange(len(frames)), np.full(len(frames), _FRAME.size)
    data, link_types = np.frombuffer(b"".join(frames), np.uint8), np.full(len(frames), LINKTYPE_ETHERNET)
    timestamps_ns = time_ns + positions * _PACKET_INTERVAL_NS
    return FrameBatch(data, positions * _FRAME.size, lengths, lengths, timestamps_ns, link_types), indices


def encode_canary() -> bytes:
    frames, indices = build_canary_frames(time.time_ns())
    block = FeatureExtractor().extract_block(frames)
    return batch.encode_canary(FEATURE_NAMES, block.features[indices], block.packets[indices])


@contextmanager
def publish_canaries(connection: MqttConnection, topic: str, interval: float, initial_delay: float) -> Iterator[None]:
    """Publish a canary every `interval` seconds during the block, while `connection` is connected."""
    stopping = threading.Event()

    def run_loop() -> None:
        delay = initial_delay
        while not stopping.wait(delay):
            delay = min(interval, _POLL_INTERVAL_SECONDS)
            if connection.is_connected:
                # QoS 0, so that canaries do not fill the broker's queue for an offline agent.
                connection.publish_message(topic, encode_canary(), qos=0)
                delay = interval

    threading.Thread(target=run_loop, name="canary", daemon=True).start()
    try:
        yield
    finally:
        stopping.set()
