"""Decodes the JSON records of the history's tables. A damaged record is set aside, and never raises."""

import sqlite3
from collections.abc import Callable
from functools import partial

from wire.storage.records import decode_record

# Without the cast, the `sqlite3` module fails the whole query on a record that is not UTF-8.
RECORD_COLUMN = "CAST(coalesce(record, '') AS BLOB)"


def decode_rows[Record](
    connection: sqlite3.Connection, table: str, clause: str, parameters: list[object], decode: Callable[[bytes], Record]
) -> dict[int, Record]:
    """Return by rowid the records of `table` that the SQL `clause` selects, and delete the damaged ones."""
    records = {}
    for rowid, data in connection.execute(
        f"SELECT rowid, {RECORD_COLUMN} FROM {table} {clause}", parameters
    ).fetchall():
        delete_row = partial(connection.execute, f"DELETE FROM {table} WHERE rowid = ?", [rowid])
        if (record := decode_record(connection, f"row {rowid} of {table}", data, decode, delete_row)) is not None:
            records[rowid] = record
    return records
