"""Holds in memory the alerts that the history could not store, and that their agent will not send again."""

from collections import deque
from collections.abc import Callable

MAX_BACKLOG_BYTES = 16 << 20
MAX_ALERTS_PER_STEP = 200  # limits how long `store_alerts` blocks


class AlertBacklog:
    """Not thread-safe. Above MAX_BACKLOG_BYTES it drops the oldest alert, and calls `on_drop` with its agent."""

    def __init__(self, on_drop: Callable[[str], None]) -> None:
        self._on_drop = on_drop
        self._alerts: deque[tuple[str, bytes]] = deque()
        self._byte_count = 0

    def add_alert(self, agent: str, payload: bytes) -> None:
        self._alerts.append((agent, payload))
        self._byte_count += len(payload)
        while self._byte_count > MAX_BACKLOG_BYTES:
            self._on_drop(self._remove_oldest())

    def store_alerts(self, store_alert: Callable[[str, bytes], None]) -> None:
        """Pass the oldest alerts to `store_alert`. If that raises, its alert stays in the backlog."""
        for _ in range(min(len(self._alerts), MAX_ALERTS_PER_STEP)):
            store_alert(*self._alerts[0])
            self._remove_oldest()

    def _remove_oldest(self) -> str:
        agent, payload = self._alerts.popleft()
        self._byte_count -= len(payload)
        return agent
