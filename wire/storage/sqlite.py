"""A node's SQLite databases, which have mode 0600 and a schema version, and are repaired if they are damaged."""

import errno
import fcntl
import logging
import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from wire.errors import WireError
from wire.service import shutdown
from wire.storage import damage, salvage
from wire.storage.salvage import read_version

log = logging.getLogger(__name__)

MAX_SCANNED_BYTES = 32 << 20  # In a larger database, a damaged page is found when a query reads it.

_BUSY_TIMEOUT_SECONDS = 30
_SIDE_FILE_SUFFIXES = ("-wal", "-shm", "-journal")
_checked_files: set[tuple[Path, int]] = set()  # (path, inode): each is checked once per process

Migration = Callable[[sqlite3.Connection], None]


def open_connection(
    path: Path,
    schema_sql: str,
    multithreaded: bool = False,
    migrations: Sequence[Migration] = (),
    after_salvage: Migration | None = None,
) -> sqlite3.Connection:
    """Return a connection, after creating, repairing or migrating the database. Raises WireError for a newer schema.

    `schema_sql` creates version 1, and each of `migrations` converts to the next version. `repair_database` describes
    `after_salvage`. Other processes may use the file concurrently. Threads that share a connection need a lock.
    """
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not path.exists():
        _create_database(path, schema_sql, migrations)
    file_status = path.stat()
    if (path, file_status.st_ino) not in _checked_files or not file_status.st_size:
        reads_rows = file_status.st_size <= MAX_SCANNED_BYTES
        repair_database(path, schema_sql, migrations, after_salvage, reads_rows)
        _checked_files.add((path, path.stat().st_ino))
    try:
        return _connect(path, schema_sql, multithreaded, migrations)
    except sqlite3.Error as error:
        if not salvage.is_damage_error(error):
            raise
    repair_database(path, schema_sql, migrations, after_salvage)
    return _connect(path, schema_sql, multithreaded, migrations)


def repair_database(
    path: Path,
    schema_sql: str,
    migrations: Sequence[Migration] = (),
    after_salvage: Migration | None = None,
    reads_rows: bool = True,
) -> None:
    """If a check confirms damage, set `path` aside and replace it with a database of its readable rows.

    `after_salvage` restores the invariants between tables, in the latest schema. Raises sqlite3.Error or OSError, and
    leaves `path` as it is, if the check or the copy fails for another cause, such as a full disk.
    """
    with _lock_directory(path.parent):
        if not (cause := salvage.find_damage(path, _list_schemas(schema_sql, migrations), reads_rows)):
            return
        version = salvage.read_damaged_version(path) if path.stat().st_size else 0
        applied_migrations = migrations[: version - 1] if version > 0 else migrations
        with _build_replacement(path) as new_path:
            with closing(_connect(new_path, schema_sql, False, applied_migrations)) as connection, connection:
                row_count = salvage.copy_readable_rows(path, connection)
            with closing(_connect(new_path, schema_sql, False, migrations)) as connection, connection:
                if after_salvage:
                    after_salvage(connection)
            _require_checkpoint(new_path)
            with shutdown.defer_exit():
                damage.set_aside_file(path, cause)
                _replace_database(new_path, path)
        log.warning("The new %s has the %d rows that were readable.", path, row_count)


def _create_database(path: Path, schema_sql: str, migrations: Sequence[Migration]) -> None:
    """Create `path` atomically, so that an empty file is always a truncated one."""
    with _lock_directory(path.parent):
        if not path.exists():
            with _build_replacement(path) as new_path:
                _connect(new_path, schema_sql, False, migrations).close()
                _require_checkpoint(new_path)
                _replace_database(new_path, path)


@contextmanager
def _build_replacement(path: Path) -> Iterator[Path]:
    """Yield the path of an empty file, which is removed on exit. The caller holds the directory's lock."""
    new_path = path.with_name(f".{path.name}.new")
    _remove_files(new_path, ("", *_SIDE_FILE_SUFFIXES))
    try:
        # Rows reveal which hosts communicate. SQLite gives its WAL and shared-memory files the same mode.
        new_path.touch(0o600)
        if os.geteuid() == 0:  # A file created under sudo must belong to the node's user.
            os.chown(new_path, path.parent.stat().st_uid, path.parent.stat().st_gid)
        yield new_path
    finally:
        _remove_files(new_path, ("", *_SIDE_FILE_SUFFIXES))


def _require_checkpoint(path: Path) -> None:
    """Raise OSError if the closed database `path` still has a log, since `close` ignores a failed checkpoint."""
    if Path(f"{path}{damage.SQLITE_LOG_SUFFIX}").exists():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))


def _replace_database(new_path: Path, path: Path) -> None:
    _remove_files(path, _SIDE_FILE_SUFFIXES)
    new_path.replace(path)


def _remove_files(path: Path, suffixes: Sequence[str]) -> None:
    for suffix in suffixes:
        Path(f"{path}{suffix}").unlink(missing_ok=True)


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Exclude other threads and processes that create or repair a database in `directory`."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some network file systems cannot lock a directory.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _list_schemas(schema_sql: str, migrations: Sequence[Migration]) -> list[salvage.TableColumns]:
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.executescript(schema_sql)
        schemas = [salvage.read_table_columns(connection)]
        for migrate in migrations:
            migrate(connection)
            schemas.append(salvage.read_table_columns(connection))
    return schemas


def _connect(path: Path, schema_sql: str, multithreaded: bool, migrations: Sequence[Migration]) -> sqlite3.Connection:
    uri = f"{path.absolute().as_uri()}?mode=rw"  # Never create the file: a repair may have just renamed it.
    connection = sqlite3.connect(uri, timeout=_BUSY_TIMEOUT_SECONDS, check_same_thread=not multithreaded, uri=True)
    try:
        version = read_version(connection)
        if version > 1 + len(migrations):
            raise WireError(f"{path} is of format version {version}, from a later release. Upgrade Block-HFL.")
        if version == 0:
            connection.execute("PRAGMA journal_mode = WAL")
            connection.executescript(f"BEGIN IMMEDIATE; {schema_sql}; COMMIT")
        if version <= len(migrations):
            _apply_migrations(connection, migrations)
    except BaseException:
        connection.close()
        raise
    return connection


def _apply_migrations(connection: sqlite3.Connection, migrations: Sequence[Migration]) -> None:
    """Migrate in one transaction. The version is read under its lock, since another process may have migrated."""
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        for migrate in migrations[max(read_version(connection) - 1, 0) :]:
            migrate(connection)
        connection.execute(f"PRAGMA user_version = {1 + len(migrations)}")


def format_database_error(path: Path, error: Exception) -> str:
    return f"Cannot use {path}: {error}. Check its permissions and the free space."
