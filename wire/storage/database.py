"""A thread-safe SQLite database that repairs itself when a transaction finds damage."""

import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from wire.storage import salvage, sqlite


class Database:
    """`pragmas` are executed on each new connection. `sqlite.open_connection` describes the other arguments."""

    def __init__(
        self,
        path: Path,
        schema_sql: str,
        migrations: Sequence[sqlite.Migration] = (),
        pragmas: str = "",
        after_salvage: sqlite.Migration | None = None,
    ) -> None:
        self.path = path
        self.generation = 0  # incremented when the file has been replaced, by any thread or process
        self._schema_sql, self._migrations = schema_sql, migrations
        self._pragmas, self._after_salvage = pragmas, after_salvage
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        self._inode: int | None = None
        self._is_in_transaction = False

    @property
    def connection(self) -> sqlite3.Connection:
        """The connection to the current file. Raises sqlite3.Error, OSError, or WireError for a newer schema."""
        with self._lock:
            if self._connection and not self._is_in_transaction and self._read_inode() != self._inode:
                self.close()
            if self._connection is None:
                connection = sqlite.open_connection(
                    self.path, self._schema_sql, True, self._migrations, self._after_salvage
                )
                connection.executescript(self._pragmas)
                self.generation += self._inode not in (None, inode := self._read_inode())
                self._connection, self._inode = connection, inode
            return self._connection

    @contextmanager
    def open_transaction(self) -> Iterator[sqlite3.Connection]:
        """Yield the connection, and commit or roll back. A nested call joins the outer transaction.

        After damage the database is repaired, and the error is still raised, so the caller can retry.
        """
        with self._lock:
            connection = self.connection
            if self._is_in_transaction:
                yield connection
                return
            self._is_in_transaction = True
            try:
                with connection:
                    yield connection
            except sqlite3.Error as error:
                if salvage.is_damage_error(error):
                    # The connection stays open until the file is renamed, so that it writes no checkpoint to it.
                    try:
                        sqlite.repair_database(self.path, self._schema_sql, self._migrations, self._after_salvage)
                    finally:
                        self.close()
                raise
            finally:
                self._is_in_transaction = False

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
                self._connection = None

    def _read_inode(self) -> int | None:
        try:
            return self.path.stat().st_ino
        except FileNotFoundError:
            return None
