"""The queries of the incident tables.

Incidents that are equal in every filtered field but their hosts form a group. A filter selects groups, and a page reads
the newest rows of each, so the cost of pages and counts depends on the number of groups, not of incidents.
"""

import json
import logging
import sqlite3
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from fog_gateway.site.history import host_index, host_keys
from fog_gateway.site.history.host_keys import HostProbe
from fog_gateway.site.history.incident_fields import DERIVED_FIELDS, derive_fields
from fog_gateway.site.history.records import RECORD_COLUMN
from fog_gateway.site.schemas.incidents import SILENT_CLASS, Incident, Severity
from wire.storage.records import decode_record

log = logging.getLogger(__name__)

NO_VERDICT = "none"
PRUNE_BATCH_SIZE = 500
_REBUILD_BATCH_SIZE = 1000
_CONFIRMED_GROUPS_SQL = "SELECT group_id FROM incident_groups WHERE verdict IN ('confirm', 'correct')"


@dataclass(frozen=True)
class IncidentFilter:
    """A field that is None matches every incident."""

    attack: str | None = None  # the class of the alert, or the corrected one
    address: str | None = None  # as `parse_host_filter` accepts it
    sensor: str | None = None
    verdict: str | None = None
    severity: Severity | None = None
    active: bool | None = None
    asset: str | None = None


def find_incident(connection: sqlite3.Connection, incident_id: str) -> Incident | None:
    return next(iter(_select_incidents(connection, "id = ?", incident_id)), None)


def find_received_time(connection: sqlite3.Connection, incident_id: str) -> float | None:
    row = connection.execute("SELECT heard FROM incidents WHERE id = ?", [incident_id]).fetchone()
    return row[0] if row else None


def select_by_numbers(connection: sqlite3.Connection, numbers: Sequence[int]) -> list[Incident]:
    """Return the incidents `numbers`, newest first."""
    condition = "number IN (SELECT value FROM json_each(?)) ORDER BY number DESC"
    return _select_incidents(connection, condition, json.dumps(numbers))


def select_after(connection: sqlite3.Connection, number: int, limit: int) -> list[Incident]:
    return _select_incidents(connection, "number > ? ORDER BY number LIMIT ?", number, limit)


def select_pending_verdicts(connection: sqlite3.Connection, agent: str, limit: int) -> list[Incident]:
    return _select_incidents(connection, "awaits = ? ORDER BY number LIMIT ?", agent, limit)


def select_open_attacks(connection: sqlite3.Connection, agent: str | None = None) -> list[Incident]:
    """Return the incidents that `agent`, or any agent if it is None, has reported and not ended."""
    condition = "group_id IN (SELECT group_id FROM incident_groups WHERE is_open AND class != ?)"
    if agent is None:
        return _select_incidents(connection, condition, SILENT_CLASS)
    condition += " AND instr(record, ?)"
    incidents = _select_incidents(connection, condition, SILENT_CLASS, f'"agent":{json.dumps(agent)}')
    return [incident for incident in incidents if incident.agent == agent]


def select_group_sizes(connection: sqlite3.Connection, incident_filter: IncidentFilter) -> dict[int, int] | None:
    """Return the size of each group that `incident_filter` selects, or None if it selects by no field of a group."""
    values_by_condition = {
        "? IN (class, effective_class)": incident_filter.attack,
        "sensor = ?": incident_filter.sensor,
        "verdict = ?": incident_filter.verdict,
        "severity = ?": incident_filter.severity,
        "is_active = ?": incident_filter.active,
    }
    if not (conditions := {condition: value for condition, value in values_by_condition.items() if value is not None}):
        return None
    query = f"SELECT group_id, size FROM incident_groups WHERE {' AND '.join(conditions)}"
    return dict(connection.execute(query, list(conditions.values())))


def select_newest_numbers(
    connection: sqlite3.Connection,
    probes: Sequence[HostProbe] | None,
    group_sizes: dict[int, int] | None,
    before: int,
    limit: int,
) -> list[int]:
    """Return the `limit` highest numbers below `before`. `probes` or `group_sizes` None does not restrict them."""
    if group_sizes == {}:
        return []
    if probes is not None:
        return host_index.select_newest_numbers(connection, probes, group_sizes, before, limit)
    clause, parameters = "WHERE", []
    if group_sizes is not None:
        clause = "INDEXED BY incidents_by_group WHERE group_id IN (SELECT value FROM json_each(?)) AND"
        parameters = [json.dumps(list(group_sizes))]
    query = f"SELECT number FROM incidents {clause} number < ? ORDER BY number DESC LIMIT ?"
    return [number for (number,) in connection.execute(query, [*parameters, before, limit])]


def count_all(connection: sqlite3.Connection) -> int:
    return int(connection.execute("SELECT total(size) FROM incident_groups").fetchone()[0])


def count_active(connection: sqlite3.Connection) -> int:
    return int(connection.execute("SELECT total(size) FROM incident_groups WHERE is_active").fetchone()[0])


def count_by_class_and_verdict(connection: sqlite3.Connection) -> list[tuple[str, str, int]]:
    """Return (class, verdict, incident count) rows."""
    return connection.execute("SELECT class, verdict, sum(size) FROM incident_groups GROUP BY 1, 2").fetchall()


def select_classes(connection: sqlite3.Connection) -> list[str]:
    query = "SELECT class FROM incident_groups UNION SELECT effective_class FROM incident_groups ORDER BY 1"
    return [name for (name,) in connection.execute(query)]


def select_sensors(connection: sqlite3.Connection) -> list[str]:
    return [name for (name,) in connection.execute("SELECT DISTINCT sensor FROM incident_groups WHERE sensor != ''")]


def encode_record(incident: Incident) -> str:
    return incident.model_dump_json(exclude=DERIVED_FIELDS, exclude_defaults=True)


def upsert_incident(
    connection: sqlite3.Connection, incident: Incident, previous: Incident | None, now: float
) -> Incident:
    """Store `incident` in place of `previous`, and return it with its derived fields."""
    incident = derive_fields(incident, previous.number if previous else 0)
    group_id, entries = _join_group(connection, incident), host_keys.list_entries(incident)
    if previous:
        previous_group_id, previous_entries = (
            _leave_group(connection, previous.number),
            host_keys.list_entries(previous),
        )
        unchanged_entries = entries & previous_entries if previous_group_id == group_id else set()
        host_index.remove_entries(connection, previous.number, previous_group_id, previous_entries - unchanged_entries)
        entries -= unchanged_entries
    pending_agent = incident.agent if incident.verdict and incident.verdict.outcome == "pending" else None
    [(number,)] = connection.execute(
        "INSERT INTO incidents VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (number) DO UPDATE SET "
        "group_id = excluded.group_id, awaits = excluded.awaits, record = excluded.record "
        "RETURNING number",
        [previous and previous.number, incident.id, now, group_id, pending_agent, encode_record(incident)],
    )
    host_index.add_entries(connection, number, group_id, entries)
    return incident.model_copy(update={"number": number})


def prune_incidents(connection: sqlite3.Connection, cutoff_time: float, max_incidents: int) -> int:
    """Delete one batch of incidents that precede `cutoff_time` or exceed `max_incidents`; return the count.

    A confirmed incident counts as excess only when no other incident remains.
    """
    excess_count = count_all(connection) - max_incidents
    query = "SELECT number, heard < ? FROM incidents ORDER BY number LIMIT ?"
    expired_numbers = {row[0] for row in connection.execute(query, [cutoff_time, PRUNE_BATCH_SIZE]) if row[1]}
    for operator in ("NOT IN", "IN"):
        if (limit := min(excess_count, PRUNE_BATCH_SIZE)) > len(expired_numbers):
            placeholders = ", ".join("?" * len(expired_numbers))
            condition = f"group_id {operator} ({_CONFIRMED_GROUPS_SQL}) AND number NOT IN ({placeholders})"
            query = f"SELECT number FROM incidents WHERE {condition} ORDER BY number LIMIT ?"
            rows = connection.execute(query, [*expired_numbers, limit - len(expired_numbers)]).fetchall()
            expired_numbers.update(number for (number,) in rows)
    for incident in select_by_numbers(connection, list(expired_numbers)):
        group_id = _leave_group(connection, incident.number)
        host_index.remove_entries(connection, incident.number, group_id, host_keys.list_entries(incident))
        connection.execute("DELETE FROM incidents WHERE number = ?", [incident.number])
    return len(expired_numbers)


def rebuild_indexes(connection: sqlite3.Connection) -> None:
    """Compute the groups and the host index from the records, which stay as they are."""
    for table in ("incident_groups", "incident_hosts", "swept_blocks"):
        connection.execute(f"DELETE FROM {table}")
    if (incident_count := connection.execute("SELECT count(*) FROM incidents").fetchone()[0]) > _REBUILD_BATCH_SIZE:
        log.warning("Indexing the history's %d incidents. The gateway continues once that is done.", incident_count)
    query, number = f"SELECT number, {RECORD_COLUMN} FROM incidents WHERE number > ? ORDER BY number LIMIT ?", 0
    while rows := connection.execute(query, [number, _REBUILD_BATCH_SIZE]).fetchall():
        for number, record in rows:
            delete_row = partial(connection.execute, "DELETE FROM incidents WHERE number = ?", [number])
            group_id = None  # A damaged row that a full disk leaves in place belongs to no group.
            if incident := _decode_incident(connection, number, record, delete_row):
                group_id = _join_group(connection, incident)
                host_index.add_entries(connection, number, group_id, host_keys.list_entries(incident))
            connection.execute("UPDATE incidents SET group_id = ? WHERE number = ?", [group_id, number])


def _join_group(connection: sqlite3.Connection, incident: Incident) -> int:
    verdict = incident.verdict.kind if incident.verdict else NO_VERDICT
    group_key = [incident.attack, incident.effective_class, incident.sensor or "", verdict, incident.severity]
    [(group_id,)] = connection.execute(
        "INSERT INTO incident_groups VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, 1) "
        "ON CONFLICT DO UPDATE SET size = size + 1 RETURNING group_id",
        [*group_key, incident.state != "end", incident.active],
    )
    return int(group_id)


def _leave_group(connection: sqlite3.Connection, number: int) -> int:
    """Remove the stored incident `number` from its group, and return the group's id."""
    [(group_id,)] = connection.execute("SELECT group_id FROM incidents WHERE number = ?", [number])
    connection.execute("UPDATE incident_groups SET size = size - 1 WHERE group_id = ?", [group_id])
    connection.execute("DELETE FROM incident_groups WHERE group_id = ? AND size = 0", [group_id])
    return group_id or 0


def _decode_incident(
    connection: sqlite3.Connection, number: int, record: bytes, delete_row: Callable[[], object]
) -> Incident | None:
    incident = decode_record(connection, f"incident {number}", record, Incident.model_validate_json, delete_row)
    return derive_fields(incident, number) if incident else None


def _select_incidents(connection: sqlite3.Connection, condition: str, *parameters: object) -> list[Incident]:
    """Return the incidents that match the SQL `condition`, and delete the damaged ones."""
    incidents, query = [], f"SELECT number, {RECORD_COLUMN} FROM incidents WHERE {condition}"
    for number, record in connection.execute(query, parameters).fetchall():
        delete_row = partial(_delete_damaged_incident, connection, number)
        if incident := _decode_incident(connection, number, record, delete_row):
            incidents.append(incident)
    return incidents


def _delete_damaged_incident(connection: sqlite3.Connection, number: int) -> None:
    _leave_group(connection, number)
    host_index.remove_unknown_entries(connection, number)
    connection.execute("DELETE FROM incidents WHERE number = ?", [number])
