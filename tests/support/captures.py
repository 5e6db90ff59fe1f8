"""The detections that the starter model, and any model trained from it, must make on the public captures."""

import json
from collections import defaultdict
from pathlib import Path

from tests.support.command import run_command
from tests.support.environment import require_shared_data

BENIGN_CAPTURES = (
    "ModbusTCP.pcap",
    "mqttset_benign.pcap",
    "modbus_example.pcap",
    "arp_resolution.pcapng",
    "icmp_echo.pcapng",
    "dns_query_response.pcapng",
    "http_google.pcapng",
)
# For each capture: the expected class, or None for any, and the addresses that the alert must contain.
ATTACK_CAPTURES = {
    "synscan.pcapng": ("Scanning", {"src_ip": "172.16.0.8"}),
    "pkt.TCP.synflood.spoofed.pcap": ("DDoS", {"dest_ip": "10.10.10.10"}),
    "arppoison.pcapng": ("MITM", {}),
    "mqttset_slowite.pcap": (None, {"src_ip": "10.16.120.44"}),
    "mqttset_bruteforce.pcapng": (None, {"src_ip": "192.168.1.90"}),
}


def detect_incidents(model_path, capture_paths):
    """Run `blockhfl detect`, and return its alerts by capture file name."""
    alerts_by_capture = defaultdict(list)
    for alert in map(json.loads, run_command("detect", "--model", model_path, *capture_paths).splitlines()):
        alerts_by_capture[Path(alert["blockhfl"]["file"]).name].append(alert)
    return alerts_by_capture


def assert_starter_detections(model_path, benign_captures=BENIGN_CAPTURES):
    alerts_by_capture = detect_incidents(
        model_path, [require_shared_data(f"captures/{name}") for name in (*benign_captures, *ATTACK_CAPTURES)]
    )
    for name in benign_captures:
        assert not alerts_by_capture[name], f"false alarms on {name}: {alerts_by_capture[name]}"
    for name, (expected_class, expected_hosts) in ATTACK_CAPTURES.items():
        alerts = alerts_by_capture[name]
        assert 1 <= len(alerts) <= 5, f"{len(alerts)} incidents in {name}: {alerts}"
        largest_alert = max(alerts, key=lambda alert: alert["blockhfl"]["count"])
        assert expected_class in (None, largest_alert["blockhfl"]["class"]), f"{name}: {largest_alert}"
        assert expected_hosts.items() <= largest_alert.items(), f"{name}: {largest_alert}"
