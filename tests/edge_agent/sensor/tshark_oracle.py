"""Compares the extractor's fields with tshark's."""

import subprocess

import numpy as np

from edge_agent.sensor.extractor import read_capture
from edge_agent.sensor.fields import TSHARK_FEATURES
from models.schema import encode_text
from tests.support.environment import require_program

TSHARK_OPTIONS = ["-n", "-o", "tcp.desegment_tcp_streams:FALSE", "-T", "fields", "-E", "occurrence=f"]


def run_tshark(path, field_names, *options):
    fields = [argument for name in field_names for argument in ("-e", name)]
    result = subprocess.run(
        [require_program("tshark"), "-r", path, *TSHARK_OPTIONS, *options, *fields],
        capture_output=True,
        text=True,
        check=True,
    )
    return [line.split("\t") for line in result.stdout.split("\n")[:-1]]


def _parse_cell(name, cell):
    if name == "dns.qry.name":
        return float(bool(cell))
    cell = {"True": "1", "False": "0", "": "0"}.get(cell, cell)
    return float(int(cell, 16) if cell.startswith("0x") or name == "icmp.unused" else cell)


def compare_with_tshark(path, *options):
    """Return the packet count, and the mismatches in exact or float32 values by frame number."""
    tshark_rows = run_tshark(path, [feature.name for feature in TSHARK_FEATURES], *options)
    blocks = list(read_capture(path, include_exact_fields=True))
    assert sum(map(len, blocks)) == len(tshark_rows)
    mismatches, first_row = {}, 0
    for block in blocks:
        columns = zip(*tshark_rows[first_row : first_row + len(block)], strict=True)
        for column, ((name, kind), cells) in enumerate(
            zip(((feature.name, feature.kind) for feature in TSHARK_FEATURES), columns, strict=True)
        ):
            if name in block.exact_fields.texts:
                actual = [block.exact_fields.texts[name].get(row, "") for row in range(len(block))]
                expected = cells
            else:
                actual = block.exact_fields.numbers[:, column].tolist()
                numbers = {cell: _parse_cell(name, cell) for cell in set(cells)}
                expected = [numbers[cell] for cell in cells]
            values = {cell: encode_text(cell) if kind == "text" else _parse_cell(name, cell) for cell in set(cells)}
            is_mismatch = block.features[:, column] != np.array([values[cell] for cell in cells], np.float32)
            is_mismatch |= np.array(actual, object) != np.array(expected, object)
            for row in np.flatnonzero(is_mismatch).tolist():
                mismatches.setdefault(first_row + row + 1, {})[name] = (actual[row], cells[row])
        first_row += len(block)
    return len(tshark_rows), mismatches
