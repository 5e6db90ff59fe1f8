"""An MQTT client that publishes rows and times the responses. It has no thread, to minimize its overhead."""

import secrets
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from datetime import datetime
from itertools import islice

import msgspec
import numpy as np
from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion

from edge_agent.alerts.incident_tracker import INACTIVITY_TIMEOUT_SECONDS
from edge_agent.row_batch import RowBatch
from tools.bench.harness.mqtt_traffic import encode_batches
from tools.embedded.ports import LOOPBACK_HOST
from tools.errors import RunError
from wire.messages import batch
from wire.messages.alerts import Alert
from wire.messages.status import StatusMessage
from wire.mqtt import topics

PROBES_PER_SECOND = 50
RESPONSE_TIMEOUT_SECONDS = 60

_NANOSECONDS_PER_SECOND = 10**9
_MAX_UNACKNOWLEDGED = 50


class LoadGenerator:
    """Publishes load and probes. A probe is a batch whose timestamp is late enough to open a new incident.

    The timestamp is the probe's id, in an agent's alert and in a peer's echo.
    """

    def __init__(self, port: int, site: str, subscribe: bool = True) -> None:
        self.status = StatusMessage(online=False)
        self._site = site
        self._probe_timestamp = secrets.randbelow(10**9)
        self._response_times: dict[int, float] = {}
        self._unacknowledged_count = 0
        self._client = client = Client(CallbackAPIVersion.VERSION2)
        client.max_inflight_messages_set(0)
        client.on_socket_open = _disable_nagle
        client.on_publish = self._on_publish
        client.message_callback_add(topics.format_alerts_topic(site, "+"), self._on_alert)
        client.message_callback_add(topics.format_status_topic(site, "+"), self._on_status)
        client.connect(LOOPBACK_HOST, port, keepalive=600)
        if subscribe:
            client.subscribe([(topics.format_alerts_topic(site, "+"), 1), (topics.format_status_topic(site, "+"), 1)])
        self.wait_until(client.is_connected)

    def close(self) -> None:
        self._client.disconnect()

    def publish_payloads(self, payloads: Iterable[bytes], messages_per_second: float = float("inf")) -> None:
        """Publish `payloads`, and return when the broker has acknowledged all of them."""
        start = time.monotonic()
        for index, payload in enumerate(payloads):
            self.poll_until(start + index / messages_per_second)
            self.wait_until(lambda: self._unacknowledged_count < _MAX_UNACKNOWLEDGED)
            self._publish_rows("load", payload)
        self.wait_until(lambda: not self._unacknowledged_count)

    def send_probe(self, rows: RowBatch) -> int:
        self._probe_timestamp += 2 * INACTIVITY_TIMEOUT_SECONDS
        rows.packets["time"] = self._probe_timestamp * _NANOSECONDS_PER_SECOND
        self._publish_rows(
            "probe", batch.encode_batch(self._probe_timestamp, 0, rows.columns, rows.values, rows.packets)
        )
        return self._probe_timestamp

    def wait_for_response(self, probe_id: int) -> float:
        """Return the `time.monotonic` at which the response to `probe_id` arrived."""
        self.wait_until(lambda: probe_id in self._response_times)
        return self._response_times[probe_id]

    def wait_until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + RESPONSE_TIMEOUT_SECONDS
        while not condition():
            if self._client.loop() or time.monotonic() > deadline:
                raise RunError(f"The broker or its subscriber {self._site} stopped responding.")

    def poll_until(self, deadline: float) -> None:
        while (remaining_seconds := deadline - time.monotonic()) > 0:
            self._client.loop(remaining_seconds)

    def _publish_rows(self, sensor: str, payload: bytes) -> None:
        self._unacknowledged_count += 1
        self._client.publish(topics.format_rows_topic(self._site, sensor), payload, qos=1)

    def _on_publish(self, *_: object) -> None:
        self._unacknowledged_count -= 1

    def _on_status(self, client: Client, _: object, message: MQTTMessage) -> None:
        self.status = msgspec.json.decode(message.payload, type=StatusMessage)

    def _on_alert(self, client: Client, _: object, message: MQTTMessage) -> None:
        now, decoded = time.monotonic(), batch.decode_rows(bytes(message.payload))
        if isinstance(decoded, batch.BatchMessage):
            self._response_times[decoded.stream] = now
        elif (details := msgspec.convert(decoded, Alert).blockhfl).sensor == "probe" and details.first:
            self._response_times.setdefault(round(datetime.fromisoformat(details.first).timestamp()), now)


def _disable_nagle(client: Client, _: object, stream: object) -> None:
    assert isinstance(stream, socket.socket)
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def generate_load(
    port: int, site: str, rows: RowBatch, batch_rows: int, rows_per_second: float, start: float, end: float
) -> float:
    """Publish `rows_per_second` from `start` to `end` (`time.monotonic` values), and return the achieved rate."""
    payloads, message_count = (
        encode_batches(rows, batch_rows),
        max(1, round(rows_per_second * (end - start) / batch_rows)),
    )
    with closing(LoadGenerator(port, site, subscribe=False)) as load_generator:
        load_generator.poll_until(start)
        load_generator.publish_payloads(islice(payloads, message_count), rows_per_second / batch_rows)
        return message_count * batch_rows / (time.monotonic() - start)


def measure_latencies(port: int, site: str, rows: RowBatch, start: float, end: float) -> list[float]:
    """Return each probe's latency in seconds. Probes are sent open-loop at random times, so a stall delays many."""
    send_times = np.random.default_rng().uniform(start, end, round((end - start) * PROBES_PER_SECOND))
    with closing(LoadGenerator(port, site)) as load_generator:
        probes = []
        for send_time in np.sort(send_times).tolist():
            load_generator.poll_until(send_time)
            probes.append((time.monotonic(), load_generator.send_probe(rows)))
        return [load_generator.wait_for_response(probe_id) - sent_time for sent_time, probe_id in probes]
