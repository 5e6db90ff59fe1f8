"""Serves the API on a dedicated thread, so that requests never block a round."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp

from wire.http.listener import create_listening_socket, create_server_tls_context
from wire.settings.sections import ListenerSettings

MAX_CONNECTIONS = 256
SHUTDOWN_TIMEOUT_SECONDS = 1


@contextmanager
def serve_in_background(
    app: ASGIApp, http_settings: ListenerSettings, default_tls_paths: tuple[Path, Path] | None = None
) -> Iterator[None]:
    """Serve `app` until exit. `default_tls_paths` is the (certificate, key) used if `http_settings` has none."""
    config = uvicorn.Config(
        app,
        http="h11",
        ws="none",
        loop="asyncio",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        limit_concurrency=MAX_CONNECTIONS,
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
    )
    config.load()
    config.ssl = create_server_tls_context(http_settings, default_tls_paths)
    server = uvicorn.Server(config)
    with create_listening_socket(http_settings) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
        thread.start()
        try:
            yield
        finally:
            server.should_exit = True
            thread.join(2 * SHUTDOWN_TIMEOUT_SECONDS)
