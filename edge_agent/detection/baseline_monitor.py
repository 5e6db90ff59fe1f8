"""Runs the conversation baseline in an agent. One thread owns it and its disk writes, so neither delays scoring."""

import logging
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from pathlib import Path

import numpy as np

from edge_agent.baseline.devices import format_mac
from edge_agent.baseline.inventory_publisher import InventoryPublisher
from edge_agent.baseline.known_commands import find_command_sources, remove_known_commands
from edge_agent.baseline.learner import REPORT_DELAY_SECONDS, ConversationBaseline, Finding, compute_flag_weights
from edge_agent.baseline.store import BaselineStore, SiteRecord
from edge_agent.detection.detector import Detections, Detector
from edge_agent.labeling.label import PURPOSE_ATTACK, PURPOSE_BASELINE, PURPOSE_DISMISSED, Label
from edge_agent.labeling.label_store import LabelStore
from edge_agent.row_batch import RowBatch
from edge_agent.settings import BaselineSettings
from models.arrays import FloatArray
from models.errors import DataError
from wire.errors import WireError
from wire.messages import events
from wire.service.error_log import RepeatedErrorLog

log = logging.getLogger(__name__)

MAX_QUEUED_BYTES = 32 << 20
POLL_INTERVAL_SECONDS = 0.5
# New entries are saved at the first interval. What changes with every packet, the time last seen, is saved less often.
SAVE_INTERVAL_SECONDS, DEVICE_SAVE_INTERVAL_SECONDS, FULL_SAVE_INTERVAL_SECONDS = 2, 600, 3600

_WAKE_UP_BYTES = 4 << 20
_LOAD_TIMEOUT_SECONDS = 5


class BaselineMonitor:
    """`report_findings` adds findings to incidents, and returns the id of each one's incident, if it has one."""

    def __init__(
        self,
        name: str,
        state_directory: Path,
        settings: BaselineSettings,
        get_detector: Callable[[], Detector | None],
        report_findings: Callable[[list[Finding]], list[str | None]],
    ) -> None:
        self._name, self._get_detector, self._report_findings = name, get_detector, report_findings
        self._baseline = ConversationBaseline(settings.learning_hours * 3600, settings.networks)
        self._store, self._label_store = BaselineStore(state_directory), LabelStore(state_directory)
        self._is_loaded = False
        self._label_ids: list[int] = []
        self._dismissed_ids: set[str | None] | None = None
        self._load_event = threading.Event()
        self._command_sources_by_label: dict[int, frozenset[bytes]] = {}
        self._labeled_sources: frozenset[bytes] = frozenset()
        self._saved_state: object = None
        self._queue: list[tuple[str, RowBatch, FloatArray]] = []
        self._queued_bytes = 0
        self.skipped_row_count = 0
        self._queue_lock = threading.Lock()
        self._wake_up, self._stop_event = threading.Event(), threading.Event()
        self._store_error_log = RepeatedErrorLog(
            "The baseline is saved again.", (DataError,), "The baseline is not saved. "
        )
        self._label_error_log = RepeatedErrorLog("The baseline's labels are in use.", (DataError, WireError, OSError))
        self._overload_log = RepeatedErrorLog("")
        self.can_save: Callable[[], bool] = lambda: True
        self.inventory_publisher = InventoryPublisher(lambda payload: None)
        self._checked_time = 0.0
        self._has_unchecked_rows = False
        self._unreported_cycles: deque[tuple[float, float]] = deque()  # when each took its rows, and finished

    @property
    def is_busy(self) -> bool:
        return self._queued_bytes > _WAKE_UP_BYTES

    def get_checked_time(self, now: float) -> float:
        """Return a monotonic time such that every finding in the rows that were enqueued before it is reported."""
        return self._checked_time if self._has_unchecked_rows else now

    def remove_known_commands(self, detector: Detector, row_batch: RowBatch, detections: Detections) -> Detections:
        """Return `detections` without the site's established commands. It runs on the scoring thread."""
        # After a restart, the broker's backlog may arrive before the baseline is loaded.
        if len(detections.row_indices) and not self._load_event.wait(_LOAD_TIMEOUT_SECONDS):
            self._load_event.set()
        return remove_known_commands(self._baseline, detector, row_batch, detections, self._labeled_sources)

    def enqueue_rows(self, detector: Detector, sensor: str, row_batch: RowBatch, detections: Detections) -> None:
        weights = compute_flag_weights(row_batch, detections, detector.unknown_index)
        with self._queue_lock:
            if self._queued_bytes > MAX_QUEUED_BYTES:
                self._overload_log.log_failure("Rows arrive faster than the baseline checks them, so it skips some.")
                self.skipped_row_count += len(row_batch)
                return
            self._queue.append((sensor, row_batch, weights))
            self._has_unchecked_rows = True
            self._queued_bytes += row_batch.values.nbytes + row_batch.packets.nbytes
            if self._queued_bytes > _WAKE_UP_BYTES:
                self._wake_up.set()

    def request_stop(self) -> None:
        self._stop_event.set()
        self._wake_up.set()

    def run(self) -> None:
        """Run until `request_stop`, and then check the queued rows and save."""
        self._load_baseline()
        self._load_event.set()
        start_time = time.monotonic()
        next_save_time = 0.0
        next_device_time = start_time + DEVICE_SAVE_INTERVAL_SECONDS
        next_full_time = start_time + FULL_SAVE_INTERVAL_SECONDS
        while not self._stop_event.is_set():
            self._wake_up.wait(POLL_INTERVAL_SECONDS)
            self._wake_up.clear()
            now = time.monotonic()
            if now >= next_device_time:
                next_device_time = now + DEVICE_SAVE_INTERVAL_SECONDS
                self._baseline.devices.mark_seen_as_changed()
            if now >= next_full_time:
                next_full_time = now + FULL_SAVE_INTERVAL_SECONDS
                self._baseline.conversations.mark_seen_as_changed()
            if is_save_due := now >= next_save_time:
                next_save_time = now + SAVE_INTERVAL_SECONDS
                self._apply_labels()
            self._check_queued_rows(now)
            if is_save_due and self.can_save():
                self._save_changes()
            self.inventory_publisher.publish_due_update(self._baseline, now)
        self._check_queued_rows(math.inf)
        self._baseline.devices.mark_seen_as_changed()
        self._baseline.conversations.mark_seen_as_changed()
        self._save_changes()
        self._store.close()

    def _load_baseline(self) -> None:
        try:
            self._label_ids = self._store.load_baseline(self._baseline).label_ids
            self._saved_state, self._is_loaded = self._get_site_state(), True
        except DataError as error:
            log.warning("%s The baseline is learnt again, and is not saved until the agent restarts.", error)

    def _check_queued_rows(self, now: float) -> None:
        with self._queue_lock:
            queue, self._queue, self._queued_bytes = self._queue, [], 0
            dequeue_time = time.monotonic()
        groups: defaultdict[tuple[str, tuple[str, ...]], list[tuple[RowBatch, FloatArray]]] = defaultdict(list)
        for sensor, row_batch, weights in queue:
            groups[sensor, row_batch.columns].append((row_batch, weights))
        baseline = self._baseline
        for (sensor, _), group in groups.items():
            row_batch = RowBatch.from_batches([row_batch for row_batch, _ in group])
            baseline.add_rows(sensor, row_batch, np.concatenate([weights for _, weights in group]), time.monotonic())
        if findings := baseline.collect_findings(now):
            for finding, incident_id in zip(findings, self._report_findings(findings), strict=True):
                if incident_id and not finding.conversation.is_reported:
                    finding.entry.incident = incident_id
        self._record_cycle(dequeue_time, now)
        for device in baseline.drain_new_devices():
            mac = format_mac(device.mac) if device.mac else None
            events.emit_event(events.NewDeviceEvent(device.id, mac, tuple(device.addresses), node=self._name))

    def _record_cycle(self, dequeue_time: float, now: float) -> None:
        cycles, has_pending = self._unreported_cycles, self._baseline.has_pending_conversations
        cycles.append((dequeue_time, time.monotonic()))
        while cycles and (not has_pending or cycles[0][1] + REPORT_DELAY_SECONDS <= now):
            self._checked_time = cycles.popleft()[0]
        with self._queue_lock:
            self._has_unchecked_rows = has_pending or bool(self._queue)

    def _apply_labels(self) -> None:
        """Accept the conversations of the operator's dismissals and baseline labels, if those have changed."""
        if (detector := self._get_detector()) is None:
            return
        with self._label_error_log.catch_errors():
            labels = self._label_store.list_labels()
            self._update_labeled_sources(labels)
            dismissed_ids = {label.incident_id for label in labels if label.purpose == PURPOSE_DISMISSED}
            if dismissed_ids != self._dismissed_ids:
                self._baseline.conversations.set_dismissed_incidents(dismissed_ids)
                self._dismissed_ids = dismissed_ids
            labels = [label for label in labels if label.purpose == PURPOSE_BASELINE]
            if (label_ids := [label.id for label in labels]) == self._label_ids:
                return
            clean = ConversationBaseline(math.inf, self._baseline.configured_networks)
            for label in labels:
                for row_batch in self._label_store.load_batches(label):
                    if self._stop_event.is_set():
                        return
                    if row_batch.has_addresses:
                        clean.add_clean_rows(detector, row_batch)
            self._baseline.set_clean_traffic(clean)
            self._label_ids = label_ids

    def _update_labeled_sources(self, labels: list[Label]) -> None:
        """Find the hosts whose commands this site has labelled as an attack, which the baseline must not exempt."""
        cache = self._command_sources_by_label
        self._command_sources_by_label = {
            label.id: cache[label.id]
            if label.id in cache
            else find_command_sources(self._label_store.load_batches(label))
            for label in labels
            if label.purpose == PURPOSE_ATTACK and label.state != "rejected"
        }
        self._labeled_sources = frozenset[bytes]().union(*self._command_sources_by_label.values())

    def _get_site_state(self) -> object:
        """Return a value that changes when the site record must be saved, unlike the clock, which always changes."""
        baseline, devices = self._baseline, self._baseline.devices
        learning_count = sum(
            baseline.is_learning(device, baseline.clock.seconds) for device in devices.devices.values()
        )
        return learning_count, len(devices.shared_macs), list(baseline.networks.mac_by_network), self._label_ids

    def _save_changes(self) -> None:
        baseline, state = self._baseline, self._get_site_state()
        self.inventory_publisher.record_changes(baseline)
        if not self._is_loaded:
            baseline.devices.changed_ids.clear()
            baseline.conversations.changed_keys.clear()
            return
        with self._store_error_log.catch_errors():
            self._store.open_persistent_connection()
            has_changes = baseline.devices.changed_ids or baseline.conversations.changed_keys
            if has_edits := self._store.has_edits():
                self.inventory_publisher.restart_snapshot()
            if has_changes or state != self._saved_state or has_edits:
                self._store.save_changes(baseline, SiteRecord.from_baseline(baseline, self._label_ids))
                self._saved_state = state
