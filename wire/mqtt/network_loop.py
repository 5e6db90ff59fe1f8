"""Runs a paho client through its external event loop API.

paho's `loop_start` has no callback after a burst of messages, and none that reports a connection's local port
before its first packet. Batched scoring needs the former, and the sensor's self-traffic filter the latter.
"""

import logging
import select
import socket
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from paho.mqtt.client import Client

log = logging.getLogger(__name__)

BACKLOG_THRESHOLD_SECONDS = 1.0

_MAX_CYCLE_BYTES = 512 << 10
_KEEPALIVE_SECONDS = 15
_SELECT_TIMEOUT_SECONDS = 1.0
_MIN_RECONNECT_SECONDS, _MAX_RECONNECT_SECONDS = 1, 5


@dataclass(frozen=True)
class TcpEndpoints:
    """The (address, port) of each end of a TCP connection."""

    local: tuple[str, int]
    remote: tuple[str, int]


@dataclass(eq=False)
class NetworkLoop:
    """Connects, reconnects, reads and writes on one thread, which also runs every callback.

    A read cycle handles the messages that have arrived, up to _MAX_CYCLE_BYTES, and then sends their
    acknowledgements. `on_read_cycle_end` receives True if the socket has had unread data after every cycle for
    BACKLOG_THRESHOLD_SECONDS. An exception in a callback or in paho is logged, and the client reconnects.
    """

    client: Client
    address: tuple[str, int]
    on_connect_attempt: Callable[[TcpEndpoints], None] | None
    on_connect_failure: Callable[[], None]
    on_read_cycle_end: Callable[[bool], None]
    cycle_bytes: int = 0  # The client's `on_message` must add each message's size.

    def __post_init__(self) -> None:
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run_connections, name="mqtt", daemon=True)
        self._is_in_cycle_callback = False
        self._reconnect_seconds = _MIN_RECONNECT_SECONDS

    def start_thread(self) -> None:
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        # With this callback set, paho only queues packets, and never writes on a publisher's thread.
        self.client.on_socket_register_write = self._wake_thread
        self._thread.start()

    def stop_thread(self) -> None:
        """Send the queued packets, disconnect, and wait for the thread to exit."""
        self._stopping.set()
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._wake_thread()
            self._thread.join()

    def flush_packets(self) -> None:
        """Write the queued packets now if the caller is `on_read_cycle_end`, which would otherwise delay them."""
        if self._is_in_cycle_callback and threading.current_thread() is self._thread:
            self.client.loop_write()

    def _wake_thread(self, *_: object) -> None:
        if threading.current_thread() is not self._thread:
            with suppress(OSError):  # A wakeup is already pending, or the thread has exited.
                self._wakeup_writer.send(b"\0")

    def _run_connections(self) -> None:
        with self._wakeup_reader, self._wakeup_writer:
            while not self._stopping.is_set():
                try:
                    self._run_connection()
                except Exception:
                    log.exception("The connection to the broker restarts after an internal error.")
                    self._abort_connection()
                self._stopping.wait(self._reconnect_seconds)
                self._reconnect_seconds = min(2 * self._reconnect_seconds, _MAX_RECONNECT_SECONDS)

    def _run_connection(self) -> None:
        try:
            self._connect_client()
        except OSError:
            self.on_connect_failure()
        self._exchange_packets()

    def _abort_connection(self) -> None:
        """Shut down the socket. paho closes it, and discards its partial packet, at the next connection attempt."""
        self._is_in_cycle_callback = False
        stream: Any = self.client.socket()
        if stream:
            with suppress(OSError):
                stream.shutdown(socket.SHUT_RDWR)

    def _connect_client(self) -> None:
        if self.on_connect_attempt is None:
            self.client.connect(*self.address, _KEEPALIVE_SECONDS)
            return
        local_port, candidates = _predict_endpoints(*self.address)
        for endpoints in candidates:
            self.on_connect_attempt(endpoints)
        self.client.connect(*self.address, _KEEPALIVE_SECONDS, bind_port=local_port)
        # paho resolves the host name again, and may get another address.
        stream: Any = self.client.socket()
        if stream and (endpoints := TcpEndpoints(stream.getsockname()[:2], stream.getpeername()[:2])) not in candidates:
            self.on_connect_attempt(endpoints)

    def _exchange_packets(self) -> None:
        """Return when the connection is closed."""
        client, backlog_start, is_disconnecting = self.client, time.monotonic(), False
        while stream := client.socket():
            if client.is_connected():
                self._reconnect_seconds = _MIN_RECONNECT_SECONDS
            if self._stopping.is_set() and not is_disconnecting:
                is_disconnecting = True
                client.disconnect()
            if not self._wait_for_socket(stream, 0):
                self._wait_for_socket(stream, _SELECT_TIMEOUT_SECONDS)
                backlog_start = time.monotonic()
            self.cycle_bytes, previous_bytes = 0, -1
            while previous_bytes < self.cycle_bytes < _MAX_CYCLE_BYTES:
                previous_bytes = self.cycle_bytes
                client.loop_read()
            # Acknowledge first, so that the broker sends more messages during the callback.
            client.loop_write()
            if self.cycle_bytes:
                if is_backlogged := time.monotonic() - backlog_start > BACKLOG_THRESHOLD_SECONDS:
                    backlog_start = time.monotonic()
                self._is_in_cycle_callback = True
                self.on_read_cycle_end(is_backlogged)
                self._is_in_cycle_callback = False
            client.loop_misc()

    def _wait_for_socket(self, stream: Any, timeout_seconds: float) -> bool:
        """Wait for I/O or a wakeup, and return whether `stream` is readable. A wakeup ends only a real wait."""
        if isinstance(stream, ssl.SSLSocket) and stream.pending():  # `select` does not see decrypted bytes.
            return True
        read_sockets = [stream, self._wakeup_reader] if timeout_seconds else [stream]
        readable, _, _ = select.select(read_sockets, [stream] if self.client.want_write() else [], [], timeout_seconds)
        if self._wakeup_reader in readable:
            self._wakeup_reader.recv(4096)
        return stream in readable


def _predict_endpoints(host: str, port: int) -> tuple[int, list[TcpEndpoints]]:
    """Return a free local port, and the endpoints of a connection from it to each routable address of `host`."""
    with socket.socket() as port_socket:
        port_socket.bind(("", 0))
        local_port = port_socket.getsockname()[1]
    candidates = []
    for family, *_, remote_address in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM):
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as route_socket:
            route_socket.connect(remote_address)  # Selects the local address, and sends no packet.
            candidates.append(TcpEndpoints((route_socket.getsockname()[0], local_port), route_socket.getpeername()[:2]))
    return local_port, candidates
