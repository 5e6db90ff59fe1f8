import sqlite3
from contextlib import closing

import numpy as np
import pytest
from msgspec.structs import replace

from edge_agent.labeling import label_store as store
from edge_agent.labeling.label import PURPOSE_BASELINE
from edge_agent.labeling.label_store import LabelStore
from edge_agent.labeling.recent_rows import RecentRowStore
from edge_agent.row_batch import RowBatch
from models.errors import DataError
from tests.support import fixtures
from tests.support.row_batches import NANOSECONDS_PER_SECOND, make_row_batch
from tests.support.stored_labels import load_training_rows

PAIR = ("10.0.0.1", "10.0.0.2")


def test_labels_match_a_new_schema_by_name_and_unusable_ones_are_retained(tmp_path):
    LabelStore(tmp_path).add_labels(
        "subject", {"Flood": [make_row_batch("Flood", [PAIR] * 600)], "Scan": [make_row_batch("Scan", [PAIR])]}
    )
    new_schema = replace(fixtures.SCHEMA, features=fixtures.SCHEMA.features[1::-1], classes=("FLOOD", "Normal"))
    rows, unusable_labels = load_training_rows(LabelStore(tmp_path), new_schema)
    assert (rows.x.tolist(), rows.y.tolist()) == ([[100, 1]] * 600, [0] * 600)
    assert [label.class_name for label in unusable_labels] == ["Scan"]
    assert len(load_training_rows(LabelStore(tmp_path), fixtures.SCHEMA)[0]) == 601
    assert (tmp_path / "labels.sqlite").stat().st_mode & 0o077 == 0


def test_smaller_label_wins_a_conflict_in_training_and_baseline_rows(tmp_path):
    labels, period = LabelStore(tmp_path), make_row_batch("Normal", [PAIR] * 100)
    labels.add_labels("missed", {"Scan": [period.select_rows(np.arange(10))]})
    labels.add_labels("clean", {"Normal": [period]}, PURPOSE_BASELINE)
    assert load_training_rows(labels, fixtures.SCHEMA)[0].count_rows_by_class().tolist() == [90, 0, 10]
    assert len(labels.load_baseline_rows(fixtures.SCHEMA)) == 90


def test_full_store_rejects_a_label_and_retains_existing_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "MAX_LABELED_ROWS", 10)
    labels = LabelStore(tmp_path)
    stored_labels = labels.add_labels("subject", {"Scan": [make_row_batch("Scan", [PAIR] * 8)]})
    with pytest.raises(DataError, match="at most 10"):
        labels.add_labels("subject", {"Scan": [make_row_batch("Scan", [PAIR] * 11)]})
    assert labels.list_labels() == stored_labels and len(load_training_rows(labels, fixtures.SCHEMA)[0]) == 8


def test_database_of_a_later_release_is_rejected(tmp_path):
    with closing(sqlite3.connect(tmp_path / "labels.sqlite")) as database:
        database.execute("PRAGMA user_version = 3")
    with pytest.raises(DataError, match="Upgrade"):
        LabelStore(tmp_path).list_labels()


def test_recent_row_store_evicts_the_oldest_rows_at_its_size_limit(tmp_path):
    row_store, rng = RecentRowStore(tmp_path), np.random.default_rng(0)
    for second in range(100):
        rows = RowBatch.from_values(
            fixtures.SCHEMA.feature_names, rng.random((1000, 3), np.float32), second * NANOSECONDS_PER_SECOND
        )
        row_store.store_rows([rows], [], max_bytes=100_000)
    stored_seconds = [
        int(block.packets["time"][0]) // NANOSECONDS_PER_SECOND
        for block in row_store.read_time_range(0, 100 * NANOSECONDS_PER_SECOND)
    ]
    assert stored_seconds == list(range(100 - len(stored_seconds), 100)) and 4 < len(stored_seconds) < 12
    assert row_store.path.stat().st_size < 200_000
