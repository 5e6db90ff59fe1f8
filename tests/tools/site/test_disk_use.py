"""A month of generated traffic, by packet time, under limits that are small enough to be reached in a few days."""

import sqlite3
import sys
from contextlib import closing
from functools import partial

import pytest

from tests.support.site_process import start_site
from tools import traffic
from tools.traffic import SERVER_ADDRESS, Capture, attack

DAY_COUNT, DAY_SECONDS, ATTACKS_PER_DAY, KEPT_INCIDENTS = 30, 86_400, 8, 20
SETTINGS_BY_ROLE = {
    "gateway": f"[http]\nkeep_incidents = {KEPT_INCIDENTS}\nkeep_packet_megabytes = 0.3\n",
    "agent": "recent_megabytes = 0.2\n[alerts]\nfile_megabytes = 0.1\n",
}
# The limits above, with SQLite's overhead. The outbox empties as the gateway acknowledges its alerts.
MAX_BYTES_BY_NAME = {
    "captures.sqlite": 400_000,
    "recent.sqlite": 800_000,
    "eve.json": 50_000,
    "eve.json.1": 50_000,
    "outbox.sqlite": 50_000,
}
# The size of the incidents' samples has no setting.
SMALL_SAMPLE_LIMIT_SCRIPT = """
from edge_agent.labeling import recent_rows
from tools.__main__ import main
recent_rows.MAX_INCIDENT_BYTES, recent_rows._PRUNE_INTERVAL_SAMPLES = 300_000, 1
main()
"""


def measure_files(state_directory):
    """Return each file's bytes. A database counts its live pages: its free pages and its log are reused."""
    sizes = {}
    for path in state_directory.rglob("*"):
        if path.suffix == ".sqlite":
            with closing(sqlite3.connect(path)) as database:
                query = (
                    "SELECT (page_count - freelist_count) * page_size "
                    "FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
                )
                (sizes[path.name],) = database.execute(query).fetchone()
        elif path.is_file() and not path.name.endswith(("-wal", "-shm", ".partial")):
            sizes[path.name] = path.stat().st_size
    return sizes


@pytest.mark.slow
def test_disk_use_stops_growing(tmp_path):
    for role, text in SETTINGS_BY_ROLE.items():
        (tmp_path / f"{role}.toml").write_text(text)
    scans = [attack("syn_scan", f"192.168.1.{70 + index}", SERVER_ADDRESS, 2, 0.5) for index in range(ATTACKS_PER_DAY)]
    scans = [Capture.from_frames(scan.frames[:200]) for scan in scans]
    background, sizes_by_day = traffic.site(0, 3), {}
    with start_site(tmp_path, "--read", "-", program=[sys.executable, "-P", "-c", SMALL_SAMPLE_LIMIT_SCRIPT]) as site:

        def find_last_scan(scan_count):
            """Incidents are numbered as they arrive, which may differ from the order of their packets."""
            incidents = site.get_json("incidents?class=Scanning&limit=1")["items"]
            return next((item for item in incidents if item["number"] >= scan_count), None)

        def get_packet_count(incident):
            return site.get_json(f"incidents/{incident['id']}/capture")["packets"]

        def measure_if_drained():
            sizes = measure_files(tmp_path)
            return sizes["outbox.sqlite"] <= MAX_BYTES_BY_NAME["outbox.sqlite"] and sizes

        for day in range(1, DAY_COUNT + 1):
            for index, scan in enumerate(scans):
                start_seconds = day * DAY_SECONDS + index * DAY_SECONDS // ATTACKS_PER_DAY
                site.send_capture(background.merged(scan), start_seconds)
            if day in (10, DAY_COUNT):
                incident = site.wait_for(partial(find_last_scan, day * ATTACKS_PER_DAY))
                site.wait_for(partial(get_packet_count, incident))
                site.wait_for(lambda: site.get_json("site")["counts"]["incidents"] <= KEPT_INCIDENTS)
                sizes_by_day[day] = site.wait_for(measure_if_drained)
        site.stop_cleanly()
    # Tripling the period would triple a file that has no limit.
    for name, size in sizes_by_day[DAY_COUNT].items():
        assert size <= MAX_BYTES_BY_NAME.get(name, 1.25 * sizes_by_day[10].get(name, 0) + 16_384), name
