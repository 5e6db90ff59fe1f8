"""A sensor's rows, from their extraction until an agent acknowledges them. It has no clock, lock or I/O."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from models.arrays import FloatArray
from wire.messages.acknowledgements import RowAck
from wire.messages.annotations import Annotation
from wire.messages.batch import RetainedRows
from wire.messages.packets import PacketRecords

MAX_BATCH_ROWS = 2048
MAX_BUFFER_BYTES = 32 << 20
MAX_UNSCORED_ROWS = 4 * MAX_BATCH_ROWS  # the window, while an agent responds
# Approximate memory of a chunk, excluding its rows.
_CHUNK_OVERHEAD_BYTES = 512
_ANNOTATION_OVERHEAD_BYTES = 128


class RowChunk(NamedTuple):
    features: FloatArray
    packets: PacketRecords
    annotations: list[Annotation]

    @property
    def estimated_bytes(self) -> int:
        text_bytes = sum(len(annotation.text) + _ANNOTATION_OVERHEAD_BYTES for annotation in self.annotations)
        return self.features.nbytes + self.packets.nbytes + text_bytes + _CHUNK_OVERHEAD_BYTES


class _BufferedChunk(NamedTuple):
    start_index: int
    end_index: int
    rows: RowChunk


class RowBuffer:
    """Each index is a position in the sensor's stream, and covers all the rows before it."""

    def __init__(self, is_agent_local: bool = False) -> None:
        # An agent in the same process has no outage to bridge.
        self._max_bytes = MAX_BUFFER_BYTES // 2 if is_agent_local else MAX_BUFFER_BYTES
        self.end_index = 0
        self.sent_index = 0  # It does not decrease when rows are sent again.
        self.published_index = 0  # acknowledged by the broker
        self.scored_index = 0
        self.stored_index = 0
        self._sent: deque[_BufferedChunk] = deque()
        self._unsent: deque[_BufferedChunk] = deque()
        self._buffered_bytes = 0

    @property
    def next_index(self) -> int:
        """The first row of the next batch."""
        return self._unsent[0].start_index if self._unsent else self.end_index

    def append_chunk(self, rows: RowChunk, has_agent: bool) -> bool:
        """Add `rows`, and return True, unless the buffer is full.

        A full buffer evicts the rows that an agent has scored. Without `has_agent`, it also evicts those that the
        broker has, whose queue may still deliver them. An agent counts the evicted rows that it never receives.
        """
        evictable_index = self.scored_index if has_agent else max(self.scored_index, self.published_index)
        while self._buffered_bytes >= self._max_bytes:
            if not self._release_oldest_chunk(evictable_index):
                return False
        start_index, self.end_index = self.end_index, self.end_index + len(rows.features)
        self._unsent.append(_BufferedChunk(start_index, self.end_index, rows))
        self._buffered_bytes += rows.estimated_bytes
        return True

    def take_batch(self, has_agent: bool, min_rows: int = 1) -> list[RowChunk]:
        """Return the chunks from `next_index`, or none if the window is full or fewer than `min_rows` rows wait."""
        start_index = self.next_index
        if self.end_index - start_index < min_rows:
            return []
        if has_agent and start_index - self.scored_index >= MAX_UNSCORED_ROWS:
            return []
        chunks = []
        while self._unsent and self._unsent[0].end_index - start_index <= MAX_BATCH_ROWS:
            self._sent.append(chunk := self._unsent.popleft())
            chunks.append(chunk.rows)
        self.sent_index = max(self.sent_index, self.next_index)
        return chunks

    def describe_retained_rows(self, must_flush: bool = False) -> RetainedRows:
        return RetainedRows(self._sent[0].start_index if self._sent else self.next_index, self.stored_index, must_flush)

    def handle_ack(self, ack: RowAck) -> None:
        if max(ack.scored, ack.stored) > self.sent_index:
            return
        self.stored_index = max(self.stored_index, ack.stored)
        while self._release_oldest_chunk(self.stored_index):
            pass
        if ack.resend is None:
            self.scored_index = max(self.scored_index, ack.scored, self.stored_index)
            while self._unsent and self._unsent[0].end_index <= ack.scored:
                self._sent.append(self._unsent.popleft())
            return
        while self._sent and self._sent[-1].end_index > ack.resend:
            self._unsent.appendleft(self._sent.pop())
        # A restarted agent has scored less than before. The window must reach the rows that can be sent again.
        self.scored_index = max(ack.scored, self.describe_retained_rows().oldest)

    def _release_oldest_chunk(self, max_end_index: int) -> bool:
        chunks = self._sent or self._unsent
        if not chunks or chunks[0].end_index > max_end_index:
            return False
        self._buffered_bytes -= chunks.popleft().rows.estimated_bytes
        return True


def split_rows(features: FloatArray, packets: PacketRecords, annotations: Sequence[Annotation]) -> Iterator[RowChunk]:
    """Yield chunks of at most MAX_BATCH_ROWS. They are copies, so that none keeps a larger block alive."""
    for start in range(0, len(features), MAX_BATCH_ROWS):
        end = start + MAX_BATCH_ROWS
        chunk_annotations = [
            Annotation(item.row - start, item.kind, item.text) for item in annotations if start <= item.row < end
        ]
        yield RowChunk(features[start:end].copy(), packets[start:end].copy(), chunk_annotations)


def concatenate_chunks(chunks: list[RowChunk]) -> RowChunk:
    if len(chunks) == 1:
        return chunks[0]
    annotations: list[Annotation] = []
    first_row = 0
    for chunk in chunks:
        annotations += (Annotation(first_row + item.row, item.kind, item.text) for item in chunk.annotations)
        first_row += len(chunk.features)
    features = np.concatenate([chunk.features for chunk in chunks])
    return RowChunk(features, np.concatenate([chunk.packets for chunk in chunks]), annotations)
