"""Reservation of loopback ports for servers whose port must be configured before they start."""

import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager

LOOPBACK_HOST = "127.0.0.1"


@contextmanager
def reserve_port() -> Iterator[int]:
    """Yield a free port. On Linux it stays bound without listening, so only a SO_REUSEADDR server can bind it."""
    with socket.socket() as reserving_socket:
        reserving_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserving_socket.bind((LOOPBACK_HOST, 0))
        port = reserving_socket.getsockname()[1]
        if sys.platform != "linux":
            reserving_socket.close()
        yield port
