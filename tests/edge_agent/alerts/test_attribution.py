"""Which hosts an alert names, from generated packets to the gateway's history."""

import json
import random
from contextlib import closing
from io import BytesIO
from ipaddress import ip_address

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_agent.alerts.activity import ActivityHistogram
from edge_agent.alerts.address_ranges import AddressSet
from edge_agent.alerts.spoofing import ArpTable
from edge_agent.detection.detector import Detector
from fog_gateway.site.history.database import HistoryDatabase
from fog_gateway.site.history.incident_queries import IncidentFilter
from fog_gateway.site.ingest.alert_conversion import parse_incident
from models import starter
from models.runtimes import selection
from tests.compatibility.fixtures import flatten_json
from tests.support.environment import require_shared_data
from tools.files.detect import detect_files
from tools.traffic import ATTACKER_ADDRESS, ATTACKS, ROUTER_ADDRESS, SERVER_ADDRESS, attack
from wire.messages.addresses import parse_range
from wire.messages.alerts import MAX_ACTIVITY_INTERVALS, MAX_ADDRESS_RANGES
from wire.messages.packets import pack_address


@pytest.fixture(scope="module")
def detector():
    return Detector(starter.load_model(), selection.load_runtime_with_fallback(), "cid", 0)


@pytest.fixture
def history(tmp_path):
    with closing(HistoryDatabase(tmp_path / "history.sqlite")) as database:
        yield database


@pytest.fixture
def detect_attack(detector, history, tmp_path):
    def detect(name=None, seed=0, path=None):
        """Store the alerts of a capture, or of a generated attack, and return them."""
        if path is None:
            attack(name, seed=seed, seconds=30).write(path := tmp_path / "attack.pcap")
        detect_files(detector, [path], output := BytesIO())
        history.upsert_incidents(*(parse_incident("pi", line) for line in output.getvalue().splitlines()))
        return list(map(json.loads, output.getvalue().splitlines()))

    return detect


def count_matches(history, address):
    return len(history.list_incidents(IncidentFilter(address=address)).items)


@pytest.mark.parametrize("name", ["ping_flood", "udp_reflection"])
def test_flood_from_many_sources_names_none_of_them(detect_attack, history, name):
    (alert,) = detect_attack(name)
    (incident,), details = history.list_incidents().items, alert["blockhfl"]
    assert ("src_ip" in alert, alert["dest_ip"], incident.source) == (False, SERVER_ADDRESS, None)
    assert incident.source_text == f"{details['source_count']:,} sources" and details["source_count"] > 30
    assert sum(incident.activity.counts) == incident.count
    keys = {key for path in flatten_json(alert) for key in path if isinstance(key, str)}
    assert details["inputs"] and all(key.isidentifier() for key in keys)


@pytest.mark.parametrize("name", ["syn_sweep", "icmp_sweep"])
def test_sweep_is_found_by_every_host_including_those_before_its_first_flagged_row(detect_attack, history, name):
    (alert,) = detect_attack(name)
    assert (alert["src_ip"], "dest_ip" in alert) == (ATTACKER_ADDRESS, False)
    assert history.list_incidents().items[0].destination_text == "254 hosts"
    assert [count_matches(history, f"192.168.1.{number}") for number in range(256)] == [0, *[1] * 254, 0]


@pytest.mark.parametrize("name", [name for name, kind in ATTACKS.items() if kind.label == "MITM"])
def test_spoofing_names_the_attacker_or_nobody(detect_attack, name):
    alerts = [alert for seed in range(4) for alert in detect_attack(name, seed)]
    assert alerts and {alert.get("src_ip") for alert in alerts} <= {ATTACKER_ADDRESS, None}
    for details in (alert["blockhfl"] for alert in alerts):
        assert details["impersonated"] and ATTACKER_ADDRESS not in details["impersonated"]


def test_relayed_traffic_is_attributed_to_the_arp_spoofer(detect_attack, history):
    alerts = [alert for seed in range(3) for alert in detect_attack("arp_poisoning", seed)]
    alert = next(alert for alert in alerts if alert["proto"] == "TCP")
    assert (alert["src_ip"], alert["blockhfl"]["impersonated"][0]) == (ATTACKER_ADDRESS, ROUTER_ADDRESS)
    assert count_matches(history, ATTACKER_ADDRESS) == count_matches(history, alert["blockhfl"]["source_mac"]) > 0


def test_relayed_host_is_not_reported_as_impersonated_before_a_forged_claim(detect_attack, monkeypatch):
    monkeypatch.setattr(ArpTable, "add_rows", lambda *_: None)
    alerts = [alert for seed in range(3) for alert in detect_attack("arp_poisoning", seed)]
    details = next(alert["blockhfl"] for alert in alerts if not alert["blockhfl"].get("impersonated"))
    assert details["summary"] == f"{details['source_mac']} sent packets with the addresses of other hosts."


def test_public_poisoning_capture_names_the_attacker_and_not_the_web_server(detect_attack):
    alerts = detect_attack(path=require_shared_data("captures/arppoison.pcapng"))
    assert {alert.get("src_ip") for alert in alerts} - {None} == {"172.16.0.105"}


def build_ranges(*address_lists):
    address_set = AddressSet()
    for addresses in address_lists:
        packed = b"".join(pack_address(str(address)) for address in addresses)
        address_set.add_addresses(np.frombuffer(packed, np.uint8).reshape(-1, 16))
    return address_set.format_ranges()


@given(st.sets(st.integers(0, 700), min_size=1, max_size=80), st.sampled_from(["10.0.0.0", "fd00::"]))
def test_ranges_cover_every_address_and_are_exact_while_few(offsets, base):
    addresses = {ip_address(base) + offset for offset in offsets}
    ranges = list(map(parse_range, texts := build_ranges(addresses)))
    covered = {first + index for first, last in ranges for index in range(int(last) - int(first) + 1)}
    assert len(ranges) <= MAX_ADDRESS_RANGES and covered >= addresses
    assert covered == addresses or sum(offset - 1 not in offsets for offset in offsets) > MAX_ADDRESS_RANGES
    (restored := AddressSet()).add_ranges(texts)
    assert restored.format_ranges() == texts


def test_forged_sources_do_not_displace_the_sites_own_hosts():
    rng = random.Random(0)
    forged = [ip_address("45.0.0.0") + rng.randrange(1 << 24) for _ in range(3000)]
    assert build_ranges(forged, ["10.0.0.7", "10.0.0.8", "192.168.1.5"]) == ("10.0.0.7-10.0.0.8", "192.168.1.5")


@given(st.lists(st.lists(st.integers(0, 1 << 62), min_size=1, max_size=5), min_size=1, max_size=4))
def test_activity_counts_every_row_in_a_bounded_number_of_intervals(time_lists):
    histogram = ActivityHistogram()
    for times in time_lists:
        histogram.add_times(np.array(times))
        histogram = ActivityHistogram.from_activity(activity := histogram.build_activity())
    assert sum(activity.counts) == sum(map(len, time_lists)) and len(activity.counts) <= MAX_ACTIVITY_INTERVALS
    assert histogram.build_activity() == activity
