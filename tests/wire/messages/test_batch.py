import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_agent.detection.column_mapper import ColumnMapper
from edge_agent.detection.row_queue import MAX_QUEUED_BYTES, RowQueue
from tests.support.fixtures import SCHEMA
from wire.errors import WireError
from wire.messages import batch
from wire.messages.annotations import Annotation, AnnotationKind

VALUES = np.float32([[1, 2, 3], [4, 5, 6]])


def decode_features(payload):
    mapper, message = ColumnMapper(SCHEMA), batch.decode_rows(payload)
    if isinstance(message, batch.BatchMessage):
        return mapper.select_features(message.columns, message.values).tolist()
    return [mapper.convert_json_row(message)]


def test_columns_match_by_name():
    values = np.float32([[3, 9, 1, 2]])
    assert decode_features(batch.encode_batch(1, 0, ["RATE", "other", "size", "flags"], values)) == [[1, 2, 3]]
    assert decode_features(b'{"Rate": 3, "other": ["text"], "flags": "0x10", "size": null}') == [[0, 16, 3]]


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        (batch.encode_batch(1, 0, ["size"], VALUES[:, :1]), "columns that the model reads: flags, rate"),
        (b"BHF1" + msgspec.msgpack.encode([1, 0, SCHEMA.feature_names, bytes(16)]), "integer number of rows"),
        (b'{"size": "large"}', "'size' is not a number"),
        (b'{"temperature": 21}', "none of the model's features"),
        (b"[" * 100_000, "JSON object"),
        (b" " * (batch.MAX_JSON_BYTES + 1), "is over"),
    ],
    ids=range(6),
)
def test_malformed_message_error_names_the_cause(payload, cause):
    with pytest.raises(WireError, match=cause):
        decode_features(payload)


@given(st.integers(0, 55), st.binary(max_size=4), st.integers(0, 70))
def test_corrupt_batch_decodes_or_raises_wire_error(offset, replacement, length):
    payload = batch.encode_batch(1, 0, SCHEMA.feature_names, VALUES)
    try:
        rows = decode_features((payload[:offset] + replacement + payload[offset + len(replacement) :])[:length])
    except WireError:
        return
    assert all(len(row) == 3 for row in rows)


def test_a_batch_delivered_twice_is_scored_once_and_a_gap_is_counted():
    row_queue = RowQueue()
    for stream, first_row_index in [(1, 0), (1, 2), (1, 0), (1, 2), (2, 0), (1, 9)]:
        row_queue.put("sensor", batch.encode_batch(stream, first_row_index, SCHEMA.feature_names, VALUES))
    assert [(message.stream, message.first) for _, message, _ in row_queue.drain_messages()] == [
        (1, 0),
        (1, 2),
        (2, 0),
        (1, 9),
    ]
    assert (row_queue.counters.repeated, row_queue.counters.lost) == (4, 5)


def test_full_queue_counts_dropped_rows():
    row_queue, rows = RowQueue(), np.zeros((100_000, 3), np.float32)
    for batch_index in range(40):
        row_queue.put("sensor", batch.encode_batch(1, batch_index * len(rows), SCHEMA.feature_names, rows))
    queued_row_count = sum(len(message.values) for _, message, _ in row_queue.drain_messages())
    assert queued_row_count * 12 <= MAX_QUEUED_BYTES
    assert queued_row_count + row_queue.counters.dropped == 40 * len(rows)


def test_a_batch_of_another_format_version_is_named_in_the_log(caplog):
    row_queue = RowQueue()
    row_queue.put("door", b"BHF2" + batch.encode_batch(1, 0, SCHEMA.feature_names, VALUES)[4:])
    assert "from 'door': the batch has format 'BHF2', and this agent reads 'BHF1'. Run one" in caplog.text
    assert (row_queue.counters.malformed, row_queue.drain_messages()) == (1, [])


def test_annotations_round_trip_and_must_refer_to_a_row():
    annotation = Annotation(len(VALUES) - 1, AnnotationKind.DNS_NAME, "example.org")
    payload = batch.encode_batch(1, 0, SCHEMA.feature_names, VALUES, None, [annotation])
    assert batch.decode_rows(payload).annotations == (annotation,)
    with pytest.raises(WireError, match="not in the batch"):
        batch.decode_rows(batch.encode_batch(1, 0, SCHEMA.feature_names, VALUES[:-1], None, [annotation]))
