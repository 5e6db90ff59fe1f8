"""Import of captures and tables into an agent's label store."""

import hashlib
import secrets
import time
from collections.abc import Sequence
from pathlib import Path

from edge_agent.labeling.label import Label
from edge_agent.labeling.labeler import Labeler
from edge_agent.packet_filter import PacketFilter
from edge_agent.row_batch import RowBatch
from tools.files.readers import STDIN_PATH, read_row_batches
from wire.messages.alerts import format_timestamp


def import_file(
    labeler: Labeler, path: Path, class_name: str, packet_filter: PacketFilter, is_baseline: bool
) -> list[Label]:
    """Label the rows of `path` that match `packet_filter` as `class_name`, and return the new labels."""
    class_name = labeler.resolve_class_name(class_name)
    rows = ((class_name, packet_filter.select_rows(batch)) for batch in read_row_batches(path, labeler.schema))
    subject = f"standard input at {format_timestamp(time.time_ns())}" if path == STDIN_PATH else path.resolve()
    hint = "Check the file and the filters."
    return labeler.add_sampled_labels(f"{subject}{packet_filter}", rows, is_baseline, hint, _compute_digest(path))


def import_table(labeler: Labeler, path: Path, label_column: str | None, normal_classes: Sequence[str]) -> list[Label]:
    """Label the rows of `path` with their classes in `label_column`, and return the new labels."""
    from models.tables import stream_chunks

    schema = labeler.schema
    rows = (
        (class_name, RowBatch.from_values(schema.feature_names, chunk.x[chunk.y == class_index], 0))
        for chunk in stream_chunks([path], schema, label_column, with_labels=True, normal_labels=normal_classes)
        for class_index, class_name in enumerate(schema.classes)
    )
    hint = "Give a table with labelled rows."
    return labeler.add_sampled_labels(str(path.resolve()), rows, False, hint, _compute_digest(path), keep_flagged=True)


def _compute_digest(path: Path) -> str:
    """Return the SHA-256 of a regular file. Any other input gets a random value, so that it replaces no label."""
    if path == STDIN_PATH or not path.is_file():
        return secrets.token_hex()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
