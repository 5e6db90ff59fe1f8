import random

import pytest

from fog_gateway.settings import NotificationSettings
from fog_gateway.site.notifications.messages import Notification
from fog_gateway.site.notifications.rate_limit import (
    MAX_DIGEST_CLASSES,
    MAX_QUEUED_NOTIFICATIONS,
    ChannelState,
    add_notification,
    end_expired_period,
    matches_filters,
)

SETTINGS = NotificationSettings(name="ops", url="", max_messages=2, period_seconds=600)


def make_notification(attack="Scanning", severity="low"):
    return Notification(attack, severity, "title", ())


def add_notifications(notifications, now=1000):
    state = ChannelState(cursor=0)
    for notification in notifications:
        state = add_notification(state, notification, SETTINGS, now)
    return state


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({}, True),
        ({"classes": ("mitm ", "DDoS")}, True),
        ({"classes": ("DDoS",)}, False),
        ({"min_severity": "medium"}, True),
        ({"min_severity": "high"}, False),
    ],
)
def test_filters(filters, expected):
    settings = NotificationSettings(name="ops", url="", **filters)
    assert matches_filters(make_notification("MITM", "medium"), settings) == expected


def test_flood_of_low_severity_does_not_delay_high_severity():
    state = add_notifications([make_notification()] * 50 + [make_notification("Malware", "high")])
    assert [notification.attack for notification in state.queue] == ["Scanning", "Scanning", "Malware"]


@pytest.mark.parametrize(("now", "expected_titles"), [(1599, []), (1600, ["48 more"]), (5, ["48 more"])])
def test_digest_is_queued_when_period_ends_or_clock_moves_back(now, expected_titles):
    state = end_expired_period(add_notifications([make_notification()] * 50), SETTINGS, "site", now)
    assert [notification.title[:7] for notification in state.queue[2:]] == expected_titles


def test_outage_bounds_state_and_counts_every_notification():
    generator, state, now = random.Random(0), ChannelState(cursor=0), 0
    for _ in range(3000):
        now += generator.expovariate(1 / 30)
        notification = make_notification(str(generator.randrange(100)), generator.choice(["low", "medium", "high"]))
        state = add_notification(end_expired_period(state, SETTINGS, "site", now), notification, SETTINGS, now)
    assert len(state.queue) == MAX_QUEUED_NOTIFICATIONS
    assert len(state.digest.class_counts) == MAX_DIGEST_CLASSES + 1
    queued_count = sum(1 if item.title == "title" else int(item.title.split()[0]) for item in state.queue)
    assert queued_count + sum(state.digest.class_counts.values()) == 3000
