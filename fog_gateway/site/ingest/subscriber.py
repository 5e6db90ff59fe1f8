"""The gateway's MQTT client: receives alerts, status messages and inventories, and publishes Silent alerts."""

import logging
import threading
import time
from functools import partial
from pathlib import Path

import msgspec

from fog_gateway.site.health.monitor import HealthMonitor
from fog_gateway.site.history.database import HistoryDatabase, HistoryDatabaseError
from fog_gateway.site.ingest.alert_acknowledger import AlertAcknowledger
from fog_gateway.site.ingest.alert_backlog import AlertBacklog
from fog_gateway.site.ingest.alert_conversion import build_silence_alert, is_silence_alert, parse_incident
from fog_gateway.site.ingest.device_tracker import ClockReading, DeviceTracker
from fog_gateway.site.ingest.inventory_receiver import InventoryReceiver
from fog_gateway.site.ingest.label_forwarder import LabelForwarder
from fog_gateway.site.ingest.loss_ledger import LossLedger
from fog_gateway.site.schemas import Device, Incident
from fog_gateway.site.status import GatewayStatus
from wire.errors import WireError
from wire.messages.acknowledgements import PROBE_PAYLOAD
from wire.messages.decoding import decode_json
from wire.messages.status import MAX_STATUS_BYTES, StatusHeader, StatusMessage
from wire.mqtt import topics
from wire.mqtt.connection import MqttConnection
from wire.protocol import PROTOCOL_VERSION
from wire.service.error_log import RepeatedErrorLog
from wire.settings.sections import NAME_PATTERN, BrokerSettings

log = logging.getLogger(__name__)


class SiteSubscriber:
    def __init__(
        self,
        broker: BrokerSettings,
        client_id: str,
        history: HistoryDatabase,
        gateway_status: GatewayStatus,
        silence_timeout_seconds: float,
        state_directory: Path | None = None,
        health_monitor: HealthMonitor | None = None,
    ) -> None:
        self._revoked_names: set[str] = set()
        self._history, self._gateway_status = history, gateway_status
        self._device_tracker = DeviceTracker(history, silence_timeout_seconds, self._publish_silence, health_monitor)
        self._loss_ledger = LossLedger(state_directory)
        gateway_status.list_losses = self._loss_ledger.list_losses
        self._alert_backlog = AlertBacklog(self._loss_ledger.record_dropped_alert)
        self._resending_agents: set[str] = set()  # These repeat an alert until it is acknowledged.
        self._lock = threading.Lock()
        self._subscribed_since: float | None = None
        self._error_log = RepeatedErrorLog("The history database is storing messages again.")
        self.history_error: str | None = None
        subscriptions = [
            topics.format_alerts_topic(gateway_status.site_name, "+"),
            topics.format_status_topic(gateway_status.site_name, "+"),
        ]
        self.connection = MqttConnection(
            broker,
            client_id,
            subscriptions,
            self.handle_message,
            self._handle_subscribed,
            persistent_session=True,
            # Status uses QoS 0: one message per device per second would fill the persistent session's queue.
            get_qos=lambda subscription: int(topics.parse_topic_kind(subscription) != "status"),
            on_read_cycle_end=self._publish_acks,
        )
        resent_alerts_topic = topics.format_resent_alerts_topic(gateway_status.site_name, "+")
        self.connection.add_handler(resent_alerts_topic, self.handle_message, qos=0)
        self._acknowledger = AlertAcknowledger(history, self.connection, gateway_status.site_name)
        publish = self.connection.publish_message
        self._label_forwarder = LabelForwarder(history, gateway_status, publish)
        self._inventory_receiver = InventoryReceiver(history.assets, gateway_status.site_name, partial(publish, qos=0))
        inventory_topic = topics.format_inventory_topic(gateway_status.site_name, "+")
        self.connection.add_handler(inventory_topic, self.handle_message, qos=0)

    @property
    def subscribed_since(self) -> float | None:
        """The monotonic time of the current subscription, or None if there is none."""
        return self._subscribed_since if self.connection.is_connected else None

    @property
    def is_subscribed(self) -> bool:
        return self.subscribed_since is not None

    def check_device_timeouts(self) -> None:
        """Update the devices' states, and store the alert backlog. Raises HistoryDatabaseError.

        `history_error` is cleared if a write succeeds.
        """
        with self._lock:
            if (subscribed_since := self.subscribed_since) is None:
                self._subscribed_since = None  # A new connection precedes its subscription.
                self._device_tracker.mark_unknown()
            else:
                self._device_tracker.check_timeouts(subscribed_since, _read_clocks())
            self._alert_backlog.store_alerts(self._store_delayed_alert)
            if self.history_error and (devices := self._history.list_devices()):
                self._history.upsert_device(devices[0], must_write=True)
                self.history_error = None

    def remove_revoked_device(self, name: str) -> None:
        """Delete the device `name` and ignore its later status messages, including its retained last will."""
        with self._lock:
            self._revoked_names.add(name)
            self._label_forwarder.remove_agent(name)
            self._loss_ledger.remove_device(name)
            self._device_tracker.remove_device(name, _read_clocks())

    def handle_message(self, topic: str, payload: bytes) -> None:
        """Store an alert, status or inventory message. An alert that cannot be stored stays unacknowledged."""
        kind = kind if (kind := topics.parse_topic_kind(topic)) in ("status", "inventory") else "alerts"
        name = topics.parse_device_name(topic)
        try:
            if not NAME_PATTERN.match(name):
                raise WireError("the topic does not end in a valid device name")
            if kind == "alerts":
                self._handle_alert(name, payload, is_resent=topics.parse_topic_kind(topic) != "alerts")
            elif kind == "status":
                self._handle_status(name, payload)
            elif name not in self._revoked_names:
                self._inventory_receiver.handle_message(name, payload)
        except HistoryDatabaseError as error:
            self._set_history_error(error)
        except WireError as error:
            bad_counts = self._gateway_status.bad_message_counts
            bad_counts[kind] += 1
            # Log only when the count is a power of two, so that a faulty device cannot flood the log.
            if bad_counts.total().bit_count() == 1:
                log.warning("Bad message %d, on %r: %r", bad_counts.total(), topic[:120], str(error)[:200])

    def _handle_alert(self, agent: str, payload: bytes, is_resent: bool) -> None:
        if agent == self._gateway_status.site_name and is_silence_alert(payload):
            return  # published by this gateway and already stored
        if not (is_resent and payload == PROBE_PAYLOAD):
            try:
                self._history.upsert_incidents(parse_incident(agent, payload))
            except HistoryDatabaseError:
                with self._lock:
                    if not is_resent and agent not in self._resending_agents:
                        self._alert_backlog.add_alert(agent, payload)
                raise
            except WireError:  # It would be just as invalid the next time.
                self._acknowledger.add_message(agent, payload)
                raise
            self.history_error = None
            self._error_log.log_recovery()
        self._acknowledger.add_message(agent, payload)

    def _store_delayed_alert(self, agent: str, payload: bytes) -> None:
        try:
            self._history.upsert_incidents(parse_incident(agent, payload))
        except HistoryDatabaseError:
            raise
        except WireError:  # Its ID belongs to another agent.
            self._gateway_status.bad_message_counts["alerts"] += 1

    def _publish_acks(self, _: bool) -> None:
        try:
            self._acknowledger.publish_acks()
        except HistoryDatabaseError as error:
            self._set_history_error(error)

    def _set_history_error(self, error: HistoryDatabaseError) -> None:
        self.history_error = f"The history cannot store messages. {error}"
        self._error_log.log_failure(self.history_error)

    def _handle_subscribed(self) -> None:
        with self._lock:
            self._subscribed_since = time.monotonic()

    def _handle_status(self, name: str, payload: bytes) -> None:
        with self._lock:
            if not payload or name in self._revoked_names:  # An empty payload clears a retained message.
                self._label_forwarder.remove_agent(name)
                self._loss_ledger.remove_device(name)
                self._device_tracker.remove_device(name, _read_clocks())
                return
            header = decode_json(payload, StatusHeader, MAX_STATUS_BYTES)
            if header.protocol not in (None, PROTOCOL_VERSION):  # Other fields may differ in that version.
                status = StatusMessage(header.online, header.role, header.protocol)
                self._device_tracker.record_status(name, status, _read_clocks())
                return
            status = decode_json(payload, StatusMessage, MAX_STATUS_BYTES)
            if status.role == "agent" and status.delivery:
                self._resending_agents.add(name)
            elif status.role == "agent" and status.online:
                self._resending_agents.discard(name)
            self._device_tracker.record_status(name, status, _read_clocks())
            self._loss_ledger.record_status(name, status)
            self._label_forwarder.handle_status(name, status)

    def _publish_silence(self, incident: Incident, device: Device) -> None:
        site = self._gateway_status.site_name
        self.connection.publish_message(
            topics.format_alerts_topic(site, site), msgspec.json.encode(build_silence_alert(incident, device, site))
        )


def _read_clocks() -> ClockReading:
    return ClockReading(time.time(), time.monotonic())
