"""Renders a document as one HTML file with no script. Names come from users' files, so all text is escaped."""

import base64
from collections.abc import Mapping

import jinja2

from tools.report.document import ChartFigure, DataTable, Document
from tools.report.table_layout import split_table

# A table with more rows starts collapsed, and is printed only if it has been opened.
_MAX_EXPANDED_ROWS = 300
# A table with more rows may continue on the next printed page.
_MAX_UNBROKEN_ROWS = 20


def render_html(document: Document, svg_by_name: Mapping[str, bytes]) -> bytes:
    """Return the page of `document`. `svg_by_name` holds the image of each of its charts."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tools.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.tests.update(
        table=lambda block: isinstance(block, DataTable), figure=lambda block: isinstance(block, ChartFigure)
    )
    page = environment.get_template("report.html").render(
        document=document,
        images={name: base64.b64encode(svg).decode() for name, svg in svg_by_name.items()},
        split_table=split_table,
        max_expanded_rows=_MAX_EXPANDED_ROWS,
        max_unbroken_rows=_MAX_UNBROKEN_ROWS,
    )
    return page.encode()
