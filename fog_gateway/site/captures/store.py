"""Stores each incident's frames as pcap records, within a total size. `CaptureStore` is thread-safe."""

import sqlite3
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fog_gateway.site.history.database import HistoryDatabaseError
from wire.errors import WireError
from wire.messages.captures import MAX_CAPTURE_BYTES, MAX_CAPTURE_FRAMES, CapturedFrame, CaptureResponse, FrameCursor
from wire.storage.database import Database
from wire.storage.sqlite import format_database_error

# `size` estimates the row's disk space. The index covers the queries of `prune_captures`.
_SCHEMA_SQL = """
CREATE TABLE IF NOT EXISTS captures (
    incident TEXT UNIQUE, time REAL, is_confirmed INTEGER DEFAULT 0, size INTEGER, frame_count INTEGER,
    frame_bytes INTEGER, is_truncated INTEGER, stream INTEGER, next_index INTEGER, link_type INTEGER, records BLOB
);
CREATE INDEX IF NOT EXISTS captures_by_age ON captures (is_confirmed, time, size)
"""
_ROW_OVERHEAD_BYTES = 512
_PCAP_HEADER, _RECORD_HEADER = struct.Struct("<IHHiIII"), struct.Struct("<IIII")
_PCAP_NANOSECOND_MAGIC, _PCAP_VERSION, _SNAPSHOT_LENGTH = 0xA1B23C4D, (2, 4), 262_144
_MAX_TIME_NS = (1 << 32) * 10**9 - 1


@dataclass(frozen=True)
class CaptureProgress:
    frame_count: int = 0
    frame_bytes: int = 0
    is_truncated: bool = False
    cursor: FrameCursor = FrameCursor()  # noqa: RUF009 (it is immutable)

    @property
    def file_bytes(self) -> int:
        return self.frame_count and _PCAP_HEADER.size + self.frame_count * _RECORD_HEADER.size + self.frame_bytes


class CaptureStore:
    """Every method raises HistoryDatabaseError if the file cannot be used."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._path = path
        self._database = Database(path, _SCHEMA_SQL, pragmas="PRAGMA synchronous = NORMAL")

    def close(self) -> None:
        self._database.close()

    def get_progress(self, incident_id: str) -> CaptureProgress:
        query = "SELECT frame_count, frame_bytes, is_truncated, stream, next_index FROM captures WHERE incident = ?"
        with self._open_transaction() as connection:
            row = connection.execute(query, [incident_id]).fetchone()
        return CaptureProgress(row[0], row[1], bool(row[2]), FrameCursor(*row[3:])) if row else CaptureProgress()

    def read_pcap(self, incident_id: str) -> bytes | None:
        """Return the incident's capture as a pcap file, or None if it has no frames."""
        query = "SELECT link_type, records FROM captures WHERE incident = ? AND frame_count"
        with self._open_transaction() as connection:
            if (row := connection.execute(query, [incident_id]).fetchone()) is None:
                return None
        return _PCAP_HEADER.pack(_PCAP_NANOSECOND_MAGIC, *_PCAP_VERSION, 0, 0, _SNAPSHOT_LENGTH, row[0]) + bytes(row[1])

    def append_frames(self, response: CaptureResponse, now: float) -> bool:
        """Append the frames of `response`, and return False if it is empty, a duplicate, or above the limits."""
        with self._open_transaction() as connection:
            progress = self.get_progress(response.incident)
            query = "SELECT time, is_confirmed, link_type, records FROM captures WHERE incident = ?"
            row = connection.execute(query, [response.incident]).fetchone()
            creation_time, is_confirmed, link_type, records = row or (now, False, response.link_type, b"")
            frame_count = progress.frame_count + len(response.frames)
            frame_bytes = progress.frame_bytes + sum(len(frame.data) for frame in response.frames)
            if (
                not (response.frames or response.is_truncated)
                or response.request_cursor != progress.cursor
                or (response.frames and response.link_type != link_type)
                or frame_count > MAX_CAPTURE_FRAMES
                or frame_bytes > MAX_CAPTURE_BYTES
            ):
                return False
            records += b"".join(map(_encode_record, response.frames))
            size, cursor = len(records) + _ROW_OVERHEAD_BYTES, response.next_cursor
            counts = frame_count, frame_bytes, response.is_truncated, cursor.stream, cursor.index
            connection.execute(
                "REPLACE INTO captures VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                [response.incident, creation_time, is_confirmed, size, *counts, link_type, records],
            )
        return True

    def prune_captures(self, cutoff_time: float, is_confirmed: Callable[[str], bool]) -> None:
        """Delete the captures from before `cutoff_time`, then the oldest above `max_bytes`, confirmed ones last."""
        with self._open_transaction() as connection:
            connection.execute("DELETE FROM captures WHERE is_confirmed IN (0, 1) AND time < ?", [cutoff_time])
            excess_bytes = connection.execute("SELECT total(size) FROM captures").fetchone()[0] - self.max_bytes
            oldest_query = "SELECT incident, is_confirmed, size FROM captures ORDER BY is_confirmed, time LIMIT 1"
            while excess_bytes > 0:
                incident_id, was_confirmed, size = connection.execute(oldest_query).fetchone()
                if not was_confirmed and is_confirmed(incident_id):
                    connection.execute("UPDATE captures SET is_confirmed = 1 WHERE incident = ?", [incident_id])
                else:
                    connection.execute("DELETE FROM captures WHERE incident = ?", [incident_id])
                    excess_bytes -= size

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._database.open_transaction() as connection:
                yield connection
        except HistoryDatabaseError:
            raise
        except (sqlite3.Error, OSError, WireError) as error:
            raise HistoryDatabaseError(format_database_error(self._path, error)) from error


def _encode_record(frame: CapturedFrame) -> bytes:
    seconds, nanoseconds = divmod(min(max(frame.time_ns, 0), _MAX_TIME_NS), 10**9)
    length = len(frame.data)
    return _RECORD_HEADER.pack(seconds, nanoseconds, length, max(frame.wire_length, length)) + frame.data
