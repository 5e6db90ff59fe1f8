"""Draws a report's charts, in this process or in one that imports Matplotlib while a federation runs."""

import importlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection

from tools.processes import forkserver
from tools.report.document import Chart, Document

type SvgImages = dict[str, bytes]  # by chart name


def render_svg_charts(charts: list[Chart]) -> SvgImages:
    if not charts:
        return {}
    from tools.report import drawing  # Matplotlib is slow to import.

    with drawing.use_chart_style():
        return {chart.name: drawing.render_chart(chart, "svg") for chart in charts}


@contextmanager
def start_chart_worker() -> Iterator[Callable[[Document], Callable[[], SvgImages]]]:
    """Yield a function that submits one document's charts, and returns a function that waits for their images.

    The caller must have started the forkserver.
    """
    reader, writer = forkserver.CONTEXT.Pipe(duplex=False)
    worker = forkserver.run_in_worker("the charts", partial(_receive_and_render_charts, reader))
    # Sending blocks if the worker has died, so it is on a thread, which closing `reader` releases.
    with writer, ThreadPoolExecutor(1) as executor, reader, worker as wait_for_images:

        def submit_charts(document: Document) -> Callable[[], SvgImages]:
            executor.submit(writer.send, document.list_charts())
            return wait_for_images

        yield submit_charts


def _receive_and_render_charts(reader: Connection) -> SvgImages:
    importlib.import_module("tools.report.drawing")
    try:
        charts = reader.recv()
    except EOFError:  # The command was killed.
        raise SystemExit from None
    return render_svg_charts(charts)
