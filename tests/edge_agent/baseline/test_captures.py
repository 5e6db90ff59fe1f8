"""`detect --baseline` and `assets` on captures."""

import json

import pytest

from tests.support.command import run_command, run_failing_command
from tests.support.environment import require_shared_data

pytestmark = pytest.mark.slow


def detect_alerts(baseline, *captures):
    return [json.loads(line) for line in run_command("detect", *captures, "--baseline", baseline).splitlines()]


def test_new_modbus_writer_is_one_incident():
    reads, writes = (require_shared_data(f"../cases/captures/modbus-{name}.pcap") for name in ("reads", "new-writer"))
    (alert,) = detect_alerts(reads, reads, writes)
    assert (alert["blockhfl"]["class"], alert["blockhfl"]["summary"]) == (
        "Unknown",
        "10.9.9.9 wrote registers on 10.1.0.10 (Modbus function 16) for the first time.",
    )


@pytest.mark.parametrize("name", ["file-transfer", "enumeration"])
def test_compromised_rtu_is_reported(name):
    clean = require_shared_data("corpus/ics/modbus-file-transfer-clean.pcap")
    alerts = detect_alerts(clean, require_shared_data(f"corpus/ics/modbus-{name}.pcap"))
    assert 1 <= len(alerts) <= 5
    # In the file transfer, the other RTUs connect to the compromised one.
    assert any("192.168.1.101" in (alert.get("src_ip"), alert.get("dest_ip")) for alert in alerts)


@pytest.mark.parametrize("name", ["blink-cam-01", "blink-cam-02", "lockly-hub-01", "schlage-lock-01"])
def test_home_device_is_quiet_after_three_days(name):
    paths = (require_shared_data(f"corpus/benign/home-{name}-days-{days}.pcap") for days in ("1-3", "4-7"))
    assert detect_alerts(*paths) == []


def test_assets_lists_the_devices_of_a_capture():
    capture = require_shared_data("corpus/benign/home-lockly-hub-01-days-1-3.pcap")
    assets = json.loads(run_command("assets", capture, "--json"))
    (hub,) = (asset for asset in assets if "192.168.1.128" in asset["addresses"])
    assert (hub["mac"], hub["vendor"]) == ("24:6f:28:d9:a7:64", "Espressif Inc.")
    assert any(service.startswith("TCP port 1883") for service in hub["services_used"])
    # The hub, its router, and an upstream router with a private address that sends ICMP errors.
    assert {asset["id"] for asset in assets} == {"192.168.1.128", "192.168.1.1", "10.0.192.2"}


def test_assets_rejects_a_table(tmp_path):
    (path := tmp_path / "rows.csv").write_text("a,b\n1,2\n")
    assert "is not a pcap or pcapng capture" in run_failing_command("assets", path)
