"""Reading of a capture or a table as row batches."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from edge_agent.detection.column_mapper import ColumnMapper
from edge_agent.row_batch import RowBatch
from edge_agent.sensor.capture.file_format import is_capture_file
from models.errors import DataError
from models.schema import Schema
from wire.errors import WireError

if TYPE_CHECKING:
    from edge_agent.sensor.extractor import FeatureBlock

STDIN_PATH = Path("-")


def is_capture_input(path: Path) -> bool:
    return path == STDIN_PATH or is_capture_file(path)


def expand_capture_directories(paths: Sequence[Path]) -> list[Path]:
    """Replace each directory that contains captures, at any depth, with those captures in sorted order."""
    expanded_paths: list[Path] = []
    for path in paths:
        files = sorted(item for item in path.rglob("*") if item.is_file()) if path.is_dir() else []
        captures = list(filter(is_capture_file, files))
        if 0 < len(captures) < len(files):
            print(f"{path}: files skipped as not captures: {len(files) - len(captures):,}", file=sys.stderr)
        expanded_paths += captures or [path]
    return expanded_paths


def read_capture_blocks(path: Path, include_exact_fields: bool = False) -> Iterator[FeatureBlock]:
    """Yield the blocks of a capture, and then print its counts of unparsed packets to stderr."""
    from edge_agent.sensor.extractor import read_capture

    unparsed_counts: Counter[str] = Counter()
    for block in read_capture(sys.stdin.buffer if path == STDIN_PATH else path, include_exact_fields):
        unparsed_counts += block.unparsed_counts
        yield block
    if unparsed_counts:
        reasons = ", ".join(f"{reason} {count:,}" for reason, count in unparsed_counts.most_common())
        print(f"{path}: packets not fully parsed: {reasons}", file=sys.stderr)


def read_capture_batches(path: Path, schema: Schema) -> Iterator[RowBatch]:
    from edge_agent.sensor.extractor import FEATURE_NAMES

    try:
        ColumnMapper(schema).get_layout(FEATURE_NAMES)
    except WireError as error:
        raise DataError(f"{path} is a capture, and {error}. Use a model trained on the sensor's fields.") from None
    for block in read_capture_blocks(path):
        yield RowBatch(FEATURE_NAMES, block.features, block.packets, block.annotations)


def read_row_batches(path: Path, schema: Schema) -> Iterator[RowBatch]:
    if is_capture_input(path):
        return read_capture_batches(path, schema)
    from models.tables import stream_chunks

    return (RowBatch.from_values(schema.feature_names, chunk.x, 0) for chunk in stream_chunks([path], schema))
