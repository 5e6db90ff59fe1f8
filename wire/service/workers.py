"""A service's worker threads. An error in one stops the service, which would otherwise still look healthy."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future

from wire.errors import WireError
from wire.service import shutdown

log = logging.getLogger(__name__)


class WorkerError(WireError):
    """A worker thread raised the exception in `__cause__`."""


class Workers:
    """Daemon threads, so that one blocked in a network call does not delay the exit.

    `stopping` is set at the first error and when the `with` block ends; a service also passes `stopping.set`
    to `shutdown.on_request`. Leaving the block raises WorkerError if a worker failed.
    """

    def __init__(self, service_name: str) -> None:
        self.stopping = threading.Event()
        self._service_name = service_name
        self._error: BaseException | None = None

    def __enter__(self) -> Workers:
        return self

    def __exit__(self, *_: object) -> None:
        self.stopping.set()
        if error := self._error:
            raise WorkerError(f"The {self._service_name} stopped on an internal error: {error!r}") from error

    def start(self, name: str, target: Callable[[], object]) -> Future[None]:
        """Run `target` on a new thread. An error after `stopping` is set is reported only by `join`."""
        future: Future[None] = Future()

        def run_worker() -> None:
            try:
                target()
            except Exception as error:
                if not self.stopping.is_set():
                    self.report_error(error)
                future.set_exception(error)
            else:
                future.set_result(None)

        threading.Thread(target=run_worker, name=name, daemon=True).start()
        return future

    def join(self, worker: Future[None]) -> None:
        """Wait until `worker` ends, and report its error, if any."""
        if error := worker.exception():
            self.report_error(error)

    def report_error(self, error: BaseException) -> None:
        """Pass `error` to the main thread, from any thread. Only the first error is kept."""
        if self._error is None:
            self._error = error
            log.error("The %s stops on an internal error.", self._service_name, exc_info=error)
            shutdown.set_failed()
            self.stopping.set()
