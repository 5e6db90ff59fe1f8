from edge_agent.alerts.incident_tracker import INACTIVITY_TIMEOUT_SECONDS, MAX_UPDATE_INTERVAL_SECONDS
from fog_gateway.site.ingest.device_tracker import ClockReading, DeviceTracker
from fog_gateway.site.ingest.stale_incidents import STALE_TIMEOUT_SECONDS
from tests.support.site_api import make_incident


def list_open_ids(history, tracker, now, subscribed_since=0):
    tracker.check_timeouts(subscribed_since, ClockReading(0, now))
    return {incident.id for incident in history.list_incidents().items if incident.state != "end"}


def test_timeout_exceeds_the_longest_interval_between_reports():
    assert STALE_TIMEOUT_SECONDS >= 2 * (INACTIVITY_TIMEOUT_SECONDS + MAX_UPDATE_INTERVAL_SECONDS)


def test_only_an_attack_without_reports_ends_and_a_later_report_reopens_it(history):
    tracker = DeviceTracker(history, 60)
    history.upsert_incidents(*(make_incident(name, count=3) for name in "ab"), make_incident("c", attack="Silent"))
    assert list_open_ids(history, tracker, 0) == {"a", "b", "c"}
    history.upsert_incidents(make_incident("b", count=4, state="update"))
    assert list_open_ids(history, tracker, STALE_TIMEOUT_SECONDS - 60) == {"a", "b", "c"}
    assert list_open_ids(history, tracker, STALE_TIMEOUT_SECONDS) == {"b", "c"}
    history.upsert_incidents(make_incident("a", count=4, state="update"))
    assert list_open_ids(history, tracker, STALE_TIMEOUT_SECONDS + 60) == {"a", "b", "c"}


def test_time_without_a_subscription_does_not_count(history):
    tracker = DeviceTracker(history, 60)
    history.upsert_incidents(make_incident("a"))
    list_open_ids(history, tracker, 0)
    assert list_open_ids(history, tracker, 2 * STALE_TIMEOUT_SECONDS, 2 * STALE_TIMEOUT_SECONDS - 1) == {"a"}
