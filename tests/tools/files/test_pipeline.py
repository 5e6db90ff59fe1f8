import threading
from pathlib import Path

import numpy as np
import pytest

from models.errors import DataError
from models.tables import TableChunk
from tools.files.pipeline import map_in_background


def make_chunk(index):
    return TableChunk(Path("rows.csv"), index, np.float32([[index]]), None)


def test_the_next_chunk_is_read_while_one_is_scored():
    read_ahead_event = threading.Event()

    def generate_chunks():
        yield make_chunk(0)
        read_ahead_event.set()

    assert [was_set for _, was_set in map_in_background(generate_chunks(), lambda _: read_ahead_event.wait(30))] == [
        True
    ]


def test_chunks_before_a_read_error_are_processed_in_order():
    def generate_chunks():
        yield from map(make_chunk, range(4))
        raise DataError("a bad row")

    results = []
    with pytest.raises(DataError, match="a bad row"):
        for result_chunk, score in map_in_background(generate_chunks(), lambda chunk: chunk.x.sum()):
            results.append((result_chunk.first_row_index, score))
    assert results == [(0, 0), (1, 1), (2, 2), (3, 3)]


def test_no_result_is_yielded_after_the_function_raises():
    def fail_on_second_chunk(chunk):
        if chunk == 1:
            raise DataError("bad")

    yielded_chunks = []
    with pytest.raises(DataError, match="bad"):
        for chunk, _ in map_in_background(range(4), fail_on_second_chunk):
            yielded_chunks.append(chunk)
    assert yielded_chunks == [0]
