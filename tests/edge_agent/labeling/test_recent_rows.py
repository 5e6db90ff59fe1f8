from contextlib import closing

from edge_agent.labeling import recent_rows
from edge_agent.labeling.recent_rows import WINDOW_SECONDS, IncidentSample, RecentRowStore, RecentRowWriter
from tests.support.environment import wait_until
from tests.support.row_batches import make_row_batch

WINDOW_COUNT = 20
PAGE_BYTES = 4096


def test_each_window_appends_a_few_pages_to_one_write_ahead_log(tmp_path):
    writer, store, wal_path = (
        RecentRowWriter(tmp_path, 10**6),
        RecentRowStore(tmp_path),
        tmp_path / "recent.sqlite-wal",
    )
    wal_sizes = []
    for window in range(WINDOW_COUNT):
        writer.record_rows("door", make_row_batch("Normal", [("10.0.0.1", "10.0.0.2")] * 50))

        def is_window_stored(window=window):
            writer.flush_if_due(window * WINDOW_SECONDS)
            return len(list(store.read_time_range(0, 1 << 62))) == window + 1

        wait_until(is_window_stored)
        wal_sizes.append(wal_path.stat().st_size)
    assert wal_sizes == sorted(set(wal_sizes)) and wal_sizes[-1] - wal_sizes[0] < 3 * PAGE_BYTES * WINDOW_COUNT
    writer.close()
    assert not wal_path.exists()
    assert sum(map(len, store.read_time_range(0, 1 << 62))) == 50 * WINDOW_COUNT


def test_alert_flood_evicts_only_the_oldest_samples_of_its_own_class(tmp_path, monkeypatch):
    rows = make_row_batch("Scan", [("10.0.0.1", "10.0.0.2")] * 3)
    monkeypatch.setattr(recent_rows, "MAX_INCIDENT_BYTES", 2501 * len(rows.to_bytes()))
    with closing(RecentRowStore(tmp_path)) as store:
        store.store_rows([], [IncidentSample("exploit", "Injection", rows)], 0)
        for start in range(0, 3000, 500):
            store.store_rows([], [IncidentSample(str(index), "Scan", rows) for index in range(start, start + 500)], 0)
        assert [bool(store.find_incident(name)) for name in ("exploit", "499", "500")] == [True, False, True]
        assert list(store.read_incident_packets(0, 999 * 10**9)) == []
