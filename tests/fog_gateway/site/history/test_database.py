import itertools
import resource
import time
from contextlib import closing

import pytest

from fog_gateway.site.history.database import MAX_CURSOR, HistoryDatabase
from fog_gateway.site.history.incident_queries import IncidentFilter
from fog_gateway.site.schemas import Device, Judgement
from tests.support.site_api import make_incident, make_mixed_incidents, make_round_record
from wire.errors import WireError
from wire.storage import damage

FILTERS = [
    IncidentFilter(*values)
    for values in itertools.product(
        [None, "Flood", "Scan"], [None, "10.0.0.0", "10.9.9.9"], [None, "door-1"], [None, "none", "dismiss"]
    )
]


def test_every_filter_combination_pages_through_matching_incidents(history):
    history.upsert_incidents(*(incidents := make_mixed_incidents(range(90))))
    for incident_filter in FILTERS:
        actual_ids, before = [], MAX_CURSOR
        while before:
            page = history.list_incidents(incident_filter, before, 7)
            actual_ids, before = actual_ids + [incident.id for incident in page.items], page.next
        assert actual_ids == [
            incident.id
            for incident in reversed(incidents)
            if incident_filter.attack in (None, incident.attack)
            and incident_filter.address in (None, incident.source, *incident.destinations)
            and incident_filter.sensor in (None, incident.sensor)
            and incident_filter.verdict in (None, incident.verdict.kind if incident.verdict else "none")
        ]


def test_upsert_keeps_latest_state_order_and_verdict(history):
    history.upsert_incidents(make_incident("a", count=3, source="10.0.0.1"), make_incident("b"))
    history.set_verdict("a", Judgement(kind="dismiss"))
    history.upsert_incidents(make_incident("a", count=9, state="end", source="10.0.0.2"))
    history.upsert_incidents(make_incident("a", count=9, state="update"), make_incident("a", count=3))
    _, incident = history.list_incidents().items
    assert (incident.id, incident.state, incident.count, incident.verdict.kind) == ("a", "end", 9, "dismiss")
    assert history.list_incidents(IncidentFilter(address="10.0.0.1")).items == []
    assert history.list_incidents(IncidentFilter(address="10.0.0.2")).items == [incident]


def test_end_with_a_lower_count_ends_the_incident_and_keeps_its_count(history):
    """After a crash, an agent continues from its checkpoint, and some sensors cannot send the later rows again."""
    history.upsert_incidents(make_incident("a", count=500, state="update"), make_incident("a", count=100, state="end"))
    incident = history.get_incident("a")
    assert (incident.state, incident.count, history.count_active_attacks()) == ("end", 500, 0)


def test_only_owning_agent_resolves_latest_verdict(history):
    history.upsert_incidents(make_incident("a"))
    first_verdict = history.set_verdict("a", Judgement(kind="dismiss")).verdict
    second_verdict = history.set_verdict("a", Judgement(kind="confirm")).verdict
    history.resolve_verdict("a", "pi", first_verdict.time, True, "late")
    history.resolve_verdict("a", "other", second_verdict.time, True, "wrong agent")
    assert [incident.verdict for incident in history.list_pending_verdicts("pi", 5)] == [second_verdict]
    history.resolve_verdict("a", "pi", second_verdict.time, False, "why")
    assert (history.get_incident("a").verdict.outcome, history.list_pending_verdicts("pi", 5)) == ("refused", [])


def test_retention_by_count_and_age_deletes_all_related_rows(history):
    history.upsert_incidents(*make_mixed_incidents(range(700)))
    for name, state in (("here", "online"), ("gone", "offline")):
        history.upsert_device(Device(name=name, role="agent", state=state, last_contact=1))
    assert [history.prune_expired(0, 3), history.prune_expired(0, 3)] == [True, False]
    assert [incident.id for incident in history.list_incidents().items] == ["699", "698", "697"]
    history.prune_expired(time.time() + 1, 3)
    assert [device.name for device in history.list_devices()] == ["here"]
    for table in ("incidents", "incident_hosts", "incident_groups"):
        assert history.connection.execute(f"SELECT * FROM {table}").fetchall() == []


def test_confirmed_incidents_are_pruned_last_in_a_flood(history):
    history.upsert_incidents(*make_mixed_incidents(range(700)))
    history.set_verdict("1", Judgement(kind="confirm"))
    history.set_verdict("2", Judgement(kind="correct", attack="Scan"))
    for max_incidents, expected_ids in [(3, ["699", "2", "1"]), (1, ["2"])]:
        while history.prune_expired(0, max_incidents):
            pass
        assert [incident.id for incident in history.list_incidents().items] == expected_ids


def test_database_file_is_private_persistent_and_versioned(history, tmp_path):
    path = tmp_path / "history.sqlite"
    history.upsert_incidents(make_incident("a"))
    history.upsert_round(make_round_record(4))
    history.upsert_device(device := Device(name="pi", role="agent", state="online", last_contact=1))
    with closing(HistoryDatabase(path)) as reopened:
        assert reopened.get_incident("a").id == "a"
        assert (reopened.list_rounds().items[0].round, reopened.list_devices()) == (4, [device])
    assert path.stat().st_mode & 0o777 == 0o600
    history.connection.execute("PRAGMA user_version = 99")
    with pytest.raises(WireError, match="Upgrade"):
        HistoryDatabase(path)


@pytest.mark.parametrize("max_file_bytes", [0, 2000], ids=["copy fails", "commit fails"])
def test_damaged_records_are_skipped_on_a_full_disk_and_set_aside_later(history, max_file_bytes, monkeypatch):
    monkeypatch.setattr(damage.log, "disabled", True)  # The size limit applies to a captured log too.
    history.upsert_incidents(make_incident("a"), make_incident("b"))
    for name in ("pi", "nano"):
        history.upsert_device(Device(name=name, role="agent", state="online", last_contact=1))
    with history.open_transaction() as connection:
        for table in ("incidents", "devices"):
            connection.execute(f"UPDATE {table} SET record = '[' WHERE rowid = 1")

    def read_history():
        with closing(HistoryDatabase(history.path)) as reopened:
            return [device.name for device in reopened.list_devices()], reopened.list_incidents()

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, limits[1]))
    try:
        names, page = read_history()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (names, [incident.id for incident in page.items], page.total) == (["nano"], ["b"], 2)
    names, page = read_history()
    assert (names, page.total) == (["nano"], 1)
    assert "of devices" in history.path.with_name("history.sqlite.damaged-records").read_text()
