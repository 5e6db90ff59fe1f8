"""Migrates labels.sqlite from format version 1, in which every label was trained on."""

import contextlib
import sqlite3
from pathlib import Path

import msgspec

from edge_agent.alerts.exception_rule import ExceptionRule
from edge_agent.detection.detector import UNKNOWN_CLASS
from edge_agent.labeling.label import INCIDENT_SUBJECT_PREFIX, PURPOSE_ATTACK, PURPOSE_CLEAN, PURPOSE_DISMISSED
from edge_agent.row_batch import RowBatch
from edge_agent.updater.updater import load_installed_model
from models.errors import DataError
from wire.storage.records import decode_records

_ADDED_COLUMNS = (
    "exception BLOB",
    "expires REAL",
    "matches INTEGER DEFAULT 0",
    "outcome BLOB",
    "note TEXT DEFAULT ''",
    "digest TEXT",
)


def migrate_to_version_2(state_directory: Path, database: sqlite3.Connection) -> None:
    """Add the columns of version 2, mark the labels of normal classes as clean, and give each dismissal a rule."""
    for column in _ADDED_COLUMNS:
        database.execute(f"ALTER TABLE labels ADD COLUMN {column}")
    if not database.execute("SELECT count(*) FROM labels").fetchone()[0]:
        return
    database.executemany(
        "UPDATE labels SET use = ? WHERE use = ? AND class = ?",
        [(PURPOSE_CLEAN, PURPOSE_ATTACK, class_name) for class_name in _load_normal_classes(state_directory)],
    )
    dismissals = database.execute("SELECT id, about FROM labels WHERE use = ?", [PURPOSE_DISMISSED]).fetchall()
    for label_id, subject in dismissals:
        class_name = _find_incident_class(state_directory, subject.removeprefix(INCIDENT_SUBJECT_PREFIX))
        if class_name != UNKNOWN_CLASS:
            blocks = database.execute("SELECT rowid, data FROM blocks WHERE label = ?", [label_id]).fetchall()
            path = state_directory / "labels.sqlite"
            if not (batches := list(decode_records(database, path, "blocks", blocks, RowBatch.from_bytes))):
                continue
            rows = RowBatch.from_batches(batches)
            rule = msgspec.json.encode(ExceptionRule.from_incident(class_name, rows))
            database.execute("UPDATE labels SET exception = ? WHERE id = ?", [rule, label_id])


def _load_normal_classes(state_directory: Path) -> tuple[str, ...]:
    try:
        return load_installed_model(state_directory).schema.normal
    except DataError:  # labels.sqlite was restored from a backup without the model.
        return ("Normal",)


def _find_incident_class(state_directory: Path, incident_id: str) -> str | None:
    """Return the class of the incident's alert, or None if recent.sqlite no longer has the incident."""
    uri = f"{(state_directory / 'recent.sqlite').absolute().as_uri()}?mode=rw"
    with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect(uri, uri=True)) as database:
        for (class_name,) in database.execute("SELECT class FROM incidents WHERE id = ?", [incident_id]):
            return str(class_name)
    return None
