"""Dismissals, clean periods, labels, their removal and a rollback, in a running fleet of three sites."""

from datetime import UTC, datetime

import pytest

from edge_agent.sensor.codes import IcsOperation
from tests.support.captures import BENIGN_CAPTURES, assert_starter_detections
from tests.support.corpus import read_capture_file, read_case_capture, read_corpus_capture
from tests.support.environment import require_shared_data
from tests.support.running_sites import change_client_ports, load_head_model, run_sites
from tools.fleet.publish import publish_model
from tools.starter.dataset import extract_labeled_rows
from tools.traffic import Capture, attack, site

pytestmark = pytest.mark.slow

SCANNER, ROGUE_WRITER, INTRUDER = "10.1.0.250", "10.1.0.66", "10.1.0.77"
LEGITIMATE_WRITES = (
    "../cases/captures/modbus-hmi-writes.pcap",
    "captures/ModbusTCP.pcap",
    "captures/modbus_example.pcap",
)


@pytest.fixture
def fleet(tmp_path):
    with run_sites(tmp_path) as session_and_sites:
        yield session_and_sites


def replay_rogue_writes(harness, variant=""):
    return harness.replay_captures(change_client_ports(read_case_capture(f"modbus-rogue-writes{variant}")))


def check_dismissed_scanner_is_quiet_at_one_site(first_site, second_site):
    incidents = first_site.replay_captures(read_case_capture("authorized-scan"))
    first_site.apply_verdict(incidents["Scanning", SCANNER], "dismiss")
    second_scan, scan_of_scanner = (
        read_case_capture("authorized-scan-again"),
        attack("syn_scan", INTRUDER, SCANNER, 100, 20),
    )
    assert first_site.replay_captures(second_scan, scan_of_scanner).keys() == {("Scanning", INTRUDER)}
    assert first_site.wait_for_label("exception", lambda label: label["matches"])["rule"] == f"Scanning from {SCANNER}"
    assert second_site.replay_captures(second_scan).keys() == {("Scanning", SCANNER)}


def check_dismissed_mitm_is_local_and_can_be_withdrawn(first_site, second_site):
    poisoning = read_corpus_capture("mitm/ics-melsoft_UDP_unclean_1.pcap")

    def list_classes(harness):
        return {class_name for class_name, _ in harness.replay_captures(poisoning)}

    ((key, incident_id),) = first_site.replay_captures(poisoning).items()
    assert key[0] == "MITM"
    first_site.apply_verdict(incident_id, "dismiss")
    assert (list_classes(first_site), list_classes(second_site)) == (set(), {"MITM"})
    first_site.apply_verdict(incident_id, "withdraw")
    assert list_classes(first_site) == {"MITM"}


def check_clean_period_leaves_out_scans(harness, scans):
    """The period has two Scanning incidents without a verdict."""
    assert {name for name, _ in harness.replay_captures(site(1, 20), scans[0], scans[1].shift_time(1000))} == {
        "Scanning"
    }
    harness.wait_for_recorded_rows(harness.clock + 2000)
    start, end = (datetime.fromtimestamp(harness.clock + offset, UTC).isoformat() for offset in (0, 2000))
    assert "rows of flagged traffic (Scanning)" in harness.run_label_command("clean", "--from", start, "--to", end)


def slice_until_first_write(capture):
    rows = extract_labeled_rows(capture)
    is_write = rows.x[:, rows.schema.feature_names.index("ics.operation")] == IcsOperation.WRITE
    return Capture(capture.frames[: is_write.argmax() + 1])


def check_one_dismissal_silences_each_master(harness):
    for name in LEGITIMATE_WRITES:
        capture = read_capture_file(require_shared_data(name))
        # The dismissal precedes most of the capture, in which the master may write to further controllers.
        (incident_id,) = harness.replay_captures(change_client_ports(slice_until_first_write(capture))).values()
        harness.apply_verdict(incident_id, "dismiss")
        assert harness.replay_captures(change_client_ports(capture)) == {}, name


@pytest.mark.timeout(900)
def test_attack_labels_teach_every_site_and_dismissals_stay_at_theirs(fleet, tmp_path):
    session, sites = fleet
    first_site, second_site, third_site = sites
    federation = session.federation
    genesis_cid = federation.registry.get_certificate().head.model
    scans = [read_corpus_capture(f"scan/ps-{name}.pcap") for name in ("tcp_syn", "udp")]

    def assert_every_site_detects_rogue_writes():
        first_site.wait_for_head()
        for harness in sites:
            assert replay_rogue_writes(harness).keys() == {("Injection", ROGUE_WRITER)}

    check_dismissed_scanner_is_quiet_at_one_site(first_site, second_site)
    check_dismissed_mitm_is_local_and_can_be_withdrawn(second_site, third_site)
    check_clean_period_leaves_out_scans(first_site, scans)
    assert replay_rogue_writes(third_site) == {}
    assert federation.registry.get_head_round() == 0

    # The agent that dismissed the scanner and has the clean period teaches a new attack.
    directory = require_shared_data("../cases/captures")
    first_site.run_label_command("import", directory / "modbus-reads.pcap", "--class", "Normal")
    attack_options = "--class", "Injection", "--source", ROGUE_WRITER
    first_site.run_label_command("import", directory / "modbus-rogue-writes.pcap", *attack_options)
    label = first_site.wait_for_label("attack", lambda label: label["outcome"] != "pending")
    assert (label["outcome"], label["round"]) == ("learnt", 1)
    assert "Learnt in round 1, recall" in first_site.run_label_command("list")
    first_site.wait_for_head()
    for scan in scans:
        assert [name for name, _ in second_site.replay_captures(scan)] == ["Scanning"]
    for variant in ("-fc16", "-port-5020"):
        assert [name for name, _ in replay_rogue_writes(second_site, variant)] == ["Injection"]
    incident_id = replay_rogue_writes(third_site)["Injection", ROGUE_WRITER]
    third_site.wait_until(lambda: third_site.get_json(f"incidents/{incident_id}/provenance").get("round"))
    provenance = third_site.get_json(f"incidents/{incident_id}/provenance")
    assert (provenance["round"], provenance["sites"]) == (1, ["site-1"])

    # No verdict at another site undoes the attack label.
    check_one_dismissal_silences_each_master(second_site)
    third_site.apply_verdict(incident_id, "false-alarm")
    assert (
        third_site.wait_for_label("false-alarm", lambda label: label["outcome"] != "pending")["outcome"] == "rejected"
    )
    third_site.apply_verdict(incident_id, "withdraw")
    assert_every_site_detects_rogue_writes()

    experiment = federation.experiment
    rollback_round = publish_model(
        federation.registry, federation.store, federation.owner_key, experiment.genesis, experiment.validation
    ).head.round
    first_site.wait_for_label("attack", lambda label: label["round"] == rollback_round + 1)
    assert_every_site_detects_rogue_writes()
    (model_path := tmp_path / "model.safetensors").write_bytes(load_head_model(federation).to_bytes())

    first_site.run_label_command("remove", label["id"])
    first_site.wait_until(lambda: session.is_round_installed(rollback_round + 2))
    assert replay_rogue_writes(third_site) == {}
    assert federation.registry.get_certificate().head.model == genesis_cid
    quiet_captures = [name for name in BENIGN_CAPTURES if f"captures/{name}" not in LEGITIMATE_WRITES]
    assert_starter_detections(model_path, quiet_captures)
