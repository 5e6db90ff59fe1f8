"""A label on a client's packets also gets the first replies, without which an HTTP poll has no sizes to learn."""

import pytest

from edge_agent.labeling.label_store import LabelStore
from edge_agent.labeling.labeler import Labeler
from edge_agent.labeling.recent_rows import IncidentSample, RecentRowStore
from edge_agent.packet_filter import PacketFilter
from edge_agent.row_batch import RowBatch
from tests.support import fixtures
from tests.support.row_batches import add_columns, make_row_batch

CLIENT, SERVER, OTHER_HOST = "10.0.0.1", "10.0.0.2", "10.0.0.3"


def make_rows(pair, role, signature, row_count, source_port=80):
    rows = add_columns(
        make_row_batch("Normal", [pair] * row_count), {"flow.role": role, "payload.signature": signature}
    )
    rows.packets["source_port"] = source_port
    return rows


@pytest.fixture
def labeler(tmp_path, monkeypatch):
    monkeypatch.setattr("edge_agent.labeling.labeler.load_installed_model", lambda _: fixtures.GENESIS_MODEL)
    requests = make_rows((CLIENT, SERVER), 1, 5, 1, source_port=40000)
    first_replies, later_replies = make_rows((SERVER, CLIENT), 2, 5, 2), make_rows((SERVER, CLIENT), 2, 0, 4)
    other_rows = make_rows((SERVER, OTHER_HOST), 2, 5, 8), make_rows((SERVER, CLIENT), 1, 5, 16)
    block = RowBatch.from_batches([requests, first_replies, later_replies, *other_rows])
    incidents = [IncidentSample(name, name, requests) for name in ("Unknown", "Flood")]
    RecentRowStore(tmp_path).store_rows([block], incidents, 1 << 20)
    return Labeler(tmp_path)


@pytest.mark.parametrize("packet_filter", [PacketFilter(source=CLIENT), PacketFilter(CLIENT, SERVER, 80)])
def test_period_has_the_first_replies_to_its_source(labeler, packet_filter):
    assert [label.row_count for label in labeler.label_period("Scan", 0, 1 << 60, packet_filter)] == [3]


def test_only_an_unknown_incident_gets_the_first_replies(labeler, tmp_path):
    for incident_id in ("Unknown", "Flood"):
        labeler.correct_incident(incident_id, "Scan")
    assert [label.row_count for label in LabelStore(tmp_path).list_labels()] == [3, 1]
