"""A size-limited store of recent rows and of each incident's sample, for the operator to label."""

import sqlite3
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from edge_agent.alerts.incident import DetectedIncident
from edge_agent.row_batch import ReservoirSample, RowBatch
from edge_agent.transactions import open_transaction
from models.errors import DataError
from wire.messages.packets import PacketRecords
from wire.service.error_log import RepeatedErrorLog
from wire.storage.database import Database
from wire.storage.records import decode_records

MAX_INCIDENT_BYTES = 128 * 10**6  # of all incidents' samples
_PRUNE_INTERVAL_SAMPLES = 256  # Pruning reads the size of every sample.

# Version 1.
_SCHEMA_SQL = """
CREATE TABLE IF NOT EXISTS blocks (offset INTEGER PRIMARY KEY, first INTEGER, last INTEGER, data BLOB);
CREATE TABLE IF NOT EXISTS incidents (id TEXT UNIQUE, class TEXT, data BLOB)
"""
# A power failure may lose the last commits, but not corrupt the file. Freed pages are soon reused.
_WRITER_PRAGMAS = "PRAGMA synchronous = NORMAL; PRAGMA secure_delete = FAST"


@dataclass(frozen=True)
class IncidentSample:
    id: str
    attack_class: str
    rows: RowBatch


class RecentRowStore:
    def __init__(self, state_directory: Path) -> None:
        self.path = state_directory / "recent.sqlite"
        self._writer_database = Database(self.path, _SCHEMA_SQL, [_migrate_to_version_2], _WRITER_PRAGMAS)
        self._unpruned_count = _PRUNE_INTERVAL_SAMPLES

    def close(self) -> None:
        """Close the connection that `store_rows` keeps, so that it only appends to SQLite's write-ahead log."""
        self._writer_database.close()

    def _open_transaction(self) -> AbstractContextManager[sqlite3.Connection]:
        return open_transaction(Database(self.path, _SCHEMA_SQL, [_migrate_to_version_2]))

    def _decode_batches(self, database: sqlite3.Connection, table: str, rows: sqlite3.Cursor) -> Iterator[RowBatch]:
        return decode_records(database, self.path, table, rows, RowBatch.from_bytes)

    def store_rows(self, blocks: Sequence[RowBatch], incidents: Sequence[IncidentSample], max_bytes: int) -> None:
        """Store `blocks` and `incidents`, deleting the oldest above `max_bytes` and MAX_INCIDENT_BYTES."""
        with open_transaction(self._writer_database, stays_open=True) as database:
            for block in blocks:
                _insert_block(database, block, max_bytes)
            for incident in incidents:
                data, times = incident.rows.to_bytes(), incident.rows.packets["time"]
                parameters = [incident.id, incident.attack_class, data, len(data), int(times.min()), int(times.max())]
                database.execute("REPLACE INTO incidents VALUES (?, ?, ?, ?, ?, ?)", parameters)
            self._unpruned_count += len(incidents)
            if incidents and self._unpruned_count >= _PRUNE_INTERVAL_SAMPLES:
                _prune_incidents(database)
                self._unpruned_count = 0

    def find_incident(self, incident_id: str) -> IncidentSample | None:
        with self._open_transaction() as database:
            rows = database.execute("SELECT rowid, id, class, data FROM incidents WHERE id = ?", [incident_id])
            return next(decode_records(database, self.path, "incidents", rows.fetchall(), _decode_incident), None)

    def read_incident_packets(self, start_ns: int = 0, end_ns: int = 1 << 62) -> Iterator[PacketRecords]:
        """Yield the packet records of each incident's sample that overlaps the period from `start_ns` to `end_ns`."""
        with self._open_transaction() as database:
            query = "SELECT rowid, data FROM incidents WHERE last >= ? AND first <= ?"
            for rows in self._decode_batches(database, "incidents", database.execute(query, [start_ns, end_ns])):
                yield rows.packets.copy()  # A view would retain the rows' features.

    def get_oldest_time_ns(self) -> int | None:
        with self._open_transaction() as database:
            time_ns: int | None = database.execute("SELECT min(first) FROM blocks").fetchone()[0]
        return time_ns

    def read_time_range(self, start_ns: int, end_ns: int) -> Iterator[RowBatch]:
        """Yield the rows whose packet time is from `start_ns` to `end_ns`, inclusive."""
        with self._open_transaction() as database:
            query = "SELECT rowid, data FROM blocks WHERE last >= ? AND first <= ? ORDER BY offset"
            for block in self._decode_batches(database, "blocks", database.execute(query, [start_ns, end_ns])):
                yield block.select_rows((block.packets["time"] >= start_ns) & (block.packets["time"] <= end_ns))


def _migrate_to_version_2(database: sqlite3.Connection) -> None:
    """Add each sample's size and period. A sample of release 0.1.0 overlaps every period."""
    for column, default in (("size", 0), ("first", 0), ("last", 1 << 62)):
        database.execute(f"ALTER TABLE incidents ADD COLUMN {column} INTEGER DEFAULT {default}")
    database.execute("UPDATE incidents SET size = length(data)")
    database.execute("CREATE INDEX incidents_by_class ON incidents (class, size)")
    database.execute("CREATE INDEX incidents_by_time ON incidents (last, first)")


def _prune_incidents(database: sqlite3.Connection) -> None:
    """Delete the oldest samples of the classes that take the most space, so that an alert flood evicts no other."""
    class_sizes = database.execute("SELECT class, total(size) FROM incidents GROUP BY class ORDER BY 2").fetchall()
    remaining_bytes = float(MAX_INCIDENT_BYTES)
    for index, (class_name, size) in enumerate(class_sizes):
        allowed_bytes = min(size, remaining_bytes / (len(class_sizes) - index))
        remaining_bytes -= allowed_bytes
        if size > allowed_bytes:
            totals = (
                "SELECT rowid AS id, total(size) OVER (ORDER BY rowid DESC) AS bytes FROM incidents WHERE class = ?"
            )
            query = f"DELETE FROM incidents WHERE rowid IN (SELECT id FROM ({totals}) WHERE bytes > ?)"
            database.execute(query, [class_name, allowed_bytes])


def _decode_incident(incident_id: str, attack_class: str, data: bytes) -> IncidentSample:
    return IncidentSample(incident_id, attack_class, RowBatch.from_bytes(data))


def _insert_block(database: sqlite3.Connection, block: RowBatch, max_bytes: int) -> None:
    """Insert `block`. `offset` is the total of all bytes written, so pruning needs no sum of block sizes."""
    data, times = block.to_bytes(), block.packets["time"]
    offset = (database.execute("SELECT max(offset) FROM blocks").fetchone()[0] or 0) + len(data)
    database.execute("INSERT INTO blocks VALUES (?, ?, ?, ?)", [offset, int(times.min()), int(times.max()), data])
    database.execute("DELETE FROM blocks WHERE offset <= ?", [offset - max_bytes])


# The row limit per sensor and window bounds the disk writes during a flood.
WINDOW_SECONDS = 5
MAX_ROWS_PER_WINDOW = 500
MAX_SENSORS = 256
MAX_PENDING_INCIDENTS = 1024


class RecentRowWriter:
    """Samples rows, and stores them on a background thread so that a slow disk never delays scoring."""

    def __init__(self, state_directory: Path, max_bytes: int) -> None:
        self._store = RecentRowStore(state_directory)
        self._max_bytes = max_bytes
        self._samples: dict[tuple[str, tuple[str, ...]], ReservoirSample] = {}
        self._incidents: dict[str, IncidentSample] = {}
        self._next_flush_time = 0.0
        self._executor = ThreadPoolExecutor(1, "record")
        self._pending_write: Future[None] | None = None
        self._error_log = RepeatedErrorLog("Recent rows are recorded again.")

    def record_rows(self, sensor: str, row_batch: RowBatch) -> None:
        key = (sensor, row_batch.columns)
        if key not in self._samples and self._max_bytes and len(self._samples) < MAX_SENSORS:
            self._samples[key] = ReservoirSample(MAX_ROWS_PER_WINDOW, seed=int(self._next_flush_time))
        if sample := self._samples.get(key):
            sample.add_rows(row_batch)

    def record_incident(self, incident: DetectedIncident) -> None:
        if (rows := incident.sample.get_rows()) and len(self._incidents) < MAX_PENDING_INCIDENTS:
            self._incidents[incident.id] = IncidentSample(incident.id, incident.attack_class, rows)

    def flush_if_due(self, now: float) -> None:
        """Start a write if one is due and the previous write has finished."""
        if self._pending_write and not self._pending_write.done():
            return
        blocks = []
        if now >= self._next_flush_time:
            self._next_flush_time = now + WINDOW_SECONDS
            blocks = [rows for sample in self._samples.values() if (rows := sample.get_rows())]
            self._samples = {}
        if blocks or self._incidents:
            self._pending_write = self._executor.submit(self._write_rows, blocks, list(self._incidents.values()))
            self._incidents = {}

    def close(self) -> None:
        self._pending_write = None
        self.flush_if_due(self._next_flush_time)
        self._executor.submit(self._store.close)
        self._executor.shutdown()

    def _write_rows(self, blocks: list[RowBatch], incidents: list[IncidentSample]) -> None:
        try:
            self._store.store_rows(blocks, incidents, self._max_bytes)
            self._error_log.log_recovery()
        except (DataError, OSError) as error:
            self._error_log.log_failure(f"Recent rows are not being recorded. {error}")
