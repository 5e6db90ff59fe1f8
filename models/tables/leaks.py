"""Detection of columns that leak the label. Class 0 is Normal throughout."""

import re
from dataclasses import dataclass
from typing import Literal

import numpy as np

from models.arrays import AnyArray, IntArray
from models.rows import LabeledRows
from models.tables.cells import CellArray, compute_text_hashes, has_text, hash_text
from models.tables.labels import DEFAULT_NORMAL_LABELS

MIN_LEAK_CHECK_ROWS = 20  # with fewer rows, any of these patterns may occur by chance
MAX_SAMPLE_ROWS = 8000
MIN_LEAK_ACCURACY = 0.95
MAX_LEAK_ERROR_RATIO = 0.1  # relative to the error rate of a majority-class predictor

MIN_IDENTIFIER_DISTINCT_RATIO = 0.9

_LABEL_NAME_PATTERN = re.compile(
    r"label|attack|categor|class|target|verdict|malicious|malware|anomal|threat|family|outcome"
    r"|^((traffic|sub)[ _-]?)*type$|^y$|^is[ _-]?(bad|normal|benign)$"
)
_ROW_NUMBER_COLUMNS = ("id", "index", "row", "no", "no.", "#", "row_id", "row_number", "frame.number", "pkseqid")


@dataclass(frozen=True)
class LeakingColumn:
    """A column that alone predicts the class, or attack versus normal, with `accuracy` on held-out rows."""

    column: str
    accuracy: float
    of: Literal["class", "attack"] = "class"


def is_row_number(name: str, cells: CellArray) -> bool:
    """Return whether `cells` is a counter (possibly restarted or shuffled), or unique integers under an ID name."""
    if len(cells) < MIN_LEAK_CHECK_ROWS or not (np.isfinite(cells).all() and (cells == np.rint(cells)).all()):
        return False
    if (cells[1:] == cells[:-1] + 1).mean() >= 0.9:
        return True
    spans_row_count = cells.max() == cells.min() + len(cells) - 1
    return (spans_row_count or name in _ROW_NUMBER_COLUMNS) and len(np.unique(cells)) == len(cells)


def is_text_identifier(cells: CellArray) -> bool:
    """Return whether nearly every row has a different text, as in Zeek's `uid`."""
    if len(cells) < MIN_LEAK_CHECK_ROWS or not has_text(cells):
        return False
    return len(np.unique(cells[np.isnan(cells)].view(np.uint64))) >= MIN_IDENTIFIER_DISTINCT_RATIO * len(cells)


def is_label_copy(name: str, cells: CellArray, y: IntArray) -> bool:
    """Return whether normal and attack rows share no value, in a column that is named or worded as a label.

    Values alone cannot distinguish a copy from a perfect predictor, such as the port of the only attacked service.
    """
    if not _LABEL_NAME_PATTERN.search(name):
        normal_hashes = [hash_text(label) for label in DEFAULT_NORMAL_LABELS]
        if not (has_text(cells) and np.isin(compute_text_hashes(cells[y == 0]), normal_hashes).all()):
            return False
    values = cells.view(np.uint64)
    return not np.isin(np.unique(values[y == 0]), values[y != 0]).any()


def _compute_leak_accuracy(
    value_indices: AnyArray, nearest_indices: AnyArray, train_y: AnyArray, test_y: AnyArray
) -> float | None:
    """Return the test accuracy of the majority class at the nearest training value, or None if it is no leak."""
    class_count = int(train_y.max()) + 1
    votes = np.bincount(
        value_indices * class_count + train_y, minlength=(value_indices.max() + 1) * class_count
    ).reshape(-1, class_count)
    error_rate = (votes.argmax(axis=1)[nearest_indices] != test_y).mean()
    majority_error_rate = 1 - np.bincount(test_y).max() / len(test_y)
    is_leak = 1 - error_rate >= MIN_LEAK_ACCURACY and error_rate < MAX_LEAK_ERROR_RATIO * majority_error_rate
    return float(1 - error_rate) if is_leak else None


def find_leaking_columns(rows: LabeledRows) -> tuple[LeakingColumn, ...]:
    """Return the leaking columns, most accurate first. Scoring uses held-out rows, so a unique ID is no leak."""
    if len(rows) < MIN_LEAK_CHECK_ROWS:
        return ()
    sample_indices = np.random.default_rng(0).choice(len(rows), min(len(rows), MAX_SAMPLE_ROWS), replace=False)
    train_rows, test_rows = rows.select_rows(sample_indices[::2]), rows.select_rows(sample_indices[1::2])
    leaking_columns = []
    for index, name in enumerate(rows.schema.feature_names):
        values, value_indices = np.unique(train_rows.x[:, index].astype(np.float64), return_inverse=True)
        nearest_indices = np.searchsorted((values[1:] + values[:-1]) / 2, test_rows.x[:, index])
        if accuracy := _compute_leak_accuracy(value_indices, nearest_indices, train_rows.y, test_rows.y):
            leaking_columns.append(LeakingColumn(name, accuracy))
        elif accuracy := _compute_leak_accuracy(value_indices, nearest_indices, train_rows.y > 0, test_rows.y > 0):
            leaking_columns.append(LeakingColumn(name, accuracy, "attack"))
    return tuple(sorted(leaking_columns, key=lambda column: -column.accuracy))
