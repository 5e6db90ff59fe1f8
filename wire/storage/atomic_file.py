"""Atomic file replacement: after a crash or power loss, a file has its old or its new content."""

import contextlib
import fcntl
import os
import tempfile
from functools import lru_cache
from pathlib import Path

from wire.service import shutdown

_TEMPORARY_SUFFIX = ".blockhfl.partial"


def write_atomically(path: Path, data: bytes, mode: int = 0o644) -> None:
    """Replace `path` with `data`, creating missing directories. Concurrent writers are safe. Raises OSError."""
    try:
        with shutdown.defer_exit():  # A shutdown must not leave a temporary file.
            _replace_file(path, data, mode)
    except OSError as error:
        # Report the destination path, not the temporary file's.
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


def _replace_file(path: Path, data: bytes, mode: int) -> None:
    _create_directory(path.parent)
    _remove_stale_files(path.parent)
    # mkstemp creates the file as 0600, so a secret is never readable by others, even briefly.
    descriptor, temporary_name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.", suffix=_TEMPORARY_SUFFIX)
    temporary_path = Path(temporary_name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            with contextlib.suppress(OSError):  # Without flock support, no stale file is removed either.
                fcntl.flock(file, fcntl.LOCK_EX)
            file.write(data)
            file.flush()
            os.fchmod(descriptor, mode)
            os.fsync(descriptor)
            temporary_path.replace(path)
    except BaseException:
        temporary_path.unlink(missing_ok=True)
        raise
    _sync_directory(path.parent)


@lru_cache(64)
def _remove_stale_files(directory: Path) -> None:
    """Remove the temporary files of killed writers, once per directory. An active writer's is locked or empty."""
    for temporary_path in directory.glob(f".*{_TEMPORARY_SUFFIX}"):
        with contextlib.suppress(OSError), temporary_path.open("r+b") as file:
            if os.fstat(file.fileno()).st_size:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                temporary_path.unlink()


def _create_directory(directory: Path) -> None:
    if not directory.is_dir():
        _create_directory(directory.parent)
        directory.mkdir(exist_ok=True)
        _sync_directory(directory.parent)


def _sync_directory(directory: Path) -> None:
    """Flush `directory`, without which a new entry may not survive a power loss."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
