"""Conversion of captures to tables. Numba and Arrow are imported only when a capture is read."""

import gzip
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from edge_agent.sensor.capture.file_format import is_capture_file
from models.arrays import AnyArray
from models.errors import DataError
from tools.files.pipeline import map_in_background
from tools.files.readers import read_capture_blocks
from wire.messages.packets import format_address
from wire.service.shutdown import temporary_directory

if TYPE_CHECKING:
    from edge_agent.sensor.extractor import FeatureBlock

_OUTPUT_SUFFIXES = (".csv", ".csv.gz", ".parquet")
_MAX_HEADER_BYTES = 1 << 16
# All other numeric columns are integers of at most 63 bits, which are written twice as fast as floats.
_FLOAT_COLUMNS = ("udp.time_delta", "http.content_length")


def _format_addresses(addresses: AnyArray, formatter: Callable[[bytes], str]) -> Any:
    """Return `addresses` as a string array, formatting each distinct one once. An all-zero address is null."""
    import pyarrow as pa

    buffer = pa.py_buffer(np.ascontiguousarray(addresses))
    encoded = pa.Array.from_buffers(pa.binary(addresses.shape[1]), len(addresses), [None, buffer]).dictionary_encode()
    texts = [formatter(address) if any(address) else None for address in encoded.dictionary.to_pylist()]
    return pa.array(texts, pa.string()).take(encoded.indices)


def _build_record_batch(block: FeatureBlock, labels: dict[str, str]) -> Any:
    import pyarrow as pa

    from edge_agent.sensor.extractor import FEATURE_NAMES
    from models.tables import cells, known_formats

    assert block.exact_fields is not None
    packets = block.packets
    metadata_columns = (
        pa.array(packets["time"], pa.timestamp("ns", "UTC")),
        _format_addresses(packets["source"], format_address),
        packets["source_port"],
        _format_addresses(packets["destination"], format_address),
        packets["destination_port"],
        _format_addresses(packets["source_mac"], lambda mac: mac[:6].hex(":")),
    )
    columns = dict(zip(known_formats.PACKET_METADATA_COLUMNS, metadata_columns, strict=True))
    exact_count = block.exact_fields.numbers.shape[1]
    for name, numbers in zip(
        FEATURE_NAMES, (*block.exact_fields.numbers.T, *block.features[:, exact_count:].T), strict=True
    ):
        columns[name] = numbers.astype(np.float64 if name in _FLOAT_COLUMNS else np.int64)
    for name, texts in block.exact_fields.texts.items():
        escaped = {text: cells.escape_text(text) for text in set(texts.values())}
        column = np.full(len(block), None)
        column[list(texts)] = [escaped[text] for text in texts.values()]
        columns[name] = pa.array(column, pa.string())
    columns.update({name: pa.repeat(label, len(block)) for name, label in labels.items()})
    return pa.record_batch(columns)


@contextmanager
def _open_table_writer(path: Path, schema: Any) -> Iterator[Any]:
    import pyarrow as pa
    from pyarrow import csv, parquet

    suffix = path.suffix.lower()
    # Delta encoding is faster and smaller than dictionary encoding for these columns.
    integer_encodings = {field.name: "DELTA_BINARY_PACKED" for field in schema if field.type == pa.int64()}
    dictionary_columns = [name for name in schema.names if name not in integer_encodings]
    with (
        gzip.open(path, "wb", compresslevel=3) if suffix == ".gz" else path.open("wb") as file,
        parquet.ParquetWriter(file, schema, use_dictionary=dictionary_columns, column_encoding=integer_encodings)
        if suffix == ".parquet"
        else csv.CSVWriter(file, schema) as writer,
    ):
        yield writer


def _is_extracted_table(path: Path) -> bool:
    """Return whether the first columns of `path` are those that `extract_to_table` writes."""
    import pyarrow as pa
    from pyarrow import parquet

    from models.tables.known_formats import PACKET_METADATA_COLUMNS

    try:
        if path.suffix.lower() == ".parquet":
            column_names = parquet.read_schema(path).names
        else:
            with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
                column_names = file.readline(_MAX_HEADER_BYTES).decode().replace('"', "").split(",")
    except OSError, EOFError, ValueError, zlib.error, pa.ArrowException:
        return False
    return tuple(column_names[: len(PACKET_METADATA_COLUMNS)]) == PACKET_METADATA_COLUMNS


def extract_to_table(
    capture_paths: Sequence[Path], label: str | None, output_path: Path, label_column: str | None = None
) -> int:
    """Write the features of `capture_paths` to `output_path`, and return the row count.

    Each capture starts with empty flow state. Raises DataError for invalid input, leaving `output_path` unchanged.
    """
    from edge_agent.sensor.extractor import FeatureExtractor, FrameBatch
    from models.tables import known_formats
    from models.tables.column_selection import MAX_NAME_CHARACTERS
    from models.tables.labels import normalize_label

    if not output_path.name.lower().endswith(_OUTPUT_SUFFIXES):
        raise DataError(f"Cannot infer a format from {output_path}. End its name in {', '.join(_OUTPUT_SUFFIXES)}.")
    if not output_path.parent.is_dir() or output_path.is_dir() or is_capture_file(output_path):
        raise DataError(f"Cannot write {output_path}. Name a table file in an existing directory.")
    if output_path.is_file() and output_path.stat().st_size and not _is_extracted_table(output_path):
        raise DataError(f"{output_path} is not an extracted table. Name another file, or remove it first.")
    if label is not None and not (normalize_label(label) and len(label) <= MAX_NAME_CHARACTERS and label.isprintable()):
        raise DataError(f"A class needs a name of 1 to {MAX_NAME_CHARACTERS} printable characters, such as Normal.")
    labels = {} if label is None else {label_column or known_formats.EXTRACTED_LABEL_COLUMN: label}
    empty_frames = FrameBatch(np.empty(0, np.uint8), *np.empty((5, 0), np.int64))
    empty_block = FeatureExtractor(include_exact_fields=True).extract_block(empty_frames)
    with temporary_directory(parent=output_path.parent, prefix=".") as directory:
        temporary_path = Path(directory, output_path.name)
        blocks = (block for path in capture_paths for block in read_capture_blocks(path, include_exact_fields=True))
        batches = (_build_record_batch(block, labels) for block in blocks)
        with _open_table_writer(temporary_path, _build_record_batch(empty_block, labels).schema) as writer:
            row_count = sum(len(batch) for batch, _ in map_in_background(batches, writer.write_batch))
        temporary_path.replace(output_path)
    return row_count


def split_class_suffix(argument: Path) -> tuple[Path, str | None]:
    """Split `CAPTURE=CLASS` into (path, class). An existing path is not split, even if it contains `=`."""
    text = str(argument)
    separator_indices = [] if argument.exists() else [index for index, character in enumerate(text) if character == "="]
    for index in reversed(separator_indices):
        if (path := Path(text[:index])).is_file():
            # The table reader splits `TABLE=CLASS` itself.
            return (path, text[index + 1 :]) if is_capture_file(path) else (argument, None)
    if is_capture_file(argument):
        raise DataError(f"{argument} is a capture, which has no labels. Give its class, as in {argument}=Normal.")
    return argument, None


@contextmanager
def convert_to_tables(input_paths: Sequence[Path], label_column: str | None = None) -> Iterator[list[Path]]:
    """Yield table paths, converting each `CAPTURE=CLASS` to a temporary table with its class in `label_column`."""
    labelled_paths = [split_class_suffix(argument) for argument in input_paths]
    with temporary_directory() as directory:
        tables = []
        for index, (path, label) in enumerate(labelled_paths):
            table = path
            if label is not None:
                table = Path(directory, str(index), f"{path.name}.parquet")
                table.parent.mkdir()
                extract_to_table([path], label, table, label_column)
            tables.append(table)
        yield tables
