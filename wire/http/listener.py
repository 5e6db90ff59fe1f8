"""The listening socket and the TLS context of a node's HTTP server."""

import socket
import ssl
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from wire.errors import WireError
from wire.settings.sections import ListenerSettings


def create_server_tls_context(
    http: ListenerSettings, node_credentials: tuple[Path, Path] | None
) -> ssl.SSLContext | None:
    """Return the TLS context, or None for plain HTTP. Raises WireError if the certificate is missing or invalid.

    `node_credentials` are the node's certificate and key, which are used if `http` specifies none.
    """
    if not http.uses_tls:
        return None
    key_pair_paths = (http.certificate, http.key) if http.certificate and http.key else node_credentials
    if key_pair_paths is None:
        raise WireError("Beyond loopback the API needs TLS. Set `http.certificate` and `http.key`.")
    return _create_reloading_context(*key_pair_paths)


def create_listening_socket(http: ListenerSettings) -> socket.socket:
    host = http.address[0]
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server(http.address, family=family, dualstack_ipv6=host == "::")
    except OSError, ValueError:
        raise WireError(
            f"Cannot listen on {http.listen}: the port is taken, or the address is not this machine's. "
            "Stop what uses it, or change `http.listen`."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _create_reloading_context(certificate: Path, key: Path) -> ssl.SSLContext:
    """Return a context that reloads changed files before a handshake, so that a renewal needs no restart."""

    @lru_cache(1)
    def load_context(*_: int) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, key, password="")
        return context

    def select_context(connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        with suppress(OSError):  # During a renewal the files may not match, and the initial context is used.
            connection.context = load_context(certificate.stat().st_mtime_ns, key.stat().st_mtime_ns)

    try:
        initial_context = load_context()
    except OSError as error:
        raise WireError(f"{certificate} and {key} must be a PEM certificate and its key: {error.strerror}") from None
    initial_context.sni_callback = select_context
    return initial_context
