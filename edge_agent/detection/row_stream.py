"""Puts the messages of one run of a sensor in sequence. It has no clock, lock or I/O."""

import heapq
import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

from wire.messages.acknowledgements import RowAck
from wire.messages.batch import BatchMessage, RetainedRows

RESEND_INTERVAL_SECONDS = 1.0
ACK_INTERVAL_SECONDS = 0.25
ACK_ROW_COUNT = 2048  # This many scored rows are acknowledged at once, to keep the sensor's window open.

_arrival_numbers = itertools.count()


class HeldBatch(NamedTuple):
    first: int
    arrival_number: int
    message: BatchMessage
    size: int


@dataclass(eq=False)
class RowStream:
    """Each index is a position in the stream, and covers all the rows before it."""

    sensor: str
    id: int
    is_retained: bool = False  # whether the sensor retains its rows, and so can send them again
    restored_index: int = 0  # The checkpoint from which the agent started includes these rows.
    next_index: int = 0  # queued or skipped
    scored_index: int = 0
    stored_index: int = 0
    announced_index: int = 0  # known to have been sent
    oldest_index: int = 0  # The sensor cannot send these again.
    acknowledged_index: int = 0  # by any agent, so these are not lost
    held_batches: list[HeldBatch] = field(default_factory=list)  # a heap of those behind a gap or a full queue
    gap_seconds: float = 0.0  # since the last progress
    _has_arrivals: bool = False
    _last_ack: RowAck | None = None
    _next_ack_time: float = 0.0
    _next_resend_time: float = 0.0
    _resend_index: int = -1

    @property
    def has_gap(self) -> bool:
        return self.next_index < (self.held_batches[0].first if self.held_batches else self.announced_index)

    @property
    def is_settled(self) -> bool:
        """Whether all the rows are acknowledged, and the sensor has been told."""
        is_reported = self._last_ack is not None and self._last_ack.stored == self.stored_index
        return is_reported and not self._has_arrivals and self.stored_index >= self.announced_index

    @property
    def checkpoint_index(self) -> int:
        """The queued rows of a sensor that does not retain them are counted as dropped in a checkpoint."""
        return max(self.restored_index, self.scored_index if self.is_retained else self.next_index)

    def record_arrival(self, first: int, row_count: int, retained_rows: RetainedRows) -> None:
        self.announced_index = max(self.announced_index, first + row_count)
        self.oldest_index = max(self.oldest_index, min(retained_rows.oldest, first))
        self.acknowledged_index = max(self.acknowledged_index, retained_rows.acknowledged)
        self._has_arrivals = True

    def hold_batch(self, message: BatchMessage, size: int) -> None:
        heapq.heappush(self.held_batches, HeldBatch(message.first, next(_arrival_numbers), message, size))

    def skip_missing_rows(self) -> int:
        """Advance past the rows that can no longer arrive, and return how many of them were never scored."""
        end_index = min(self.oldest_index, self.held_batches[0].first) if self.held_batches else self.oldest_index
        if end_index <= self.next_index:
            return 0
        lost_count = end_index - max(self.next_index, self.acknowledged_index, self.restored_index)
        if self.scored_index == self.next_index:
            self.scored_index = end_index
        self.advance_to(end_index)
        return max(0, lost_count)

    def pop_next_batch(self) -> HeldBatch | None:
        """Remove and return a held batch that no gap precedes. It may overlap the rows before `next_index`."""
        has_next = self.held_batches and self.held_batches[0].first <= self.next_index
        return heapq.heappop(self.held_batches) if has_next else None

    def advance_to(self, index: int) -> None:
        if index > self.next_index:
            self.next_index, self.gap_seconds = index, 0.0

    def abandon_gap(self) -> None:
        """Stop requesting the missing rows. If no batch follows them, the sensor may announce them again."""
        if self.held_batches:
            self.oldest_index = self.held_batches[0].first
        else:
            self.announced_index, self.gap_seconds = self.next_index, 0.0

    def build_due_ack(self, now: float, can_receive: bool, is_busy: bool) -> RowAck | None:
        resend_index = self._get_resend_index(now) if can_receive else None
        ack, previous = RowAck(self.id, self.scored_index, self.stored_index, resend_index, is_busy), self._last_ack
        is_urgent = (
            previous is None
            or resend_index is not None
            or ack.scored - previous.scored >= ACK_ROW_COUNT
            or ack.busy != previous.busy
        )
        if not (is_urgent or (now >= self._next_ack_time and (self._has_arrivals or ack != previous))):
            return None
        self._last_ack, self._has_arrivals, self._next_ack_time = ack, False, now + ACK_INTERVAL_SECONDS
        return ack

    def _get_resend_index(self, now: float) -> int | None:
        """Request a new gap at once, and repeat the request only while the missing rows do not arrive."""
        if not self.has_gap:
            return None
        is_filling = now < self._next_resend_time
        if is_filling and self._resend_index == self.next_index:
            return None
        self._resend_index, self._next_resend_time = self.next_index, now + RESEND_INTERVAL_SECONDS
        return None if is_filling else self.next_index
