"""Starts the optional health server, whose libraries are imported only if it is enabled."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from edge_agent.health.status import HealthStatus
from wire.http.token import TOKEN_FILE_NAME
from wire.settings.sections import ListenerSettings, TlsSettings


def serve_http(
    health_status: HealthStatus, http: ListenerSettings | None, token_directory: Path, node_tls: TlsSettings | None
) -> AbstractContextManager[None]:
    """Serve HTTP during the block if `http` is set. The token file defaults to one in `token_directory`."""
    if http is None:
        return nullcontext()
    from edge_agent.health.server import run_health_server  # Lazy: only a listening device needs it.

    return run_health_server(health_status, http, http.token or token_directory / TOKEN_FILE_NAME, node_tls)
