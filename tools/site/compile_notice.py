"""Tells the user when Numba must compile, since nothing is detected until it has finished."""

import functools
import logging

from numba.core import event

log = logging.getLogger(__name__)


@functools.cache
def _log_notice_once() -> None:
    log.warning(
        "The kernels are not compiled for this user and machine, so detection starts in a minute or two. "
        "This happens once. To avoid the wait, run blockhfl compile after each installation."
    )


class _CompileListener(event.Listener):  # type: ignore[misc]
    def on_start(self, _: object) -> None:
        _log_notice_once()

    def on_end(self, _: object) -> None:
        """Numba requires this method."""


def announce_compilation() -> None:
    """Log a notice when a kernel is first compiled. Loading one from the cache raises no such event."""
    event.register("numba:compile", _CompileListener())
