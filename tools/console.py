"""Terminal output: progress on standard error, and tables on standard output."""

import textwrap
from collections.abc import Sequence
from contextlib import AbstractContextManager

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

from models.metrics import ClassificationMetrics
from wire.service import shutdown

_HEADING_COLUMNS = 16

# Markup is disabled, because names come from users' files.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def create_progress_bar() -> AbstractContextManager[Progress]:
    """Return a progress bar, which restores the terminal's cursor at a shutdown too."""
    columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
    return shutdown.close_on_exit(Progress(*columns, console=console, transient=True, disable=not console.is_terminal))


def format_percent(fraction: float | None) -> str:
    return "n/a" if fraction is None else f"{fraction:.2%}"


def format_score_summary(score: ClassificationMetrics) -> str:
    detection_rate, false_alarm_rate = format_percent(score.detection_rate), format_percent(score.false_alarm_rate)
    return (
        f"{score.rows:,} rows: accuracy {format_percent(score.accuracy)}, macro-F1 {format_percent(score.macro_f1)}, "
        f"attacks detected {detection_rate}, false alarms {false_alarm_rate}"
    )


def print_score(score: ClassificationMetrics) -> None:
    table = Table("Class", *(Column(name, justify="right") for name in ("Rows", "Precision", "Recall", "F1")), box=None)
    for name, class_metrics in score.per_class.items():
        scores = (class_metrics.precision, class_metrics.recall, class_metrics.f1) if class_metrics.rows else ()
        table.add_row(name, f"{class_metrics.rows:,}", *map(format_percent, scores))
    stdout_console = Console(markup=False, highlight=False, emoji=False)
    stdout_console.print(format_score_summary(score), soft_wrap=True)
    stdout_console.print(table)


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    columns = (Column(textwrap.fill(heading, _HEADING_COLUMNS), justify="right") for heading in headings)
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    # A fixed width, so that a narrow terminal does not truncate values.
    Console(markup=False, highlight=False, emoji=False, width=1000).print(table)
