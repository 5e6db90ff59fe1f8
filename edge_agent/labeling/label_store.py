"""The rows that an operator has labelled. The agent trains on these, never on its own predictions."""

import contextlib
import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from edge_agent.alerts.exception_rule import ExceptionRule
from edge_agent.alerts.suppressor import ExceptionMatcher
from edge_agent.detection.column_mapper import ColumnMapper
from edge_agent.labeling.label import (
    PURPOSE_ATTACK,
    PURPOSE_BASELINE,
    PURPOSE_CLEAN,
    PURPOSE_DISMISSED,
    PURPOSES,
    Label,
    TrainingOutcome,
)
from edge_agent.labeling.migration import migrate_to_version_2
from edge_agent.row_batch import RowBatch
from edge_agent.transactions import open_transaction
from models.arrays import FloatArray
from models.errors import DataError
from models.schema import Schema, normalize_name
from wire.errors import WireError
from wire.storage.database import Database
from wire.storage.records import decode_records

MAX_LABELED_ROWS = 500_000
_MAX_BLOCK_ROWS = 512  # so that a block of the widest rows is still a valid batch

# Version 1. migration.py adds the later columns.
_SCHEMA_SQL = """
CREATE TABLE IF NOT EXISTS labels (
    id INTEGER PRIMARY KEY AUTOINCREMENT, time REAL, class TEXT, count INTEGER, about TEXT, use TEXT
);
CREATE TABLE IF NOT EXISTS blocks (label INTEGER, data BLOB);
CREATE INDEX IF NOT EXISTS blocks_by_label ON blocks (label)
"""

_LABEL_QUERY = "SELECT id, id, time, class, count, about, use, exception, expires, matches, outcome, note FROM labels"
_LabelColumns = tuple[int, float, str, int, str, str, Any, float | None, int, Any, str]


@dataclass(frozen=True, eq=False)
class LabelRows:
    """A label's rows in a model's schema. `has_packets` is false for a table's rows."""

    label: Label
    class_index: int
    features: FloatArray
    has_packets: bool


class LabelStore:
    def __init__(self, state_directory: Path, ignores_outcomes: bool = False) -> None:
        """With `ignores_outcomes`, the training rows include those of rejected labels."""
        self.path = state_directory / "labels.sqlite"
        self._ignores_outcomes = ignores_outcomes

    def add_labels(
        self,
        subject: str,
        batches_by_class: Mapping[str, Sequence[RowBatch]],
        purpose: str | Mapping[str, str] = PURPOSE_ATTACK,
        *,
        digest: str | None = None,
        exception: ExceptionRule | None = None,
        expiry_time: float | None = None,
        note: str = "",
    ) -> list[Label]:
        """Store and return one label per class, with one `purpose` for all or for each. Raises DataError if full.

        They atomically replace the labels with the same `subject` and `digest`, which identifies a file's content.
        """
        rule, label_ids = exception and msgspec.json.encode(exception), []
        with self._open_transaction() as database:
            _delete_labels(database, "about = ? AND digest IS ?", subject, digest)
            for class_name, batches in batches_by_class.items():
                use = purpose if isinstance(purpose, str) else purpose[class_name]
                label_id = database.execute(
                    "INSERT INTO labels (time, class, count, about, use, exception, expires, note, digest) "
                    "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
                    [time.time(), class_name, sum(map(len, batches)), subject, use, rule, expiry_time, note, digest],
                ).lastrowid
                label_ids.append(label_id)
                blocks = ((label_id, data) for data in _encode_blocks(batches))
                database.executemany("INSERT INTO blocks VALUES (?, ?)", blocks)
            if database.execute("SELECT total(count) FROM labels").fetchone()[0] > MAX_LABELED_ROWS:
                raise DataError(f"An agent stores at most {MAX_LABELED_ROWS:,} labelled rows. Use `label remove`.")
        return [label for label in self.list_labels(include_expired=True) if label.id in label_ids]

    def get_label(self, label_id: int) -> Label:
        """Return the label `label_id`. Raises DataError if there is none."""
        for label in self.list_labels(include_expired=True):
            if label.id == label_id:
                return label
        raise DataError(f"There is no label {label_id}. `blockhfl label list` shows them.")

    def remove_label(self, label_id: int) -> Label:
        """Delete and return the label `label_id`. Raises DataError if there is none."""
        label = self.get_label(label_id)
        with self._open_transaction() as database:
            _delete_labels(database, "id = ?", label_id)
        return label

    def set_expiry(self, label_id: int, expiry_time: float | None) -> Label:
        """Set a dismissal's expiry in Unix seconds, and return it. Raises DataError for any other label."""
        if (label := self.get_label(label_id)).purpose != PURPOSE_DISMISSED:
            raise DataError(f"Label {label_id} is of kind {label.kind}. Only a dismissal can expire.")
        with self._open_transaction() as database:
            database.execute("UPDATE labels SET expires = ? WHERE id = ?", [expiry_time, label_id])
        return self.get_label(label_id)

    def set_outcome(self, label_id: int, outcome: TrainingOutcome) -> None:
        with self._open_transaction() as database:
            database.execute("UPDATE labels SET outcome = ? WHERE id = ?", [msgspec.json.encode(outcome), label_id])

    def add_match_counts(self, counts_by_label: Mapping[int, int]) -> None:
        with self._open_transaction() as database:
            database.executemany("UPDATE labels SET matches = matches + ?2 WHERE id = ?1", counts_by_label.items())

    def list_labels(self, include_expired: bool = False) -> list[Label]:
        if not self.path.exists():
            return []
        with self._open_transaction() as database:
            rows = database.execute(f"{_LABEL_QUERY} ORDER BY id").fetchall()
            labels = list(decode_records(database, self.path, "labels", rows, _decode_label))
        return [label for label in labels if include_expired or label.state != "expired"]

    def load_batches(self, label: Label) -> Iterator[RowBatch]:
        with self._open_transaction() as database:
            query = "SELECT rowid, data FROM blocks WHERE label = ? ORDER BY rowid"
            blocks = database.execute(query, [label.id]).fetchall()
            batches = list(decode_records(database, self.path, "blocks", blocks, RowBatch.from_bytes))
            if len(batches) < len(blocks):
                _remove_empty_labels(database)
                database.execute("UPDATE labels SET count = ? WHERE id = ?", [sum(map(len, batches)), label.id])
        return iter(batches)

    def load_label_rows(self, label: Label, schema: Schema) -> LabelRows | None:
        """Return all rows of `label`, or None if `schema` lacks its class or reads a column that it lacks."""
        return next(iter(self._load_rows([label], schema)), None)

    def load_fleet_labels(self, schema: Schema) -> list[LabelRows]:
        """Return the attack and false-alarm labels that match `schema` and are not rejected."""
        labels = [label for label in self._list_training_labels() if label.teaches_fleet]
        return self._load_rows(labels, schema)

    def load_clean_rows(self, schema: Schema) -> FloatArray:
        """Return the features of the labels of kind clean and baseline."""
        labels = self._list_training_labels()
        return self._load_features(labels, (PURPOSE_CLEAN, PURPOSE_BASELINE), schema, allow_subset=True)

    def load_baseline_rows(self, schema: Schema) -> FloatArray | None:
        """Return the features of the baseline and dismissed rows, or None if there is no baseline label."""
        labels = self.list_labels()
        if all(label.purpose != PURPOSE_BASELINE for label in labels):
            return None
        return self._load_features(labels, (PURPOSE_BASELINE, PURPOSE_DISMISSED), schema, allow_subset=False)

    def _open_transaction(self) -> AbstractContextManager[sqlite3.Connection]:
        """Use a connection of its own: other threads and the `label` command use the file concurrently."""
        migrations = [partial(migrate_to_version_2, self.path.parent)]
        return open_transaction(Database(self.path, _SCHEMA_SQL, migrations, after_salvage=_remove_empty_labels))

    def _list_training_labels(self) -> list[Label]:
        labels = [label for label in self.list_labels() if label.purpose != PURPOSE_DISMISSED]
        return [label for label in labels if self._ignores_outcomes or label.state != "rejected"]

    def _load_features(
        self, labels: list[Label], purposes: Sequence[str], schema: Schema, allow_subset: bool
    ) -> FloatArray:
        """Return the features of the `labels` with `purposes`. The other labels only take part in conflicts."""
        entries = self._load_rows(labels, schema, allow_subset)
        return concatenate_features((entry.features for entry in entries if entry.label.purpose in purposes), schema)

    def _load_rows(self, labels: list[Label], schema: Schema, allow_subset: bool = True) -> list[LabelRows]:
        """Return the rows of each label that matches `schema`. In a conflict, the label with fewer rows wins.

        `allow_subset` admits a label from a table or from JSON rows, which has only the features of an earlier model.
        """
        class_indices = {normalize_name(class_name): index for index, class_name in enumerate(schema.classes)}
        column_mapper, entries = ColumnMapper(schema, allow_subset), []
        can_conflict = len({label.class_name for label in labels}) > 1
        keys_by_class: defaultdict[str, set[int]] = defaultdict(set)
        for label in sorted(labels, key=lambda label: (label.row_count, -label.id)):
            if (class_index := class_indices.get(normalize_name(label.class_name))) is None:
                continue
            other_classes_keys = [keys for class_name, keys in keys_by_class.items() if class_name != label.class_name]
            arrays, has_packets = [], False
            with contextlib.suppress(WireError):
                for row_batch in self.load_batches(label):
                    features = column_mapper.select_features(row_batch.columns, row_batch.values)
                    # A table's rows have no timestamp, so equal rows do not conflict.
                    has_packets = bool(row_batch.packets["time"].any())
                    if has_packets and can_conflict:
                        pairs = zip(row_batch.packets, features, strict=True)
                        keys = [hash(packet.tobytes() + row.tobytes()) for packet, row in pairs]
                        keys_by_class[label.class_name].update(keys)
                        features = features[[not any(key in key_set for key_set in other_classes_keys) for key in keys]]
                    arrays.append(features)
                entries.append(LabelRows(label, class_index, concatenate_features(arrays, schema), has_packets))
        return sorted(entries, key=lambda entry: entry.label.id)


def _delete_labels(database: sqlite3.Connection, condition: str, *parameters: object) -> None:
    database.execute(f"DELETE FROM blocks WHERE label IN (SELECT id FROM labels WHERE {condition})", parameters)
    database.execute(f"DELETE FROM labels WHERE {condition}", parameters)


def _remove_empty_labels(database: sqlite3.Connection) -> None:
    """Delete the labels that damage has left without rows. An exception's rule works without them."""
    database.execute("DELETE FROM labels WHERE count AND exception IS NULL AND id NOT IN (SELECT label FROM blocks)")


def _decode_label(*columns: Any) -> Label:
    """Raises ValueError or TypeError if the record is damaged."""
    msgspec.convert(columns, _LabelColumns)
    label_id, creation_time, class_name, row_count, subject, purpose = columns[:6]
    exception, expiry_time, match_count, outcome, note = columns[6:]
    if purpose not in PURPOSES:
        raise ValueError(f"unknown purpose {purpose!r}")
    rule = msgspec.json.decode(exception, type=ExceptionRule) if exception else None
    if rule:
        ExceptionMatcher(label_id, rule)  # It parses the rule's addresses.
    return Label(
        label_id,
        creation_time,
        class_name,
        row_count,
        subject,
        purpose,
        exception=rule,
        expiry_time=expiry_time,
        match_count=match_count,
        outcome=msgspec.json.decode(outcome or b"{}", type=TrainingOutcome),
        note=note,
    )


def concatenate_features(arrays: Iterable[FloatArray], schema: Schema) -> FloatArray:
    return np.concatenate([np.empty((0, len(schema.features)), np.float32), *arrays])


def _encode_blocks(batches: Sequence[RowBatch]) -> Iterator[bytes]:
    for row_batch in batches:
        for start in range(0, len(row_batch), _MAX_BLOCK_ROWS):
            yield row_batch.select_rows(np.arange(start, min(start + _MAX_BLOCK_ROWS, len(row_batch)))).to_bytes()
