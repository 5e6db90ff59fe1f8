"""A sensor's row buffer and an agent's row queue, joined in memory."""

import json
import random

import numpy as np
import pytest

from edge_agent.detection import row_queue
from edge_agent.detection.row_queue import RowQueue
from edge_agent.sensor import row_buffer
from edge_agent.sensor.row_buffer import RowBuffer, RowChunk, concatenate_chunks
from wire.messages import batch
from wire.messages.annotations import Annotation, AnnotationKind
from wire.messages.batch import RetainedRows
from wire.messages.packets import PACKET_DTYPE

STREAM_ID = 7


def make_chunk(first, row_count):
    """Each row's only cell is its index in the stream, and so is the text of its annotation."""
    annotations = [Annotation(row, AnnotationKind.DNS_NAME, str(first + row)) for row in range(row_count)]
    values = np.arange(first, first + row_count, dtype=np.float32)[:, None]
    return RowChunk(values, np.zeros(row_count, PACKET_DTYPE), annotations)


def encode_rows(first, row_count, retained=None):
    return batch.encode_batch(STREAM_ID, first, ["index"], *make_chunk(first, row_count), retained)


def drain_row_indices(queue):
    indices = []
    for _, message, is_replay in queue.drain_messages():
        assert [int(item.text) for item in message.annotations] == message.values[:, 0].tolist()
        assert [item.row for item in message.annotations] == list(range(len(message.packets)))
        indices += [] if is_replay else message.values[:, 0].tolist()
    return indices


class LossyLink:
    """Drops, repeats and reorders messages in both directions, and crashes the agent."""

    def __init__(self, seed):
        self.rng, self.buffer, self.queue = random.Random(seed), RowBuffer(), RowQueue()
        self.payloads, self.acks, self.now = [], [], 0.0
        self.scored, self.positions = [], []
        self.saved_row_count = self.saved_lost_count = self.earlier_lost_count = 0

    def run_step(self, fault_rate, has_agent=True):
        self.now += 0.3
        first, chunks = self.buffer.next_index, self.buffer.take_batch(has_agent)
        rows = concatenate_chunks(chunks) if chunks else make_chunk(0, 0)
        retained = self.buffer.describe_retained_rows()
        self.payloads.append(batch.encode_batch(STREAM_ID, first, ["index"], *rows, retained))
        self.buffer.published_index = self.buffer.sent_index
        for payload in self._transmit(self.payloads, fault_rate):
            self.queue.put("door", payload)
        self.scored += drain_row_indices(self.queue)
        if self.rng.random() >= 2 * fault_rate:
            self.positions, self.saved_row_count = self.queue.list_positions(), len(self.scored)
            self.saved_lost_count = self.earlier_lost_count + self.queue.counters.lost
            self.queue.mark_stored(self.queue.get_scored_indices())
        self.acks += (ack for _, ack in self.queue.collect_due_acks(self.now))
        for ack in self._transmit(self.acks, fault_rate):
            self.buffer.handle_ack(ack)
        if self.rng.random() < fault_rate / 4:
            self.queue, self.earlier_lost_count = RowQueue(self.positions), self.saved_lost_count
            del self.scored[self.saved_row_count :]

    def run_stream(self, has_agent):
        for _ in range(100):
            self.buffer.append_chunk(make_chunk(self.buffer.end_index, self.rng.randint(1, 5)), has_agent)
            self.run_step(0.35, has_agent)
        for _ in range(50):
            self.run_step(0)
        assert self.buffer.stored_index == self.buffer.end_index

    def _transmit(self, messages, fault_rate):
        outgoing = messages[:]
        messages[:] = [message for message in outgoing if self.rng.random() < fault_rate]
        return [message for message in outgoing if self.rng.random() >= fault_rate]


@pytest.mark.parametrize("seed", range(20))
def test_each_retained_row_is_scored_once_and_in_order(seed, monkeypatch):
    monkeypatch.setattr(row_buffer, "MAX_BATCH_ROWS", 12)
    monkeypatch.setattr(row_buffer, "MAX_UNSCORED_ROWS", 30)
    link = LossyLink(seed)
    link.run_stream(has_agent=True)
    assert link.scored == list(range(link.buffer.end_index))
    assert link.saved_lost_count == 0


@pytest.mark.parametrize("seed", range(20))
def test_each_evicted_row_is_scored_or_counted(seed, monkeypatch):
    monkeypatch.setattr(row_buffer, "MAX_BUFFER_BYTES", 3000)
    link = LossyLink(seed)
    link.run_stream(has_agent=False)
    assert link.scored == sorted(set(link.scored))
    assert 0 < link.saved_lost_count == link.buffer.end_index - len(link.scored)


def test_full_buffer_keeps_the_rows_that_a_responding_agent_has_not_scored(monkeypatch):
    monkeypatch.setattr(row_buffer, "MAX_BUFFER_BYTES", 1)
    buffer = RowBuffer()
    assert buffer.append_chunk(make_chunk(0, 3), has_agent=True)
    buffer.take_batch(has_agent=True)
    assert not buffer.append_chunk(make_chunk(3, 1), has_agent=False)
    buffer.published_index = 3
    assert not buffer.append_chunk(make_chunk(3, 1), has_agent=True)
    assert buffer.append_chunk(make_chunk(3, 1), has_agent=False)


def test_gap_that_the_sensor_never_fills_is_skipped_and_counted():
    queue = RowQueue()
    queue.put("door", encode_rows(5, 2, RetainedRows(0, 0)))
    assert [ack.resend for _, ack in queue.collect_due_acks(0)] == [0]
    queue.expire_gaps(row_queue.GAP_TIMEOUT_SECONDS - 1)
    assert drain_row_indices(queue) == []
    queue.expire_gaps(2)
    assert (drain_row_indices(queue), queue.counters.lost) == ([5, 6], 5)


@pytest.mark.parametrize(("knows_positions", "expected_lost_count"), [(True, 5), (False, 0)])
def test_rows_before_the_first_connection_are_counted(knows_positions, expected_lost_count):
    queue = RowQueue()
    queue.knows_positions = knows_positions
    queue.put("door", encode_rows(5, 2))
    assert (drain_row_indices(queue), queue.counters.lost) == ([5, 6], expected_lost_count)


def test_rows_that_another_agent_has_acknowledged_are_not_lost():
    queue = RowQueue()
    queue.put("door", encode_rows(5, 2, RetainedRows(5, 5)))
    assert (drain_row_indices(queue), queue.counters.lost) == ([5, 6], 0)


def test_gap_in_numbered_json_rows_is_counted_across_a_restart():
    def put_row(queue, index):
        queue.put("door", json.dumps({"size": 1, "blockhfl.stream": 9, "blockhfl.row": index}).encode())

    put_row(first_queue := RowQueue(), 0)
    queue = RowQueue(first_queue.list_positions())
    for index in (0, 4, "5"):
        put_row(queue, index)
    assert (len(queue), queue.counters.repeated, queue.counters.lost, queue.counters.malformed) == (1, 1, 3, 1)


def test_only_unretained_rows_are_counted_as_dropped_at_shutdown():
    queue = RowQueue()
    queue.put("door", encode_rows(0, 2))
    queue.put("yard", encode_rows(0, 5, RetainedRows(0, 0)))
    assert queue.count_losses() == (2, 0)
    queue.discard_messages()
    assert queue.counters.dropped == 2
    assert [position.row_index for position in queue.list_positions()] == [2, 0]
