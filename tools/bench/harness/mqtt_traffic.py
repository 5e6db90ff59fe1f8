"""Generates rows, and encodes them as a sensor does."""

import io
import secrets
import time
from collections.abc import Iterable, Iterator
from itertools import count, cycle, islice

import msgspec
import numpy as np

from edge_agent.alerts.row_weights import MIN_INCIDENT_ROWS
from edge_agent.row_batch import RowBatch
from edge_agent.sensor.extractor import FEATURE_NAMES, read_capture
from models import starter
from tools.traffic import ATTACKER_ADDRESS, BASIC_ATTACKS, PLC_ADDRESS, Capture, attack, site
from wire.messages import batch

ROWS_PER_CAPTURE = 4096


def generate_benign_rows() -> RowBatch:
    return _concatenate_captures(site(seed) for seed in count(1000))


def generate_attack_rows() -> RowBatch:
    """Return rows of every attack type, including the victims' responses."""
    return _concatenate_captures(attack(name, seed=1000) for name in BASIC_ATTACKS)


def _concatenate_captures(captures: Iterable[Capture]) -> RowBatch:
    """Return the last rows of each capture, with timestamps 1 microsecond apart."""
    rows = RowBatch.from_batches(
        [_extract_last_rows(capture, ROWS_PER_CAPTURE) for capture in islice(captures, len(BASIC_ATTACKS))]
    )
    rows.packets["time"] = time.time_ns() + 1000 * np.arange(len(rows))
    return rows


def _extract_last_rows(capture: Capture, max_count: int) -> RowBatch:
    blocks = read_capture(io.BytesIO(capture.to_bytes()))
    rows = RowBatch.from_batches([RowBatch(FEATURE_NAMES, block.features, block.packets) for block in blocks])
    return rows.select_rows(np.arange(len(rows))[-max_count:])


def encode_batches(rows: RowBatch, batch_rows: int) -> Iterator[bytes]:
    """Return an infinite stream of batches with a new stream id, all sensor columns and the packet records."""
    stream_id = secrets.randbits(63)
    batches = [
        rows.select_rows(np.arange(start, start + batch_rows) % len(rows)) for start in range(0, len(rows), batch_rows)
    ]
    return (
        batch.encode_batch(stream_id, index * batch_rows, batch_slice.columns, batch_slice.values, batch_slice.packets)
        for index, batch_slice in enumerate(cycle(batches))
    )


def encode_json_rows(rows: RowBatch) -> Iterator[bytes]:
    """Return an infinite cycle of shuffled JSON rows, with the starter model's nonzero numeric features."""
    names = [feature.name for feature in starter.load_model().schema.features if feature.kind != "text"]
    values = np.random.default_rng(0).permutation(rows.values[:, [FEATURE_NAMES.index(name) for name in names]])
    json_rows = (
        {name: value for name, value in zip(names, row.tolist(), strict=True) if value} or {names[0]: 0}
        for row in values
    )
    return cycle(map(msgspec.json.encode, json_rows))


def generate_probe_rows() -> RowBatch:
    """Return the minimum number of SYN flood rows that raises an alert."""
    return _extract_last_rows(
        attack("syn_flood", ATTACKER_ADDRESS, PLC_ADDRESS, seconds=5).filter_by_label("DDoS"), MIN_INCIDENT_ROWS
    )
