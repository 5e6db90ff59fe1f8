"""Writes the backup of a node, which may be running.

Every SQLite database is pinned by a read transaction before any is copied, so all are from one moment. Services
replace their other files atomically.
"""

import contextlib
import logging
import os
import sqlite3
import time
import zipfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

import msgspec

from tools.backup.archive import FILE_PREFIX, FORMAT_VERSION, MANIFEST_NAME, BackupManifest, is_backup_file
from tools.backup.node_files import NodeFiles
from tools.errors import RunError
from wire.service import shutdown
from wire.storage import salvage
from wire.storage.damage import SQLITE_LOG_SUFFIX
from wire.storage.sqlite import format_database_error

log = logging.getLogger(__name__)

_SQLITE_MAGIC = b"SQLite format 3\0"
_BUSY_TIMEOUT_SECONDS = 30


def create_backup(directory: Path, output_path: Path, variables: Mapping[str, str]) -> BackupManifest:
    """Write the node in `directory` to `output_path`. Raises RunError, WireError or OSError, writing nothing."""
    if output_path.exists() and not is_backup_file(output_path):
        raise RunError(f"{output_path} exists, and is not a backup. Name another file, or remove it.")
    if not output_path.absolute().parent.is_dir():
        raise RunError(f"The directory of {output_path} does not exist. Create it, or name another file.")
    node_files = NodeFiles.from_directory(directory, variables)
    with contextlib.ExitStack() as stack:
        # Beside the output, since /tmp may be in memory.
        staging_directory = Path(stack.enter_context(shutdown.temporary_directory(".backup-", output_path.parent)))
        staged_path, snapshots = staging_directory / "backup.zip", {}
        for backup_path, path in [item for item in node_files.walk_paths() if _is_database(item[1])]:
            if connection := _pin_snapshot(path):
                snapshots[backup_path] = stack.enter_context(contextlib.closing(connection))
        with staged_path.open("wb") as file:
            os.fchmod(file.fileno(), 0o600)  # It holds the node's keys.
            with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
                manifest = _write_members(archive, node_files, snapshots, staging_directory / "snapshot")
            file.flush()
            os.fsync(file.fileno())
        staged_path.replace(output_path)
    return manifest


def _is_database(path: Path) -> bool:
    """This opens the file, so it must precede every connection: closing a descriptor drops SQLite's locks."""
    if ".damaged-" in path.name or path.is_dir():
        return False
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        return file.read(len(_SQLITE_MAGIC)) == _SQLITE_MAGIC
    return False


def _pin_snapshot(path: Path) -> sqlite3.Connection | None:
    """Return a connection in a read transaction, or None if the database is damaged."""
    uri = f"{path.absolute().as_uri()}?mode=rw"
    with contextlib.ExitStack() as stack:
        try:
            connection = sqlite3.connect(uri, timeout=_BUSY_TIMEOUT_SECONDS, uri=True, isolation_level=None)
            stack.callback(connection.close)
            connection.execute("BEGIN")
            connection.execute("SELECT count(*) FROM sqlite_schema").fetchall()
        except sqlite3.Error as error:
            _check_is_damage(path, error)
            return None
        stack.pop_all()
        return connection


def _check_is_damage(path: Path, error: sqlite3.Error) -> None:
    if not salvage.is_damage_error(error):
        raise RunError(format_database_error(path, error)) from None
    log.warning("%s is damaged, and is copied as it is: %s.", path, error)


def _write_members(
    archive: zipfile.ZipFile,
    node_files: NodeFiles,
    snapshots: Mapping[PurePosixPath, sqlite3.Connection],
    snapshot_path: Path,
) -> BackupManifest:
    start_time, directories, files = time.time(), [], []
    for backup_path, path in node_files.walk_paths():
        member_name, source_path = f"{FILE_PREFIX}{backup_path}", path
        if path.is_dir():
            directories.append(str(backup_path))
            continue
        if content := node_files.rewritten_settings.get(backup_path):
            archive.writestr(member_name, content)
        elif connection := snapshots.get(backup_path):
            source_path = _copy_snapshot(connection, path, snapshot_path)
            archive.write(source_path, member_name)
            snapshot_path.unlink(missing_ok=True)
        elif is_backup_file(path):
            continue
        else:
            try:
                archive.write(path, member_name)
            except FileNotFoundError:  # The service has pruned or rotated it.
                continue
        files.append(str(backup_path))
        if source_path == path:  # Unlike a snapshot, a damaged database lacks the commits in its write-ahead log.
            with contextlib.suppress(FileNotFoundError):
                if (log_path := Path(f"{path}{SQLITE_LOG_SUFFIX}")).is_file():
                    archive.write(log_path, member_name + SQLITE_LOG_SUFFIX)
                    files.append(f"{backup_path}{SQLITE_LOG_SUFFIX}")
    manifest = BackupManifest(FORMAT_VERSION, start_time, tuple(directories), tuple(files))
    archive.writestr(MANIFEST_NAME, msgspec.json.encode(manifest))
    return manifest


def _copy_snapshot(connection: sqlite3.Connection, source_path: Path, snapshot_path: Path) -> Path:
    """Return the file to archive: `snapshot_path`, or `source_path` if the database is damaged."""
    try:
        with contextlib.closing(connection), contextlib.closing(sqlite3.connect(snapshot_path)) as snapshot:
            snapshot.execute("PRAGMA synchronous = OFF")
            connection.backup(snapshot)
    except sqlite3.Error as error:
        _check_is_damage(source_path, error)
        return source_path
    return snapshot_path
