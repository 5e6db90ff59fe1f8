"""The SQLite instructions of a request as the history grows. `python -m tests.history_scale` measures time."""

import itertools

import pytest

from fog_gateway.site.history import host_index
from tests.support.site_api import (
    count_sqlite_steps,
    make_device_report,
    make_mixed_incidents,
    make_round_record,
    serve_api,
    store_inventory,
)

pytestmark = pytest.mark.slow

BUCKET_SIZE, INITIAL_COUNT, FINAL_COUNT = 256, 768, 4096
HOST_FILTERS = [
    "",
    "asset=10.0.0.0",
    "address=10.8.0.100",  # between the ranges of every sweep
    *(f"address={text}" for text in ("10.0.0.0", "10.9.9.9", "10.9.9.9:1", "10.0.0.0/8", "11.0.0.0/8", "020000000001")),
]
GROUP_FILTERS = ["", "class=Scan", "class=Flood&verdict=none&sensor=door-1", "active=true&severity=high", "class=None"]


def test_request_step_count_grows_at_most_with_the_number_of_buckets(history, monkeypatch):
    def insert_records(start, stop):
        history.upsert_incidents(*make_mixed_incidents(range(start, stop)))
        for number in range(start // 10, stop // 10):
            history.upsert_round(make_round_record(number))

    def count_request_steps(method, path, body=None):
        return count_sqlite_steps(history, lambda: api.request(method, path, json=body).raise_for_status())

    def measure_step_counts(incident_id):
        paths = ["/api/site", "/metrics", "/api/rounds", "/api/rounds?before=55", "/api/incident-filters"]
        paths += ["/api/incidents/7", "/api/incidents/7/explanation"]
        queries = itertools.product(HOST_FILTERS, GROUP_FILTERS, ["limit=5", "limit=5&before=512"])
        paths += [f"/api/incidents?{'&'.join(query)}" for query in queries]
        counts = {path: count_request_steps("GET", path) for path in paths}
        counts["verdict"] = count_request_steps("POST", f"/api/incidents/{incident_id}/verdict", {"kind": "dismiss"})
        return counts | {"pending": count_sqlite_steps(history, lambda: history.list_pending_verdicts("pi", 1))}

    monkeypatch.setattr(host_index, "BUCKET_SIZE", BUCKET_SIZE)
    store_inventory(history, [make_device_report("10.0.0.0")])
    with serve_api(history) as api:
        insert_records(0, INITIAL_COUNT - 1)
        initial_counts = measure_step_counts(1)
        insert_records(INITIAL_COUNT - 1, FINAL_COUNT - 1)
        final_counts = measure_step_counts(7)
    # Reading an incident's row or index entry takes several instructions, so any scan would add tens of thousands.
    max_increase = 1500 * (FINAL_COUNT - INITIAL_COUNT) // BUCKET_SIZE
    increases = {path: final_counts[path] - count for path, count in initial_counts.items()}
    unmatched = ("10.8.0.100", "10.9.9.9:1", "11.0.0.0/8", "020000000001", "10.0.0.0&class=Scan")
    assert min(final_counts.values()) > 0
    assert {
        path: increase
        for path, increase in increases.items()
        if increase > (max_increase if any(text in path for text in unmatched) else 0.1 * initial_counts[path])
    } == {}
