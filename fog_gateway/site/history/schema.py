"""The tables of the history database, and the migration from release 0.1.0."""

import sqlite3

from fog_gateway.site.history import incident_queries

# `heard` is when the gateway first received the incident, and `awaits` the agent of a pending verdict.
VERSION_1_SQL = """
CREATE TABLE IF NOT EXISTS incident_groups (
    group_id INTEGER PRIMARY KEY, class TEXT, sensor TEXT, verdict TEXT, size INTEGER,
    UNIQUE (class, sensor, verdict)
);
CREATE TABLE IF NOT EXISTS incidents (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT UNIQUE, heard REAL,
    group_id INTEGER, awaits TEXT, record TEXT
);
CREATE INDEX IF NOT EXISTS incidents_by_group ON incidents (group_id);
CREATE INDEX IF NOT EXISTS incidents_awaiting ON incidents (awaits) WHERE awaits IS NOT NULL;
CREATE TABLE IF NOT EXISTS addresses (
    address TEXT, group_id INTEGER, number INTEGER, PRIMARY KEY (address, group_id, number)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS devices (role TEXT, name TEXT, record TEXT, PRIMARY KEY (role, name));
CREATE TABLE IF NOT EXISTS rounds (round INTEGER PRIMARY KEY, record TEXT)
"""

# `assets` and `asset_addresses` are derived from `device_reports` and `asset_names`.
_VERSION_2_SQL = """
DROP TABLE addresses;
DROP TABLE incident_groups;
CREATE TABLE incident_groups (
    group_id INTEGER PRIMARY KEY, class TEXT, effective_class TEXT, sensor TEXT, verdict TEXT, severity TEXT,
    is_open INTEGER, is_active INTEGER, size INTEGER,
    UNIQUE (class, verdict, effective_class, sensor, severity, is_open, is_active)
);
CREATE TABLE incident_hosts (
    bucket INTEGER, key BLOB, number INTEGER, low INTEGER, high INTEGER, group_id INTEGER,
    PRIMARY KEY (bucket, key, number, low, high)
) WITHOUT ROWID;
CREATE INDEX incident_hosts_by_group ON incident_hosts (bucket, group_id, key);
CREATE TABLE swept_blocks (
    bucket INTEGER, key BLOB, group_id INTEGER, bits_0 INTEGER, bits_1 INTEGER, bits_2 INTEGER, bits_3 INTEGER,
    PRIMARY KEY (bucket, key, group_id)
) WITHOUT ROWID;

CREATE TABLE inventory_snapshots (agent TEXT PRIMARY KEY, snapshot TEXT, sequence INTEGER);
CREATE TABLE device_reports (
    agent TEXT, device TEXT, snapshot TEXT, asset TEXT, record TEXT, PRIMARY KEY (agent, device)
);
CREATE INDEX device_reports_by_asset ON device_reports (asset);
CREATE TABLE conversations (
    agent TEXT, client TEXT, server TEXT, protocol INTEGER, port INTEGER, operation INTEGER,
    snapshot TEXT, service TEXT, answered INTEGER, last_seen REAL, record TEXT,
    PRIMARY KEY (agent, client, server, protocol, port, operation)
);
CREATE INDEX conversations_by_server ON conversations (agent, server, answered, protocol, port, service, last_seen);
CREATE TABLE asset_names (asset TEXT PRIMARY KEY, name TEXT);
CREATE TABLE assets (
    id TEXT PRIMARY KEY, display_name TEXT, name_key TEXT, address_key BLOB, first_seen REAL, last_seen REAL,
    search_text TEXT, record TEXT
);
CREATE TABLE asset_addresses (
    address TEXT, asset TEXT, rank INTEGER, address_key BLOB, PRIMARY KEY (address, asset)
) WITHOUT ROWID;
CREATE INDEX asset_addresses_by_asset ON asset_addresses (asset);

CREATE TABLE label_reports (agent TEXT PRIMARY KEY, record TEXT);
CREATE TABLE label_requests (number INTEGER PRIMARY KEY AUTOINCREMENT, awaits TEXT, record TEXT);
CREATE INDEX label_requests_awaiting ON label_requests (awaits) WHERE awaits IS NOT NULL
"""


def migrate_to_version_2(connection: sqlite3.Connection) -> None:
    for statement in _VERSION_2_SQL.split(";"):  # `executescript` would commit the migration's transaction.
        connection.execute(statement)
    incident_queries.rebuild_indexes(connection)
