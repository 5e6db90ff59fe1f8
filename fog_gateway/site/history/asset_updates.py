"""Applies agents' inventory updates, and merges their reports of one device into an asset."""

import json
import sqlite3
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from ipaddress import ip_address

import msgspec

from fog_gateway.site.history.records import RECORD_COLUMN
from fog_gateway.site.schemas.assets import Asset
from wire.errors import WireError
from wire.messages.addresses import IpAddress, find_vendor
from wire.messages.inventory import (
    MAX_ADDRESSES,
    MAX_CONVERSATIONS,
    MAX_DEVICES,
    MAX_NAMES,
    DeviceReport,
    InventoryUpdate,
)
from wire.storage.records import decode_record

MAX_AGENTS = 1024

_decode_device = msgspec.json.Decoder(DeviceReport).decode


def encode_address_key(address: IpAddress) -> bytes:
    return bytes([address.version]) + address.packed


def apply_update(connection: sqlite3.Connection, agent: str, update: InventoryUpdate) -> bool:
    """Store `update` unless it is a duplicate. Return False if an earlier update of its snapshot is missing."""
    query = "SELECT sequence + 1 FROM inventory_snapshots WHERE agent = ? AND snapshot = ?"
    (expected_sequence,) = connection.execute(query, [agent, update.snapshot]).fetchone() or (0,)
    if update.sequence != expected_sequence:
        return bool(update.sequence < expected_sequence)
    connection.execute("REPLACE INTO inventory_snapshots VALUES (?, ?, ?)", [agent, update.snapshot, update.sequence])
    if connection.execute("SELECT count(*) FROM inventory_snapshots").fetchone()[0] > MAX_AGENTS:
        raise WireError(f"the site already has the inventories of {MAX_AGENTS:,} agents")
    changed_ids = _store_devices(connection, agent, update)
    _store_conversations(connection, agent, update)
    # An agent's obsolete rows stay visible until its snapshot is complete, so it may have twice its own limit.
    if update.complete or _exceeds_limits(connection, agent):
        changed_ids |= _delete_rows(connection, agent, update.snapshot)
        if _exceeds_limits(connection, agent):
            raise WireError(f"the inventory exceeds {MAX_DEVICES:,} devices or {MAX_CONVERSATIONS:,} conversations")
    refresh_assets(connection, changed_ids)
    return True


def remove_agent(connection: sqlite3.Connection, agent: str) -> None:
    """Delete the inventory of `agent`. The names of its assets are kept, in case they are reported again."""
    connection.execute("DELETE FROM inventory_snapshots WHERE agent = ?", [agent])
    refresh_assets(connection, _delete_rows(connection, agent, kept_snapshot=""))


def set_name(connection: sqlite3.Connection, asset_id: str, name: str | None) -> None:
    connection.execute("DELETE FROM asset_names WHERE asset = ?", [asset_id])
    if name:
        connection.execute("INSERT INTO asset_names VALUES (?, ?)", [asset_id, name])
    refresh_assets(connection, [asset_id])


def select_reported_ids(connection: sqlite3.Connection, asset_ids: Iterable[str]) -> list[str]:
    query = "SELECT DISTINCT asset FROM device_reports WHERE asset IN (SELECT value FROM json_each(?))"
    return [asset_id for (asset_id,) in connection.execute(query, [json.dumps(list(asset_ids))])]


def rebuild_assets(connection: sqlite3.Connection) -> None:
    """Compute every asset after rows were lost. Each agent's next update is rejected, so it sends all its records."""
    for table in ("assets", "asset_addresses", "inventory_snapshots"):
        connection.execute(f"DELETE FROM {table}")
    refresh_assets(connection, {asset_id for (asset_id,) in connection.execute("SELECT asset FROM device_reports")})


def refresh_assets(connection: sqlite3.Connection, asset_ids: Iterable[str]) -> None:
    """Compute the derived rows of `asset_ids` from their reports and names."""
    for asset_id in asset_ids:
        connection.execute("DELETE FROM assets WHERE id = ?", [asset_id])
        connection.execute("DELETE FROM asset_addresses WHERE asset = ?", [asset_id])
        if reports := _read_reports(connection, asset_id):
            (name,) = connection.execute("SELECT max(name) FROM asset_names WHERE asset = ?", [asset_id]).fetchone()
            _insert_asset(connection, _merge_reports(asset_id, name, reports))


def _store_devices(connection: sqlite3.Connection, agent: str, update: InventoryUpdate) -> set[str]:
    """Return the ids of the assets whose reports have changed."""
    changed_ids: set[str] = set()
    delete_sql = "DELETE FROM device_reports WHERE agent = ? AND device = ? RETURNING asset"
    for device_id in update.removed_devices:
        changed_ids.update(asset_id for (asset_id,) in connection.execute(delete_sql, [agent, device_id]))
    for device in update.devices:
        asset_id = device.mac or device.id
        for (previous_id,) in connection.execute(delete_sql, [agent, device.id]).fetchall():
            if previous_id == device.id != asset_id:  # The agent has learnt the device's MAC address.
                connection.execute(
                    "UPDATE OR IGNORE asset_names SET asset = ? WHERE asset = ?", [asset_id, previous_id]
                )
            changed_ids.add(previous_id)
        record = msgspec.json.encode(device).decode()
        connection.execute(
            "INSERT INTO device_reports VALUES (?, ?, ?, ?, ?)", [agent, device.id, update.snapshot, asset_id, record]
        )
        changed_ids.add(asset_id)
    return changed_ids


def _store_conversations(connection: sqlite3.Connection, agent: str, update: InventoryUpdate) -> None:
    connection.executemany(
        "DELETE FROM conversations WHERE (agent, client, server, protocol, port, operation) = (?, ?, ?, ?, ?, ?)",
        [(agent, *key) for key in update.removed_conversations],
    )
    connection.executemany(
        "REPLACE INTO conversations VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        [
            (agent, *item.id, update.snapshot, item.service, item.answered, item.last_seen, record.decode())
            for item in update.conversations
            for record in [msgspec.json.encode(item)]
        ],
    )


def _exceeds_limits(connection: sqlite3.Connection, agent: str) -> bool:
    return any(
        connection.execute(f"SELECT count(*) FROM {table} WHERE agent = ?", [agent]).fetchone()[0] > 2 * limit
        for table, limit in (("device_reports", MAX_DEVICES), ("conversations", MAX_CONVERSATIONS))
    )


def _delete_rows(connection: sqlite3.Connection, agent: str, kept_snapshot: str) -> set[str]:
    condition, parameters = "agent = ? AND snapshot != ?", [agent, kept_snapshot]
    connection.execute(f"DELETE FROM conversations WHERE {condition}", parameters)
    rows = connection.execute(f"DELETE FROM device_reports WHERE {condition} RETURNING asset", parameters)
    return {asset_id for (asset_id,) in rows}


def _read_reports(connection: sqlite3.Connection, asset_id: str) -> list[tuple[str, DeviceReport]]:
    """Return (agent, report) pairs, the most recently seen first."""
    reports, query = [], f"SELECT rowid, agent, {RECORD_COLUMN} FROM device_reports WHERE asset = ?"
    for rowid, agent, record in connection.execute(query, [asset_id]).fetchall():
        delete_row = partial(_delete_damaged_report, connection, rowid, agent)
        if report := decode_record(connection, f"asset {asset_id}", record, _decode_device, delete_row):
            reports.append((agent, report))
    return sorted(reports, key=lambda pair: -pair[1].last_seen)


def _delete_damaged_report(connection: sqlite3.Connection, rowid: int, agent: str) -> None:
    connection.execute("DELETE FROM device_reports WHERE rowid = ?", [rowid])
    # Without its snapshot, the agent sends every record again.
    connection.execute("DELETE FROM inventory_snapshots WHERE agent = ?", [agent])


def _merge_reports(asset_id: str, name: str | None, reports: list[tuple[str, DeviceReport]]) -> Asset:
    devices = [device for _, device in reports]
    announced_names = list(dict.fromkeys(item for device in devices for item in reversed(device.names)))[:MAX_NAMES]
    mac = next((device.mac for device in devices if device.mac), None)
    return Asset(
        id=asset_id,
        name=name,
        display_name=name or next(iter(announced_names), None),
        addresses=list(dict.fromkeys(address for device in devices for address in device.addresses))[:MAX_ADDRESSES],
        mac=mac,
        vendor=find_vendor(mac) if mac else None,
        announced_names=announced_names,
        agents=sorted({agent for agent, _ in reports}),
        first_seen=min(device.first_seen for device in devices),
        last_seen=devices[0].last_seen,
        learning=any(device.learning for device in devices),
    )


def _insert_asset(connection: sqlite3.Connection, asset: Asset) -> None:
    address_keys = {}
    for address in asset.addresses:
        with suppress(ValueError):
            address_keys[address] = encode_address_key(ip_address(address))
    sort_key = min(address_keys.values(), key=lambda key: key[0], default=None)  # its latest IPv4 address, if any
    texts = [asset.name, *asset.announced_names, *asset.addresses, asset.mac, asset.vendor]
    connection.execute(
        "INSERT INTO assets VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
        [
            asset.id,
            asset.display_name,
            asset.display_name and asset.display_name.casefold(),
            sort_key,
            asset.first_seen,
            asset.last_seen,
            "\n".join(filter(None, texts)).casefold(),
            asset.model_dump_json(exclude_defaults=True),
        ],
    )
    addresses = enumerate(filter(None, [*address_keys, asset.mac]))
    connection.executemany(
        "INSERT INTO asset_addresses VALUES (?, ?, ?, ?)",
        [(address, asset.id, rank, address_keys.get(address)) for rank, address in addresses],
    )
