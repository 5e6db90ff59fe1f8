"""The captures, tables and rows that the benchmarks use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np

from edge_agent.sensor.capture.file_format import is_capture_file
from edge_agent.sensor.extractor import read_capture
from models.arrays import AnyArray
from models.rows import LabeledRows
from models.tables import known_formats, load_dataset
from tools import traffic
from tools.traffic.synthetic_rows import generate_rows

GENERATED_ROWS = 32_768
CAPTURE_PACKET_COUNT = 100_000
SMALL_CAPTURE_PACKET_COUNT = 2_000
LARGE_CAPTURE_COPY_COUNT = 15
_SEGMENT_SECONDS = 60

CaptureFactory = Callable[[int], traffic.Capture]


@dataclass(frozen=True)
class CaptureFile:
    name: str
    path: Path
    packet_count: int


def _generate_flood(seed: int) -> traffic.Capture:
    return traffic.attack("spoofed_syn_flood", seconds=_SEGMENT_SECONDS, seed=seed)


def _generate_benign_traffic(seed: int) -> traffic.Capture:
    return traffic.site(seed, _SEGMENT_SECONDS)


def _generate_mixed_traffic(seed: int) -> traffic.Capture:
    attack = list(traffic.BASIC_ATTACKS)[seed % len(traffic.BASIC_ATTACKS)]
    return _generate_benign_traffic(seed).merged(traffic.attack(attack, seconds=_SEGMENT_SECONDS, seed=seed))


def _write_capture(
    name: str, factory: CaptureFactory, packet_count: int, directory: Path, copy_count: int = 1
) -> CaptureFile:
    """Write `packet_count` packets from consecutive seeds, `copy_count` times with increasing timestamps."""
    segments, remaining_count = [], packet_count
    for seed in count():
        segments.append(traffic.Capture(factory(seed).frames[:remaining_count]))
        if not (remaining_count := remaining_count - len(segments[-1])):
            break
    path = directory / f"{name}.pcap"
    with path.open("wb") as file:
        file.write(segments[0].encode_header())
        for index, segment in enumerate(segments * copy_count):
            file.write(segment.encode_records(traffic.DEFAULT_EPOCH_SECONDS + index * _SEGMENT_SECONDS))
    return CaptureFile(name, path, packet_count * copy_count)


def load_capture_files(data_paths: Sequence[Path]) -> list[CaptureFile]:
    return [
        CaptureFile(path.name, path.absolute(), sum(map(len, read_capture(path))))
        for path in data_paths
        if is_capture_file(path)
    ]


def generate_scenario_captures(directory: Path) -> list[CaptureFile]:
    factories = {
        "flood": _generate_flood,
        "benign traffic": _generate_benign_traffic,
        "sites under attack": _generate_mixed_traffic,
    }
    return [
        _write_capture(f"generated {kind}", factory, CAPTURE_PACKET_COUNT, directory)
        for kind, factory in factories.items()
    ]


def generate_small_and_large_captures(directory: Path) -> list[CaptureFile]:
    """Return two captures with the traffic of the last scenario."""
    return [
        _write_capture("a small generated capture", _generate_mixed_traffic, SMALL_CAPTURE_PACKET_COUNT, directory),
        _write_capture(
            "a large generated capture",
            _generate_mixed_traffic,
            CAPTURE_PACKET_COUNT,
            directory,
            LARGE_CAPTURE_COPY_COUNT,
        ),
    ]


def generate_single_packet_capture(directory: Path) -> CaptureFile:
    return _write_capture("one packet", _generate_flood, 1, directory)


def _format_cells(values: AnyArray) -> list[str]:
    """Format `values` as pandas formats floats, with at most float32 precision."""
    unique_values, inverse_indices = np.unique(values, return_inverse=True)
    formatted_values = np.array([np.format_float_positional(value, trim="0") for value in unique_values], object)
    return list(formatted_values[inverse_indices])


def write_csv_table(rows: LabeledRows, row_count: int, path: Path) -> None:
    """Write `row_count` rows, cycling through `rows`, with all of Edge-IIoTset's columns, used or not."""
    row_indices = range(len(rows))
    columns = {name: ["0.0"] * len(rows) for name in known_formats.EDGE_IIOTSET_COLUMNS} | {
        "frame.time": [f"2021 12:00:{index % 60:02}.{index * 7919:09}" for index in row_indices],
        "ip.src_host": [f"192.168.0.{index % 200 + 1}" for index in row_indices],
        "ip.dst_host": [f"192.168.1.{index % 7 + 1}" for index in row_indices],
        **dict(zip(rows.schema.feature_names, map(_format_cells, rows.x.T), strict=True)),
        "Attack_label": [str(int(is_attack)) for is_attack in np.take(rows.schema.is_attack, rows.y)],
        known_formats.EXTRACTED_LABEL_COLUMN: [rows.schema.classes[class_index] for class_index in rows.y],
    }
    lines = [",".join(cells) + "\n" for cells in zip(*columns.values(), strict=True)]
    with path.open("w", encoding="utf-8") as file:
        file.write(",".join(columns) + "\n")
        for start in range(0, row_count, len(lines)):
            file.writelines(lines[: row_count - start])


def load_benchmark_rows(data_paths: Sequence[Path]) -> tuple[LabeledRows, str]:
    """Return the rows of `data_paths`, or generated rows if it is empty, and a description of their source."""
    if not data_paths:
        return generate_rows(GENERATED_ROWS, seed=0), "generated rows"
    return load_dataset(data_paths).rows, f"rows of {', '.join(path.name for path in data_paths)}"
