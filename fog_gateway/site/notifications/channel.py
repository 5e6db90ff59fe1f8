"""One notification channel: reads new incidents from the history, and delivers its queue with retries.

The cursor and the queue are saved in one file, and a notification leaves the queue only after its delivery or after
MAX_REJECTIONS rejections. A crash can therefore repeat one notification, but cannot lose any.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from fog_gateway.settings import NotificationSettings
from fog_gateway.site.health.schemas import SiteHealth
from fog_gateway.site.history.database import HistoryDatabase, HistoryDatabaseError
from fog_gateway.site.notifications import messages
from fog_gateway.site.notifications.rate_limit import (
    MAX_QUEUED_NOTIFICATIONS,
    ChannelState,
    add_notification,
    end_expired_period,
)
from fog_gateway.site.notifications.schemas import ChannelStatus, TestOutcome
from fog_gateway.site.notifications.senders import DeliveryError, RejectionError, Sender, create_sender
from wire.service.error_log import RepeatedErrorLog
from wire.service.retry import repeat_until_stopped
from wire.storage.state_file import StateFile

log = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 0.5
INITIAL_RETRY_DELAY_SECONDS = 1
MAX_RETRY_DELAY_SECONDS = 60
MAX_REJECTIONS = 5  # of one notification, which is then discarded
HEALTH_DEBOUNCE_SECONDS = 60  # A restart of the broker or a device is not reported as a failure of detection.
_BATCH_PAUSE_SECONDS = 0.02


class NotificationChannel:
    """One thread calls `run`. Any thread may call `get_status` and `request_test`."""

    def __init__(
        self,
        settings: NotificationSettings,
        site: str,
        history: HistoryDatabase,
        state_directory: Path,
        get_health: Callable[[], SiteHealth],
    ) -> None:
        self.settings = settings
        self._site, self._history, self._get_health = site, history, get_health
        directory = state_directory / "notifications"
        with suppress(OSError):  # StateFile logs a full disk, and retries.
            directory.mkdir(mode=0o700, exist_ok=True)  # Queued notifications name hosts.
        self._state_file = StateFile(directory / f"{settings.name}.json", ChannelState)
        # A new channel starts after the stored incidents.
        self._state = self._state_file.load_record() or ChannelState(cursor=history.get_last_incident_number())
        self._rewind_cursor()
        self._state_file.save_record(self._state)
        self._sender: Sender | None = None
        self._failure: tuple[str, float] | None = None  # the latest error, and the time of the first
        self._retry_time = self._retry_delay = 0.0
        self._rejection_count = 0  # of the first notification in the queue
        self._health_change_time: float | None = None
        self._test_outcome: TestOutcome | None = None
        self._error_log = RepeatedErrorLog(
            f"The notification channel {settings.name} works again.",
            prefix=f"The notification channel {settings.name} fails. ",
        )

    def get_status(self) -> ChannelStatus:
        settings, state = self.settings, self._state
        error, failing_since = self._failure or (None, None)
        return ChannelStatus(
            name=settings.name,
            # Only a URL that was parsed is known to start with a scheme.
            scheme=settings.url.partition(":")[0].lower() if self._sender else "",
            classes=list(settings.classes),
            min_severity=settings.min_severity,
            max_messages=settings.max_messages,
            period_seconds=settings.period_seconds,
            queued=len(state.queue),
            held=sum(state.digest.class_counts.values()) if state.digest else 0,
            sent=state.sent_count,
            last_sent=state.last_sent,
            error=error,
            failing_since=failing_since,
            test=self._test_outcome,
        )

    def request_test(self) -> None:
        """Send a test message at the next step, regardless of the filters, the rate limit and the backoff."""
        self._test_outcome = "pending"

    def run(self, stopping: threading.Event) -> None:
        error_log = RepeatedErrorLog("Notifications read the history again.", (HistoryDatabaseError,))

        def run_step() -> float | None:
            return _BATCH_PAUSE_SECONDS if self.run_step(time.time(), time.monotonic()) else None

        repeat_until_stopped(run_step, stopping, POLL_INTERVAL_SECONDS, error_log)

    def run_step(self, wall_time: float, monotonic_time: float) -> bool:
        """Queue one batch of incidents and deliver one notification. Return whether more work is ready."""
        self._state = end_expired_period(self._state, self.settings, self._site, wall_time)
        self._queue_health_change(wall_time, monotonic_time)
        try:
            has_more_incidents = self._queue_incidents(wall_time)
        finally:  # A failure of the history is itself reported, so delivery must not depend on it.
            self._state_file.save_record(self._state)
            self._deliver_next(wall_time, monotonic_time)
        return has_more_incidents or (bool(self._state.queue) and not self._failure)

    def _rewind_cursor(self) -> None:
        """A history that was replaced or restored reuses incident numbers."""
        if (last_number := self._history.get_last_incident_number()) < self._state.cursor:
            self._state = replace(self._state, cursor=last_number)

    def _queue_incidents(self, now: float) -> bool:
        self._rewind_cursor()
        # While deliveries succeed, a burst waits in the history, and does not overflow the queue into the digest.
        limit = MAX_QUEUED_NOTIFICATIONS - (0 if self._failure else len(self._state.queue))
        incidents = self._history.list_incidents_after(self._state.cursor, limit) if limit > 0 else []
        for incident in incidents:
            notification = messages.build_incident_notification(incident, self._site, self.settings.dashboard_url)
            state = add_notification(self._state, notification, self.settings, now)
            self._state = replace(state, cursor=incident.number)
        return len(incidents) == limit

    def _queue_health_change(self, wall_time: float, monotonic_time: float) -> None:
        health = self._get_health()
        is_failed = health.detection == "failed"
        if is_failed == self._state.is_detection_failed or health.detection == "starting":
            self._health_change_time = None
        elif self._health_change_time is None:
            self._health_change_time = monotonic_time
        elif monotonic_time - self._health_change_time >= HEALTH_DEBOUNCE_SECONDS:
            notification = messages.build_health_notification(health, self._site, wall_time)
            state = add_notification(self._state, notification, self.settings, wall_time)
            self._state, self._health_change_time = replace(state, is_detection_failed=is_failed), None

    def _deliver_next(self, wall_time: float, monotonic_time: float) -> None:
        is_test = self._test_outcome == "pending"
        if not is_test and monotonic_time < self._retry_time:
            return
        try:
            # Created even with an empty queue, so that an invalid URL shows before the first incident.
            self._sender = self._sender or create_sender(self.settings.url, self._site)
            if is_test:
                self._sender(messages.build_test_notification(self._site))
            elif self._state.queue:
                self._sender(self._state.queue[0])
            else:
                return
        except DeliveryError as error:
            self._failure = str(error), self._failure[1] if self._failure else wall_time
            self._retry_delay = min(2 * self._retry_delay or INITIAL_RETRY_DELAY_SECONDS, MAX_RETRY_DELAY_SECONDS)
            self._retry_time = monotonic_time + self._retry_delay
            self._error_log.log_failure(error)
            if isinstance(error, RejectionError) and not is_test:
                self._record_rejection()
        else:
            state = self._state
            queue = state.queue if is_test else state.queue[1:]
            self._state = replace(state, queue=queue, sent_count=state.sent_count + 1, last_sent=wall_time)
            self._state_file.save_record(self._state)
            self._failure, self._retry_time, self._retry_delay = None, 0, 0
            if not is_test:
                self._rejection_count = 0
            self._error_log.log_recovery()
        if is_test:
            self._test_outcome = "failed" if self._failure else "sent"

    def _record_rejection(self) -> None:
        """Discard the first notification at MAX_REJECTIONS. The failure stays in the status until a delivery."""
        self._rejection_count += 1
        if self._rejection_count < MAX_REJECTIONS:
            return
        title = self._state.queue[0].title
        log.warning("The channel %s discards %r after %d rejections.", self.settings.name, title, MAX_REJECTIONS)
        self._state = replace(self._state, queue=self._state.queue[1:])
        self._state_file.save_record(self._state)
        self._rejection_count, self._retry_time, self._retry_delay = 0, 0, 0
