"""Publishes a sensor's rows on a background thread, and sends them again when an agent reports a gap."""

import logging
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field

import msgspec
import numpy as np
from paho.mqtt.client import MQTTMessageInfo

from edge_agent.certificate_renewal import CertificateRenewer
from edge_agent.health.status import Heartbeat
from edge_agent.sensor.codes import RejectReason
from edge_agent.sensor.row_buffer import MAX_BATCH_ROWS, RowBuffer, RowChunk, concatenate_chunks, split_rows
from edge_agent.sensor.run_file import RunFile
from edge_agent.sensor.settings import SensorSettings
from edge_agent.status import encode_status
from models.arrays import FloatArray
from wire.errors import WireError
from wire.messages import batch, events
from wire.messages.acknowledgements import MAX_ACK_BYTES, RowAck
from wire.messages.annotations import Annotation
from wire.messages.decoding import decode_json
from wire.messages.health import DeviceHealth
from wire.messages.packets import PACKET_DTYPE, PacketRecords
from wire.messages.status import DeliveryStatus, RunCounters, StatusMessage
from wire.mqtt import topics
from wire.mqtt.connection import MqttConnection
from wire.mqtt.network_loop import TcpEndpoints
from wire.protocol import PROTOCOL_VERSION

log = logging.getLogger(__name__)

STATUS_INTERVAL_SECONDS = 1.0
PROBE_INTERVAL_SECONDS = 1.0  # An empty batch reveals a gap at the end of the stream, and prompts an acknowledgement.
AGENT_TIMEOUT_SECONDS = 3.0  # After this long with no acknowledgement, only the broker limits the rate.
MAX_MESSAGES_IN_FLIGHT = 4
_DRAIN_TIMEOUT_SECONDS = 2.5
_FINAL_STATUS_TIMEOUT_SECONDS = 0.5
_POLL_INTERVAL_SECONDS = 0.05


@dataclass
class SensorCounters:
    """Each counter has one writer thread. A packet is `ignored`, `published`, `dropped` or still queued."""

    packets: int = 0
    ignored: int = 0
    published: int = 0  # rows that the broker has acknowledged
    dropped: int = 0  # rows rejected by the full buffer, or unpublished at shutdown
    missed: int = 0  # packets that the kernel dropped; not included in `packets`
    # Packets whose row is incomplete, by reason. The keys are fixed, so another thread can read the dictionary.
    unparsed: dict[str, int] = field(
        default_factory=lambda: {reason.name.lower(): 0 for reason in RejectReason if reason}
    )


class RowPublisher:
    """When the buffer is full, `enqueue_rows` blocks if `rows_per_second` is set, and otherwise drops rows."""

    def __init__(
        self,
        settings: SensorSettings,
        columns: Sequence[str],
        on_connect: Callable[[TcpEndpoints], None],
        rows_per_second: float | None,
        expects_agent: bool = False,
    ) -> None:
        self.counters = SensorCounters()
        self.heartbeat = Heartbeat()
        self.get_health: Callable[[], DeviceHealth | None] = lambda: None
        # If true, the publisher waits indefinitely for an agent that has responded before, or that it expects.
        self.can_pause = False
        self._has_seen_agent = expects_agent
        self._columns, self._rows_per_second = columns, rows_per_second
        self._stream_id = secrets.randbits(63)
        self._rows_topic = topics.format_rows_topic(settings.site, settings.name)
        self._status_topic = topics.format_status_topic(settings.site, settings.name)
        self.connection = MqttConnection(
            settings.broker,
            f"blockhfl-sensor-{self._stream_id:x}",
            on_ready=lambda: events.emit_event(events.ListeningEvent(node=settings.name)),
            will=(self._status_topic, b'{"role":"sensor","online":false}'),
            on_connect_attempt=on_connect,
            renewal_topic=topics.format_certificate_topic(settings.site, settings.name),
            on_renewal=CertificateRenewer(settings.broker.tls).install_certificate,
        )
        self.connection.add_handler(topics.format_row_ack_topic(settings.site, settings.name), self._handle_ack, qos=0)
        self._buffer = RowBuffer(is_agent_local=expects_agent)
        self._run_file = RunFile(settings.broker.tls.key.parent if settings.broker.tls else None)
        self._buffer_changed = threading.Condition()
        self._in_flight: deque[tuple[int, MQTTMessageInfo]] = deque()  # each batch's end index and message
        self._is_agent_busy = self._must_flush = self._has_stopped = False
        # Both also advance while nothing is awaited.
        self._last_response_time = self._last_storage_time = time.monotonic()
        self._next_status_time = self._next_probe_time = self._next_batch_time = 0.0
        self._stop_requested = threading.Event()
        self._thread = threading.Thread(target=self._run_publish_loop, name="publish", daemon=True)

    def __enter__(self) -> RowPublisher:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.connection.is_connected:
            self.wait_until_acknowledged(_DRAIN_TIMEOUT_SECONDS)
        self._stop_requested.set()
        self._thread.join()
        with self._buffer_changed:
            buffer, self._has_stopped = self._buffer, True
            self.counters.dropped += buffer.end_index - buffer.published_index
            self._run_file.write_counters(self._get_run_counters())
            self._run_file.close()
            if unconfirmed_count := self._count_unacknowledged_rows():
                log.warning("No agent has acknowledged the last %s rows.", f"{unconfirmed_count:,}")
        if self.connection.is_connected:
            self._publish_status(online=False).wait_for_publish(_FINAL_STATUS_TIMEOUT_SECONDS)
        self.connection.close()

    def enqueue_rows(
        self, features: FloatArray, packets: PacketRecords, annotations: Sequence[Annotation] = ()
    ) -> None:
        for chunk in split_rows(features, packets, annotations):
            with self._buffer_changed:
                while not self._buffer.append_chunk(chunk, self._has_agent()):
                    if not self._rows_per_second:
                        self.counters.dropped += len(chunk.features)
                        break
                    self._buffer_changed.wait(_POLL_INTERVAL_SECONDS)
                self._run_file.write_counters(self._get_run_counters())
                self._buffer_changed.notify_all()

    def wait_until_acknowledged(self, timeout_seconds: float | None = None) -> None:
        """Wait until an agent has acknowledged every row, or the broker has and no agent responds."""
        buffer = self._buffer

        def is_acknowledged() -> bool:
            index = buffer.stored_index if self._has_agent() else buffer.published_index
            return index == buffer.end_index

        with self._buffer_changed:
            self._must_flush, self._next_probe_time = True, 0.0
            self._buffer_changed.wait_for(is_acknowledged, timeout_seconds)
            self._must_flush = False

    def get_delivery_status(self) -> DeliveryStatus:
        with self._buffer_changed:
            counters, elapsed_seconds = self._get_run_counters(), time.monotonic() - self._last_storage_time
        return DeliveryStatus(
            **msgspec.structs.asdict(counters),
            unacknowledged_seconds=int(elapsed_seconds) if counters.unacknowledged else 0,
            previous_runs=self._run_file.previous_runs,
        )

    def _get_run_counters(self) -> RunCounters:
        return RunCounters(
            run=f"{self._stream_id:x}",
            unacknowledged=self._count_unacknowledged_rows(),
            packets_missed=self.counters.missed,
            rows_dropped=self.counters.dropped,
            has_stopped=self._has_stopped,
        )

    def _count_unacknowledged_rows(self) -> int:
        """After the stop, this excludes the unpublished rows, which count as dropped."""
        buffer = self._buffer
        return (buffer.published_index if self._has_stopped else buffer.end_index) - buffer.stored_index

    def _has_agent(self) -> bool:
        is_recent = time.monotonic() - self._last_response_time < AGENT_TIMEOUT_SECONDS
        return is_recent or (self.can_pause and self._has_seen_agent)

    def _handle_ack(self, _: str, payload: bytes) -> None:
        with suppress(WireError), self._buffer_changed:
            if (ack := decode_json(payload, RowAck, MAX_ACK_BYTES)).stream == self._stream_id:
                buffer, now = self._buffer, time.monotonic()
                if ack.stored > buffer.stored_index:
                    self._last_storage_time = now
                buffer.handle_ack(ack)
                self._record_published(buffer.stored_index)
                self._run_file.write_counters(self._get_run_counters())
                self._last_response_time, self._has_seen_agent, self._is_agent_busy = now, True, ack.busy
                self._buffer_changed.notify_all()

    def _record_published(self, end_index: int) -> None:
        self.counters.published = self._buffer.published_index = max(self._buffer.published_index, end_index)

    def _run_publish_loop(self) -> None:
        while not self._stop_requested.is_set():
            self.heartbeat.record_progress()
            if time.monotonic() >= self._next_status_time and self.connection.is_connected:
                self._next_status_time = time.monotonic() + STATUS_INTERVAL_SECONDS
                self._publish_status(online=True)
            with self._buffer_changed:
                self._update_progress(now := time.monotonic())
                first_row_index, chunks = self._buffer.next_index, self._take_batch(now)
                retained_rows = self._buffer.describe_retained_rows(self._must_flush and not chunks)
                if chunks is None and not self._in_flight:
                    pause_seconds = self._next_batch_time - now
                    self._buffer_changed.wait(
                        pause_seconds if 0 < pause_seconds < _POLL_INTERVAL_SECONDS else _POLL_INTERVAL_SECONDS
                    )
                    continue
            if chunks is None:
                self._in_flight[0][1].wait_for_publish(_POLL_INTERVAL_SECONDS)
            else:
                self._publish_batch(first_row_index, chunks, retained_rows)

    def _update_progress(self, now: float) -> None:
        while self._in_flight and self._in_flight[0][1].is_published():
            self._record_published(self._in_flight.popleft()[0])
        if self._buffer.stored_index == self._buffer.end_index:
            self._last_response_time = self._last_storage_time = now
        elif not self.connection.is_connected and (self._has_seen_agent or self._has_agent()):
            # Not for an agent that never acknowledges: the rows that it has received must stay evictable.
            self._last_response_time = now
        self._buffer_changed.notify_all()

    def _take_batch(self, now: float) -> list[RowChunk] | None:
        """Return the chunks to publish, an empty list for a probe, or None if nothing is due."""
        buffer = self._buffer
        if not self.connection.is_connected or len(self._in_flight) >= MAX_MESSAGES_IN_FLIGHT:
            return None
        is_paused = now < self._next_batch_time or (self.can_pause and self._is_agent_busy)
        # Only a full batch follows an unacknowledged one, so that batches grow with the load.
        min_rows = MAX_BATCH_ROWS if self._in_flight else 1
        start_index = buffer.next_index
        if not is_paused and (chunks := buffer.take_batch(self._has_agent(), min_rows)):
            if self._rows_per_second:
                self._next_batch_time = now + (buffer.next_index - start_index) / self._rows_per_second
            self._next_probe_time = now if self._must_flush else now + PROBE_INTERVAL_SECONDS
            return chunks
        if now < self._next_probe_time or self._in_flight or buffer.stored_index == buffer.sent_index:
            return None
        self._next_probe_time = now + PROBE_INTERVAL_SECONDS
        return []

    def _publish_batch(self, first_row_index: int, chunks: list[RowChunk], retained_rows: batch.RetainedRows) -> None:
        features, packets, annotations = (
            concatenate_chunks(chunks)
            if chunks
            else RowChunk(np.empty((0, len(self._columns)), np.float32), np.empty(0, PACKET_DTYPE), [])
        )
        payload = batch.encode_batch(
            self._stream_id, first_row_index, self._columns, features, packets, annotations, retained_rows
        )
        message_info = self.connection.enqueue_message(self._rows_topic, payload)
        self._in_flight.append((first_row_index + len(features), message_info))

    def _publish_status(self, online: bool) -> MQTTMessageInfo:
        status = StatusMessage(
            online,
            "sensor",
            PROTOCOL_VERSION,
            health=self.get_health(),
            delivery=self.get_delivery_status(),
            **asdict(self.counters),
        )
        return self.connection.enqueue_message(self._status_topic, encode_status(status), retain=True)
