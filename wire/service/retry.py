"""Loops that repeat a job, retry it after an expected error, and log each cause once."""

import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from wire.service.error_log import RepeatedErrorLog

if TYPE_CHECKING:
    import asyncio

BACKOFF_FACTOR = 1.5


def repeat_until_stopped(
    job: Callable[[], float | None],
    stopping: threading.Event,
    interval: float,
    error_log: RepeatedErrorLog | None = None,
    *,
    initial_delay: float = 0,
    max_retry_interval: float | None = None,
) -> None:
    """Call `job` until `stopping` is set, waiting `interval` seconds, or as many as it returns, in between.

    The errors that `error_log` expects are logged and retried, with backoff up to `max_retry_interval`.
    Any other error is raised.
    """
    error_log = error_log or RepeatedErrorLog("")
    delay = initial_delay
    while not stopping.wait(delay):
        next_delay = None
        with error_log.catch_errors():
            next_delay = job()
        if max_retry_interval and error_log.failure_count > 1:
            delay = min(BACKOFF_FACTOR * delay, max_retry_interval)
        else:
            delay = interval if next_delay is None else next_delay


async def repeat_until_cancelled(
    job: Callable[[], Awaitable[object]], wakeup: asyncio.Event, interval: float, error_log: RepeatedErrorLog
) -> None:
    """Like `repeat_until_stopped`, for a job on the event loop. Setting `wakeup` ends the current wait."""
    import asyncio  # Agents have no event loop, so they avoid this slow import.

    while True:
        wakeup.clear()
        with error_log.catch_errors():
            await job()
        with suppress(TimeoutError):
            async with asyncio.timeout(interval):
                await wakeup.wait()
