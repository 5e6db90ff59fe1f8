"""The site's assets and their conversations, as its agents report them, with the names that operators give."""

import json
import sqlite3
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from ipaddress import ip_address, ip_network

import msgspec

from fog_gateway.site.history import asset_updates
from fog_gateway.site.history.asset_updates import encode_address_key
from fog_gateway.site.history.records import decode_rows
from fog_gateway.site.schemas.assets import Asset, AssetConversation, AssetConversations, AssetOrder, Assets
from fog_gateway.site.schemas.base import Host
from wire.messages.addresses import parse_mac
from wire.messages.inventory import ConversationReport, InventoryUpdate

OpenTransaction = Callable[[], AbstractContextManager[sqlite3.Connection]]

MAX_LISTED_SERVICES = 64

_ORDER_SQL: dict[AssetOrder, str] = {
    "address": "address_key NULLS LAST, id",
    "name": "name_key NULLS LAST, address_key, id",
    "last_seen": "last_seen DESC, id",
    "first_seen": "first_seen DESC, id",
}
# The (agent, peer) pairs under which the conversations of the asset :asset are stored. Those that began before the
# asset had sent a packet name it by address.
_PEERS_SQL = """
SELECT agent, device AS peer FROM device_reports WHERE asset = :asset
UNION
SELECT agent, address FROM device_reports AS report JOIN asset_addresses USING (asset)
WHERE asset = :asset AND NOT EXISTS (SELECT 1 FROM device_reports WHERE agent = report.agent AND device = address)
"""
_decode_conversation = msgspec.json.Decoder(ConversationReport).decode


class AssetStore:
    def __init__(self, open_transaction: OpenTransaction) -> None:
        self._open_transaction = open_transaction

    def apply_update(self, agent: str, update: InventoryUpdate) -> bool:
        """Store `update`. Return False if it does not follow the stored one. Raises WireError above the limits."""
        with self._open_transaction() as connection:
            return asset_updates.apply_update(connection, agent, update)

    def set_name(self, asset_id: str, name: str | None) -> Asset | None:
        """Return the asset with `name`, or None if there is no such asset."""
        with self._open_transaction() as connection:
            if _select_assets(connection, [asset_id]):
                asset_updates.set_name(connection, asset_id, name)
            return self.get_asset(asset_id)

    def count_assets(self) -> int:
        with self._open_transaction() as connection:
            return int(connection.execute("SELECT count(*) FROM assets").fetchone()[0])

    def get_asset(self, asset_id: str) -> Asset | None:
        with self._open_transaction() as connection:
            return next((_attach_services(connection, asset) for asset in _select_assets(connection, [asset_id])), None)

    def list_assets(self, search: str = "", order: AssetOrder = "address", offset: int = 0, limit: int = 50) -> Assets:
        """`search` is a subnet, or words that must each occur in a name, an address or the vendor."""
        condition, parameters = _build_search_condition(search)
        with self._open_transaction() as connection:
            query = f"SELECT id FROM assets WHERE {condition} ORDER BY {_ORDER_SQL[order]}"
            asset_ids = [asset_id for (asset_id,) in connection.execute(query, parameters)]
            assets = _select_assets(connection, asset_ids[offset : offset + limit])
            items = [_attach_services(connection, asset) for asset in assets]
        return Assets(items=items, total=len(asset_ids), next=_get_next_offset(offset, limit, len(asset_ids)))

    def list_conversations(self, asset_id: str, offset: int = 0, limit: int = 50) -> AssetConversations:
        """Return the conversations of the asset `asset_id`, the most recently seen first."""
        matches_sql = " UNION ALL ".join(
            f"SELECT conversation.rowid AS id, agent, last_seen, {index} AS is_inbound "
            f"FROM peers CROSS JOIN conversations AS conversation USING (agent) WHERE {column} = peer"
            for index, column in enumerate(("client", "server"))
        )
        prefix, parameters = f"WITH peers AS ({_PEERS_SQL}), matches AS ({matches_sql})", {"asset": asset_id}
        with self._open_transaction() as connection:
            (total,) = connection.execute(f"{prefix} SELECT count(*) FROM matches", parameters).fetchone()
            rows = connection.execute(
                f"{prefix} SELECT id, agent, is_inbound FROM matches ORDER BY last_seen DESC, id LIMIT :limit "
                "OFFSET :offset",
                parameters | {"limit": limit, "offset": offset},
            ).fetchall()
            clause, rowids = "WHERE rowid IN (SELECT value FROM json_each(?))", json.dumps([row[0] for row in rows])
            reports = decode_rows(connection, "conversations", clause, [rowids], _decode_conversation)
            items = [
                _build_conversation(connection, agent, reports[rowid], bool(is_inbound))
                for rowid, agent, is_inbound in rows
                if rowid in reports
            ]
        return AssetConversations(items=items, total=total, next=_get_next_offset(offset, limit, total))

    def find_hosts(self, addresses: Iterable[str]) -> dict[str, Host]:
        """Return the asset of each of the IP and MAC `addresses` that the inventory has."""
        with self._open_transaction() as connection:
            return _find_hosts(connection, addresses)

    def find_macs(self, address: str) -> list[str]:
        """Return the MAC addresses of the assets that have the IP address `address`."""
        with self._open_transaction() as connection:
            rows = connection.execute("SELECT asset FROM asset_addresses WHERE address = ?", [address]).fetchall()
            return [asset.mac for asset in _select_assets(connection, [row[0] for row in rows]) if asset.mac]


def _get_next_offset(offset: int, limit: int, total: int) -> int | None:
    return offset + limit if offset + limit < total else None


def _build_search_condition(search: str) -> tuple[str, list[object]]:
    if "/" in search:
        with suppress(ValueError):
            network = ip_network(search.strip(), strict=False)
            bounds: list[object] = [*map(encode_address_key, (network.network_address, network.broadcast_address))]
            return "id IN (SELECT asset FROM asset_addresses WHERE address_key BETWEEN ? AND ?)", bounds
    words: list[object] = list(dict.fromkeys(map(_normalize_word, search.split())))
    return " AND ".join(["instr(search_text, ?)"] * len(words)) or "true", words


def _normalize_word(word: str) -> str:
    with suppress(ValueError):
        return str(ip_address(word))
    return parse_mac(word) or word.casefold()


def _select_assets(connection: sqlite3.Connection, asset_ids: list[str]) -> list[Asset]:
    """Return the assets `asset_ids`, in that order, without their services. A damaged one is computed again."""

    def read_assets() -> dict[str, Asset]:
        clause = "WHERE id IN (SELECT value FROM json_each(?))"
        records = decode_rows(connection, "assets", clause, [json.dumps(asset_ids)], Asset.model_validate_json)
        return {asset.id: asset for asset in records.values()}

    if missing_ids := set(asset_ids) - (assets := read_assets()).keys():
        asset_updates.refresh_assets(connection, asset_updates.select_reported_ids(connection, missing_ids))
        assets = read_assets()
    return [assets[asset_id] for asset_id in asset_ids if asset_id in assets]


def _attach_services(connection: sqlite3.Connection, asset: Asset) -> Asset:
    """A service is offered only if the asset has answered on it. Its longest name is the one with an application."""

    def list_services(condition: str) -> list[str]:
        query = (
            f"SELECT max(service) FROM ({_PEERS_SQL}) CROSS JOIN conversations USING (agent) WHERE {condition} "
            f"GROUP BY protocol, port ORDER BY protocol, port LIMIT {MAX_LISTED_SERVICES}"
        )
        return [service for (service,) in connection.execute(query, {"asset": asset.id})]

    offered, used = list_services("server = peer AND answered = 1"), list_services("client = peer")
    return asset.model_copy(update={"services_offered": offered, "services_used": used})


def _find_hosts(connection: sqlite3.Connection, addresses: Iterable[str]) -> dict[str, Host]:
    """Of several assets with one address, the last in this order is its present holder."""
    query = (
        "SELECT address, assets.id, display_name FROM json_each(?) CROSS JOIN asset_addresses ON address = value "
        "CROSS JOIN assets ON assets.id = asset ORDER BY rank DESC, last_seen"
    )
    rows = connection.execute(query, [json.dumps(list(set(addresses)))])
    return {address: Host(asset=asset_id, name=name) for address, asset_id, name in rows}


def _build_conversation(
    connection: sqlite3.Connection, agent: str, report: ConversationReport, is_inbound: bool
) -> AssetConversation:
    peer = report.id[0] if is_inbound else report.id[1]
    if row := connection.execute(
        "SELECT asset FROM device_reports WHERE (agent, device) = (?, ?)", [agent, peer]
    ).fetchone():
        peer_assets = _select_assets(connection, [row[0]])
    else:
        peer_assets = _select_assets(connection, [host.asset for host in _find_hosts(connection, [peer]).values()])
    asset = next(iter(peer_assets), None)
    return AssetConversation(
        agent=agent,
        direction="inbound" if is_inbound else "outbound",
        peer=asset.addresses[0] if asset and asset.addresses else peer,
        peer_asset=asset.id if asset else None,
        peer_name=asset.display_name if asset else None,
        service=report.service,
        operation=report.operation,
        status=report.status,
        answered=report.answered,
        first_seen=report.first_seen,
        last_seen=report.last_seen,
        incident=report.incident,
    )
