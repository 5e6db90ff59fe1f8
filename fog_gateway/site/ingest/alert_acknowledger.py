"""Acknowledges alerts to their agents once the history has them on disk."""

from collections import defaultdict
from itertools import batched

import msgspec

from fog_gateway.site.history.database import HistoryDatabase
from wire.messages.acknowledgements import MAX_ACKNOWLEDGED_ALERTS, PROBE_PAYLOAD, AlertAck, compute_alert_digest
from wire.mqtt import topics
from wire.mqtt.connection import MqttConnection


class AlertAcknowledger:
    """Collects the messages of one read cycle, so that they share one fsync. It runs on the network thread."""

    def __init__(self, history: HistoryDatabase, connection: MqttConnection, site: str) -> None:
        self._history, self._connection, self._site = history, connection, site
        self._digests_by_agent: defaultdict[str, list[str]] = defaultdict(list)
        self._must_sync = False

    def add_message(self, agent: str, payload: bytes) -> None:
        """Add a message that is committed, or that `agent` need not send again."""
        self._digests_by_agent[agent].append(compute_alert_digest(payload))
        self._must_sync |= payload != PROBE_PAYLOAD

    def publish_acks(self) -> None:
        """Raises HistoryDatabaseError if the fsync fails. The agents then send those alerts again."""
        digests_by_agent, self._digests_by_agent = self._digests_by_agent, defaultdict(list)
        must_sync, self._must_sync = self._must_sync, False
        if must_sync:
            self._history.sync_to_disk()
        for agent, digests in digests_by_agent.items():
            topic = topics.format_alert_ack_topic(self._site, agent)
            for group in batched(digests, MAX_ACKNOWLEDGED_ALERTS, strict=False):
                self._connection.publish_message(topic, msgspec.json.encode(AlertAck(group)), qos=0)
