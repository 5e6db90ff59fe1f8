"""A channel's queue and rate limit, as pure functions of its state and the time.

In each period, the first `max_messages` notifications of each severity are queued, so that a flood of scans cannot
delay an intrusion. The others are counted in a digest, which is queued when the period ends.
"""

from typing import Literal, get_args

import msgspec
from msgspec.structs import replace

from fog_gateway.settings import NotificationSettings, Severity
from fog_gateway.site.notifications.messages import MAX_CLASS_CHARACTERS, Notification, build_digest_notification
from models.schema import normalize_name

MAX_QUEUED_NOTIFICATIONS = 100  # Further ones are counted in the digest.
MAX_DIGEST_CLASSES = 20  # Further classes are counted as OTHER_CLASS.
OTHER_CLASS = "Other"

_get_severity_rank = get_args(Severity).index


class Digest(msgspec.Struct, frozen=True):
    start_time: float
    severity: Severity  # the highest
    class_counts: dict[str, int]


class ChannelState(msgspec.Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    cursor: int  # the number of the last incident that was read from the history
    period_start: float | None = None  # None until the next notification starts a period
    severity_counts: dict[Severity, int] = {}  # notifications queued in this period
    queue: tuple[Notification, ...] = ()
    digest: Digest | None = None
    is_detection_failed: bool = False  # as last reported on this channel
    sent_count: int = 0
    last_sent: float | None = None


def matches_filters(notification: Notification, settings: NotificationSettings) -> bool:
    return _get_severity_rank(notification.severity) >= _get_severity_rank(settings.min_severity) and (
        not settings.classes or normalize_name(notification.attack) in map(normalize_name, settings.classes)
    )


def add_notification(
    state: ChannelState, notification: Notification, settings: NotificationSettings, now: float
) -> ChannelState:
    """Return `state` with `notification` in its queue or its digest, if it matches the filters of `settings`."""
    if not matches_filters(notification, settings):
        return state
    if state.period_start is None:
        state = replace(state, period_start=now)
    severity = notification.severity
    queued_count = state.severity_counts.get(severity, 0)
    if queued_count < settings.max_messages and len(state.queue) < MAX_QUEUED_NOTIFICATIONS:
        severity_counts = state.severity_counts | {severity: queued_count + 1}
        return replace(state, queue=(*state.queue, notification), severity_counts=severity_counts)
    digest = state.digest or Digest(now, severity, {})
    name = notification.attack[:MAX_CLASS_CHARACTERS]
    if name not in digest.class_counts and len(digest.class_counts) >= MAX_DIGEST_CLASSES:
        name = OTHER_CLASS
    class_counts = digest.class_counts | {name: digest.class_counts.get(name, 0) + 1}
    severity = max(severity, digest.severity, key=_get_severity_rank)
    return replace(state, digest=Digest(digest.start_time, severity, class_counts))


def end_expired_period(state: ChannelState, settings: NotificationSettings, site: str, now: float) -> ChannelState:
    """Return `state` with its digest queued, if its period has ended or the clock has moved back before its start."""
    if state.period_start is None or state.period_start <= now < state.period_start + settings.period_seconds:
        return state
    state = replace(state, period_start=None, severity_counts={})
    if (digest := state.digest) is None:
        return state
    if len(state.queue) >= MAX_QUEUED_NOTIFICATIONS:
        return replace(state, period_start=now)
    notification = build_digest_notification(digest.class_counts, digest.severity, digest.start_time, site, now)
    return replace(state, queue=(*state.queue, notification), digest=None)
