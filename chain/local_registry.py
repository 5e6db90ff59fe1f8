"""A registry in an SQLite file, for a site with no peers. It accepts the records that the contract accepts."""

import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from chain.errors import NotFoundError, RejectedError, UnreachableError
from chain.keys import SigningKey
from chain.records.certificate import Certificate
from chain.records.roster import Anchor, Roster
from chain.registry import ChainTip, RegistryReceipt
from wire.errors import WireError
from wire.storage import sqlite

_SCHEMA_SQL = """
CREATE TABLE IF NOT EXISTS rosters (number INTEGER PRIMARY KEY, record BLOB);
CREATE TABLE IF NOT EXISTS certificates (number INTEGER PRIMARY KEY, record BLOB)
"""
_TABLE_NAMES = {Roster: "rosters", Certificate: "certificates"}


class LocalRegistry:
    """Implements `RoundRegistry`. A commit is durable when it returns, and is final at once."""

    def __init__(self, path: Path, anchor: Anchor) -> None:
        self.anchor = anchor
        self._path = path
        self._connection: sqlite3.Connection | None = None
        self._lock = threading.Lock()

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
                self._connection = None

    def verify_anchor(self) -> None:
        self.get_roster().verify_signatures(self.anchor)

    def read_state(self) -> tuple[int, int]:
        """Return the epoch and the number of rounds."""
        with self._open_transaction() as database:
            return _count_records(database)

    def get_head_round(self) -> int:
        return self.read_state()[1] - 1

    def get_block_number(self) -> int:
        return sum(self.read_state())

    def get_tip(self) -> ChainTip:
        with self._open_transaction() as database:
            certificate, roster = self._read_record(database, Certificate), self._read_record(database, Roster)
            return ChainTip(certificate, roster, sum(_count_records(database)))

    def get_certificate(self, round: int | None = None) -> Certificate:
        with self._open_transaction() as database:
            return self._read_record(database, Certificate, round)

    def get_roster(self, epoch: int | None = None) -> Roster:
        with self._open_transaction() as database:
            return self._read_record(database, Roster, epoch)

    def get_receipt(self, round: int) -> RegistryReceipt:
        self.get_certificate(round)
        return RegistryReceipt("", 0)

    def commit_certificate(self, certificate: Certificate, sender: SigningKey) -> RegistryReceipt:
        head, start_time = certificate.head, time.perf_counter()
        with self._open_transaction("IMMEDIATE") as database:
            epoch, round_count = _count_records(database)
            if not epoch:
                raise RejectedError(f"Round {head.round} is rejected, because the registry has no roster.")
            parent = self._read_record(database, Certificate).head.manifest if round_count else ""
            if (head.round, head.parent) != (round_count, parent):
                raise RejectedError(
                    f"Round {head.round} with parent {head.parent!r} is rejected; "
                    f"the registry expects round {round_count} with parent {parent!r}."
                )
            certificate.verify_signatures(self.anchor, self._read_record(database, Roster))
            database.execute("INSERT INTO certificates VALUES (?, ?)", [head.round, msgspec.json.encode(certificate)])
        return RegistryReceipt("", 0, time.perf_counter() - start_time)

    def set_roster(self, roster: Roster, sender: SigningKey) -> RegistryReceipt:
        with self._open_transaction("IMMEDIATE") as database:
            epoch, _ = _count_records(database)
            if roster.epoch != epoch + 1:
                raise RejectedError(f"The roster of epoch {roster.epoch} is rejected; the next epoch is {epoch + 1}.")
            roster.verify_signatures(self.anchor)
            if epoch:
                roster.verify_extends(self._read_record(database, Roster).succession)
            database.execute("INSERT INTO rosters VALUES (?, ?)", [roster.epoch, msgspec.json.encode(roster)])
        return RegistryReceipt("", 0)

    def _read_record[Record: (Certificate, Roster)](
        self, database: sqlite3.Connection, record_type: type[Record], number: int | None = None
    ) -> Record:
        """Return the record with the round or epoch `number`, by default the latest."""
        table, subject = _TABLE_NAMES[record_type], record_type.__name__.lower()
        query = f"SELECT record FROM {table} WHERE number = coalesce(?, (SELECT max(number) FROM {table}))"
        if (row := database.execute(query, [number]).fetchone()) is None:
            raise NotFoundError(f"The registry {self._path} has no {subject}{'' if number is None else f' {number}'}.")
        try:
            return msgspec.json.decode(row[0], type=record_type)
        except (msgspec.DecodeError, UnicodeDecodeError, TypeError) as error:
            raise RejectedError(f"The registry {self._path} has a malformed {subject}: {error}.") from None

    @contextmanager
    def _open_transaction(self, mode: str = "DEFERRED") -> Iterator[sqlite3.Connection]:
        try:
            with self._lock:
                database = self._connection = self._connection or sqlite.open_connection(self._path, _SCHEMA_SQL, True)
                with database:
                    database.execute(f"BEGIN {mode}")
                    yield database
        except (sqlite3.Error, OSError, WireError) as error:
            raise UnreachableError(sqlite.format_database_error(self._path, error)) from error


def _count_records(database: sqlite3.Connection) -> tuple[int, int]:
    """Return the epoch and the number of rounds."""
    query = "SELECT (SELECT max(number) FROM rosters), (SELECT max(number) + 1 FROM certificates)"
    epoch, round_count = database.execute(query).fetchone()
    return epoch or 0, round_count or 0
