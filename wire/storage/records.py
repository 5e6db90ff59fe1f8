"""Decodes the records of a SQLite table, and sets the damaged ones aside."""

import sqlite3
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from wire.errors import WireError
from wire.storage.damage import set_aside_record

_DECODE_ERRORS = (ValueError, TypeError, RecursionError, zlib.error, WireError)


def decode_record[Data, Record](
    connection: sqlite3.Connection,
    name: str,
    data: Data,
    decode: Callable[[Data], Record],
    delete_row: Callable[[], object],
    path: Path | None = None,
) -> Record | None:
    """Return `decode(data)`, or None if `data` is damaged. `path` defaults to the file of `connection`.

    `delete_row` is called once a copy of damaged `data` is stored. A full disk postpones that, and raises nothing.
    """
    try:
        return decode(data)
    except _DECODE_ERRORS as error:
        path = path or Path(connection.execute("SELECT file FROM pragma_database_list").fetchone()[0])
        with suppress(OSError):
            set_aside_record(path, name, data, error)
            if connection.in_transaction:
                delete_row()
            else:  # A separate commit, so that its failure does not fail a caller that only reads.
                with suppress(sqlite3.OperationalError), connection:
                    delete_row()
        return None


def decode_records[Record](
    connection: sqlite3.Connection,
    path: Path,
    table: str,
    rows: Iterable[tuple[Any, ...]],
    decode: Callable[..., Record],
    key_column: str = "rowid",
) -> Iterator[Record]:
    """Yield `decode(*row[1:])` for each undamaged row of `rows`, whose first item is its `key_column` in `table`."""
    for key, *columns in rows:
        name = f"row {key!r} of {table}"
        delete_row = partial(connection.execute, f"DELETE FROM {table} WHERE {key_column} = ?", [key])
        if (
            record := decode_record(connection, name, columns, lambda data: decode(*data), delete_row, path)
        ) is not None:
            yield record
