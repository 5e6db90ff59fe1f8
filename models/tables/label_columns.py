"""Selection and reading of a table's label column, which may have a binary label column beside it."""

from collections.abc import Sequence

import numpy as np

from models.arrays import AnyArray, IntArray
from models.tables.labels import LABEL_COLUMNS, NORMAL_CLASS, is_normal_label, normalize_label
from models.tables.reader import TableBatch, TableReader

_BINARY_LABEL_COLUMNS = ("label", "attack_label", "attack")
_ATTACK_TYPE_COLUMNS = ("attack", "type")  # of the NetFlow data sets and TON_IoT
_BLANK_LABELS = ("", "-", "(empty)")


def find_label_column(table: TableReader, column_name: str | None) -> str:
    """Return the normalized `column_name`, or the default label column. Raises DataError if there is none."""
    default_name = next((name for name in LABEL_COLUMNS if name in table.column_indices), "Attack_type")
    return table.require_column(
        column_name or default_name, "Give the table's class as TABLE=CLASS, or name the label column with --label"
    )


def find_attack_type_column(tables: Sequence[TableReader], normal_labels: Sequence[str]) -> str | None:
    """Return the column that names the classes of a 0/1 `label` column, or None.

    Reads up to the first batch in which `label` is 0. The column must have a normal label in exactly those rows.
    """
    if is_normal_label("0", normal_labels) or any(find_label_column(table, None) != "label" for table in tables):
        return None
    names = [name for name in _ATTACK_TYPE_COLUMNS if all(name in table.column_indices for table in tables)]
    for table in tables if names else ():
        for batch in table.read_batches([], ["label", *names]):
            texts, inverse_indices = batch.dictionary_encode("label")
            keys = np.array([normalize_label(text) for text in texts])
            if not set(keys) <= {"", "0", "1"}:
                return None
            if (is_zero := (keys == "0")[inverse_indices]).any():
                return next(
                    (name for name in names if (_mask_normal_rows(batch, name, normal_labels) == is_zero).all()), None
                )
    return None


def list_label_columns(table: TableReader, label_column: str) -> list[str]:
    """Return the columns that `read_labels` reads: `label_column`, then a binary label column if there is one."""
    binary_columns = [name for name in _BINARY_LABEL_COLUMNS if name != label_column and name in table.column_indices]
    return [label_column, *binary_columns[:1]]


def read_labels(batch: TableBatch, label_column: str) -> tuple[list[str], IntArray]:
    """Return labels and each row's index into them. A blank label is Normal where the binary label is normal."""
    texts, inverse_indices = batch.dictionary_encode(label_column)
    is_blank = np.array([normalize_label(text) in _BLANK_LABELS for text in texts])
    _, *binary_columns = list_label_columns(batch.table, label_column)
    if not (binary_columns and is_blank.any()):
        return texts, inverse_indices
    is_normal = is_blank[inverse_indices] & _mask_normal_rows(batch, binary_columns[0], ("0",))
    used_indices, row_indices = np.unique(np.where(is_normal, len(texts), inverse_indices), return_inverse=True)
    texts.append(NORMAL_CLASS)
    return [texts[index] for index in used_indices], row_indices.astype(np.int32)


def _mask_normal_rows(batch: TableBatch, column: str, normal_labels: Sequence[str]) -> AnyArray:
    texts, inverse_indices = batch.dictionary_encode(column)
    return np.array([is_normal_label(text, normal_labels) for text in texts]).take(inverse_indices)
