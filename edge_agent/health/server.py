"""A device's health, readiness and metrics over HTTP. docs/api.md describes them."""

import logging
import socket
import ssl
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import BaseServer, ThreadingMixIn
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from edge_agent.health.status import HealthStatus
from wire.http.listener import create_listening_socket, create_server_tls_context
from wire.http.token import ensure_token, is_authorized
from wire.settings.sections import ListenerSettings, TlsSettings

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 8  # The oldest is closed at the limit, so idle connections cannot block a probe.
IDLE_TIMEOUT_SECONDS = 10

_GAUGES = {
    "round": "Round of the installed model.",
    "model_age_seconds": "Seconds since the current weights were installed.",
    "epoch": "Epoch of the newest roster received.",
}
_COUNTERS = {
    "scored": "Rows scored.",
    "dropped": "Rows dropped because the queue was full.",
    "lost": "Rows missing from a sensor's sequence.",
    "repeated": "Duplicate rows received.",
    "muted": "Flagged rows that a rule muted.",
    "malformed": "Messages that could not be decoded.",
    "alerts": "Alerts raised.",
    "alerts_dropped": "Alerts dropped because a queue was full.",
    "packets": "Packets read.",
    "ignored": "Packets of Block-HFL's own traffic.",
    "published": "Rows that the broker has acknowledged.",
    "missed": "Packets dropped by the kernel.",
}


@contextmanager
def run_health_server(
    health_status: HealthStatus, http: ListenerSettings, token_file: Path, node_tls: TlsSettings | None
) -> Iterator[None]:
    tls = create_server_tls_context(http, (node_tls.certificate, node_tls.key) if node_tls else None)
    token = ensure_token(token_file)
    with create_listening_socket(http) as listener:
        server = _HealthServer(listener, tls, token, health_status)
        threading.Thread(target=server.serve_forever, name="http", daemon=True).start()
        scheme = "https" if tls else "http"
        log.info("Health and metrics are at %s://%s, and their token in %s.", scheme, http.listen, token_file)
        try:
            yield
        finally:
            server.shutdown()


class _DeviceMetricsCollector(Collector):
    def __init__(self, health: HealthStatus) -> None:
        self._health = health

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily(
            "blockhfl_ready", "Whether the device is ready.", not self._health.get_readiness_errors()
        )
        metrics = self._health.get_metrics()
        for family, descriptions in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, description in descriptions.items():
                if isinstance(value := metrics.get(name), int):
                    yield family(f"blockhfl_{self._health.role}_{name}", description, value)
        if isinstance(unparsed_counts := metrics.get("unparsed"), dict):
            unparsed = CounterMetricFamily(
                f"blockhfl_{self._health.role}_unparsed", "Packets that were not fully parsed.", labels=["reason"]
            )
            for reason, count in unparsed_counts.items():
                unparsed.add_metric([reason], count)
            yield unparsed


class _HealthServer(ThreadingMixIn, BaseServer):
    daemon_threads = True

    def __init__(self, listener: socket.socket, tls: ssl.SSLContext | None, token: str, health: HealthStatus) -> None:
        super().__init__(listener.getsockname(), _HealthRequestHandler)
        listener.setblocking(False)
        self._listener, self._tls, self.token, self.health = listener, tls, token, health
        self._connections: deque[socket.socket] = deque()
        self.registry = CollectorRegistry()
        self.registry.register(_DeviceMetricsCollector(health))
        ProcessCollector(registry=self.registry)

    def fileno(self) -> int:
        return self._listener.fileno()

    def get_request(self) -> tuple[socket.socket, Any]:
        connection, address = self._listener.accept()
        if self._tls:  # The handshake happens at the first read, on the connection's own thread.
            connection = self._tls.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
        self._connections = deque(client for client in self._connections if client.fileno() >= 0)
        if len(self._connections) >= MAX_CONNECTIONS:
            with suppress(OSError):  # SSLSocket.shutdown would discard the TLS state that the handler thread uses.
                socket.socket.shutdown(self._connections.popleft(), socket.SHUT_RDWR)
        self._connections.append(connection)
        return connection, address

    def close_request(self, request: Any) -> None:
        request.close()


class _HealthRequestHandler(BaseHTTPRequestHandler):
    server: _HealthServer
    timeout = IDLE_TIMEOUT_SECONDS

    def handle(self) -> None:
        with suppress(OSError, ValueError):
            super().handle()

    def log_message(self, format: str, *arguments: Any) -> None:
        """Log nothing, since the request line is untrusted input."""

    def version_string(self) -> str:
        return "blockhfl"

    def do_GET(self) -> None:
        path, health = self.path.partition("?")[0], self.server.health
        if path == "/healthz":
            self._send_text(*((200, "ok") if health.is_alive else (503, "stuck")))
        elif not is_authorized(self.headers.get("Authorization", ""), self.server.token):
            self._send_text(401, f"Send `Authorization: Bearer TOKEN`, from the {health.role}'s token file.")
        elif path == "/readyz":
            errors = (
                health.get_readiness_errors() if health.is_alive else ["The main loop is stalled. Restart the service."]
            )
            self._send_text(503 if errors else 200, "\n".join(errors) or "ok")
        elif path == "/metrics":
            self._send_text(200, generate_latest(self.server.registry).decode().rstrip(), CONTENT_TYPE_LATEST)
        else:
            self._send_text(404, "Request /healthz, /readyz or /metrics.")

    def _send_text(self, status: int, text: str, content_type: str = "text/plain; charset=utf-8") -> None:
        body = f"{text}\n".encode()
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        if status == 401:
            self.send_header("WWW-Authenticate", "Bearer")
        self.end_headers()
        self.wfile.write(body)
