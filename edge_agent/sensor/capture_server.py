"""Responds to the gateway's requests for an incident's frames, on a thread that never blocks the capture."""

import contextlib
import queue
import threading
import time
from collections import deque

import msgspec

from edge_agent.sensor.capture.frames import FrameBatch
from edge_agent.sensor.extractor import FeatureBlock
from edge_agent.sensor.frame_ring import FrameRing
from edge_agent.sensor.settings import SensorSettings
from wire.errors import WireError
from wire.messages.captures import MAX_REQUEST_BYTES, CaptureRequest
from wire.messages.decoding import decode_msgpack
from wire.mqtt import topics
from wire.mqtt.connection import MqttConnection
from wire.service.error_log import RepeatedErrorLog

MAX_QUEUED_REQUESTS = 256  # The gateway repeats a request that gets no response.
# While a file is read, frames stay in the ring at least this long, in which their incident's request arrives.
MIN_RESIDENCE_SECONDS = 1.0

_PUBLISH_TIMEOUT_SECONDS = 10


class CaptureServer:
    def __init__(self, settings: SensorSettings, connection: MqttConnection) -> None:
        self._ring = FrameRing(int(settings.packet_megabytes * 1e6))
        self._connection = connection
        self._response_topic = topics.format_captures_topic(settings.site, settings.name)
        self._requests: queue.Queue[bytes] = queue.Queue(MAX_QUEUED_REQUESTS)
        self._recent_batches: deque[tuple[float, int, int]] = deque()  # (time, ring's frame and byte count) before each
        self._error_log = RepeatedErrorLog(
            "Requests for packets are valid again.", (WireError,), "A request is ignored. "
        )
        connection.add_handler(
            topics.format_capture_requests_topic(settings.site, settings.name), self._enqueue_request
        )
        threading.Thread(target=self._serve_requests, name="captures", daemon=True).start()

    def record_frames(self, frames: FrameBatch, block: FeatureBlock) -> None:
        """Append the frames that have a row in `block`."""
        if block.is_ignored is not None:
            arrays = (
                frames.offsets,
                frames.captured_lengths,
                frames.wire_lengths,
                frames.timestamps_ns,
                frames.link_types,
            )
            frames = FrameBatch(frames.data, *(array[~block.is_ignored] for array in arrays))
        self._ring.append_frames(frames, block.packets)

    def wait_for_space(self) -> None:
        """Before each batch of a file, wait while 3/4 of the ring is younger than MIN_RESIDENCE_SECONDS."""
        ring, batches = self._ring, self._recent_batches
        while batches:
            start_time, frame_count, byte_count = batches[0]
            used_share = max(
                (ring.frame_count - frame_count) / ring.slot_count, (ring.byte_count - byte_count) / ring.data_capacity
            )
            if (remaining_seconds := start_time + MIN_RESIDENCE_SECONDS - time.monotonic()) > 0:
                if used_share < 3 / 4:
                    break
                time.sleep(remaining_seconds)
            batches.popleft()
        batches.append((time.monotonic(), ring.frame_count, ring.byte_count))

    def _enqueue_request(self, _: str, payload: bytes) -> None:
        with contextlib.suppress(queue.Full):
            self._requests.put_nowait(payload[: MAX_REQUEST_BYTES + 1])

    def _serve_requests(self) -> None:
        while True:
            payload = self._requests.get()
            with self._error_log.catch_errors():
                response = self._ring.select_frames(decode_msgpack(payload, CaptureRequest, MAX_REQUEST_BYTES))
                if self._connection.is_connected:
                    message = self._connection.publish_message(self._response_topic, msgspec.msgpack.encode(response))
                    # One response in flight bounds the memory, and leaves the link to the rows.
                    with contextlib.suppress(RuntimeError, ValueError):
                        message.wait_for_publish(_PUBLISH_TIMEOUT_SECONDS)
