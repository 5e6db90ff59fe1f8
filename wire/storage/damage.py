"""Sets damaged files and records aside, next to the original. Health reports them by listing the directory."""

import logging
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import msgspec

log = logging.getLogger(__name__)

MAX_DAMAGED_COPIES = 5  # of one file: the first and the latest ones, so that a failing disk does not fill itself
MAX_RECORD_FILE_BYTES = 64 << 20
SQLITE_LOG_SUFFIX = "-wal"

_MARKER = ".damaged-"
_RECORDS_SUFFIX = f"{_MARKER}records"
_COPY_PATTERN = f"{_MARKER}[0-9]*Z"


@dataclass(frozen=True)
class DamagedFile:
    original_name: str
    path: Path  # of the damaged copy, or of the file of damaged records
    time: float  # Unix seconds of the latest damage
    has_records: bool


def set_aside_file(path: Path, cause: object) -> Path:
    """Rename `path`, and its SQLite log if it has one, and return the new path. Raises OSError.

    A rename needs no free space.
    """
    damaged_path = path.with_name(f"{path.name}{_MARKER}{datetime.now(UTC):%Y%m%dT%H%M%S%fZ}")
    with suppress(FileNotFoundError):
        Path(f"{path}{SQLITE_LOG_SUFFIX}").rename(f"{damaged_path}{SQLITE_LOG_SUFFIX}")
    path.rename(damaged_path)
    log.warning("%s is damaged, and is kept as %s: %r", path, damaged_path.name, str(cause)[:300])
    with suppress(OSError):
        os.utime(damaged_path)
        earlier_paths = [copy for copy in _list_copies(path) if copy != damaged_path]
        for excess_path in earlier_paths[1 : 2 - MAX_DAMAGED_COPIES]:
            excess_path.unlink()
            Path(f"{excess_path}{SQLITE_LOG_SUFFIX}").unlink(missing_ok=True)
    return damaged_path


def set_aside_record(path: Path, name: str, record: object, cause: object) -> None:
    """Append `record`, which the database `path` holds as `name`, to a JSON Lines file. Raises OSError.

    Bytes are stored in base64. Past MAX_RECORD_FILE_BYTES only the file's modification time changes.
    """
    records_path = path.with_name(f"{path.name}{_RECORDS_SUFFIX}")
    line = msgspec.json.encode({"name": name, "cause": str(cause)[:300], "record": record})
    with open(records_path, "ab", opener=lambda file_name, flags: os.open(file_name, flags, 0o600)) as file:
        if os.geteuid() == 0:  # A file created under sudo must belong to the node's user.
            os.fchown(file.fileno(), path.parent.stat().st_uid, path.parent.stat().st_gid)
        if file.tell() < MAX_RECORD_FILE_BYTES:
            file.write(line + b"\n")
            file.flush()
            os.fsync(file.fileno())
    os.utime(records_path)
    log.warning("In %s, %s is damaged, and is kept in %s: %r", path, name, records_path.name, str(cause)[:300])


def has_damaged_copy(path: Path) -> bool:
    return bool(_list_copies(path))


def list_damaged_files(directories: Iterable[Path]) -> list[DamagedFile]:
    """Return the latest damaged copy, and the file of damaged records, of each file in `directories`."""
    latest_by_original: dict[tuple[Path, bool], DamagedFile] = {}
    for directory in dict.fromkeys(directories):
        for path in sorted(directory.glob(f"*{_MARKER}*")):
            name, has_records = path.name.partition(_MARKER)[0], path.name.endswith(_RECORDS_SUFFIX)
            if has_records or path.match(f"*{_COPY_PATTERN}"):
                with suppress(OSError):
                    damage_time = min(path.stat().st_mtime, time.time())
                    latest_by_original[directory / name, has_records] = DamagedFile(
                        name, path, damage_time, has_records
                    )
    return list(latest_by_original.values())


def _list_copies(path: Path) -> list[Path]:
    return sorted(copy for copy in path.parent.glob(f"*{_COPY_PATTERN}") if copy.name.startswith(path.name + _MARKER))
