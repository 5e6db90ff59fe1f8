"""Ends the incidents that their agent has forgotten, as after a crash before its checkpoint."""

from fog_gateway.site.history import incident_queries
from fog_gateway.site.history.database import HistoryDatabase

STALE_TIMEOUT_SECONDS = 1800  # An agent updates or ends each open incident at least every 600 s.
SWEEP_INTERVAL_SECONDS = 60


class StaleIncidentSweeper:
    """Not thread-safe. Times are monotonic, so that a clock step ends no incident."""

    def __init__(self, history: HistoryDatabase) -> None:
        self._history = history
        self._first_seen_times: dict[tuple[str, int], float] = {}  # by the ID and the row count of an open incident
        self._next_sweep_time = 0.0

    def end_stale_incidents(self, subscribed_since: float, now: float) -> None:
        """Count only the time after `subscribed_since`. A report with more rows opens an incident again."""
        if now < self._next_sweep_time:
            return
        self._next_sweep_time = now + SWEEP_INTERVAL_SECONDS
        with self._history.open_transaction() as connection:
            incidents = {(item.id, item.count): item for item in incident_queries.select_open_attacks(connection)}
            self._first_seen_times = {key: self._first_seen_times.get(key, now) for key in incidents}
            for key, first_seen_time in self._first_seen_times.items():
                if now - max(first_seen_time, subscribed_since) >= STALE_TIMEOUT_SECONDS:
                    self._history.upsert_incidents(incidents[key].model_copy(update={"state": "end"}))
