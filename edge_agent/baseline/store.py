"""Stores the baseline in the agent's state directory. Other threads and processes may read and edit its entries."""

import sqlite3
from contextlib import AbstractContextManager
from pathlib import Path

import msgspec

from edge_agent.baseline.conversations import Conversation, ConversationKey
from edge_agent.baseline.devices import DeviceRecord
from edge_agent.baseline.learner import ConversationBaseline
from edge_agent.transactions import open_transaction
from models.errors import DataError
from wire.storage.database import Database
from wire.storage.records import decode_records

# `edits` holds the keys of the entries that were changed outside the agent, until the agent has loaded them.
_SCHEMA_SQL = """
CREATE TABLE IF NOT EXISTS site (id INTEGER PRIMARY KEY, record BLOB);
CREATE TABLE IF NOT EXISTS devices (id TEXT PRIMARY KEY, record BLOB) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS conversations (key BLOB PRIMARY KEY, record BLOB) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS edits (key BLOB PRIMARY KEY) WITHOUT ROWID
"""

_encode = msgspec.json.encode


class SiteRecord(msgspec.Struct):
    clock_seconds: float = 0.0
    shared_macs: list[int] = []
    networks: dict[str, int] = {}
    label_ids: list[int] = []  # of the baseline labels whose conversations are in the table

    @classmethod
    def from_baseline(cls, baseline: ConversationBaseline, label_ids: list[int]) -> SiteRecord:
        shared_macs, networks = sorted(baseline.devices.shared_macs), dict(baseline.networks.mac_by_network)
        return cls(baseline.clock.seconds, shared_macs, networks, label_ids)


class BaselineStore:
    """Every method raises DataError if the database cannot be used. An agent applies an edit within seconds."""

    def __init__(self, state_directory: Path) -> None:
        self.path = state_directory / "baseline.sqlite"
        self._database = Database(self.path, _SCHEMA_SQL)
        self._is_persistent = False
        self._saved_generation = 0

    def list_entries(self, incident_id: str | None = None) -> list[Conversation]:
        """Return every entry, or those that the incident `incident_id` reported."""
        if not self.path.exists():
            return []
        with self._open_transaction() as database:
            entries = self._read_records(database, "conversations", Conversation)
        return [entry for entry in entries if incident_id in (None, entry.incident)]

    def add_entry(self, entry: Conversation) -> None:
        """Accept `entry` as normal, in place of any entry with its key."""
        record = _encode(msgspec.structs.replace(entry, status="added"))
        with self._open_transaction() as database:
            database.execute("REPLACE INTO conversations VALUES (?, ?)", [_encode(entry.key), record])
            database.execute("REPLACE INTO edits VALUES (?)", [_encode(entry.key)])

    def remove_entry(self, key: ConversationKey) -> None:
        """Remove the entry `key`, so that its conversation is new again. Raises DataError if there is none."""
        with self._open_transaction() as database:
            if not database.execute("DELETE FROM conversations WHERE key = ?", [_encode(key)]).rowcount:
                raise DataError(f"The baseline has no entry {tuple(key)}.")
            database.execute("REPLACE INTO edits VALUES (?)", [_encode(key)])

    def load_baseline(self, baseline: ConversationBaseline) -> SiteRecord:
        """Fill the empty `baseline`, and return the stored site record."""
        try:
            site, devices, entries = self._read_tables()
        except DataError:  # If the cause was damage, the file is now repaired.
            site, devices, entries = self._read_tables()
        baseline.clock.seconds, baseline.devices.shared_macs = site.clock_seconds, set(site.shared_macs)
        for network, mac in site.networks.items():
            baseline.networks.add_network(network, mac)
        for device in sorted(devices, key=lambda device: device.learning_start):
            baseline.devices.insert_device(device)
        for entry in entries:
            baseline.conversations.add_entry(entry)
        baseline.conversations.changed_keys.clear()
        return site

    def _read_tables(self) -> tuple[SiteRecord, list[DeviceRecord], list[Conversation]]:
        with self._open_transaction() as database:
            database.execute("BEGIN")
            site = next(iter(self._read_records(database, "site", SiteRecord)), SiteRecord())
            devices = self._read_records(database, "devices", DeviceRecord)
            return site, devices, self._read_records(database, "conversations", Conversation)

    def has_edits(self) -> bool:
        with self._open_transaction() as database:
            return bool(database.execute("SELECT count(*) FROM edits").fetchone()[0])

    def save_changes(self, baseline: ConversationBaseline, site: SiteRecord) -> None:
        """Apply the stored edits to `baseline`, and then store its changes, in one transaction."""
        devices, conversations = baseline.devices, baseline.conversations
        with self._open_transaction() as database:
            database.execute("BEGIN IMMEDIATE")
            if (generation := self._database.generation) != self._saved_generation:  # A repair may have lost rows.
                devices.changed_ids.update(devices.devices)
                conversations.changed_keys.update(conversations.entries)
            edits = database.execute(
                "SELECT key, key, record FROM edits LEFT JOIN conversations USING (key)"
            ).fetchall()
            for edit in decode_records(database, self.path, "edits", edits, _decode_edit, "key"):
                if isinstance(edit, Conversation):
                    conversations.add_entry(edit)
                else:
                    conversations.remove_entry(edit)
            database.execute("DELETE FROM edits")
            database.execute("REPLACE INTO site VALUES (0, ?)", [_encode(site)])
            for device_id in devices.changed_ids:
                _write_record(database, "devices", "id", device_id, devices.devices.get(device_id))
            for key in conversations.changed_keys:
                _write_record(database, "conversations", "key", _encode(key), conversations.entries.get(key))
        self._saved_generation = generation
        devices.changed_ids.clear()
        conversations.changed_keys.clear()

    def open_persistent_connection(self) -> None:
        """Keep one connection until `close`, so that a save only appends to SQLite's log."""
        self._is_persistent = True

    def close(self) -> None:
        self._is_persistent = False
        self._database.close()

    def _open_transaction(self) -> AbstractContextManager[sqlite3.Connection]:
        return open_transaction(self._database, self._is_persistent)

    def _read_records[Record](
        self, database: sqlite3.Connection, table: str, record_type: type[Record]
    ) -> list[Record]:
        key_column, decode = "key" if table == "conversations" else "id", msgspec.json.Decoder(record_type).decode
        rows = database.execute(f"SELECT {key_column}, record FROM {table}").fetchall()
        return list(decode_records(database, self.path, table, rows, decode, key_column))


def _decode_edit(key: bytes, record: bytes | None) -> Conversation | ConversationKey:
    """Return the entry that was added, or the key of the one that was removed."""
    return msgspec.json.decode(record, type=Conversation) if record else msgspec.json.decode(key, type=ConversationKey)


def _write_record(database: sqlite3.Connection, table: str, column: str, key: object, record: object) -> None:
    if record is None:
        database.execute(f"DELETE FROM {table} WHERE {column} = ?", [key])
    else:
        database.execute(f"REPLACE INTO {table} VALUES (?, ?)", [key, _encode(record)])
