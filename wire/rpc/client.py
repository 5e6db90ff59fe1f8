"""The client of the gateway's gRPC API. Its calls raise WireError."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from wire.errors import WireError
from wire.protocol import MAX_CONTENT_BYTES, MAX_REASON_CHARACTERS, METADATA_KEY, PROTOCOL_VERSION
from wire.rpc import gateway_pb2 as pb
from wire.rpc.gateway_pb2_grpc import GatewayStub
from wire.service.error_log import RepeatedErrorLog
from wire.settings.sections import GatewayEndpoint, TlsSettings
from wire.tls import NodeIdentity, get_certificate_mtime_ns, load_client_credentials

_FRAMING_BYTES = 1024
MAX_MESSAGE_BYTES = MAX_CONTENT_BYTES + _FRAMING_BYTES
CALL_TIMEOUT_SECONDS = 120
HELLO_TIMEOUT_SECONDS = 10
METADATA = ((METADATA_KEY, str(PROTOCOL_VERSION)),)
MAX_CONCURRENT_DELIVERIES = 8  # in flight to one peer
PING_INTERVAL_MS = 20_000
# A small compressed message could expand to any size.
NO_COMPRESSION_OPTIONS = {"grpc.compression_enabled_algorithms_bitset": 1, "grpc.per_message_decompression": 0}


class GatewayClient:
    def __init__(
        self,
        endpoint: GatewayEndpoint,
        tls: TlsSettings,
        max_content_bytes: int = MAX_CONTENT_BYTES,
        fetch_timeout_seconds: float = CALL_TIMEOUT_SECONDS,
    ) -> None:
        self.endpoint = endpoint
        self._fetch_timeout_seconds = fetch_timeout_seconds
        options = {
            **NO_COMPRESSION_OPTIONS,
            "grpc.default_authority": NodeIdentity.for_gateway(endpoint.name).dns_name,
            "grpc.enable_http_proxy": 0,
            "grpc.max_receive_message_length": max_content_bytes + _FRAMING_BYTES,
            "grpc.initial_reconnect_backoff_ms": 100,
            "grpc.max_reconnect_backoff_ms": 2000,
            # Keepalive pings detect a half-open connection, as after a link failure.
            "grpc.keepalive_time_ms": PING_INTERVAL_MS,
            "grpc.http2.ping_timeout_ms": PING_INTERVAL_MS,
            "grpc.http2.max_pings_without_data": 0,
        }
        self._tls, self._options = tls, list(options.items())
        self._channels: list[grpc.Channel] = []
        self._channel_lock, self._is_closed = threading.Lock(), False
        self._open_channel()
        self._error_log = RepeatedErrorLog(f"Gateway {endpoint.name} accepts messages again.")
        self._delivery_slots = threading.BoundedSemaphore(MAX_CONCURRENT_DELIVERIES)

    def _open_channel(self) -> None:
        """Open a channel with the current certificate. The previous one stays open for calls in flight."""
        credentials, self._certificate_mtime_ns = (
            load_client_credentials(self._tls),
            get_certificate_mtime_ns(self._tls),
        )
        self._channels.append(grpc.secure_channel(self.endpoint.dial, credentials, self._options))
        self._current_stub = GatewayStub(self._channels[-1])
        while len(self._channels) > 2:
            self._channels.pop(0).close()

    def _get_stub(self) -> Any:
        """Return the stub. A channel's certificate is fixed, so a renewal opens a new channel."""
        if self._is_closed:
            raise WireError(f"Gateway {self.endpoint.name} is no longer a peer.")
        with self._channel_lock, contextlib.suppress(OSError, WireError):
            if get_certificate_mtime_ns(self._tls) != self._certificate_mtime_ns:
                self._open_channel()
        return self._current_stub

    def get_gateway_time(self) -> float:
        """Return the gateway's Unix time."""
        greeting: pb.Greeting = self._call_method(self._get_stub().Hello, pb.HelloRequest(), HELLO_TIMEOUT_SECONDS)
        return greeting.time

    def exchange_member_directory(self, serial: int, data: bytes = b"") -> pb.Listing:
        timeout_seconds = CALL_TIMEOUT_SECONDS if data else HELLO_TIMEOUT_SECONDS
        listing: pb.Listing = self._call_method(
            self._get_stub().Exchange, pb.Listing(serial=serial, data=data), timeout_seconds
        )
        return listing

    def request_summary(self, on_response: Callable[[pb.SiteSummary | grpc.StatusCode], None]) -> None:
        """Call `on_response`, on another thread, with the site's summary or the status code of the failure."""
        call = self._get_stub().Summarize.future(pb.SummaryRequest(), timeout=HELLO_TIMEOUT_SECONDS, metadata=METADATA)
        call.add_done_callback(
            lambda _: on_response(call.result() if call.code() == grpc.StatusCode.OK else call.code())
        )

    def _call_method(self, method: Any, request: object, timeout_seconds: float) -> Any:
        try:
            return method(request, timeout=timeout_seconds, metadata=METADATA)
        except grpc.RpcError as error:
            raise self._convert_error(error) from error

    def watch_views(self) -> Iterator[pb.View]:
        try:
            yield from self._get_stub().Watch(pb.WatchRequest(), metadata=METADATA)
        except grpc.RpcError as error:
            raise self._convert_error(error) from error

    def submit_update(self, round: int, parent: str, data: bytes) -> None:
        self._call_method(
            self._get_stub().Submit, pb.Update(round=round, parent=parent, data=data), CALL_TIMEOUT_SECONDS
        )

    def fetch_block(self, cid: str, max_bytes: int) -> bytes:
        """Return the gateway's unverified bytes for `cid`. The caller must verify their hash."""
        try:
            data: bytes = (
                self._get_stub()
                .Fetch(pb.FetchRequest(cid=cid), timeout=self._fetch_timeout_seconds, metadata=METADATA)
                .data
            )
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise WireError(
                    f"Gateway {self.endpoint.name} took more than {self._fetch_timeout_seconds:g} s to send {cid}."
                ) from error
            raise self._convert_error(error) from error
        if len(data) > max_bytes:
            raise WireError(f"Gateway {self.endpoint.name} sent more than {max_bytes} bytes for {cid}.")
        return data

    def send_message(self, data: bytes) -> None:
        """Send `data` asynchronously. It may be lost; the round protocol retransmits."""
        if self._delivery_slots.acquire(blocking=False):
            call = self._get_stub().Deliver.future(
                pb.Content(data=data), timeout=CALL_TIMEOUT_SECONDS, metadata=METADATA, wait_for_ready=True
            )
            call.add_done_callback(self._finish_delivery)

    def _finish_delivery(self, call: grpc.RpcError) -> None:
        self._delivery_slots.release()
        if call.code() == grpc.StatusCode.OK:
            self._error_log.log_recovery()
        elif call.code() != grpc.StatusCode.CANCELLED:
            self._error_log.log_failure(self._convert_error(call))

    def close(self) -> None:
        self._is_closed = True
        for channel in self._channels:
            channel.close()

    def _convert_error(self, error: grpc.RpcError) -> WireError:
        gateway_label = f"{self.endpoint.name} at {self.endpoint.dial}"
        if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
            return WireError(
                f"Cannot reach gateway {gateway_label}.",
                hint="Check that it runs, and that both ends hold certificates of the same federation.",
            )
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            return WireError(
                f"Gateway {gateway_label} does not support protocol {PROTOCOL_VERSION}.",
                hint="Run one release on both.",
            )
        # The peer's text is logged, where a line break could forge an entry.
        reason = (error.details() or "")[:MAX_REASON_CHARACTERS]
        return WireError(f"Gateway {gateway_label}: {reason if reason.isprintable() else repr(reason)}")
