"""A connection to a site's MQTT broker that reconnects automatically."""

import contextlib
import logging
import socket
import ssl
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from paho.mqtt.client import Client, MQTTMessage, MQTTMessageInfo, topic_matches_sub
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode
from paho.mqtt.reasoncodes import ReasonCode

from wire.errors import WireError
from wire.mqtt.network_loop import NetworkLoop, TcpEndpoints
from wire.service.error_log import RepeatedErrorLog
from wire.settings.sections import BrokerSettings, TlsSettings
from wire.tls import create_client_tls_context

log = logging.getLogger(__name__)

MAX_QUEUED_MESSAGES = 10_000
CONNECT_TIMEOUT_SECONDS = 10
_TOPIC_CACHE_SIZE = 4096

MessageHandler = Callable[[str, bytes], None]


def _reload_certificate(context: ssl.SSLContext, tls: TlsSettings) -> None:
    """Load the current certificate for the next connection, so that a renewal needs no restart."""
    with contextlib.suppress(OSError):
        context.load_cert_chain(tls.certificate, tls.key)


class MqttConnection:
    """With `persistent_session`, the broker queues this client's messages while it is disconnected.

    `will` is the topic and payload that the broker retains after an unclean disconnect. Messages on
    `renewal_topic` go to `on_renewal`. `NetworkLoop` describes `on_read_cycle_end`.
    An exception in a message handler is logged, and the message is skipped.
    """

    def __init__(
        self,
        broker: BrokerSettings,
        client_id: str,
        topics: Sequence[str] = (),
        on_message: MessageHandler = lambda topic, payload: None,
        on_ready: Callable[[], None] = lambda: None,
        persistent_session: bool = False,
        will: tuple[str, bytes] | None = None,
        on_connect_attempt: Callable[[TcpEndpoints], None] | None = None,
        get_qos: Callable[[str], int] = lambda subscription: 1,
        renewal_topic: str | None = None,
        on_renewal: Callable[[bytes], None] = lambda certificate: None,
        on_read_cycle_end: Callable[[bool], None] = lambda is_backlogged: None,
    ) -> None:
        self._broker = broker
        self._subscriptions = [(topic, get_qos(topic)) for topic in topics]
        self._optional_subscriptions: list[tuple[str, int]] = []
        self._optional_message_id: int | None = None
        self._handlers = [(topic, on_message) for topic in topics]
        self._get_handler = lru_cache(_TOPIC_CACHE_SIZE)(self._find_handler)
        if renewal_topic and broker.tls:
            self.add_handler(renewal_topic, lambda _, certificate: on_renewal(certificate))
        self._is_receiving = True
        self._handler_error_count = 0
        self._on_read_cycle_end = on_read_cycle_end
        self._receive_lock = threading.Lock()
        self._on_ready = on_ready
        self._error_log = RepeatedErrorLog(f"Connected to the broker at {broker}.")
        self._attempt_finished = threading.Event()
        self._should_log_errors = True
        self._error_message: str | None = None

        client = self._client = Client(CallbackAPIVersion.VERSION2, client_id, clean_session=not persistent_session)
        client.manual_ack_set(True)
        client.username_pw_set(broker.username, broker.password)
        if tls := broker.tls:
            client.tls_set_context(context := create_client_tls_context(tls))
            client.on_pre_connect = lambda *_: _reload_certificate(context, tls)
        if will:
            client.will_set(*will, qos=1, retain=True)
        client.max_queued_messages_set(MAX_QUEUED_MESSAGES)
        client.on_socket_open = self._disable_nagle
        client.on_connect = self._handle_connack
        client.on_disconnect = self._handle_disconnect
        client.on_subscribe = self._handle_suback
        client.on_message = self._handle_message
        self._network_loop = NetworkLoop(
            client, (broker.host, broker.port), on_connect_attempt, self._handle_disconnect, self._end_read_cycle
        )

    def add_handler(self, topic_filter: str, on_message: MessageHandler, qos: int = 1) -> None:
        """Subscribe to `topic_filter` too. Call it before connecting. The broker may refuse this subscription."""
        self._optional_subscriptions.append((topic_filter, qos))
        self._handlers.insert(0, (topic_filter, on_message))

    def connect_in_background(self) -> None:
        """Start connecting, and retry until `close`."""
        self._network_loop.start_thread()

    def connect_blocking(self) -> None:
        """Connect and subscribe. Raises WireError if the first attempt fails or exceeds CONNECT_TIMEOUT_SECONDS."""
        self._should_log_errors = False
        self.connect_in_background()
        if not self._attempt_finished.wait(CONNECT_TIMEOUT_SECONDS):
            self._handle_disconnect()
        if error_message := self._error_message:
            self.close()
            raise WireError(error_message)
        self._should_log_errors = True

    def __enter__(self) -> MqttConnection:
        self.connect_blocking()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_connected(self) -> bool:
        return self._client.is_connected()

    def stop_receiving(self) -> None:
        """Leave later messages unacknowledged, so that the broker redelivers them on the next connection.

        The handlers that `add_handler` subscribed at QoS 0 still run, since their messages are not redelivered.
        """
        with self._receive_lock:
            self._is_receiving = False
            self._handlers = [item for item in self._handlers if (item[0], 0) in self._optional_subscriptions]
            self._get_handler.cache_clear()

    def close(self) -> None:
        self._should_log_errors = False
        self._network_loop.stop_thread()

    def publish_message(self, topic: str, payload: bytes, retain: bool = False, qos: int = 1) -> MQTTMessageInfo:
        """While the client is disconnected, a message at QoS 1 is queued, and one at QoS 0 is discarded."""
        message_info = self._client.publish(topic, payload, qos=qos, retain=retain)
        self._network_loop.flush_packets()
        return message_info

    def enqueue_message(self, topic: str, payload: bytes, retain: bool = False) -> MQTTMessageInfo:
        """Like `publish_message`, but a caller can wait for a message that is queued until the next connection."""
        message_info = self.publish_message(topic, payload, retain)
        if message_info.rc != MQTTErrorCode.MQTT_ERR_QUEUE_SIZE:
            message_info.rc = MQTTErrorCode.MQTT_ERR_SUCCESS  # Otherwise `is_published` raises.
        return message_info

    def _disable_nagle(self, client: Client, _: object, stream: Any) -> None:
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _handle_connack(self, client: Client, _: object, flags: object, reason: ReasonCode, __: object) -> None:
        if reason.is_failure:
            self._set_error(f"The broker at {self._broker} refused the connection ({reason}). Check the credentials.")
            return
        if self._optional_subscriptions:
            self._optional_message_id = client.subscribe(self._optional_subscriptions)[1]
        if self._subscriptions:
            client.subscribe(self._subscriptions)
        else:
            self._set_ready()

    def _handle_suback(self, client: Client, _: object, message_id: int, reasons: list[ReasonCode], __: object) -> None:
        if message_id == self._optional_message_id:
            self._optional_message_id = None
        elif any(reason.is_failure for reason in reasons):
            self._set_error(f"The broker at {self._broker} refused a subscription. Check this client's topic rights.")
        else:
            self._set_ready()

    def _handle_message(self, client: Client, _: object, message: MQTTMessage) -> None:
        topic = message.topic
        self._network_loop.cycle_bytes += len(topic) + len(message.payload)
        with self._receive_lock:
            # A persistent session may have the subscriptions of earlier settings, and amqtt sends a new
            # client the retained messages of other clients' subscriptions.
            if handler := self._get_handler(topic):
                try:
                    handler(topic, bytes(message.payload))
                except Exception:  # Unless it is acknowledged, the message returns at every connection.
                    self._handler_error_count += 1
                    if self._handler_error_count.bit_count() == 1:
                        log.exception("Internal error %d, in a message on %r.", self._handler_error_count, topic[:120])
            if self._is_receiving:
                client.ack(message.mid, message.qos)

    def _find_handler(self, topic: str) -> MessageHandler | None:
        return next((handler for pattern, handler in self._handlers if topic_matches_sub(pattern, topic)), None)

    def _end_read_cycle(self, is_backlogged: bool) -> None:
        with self._receive_lock:
            if self._is_receiving:
                self._on_read_cycle_end(is_backlogged)

    def _handle_disconnect(self, *_: object) -> None:
        # A rejected connection also ends in a disconnect, and its message is more specific.
        if self._error_message is None:
            hint = " It also refuses an expired or revoked certificate." if self._broker.tls else ""
            self._set_error(f"Cannot reach the MQTT broker at {self._broker}. Start it, or correct its address.{hint}")

    def _set_ready(self) -> None:
        self._error_message = None
        self._error_log.log_recovery()
        self._on_ready()
        self._attempt_finished.set()

    def _set_error(self, error_message: str) -> None:
        self._error_message = error_message
        if self._should_log_errors:
            self._error_log.log_failure(error_message)
        self._attempt_finished.set()
