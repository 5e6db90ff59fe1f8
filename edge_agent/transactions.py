"""Transactions on an agent's databases, which the agent and the `label` command may use concurrently."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

from models.errors import DataError
from wire.errors import WireError
from wire.storage import sqlite
from wire.storage.database import Database


@contextmanager
def open_transaction(database: Database, stays_open: bool = False) -> Iterator[sqlite3.Connection]:
    """Like `database.open_transaction`, but raise DataError, and close the connection unless `stays_open`."""
    try:
        with database.open_transaction() as connection:
            yield connection
    except (sqlite3.Error, OSError) as error:
        raise DataError(sqlite.format_database_error(database.path, error)) from error
    except WireError as error:
        raise DataError(str(error)) from None
    finally:
        if not stays_open:
            database.close()
