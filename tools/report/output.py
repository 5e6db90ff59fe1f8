"""Writes a report as JSON and HTML, and exports a stored report's figures and tables."""

from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from tools.errors import RunError
from tools.report.attack_document import build_attack_document
from tools.report.attack_report import AttackStudyReport
from tools.report.chart_worker import SvgImages, render_svg_charts
from tools.report.document import Document
from tools.report.html import render_html
from tools.report.run_document import build_run_document
from tools.report.run_report import RunReport, write_json
from tools.report.sweep_document import build_sweep_document
from tools.report.sweep_report import SweepReport
from wire.storage.atomic_file import write_atomically

type Report = RunReport | SweepReport | AttackStudyReport

_FILE_STEMS: dict[type[Report], str] = {RunReport: "report", SweepReport: "sweep", AttackStudyReport: "attacks"}


def list_entry_names(report_type: type[Report]) -> tuple[str, str, str]:
    """Return the names of a report's JSON file, HTML file and export directory."""
    stem = _FILE_STEMS[report_type]
    return f"{stem}.json", f"{stem}.html", f"{stem}-export"


def build_document(report: Report) -> Document:
    match report:
        case RunReport():
            return build_run_document(report)
        case SweepReport():
            return build_sweep_document(report)
        case AttackStudyReport():
            return build_attack_document(report)


def write_report(report: Report, directory: Path, wait_for_images: Callable[[], SvgImages] | None = None) -> Document:
    """Write the JSON and HTML files of `report` in `directory`, and return the HTML file's content.

    Without `wait_for_images`, the charts are drawn in this process.
    """
    json_name, html_name, _ = list_entry_names(type(report))
    write_json(directory / json_name, report)
    document = build_document(report)
    images = wait_for_images() if wait_for_images else render_svg_charts(document.list_charts())
    write_atomically(directory / html_name, render_html(document, images))
    return document


def load_reports(path: Path) -> Iterator[tuple[Report, Path]]:
    """Yield each report in the directory `path`, or the one in the JSON file `path`, with its directory.

    Raises RunError if there is none, or if one is invalid.
    """
    directory = path if path.is_dir() else path.parent
    types_by_path = {directory / list_entry_names(report_type)[0]: report_type for report_type in _FILE_STEMS}
    if not (json_paths := [entry for entry in types_by_path if path in (entry, directory) and entry.is_file()]):
        names = ", ".join(entry.name for entry in types_by_path)
        raise RunError(f"{path} is or has none of {names}. Give the --out directory of federate, sweep or attacks.")
    for json_path in json_paths:
        try:
            report = msgspec.json.decode(json_path.read_bytes(), type=types_by_path[json_path])
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise RunError(f"{json_path} is not a valid report: {error}. Run the experiment again.") from error
        yield report, directory
