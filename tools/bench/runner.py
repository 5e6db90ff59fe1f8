"""Runs benchmarks by name and prints their measurements.

A benchmark is a module in `BENCHMARK_MODULES` with `run_benchmark(data_paths) -> list[BenchmarkComparison]`.
"""

import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec
from rich import box
from rich.console import Console
from rich.table import Column, Table

from models.errors import DataError
from tools.bench.harness.measurement import BenchmarkComparison, Measurement
from tools.errors import RunError
from tools.report.machine_info import MachineInfo, get_machine_info

# Each is imported on demand, since the peers' libraries are slow to import.
BENCHMARK_MODULES = {
    name: f"tools.bench.{name}"
    for name in (
        *("train", "federate", "overhead", "mqtt", "extract", "detect", "ndpi"),
        *("table", "memory", "start", "scale"),
    )
}


class BenchmarkReport(msgspec.Struct, frozen=True, kw_only=True):
    version: int = 1
    machine: MachineInfo
    benchmarks: dict[str, list[BenchmarkComparison]]


def run_benchmarks(names: Sequence[str], as_json: bool, data_paths: Sequence[Path]) -> None:
    """Run the benchmarks `names`, or all if it is empty. Raises RunError for any failures after printing the rest."""
    for name in names:
        if name not in BENCHMARK_MODULES:
            raise DataError(f'There is no benchmark "{name}". Choose from: {", ".join(BENCHMARK_MODULES)}.')
    results, errors = {}, []
    for name in dict.fromkeys(names or BENCHMARK_MODULES):
        print(f"Measuring {name}...", file=sys.stderr)
        try:
            results[name] = importlib.import_module(BENCHMARK_MODULES[name]).run_benchmark(data_paths)
        except (DataError, RunError) as error:
            errors.append(f"{name} was not measured. {error}")
    report = BenchmarkReport(machine=get_machine_info(), benchmarks=results)
    if as_json:
        print(msgspec.json.encode(report).decode())
    elif results:
        _print_table(report)
    if errors:
        raise RunError("\n".join(errors))


def _print_table(report: BenchmarkReport) -> None:
    value_columns = (Column(header, justify="right", overflow="fold") for header in ("Ours", "Peer", "Ratio"))
    table = Table("Case", "Unit", *value_columns, box=box.SIMPLE_HEAD, show_edge=False)
    notes = []
    for name, comparisons in report.benchmarks.items():
        for comparison in comparisons:
            case = f"{name}: {comparison.case}"
            table.add_row(
                case,
                comparison.unit,
                _format_cell(comparison.ours),
                _format_cell(comparison.peer),
                f"{comparison.ratio:.{1 if comparison.ratio >= 1 else 2}f}x",
            )
            notes.append(f"{case}. Peer: {comparison.peer.name}. {comparison.method}")
    notes.append("Medians, with the range of the samples relative to the median. Above 1x, Block-HFL is better.")
    notes.append(f"Machine: {report.machine}")
    Console(markup=False, highlight=False, emoji=False).print(table, "", *notes, sep="\n")


def _format_cell(measurement: Measurement) -> str:
    median = f"{measurement.median:,.0f}" if measurement.median >= 100 else f"{measurement.median:.3g}"
    return f"{median} ({measurement.spread:.0%})"
