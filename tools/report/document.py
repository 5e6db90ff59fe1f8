"""A report's content, independent of its output format. All text is plain, and each format escapes it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from tools.report.intervals import SummaryStatistics

type CellValue = str | float | SummaryStatistics | None
type SeriesValues = Sequence[float | None]

# A printed figure stays on one page with its caption, which limits its size.
MAX_CHARTS_PER_FIGURE = 4
MAX_SERIES = 8


@dataclass(frozen=True)
class Column:
    """A table column. Its numbers are multiplied by `scale`, which gives the unit in `heading`."""

    heading: str
    decimals: int = 0
    scale: float = 1

    @classmethod
    def for_score(cls, name: str) -> Column:
        """Return a column that shows fractions in percent, the unit of every score."""
        return cls(f"{name} (%)", 2, 100)

    def format_cell(self, value: CellValue) -> str:
        match value:
            case None:
                return "n/a"
            case str():
                return value
            case SummaryStatistics(mean=mean, margin=margin):
                return self.format_cell(mean) + ("" if margin is None else f" ± {self.format_cell(margin)}")
            case _:
                return f"{value * self.scale:z,.{self.decimals}f}"


@dataclass(frozen=True)
class DataTable:
    name: str  # of the exported files
    caption: str
    columns: Sequence[Column]
    rows: Sequence[Sequence[CellValue]]
    key_count: int = 1  # the number of leading columns that identify a row
    # The last column of a "text" table holds sentences. A "matrix" has vertical headings.
    layout: Literal["numbers", "text", "matrix"] = "numbers"

    def format_rows(self) -> list[list[str]]:
        return [
            [column.format_cell(value) for column, value in zip(self.columns, row, strict=True)] for row in self.rows
        ]


@dataclass(frozen=True)
class Series:
    """`low` and `high`, if given, bound an interval around each value."""

    name: str
    values: SeriesValues
    low: SeriesValues = ()
    high: SeriesValues = ()

    @property
    def has_value(self) -> bool:
        return any(value is not None for value in self.values)

    @classmethod
    def from_statistics(cls, name: str, summaries: Collection[SummaryStatistics | None]) -> Series:
        low, high = ([summary.compute_bound(sign) if summary else None for summary in summaries] for sign in (-1, 1))
        return cls(name, [summary.mean if summary else None for summary in summaries], low, high)


@dataclass(frozen=True)
class CategoryAxis:
    """Evenly spaced values of an option. Lines join the points only if the values are ordered."""

    label: str
    names: Sequence[str]
    is_ordered: bool


@dataclass(frozen=True)
class LineChart:
    """Values by round from 1, by category, or at the sample points of a curve in `tools.report.curves`."""

    name: str  # of the exported files
    y_axis: Column
    series: Sequence[Series]
    x_axis: Literal["round", "false-alarm-rate", "recall"] | CategoryAxis = "round"
    from_zero: bool = False

    @property
    def description(self) -> str:
        x_label = self.x_axis.label if isinstance(self.x_axis, CategoryAxis) else self.x_axis.replace("-", " ")
        return f"{self.y_axis.heading} by {x_label}"


@dataclass(frozen=True)
class GridChart:
    """Row counts, drawn as circles whose area is the count, or as shaded percentages of each row's total."""

    name: str  # of the exported files
    style: Literal["circles", "shares"]
    row_label: str
    row_names: Sequence[str]
    column_label: str
    column_names: Sequence[str]
    counts: Sequence[Sequence[int]]

    @property
    def description(self) -> str:
        return f"Rows by {self.row_label.lower()} and {self.column_label.lower()}"


type Chart = LineChart | GridChart


@dataclass(frozen=True)
class ChartFigure:
    caption: str
    charts: Sequence[Chart]


@dataclass(frozen=True)
class Paragraph:
    text: str
    is_warning: bool = False


type Block = Paragraph | DataTable | ChartFigure


@dataclass(frozen=True)
class Section:
    heading: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Document:
    title: str
    subtitle: str
    warnings: Sequence[str]
    sections: Sequence[Section]
    headline: Sequence[tuple[str, str]] = ()  # the names and values of the main results

    def list_tables(self) -> list[DataTable]:
        return [block for section in self.sections for block in section.blocks if isinstance(block, DataTable)]

    def list_charts(self) -> list[Chart]:
        figures = (block for section in self.sections for block in section.blocks if isinstance(block, ChartFigure))
        return [chart for figure in figures for chart in figure.charts]


def build_figures(caption: str, *charts: LineChart) -> list[ChartFigure]:
    """Return a figure of the `charts` that have a value, or no figure if none has."""
    assert len(charts) <= MAX_CHARTS_PER_FIGURE
    drawable_charts = [chart for chart in charts if any(series.has_value for series in chart.series)]
    return [ChartFigure(caption, drawable_charts)] if drawable_charts else []
