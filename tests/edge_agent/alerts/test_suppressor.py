from functools import cache

import numpy as np
import pytest

from edge_agent.alerts.exception_rule import ExceptionRule
from edge_agent.alerts.suppressor import AlertSuppressor, ExceptionMatcher
from edge_agent.detection.detector import Detections, Detector
from edge_agent.row_batch import RowBatch
from edge_agent.settings import MuteRule
from models import starter
from tests.support.row_batches import make_addresses, make_row_batch

SCANNER, SERVER, INTRUDER = "10.0.0.1", "10.0.0.2", "2001:db8::66"


@cache
def get_detector():
    return Detector(starter.load_model(), None, "cid")


def make_rows(address_pairs, port=80, role=1, mac=1):
    packets = make_row_batch("Scan", address_pairs, port=port).packets
    packets["source_mac"][:, 5] = mac
    return RowBatch(("flow.role",), np.full((len(packets), 1), role, np.float32), packets)


def count_alerting_rows(suppressor, class_name, rows):
    class_indices = np.full(len(rows), get_detector().classes.index(class_name))
    detections = Detections(np.arange(len(rows)), class_indices, np.ones(len(rows)), np.ones(len(rows), bool))
    return len(suppressor.filter_detections(get_detector(), rows, detections).row_indices)


def dismiss_rows(class_name, rows):
    suppressor = AlertSuppressor()
    suppressor.exceptions = [ExceptionMatcher(7, ExceptionRule.from_incident(class_name, rows), [rows])]
    return suppressor


@pytest.mark.parametrize(
    "suppressor",
    [
        dismiss_rows("Scanning", make_rows([(SCANNER, SERVER)] * 9 + [(INTRUDER, SCANNER)])),
        dismiss_rows("Scanning", make_rows([(SERVER, SCANNER)] * 5, role=2)),
        AlertSuppressor([MuteRule(address=SCANNER, attack="scanning")]),
    ],
)
def test_scans_by_a_scanner_are_suppressed_and_scans_of_it_are_not(suppressor):
    assert count_alerting_rows(suppressor, "Scanning", make_rows([(SCANNER, "10.0.0.9")] * 3, port=22)) == 0
    assert count_alerting_rows(suppressor, "Scanning", make_rows([("10.0.0.9", SCANNER)] * 2, role=2)) == 0
    assert count_alerting_rows(suppressor, "Scanning", make_rows([(INTRUDER, SCANNER)] * 3)) == 3
    assert count_alerting_rows(suppressor, "Scanning", make_rows([(SCANNER, INTRUDER)] * 3, role=2)) == 3
    assert count_alerting_rows(suppressor, "DDoS", make_rows([(SCANNER, SERVER)] * 3)) == 3
    assert suppressor.suppressed_count == suppressor.exception_counts[7] + sum(suppressor.mute_counts) == 5


def test_exception_for_another_class_is_limited_to_its_hosts_and_port():
    suppressor = dismiss_rows("Injection", make_rows([(SCANNER, SERVER)] * 3, port=502))
    pairs = [(SCANNER, SERVER), (INTRUDER, SERVER), (SCANNER, "10.0.0.9"), (SERVER, SCANNER)]
    assert [count_alerting_rows(suppressor, "Injection", make_rows([pair], port=502)) for pair in pairs] == [0, 1, 1, 1]
    assert count_alerting_rows(suppressor, "Injection", make_rows([(SCANNER, SERVER)], port=80)) == 1


def test_mitm_exception_matches_the_mac_address_and_not_the_claimed_ip_address():
    suppressor = dismiss_rows("MITM", make_rows([(SERVER, SCANNER)] * 3, mac=1))
    assert [count_alerting_rows(suppressor, "MITM", make_rows([(SERVER, SCANNER)], mac=mac)) for mac in (1, 2)] == [
        0,
        1,
    ]


def test_exception_for_many_sources_is_limited_to_their_destination():
    rule = ExceptionRule.from_incident("DDoS", make_rows([(source, SERVER) for source in make_addresses(100)]))
    assert str(rule) == "DDoS to 10.0.0.2 on port 80"


def test_exception_without_addresses_matches_only_identical_rows():
    rows = RowBatch.from_values(("size",), np.float32([[1], [2]]), 1)
    assert count_alerting_rows(dismiss_rows("DDoS", rows.select_rows([0])), "DDoS", rows) == 1


@pytest.mark.parametrize(
    ("rule_fields", "expected_count"),
    [
        ({"address": "10.0.0.0/24"}, 0),
        ({"attack": "scanning"}, 0),
        ({"port": 80}, 0),
        ({"address": SERVER}, 1),
        ({"address": SERVER, "direction": "to", "port": 80}, 0),
        ({"address": SCANNER, "direction": "to"}, 1),
        ({"address": SERVER, "direction": "both"}, 0),
        ({"address": SCANNER, "port": 502}, 1),
        ({"address": "fe80::/10"}, 1),
        ({"attack": "DDoS"}, 1),
    ],
)
def test_mute_rule_matches_by_address_direction_port_and_class(rule_fields, expected_count):
    suppressor = AlertSuppressor([MuteRule(**rule_fields)])
    assert count_alerting_rows(suppressor, "Scanning", make_rows([(SCANNER, SERVER)])) == expected_count


@pytest.mark.parametrize("rule_fields", [{}, {"address": "plc"}])
def test_invalid_mute_rule_is_rejected(rule_fields):
    with pytest.raises(ValueError, match=r"address|network"):
        MuteRule(**rule_fields)
