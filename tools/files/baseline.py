"""Learning of a baseline from files."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from edge_agent.baseline.learner import ConversationBaseline
from edge_agent.detection.detector import Detector
from edge_agent.row_batch import ReservoirSample
from models.anomaly.baseline import MIN_CLEAN_ROWS, AnomalyBaseline
from models.errors import DataError
from tools.files.readers import is_capture_input, read_capture_batches, read_row_batches

MAX_BASELINE_ROWS = 200_000


def learn_conversations(detector: Detector, capture_paths: Sequence[Path]) -> ConversationBaseline:
    """Return the devices and unflagged conversations of the captures."""
    clean = ConversationBaseline(math.inf)
    for path in capture_paths:
        if not is_capture_input(path):
            raise DataError(f"{path} is not a pcap or pcapng capture. Only a capture has addresses.")
        for row_batch in read_capture_batches(path, detector.schema):
            clean.add_clean_rows(detector, row_batch)
    return clean


def fit_baseline(detector: Detector, paths: Sequence[Path]) -> ConversationBaseline | None:
    """Set the statistical baseline of `detector`. Return the conversations of the captures in `paths`, if any."""
    clean, arrays = ConversationBaseline(math.inf), []
    for path in paths:
        sample, row_count = ReservoirSample(MAX_BASELINE_ROWS // len(paths)), 0
        for row_batch in read_row_batches(path, detector.schema):
            row_count += len(row_batch)
            sample.add_rows(row_batch, clean.add_clean_rows(detector, row_batch) if row_batch.has_addresses else None)
        if not row_count:
            raise DataError(f"{path} contains no rows. Give a file with traffic in it.")
        if rows := sample.get_rows():
            arrays.append(detector.column_mapper.select_features(rows.columns, rows.values))
    x = np.concatenate([np.empty((0, len(detector.schema.features)), np.float32), *arrays])
    # A list of conversations needs no minimum of rows.
    if len(x) >= MIN_CLEAN_ROWS or not clean.devices.devices:
        detector.baseline = AnomalyBaseline.from_clean_rows(detector.schema, x)
    return clean if clean.devices.devices else None
