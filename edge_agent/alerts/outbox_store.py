"""outbox.sqlite: the alerts that the gateway has not acknowledged, and the records of the agent's checkpoint."""

import contextlib
import sqlite3
import zlib
from collections.abc import Container, Iterable, Mapping
from functools import partial
from itertools import islice
from pathlib import Path

import msgspec

from wire.errors import WireError
from wire.storage.database import Database
from wire.storage.records import decode_record

FILE_NAME = "outbox.sqlite"
STORE_ERRORS = (sqlite3.Error, OSError, WireError)

_SCHEMA_SQL = "CREATE TABLE IF NOT EXISTS alerts (id INTEGER PRIMARY KEY AUTOINCREMENT, payload BLOB)"
_PAYLOAD_SQL = "CAST(coalesce(payload, '') AS BLOB)"  # Damage can change the type of a value.


def _add_records_table(connection: sqlite3.Connection) -> None:
    connection.execute("CREATE TABLE IF NOT EXISTS records (name TEXT PRIMARY KEY, data BLOB)")


class OutboxStore:
    """Every method raises STORE_ERRORS. A damaged file is set aside, and replaced with its readable rows."""

    def __init__(self, state_directory: Path) -> None:
        self.path = state_directory / FILE_NAME
        # A commit is acknowledged to the sensor, so it must survive a power failure.
        self._database = Database(self.path, _SCHEMA_SQL, [_add_records_table], "PRAGMA synchronous = FULL")

    @property
    def generation(self) -> int:
        return self._database.generation

    def close(self) -> None:
        self._database.close()

    def count_alerts(self) -> tuple[int, int]:
        """Return the number of alerts, and the highest ID."""
        with self._database.open_transaction() as connection:
            count, max_id = connection.execute("SELECT count(*), coalesce(max(id), 0) FROM alerts").fetchone()
        return count, max_id

    def read_alerts(self, after_id: int, limit: int, excluded_ids: Container[int]) -> list[tuple[int, bytes]]:
        query = f"SELECT id, {_PAYLOAD_SQL} FROM alerts WHERE id > ? ORDER BY id"
        with (
            self._database.open_transaction() as connection,
            contextlib.closing(connection.execute(query, [after_id])) as cursor,
        ):
            return list(islice((row for row in cursor if row[0] not in excluded_ids), limit))

    def read_record[Record](self, name: str, record_type: type[Record]) -> Record | None:
        """Return the record `name`, or None if it is missing. A damaged record is set aside."""

        def decode(data: bytes) -> Record:
            return msgspec.msgpack.decode(zlib.decompress(data), type=record_type)

        query = "SELECT CAST(coalesce(data, '') AS BLOB) FROM records WHERE name = ?"
        with self._database.open_transaction() as connection:
            row = connection.execute(query, [name]).fetchone()
            delete_row = partial(connection.execute, "DELETE FROM records WHERE name = ?", [name])
            return decode_record(connection, name, row[0], decode, delete_row, self.path) if row else None

    def commit_changes(
        self, alerts: Mapping[int, bytes], deleted_ids: Iterable[int], records: Mapping[str, object]
    ) -> int:
        """Write all the changes or none, and return how many alerts were deleted. A None record is deleted."""
        with self._database.open_transaction() as connection:
            deletion = connection.executemany("DELETE FROM alerts WHERE id = ?", ([id] for id in deleted_ids))
            deleted_count = deletion.rowcount
            connection.executemany("REPLACE INTO alerts VALUES (?, ?)", alerts.items())
            for name, record in records.items():
                if record is None:
                    connection.execute("DELETE FROM records WHERE name = ?", [name])
                else:
                    connection.execute(
                        "INSERT INTO records VALUES (?, ?) ON CONFLICT DO UPDATE SET data = excluded.data",
                        [name, zlib.compress(msgspec.msgpack.encode(record), 1)],
                    )
        return max(0, deleted_count)
