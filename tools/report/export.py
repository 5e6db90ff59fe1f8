"""`blockhfl report`: exports a stored report's figures as SVG and PDF, and its tables as CSV and LaTeX."""

from pathlib import Path

from tools.console import console
from tools.errors import RunError
from tools.report import drawing, output, table_formats
from tools.report.chart_worker import render_svg_charts
from tools.report.document import Document
from tools.report.html import render_html
from wire.storage.atomic_file import write_atomically


def export_reports(path: Path, output_directory: Path | None) -> None:
    """Export each report at `path` to a subdirectory of `output_directory`, by default the report's own directory."""
    for report, directory in output.load_reports(path):
        json_name, html_name, export_name = output.list_entry_names(type(report))
        try:
            document = output.build_document(report)
            files = _encode_files(document, html_name)
        except (LookupError, ValueError) as error:
            # The schema does not relate the lengths of a report's lists, which only an edit can make inconsistent.
            raise RunError(f"{directory / json_name} is inconsistent: {error}. Run the experiment again.") from error
        export_directory = (output_directory or directory) / export_name
        for name, content in files.items():
            write_atomically(export_directory / name, content)
        chart_count, table_count = len(document.list_charts()), len(document.list_tables())
        print(f"{export_directory}: {chart_count} charts (SVG, PDF), {table_count} tables (CSV, LaTeX) and {html_name}")


def _encode_files(document: Document, html_name: str) -> dict[str, bytes]:
    svg_by_name = render_svg_charts(document.list_charts())
    files = {html_name: render_html(document, svg_by_name)} | {f"{name}.svg": svg for name, svg in svg_by_name.items()}
    with drawing.use_chart_style():
        files |= {f"{chart.name}.pdf": drawing.render_chart(chart, "pdf") for chart in document.list_charts()}
        missing_characters = drawing.find_missing_characters(b"".join(svg_by_name.values()).decode())
    if missing_characters:
        console.print(
            f"The PDF files' font lacks these characters, so use the SVG files: {missing_characters}", style="yellow"
        )
    for table in document.list_tables():
        files[f"{table.name}.csv"] = table_formats.encode_csv(table)
        files[f"{table.name}.tex"] = table_formats.encode_latex(table)
    return files
