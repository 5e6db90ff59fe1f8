import pytest

from fog_gateway.site.health.traffic_history import DAY_SECONDS, TrafficHistory

HOUR_SECONDS, MIN_LIMIT_SECONDS = 3600, 60


def record_periods(traffic, *periods):
    """Record (busy hours, quiet hours) pairs, and return the quiet limit in seconds."""
    for busy_hours, quiet_hours in periods:
        traffic.record_interval(busy_hours * HOUR_SECONDS, True, MIN_LIMIT_SECONDS)
        traffic.record_interval(quiet_hours * HOUR_SECONDS, False, MIN_LIMIT_SECONDS)
        traffic.record_interval(0, True, MIN_LIMIT_SECONDS)
    return traffic.compute_quiet_limit(MIN_LIMIT_SECONDS)


@pytest.mark.parametrize("outages", [[(25, 5)], [(25, 2), (1, 2)]])
def test_outages_of_one_day_are_not_learnt(outages):
    assert record_periods(TrafficHistory(), *outages) == MIN_LIMIT_SECONDS


def test_weekend_is_learnt_once_it_recurs():
    traffic, week = TrafficHistory(), [(12, 12)] * 4 + [(12, 60)]
    assert [record_periods(traffic, *week) for _ in range(3)] == [DAY_SECONDS, 5 * DAY_SECONDS, 5 * DAY_SECONDS]


def test_long_outage_counts_only_up_to_an_earlier_one():
    assert record_periods(TrafficHistory(), (25, 1), (24, 10)) == 2 * HOUR_SECONDS


def test_nights_are_remembered_through_a_long_outage():
    assert record_periods(TrafficHistory(), (12, 12), (12, 12), (12, 20 * 24)) == DAY_SECONDS
