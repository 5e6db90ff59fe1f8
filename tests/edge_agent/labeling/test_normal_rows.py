"""Which of a site's rows count as normal, and so may veto a label's rules."""

import pytest

from edge_agent.labeling.label import PURPOSE_CLEAN
from edge_agent.labeling.label_store import LabelStore
from edge_agent.labeling.normal_rows import load_normal_rows
from edge_agent.labeling.recent_rows import IncidentSample, RecentRowStore
from edge_agent.sensor.codes import IcsOperation
from tests.support import fixtures
from tests.support.row_batches import add_columns, make_row_batch

CLIENT, SERVER, OTHER_HOST = "10.0.0.1", "10.0.0.2", "10.0.0.3"
START_SECONDS = 100_000


def make_rows(pair, offset_seconds, row_count=1):
    rows = make_row_batch("Normal", [pair] * row_count, START_SECONDS + offset_seconds)
    return add_columns(rows, {"flow.role": 1})


def count_normal_rows(directory):
    return len(load_normal_rows(directory, fixtures.SCHEMA))


@pytest.mark.parametrize(
    ("subject", "has_labeled_rows", "pair", "offset_seconds", "is_normal"),
    [
        ("period", True, (SERVER, CLIENT), 9000, False),
        ("period", True, (CLIENT, SERVER), -600, False),
        ("period", True, (CLIENT, SERVER), -9000, True),
        ("period", True, (CLIENT, OTHER_HOST), 9000, False),
        ("period", True, (OTHER_HOST, SERVER), 0, True),
        ("a capture of another time", False, (CLIENT, SERVER), -9000, False),
        ("incident 1", True, (CLIENT, SERVER), -9000, False),
        ("incident 1", True, (CLIENT, OTHER_HOST), -9000, True),
    ],
)
def test_recent_rows_near_an_attack_label(tmp_path, subject, has_labeled_rows, pair, offset_seconds, is_normal):
    attack_rows = make_rows((CLIENT, SERVER), 0)
    LabelStore(tmp_path).add_labels(subject, {"Scan": [attack_rows]})
    RecentRowStore(tmp_path).store_rows(
        [make_rows(pair, offset_seconds)] + [attack_rows] * has_labeled_rows, [], 1 << 20
    )
    assert count_normal_rows(tmp_path) == is_normal


@pytest.mark.parametrize(("master", "is_normal"), [(CLIENT, True), (OTHER_HOST, False)])
def test_only_earlier_commands_of_the_labelled_client_are_normal(tmp_path, master, is_normal):
    attack_rows = make_rows((CLIENT, SERVER), 0)
    commands = add_columns(make_rows((master, SERVER), -9000), {"ics.operation": IcsOperation.WRITE})
    LabelStore(tmp_path).add_labels("period", {"Scan": [attack_rows]})
    blocks = [commands, add_columns(attack_rows, {"ics.operation": IcsOperation.WRITE})]
    RecentRowStore(tmp_path).store_rows(blocks, [], 1 << 20)
    assert count_normal_rows(tmp_path) == is_normal


def test_rows_of_an_incident_are_not_normal(tmp_path):
    blocks = [make_rows((CLIENT, SERVER), 0), make_rows((SERVER, CLIENT), 1), make_rows((CLIENT, SERVER), 9000)]
    RecentRowStore(tmp_path).store_rows(blocks, [IncidentSample("1", "Unknown", blocks[0])], 1 << 20)
    assert count_normal_rows(tmp_path) == 1


@pytest.mark.parametrize(("attack_row_count", "expected_count"), [(2, 3), (20, 7)])
def test_smaller_attack_label_removes_its_replies_from_a_clean_period(tmp_path, attack_row_count, expected_count):
    batches = [make_rows((SERVER, CLIENT), 1, 4), make_rows((OTHER_HOST, SERVER), 1, 3)]
    LabelStore(tmp_path).add_labels("clean", {"Normal": batches}, PURPOSE_CLEAN)
    LabelStore(tmp_path).add_labels("attack", {"Scan": [make_rows((CLIENT, SERVER), 0, attack_row_count)]})
    assert count_normal_rows(tmp_path) == expected_count
