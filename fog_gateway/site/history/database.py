"""Stores a site's incidents, devices, rounds and assets in one SQLite file. `HistoryDatabase` is thread-safe."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path

from fog_gateway.site.history import asset_updates, host_keys, incident_queries, schema
from fog_gateway.site.history.asset_store import AssetStore
from fog_gateway.site.history.host_keys import HostProbe
from fog_gateway.site.history.incident_fields import derive_fields, get_attacker_mac
from fog_gateway.site.history.incident_queries import IncidentFilter
from fog_gateway.site.history.label_request_store import LabelRequestStore
from fog_gateway.site.history.records import decode_rows
from fog_gateway.site.schemas import SILENT_CLASS, Device, Incident, Incidents, Judgement, Round, Rounds, Verdict
from fog_gateway.site.schemas.base import MAX_CURSOR
from fog_gateway.site.schemas.incidents import FilterChoices, SensorChoice
from wire.errors import WireError
from wire.storage.database import Database
from wire.storage.sqlite import format_database_error

HISTORY_FILE_NAME = "history.sqlite"
MAX_DEVICES = 1024
MAX_ROUNDS = 100_000
DEVICE_SAVE_INTERVAL_SECONDS = 60  # minimum interval between writes of a device whose state is unchanged

_STATE_ORDER = ("new", "update", "end")


class HistoryDatabaseError(WireError):
    """The history database cannot be read or written."""


class HistoryDatabase:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.RLock()
        # No fsync per alert: a power failure may lose the latest commits, but cannot corrupt the file.
        self._database = Database(
            path, schema.VERSION_1_SQL, [schema.migrate_to_version_2], "PRAGMA synchronous = NORMAL", _rebuild_tables
        )
        self._transaction_depth = 0
        self.assets, self.label_requests = AssetStore(self.open_transaction), LabelRequestStore(self.open_transaction)
        with self.open_transaction() as connection:
            devices = decode_rows(connection, "devices", "", [], Device.model_validate_json).values()
        self._devices: dict[tuple[str, str], Device] = {(device.role, device.name): device for device in devices}
        self._next_save_times: dict[tuple[str, str], float] = {}

    @property
    def connection(self) -> sqlite3.Connection:
        return self._database.connection

    def close(self) -> None:
        self._database.close()

    @contextmanager
    def open_transaction(self) -> Iterator[sqlite3.Connection]:
        """Yield the connection, and commit. A nested call joins the outer one. Raises HistoryDatabaseError."""
        with self._lock:
            self._transaction_depth += 1
            try:
                with self._database.open_transaction() as connection:
                    yield connection
            except (sqlite3.Error, OSError) as error:
                if self._transaction_depth > 1:
                    raise  # The outermost transaction repairs any damage.
                raise HistoryDatabaseError(format_database_error(self.path, error)) from error
            finally:
                self._transaction_depth -= 1

    def sync_to_disk(self) -> None:
        """Make every commit so far survive a power failure. A checkpoint would skip that while a backup reads."""
        with self.open_transaction(), suppress(FileNotFoundError), Path(f"{self.path}-wal").open("rb") as log_file:
            os.fsync(log_file.fileno())

    def upsert_incidents(self, *reports: Incident) -> None:
        """Store `reports`, ignoring stale ones and preserving verdicts. Raises WireError on another agent's ID."""
        with self.open_transaction() as connection:
            for report in reports:
                if previous := incident_queries.find_incident(connection, report.id):
                    if previous.agent != report.agent:
                        raise WireError(f"incident {report.id} belongs to another agent")
                    if report.state == "end" and report.count < previous.count:  # A crash has set its count back.
                        report = previous.model_copy(update={"state": "end"})
                    report = derive_fields(report.model_copy(update={"verdict": previous.verdict}), previous.number)
                    if _get_ordering_key(report) < _get_ordering_key(previous) or report == previous:
                        continue
                incident_queries.upsert_incident(connection, report, previous, time.time())

    def end_open_incidents(self, agent: str) -> int:
        """End the incidents of `agent`, and return their number. A report with more rows opens one again."""
        with self.open_transaction() as connection:
            incidents = incident_queries.select_open_attacks(connection, agent)
            self.upsert_incidents(*(incident.model_copy(update={"state": "end"}) for incident in incidents))
        return len(incidents)

    def get_incident(self, incident_id: str) -> Incident | None:
        with self.open_transaction() as connection:
            incident = incident_queries.find_incident(connection, incident_id)
            return self._attach_hosts([incident])[0] if incident else None

    def get_received_time(self, incident_id: str) -> float | None:
        with self.open_transaction() as connection:
            return incident_queries.find_received_time(connection, incident_id)

    def get_last_incident_number(self) -> int:
        """Return the highest number that an incident has had, even if it has been deleted."""
        with self.open_transaction() as connection:
            query = "SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'incidents'"
            return int(connection.execute(query).fetchone()[0])

    def list_incidents(
        self, incident_filter: IncidentFilter | None = None, before: int = MAX_CURSOR, limit: int = 50
    ) -> Incidents:
        """Return a page, newest first. Raises ValueError if the filter's address is invalid."""
        incident_filter = incident_filter or IncidentFilter()
        with self.open_transaction() as connection:
            probes = self._build_probes(incident_filter)
            group_sizes = incident_queries.select_group_sizes(connection, incident_filter)
            numbers = incident_queries.select_newest_numbers(connection, probes, group_sizes, before, limit + 1)
            incidents = self._attach_hosts(incident_queries.select_by_numbers(connection, numbers[:limit]))
            total = incident_queries.count_all(connection) if group_sizes is None else sum(group_sizes.values())
        next_cursor = numbers[limit - 1] if numbers[limit:] else None
        return Incidents(items=incidents, next=next_cursor, total=total if probes is None else None)

    def list_incidents_after(self, number: int, limit: int) -> list[Incident]:
        """Return the incidents that follow `number`, oldest first."""
        with self.open_transaction() as connection:
            return self._attach_hosts(incident_queries.select_after(connection, number, limit))

    def list_related_incidents(self, incident: Incident, limit: int) -> list[Incident]:
        """Return the newest other incidents that involve the source or the destination of `incident`."""
        addresses = list(filter(None, [incident.source, incident.destination]))
        with self.open_transaction() as connection:
            macs = [get_attacker_mac(incident), *(mac for item in addresses for mac in self.assets.find_macs(item))]
            if incident.source_text and (host := incident.hosts.get(incident.source_text)):
                addresses += asset.addresses if (asset := self.assets.get_asset(host.asset)) else []
            probes = host_keys.build_device_probes(addresses, macs)
            numbers = incident_queries.select_newest_numbers(connection, probes, None, MAX_CURSOR, limit + 1)
            numbers = [number for number in numbers if number != incident.number][:limit]
            return self._attach_hosts(incident_queries.select_by_numbers(connection, numbers))

    def count_incidents(self) -> list[tuple[str, str, int]]:
        with self.open_transaction() as connection:
            return incident_queries.count_by_class_and_verdict(connection)

    def count_active_attacks(self) -> int:
        with self.open_transaction() as connection:
            return incident_queries.count_active(connection)

    def list_filter_choices(self) -> FilterChoices:
        with self.open_transaction() as connection:
            classes, sensors = incident_queries.select_classes(connection), incident_queries.select_sensors(connection)
            current_sensors = {name for role, name in self._devices if role == "sensor"}
        choices = [
            SensorChoice(name=name, retired=name not in current_sensors) for name in {*sensors, *current_sensors}
        ]
        return FilterChoices(classes=classes, sensors=sorted(choices, key=lambda choice: choice.name))

    def set_verdict(self, incident_id: str, judgement: Judgement, user: str | None = None) -> Incident | None:
        """Replace the incident's verdict, pending until the agent responds. Return the incident, or None if unknown."""
        with self.open_transaction() as connection:
            if (previous := incident_queries.find_incident(connection, incident_id)) is None:
                return None
            verdict = Verdict(
                kind=judgement.kind,
                attack=judgement.attack,
                expires_seconds=judgement.expires_seconds,
                time=time.time(),
                outcome="noted" if previous.attack == SILENT_CLASS else "pending",
                note=judgement.note,
                user=user,
            )
            return self._attach_hosts([_store_verdict(connection, previous, verdict)])[0]

    def clear_verdict(self, incident_id: str, agent: str, before_time: float) -> None:
        """Remove the verdict on an incident of `agent`, unless it was given after `before_time`."""
        with self.open_transaction() as connection:
            previous = incident_queries.find_incident(connection, incident_id)
            if previous and previous.agent == agent and previous.verdict and previous.verdict.time <= before_time:
                _store_verdict(connection, previous, None)

    def list_pending_verdicts(self, agent: str, limit: int) -> list[Incident]:
        with self.open_transaction() as connection:
            return incident_queries.select_pending_verdicts(connection, agent, limit)

    def resolve_verdict(self, incident_id: str, agent: str, verdict_time: float, applied: bool, detail: str) -> None:
        """Record the response of `agent` to the pending verdict created at `verdict_time`."""
        with self.open_transaction() as connection:
            previous = incident_queries.find_incident(connection, incident_id)
            if not (previous and previous.agent == agent and previous.verdict):
                return
            if (previous.verdict.time, previous.verdict.outcome) == (verdict_time, "pending"):
                outcome = {"outcome": "applied" if applied else "refused", "detail": detail}
                _store_verdict(connection, previous, previous.verdict.model_copy(update=outcome))

    def upsert_device(self, device: Device, must_write: bool = False) -> None:
        """Unless `must_write`, a device whose state is unchanged is written once in DEVICE_SAVE_INTERVAL_SECONDS."""
        key, now = (device.role, device.name), time.monotonic()
        with self.open_transaction() as connection:
            previous = self._devices.get(key)
            if not previous and len(self._devices) >= MAX_DEVICES:
                raise WireError(f"the site already has {MAX_DEVICES:,} devices")
            self._devices[key] = device
            if must_write or not previous or previous.state != device.state or now >= self._next_save_times.get(key, 0):
                self._next_save_times[key] = now + DEVICE_SAVE_INTERVAL_SECONDS
                connection.execute("REPLACE INTO devices VALUES (?, ?, ?)", [*key, device.model_dump_json()])

    def get_device(self, role: str, name: str) -> Device | None:
        return self._devices.get((role, name))

    def list_devices(self) -> list[Device]:
        with self._lock:
            return [self._devices[key] for key in sorted(self._devices)]

    def delete_device(self, device: Device) -> None:
        """Delete `device`, and an agent's inventory and labels with it."""
        key = device.role, device.name
        with self.open_transaction() as connection:
            connection.execute("DELETE FROM devices WHERE role = ? AND name = ?", key)
            if device.role == "agent":
                asset_updates.remove_agent(connection, device.name)
                self.label_requests.remove_agent(device.name)
            self._devices.pop(key, None)
            self._next_save_times.pop(key, None)

    def upsert_round(self, round_record: Round) -> None:
        with self.open_transaction() as connection:
            record = round_record.model_dump_json(exclude_defaults=True)
            connection.execute("REPLACE INTO rounds VALUES (?, ?)", [round_record.round, record])
            connection.execute("DELETE FROM rounds WHERE round <= ?", [round_record.round - MAX_ROUNDS])

    def delete_rounds_after(self, round_number: int) -> None:
        with self.open_transaction() as connection:
            connection.execute("DELETE FROM rounds WHERE round > ?", [round_number])

    def list_rounds(self, before: int = MAX_CURSOR, limit: int = 50) -> Rounds:
        clause = "WHERE round < ? ORDER BY round DESC LIMIT ?"
        with self.open_transaction() as connection:
            records = decode_rows(connection, "rounds", clause, [before, limit + 1], Round.model_validate_json)
        rounds = [record.add_explanations() for record in records.values()]
        return Rounds(items=rounds[:limit], next=rounds[limit - 1].round if rounds[limit:] else None)

    def prune_expired(self, cutoff_time: float, max_incidents: int) -> bool:
        """Delete one batch of expired records, to limit how long readers block. Return whether more may remain."""
        for device in self.list_devices():
            if device.state != "online" and device.last_contact and device.last_contact < cutoff_time:
                self.delete_device(device)
        with self.open_transaction() as connection:
            deleted_count = incident_queries.prune_incidents(connection, cutoff_time, max_incidents)
            return deleted_count == incident_queries.PRUNE_BATCH_SIZE

    def _build_probes(self, incident_filter: IncidentFilter) -> list[HostProbe] | None:
        """An IP address also selects the spoofing incidents of its asset, which name only that asset's MAC address."""
        if incident_filter.asset is not None:
            asset = self.assets.get_asset(incident_filter.asset)
            return host_keys.build_device_probes(asset.addresses, [asset.mac]) if asset else []
        if incident_filter.address is None:
            return None
        probes = host_keys.parse_host_filter(incident_filter.address)
        with suppress(ValueError):
            macs = self.assets.find_macs(str(ip_address(incident_filter.address.strip())))
            probes += host_keys.build_device_probes([], macs)
        return probes

    def _attach_hosts(self, incidents: list[Incident]) -> list[Incident]:
        address_lists = list(map(_list_addresses, incidents))
        hosts = self.assets.find_hosts(address for addresses in address_lists for address in addresses)
        return [
            incident.model_copy(update={"hosts": {item: hosts[item] for item in addresses if item in hosts}})
            for incident, addresses in zip(incidents, address_lists, strict=True)
        ]


def _list_addresses(incident: Incident) -> list[str]:
    addresses = [incident.source, incident.destination, incident.source_mac]
    return [*filter(None, addresses), *incident.sources, *incident.destinations, *incident.impersonated]


def _rebuild_tables(connection: sqlite3.Connection) -> None:
    incident_queries.rebuild_indexes(connection)
    asset_updates.rebuild_assets(connection)


def _store_verdict(connection: sqlite3.Connection, incident: Incident, verdict: Verdict | None) -> Incident:
    """Store `incident` with `verdict`, or with none if `verdict` is a completed withdrawal."""
    is_withdrawn = verdict and verdict.kind == "withdraw" and verdict.outcome in ("applied", "noted")
    updated = incident.model_copy(update={"verdict": None if is_withdrawn else verdict})
    return incident_queries.upsert_incident(connection, updated, incident, time.time())


def _get_ordering_key(incident: Incident) -> tuple[int, int]:
    return incident.count, _STATE_ORDER.index(incident.state)
