"""The alerts that the gateway has not acknowledged, in memory until the next checkpoint and then on disk."""

import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from itertools import islice

import msgspec

from edge_agent.alerts.outbox_store import STORE_ERRORS, OutboxStore
from wire.service.error_log import RepeatedErrorLog
from wire.storage import sqlite

MAX_STORED_ALERTS = 100_000
MAX_UNSAVED_ALERTS = 10_000  # in memory, while the disk is full or slow

_RECORD_NAME = "outbox"


class OutboxRecord(msgspec.Struct):
    published_id: int = 0  # The broker has acknowledged the alerts up to this one.
    dropped_count: int = 0  # in all runs
    has_gateway: bool = False  # whether a gateway has ever responded
    min_stored_count: int = 0  # The file had at least this many alerts when the record was written.


class PendingAlerts:
    """Any thread may add and remove alerts. Only one may list and save them. Above a limit, the oldest are dropped."""

    def __init__(self, store: OutboxStore) -> None:
        self.record = OutboxRecord()
        self.dropped_count = 0  # in this run
        self.last_id = time.time_ns() // 1000  # Above the stored IDs, even if the store cannot be read yet.
        self._store = store
        self._lock = threading.Lock()
        self._unsaved: OrderedDict[int, bytes] = OrderedDict()
        self._removed_ids: set[int] = set()  # still on disk
        self._stored_count = 0
        self._saved_record: OutboxRecord | None = None
        self._generation: int | None = None  # of the file that `_stored_count` describes
        self._error_log = RepeatedErrorLog("Alerts are stored on disk again.")
        try:
            self._load_store()
        except STORE_ERRORS as error:
            self._log_error(error)

    def __len__(self) -> int:
        return len(self._unsaved) + max(0, self._stored_count - len(self._removed_ids))

    @property
    def has_changes(self) -> bool:
        return bool(self._unsaved or self._removed_ids) or self.record != self._saved_record

    def add_alert(self, payload: bytes) -> int:
        """Return the ID of the new alert. IDs increase."""
        with self._lock:
            self.last_id += 1
            self._unsaved[self.last_id] = payload
            if len(self._unsaved) > MAX_UNSAVED_ALERTS:
                self._count_dropped([self._unsaved.popitem(last=False)[0]])
            return self.last_id

    def remove_alerts(self, alert_ids: Iterable[int]) -> None:
        with self._lock:
            for alert_id in alert_ids:
                if self._unsaved.pop(alert_id, None) is None:
                    self._removed_ids.add(alert_id)

    def list_alerts(self, after_id: int, limit: int) -> list[tuple[int, bytes]]:
        """Return the IDs and payloads of the oldest alerts above `after_id`."""
        alerts = []
        try:
            if self._stored_count > len(self._removed_ids):
                alerts = self._store.read_alerts(after_id, limit, self._removed_ids)
        except STORE_ERRORS as error:
            self._log_error(error)
        with self._lock:
            return [
                *alerts,
                *islice((item for item in self._unsaved.items() if item[0] > after_id), limit - len(alerts)),
            ]

    def save_changes(self, records: Mapping[str, object]) -> bool:
        """Commit the changes together with `records`, and return whether that succeeded."""
        try:
            self._load_store()
            self._drop_excess_alerts()
            with self._lock:
                alerts, removed_ids = dict(self._unsaved), set(self._removed_ids)
                self.record.min_stored_count = self._stored_count + len(alerts) - len(removed_ids)
                record = msgspec.structs.replace(self.record)
            deleted_count = self._store.commit_changes(alerts, removed_ids, {**records, _RECORD_NAME: record})
        except STORE_ERRORS as error:
            self._log_error(error)
            return False
        with self._lock:
            self._stored_count += len(alerts) - deleted_count
            self._removed_ids -= removed_ids
            # These were acknowledged during the commit.
            self._removed_ids.update(alert_id for alert_id in alerts if self._unsaved.pop(alert_id, None) is None)
        self._saved_record = record
        self._error_log.log_recovery()
        return True

    def _load_store(self) -> None:
        """Read the store if it is new, or if a repair has replaced it."""
        if self._generation == self._store.generation:
            return
        stored_count, max_id = self._store.count_alerts()
        saved_record = self._store.read_record(_RECORD_NAME, OutboxRecord) or OutboxRecord()
        with self._lock:
            if self._generation is None:
                self.last_id = max(self.last_id, max_id, saved_record.published_id)
                self.record.published_id = max(self.record.published_id, saved_record.published_id)
                self.record.dropped_count += saved_record.dropped_count
                self.record.has_gateway |= saved_record.has_gateway
                self._add_dropped(max(0, saved_record.min_stored_count - stored_count))
            else:
                self._add_dropped(max(0, self._stored_count - len(self._removed_ids) - stored_count))
            self._stored_count, self._generation = stored_count, self._store.generation

    def _drop_excess_alerts(self) -> None:
        if (excess_count := len(self) - MAX_STORED_ALERTS) > 0:
            alert_ids = [alert_id for alert_id, _ in self.list_alerts(0, excess_count)]
            self.remove_alerts(alert_ids)
            with self._lock:
                self._count_dropped(alert_ids)

    def _count_dropped(self, alert_ids: list[int]) -> None:
        """At a site whose gateway does not acknowledge alerts, one that the broker has is delivered."""
        record = self.record
        self._add_dropped(sum(record.has_gateway or alert_id > record.published_id for alert_id in alert_ids))

    def _add_dropped(self, count: int) -> None:
        self.dropped_count += count
        self.record.dropped_count += count

    def _log_error(self, error: Exception) -> None:
        self._error_log.log_failure(sqlite.format_database_error(self._store.path, error))
