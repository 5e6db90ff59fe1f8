"""The index from hosts to incidents. It is partitioned into buckets of consecutive incident numbers.

A range of keys is not ordered by number, so a page reads whole buckets, newest first, until it is full. In each bucket
a rare host is read directly. A busy one is read once for each selected group, which skips the incidents of the others.

Ranges in one block cannot be ordered so that a host's are adjacent. `swept_blocks` therefore has the union of each
group's ranges as a bitmap, with which a search skips the groups that never cover its host.
"""

import json
import sqlite3
import struct
from collections.abc import Collection, Sequence

from fog_gateway.site.history.host_keys import HostEntry, HostProbe

BUCKET_SIZE = 8192  # It is part of the stored format.
MAX_DIRECT_ROWS = 64

_KEY_CONDITION = "bucket = :bucket AND incident_hosts.key BETWEEN :first_key AND :last_key"
_MATCH_CONDITION = "low <= :high AND high >= :low AND number < :before"
_DIRECT_QUERY = (
    f"SELECT number, group_id, {_MATCH_CONDITION} FROM incident_hosts WHERE {_KEY_CONDITION} LIMIT :max_rows"
)
_PAGE_CLAUSE = f"{_KEY_CONDITION} AND {_MATCH_CONDITION} ORDER BY number DESC LIMIT :limit"
_ALL_GROUPS_QUERY = f"SELECT DISTINCT number FROM incident_hosts WHERE {_PAGE_CLAUSE}"
_GROUPS_QUERY = (
    "SELECT DISTINCT number FROM json_each(:groups) CROSS JOIN incident_hosts INDEXED BY incident_hosts_by_group "
    f"WHERE group_id = value AND {_PAGE_CLAUSE}"
)


def add_entries(connection: sqlite3.Connection, number: int, group_id: int, entries: Collection[HostEntry]) -> None:
    bucket = number // BUCKET_SIZE
    connection.executemany(
        "INSERT OR IGNORE INTO incident_hosts (bucket, group_id, number, key, low, high) VALUES (?, ?, ?, ?, ?, ?)",
        [(bucket, group_id, number, *entry) for entry in entries],
    )
    connection.executemany(
        "INSERT INTO swept_blocks VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7) ON CONFLICT DO UPDATE SET "
        "bits_0 = bits_0 | ?4, bits_1 = bits_1 | ?5, bits_2 = bits_2 | ?6, bits_3 = bits_3 | ?7",
        [(bucket, entry.key, group_id, *_build_bitmap(entry.low, entry.high)) for entry in entries if entry.is_range],
    )


def remove_entries(connection: sqlite3.Connection, number: int, group_id: int, entries: Collection[HostEntry]) -> None:
    """A bitmap keeps the bits of a removed range, which costs only time, and is deleted with its last range."""
    bucket = number // BUCKET_SIZE
    connection.executemany(
        "DELETE FROM incident_hosts WHERE (bucket, group_id, number, key, low, high) = (?, ?, ?, ?, ?, ?)",
        [(bucket, group_id, number, *entry) for entry in entries],
    )
    condition = "(bucket, group_id, key) = (?1, ?2, ?3)"
    connection.executemany(
        f"DELETE FROM swept_blocks WHERE {condition} "
        f"AND NOT EXISTS (SELECT 1 FROM incident_hosts INDEXED BY incident_hosts_by_group WHERE {condition})",
        {(bucket, group_id, entry.key) for entry in entries if entry.is_range},
    )


def remove_unknown_entries(connection: sqlite3.Connection, number: int) -> None:
    """Remove the entries of an incident whose record is damaged. This scans its bucket."""
    connection.execute("DELETE FROM incident_hosts WHERE bucket = ? AND number = ?", [number // BUCKET_SIZE, number])


def select_newest_numbers(
    connection: sqlite3.Connection,
    probes: Sequence[HostProbe],
    group_ids: Collection[int] | None,
    before: int,
    limit: int,
) -> list[int]:
    """Return the `limit` highest numbers below `before` that match any probe. `group_ids` None selects every group."""
    numbers: set[int] = set()
    next_bucket_query = "SELECT max(bucket) FROM incident_hosts WHERE bucket < ?"
    common_parameters = {"before": before, "limit": limit, "groups": json.dumps(list(group_ids or ()))}
    bucket = (before - 1) // BUCKET_SIZE + 1
    while (
        len(numbers) < limit and (bucket := connection.execute(next_bucket_query, [bucket]).fetchone()[0]) is not None
    ):
        for probe in dict.fromkeys(probes):
            parameters = {"bucket": bucket, "max_rows": MAX_DIRECT_ROWS, **common_parameters, **probe._asdict()}
            rows = connection.execute(_DIRECT_QUERY, parameters).fetchall()
            if len(rows) < MAX_DIRECT_ROWS:
                numbers.update(row[0] for row in rows if row[2] and (group_ids is None or row[1] in group_ids))
            elif probe.is_partial_block:
                covering_ids = _select_covering_groups(connection, bucket, probe)
                parameters["groups"] = json.dumps(
                    [item for item in covering_ids if group_ids is None or item in group_ids]
                )
                numbers.update(number for (number,) in connection.execute(_GROUPS_QUERY, parameters))
            else:
                query = _ALL_GROUPS_QUERY if group_ids is None else _GROUPS_QUERY
                numbers.update(number for (number,) in connection.execute(query, parameters))
    return sorted(numbers, reverse=True)[:limit]


def _select_covering_groups(connection: sqlite3.Connection, bucket: int, probe: HostProbe) -> list[int]:
    rows = connection.execute(
        "SELECT DISTINCT group_id FROM swept_blocks WHERE bucket = ? AND key BETWEEN ? AND ? "
        "AND (bits_0 & ? OR bits_1 & ? OR bits_2 & ? OR bits_3 & ?)",
        [bucket, probe.first_key, probe.last_key, *_build_bitmap(probe.low, probe.high)],
    )
    return [group_id for (group_id,) in rows]


def _build_bitmap(low: int, high: int) -> tuple[int, ...]:
    """Return the 256 bits that are set from `low` to `high`, as four of SQLite's signed integers."""
    return struct.unpack("<4q", ((2 << high) - (1 << low)).to_bytes(32, "little"))
