"""Scores queued rows, groups the flagged ones into incidents, and passes their alerts to the outbox."""

import hashlib
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec
import numpy as np

from edge_agent.alerts.incident import AlertOrigin, DetectedIncident
from edge_agent.alerts.incident_tracker import MAX_OPEN_INCIDENTS, IncidentTracker
from edge_agent.alerts.outbox import Outbox
from edge_agent.alerts.suppressor import AlertSuppressor
from edge_agent.baseline.learner import Finding
from edge_agent.detection.baseline_monitor import BaselineMonitor
from edge_agent.detection.canary_scorer import CanaryScorer
from edge_agent.detection.detector import Detector
from edge_agent.detection.outdated_sensors import OutdatedSensorTracker
from edge_agent.detection.row_queue import QueuedMessage, RowQueue
from edge_agent.labeling.recent_rows import RecentRowWriter
from edge_agent.row_batch import RowBatch
from edge_agent.settings import AgentSettings
from wire.errors import WireError
from wire.messages.alerts import AlertState
from wire.messages.batch import BatchMessage, count_rows


@dataclass(eq=False)
class _RowGroup:
    """Rows that are scored in one call. Those of a retained stream are consecutive."""

    sensor: str
    stream_id: int | None = None  # None unless the sensor retains its rows
    first_index: int = 0
    end_index: int = 0
    is_replay: bool = False
    batches: list[RowBatch] = field(default_factory=list)


class RowScorer:
    """The caller of each public method holds `lock`."""

    def __init__(
        self, settings: AgentSettings, row_queue: RowQueue, outbox: Outbox, suppressor: AlertSuppressor
    ) -> None:
        self.lock = threading.Lock()
        # The hot swap: the updater's thread assigns this, and scoring reads it once a batch.
        self.detector: Detector | None = None
        self.incident_tracker = IncidentTracker(suppressor)
        self.outdated_sensors = OutdatedSensorTracker()
        self.canary_scorer = CanaryScorer()
        self.row_writer = RecentRowWriter(settings.state, int(settings.recent_megabytes * 1e6))
        self.baseline_monitor = (
            BaselineMonitor(
                settings.name, settings.state, settings.baseline, lambda: self.detector, self._report_findings
            )
            if settings.baseline.enabled
            else None
        )
        self.on_alert: Callable[[DetectedIncident, AlertState], None] = lambda incident, state: None
        self.alert_count = 0
        self._row_queue, self._outbox, self._suppressor = row_queue, outbox, suppressor
        self._origin = AlertOrigin(settings.name, settings.gateway.name)
        self._deferred_reports: deque[tuple[DetectedIncident, AlertState]] = deque()

    def score_queued_rows(self) -> None:
        if (detector := self.detector) is None:
            return  # Rows stay queued until the first model is installed.
        messages, counters = self._row_queue.drain_messages(), self._row_queue.counters
        initial_scored_count = counters.scored
        try:
            for group in self._group_messages(detector, messages):
                self._score_group(detector, group)
        except Exception:
            # The final checkpoint acknowledges these rows, so that they cannot stop the agent a second time.
            row_count = sum(count_rows(item.message) for item in messages if not item.is_replay)
            self._row_queue.record_dropped(row_count - (counters.scored - initial_scored_count))
            raise

    def report_incidents(self, now: float) -> None:
        """Publish new incidents now, and defer other reports: a swap makes all growing incidents due at once."""
        for incident, state in self.incident_tracker.collect_due_reports(now):
            if state == "new":
                self._publish_alert(incident, state)
            else:
                self._deferred_reports.append((incident, state))
        while len(self._deferred_reports) > MAX_OPEN_INCIDENTS:
            self.publish_deferred_report()

    def publish_deferred_report(self) -> bool:
        """Publish the oldest deferred report, and return whether there was one."""
        if has_report := bool(self._deferred_reports):
            self._publish_alert(*self._deferred_reports.popleft())
        return has_report

    def publish_deferred_reports(self) -> None:
        while self.publish_deferred_report():
            pass

    def end_incidents(self) -> None:
        self.report_incidents(math.inf)
        self.publish_deferred_reports()

    def _score_group(self, detector: Detector, group: _RowGroup) -> None:
        sensor, row_batch, monitor = group.sensor, RowBatch.from_batches(group.batches), self.baseline_monitor
        features = detector.column_mapper.select_features(row_batch.columns, row_batch.values)
        detections = detector.detect_attacks(features, bool(detector.baseline) and row_batch.has_addresses)
        if monitor:
            detections = monitor.remove_known_commands(detector, row_batch, detections)
            detections = self._suppressor.discount_commands(detector, row_batch, detections)
        if not group.is_replay:

            def derive_id(row_index: int) -> str:
                return self._derive_incident_id(sensor, group.stream_id, group.first_index + row_index)

            now, get_id = time.monotonic(), None if group.stream_id is None else derive_id
            self.incident_tracker.add_detections(detector, sensor, row_batch, detections, now, get_id)
            if len(detections.row_indices):
                self.report_incidents(now)
            self.row_writer.record_rows(sensor, row_batch)
            self._row_queue.counters.scored += len(row_batch)
        if monitor and row_batch.has_addresses:
            monitor.enqueue_rows(detector, sensor, row_batch, detections)

    def _derive_incident_id(self, *first_row_key: object) -> str:
        """Return an ID that is the same when the incident's first row is scored again after a crash."""
        return hashlib.blake2b(msgspec.msgpack.encode((self._origin.host, *first_row_key)), digest_size=8).hexdigest()

    def _report_findings(self, findings: list[Finding]) -> list[str | None]:
        """Add the baseline's `findings` to incidents, and return each one's incident id."""
        detector, incident_ids, now = self.detector, [], time.monotonic()
        assert detector is not None  # It has scored the rows of the findings.
        with self.lock:
            for finding in findings:
                sensor, conversation = finding.sensor, finding.conversation
                new_id = self._derive_incident_id(sensor, conversation.rows.packets[:1].tobytes())
                incident = self.incident_tracker.add_conversation(detector, sensor, conversation, now, new_id)
                incident_ids.append(incident.id if incident else None)
            self.report_incidents(now)
        return incident_ids

    def _publish_alert(self, incident: DetectedIncident, state: AlertState) -> None:
        incident.last_alert = incident.build_alert(state, self._origin)
        self._outbox.put(msgspec.json.encode(incident.last_alert))
        self.row_writer.record_incident(incident)
        self.alert_count += 1
        self.on_alert(incident, state)

    def _group_messages(self, detector: Detector, messages: list[QueuedMessage]) -> list[_RowGroup]:
        """Return the valid messages by sensor and columns."""
        arrival_time_ns, groups = time.time_ns(), []
        latest_groups: dict[tuple[object, ...], _RowGroup] = {}
        json_rows: defaultdict[str, list[list[float]]] = defaultdict(list)
        for sensor, message, is_replay in messages:
            try:
                if not isinstance(message, BatchMessage):
                    row = detector.column_mapper.convert_json_row(message)
                    json_rows[sensor].append(row)
                    continue
                if message.canary and not message.cells:
                    self.canary_scorer.score_canary(detector, sensor, message)
                    continue
                layout = detector.column_mapper.get_layout(message.columns)
            except WireError as error:
                self._row_queue.record_malformed(sensor, error)
                continue
            self.outdated_sensors.record_batch(sensor, layout.absent_features)
            columns, values, packets = message.columns, message.values, message.packets
            if not len(values):
                continue
            stream_id = message.stream if message.retained else None
            group = latest_groups.get(key := (sensor, columns, stream_id, is_replay))
            if group is None or (message.retained and group.end_index != message.first):
                groups.append(group := _RowGroup(sensor, stream_id, message.first, is_replay=is_replay))
                latest_groups[key] = group
            group.end_index = message.first + len(values)
            group.batches.append(
                RowBatch.from_values(columns, values, arrival_time_ns)
                if packets is None
                else RowBatch(columns, values, packets, message.annotations)
            )
        for sensor, rows in json_rows.items():
            row_batch = RowBatch.from_values(detector.schema.feature_names, np.array(rows, np.float32), arrival_time_ns)
            groups.append(_RowGroup(sensor, batches=[row_batch]))
        return groups
