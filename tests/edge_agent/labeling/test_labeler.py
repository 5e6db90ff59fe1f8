"""The `label` command and the label monitor, on a state directory whose model separates Normal, Flood and Scan."""

import time

import numpy as np
import pytest
from click.testing import CliRunner

from edge_agent.alerts.suppressor import AlertSuppressor
from edge_agent.labeling.label_monitor import MAX_REPORT_BYTES, LabelMonitor
from edge_agent.labeling.label_store import LabelStore
from edge_agent.labeling.normal_rows import FLAGGED_MARGIN_NS, load_normal_rows, match_flagged_conversations
from edge_agent.labeling.recent_rows import IncidentSample, RecentRowStore
from edge_agent.settings import MuteRule
from models.errors import DataError
from models.model import Model
from tests.support import fixtures
from tests.support.agent_harness import make_model_bytes
from tests.support.command import write_csv
from tests.support.row_batches import make_row_batch
from tests.support.stored_labels import load_training_rows
from tools.commands import labels as label_commands

SCAN_PAIR, CLEAN_PAIR, UNKNOWN_PAIR = ("10.0.0.1", "10.0.0.2"), ("10.0.0.3", "10.0.0.2"), ("10.0.0.4", "10.0.0.2")
PERIOD = ["--from", "1970-01-01T00:16:00Z", "--to", "1970-01-01T01:00:00Z"]


@pytest.fixture
def label_store(tmp_path, monkeypatch):
    monkeypatch.setattr(label_commands, "_get_state_directory", lambda: tmp_path)
    monkeypatch.setattr(
        "edge_agent.labeling.labeler.load_installed_model", lambda _: Model.from_bytes(make_model_bytes(1))
    )
    scan, unknown = make_row_batch("Scan", [SCAN_PAIR] * 5), make_row_batch("Normal", [UNKNOWN_PAIR] * 4)
    replies, clean = make_row_batch("Normal", [SCAN_PAIR[::-1]] * 3), make_row_batch("Normal", [CLEAN_PAIR] * 20)
    incidents = [IncidentSample("scan", "Scan", scan), IncidentSample("unknown", "Unknown", unknown)]
    flood = make_row_batch("Flood", [("10.0.0.5", "10.0.0.6")] * 2)  # too few rows for an incident
    RecentRowStore(tmp_path).store_rows([scan, unknown, replies, clean, flood], incidents, 1 << 20)
    return LabelStore(tmp_path)


def run_label(*arguments):
    return CliRunner().invoke(label_commands.label, list(map(str, arguments)), catch_exceptions=False).output


def count_training_rows(label_store):
    return load_training_rows(label_store, fixtures.SCHEMA)[0].count_rows_by_class().tolist()


def test_dismissals_are_listed_and_never_trained_on(label_store):
    assert "Exception for Scan from 10.0.0.1 to 10.0.0.2 on port 80: 0 rows" in run_label("dismiss", "scan")
    assert "baseline entry" in run_label("dismiss", "unknown")
    assert [label.kind for label in label_store.list_labels()] == ["exception", "baseline-entry"]
    assert (count_training_rows(label_store), label_store.load_fleet_labels(fixtures.SCHEMA)) == ([0, 0, 0], [])
    assert len(load_normal_rows(label_store.path.parent, fixtures.SCHEMA)) == 22


def test_false_alarm_teaches_the_fleet_and_is_an_exception(label_store):
    assert "Pending. Exception for Scan" in run_label("false-alarm", "scan")
    assert [entry.class_index for entry in label_store.load_fleet_labels(fixtures.SCHEMA)] == [0]
    with pytest.raises(DataError, match="Dismiss it instead"):
        run_label("false-alarm", "unknown")


def test_withdraw_removes_the_label_of_an_incident(label_store):
    run_label("confirm", "scan")
    assert run_label("withdraw", "scan").startswith("Removed label 1.")
    assert label_store.list_labels() == []
    assert "has no label" in run_label("withdraw", "scan")


def test_expired_exception_is_listed_but_not_applied_until_it_is_renewed(label_store):
    suppressor = AlertSuppressor()
    monitor = LabelMonitor(label_store, suppressor)

    def count_exceptions():
        monitor.refresh_labels()
        return len(suppressor.exceptions)

    assert "Active at this site until" in run_label("dismiss", "scan", "--expires", "30d")
    assert label_store.get_label(1).expiry_time == pytest.approx(time.time() + 30 * 86400, abs=600)
    assert count_exceptions() == 1
    run_label("expire", 1, "0s")
    assert (count_exceptions(), "Expired at" in run_label("list")) == (0, True)
    run_label("expire", 1, "never")
    assert count_exceptions() == 1
    assert "a future time" in run_label("expire", 1, "2001-01-01")
    run_label("confirm", "scan")
    assert count_exceptions() == 0
    with pytest.raises(DataError, match="Only a dismissal"):
        run_label("expire", 2, "1d")


def test_match_counts_are_reported_and_saved_once(label_store):
    run_label("dismiss", "scan")
    for expected_count in (7, 14):  # Each iteration is one run of the agent.
        suppressor = AlertSuppressor()
        monitor = LabelMonitor(label_store, suppressor)
        for match_count in (3, 4):
            suppressor.exception_counts[1] += match_count
            monitor.refresh_labels()
        assert [report.matches for report in monitor.get_due_reports(0)] == [expected_count]
        assert monitor.get_due_reports(1) is None
        monitor.save_match_counts()
        assert f"{expected_count} rows matched" in run_label("list")


def test_first_page_of_reports_has_the_newest_labels_that_fit_in_a_status(label_store):
    for index in range(MAX_REPORT_BYTES // 1600 + 2):
        label_store.add_labels(f"{index}" + "\N{GRINNING FACE}" * 500, {"Scan": [make_row_batch("Scan", [SCAN_PAIR])]})
    monitor = LabelMonitor(label_store, AlertSuppressor())
    monitor.refresh_labels()
    reports, labels = monitor.get_due_reports(0), label_store.list_labels()
    assert reports[0].id == labels[-1].id and len(reports) < len(labels)


def test_mute_rule_with_an_unknown_class_is_rejected(label_store, caplog):
    monitor = LabelMonitor(label_store, AlertSuppressor([MuteRule(attack="Scann"), MuteRule(attack="scan")]))
    monitor.validate_mute_rules(fixtures.SCHEMA.classes)
    monitor.refresh_labels()
    assert [report.outcome for report in monitor.get_due_reports(0)] == ["rejected", "active"]
    assert monitor.list_mute_errors() == caplog.messages
    assert "no class 'Scann'" in caplog.text


def test_clean_period_leaves_out_flagged_conversations_and_says_so(label_store):
    output = run_label("clean", *PERIOD)
    assert "20 rows of Normal" in output and "Left out 14 rows of flagged traffic (Flood, Scan)" in output
    assert (count_training_rows(label_store), label_store.load_fleet_labels(fixtures.SCHEMA)) == ([20, 0, 0], [])
    with pytest.raises(DataError, match=r"No row of .* is clean"):
        run_label("clean", *PERIOD, "--source", SCAN_PAIR[0])


def test_flagged_conversations_equal_a_pairwise_comparison():
    rng, hosts = np.random.default_rng(0), [f"10.0.0.{number}" for number in range(1, 5)]
    pairs = [tuple(rng.choice(hosts, 2)) for _ in range(300)]
    packets = make_row_batch("Normal", pairs).packets
    times = packets["time"] = rng.integers(0, 20 * FLAGGED_MARGIN_NS, len(pairs))
    expected = [
        any(set(pair) == set(pairs[index]) and abs(time_ns - times[index]) <= FLAGGED_MARGIN_NS for index in range(20))
        for pair, time_ns in zip(pairs, times, strict=True)
    ]
    assert match_flagged_conversations(packets, [packets[:20]]).tolist() == expected


def test_import_replaces_a_label_only_for_the_same_file_content(label_store, tmp_path):
    path = write_csv(tmp_path / "rows.csv", fixtures.make_rows(9))
    run_label("import", path, "--class", "Flood")
    run_label("import", path, "--class", "Scan")
    write_csv(path, fixtures.make_rows(12))
    assert "Label 2, from an earlier file at this path, is kept" in run_label("import", path, "--class", "Scan")
    assert count_training_rows(label_store) == [0, 0, 21]
