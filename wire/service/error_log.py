"""Logging for persistent errors: a service retries indefinitely, but logs each cause once."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

log = logging.getLogger(__name__)


class Failure(NamedTuple):
    cause: str
    start_time: float  # monotonic time of the first failure since the last success


class RepeatedErrorLog:
    """`errors` are the exception types that `catch_errors` expects. `prefix` starts each logged cause."""

    def __init__(self, recovery_message: str, errors: tuple[type[Exception], ...] = (), prefix: str = "") -> None:
        self._recovery_message, self._errors, self._prefix = recovery_message, errors, prefix
        self.failure: Failure | None = None
        self.failure_count = 0  # since the last success

    def log_failure(self, cause: object) -> bool:
        """Log `cause` unless it equals the previous one, and return whether it was logged."""
        self.failure_count += 1
        previous = self.failure
        if is_new := previous is None or str(cause) != previous.cause:
            self.failure = Failure(str(cause), previous.start_time if previous else time.monotonic())
            log.warning("%s%s", self._prefix, cause)
        return is_new

    def log_recovery(self) -> None:
        self.failure_count = 0
        if self.failure is not None:
            self.failure = None
            log.info("%s", self._recovery_message)

    @contextmanager
    def catch_errors(self) -> Iterator[None]:
        """Log and suppress an expected error. A block that raises nothing counts as a recovery."""
        try:
            yield
        except self._errors as error:
            self.log_failure(error)
        else:
            self.log_recovery()
