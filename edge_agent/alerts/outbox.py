"""Publishes each alert once for all subscribers, and repeats it for the gateway alone until that acknowledges it."""

import threading
import time
from collections import OrderedDict, deque
from contextlib import suppress

from paho.mqtt.client import MQTTMessageInfo

from edge_agent.alerts.eve_file import EveFile
from edge_agent.alerts.pending_alerts import MAX_UNSAVED_ALERTS, PendingAlerts
from wire.errors import WireError
from wire.messages.acknowledgements import MAX_ACK_BYTES, PROBE_PAYLOAD, AlertAck, compute_alert_digest
from wire.messages.decoding import decode_json
from wire.mqtt import topics
from wire.mqtt.connection import MqttConnection

MAX_ALERTS_IN_FLIGHT = 200
RESEND_INTERVAL_SECONDS = 2.0

_MAX_AWAITED_DIGESTS = 4096  # An acknowledgement of an earlier message is ignored, so that alert is sent again.
_PROBE_DIGEST = compute_alert_digest(PROBE_PAYLOAD)


class Outbox:
    """Any thread may call `put`. One thread calls `deliver_alerts`, and saves `pending_alerts`."""

    def __init__(
        self, pending_alerts: PendingAlerts, eve_file: EveFile, connection: MqttConnection, site: str, agent: str
    ) -> None:
        self.pending_alerts = pending_alerts
        self._eve_file, self._connection = eve_file, connection
        self._alerts_topic = topics.format_alerts_topic(site, agent)
        self._resend_topic = topics.format_resent_alerts_topic(site, agent)
        connection.add_handler(topics.format_alert_ack_topic(site, agent), self._handle_ack, qos=0)
        self._lock = threading.Lock()
        self._eve_queue: deque[bytes] = deque(maxlen=MAX_UNSAVED_ALERTS)
        self._in_flight: deque[tuple[int, MQTTMessageInfo]] = deque()  # until the broker acknowledges them
        self._has_backlog = True  # whether an alert may be unpublished, which no later alert may overtake
        self._ids_by_digest: OrderedDict[str, set[int]] = OrderedDict()
        self._resent_ids: set[int] = set()
        self._resend_after_id: int | None = None  # set while overdue alerts are being sent again
        # Alerts up to `_overdue_id` were published at least one interval ago.
        self._overdue_id = self._next_overdue_id = pending_alerts.record.published_id
        self._next_probe_time = 0.0
        self._last_progress_time = time.monotonic()

    @property
    def is_sending(self) -> bool:
        """Whether the broker has yet to acknowledge an alert, or alerts are being sent again."""
        is_active = self._in_flight or self._has_backlog or self._resend_after_id is not None
        return bool(is_active) and self._connection.is_connected

    @property
    def unacknowledged_seconds(self) -> int:
        return int(time.monotonic() - self._last_progress_time) if self.pending_alerts else 0

    def put(self, payload: bytes) -> None:
        with self._lock:
            if not self.pending_alerts:
                self._last_progress_time = time.monotonic()
            alert_id = self.pending_alerts.add_alert(payload)
            self._has_backlog = self._has_backlog or not self._publish_alert(alert_id, payload)
        self._eve_queue.append(payload)

    def deliver_alerts(self, now: float) -> None:
        """Write the new alerts to the EVE file, and send those that are due at the monotonic time `now`."""
        self.write_eve_alerts()
        with self._lock:
            while self._in_flight and self._in_flight[0][1].is_published():
                self.pending_alerts.record.published_id = self._in_flight.popleft()[0]
        if not self._connection.is_connected:
            return
        if self._has_backlog:
            self._publish_backlog()
        if now >= self._next_probe_time:
            self._next_probe_time = now + RESEND_INTERVAL_SECONDS
            self._probe_gateway()
        if self._resend_after_id is not None and not self._resent_ids:
            self._resend_alerts(self._resend_after_id)

    def write_eve_alerts(self) -> None:
        while self._eve_queue:
            self._eve_file.write_alert(self._eve_queue.popleft())

    def close(self) -> None:
        self._eve_file.close()

    def _publish_alert(self, alert_id: int, payload: bytes) -> bool:
        if len(self._in_flight) >= MAX_ALERTS_IN_FLIGHT or not self._connection.is_connected:
            return False
        message = self._connection.enqueue_message(self._alerts_topic, payload)
        if message.rc:
            return False
        self._in_flight.append((alert_id, message))
        self._await_ack(alert_id, payload)
        return True

    def _publish_backlog(self) -> None:
        pending_alerts = self.pending_alerts
        last_id = pending_alerts.last_id
        after_id = self._in_flight[-1][0] if self._in_flight else pending_alerts.record.published_id
        alerts = pending_alerts.list_alerts(after_id, MAX_ALERTS_IN_FLIGHT + 1 - len(self._in_flight))
        with self._lock:
            is_complete = all(self._publish_alert(*alert) for alert in alerts)
            self._has_backlog = not is_complete or last_id != pending_alerts.last_id

    def _probe_gateway(self) -> None:
        """Only the answer to a probe starts resending, so that repeats never accumulate at the broker."""
        self._overdue_id, self._next_overdue_id = self._next_overdue_id, self.pending_alerts.record.published_id
        with self._lock:
            self._resend_after_id = None
        if any(alert_id <= self._overdue_id for alert_id, _ in self.pending_alerts.list_alerts(0, 1)):
            self._connection.publish_message(self._resend_topic, PROBE_PAYLOAD, qos=0)

    def _resend_alerts(self, after_id: int) -> None:
        alerts = self.pending_alerts.list_alerts(after_id, MAX_ALERTS_IN_FLIGHT)
        alerts = [alert for alert in alerts if alert[0] <= self._overdue_id]
        with self._lock:
            self._resend_after_id = alerts[-1][0] if alerts else None
            for alert_id, payload in alerts:
                self._resent_ids.add(alert_id)
                self._await_ack(alert_id, payload)
                self._connection.publish_message(self._resend_topic, payload, qos=0)

    def _await_ack(self, alert_id: int, payload: bytes) -> None:
        self._ids_by_digest.setdefault(digest := compute_alert_digest(payload), set()).add(alert_id)
        self._ids_by_digest.move_to_end(digest)
        if len(self._ids_by_digest) > _MAX_AWAITED_DIGESTS:
            self._ids_by_digest.popitem(last=False)

    def _handle_ack(self, _: str, payload: bytes) -> None:
        with suppress(WireError), self._lock:
            digests = decode_json(payload, AlertAck, MAX_ACK_BYTES).digests
            self.pending_alerts.record.has_gateway = True
            if alert_ids := {alert_id for digest in digests for alert_id in self._ids_by_digest.pop(digest, ())}:
                self.pending_alerts.remove_alerts(alert_ids)
                self._resent_ids -= alert_ids
                self._last_progress_time = time.monotonic()
            if _PROBE_DIGEST in digests:
                self._resend_after_id = 0
                self._resent_ids.clear()
