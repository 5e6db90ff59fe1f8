"""An in-process MQTT broker for the demo and for `blockhfl run`.

It cannot verify client certificates, so it listens only on loopback and requires a random password.
"""

import asyncio
import hmac
import logging
import secrets
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import amqtt.broker
from amqtt.errors import BrokerError, ProtocolHandlerError
from amqtt.plugins.base import BaseAuthPlugin
from amqtt.session import Session

from tools.embedded.ports import LOOPBACK_HOST, reserve_port
from wire.errors import WireError
from wire.settings.sections import BrokerSettings

_STOP_TIMEOUT_SECONDS = 2


class PasswordPlugin(BaseAuthPlugin):  # type: ignore[misc]
    @dataclass
    class Config:
        password: str

    async def authenticate(self, *, session: Session) -> bool:
        return hmac.compare_digest((session.password or "").encode(), self.config.password.encode())


def _handle_task_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Log an error of a task that nobody awaits, unless it only means that a client disconnected mid-packet."""
    if not isinstance(context.get("exception"), ProtocolHandlerError | ConnectionError):
        loop.default_exception_handler(context)


def _run_broker(port: int, password: str, started: Future[None], stop_requested: Future[None]) -> None:
    async def serve_until_stopped() -> None:
        listeners = {"default": {"type": "tcp", "bind": f"{LOOPBACK_HOST}:{port}"}}
        plugins = {f"{__name__}.PasswordPlugin": {"password": password}}
        try:
            broker = amqtt.broker.Broker({"listeners": listeners, "plugins": plugins})
            await broker.start()
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(None)
        await asyncio.wrap_future(stop_requested)
        await broker.shutdown()

    with asyncio.Runner() as runner:
        runner.get_loop().set_exception_handler(_handle_task_error)
        runner.run(serve_until_stopped())


@contextmanager
def serve_broker(port: int = 0) -> Iterator[BrokerSettings]:
    """Serve a broker in a thread and yield its settings. Port 0 selects a free port. Raises WireError."""
    for logger_name in ("amqtt", "transitions"):
        logging.getLogger(logger_name).setLevel(logging.CRITICAL)
    password, started, stop_requested = secrets.token_urlsafe(), Future[None](), Future[None]()
    with reserve_port() as free_port:
        port = port or free_port
        # A daemon thread, because some of amqtt's tasks ignore cancellation.
        thread = threading.Thread(target=_run_broker, args=(port, password, started, stop_requested), daemon=True)
        thread.start()
        try:
            started.result()
        except BrokerError:
            raise WireError(f"Port {port} is taken, so the broker cannot start. Choose another.") from None
    try:
        yield BrokerSettings(host=LOOPBACK_HOST, port=port, username="demo", password=password)
    finally:
        stop_requested.set_result(None)
        thread.join(_STOP_TIMEOUT_SECONDS)
