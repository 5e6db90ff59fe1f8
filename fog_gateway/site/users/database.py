"""The SQLite file of users and the audit log. A gateway and `blockhfl user` may use it at the same time."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from wire.errors import WireError
from wire.storage.database import Database
from wire.storage.sqlite import format_database_error

USERS_FILE_NAME = "users.sqlite"

_SCHEMA_SQL = """
CREATE TABLE IF NOT EXISTS users (
    name TEXT PRIMARY KEY, role TEXT, created REAL, created_by TEXT, token_hash BLOB UNIQUE
);
CREATE TABLE IF NOT EXISTS audit (
    number INTEGER PRIMARY KEY AUTOINCREMENT, time REAL, user TEXT, action TEXT, target TEXT, detail TEXT
);
CREATE INDEX IF NOT EXISTS audit_by_target ON audit (target)
"""


class UserDatabaseError(WireError):
    """The user database cannot be read or written."""


class UserDatabase:
    """It is opened at its first use, so the token file works even if this database does not."""

    def __init__(self, state_directory: Path) -> None:
        self._database = Database(state_directory / USERS_FILE_NAME, _SCHEMA_SQL)

    @contextmanager
    def open_transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._database.open_transaction() as connection:
                yield connection
        except (sqlite3.Error, OSError) as error:
            raise UserDatabaseError(format_database_error(self._database.path, error)) from error

    def close(self) -> None:
        self._database.close()
