"""Detection on files: an alert for each incident of a capture, and for each flagged row of a table."""

import logging
import math
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np

from edge_agent.alerts.incident import AlertOrigin
from edge_agent.alerts.incident_tracker import IncidentTracker
from edge_agent.baseline.known_commands import remove_known_commands
from edge_agent.baseline.learner import ConversationBaseline, compute_flag_weights
from edge_agent.detection.detector import Detections, Detector
from edge_agent.row_batch import RowBatch
from models.arrays import AnyArray
from models.errors import DataError
from tools.files.pipeline import map_in_background
from tools.files.readers import STDIN_PATH, is_capture_input, read_capture_batches
from wire.messages.alerts import Alert, AlertDetails, build_signature, format_timestamp
from wire.service import shutdown

log = logging.getLogger(__name__)

_MAX_LISTED_DEVICES = 10
_PLACEHOLDER: Any = msgspec.Raw(b"\0")  # JSON escapes every other NUL byte.


def detect_files(
    detector: Detector, paths: Sequence[Path], output: BinaryIO, clean: ConversationBaseline | None = None
) -> tuple[int, int]:
    """Write alerts to `output` as JSON lines. Return the row count and the alert count.

    Each capture is checked separately against the conversations of `clean`.
    """
    row_count = alert_count = 0
    for path in paths:
        results = (
            _detect_in_capture(detector, path, clean) if is_capture_input(path) else _detect_in_table(detector, path)
        )
        for batch_row_count, lines in results:
            if lines:
                with shutdown.defer_exit():  # No line is left incomplete.
                    output.write(lines)
                    output.flush()
            row_count, alert_count = row_count + batch_row_count, alert_count + lines.count(b"\n")
    return row_count, alert_count


def _build_batch_detector(detector: Detector) -> Callable[[RowBatch], Detections]:
    """Return a function that classifies a capture's batch, and scores rows with equal buckets once."""
    from models.kernels.inputs import PatternEncoder
    from models.kernels.pattern_embedder import embed_patterns

    mapper, table = detector.column_mapper, detector.embedding_table

    @cache
    def get_encoder(columns: tuple[str, ...]) -> PatternEncoder:
        return PatternEncoder(detector.schema, mapper.get_layout(columns).column_indices, len(columns))

    def detect_attacks(batch: RowBatch) -> Detections:
        if table is None or mapper.get_layout(batch.columns).absent_features:
            return detector.detect_deduplicated(mapper.select_features(batch.columns, batch.values), has_addresses=True)
        sums, pattern_indices = embed_patterns(table, get_encoder(batch.columns), batch.values)
        return detector.detect_embedded(sums).expand_groups(pattern_indices, len(sums))

    return detect_attacks


def _detect_in_capture(
    detector: Detector, path: Path, clean: ConversationBaseline | None
) -> Iterator[tuple[int, bytes]]:
    """Yield (row count, alerts). A file reports each incident at its end; standard input also reports updates."""
    tracker, origin = IncidentTracker(), AlertOrigin(socket.gethostname(), file=str(path))
    is_live = path == STDIN_PATH
    baseline = ConversationBaseline(math.inf) if clean else None
    if baseline and clean:
        baseline.set_clean_traffic(clean)

    def encode_due_alerts(now: float) -> bytes:
        for finding in baseline.collect_findings(now) if baseline else ():
            tracker.add_conversation(detector, None, finding.conversation, now)
        return msgspec.json.Encoder().encode_lines(
            incident.build_alert(state, origin)
            for incident, state in tracker.collect_due_reports(now)
            if is_live or state == "end"
        )

    batches, detect_attacks = read_capture_batches(path, detector.schema), _build_batch_detector(detector)

    def score_batch(batch: RowBatch) -> bytes:
        now = time.monotonic() if is_live else 0.0
        detections = detect_attacks(batch)
        if baseline:
            detections = remove_known_commands(baseline, detector, batch, detections)
        tracker.add_detections(detector, None, batch, detections, now)
        if baseline:
            baseline.add_rows(None, batch, compute_flag_weights(batch, detections, detector.unknown_index), now)
        return encode_due_alerts(now)

    results = ((batch, score_batch(batch)) for batch in batches) if is_live else map_in_background(batches, score_batch)
    try:
        for batch, alerts in results:
            yield len(batch), alerts
    except DataError:
        yield 0, encode_due_alerts(math.inf)  # The incidents that precede a damaged record.
        raise
    yield 0, encode_due_alerts(math.inf)
    if baseline and (devices := baseline.drain_new_devices()):
        names = [device.addresses[-1] if device.addresses else device.id for device in devices[:_MAX_LISTED_DEVICES]]
        log.warning("Devices in %s that the baseline lacks (%d): %s", path, len(devices), ", ".join(names))


def _detect_in_table(detector: Detector, path: Path) -> Iterator[tuple[int, bytes]]:
    from models.tables import TableChunk, stream_chunks

    def score_chunk(chunk: TableChunk) -> bytes:
        return _encode_row_alerts(detector, detector.detect_attacks(chunk.x), chunk.path, chunk.first_row_index)

    for chunk, alerts in map_in_background(stream_chunks([path], detector.schema), score_chunk):
        yield len(chunk.x), alerts


def _encode_row_alerts(detector: Detector, detections: Detections, path: Path, first_row_index: int) -> bytes:
    """Return one JSON line per detection, from a template per class. Row numbers are one-based in each file."""
    if not len(detections.row_indices):
        return b""
    now, host = format_timestamp(time.time_ns()), socket.gethostname()

    def build_template(attack: str) -> list[bytes]:
        details = AlertDetails(
            attack=attack, confidence=_PLACEHOLDER, count=1, cid=detector.cid, file=str(path), row=_PLACEHOLDER
        )
        alert = Alert(timestamp=now, event_type="alert", host=host, alert=build_signature(attack), blockhfl=details)
        return (msgspec.json.encode(alert) + b"\n").split(bytes(_PLACEHOLDER))

    prefixes, infixes, suffixes = np.array([*map(build_template, detector.classes)], object)[
        detections.class_indices
    ].T.tolist()
    confidences = _encode_numbers(detections.confidences.astype(np.float64).round(4))
    row_numbers = _encode_numbers(first_row_index + detections.row_indices + 1)
    return b"".join(chain.from_iterable(zip(prefixes, confidences, infixes, row_numbers, suffixes, strict=True)))


def _encode_numbers(numbers: AnyArray) -> list[bytes]:
    return msgspec.json.encode(numbers.tolist())[1:-1].split(b",")
