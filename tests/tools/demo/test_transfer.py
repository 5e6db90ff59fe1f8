"""A verdict on an Unknown incident at one running site makes another detect a different instance of the attack."""

import time
from dataclasses import dataclass

import pytest

from edge_agent.alerts.incident import MAX_SAMPLE_ROWS
from edge_agent.baseline.clock import MAX_GAP_SECONDS
from edge_agent.sensor.protocols import ARP_REQUEST
from edge_agent.settings import BaselineSettings
from tests.support.corpus import find_failed_cases, read_case_capture, read_corpus_capture
from tests.support.running_sites import change_client_ports, load_head_model, run_sites
from tools.traffic import NORMAL_LABEL, Capture, LabeledFrame, attack
from tools.traffic.headers import BROADCAST_MAC, Host, build_arp_frame

pytestmark = pytest.mark.slow

MAX_TRANSFER_SECONDS = 60
MAX_FLAGGED_BENIGN_CAPTURES = 1  # 1% of 109
INITIAL_TTLS = (64, 128, 255)
UPDATE_DELAY_SECONDS = 3  # after which the agent has reported, and stored, the rest of a new incident


@dataclass(frozen=True)
class AttackKind:
    class_name: str
    labeled: Capture
    other_instance: Capture


def load_attack_kinds():
    def read_pair(class_name, *names):
        return AttackKind(class_name, *(read_corpus_capture(f"transfer/{name}") for name in names))

    def generate_pair(class_name, name, host_number):
        hosts = ((f"10.{seed}.0.{host_number}", f"10.{seed}.0.{host_number + 1}") for seed in (71, 72))
        return AttackKind(class_name, *(attack(name, *pair, 0, 300, seed) for seed, pair in enumerate(hosts, 71)))

    return {
        "beacon": read_pair("Malware", "beacon-regular.pcap", "beacon-jitter.pcap"),
        "bittorrent": read_pair("Other", "bittorrent-1.pcap", "bittorrent-2.pcapng"),
        "mining": read_pair("Other", "mining-1.pcapng", "mining-2.pcapng"),
        "modbus": AttackKind(
            "Injection", *(read_case_capture(f"modbus-rogue-writes{end}") for end in ("", "-port-5020"))
        ),
        "trojan": generate_pair("Malware", "remote_access_trojan", 10),
        "stop": generate_pair("Other", "controller_stop", 20),
    }


def build_learning_period(captures):
    """Return hourly ARP requests that outlast the learning period, starting with each local host of `captures`."""
    frames = (frame.data for capture in captures for frame in capture.frames if frame.data[12:14] == b"\x08\x00")
    hosts = list(dict.fromkeys(Host(data[26:30], data[6:12]) for data in frames if data[22] in INITIAL_TTLS))
    hours = [0] * len(hosts) + list(range(1, int(BaselineSettings().learning_hours) + 2))
    senders = hosts + [hosts[0]] * (len(hours) - len(hosts))
    return Capture.from_frames(
        LabeledFrame(hour * MAX_GAP_SECONDS, build_arp_frame(host, hosts[0], ARP_REQUEST, BROADCAST_MAC), NORMAL_LABEL)
        for hour, host in zip(hours, senders, strict=True)
    )


def wait_for_unknown_incident(session, harness):
    """Return the ID of the largest Unknown incident of the last replay, once the agent has stored its rows."""
    harness.wait_until(lambda: any(name == "Unknown" for name, _ in harness.list_incidents()))
    session.run_for(UPDATE_DELAY_SECONDS)
    row_count, incident_id = max(
        (alert.blockhfl.count, alert.blockhfl.incident)
        for alert in session.alerts
        if alert.blockhfl.attack == "Unknown" and alert.blockhfl.incident in harness.list_incidents().values()
    )

    def count_stored_rows():
        incident = harness.recent_rows.find_incident(incident_id)
        return len(incident.rows) if incident else 0

    harness.wait_until(lambda: count_stored_rows() >= min(row_count, MAX_SAMPLE_ROWS))
    return incident_id


@pytest.mark.timeout(900)
def test_verdict_makes_another_site_detect_another_instance_within_a_minute(tmp_path):
    kinds, hmi_writes = load_attack_kinds(), read_case_capture("modbus-hmi-writes")
    with run_sites(tmp_path) as (session, (first_site, second_site, third_site)):
        learning_period = build_learning_period([hmi_writes, *(kind.labeled for kind in kinds.values())])
        routine_writes = (change_client_ports(hmi_writes).shift_time(hour * 3600) for hour in (1, 5))
        assert first_site.replay_captures(learning_period, *routine_writes) == {}
        for name, kind in kinds.items():
            assert third_site.replay_captures(kind.other_instance) == {}, f"the starter detects {name}"
        for round_number, (name, kind) in enumerate(kinds.items(), start=1):
            assert first_site.replay_captures(kind.labeled) == {}, name
            incident_id, start_time = wait_for_unknown_incident(session, first_site), time.monotonic()
            first_site.apply_verdict(incident_id, "correct", class_name=kind.class_name)
            label = first_site.wait_for_label(
                "attack", lambda label, key=incident_id: label["incident"] == key and label["outcome"] != "pending"
            )
            assert (label["outcome"], label["round"]) == ("learnt", round_number), name
            first_site.wait_for_head()
            incidents = second_site.replay_captures(kind.other_instance)
            print(f"{name}: {time.monotonic() - start_time:.1f} s from the verdict to the other site's alert")
            assert {class_name for class_name, _ in incidents} == {kind.class_name}, name
            assert time.monotonic() - start_time < MAX_TRANSFER_SECONDS, name

        # Only the first site's baseline knows the HMI.
        assert first_site.replay_captures(change_client_ports(hmi_writes)) == {}
        assert first_site.replay_captures(change_client_ports(kinds["modbus"].labeled))
        assert second_site.replay_captures(hmi_writes)
        failed_cases = find_failed_cases(load_head_model(session.federation))
    assert len(failed_cases) <= MAX_FLAGGED_BENIGN_CAPTURES, failed_cases
