"""The thread that delivers alerts, writes checkpoints, and acknowledges the rows that a checkpoint covers.

Rows that change no incident are acknowledged without a write, so normal traffic does not wear the disk.
"""

import secrets
import threading
import time
from collections import deque
from typing import NamedTuple

import msgspec

from edge_agent.alerts.incident import DetectedIncident
from edge_agent.alerts.outbox import Outbox
from edge_agent.detection.checkpoint import (
    CHECKPOINT_RECORD_NAME,
    Checkpoint,
    RestoredState,
    format_incident_record_name,
)
from edge_agent.detection.row_queue import RowQueue, StreamPosition
from edge_agent.detection.row_scorer import RowScorer
from edge_agent.detection.row_stream import RowStream
from wire.messages.alerts import AlertState
from wire.messages.status import DeliveryStatus
from wire.mqtt import topics
from wire.mqtt.connection import MqttConnection

# The time between checkpoints: after a new incident, after any other change, and when only the position in a
# stream that its sensor does not retain has changed.
URGENT_INTERVAL_SECONDS, NORMAL_INTERVAL_SECONDS, POSITION_INTERVAL_SECONDS = 1, 5, 60
SHUTDOWN_TIMEOUT_SECONDS = 1.5  # Alerts that are still unacknowledged then stay on disk.

_IDLE_POLL_SECONDS, _BUSY_POLL_SECONDS = 0.1, 0.01
_MAX_MARKS = 1000
_UNKNOWN_POSITIONS_SECONDS = 60  # Every running sensor has published by then.


class _ProgressMark(NamedTuple):
    time: float  # monotonic
    scored_indices: dict[RowStream, int]


class _StateVersion(NamedTuple):
    """Rows may be acknowledged only while this equals the version on disk."""

    tracker_change_count: int
    alert_count: int
    rows_dropped: int
    rows_lost: int
    rows_unchecked: int


class DeliveryWorker:
    def __init__(
        self,
        restored: RestoredState,
        row_queue: RowQueue,
        scorer: RowScorer,
        outbox: Outbox,
        connection: MqttConnection,
        site: str,
    ) -> None:
        self._row_queue, self._scorer, self._outbox = row_queue, scorer, outbox
        self._connection, self._site = connection, site
        self._run_id = secrets.token_hex(8)
        self._initial_checkpoint = restored.checkpoint
        row_queue.knows_positions = restored.knows_positions
        for progress in restored.checkpoint.incidents:
            scorer.incident_tracker.resume_incident(progress, restored.details_by_id[progress.id], time.monotonic())
        scorer.on_alert = self._record_alert
        if scorer.baseline_monitor:
            # Otherwise a crash could leave a conversation marked as reported, without its alert.
            scorer.baseline_monitor.can_save = lambda: not self._unsaved_alert_count
        self._changed_incidents: dict[str, DetectedIncident | None] = {}  # None if it has ended
        self._unsaved_records: dict[str, object] = {}
        self._saved_ids = set(restored.details_by_id)
        self._saved_version: _StateVersion | None = None
        self._saved_positions: list[StreamPosition] = []
        self._unsaved_alert_count = 0  # of new incidents
        self._marks: deque[_ProgressMark] = deque(maxlen=_MAX_MARKS)
        self._checked_indices: dict[RowStream, int] = {}  # The baseline has reported on these rows too.
        self._last_save_time = self._last_position_time = -float(POSITION_INTERVAL_SECONDS)
        self._connected_seconds = 0.0
        self._stopping = threading.Event()

    def run(self) -> None:
        """Run until `request_stop`, and then wait SHUTDOWN_TIMEOUT_SECONDS at most for acknowledgements."""
        outbox = self._outbox
        while True:
            self._run_step()
            if self._stopping.wait(poll_seconds := _BUSY_POLL_SECONDS if outbox.is_sending else _IDLE_POLL_SECONDS):
                break
            # Counted in steps, so that the time for which the agent was suspended or disconnected is omitted.
            if self._connection.is_connected:
                self._row_queue.expire_gaps(poll_seconds)
                self._connected_seconds += poll_seconds
                self._row_queue.knows_positions |= self._connected_seconds > _UNKNOWN_POSITIONS_SECONDS
        deadline = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS
        self._run_step(must_save=True)
        while outbox.is_sending and time.monotonic() < deadline:
            time.sleep(_BUSY_POLL_SECONDS)
            outbox.deliver_alerts(time.monotonic())
        self._run_step(must_save=True)
        outbox.close()

    def request_stop(self) -> None:
        self._stopping.set()

    def publish_row_acks(self, now: float) -> None:
        monitor = self._scorer.baseline_monitor
        for sensor, ack in self._row_queue.collect_due_acks(now, bool(monitor and monitor.is_busy)):
            topic = topics.format_row_ack_topic(self._site, sensor)
            self._connection.publish_message(topic, msgspec.json.encode(ack), qos=0)

    def get_status(self) -> DeliveryStatus:
        counters, pending_alerts = self._row_queue.counters, self._outbox.pending_alerts
        return DeliveryStatus(
            run=self._run_id,
            unacknowledged=len(pending_alerts),
            unacknowledged_seconds=self._outbox.unacknowledged_seconds,
            rows_dropped=self._initial_checkpoint.rows_dropped + counters.dropped,
            rows_lost=self._initial_checkpoint.rows_lost + counters.lost,
            alerts_dropped=pending_alerts.record.dropped_count,
            rows_unchecked=self._count_unchecked_rows(),
        )

    def _count_unchecked_rows(self) -> int:
        """Return the number of rows that the baseline has skipped, in all runs."""
        monitor = self._scorer.baseline_monitor
        return self._initial_checkpoint.rows_unchecked + (monitor.skipped_row_count if monitor else 0)

    def _record_alert(self, incident: DetectedIncident, state: AlertState) -> None:
        self._changed_incidents[incident.id] = None if state == "end" else incident
        self._unsaved_alert_count += state == "new"

    def _run_step(self, must_save: bool = False) -> None:
        self._outbox.deliver_alerts(time.monotonic())
        with self._scorer.lock:
            # This precedes the snapshot, which therefore has every incident of the checked rows.
            self._update_checked_indices(now := time.monotonic())
            version = self._get_version()
            if is_due := self._is_checkpoint_due(version, now, must_save):
                self._scorer.publish_deferred_reports()
                version, alert_count = self._get_version(), self._unsaved_alert_count
                self._take_snapshot()
        if is_due:
            self._last_save_time, self._row_queue.is_flush_requested = now, False
            self._outbox.write_eve_alerts()  # After a crash, no alert that the checkpoint covers is raised again.
            if self._outbox.pending_alerts.save_changes(self._unsaved_records):
                self._saved_version, self._unsaved_records = version, {}
                with self._scorer.lock:
                    self._unsaved_alert_count -= alert_count
        if version == self._saved_version:
            self._row_queue.mark_stored(self._checked_indices)
            self._checked_indices = {}
        # At shutdown, an acknowledgement is due whenever the last one was sent.
        self.publish_row_acks(now + must_save)

    def _update_checked_indices(self, now: float) -> None:
        self._marks.append(_ProgressMark(now, self._row_queue.get_scored_indices()))
        monitor = self._scorer.baseline_monitor
        checked_time = monitor.get_checked_time(now) if monitor else now
        while self._marks and self._marks[0].time <= checked_time:
            self._checked_indices.update(self._marks.popleft().scored_indices)

    def _get_version(self) -> _StateVersion:
        scorer, losses = self._scorer, (*self._row_queue.count_losses(), self._count_unchecked_rows())
        return _StateVersion(scorer.incident_tracker.change_count, scorer.alert_count, *losses)

    def _is_checkpoint_due(self, version: _StateVersion, now: float, must_save: bool) -> bool:
        if version != self._saved_version or self._outbox.pending_alerts.has_changes or self._unsaved_records:
            is_urgent = self._unsaved_alert_count or self._row_queue.is_flush_requested
            interval = URGENT_INTERVAL_SECONDS if is_urgent else NORMAL_INTERVAL_SECONDS
            return must_save or now - self._last_save_time >= interval
        if not must_save and now - self._last_position_time < POSITION_INTERVAL_SECONDS:
            return False
        self._last_position_time = now
        return self._row_queue.list_positions(include_retained=False) != self._saved_positions

    def _take_snapshot(self) -> None:
        """Add the current state to `_unsaved_records`."""
        initial, incidents = self._initial_checkpoint, self._scorer.incident_tracker.export_progress()
        # In this order, a row that arrives meanwhile may be counted twice after a crash, but is never omitted.
        self._saved_positions = self._row_queue.list_positions(include_retained=False)
        positions = self._row_queue.list_positions()
        dropped_count, lost_count = self._row_queue.count_losses()
        self._unsaved_records[CHECKPOINT_RECORD_NAME] = Checkpoint(
            positions,
            incidents,
            initial.rows_dropped + dropped_count,
            initial.rows_lost + lost_count,
            self._count_unchecked_rows(),
        )
        open_ids = {progress.id for progress in incidents}
        for incident_id in self._saved_ids - open_ids:
            self._unsaved_records[format_incident_record_name(incident_id)] = None
        self._saved_ids &= open_ids
        for incident_id, incident in self._changed_incidents.items():
            if incident and incident_id in open_ids:
                self._unsaved_records[format_incident_record_name(incident_id)] = incident.export_details()
                self._saved_ids.add(incident_id)
        self._changed_incidents = {}
