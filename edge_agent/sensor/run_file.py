"""The counters of a sensor's latest runs, in shared memory. They survive a crash of the process, and wear no disk."""

import fcntl
import hashlib
import os
from contextlib import suppress
from pathlib import Path

import msgspec

from wire.messages.status import MAX_PREVIOUS_RUNS, RunCounters

DIRECTORY = Path("/dev/shm")
_FILE_BYTES = 4096  # One write of one page is complete even if the process is killed.


class RunFile:
    """It does nothing without a `kit_directory`, if the file cannot be used, or if another sensor holds it."""

    def __init__(self, kit_directory: Path | None) -> None:
        self.previous_runs: tuple[RunCounters, ...] = ()
        self._descriptor: int | None = None
        if kit_directory is None:
            return
        kit_hash = hashlib.blake2b(os.fsencode(kit_directory.absolute()), digest_size=8).hexdigest()
        with suppress(OSError, msgspec.DecodeError, UnicodeError):
            self._descriptor = _open_private_file(DIRECTORY / f"blockhfl-sensor-{os.geteuid()}-{kit_hash}")
            runs = msgspec.json.decode(os.pread(self._descriptor, _FILE_BYTES, 0), type=tuple[RunCounters, ...])
            self.previous_runs = runs[-MAX_PREVIOUS_RUNS:]

    def write_counters(self, counters: RunCounters) -> None:
        if self._descriptor is not None:
            with suppress(OSError):
                os.pwrite(self._descriptor, msgspec.json.encode((*self.previous_runs, counters)).ljust(_FILE_BYTES), 0)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def _open_private_file(path: Path) -> int:
    """Return a locked descriptor. Raises OSError, also for another user's file: anyone may write to DIRECTORY."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        status = os.fstat(descriptor)
        if (status.st_uid, status.st_nlink) != (os.geteuid(), 1):
            raise PermissionError(path)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
