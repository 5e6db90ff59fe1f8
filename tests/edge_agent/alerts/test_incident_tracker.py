import math
from dataclasses import replace
from functools import cache
from unittest import mock

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_agent.alerts.incident import AlertOrigin
from edge_agent.alerts.incident_tracker import INACTIVITY_TIMEOUT_SECONDS, MAX_OPEN_INCIDENTS, IncidentTracker
from edge_agent.alerts.new_conversations import NewConversation
from edge_agent.detection.detector import Detector
from edge_agent.row_batch import ReservoirSample, RowBatch
from edge_agent.sensor.codes import SenderRole
from fog_gateway.site.ingest.alert_conversion import parse_incident
from models.model import Model
from models.runtimes import selection
from tests.support.agent_harness import make_model_bytes
from tests.support.row_batches import add_columns, make_addresses, make_row_batch
from wire.messages.alerts import EvidenceItem, FeatureValue
from wire.messages.annotations import Annotation, AnnotationKind

PAIR = ("10.0.0.1", "10.0.0.2")


@cache
def get_detector():
    return Detector(Model.from_bytes(make_model_bytes(1)), selection.load_runtime_with_fallback(), "cid", 1)


def detect_rows(tracker, rows, now=0.0):
    detector = get_detector()
    detections = detector.detect_attacks(detector.column_mapper.select_features(rows.columns, rows.values))
    tracker.add_detections(detector, "probe", rows, detections, now)


def collect_alerts(*batches):
    tracker = IncidentTracker()
    for rows in batches:
        detect_rows(tracker, rows)
    return [incident.build_alert(state, AlertOrigin("pi")) for incident, state in tracker.collect_due_reports(math.inf)]


def test_spoofed_flood_is_one_incident():
    (alert,) = collect_alerts(make_row_batch("Flood", [(source, "2001:db8::7") for source in make_addresses(3000)]))
    assert (alert.dest_ip, alert.dest_port, alert.proto, alert.blockhfl.count) == ("2001:db8::7", 80, "TCP", 3000)
    assert (alert.blockhfl.first, alert.blockhfl.last[:22]) == (
        "1970-01-01T00:16:40.000000+0000",
        "1970-01-01T00:16:42.99",
    )
    assert alert.blockhfl.top_features[0] == FeatureValue("flags", 100)


def test_flood_summary_counts_its_sources():
    sources = make_addresses(1640, "198.18") + make_addresses(10)
    (alert,) = collect_alerts(make_row_batch("Flood", [(source, PAIR[1]) for source in sources]))
    assert alert.blockhfl.summary == "1,650 sources flooded 10.0.0.2 on port 80 with 1,650 TCP packets."
    assert alert.alert.metadata["mitre_technique_id"] == ["T1498"]


def test_large_source_count_is_estimated():
    (alert,) = collect_alerts(make_row_batch("Flood", [(source, PAIR[1]) for source in make_addresses(20_000)]))
    assert alert.blockhfl.summary.split(" sources")[0] in ("about 19,000", "about 20,000", "about 21,000")


def test_reflection_with_consecutive_packets_from_each_reflector_is_one_incident():
    pairs = [(source, PAIR[1]) for source in make_addresses(40, "198.18") for _ in range(12)]
    (alert,) = collect_alerts(make_row_batch("Flood", pairs))
    assert alert.blockhfl.summary.startswith("40 sources flooded 10.0.0.2")


def test_sweep_summary_counts_its_targets():
    (alert,) = collect_alerts(make_row_batch("Scan", [(PAIR[0], target) for target in make_addresses(254)], port=23))
    assert alert.blockhfl.summary == "10.0.0.1 scanned 254 hosts on port 23."


def test_port_scan_evidence_lists_port_ranges():
    (alert,) = collect_alerts(make_row_batch("Scan", [PAIR] * 5, port=[443, 21, 22, 23, 80]))
    assert alert.blockhfl.summary == "10.0.0.1 scanned 5 ports on 10.0.0.2."
    assert alert.blockhfl.evidence == (EvidenceItem("ports", "21-23, 80, 443"),)


def test_internal_attackers_keep_their_incidents_among_external_scanners():
    scanners, victim = make_addresses(1000, "198.18"), PAIR[1]
    alerts = collect_alerts(
        make_row_batch("Scan", [(scanner, victim) for scanner in scanners]),
        make_row_batch("Scan", list(zip(make_addresses(1000, "198.19"), make_addresses(1000), strict=True))),
        make_row_batch("Scan", [(scanners[0], "10.7.0.1"), ("10.0.0.66", victim)] * 12),
        make_row_batch("Scan", [(victim, "198.51.100.1")] * 4),
    )
    internal = [(alert.src_ip, alert.blockhfl.count) for alert in alerts if (alert.src_ip or "").startswith("10.")]
    assert internal == [("10.0.0.66", 12), (victim, 4)]


def test_flagged_replies_are_attributed_to_the_client():
    rows = make_row_batch("Scan", [(target, PAIR[0]) for target in make_addresses(20)])
    (alert,) = collect_alerts(add_columns(rows, {"flow.role": SenderRole.SERVER}))
    assert alert.blockhfl.summary == "10.0.0.1 scanned 20 hosts with TCP."


def test_one_request_with_attack_tokens_is_an_incident():
    def make_request(token_score):
        rows = add_columns(make_row_batch("Scan", [PAIR]), {"http.sql_tokens": token_score})
        return replace(rows, annotations=[Annotation(0, AnnotationKind.HTTP_REQUEST, "GET /?id=1' OR 1=1")])

    assert collect_alerts(make_request(2)) == []
    (alert,) = collect_alerts(make_request(3))
    assert EvidenceItem("request", "GET /?id=1' OR 1=1") in alert.blockhfl.evidence


def test_repeated_request_takes_the_annotation_of_an_earlier_row():
    annotations = [Annotation(index, AnnotationKind.HTTP_REQUEST, f"POST /{index}") for index in range(2)]
    earlier_rows = replace(make_row_batch("Normal", [PAIR, ("10.0.0.9", PAIR[1])]), annotations=annotations)
    flagged_rows = add_columns(make_row_batch("Flood", [PAIR] * 3, 1001), {"http.request.method": 1})
    (alert,) = collect_alerts(earlier_rows, flagged_rows)
    assert [item.value for item in alert.blockhfl.evidence if item.kind == "request"] == ["POST /0"]


def test_domain_evidence_is_the_common_parent_of_flagged_queries():
    def make_queries(class_name, names):
        annotations = [Annotation(index, AnnotationKind.DNS_NAME, name) for index, name in enumerate(names)]
        return replace(make_row_batch(class_name, [PAIR] * len(names)), annotations=annotations)

    batches = [make_queries("Normal", ["vendor.test"]), make_queries("Scan", [f"{n}.t.Example.com" for n in "abc"])]
    (alert,) = collect_alerts(RowBatch.from_batches(batches))
    assert EvidenceItem("domain", "t.example.com") in alert.blockhfl.evidence


@pytest.mark.parametrize("character", ["\0", "\x1b", '"', "\N{RIGHT-TO-LEFT OVERRIDE}", "\N{GRINNING FACE}"])
def test_alert_with_maximal_evidence_is_printable_and_reaches_the_gateway(character):
    kinds = list(AnnotationKind)
    annotations = [Annotation(index, kinds[index % len(kinds)], f"{index}{character * 500}") for index in range(900)]
    pairs = [(f"2001:db8:aaaa:bbbb:cccc:dddd:eeee:{index:x}", "2001:db8::7") for index in range(900)]
    (alert,) = collect_alerts(replace(make_row_batch("Flood", pairs, port=range(1, 1800, 2)), annotations=annotations))
    incident = parse_incident("pi", msgspec.json.encode(alert))
    assert (incident.summary, incident.techniques) == (alert.blockhfl.summary, ["T1498"])
    assert incident.evidence[0].value.endswith("61, 63 and 868 more")
    assert len(incident.evidence) > 2 and all(item.value.isprintable() for item in incident.evidence)


def test_new_conversations_with_a_common_host_are_one_incident():
    tracker = IncidentTracker()
    for index, pair in enumerate([PAIR, ("10.0.0.3", PAIR[1]), (PAIR[1], "10.0.0.4"), ("10.0.0.5", "10.0.0.6")]):
        rows = make_row_batch("Normal", [pair], start_seconds=1000 + 100 * index)
        tracker.add_conversation(get_detector(), "probe", NewConversation(pair, pair, 0, f"Call {index}", rows), 0)
    reports = tracker.collect_due_reports(0)
    assert [incident.build_alert(state, AlertOrigin("pi")).blockhfl.summary for incident, state in reports] == [
        "Call 0 for the first time, with 2 other new conversations.",
        "Call 3 for the first time.",
    ]


def test_scans_by_two_hosts_are_two_incidents():
    pairs = [
        [("10.0.0.1", first_target), ("10.0.0.2", second_target)]
        for first_target, second_target in zip(make_addresses(50), make_addresses(50, "10.8"), strict=True)
    ]
    alerts = collect_alerts(make_row_batch("Scan", [pair for pair_group in pairs for pair in pair_group]))
    assert [(alert.src_ip, alert.blockhfl.count) for alert in alerts] == [("10.0.0.1", 50), ("10.0.0.2", 50)]


def test_second_attacker_of_a_target_opens_a_new_incident():
    alerts = collect_alerts(
        make_row_batch("Scan", [PAIR] * 50), make_row_batch("Scan", [("10.0.0.3", PAIR[1])] * 5, start_seconds=1005)
    )
    assert [alert.src_ip for alert in alerts] == ["10.0.0.1", "10.0.0.3"]


def test_attackers_in_one_batch_are_separated_and_replies_join_their_incident():
    victim, first_attacker, second_attacker = "10.0.0.2", "10.0.0.1", "10.0.0.3"
    pairs = (
        [("10.0.0.9", victim)]
        + [(first_attacker, victim)] * 50
        + [(second_attacker, victim)] * 30
        + [(victim, first_attacker)] * 5
    )
    alerts = collect_alerts(make_row_batch("Scan", pairs + [("10.0.0.4", first_attacker)] * 3))
    assert [(alert.src_ip, alert.blockhfl.count) for alert in alerts] == [
        (first_attacker, 56),
        (second_attacker, 30),
        ("10.0.0.4", 3),
    ]


def test_many_open_incidents_receive_only_their_rows():
    pairs = list(zip(make_addresses(30), make_addresses(30, "10.8"), strict=True))
    alerts = collect_alerts(
        make_row_batch("Scan", pairs * 3), make_row_batch("Scan", [pair[::-1] for pair in pairs[20:]])
    )
    assert [alert.blockhfl.count for alert in alerts] == [3] * 20 + [4] * 10


def test_address_counts_span_batches_and_ties_rank_by_first_occurrence():
    pairs = [(source, PAIR[1]) for source in make_addresses(4)]
    (alert,) = collect_alerts(*[make_row_batch("Flood", [pairs[2], pairs[0], pairs[3], pairs[1], pairs[1]] * 20)] * 50)
    assert [(item.address, item.count) for item in alert.blockhfl.top_sources] == [
        (pairs[1][0], 2000),
        *((pairs[index][0], 1000) for index in (2, 0, 3)),
    ]


def test_interleaved_timestamps_lose_no_incident():
    combined = RowBatch.from_batches(
        [make_row_batch("Scan", [PAIR] * 50), make_row_batch("Scan", [("10.1.0.1", "10.1.0.2")] * 50, 1100)]
    )
    mixed = combined.select_rows(np.arange(100).reshape(2, 50).T.ravel())
    assert [
        alert.blockhfl.count
        for alert in collect_alerts(mixed.select_rows(np.arange(50)), mixed.select_rows(np.arange(50, 100)))
    ] == [50, 50]


def test_isolated_packets_raise_no_alert_and_inactivity_ends_an_incident():
    assert (
        collect_alerts(
            make_row_batch("Scan", [PAIR] * 9, interval_seconds=INACTIVITY_TIMEOUT_SECONDS + 1),
            make_row_batch("Normal", [PAIR] * 99),
        )
        == []
    )
    bursts = RowBatch.from_batches([make_row_batch("Scan", [PAIR] * 5, start) for start in (1000, 1300, 2000)])
    assert [alert.blockhfl.count for alert in collect_alerts(bursts)] == [10, 5]


def test_update_interval_doubles_until_the_incident_ends():
    tracker, reports = IncidentTracker(), []
    for second in range(200):
        if second < 100:
            detect_rows(tracker, make_row_batch("Flood", [PAIR] * 3, 1000 + second), second)
        reports += [(second, state, incident.row_count) for incident, state in tracker.collect_due_reports(second)]
    assert [second for second, _, _ in reports] == [0, 2, 6, 14, 30, 62, 126, 159]
    assert (reports[0][1:], reports[-1][1:]) == (("new", 3), ("end", 300))


def test_rows_above_the_open_incident_limit_share_an_overflow_incident():
    tracker = IncidentTracker()
    detect_rows(
        tracker, make_row_batch("Flood", list(zip(make_addresses(2000), make_addresses(2000, "10.8"), strict=True)))
    )
    assert [incident.row_count for incident, _ in tracker.collect_due_reports(0)] == [2000 - MAX_OPEN_INCIDENTS]


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), min_size=1, max_size=40), st.integers(1, 40))
def test_every_flagged_row_is_in_exactly_one_incident(pairs, split_index):
    addresses = make_addresses(7)
    rows = make_row_batch(
        "Scan", [(addresses[source], addresses[destination]) for source, destination in pairs for _ in range(3)]
    )
    batches = [rows.select_rows(indices) for indices in np.split(np.arange(len(rows)), [3 * split_index])]
    with mock.patch("edge_agent.alerts.incident_tracker.MIN_INCIDENT_ROWS", 1):
        assert sum(alert.blockhfl.count for alert in collect_alerts(*batches)) == len(rows)


def test_reservoir_sample_is_bounded_ordered_and_uniform():
    sample = ReservoirSample(200)
    for second in range(100):
        sample.add_rows(make_row_batch("Normal", [PAIR] * 100, second))
    times = sample.get_rows().packets["time"] / 1e9
    assert len(times) == 200 and (np.diff(times) > 0).all()
    assert 70 < np.count_nonzero(times < 50) < 130
