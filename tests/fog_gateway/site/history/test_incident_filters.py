import random
import sqlite3
from contextlib import closing
from ipaddress import ip_address, ip_network

import pytest

from fog_gateway.site.history import host_index, schema
from fog_gateway.site.history.database import HistoryDatabase
from fog_gateway.site.history.incident_queries import IncidentFilter
from fog_gateway.site.schemas import Device, Evidence, Judgement
from fog_gateway.site.schemas.base import MAX_CURSOR
from tests.support.site_api import make_device_report, make_incident, make_round_record, store_inventory
from wire.messages.addresses import parse_range

ATTACKER_MAC, ROUTER_MAC = "02:00:00:00:00:66", "02:00:00:00:00:01"


def find_ids(history, **fields):
    return [incident.id for incident in history.list_incidents(IncidentFilter(**fields)).items]


@pytest.fixture
def attacks(history):
    sweep = {"destination_ranges": ["10.0.0.1-10.0.1.20", "10.0.1.99"], "destination_port": 23}
    history.upsert_incidents(
        make_incident("sweep", attack="Scan", source="10.0.7.7", **sweep),
        make_incident("flood", source="45.0.0.7", source_mac=ROUTER_MAC, destination="fd00::7", destination_port=80),
        make_incident("mitm", attack="MITM", source_mac=ATTACKER_MAC, source_count=1, impersonated=["10.0.5.1"]),
    )
    store_inventory(
        history, [make_device_report("10.0.5.66", mac=ATTACKER_MAC), make_device_report("10.0.9.1", mac=ROUTER_MAC)]
    )


@pytest.mark.parametrize(
    ("texts", "expected_ids"),
    [
        (
            ["10.0.0.1", "10.0.0.255", " 10.0.1.20 ", "10.0.1.99", "10.0.0.200:23", "10.0.1.16/28", "10.0.7.7"],
            ["sweep"],
        ),
        (["FD00:0::7", "[fd00::7]:80", "fd00::/8", "45.1.2.3/8", ROUTER_MAC], ["flood"]),
        (["10.0.5.66", "10.0.5.1", ATTACKER_MAC, "02-00-00-00-00-66", "0200.0000.0066", "020000000066"], ["mitm"]),
        (["10.0.0.0/8"], ["mitm", "sweep"]),
        (["10.0.0.0", "10.0.1.21", "10.0.0.200:22", "10.0.1.32/27", "[fd00::7]:81", "10.0.9.1"], []),
    ],
)
def test_address_filter_matches_any_host_of_an_incident(history, attacks, texts, expected_ids):
    assert {text: find_ids(history, address=text) for text in texts} == dict.fromkeys(texts, expected_ids)


def test_asset_filter_omits_what_a_router_only_relayed(history, attacks):
    assert [find_ids(history, asset=asset) for asset in (ATTACKER_MAC, ROUTER_MAC, "absent")] == [["mitm"], [], []]


def test_pages_equal_a_scan_of_random_incidents_after_updates_and_pruning(history, monkeypatch):
    monkeypatch.setattr(host_index, "BUCKET_SIZE", 32)
    monkeypatch.setattr(host_index, "MAX_DIRECT_ROWS", 6)
    rng, base = random.Random(1), ip_address("10.0.0.0")

    def generate_incident(index, count):
        first = rng.randrange(700)
        return make_incident(
            str(index),
            attack=rng.choice(["Flood", "Scan"]),
            state=rng.choice(["new", "end"]),
            count=count,
            source=str(base + rng.choice([1, 1, rng.randrange(1000)])),
            destination_ranges=[f"{base + first}-{base + first + rng.choice([0, 3, 300])}"],
        )

    def is_match(incident, network, attack, active):
        ranges = map(parse_range, [incident.source, *incident.destination_ranges])
        return (
            any(first <= network[-1] and last >= network[0] for first, last in ranges)
            and attack in (None, incident.attack, incident.effective_class)
            and active in (None, incident.active)
        )

    history.upsert_incidents(*(generate_incident(index, 1) for index in range(200)))
    history.upsert_incidents(*(generate_incident(index, 2) for index in rng.sample(range(200), 60)))
    for index in rng.sample(range(200), 60):
        history.set_verdict(str(index), rng.choice([Judgement(kind="dismiss"), Judgement(kind="correct", attack="X")]))
    history.prune_expired(0, 150)
    incidents = history.list_incidents(limit=500).items
    for _ in range(60):
        network = ip_network((base + rng.choice([1, rng.randrange(1000)]), rng.choice([32, 32, 29, 24, 23, 8])), False)
        attack, active = rng.choice([None, "Scan", "X"]), rng.choice([None, True, False])
        actual_ids, before = [], MAX_CURSOR
        while before:
            page = history.list_incidents(IncidentFilter(attack, str(network), active=active), before, 20)
            actual_ids, before = actual_ids + [incident.id for incident in page.items], page.next
        assert actual_ids == [incident.id for incident in incidents if is_match(incident, network, attack, active)]
    history.prune_expired(0, 0)
    for table in ("incident_hosts", "swept_blocks", "incident_groups"):
        assert history.connection.execute(f"SELECT * FROM {table}").fetchall() == []


def test_confirmed_attack_is_active_until_it_ends_or_is_dismissed(history):
    history.upsert_incidents(*map(make_incident, "abc"), make_incident("silent", attack="Silent"))
    history.set_verdict("a", Judgement(kind="confirm"))
    history.set_verdict("b", Judgement(kind="dismiss"))
    history.upsert_incidents(make_incident("a", state="update", count=9), make_incident("c", state="end"))
    assert (find_ids(history, active=True), history.count_active_attacks()) == (["a"], 1)
    assert (history.end_open_incidents("other"), history.end_open_incidents("pi")) == (0, 2)
    assert (history.count_active_attacks(), history.get_incident("silent").state) == (0, "new")


def test_corrected_class_is_a_filter_choice_and_sets_the_severity(history):
    history.upsert_incidents(make_incident("a", attack="Scan", source="45.0.0.7", sensor="old"))
    history.upsert_device(Device(name="door", role="sensor", state="online", last_contact=1))
    assert find_ids(history, severity="low") == ["a"]
    history.set_verdict("a", Judgement(kind="correct", attack="Malware"))
    assert find_ids(history, attack="Malware", severity="high") == find_ids(history, attack="Scan") == ["a"]
    assert history.list_filter_choices().model_dump() == {
        "classes": ["Malware", "Scan"],
        "sensors": [{"name": "door", "retired": False}, {"name": "old", "retired": True}],
    }


@pytest.mark.parametrize(
    ("fields", "expected_severity"),
    [
        ({"attack": "Scanning", "source": "192.168.1.66"}, "medium"),
        ({"attack": "BruteForce", "source": "203.0.113.7"}, "medium"),
        ({"attack": "BruteForce", "source": "fd00::66"}, "high"),
        ({"attack": "Unknown"}, "medium"),
        ({"attack": "Unknown", "evidence": [Evidence(kind="operation", value="Modbus write")]}, "high"),
    ],
)
def test_severity_depends_on_the_technique_and_the_source(history, fields, expected_severity):
    history.upsert_incidents(make_incident("a", **fields))
    assert history.get_incident("a").severity == expected_severity


def test_release_history_migrates_unchanged_and_names_no_arbitrary_host(tmp_path):
    sources = {f"45.0.0.{index}": 1 for index in range(5)}
    incidents = [
        make_incident("flood", count=1656, source="45.0.0.0", sources=sources, destination="10.0.0.7"),
        make_incident("mitm", attack="MITM", source="8.8.8.8", sources={"8.8.8.8": 9}, source_mac=ATTACKER_MAC),
    ]
    records = [incident.model_dump_json(exclude_defaults=True) for incident in incidents]
    with closing(sqlite3.connect(tmp_path / "history.sqlite")) as connection, connection:
        connection.executescript(f"{schema.VERSION_1_SQL}; PRAGMA user_version = 1")
        for incident, record in zip(incidents, records, strict=True):
            connection.execute("INSERT INTO incidents VALUES (NULL, ?, 1, 1, NULL, ?)", [incident.id, record])
    with closing(HistoryDatabase(tmp_path / "history.sqlite")) as history:
        assert [record for (record,) in history.connection.execute("SELECT record FROM incidents")] == records
        assert [(item.source, item.source_text, item.impersonated) for item in history.list_incidents().items] == [
            (None, ATTACKER_MAC, ["8.8.8.8"]),
            (None, "5 or more sources", []),
        ]
        assert (find_ids(history, address="45.0.0.4"), find_ids(history, address=ATTACKER_MAC)) == (["flood"], ["mitm"])


@pytest.mark.parametrize("damaged_record", ["'{\"id\":'", "CAST(x'ff' AS TEXT)", "NULL"])
def test_damaged_records_are_set_aside_and_the_others_are_served(history, damaged_record):
    history.upsert_incidents(*(make_incident(name, source="10.0.0.1") for name in "ab"))
    history.upsert_round(make_round_record(1))
    history.upsert_device(Device(name="pi", role="agent", state="online", last_contact=1))
    store_inventory(history, [make_device_report("10.0.0.1")])
    with history.open_transaction() as connection:
        for table in ("incidents", "rounds", "devices", "assets"):
            connection.execute(f"UPDATE {table} SET record = {damaged_record} WHERE rowid = 1")
    with closing(HistoryDatabase(history.path)) as reopened:
        reopened.upsert_incidents(make_incident("a", count=5))
        assert (find_ids(reopened, address="10.0.0.1"), reopened.list_incidents().total) == (["b"], 2)
        assert (reopened.list_rounds().items, reopened.list_devices()) == ([], [])
        assert reopened.assets.get_asset("10.0.0.1").addresses == ["10.0.0.1"]
    assert len(history.path.with_name("history.sqlite.damaged-records").read_text().splitlines()) == 4
