"""The bounded queue of rows that wait to be scored. It orders each stream, omits duplicates, and counts losses."""

import logging
import threading
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from edge_agent.detection.row_stream import RowStream
from wire.errors import WireError
from wire.messages import batch
from wire.messages.acknowledgements import RowAck
from wire.messages.batch import BatchMessage, JsonRow, RetainedRows

log = logging.getLogger(__name__)

MAX_QUEUED_BYTES = 32 << 20
MAX_HELD_BYTES = 32 << 20  # of batches that wait for a gap to be filled
GAP_TIMEOUT_SECONDS = 20
MAX_STREAMS = 4096
MAX_SAVED_STREAMS_PER_SENSOR = 8
# A decoded message costs about this much besides its payload.
_OVERHEAD_BYTES = 1024


@dataclass
class RowQueueCounters:
    scored: int = 0  # rows
    dropped: int = 0  # rows that arrived while the queue was full, were in it at shutdown, or failed to be scored
    lost: int = 0  # rows missing from a sensor's sequence
    repeated: int = 0  # rows that arrived a second time
    malformed: int = 0  # messages


class QueuedMessage(NamedTuple):
    sensor: str
    message: BatchMessage | JsonRow
    is_replay: bool = False  # The restored incidents include its rows, but the baseline may not have checked them.


class StreamPosition(NamedTuple):
    sensor: str
    stream_id: int
    row_index: int


class RowQueue:
    """Thread-safe. `positions` are from the agent's checkpoint."""

    def __init__(self, positions: Iterable[StreamPosition] = ()) -> None:
        self.counters = RowQueueCounters()
        # False if an earlier run left no checkpoint, so that the rows before a stream's first batch are not lost.
        self.knows_positions = True
        self.is_flush_requested = False
        self._messages: list[QueuedMessage] = []
        self._queued_bytes = self._held_bytes = 0
        self._unretained_row_count = 0  # queued rows that no sensor can send again
        self._lock = threading.Lock()
        self._canary_sensors: set[str] = set()  # that have a canary in the queue
        self._streams = OrderedDict(
            ((sensor, stream_id), RowStream(sensor, stream_id, restored_index=row_index))
            for sensor, stream_id, row_index in positions
        )
        self._unsettled_streams: set[RowStream] = set()  # retained streams only

    def __len__(self) -> int:
        return len(self._messages)

    def put(self, sensor: str, payload: bytes) -> None:
        try:
            message = batch.decode_rows(payload)
            position = batch.get_position(message)
        except WireError as error:
            self.record_malformed(sensor, error)
            return
        size = len(payload) + _OVERHEAD_BYTES
        with self._lock:
            if isinstance(message, BatchMessage) and message.canary and not message.cells:
                # One for each sensor, so that canaries do not displace the rows that wait for a model.
                if sensor not in self._canary_sensors and self._queued_bytes + size <= MAX_QUEUED_BYTES:
                    self._canary_sensors.add(sensor)
                    self._append_unretained(QueuedMessage(sensor, message), size)
            elif position is None:
                self._append_unretained(QueuedMessage(sensor, message), size)
            elif isinstance(message, BatchMessage) and message.retained:
                self._put_retained(sensor, message, message.retained, size)
            else:
                self._put_unretained(sensor, message, *position, size)

    def drain_messages(self) -> list[QueuedMessage]:
        """Remove and return all queued messages, so that single rows are scored together under load."""
        with self._lock:
            messages, self._messages, self._queued_bytes, self._unretained_row_count = self._messages, [], 0, 0
            self._canary_sensors.clear()
            for stream in self._unsettled_streams:
                stream.scored_index = stream.next_index
                self._release_batches(stream)
        return messages

    def discard_messages(self) -> None:
        """Empty the queue at shutdown, and count the rows that no sensor retains."""
        with self._lock:
            self.counters.dropped += self._unretained_row_count
            self._messages, self._unretained_row_count = [], 0

    def record_dropped(self, row_count: int) -> None:
        with self._lock:
            self.counters.dropped += row_count

    def record_malformed(self, sensor: str, error: WireError) -> None:
        with self._lock:
            self.counters.malformed += 1
            # At 1, 2, 4, 8 and so on, so that a broken sensor cannot fill the log.
            if self.counters.malformed.bit_count() == 1:
                log.warning("Malformed message %d, from %r: %s", self.counters.malformed, sensor[:80], error)

    def get_scored_indices(self) -> dict[RowStream, int]:
        with self._lock:
            return {stream: stream.scored_index for stream in self._unsettled_streams}

    def mark_stored(self, indices: Mapping[RowStream, int]) -> None:
        with self._lock:
            for stream, index in indices.items():
                stream.stored_index = max(stream.stored_index, index)

    def collect_due_acks(self, now: float, is_busy: bool = False) -> list[tuple[str, RowAck]]:
        """Return the sensor and the acknowledgement of each stream for which one is due."""
        if not self._unsettled_streams:
            return []
        with self._lock:
            acks = [
                (stream.sensor, ack)
                for stream in self._unsettled_streams
                if (ack := stream.build_due_ack(now, self._has_capacity, is_busy))
            ]
            self._unsettled_streams = {stream for stream in self._unsettled_streams if not stream.is_settled}
        return acks

    def expire_gaps(self, elapsed_seconds: float) -> None:
        """Add `elapsed_seconds` to the age of each gap, and skip those that are older than GAP_TIMEOUT_SECONDS."""
        with self._lock:
            for stream in self._unsettled_streams:
                if stream.has_gap and self._has_capacity:
                    stream.gap_seconds += elapsed_seconds
                    if stream.gap_seconds > GAP_TIMEOUT_SECONDS:
                        stream.abandon_gap()
                        self._release_batches(stream)

    def count_losses(self) -> tuple[int, int]:
        """Return the dropped and the lost rows, as a crash would leave them."""
        with self._lock:
            return self.counters.dropped + self._unretained_row_count, self.counters.lost

    def list_positions(self, include_retained: bool = True) -> list[StreamPosition]:
        """Return the positions of each sensor's latest streams, oldest first."""
        stream_counts, positions = Counter[str](), []
        with self._lock:
            for stream in reversed(self._streams.values()):
                stream_counts[stream.sensor] += 1
                is_included = include_retained or not stream.is_retained
                if is_included and stream_counts[stream.sensor] <= MAX_SAVED_STREAMS_PER_SENSOR:
                    positions.append(StreamPosition(stream.sensor, stream.id, stream.checkpoint_index))
        return positions[::-1]

    @property
    def _has_capacity(self) -> bool:
        return self._queued_bytes < MAX_QUEUED_BYTES

    def _get_stream(self, sensor: str, stream_id: int, oldest_index: int) -> RowStream:
        if (stream := self._streams.get(key := (sensor, stream_id))) is None:
            stream = self._streams[key] = RowStream(sensor, stream_id)
            stream.acknowledged_index = 0 if self.knows_positions else oldest_index
            if len(self._streams) > MAX_STREAMS:
                _, evicted = self._streams.popitem(last=False)
                self._unsettled_streams.discard(evicted)
                self._held_bytes -= sum(held.size for held in evicted.held_batches)
        self._streams.move_to_end(key)
        return stream

    def _put_unretained(
        self, sensor: str, message: BatchMessage | JsonRow, stream_id: int, first: int, size: int
    ) -> None:
        """MQTT delivers in order, so a message before the stream's position is a duplicate, and a gap is a loss."""
        stream, row_count = self._get_stream(sensor, stream_id, first), batch.count_rows(message)
        if first < max(stream.next_index, stream.restored_index):
            self.counters.repeated += row_count
            return
        stream.oldest_index = first
        self.counters.lost += stream.skip_missing_rows()
        stream.advance_to(first + row_count)
        self._append_unretained(QueuedMessage(sensor, message), size)

    def _append_unretained(self, item: QueuedMessage, size: int) -> None:
        if self._queued_bytes + size > MAX_QUEUED_BYTES:
            self.counters.dropped += batch.count_rows(item.message)
        else:
            self._messages.append(item)
            self._queued_bytes += size
            self._unretained_row_count += batch.count_rows(item.message)

    def _put_retained(self, sensor: str, message: BatchMessage, retained_rows: RetainedRows, size: int) -> None:
        """A batch for which there is no space is not counted, because the sensor sends it again."""
        stream, row_count = self._get_stream(sensor, message.stream, retained_rows.oldest), len(message.values)
        stream.is_retained = True
        stream.record_arrival(message.first, row_count, retained_rows)
        self.is_flush_requested |= retained_rows.flush
        self._unsettled_streams.add(stream)
        self._release_batches(stream)
        is_next = message.first <= stream.next_index and self._has_capacity
        if row_count and (is_next or self._held_bytes + size <= MAX_HELD_BYTES):
            stream.hold_batch(message, size)
            self._held_bytes += size
            self._release_batches(stream)

    def _release_batches(self, stream: RowStream) -> None:
        """Move the batches that are next in `stream` to the queue."""
        while True:
            self.counters.lost += stream.skip_missing_rows()
            if not (self._has_capacity and (held := stream.pop_next_batch())):
                return
            self._held_bytes -= held.size
            message, end_index = held.message, held.first + len(held.message.values)
            start_index = min(stream.next_index, end_index)
            replay_end_index = min(max(start_index, stream.restored_index), end_index)
            self.counters.repeated += replay_end_index - held.first
            for start, end, is_replay in ((start_index, replay_end_index, True), (replay_end_index, end_index, False)):
                if start < end:
                    self._messages.append(QueuedMessage(stream.sensor, message.select_range(start, end), is_replay))
            if start_index < end_index:
                self._queued_bytes += held.size
            stream.advance_to(end_index)
