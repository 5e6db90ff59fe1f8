"""The agent's main loop: it receives rows over MQTT, and publishes alerts and status.

Rows are scored on the network thread as they arrive, since a handoff to another thread waits for a core and for
the GIL. Under a backlog the timer thread scores instead, so that the network thread can drain the broker's queue
into the row queue, which drops and counts what exceeds its limit.
"""

import contextlib
import gc
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

from paho.mqtt.client import MQTTMessageInfo

from edge_agent.alerts.eve_file import EveFile
from edge_agent.alerts.outbox import Outbox
from edge_agent.alerts.outbox_store import OutboxStore
from edge_agent.alerts.pending_alerts import PendingAlerts
from edge_agent.alerts.suppressor import AlertSuppressor
from edge_agent.baseline.inventory_publisher import InventoryPublisher
from edge_agent.certificate_renewal import CertificateRenewer
from edge_agent.detection.checkpoint import load_checkpoint
from edge_agent.detection.delivery_worker import DeliveryWorker
from edge_agent.detection.detector import Detector
from edge_agent.detection.row_queue import RowQueue
from edge_agent.detection.row_scorer import RowScorer
from edge_agent.health.status import Heartbeat
from edge_agent.labeling.label_monitor import LabelMonitor
from edge_agent.labeling.label_store import LabelStore
from edge_agent.labeling.verdict_handler import VerdictHandler
from edge_agent.settings import AgentSettings
from edge_agent.status import encode_status
from edge_agent.updater.updater import ModelUpdater
from wire.errors import WireError
from wire.messages import events
from wire.messages.alerts import format_timestamp
from wire.messages.health import CanaryResult, DeviceHealth
from wire.messages.status import DeliveryStatus, StatusMessage
from wire.mqtt import topics
from wire.mqtt.connection import MqttConnection
from wire.protocol import PROTOCOL_VERSION
from wire.service.workers import Workers
from wire.settings.sections import BrokerSettings

STATUS_INTERVAL_SECONDS = 1.0
_TIMER_INTERVAL_SECONDS = 0.1
_FINAL_STATUS_TIMEOUT_SECONDS = 0.5


class DetectionPipeline:
    def __init__(
        self, settings: AgentSettings, broker: BrokerSettings, updater: ModelUpdater, workers: Workers
    ) -> None:
        self._workers = workers
        self._updater = updater
        name, site = settings.name, settings.gateway.name
        self._status_topic = topics.format_status_topic(site, name)
        self._suppressor = AlertSuppressor(settings.alerts.mute)
        self.label_monitor = LabelMonitor(LabelStore(settings.state), self._suppressor)
        self._verdict_handler = VerdictHandler(settings.state, self.label_monitor)
        # If the broker does not authenticate its clients, anyone could publish labels and poison the model.
        self._accepts_labels = bool(broker.tls) or settings.accept_labels
        subscriptions = [topics.format_rows_topic(site, sensor) for sensor in settings.sensors or ["+"]]
        if self._accepts_labels:
            subscriptions.append(topics.format_labels_topic(site, name))
        self._connection = MqttConnection(
            broker,
            f"blockhfl-{settings.anchor.contract[2:10]}-{site}-{name}",
            subscriptions,
            self._handle_message,
            lambda: events.emit_event(events.ListeningEvent(node=name)),
            persistent_session=True,
            will=(self._status_topic, b'{"online":false}'),
            renewal_topic=topics.format_certificate_topic(site, name),
            on_renewal=CertificateRenewer(broker.tls).install_certificate,
            on_read_cycle_end=self._handle_read_cycle_end,
        )
        self._store = OutboxStore(settings.state)
        restored = load_checkpoint(self._store)
        self._row_queue = RowQueue(restored.checkpoint.positions)
        alerts = settings.alerts
        eve_file = EveFile(alerts.file or settings.state / "eve.json", int(alerts.file_megabytes * 1e6))
        self._outbox = Outbox(PendingAlerts(self._store), eve_file, self._connection, site, name)
        self._scorer = RowScorer(settings, self._row_queue, self._outbox, self._suppressor)
        self._delivery = DeliveryWorker(restored, self._row_queue, self._scorer, self._outbox, self._connection, site)
        if monitor := self._scorer.baseline_monitor:
            publish = partial(self._connection.publish_message, topics.format_inventory_topic(site, name), qos=0)
            publisher = monitor.inventory_publisher = InventoryPublisher(publish)
            ack_topic = topics.format_inventory_ack_topic(site, name)
            self._connection.add_handler(ack_topic, lambda _, payload: publisher.handle_ack(payload), qos=0)
        self._has_backlog = threading.Event()
        self.heartbeat = Heartbeat()
        self.get_health: Callable[[], DeviceHealth | None] = lambda: None

    @contextlib.contextmanager
    def run_in_background(self) -> Iterator[None]:
        """Run detection during the block. On exit, score every row that the broker has delivered."""
        workers, scorer, stop_event = self._workers, self._scorer, threading.Event()
        gc.freeze()  # Otherwise each full collection pauses detection to traverse all imported objects.
        self.label_monitor.refresh_labels()  # The exceptions apply to the first row.
        self._connection.connect_in_background()
        timer_worker = workers.start("score", lambda: self._run_timer_loop(stop_event))
        delivery_worker = workers.start("delivery", self._delivery.run)
        verdict_worker = workers.start("verdicts", lambda: self._verdict_handler.run(stop_event))
        monitor = scorer.baseline_monitor
        monitor_worker = workers.start("conversations", monitor.run) if monitor else None
        try:
            yield
        finally:
            self._connection.stop_receiving()
            stop_event.set()
            workers.join(timer_worker)
            self._row_queue.discard_messages()
            if monitor and monitor_worker:
                monitor.request_stop()
                workers.join(monitor_worker)
            self.end_incidents()
            self._delivery.request_stop()
            scorer.row_writer.close()
            workers.join(delivery_worker)
            self._store.close()
            workers.join(verdict_worker)
            self.label_monitor.save_match_counts()
            with contextlib.suppress(RuntimeError, ValueError):
                self._publish_status(online=False).wait_for_publish(_FINAL_STATUS_TIMEOUT_SECONDS)
            self._connection.close()

    def end_incidents(self) -> None:
        with self._scorer.lock:
            self._scorer.end_incidents()

    @property
    def detector(self) -> Detector | None:
        return self._scorer.detector

    @detector.setter
    def detector(self, detector: Detector) -> None:
        self._scorer.detector = detector

    @property
    def is_connected(self) -> bool:
        return self._connection.is_connected

    def get_counters(self) -> dict[str, Any]:
        return {
            **asdict(self._row_queue.counters),
            "muted": self._suppressor.suppressed_count,
            "alerts": self._scorer.alert_count,
            "alerts_dropped": self._outbox.pending_alerts.dropped_count,
        }

    def drain_canary_results(self) -> tuple[CanaryResult, ...]:
        return self._scorer.canary_scorer.drain_results()

    def get_delivery_status(self) -> DeliveryStatus:
        return self._delivery.get_status()

    def _handle_message(self, topic: str, payload: bytes) -> None:
        if topics.parse_topic_kind(topic) == "rows":
            self._row_queue.put(topics.parse_device_name(topic), payload)
        elif self._accepts_labels:  # A persistent session may retain the subscription of earlier settings.
            try:
                self._verdict_handler.enqueue_request(payload)
            except WireError as error:
                self._row_queue.record_malformed(topic, error)

    def _handle_read_cycle_end(self, has_backlog: bool) -> None:
        if has_backlog:
            self._has_backlog.set()
        try:
            if self._row_queue and not self._has_backlog.is_set():
                with self._scorer.lock:
                    self._scorer.score_queued_rows()
                    self._scorer.publish_deferred_report()
            self._delivery.publish_row_acks(time.monotonic())
        except Exception as error:  # The scorer's state is then unknown, so the agent stops.
            self._workers.report_error(error)

    def _run_timer_loop(self, stop_event: threading.Event) -> None:
        """Publish the periodic reports and status, and score the rows that the network thread left queued."""
        scorer, next_status_time = self._scorer, 0.0
        while not stop_event.is_set():
            self._has_backlog.wait(_TIMER_INTERVAL_SECONDS)
            with scorer.lock:
                self.heartbeat.record_progress()
                scorer.score_queued_rows()
                scorer.report_incidents(now := time.monotonic())
                while (self._has_backlog.is_set() or not self._row_queue) and scorer.publish_deferred_report():
                    pass
                scorer.row_writer.flush_if_due(now)
            self._delivery.publish_row_acks(now)
            if not (self._row_queue and self.detector):
                self._has_backlog.clear()
            if now >= next_status_time and self._connection.is_connected:
                next_status_time = now + STATUS_INTERVAL_SECONDS
                self._publish_status(online=True)
        with scorer.lock:
            scorer.score_queued_rows()

    def _publish_status(self, online: bool) -> MQTTMessageInfo:
        detector = self.detector
        status = StatusMessage(
            online,
            protocol=PROTOCOL_VERSION,
            time=format_timestamp(time.time_ns()),
            round=detector.round if detector else None,
            cid=detector.cid if detector else None,
            model_age_seconds=self._updater.age_tracker.get_age_seconds(),
            epoch=self._updater.epoch,
            baseline=bool(detector and detector.baseline),
            health=self.get_health(),
            delivery=self.get_delivery_status(),
            accepts_labels=self._accepts_labels,
            accepts_label_commands=self._accepts_labels,
            outdated_sensors=self._scorer.outdated_sensors.names,
            verdicts=tuple(self._verdict_handler.drain_responses()),
            labels=self.label_monitor.get_due_reports(time.monotonic()),
            **self.get_counters(),
        )
        return self._connection.publish_message(self._status_topic, encode_status(status), retain=True)
