"""Draws a chart with Matplotlib, as SVG or PDF. No other module imports Matplotlib."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import matplotlib.style
import numpy as np
from matplotlib import font_manager
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator
from matplotlib.transforms import Bbox

from models.arrays import AnyArray
from tools.report import curves
from tools.report.document import MAX_SERIES, CategoryAxis, Chart, GridChart, LineChart, Series, SeriesValues

_STYLE = {
    "font.size": 8,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "text.parse_math": False,  # A name with two dollar signs is not a formula.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-9, 9),
    "axes.axisbelow": True,
    "grid.color": "#dddddd",
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.1,
    "lines.markersize": 4,
    "lines.markeredgewidth": 0.8,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "legend.handlelength": 3.4,
    "legend.columnspacing": 1.2,
    "svg.fonttype": "none",
    "svg.hashsalt": "blockhfl",  # The default is random, and the same report should give the same bytes.
    "pdf.fonttype": 42,  # Publishers reject the default, Type 3.
}
_METADATA: dict[str, dict[str, None]] = {
    "svg": dict.fromkeys(("Creator", "Date", "Format", "Type")),
    "pdf": {"CreationDate": None},
}
# Each series has its own colour, marker and dashes. The colours are Paul Tol's, for colour-blind readers.
_COLOURS = ("#004488", "#cc3311", "#228833", "#aa3377", "#997700", "#0099bb", "#222222", "#ee7733")
_MARKERS = "os^DvPX*"
_DASHES = ((), (4, 1.5), (1, 1.2), (5, 1.2, 1, 1.2), (8, 2), (4, 1, 1, 1, 1, 1), (2, 3), (7, 1.2, 2.5, 1.2))
_MAX_ROUND_MARKERS = 12
_MAX_CURVE_MARKERS = 5
_MAX_LABEL_LINES = 3
_MIN_PERCENT_RANGE = 0.05  # A narrower axis would need tick labels with more decimals than the tables have.
_MAX_CATEGORY_TICKS = 16
# Lengths of text, in characters.
_LEGEND_COLUMNS = 58
_LEGEND_HANDLE_COLUMNS = 10
_X_AXIS_COLUMNS = 36
_LABEL_COLUMNS = 44
_TICK_LABEL_COLUMNS = 28

# In inches, relative to the lower left corner of the axes. The box is one column of a two-column paper.
_AXES_SIZE = (2.5, 1.65)
_CHART_BOX = Bbox([[-0.78, -0.42], [2.64, 1.73]])
_GRID_CELL_SIZES = {"circles": (0.24, 0.17), "shares": (0.34, 0.24)}
_DPI = 72  # That of SVG and PDF, so text has the same size when it is measured and when it is saved.
_MAX_MARKER_AREA = 150  # square points


@contextmanager
def use_chart_style() -> Iterator[None]:
    """Apply the charts' style in place of the user's matplotlibrc. `render_chart` requires it."""
    with matplotlib.style.context(["default", _STYLE]):
        yield


def render_chart(chart: Chart, file_format: Literal["svg", "pdf"]) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        # An SVG viewer takes the character from another font. For PDF, the caller reports it once.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure, bounding_box = draw_chart(chart)
        figure.savefig(buffer, format=file_format, bbox_inches=bounding_box, metadata=_METADATA[file_format])
    return buffer.getvalue()


def find_missing_characters(text: str) -> str:
    """Return the distinct characters of `text` that the charts' font lacks."""
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    return "".join(sorted(set(filter(str.isprintable, text)) - set(map(chr, font.get_charmap()))))


def draw_chart(chart: Chart) -> tuple[Figure, Bbox]:
    """Return a figure that the axes fill, and the box in inches that also contains the labels and the legend."""
    axes = _draw_grid(chart) if isinstance(chart, GridChart) else _draw_lines(chart)
    figure = axes.get_figure(root=True)
    assert figure
    # Measuring the ticks costs as much as drawing them, so only those with names from the user are measured.
    has_names = isinstance(chart, GridChart) or isinstance(chart.x_axis, CategoryAxis)
    boxes = [] if isinstance(chart, GridChart) else [_CHART_BOX]
    if artist := axes if has_names else axes.get_legend():
        display_box = artist.get_tightbbox()
        assert display_box
        boxes.append(display_box.transformed(figure.dpi_scale_trans.inverted()).padded(0.04))
    return figure, Bbox.union(boxes)


def _create_axes(width: float, height: float) -> Axes:
    return Figure((width, height), dpi=_DPI).add_axes((0, 0, 1, 1))


def _draw_lines(chart: LineChart) -> Axes:
    axes = _create_axes(*_AXES_SIZE)
    x = _set_x_axis(axes, chart, max(len(series.values) for series in chart.series))
    if len(chart.series) > MAX_SERIES:
        legend_entries = _draw_quartiles(axes, chart, x, [series for series in chart.series if series.has_value])
    else:
        # The index includes empty series, so that a series has the same style in every chart.
        legend_entries = [
            (_draw_series(axes, chart, x, series, index), series.name)
            for index, series in enumerate(chart.series)
            if series.has_value
        ]
    _set_y_axis(axes, chart)
    if labels := [_wrap_label(name) for _, name in legend_entries if name]:
        longest_line = max(len(line) for label in labels for line in label.splitlines())
        handles = [handle for handle, name in legend_entries if name]
        # The legend is under the x-axis label, whose position depends on the names of the categories.
        label_box = axes.xaxis.get_tightbbox() if isinstance(chart.x_axis, CategoryAxis) else None
        top = label_box.y0 / _DPI if label_box else _CHART_BOX.y0
        anchor = (np.mean(_CHART_BOX.intervalx) / _AXES_SIZE[0], top / _AXES_SIZE[1])
        row_count = math.ceil(len(labels) / max(1, _LEGEND_COLUMNS // (longest_line + _LEGEND_HANDLE_COLUMNS)))
        column_count = math.ceil(len(labels) / row_count)
        axes.legend(handles, labels, loc="upper center", bbox_to_anchor=anchor, ncols=column_count, borderaxespad=0)
    return axes


def _set_x_axis(axes: Axes, chart: LineChart, point_count: int) -> AnyArray:
    """Format the x-axis, and return the x-coordinates of a series' values."""
    match chart.x_axis:
        case "round":
            axes.set(xlabel="Round", xlim=(0.5 - point_count / 50, 0.5 + point_count * 1.02))
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
            return np.arange(1, point_count + 1)
        case "recall":
            axes.set(xlabel="Attacks detected, or recall (%)", xlim=(0, 100))
            return np.multiply(curves.RECALLS, 100)
        case "false-alarm-rate":
            # Logarithmic above 0.01%, since a detector is useful only at low rates.
            axes.set_xscale("symlog", linthresh=0.01, linscale=0.5)
            axes.set(xlabel="False alarms (%, logarithmic)", xlim=(0, 100))
            axes.set_xticks([0, 0.01, 0.1, 1, 10, 100], ["0", "0.01", "0.1", "1", "10", "100"])
            axes.xaxis.set_minor_locator(NullLocator())
            return np.multiply(curves.FALSE_ALARM_RATES, 100)
        case CategoryAxis(label, names):
            step = math.ceil(len(names) / _MAX_CATEGORY_TICKS)
            labels = [_shorten_label(name) for name in names[::step]]
            is_crowded = (max(map(len, labels)) + 1) * len(labels) > _X_AXIS_COLUMNS
            rotation: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
            axes.set_xticks(range(0, len(names), step), labels, **rotation)
            axes.set(xlabel=label, xlim=(-0.5, len(names) - 0.5))
            return np.arange(len(names))


def _set_y_axis(axes: Axes, chart: LineChart) -> None:
    # A confidence interval can extend past the values that a metric can take.
    low, high = axes.get_ylim()
    low, high = 0 if chart.from_zero else max(low, 0), max(high, 0) * (1.05 if chart.from_zero else 1)
    if chart.y_axis.heading.endswith("(%)"):
        high = min(max(high, low + _MIN_PERCENT_RANGE), 100)
        low = min(low, high - _MIN_PERCENT_RANGE)
    axes.set(ylabel=chart.y_axis.heading, ylim=(low, high))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.grid(axis="y")


def _scale_values(chart: LineChart, values: SeriesValues) -> AnyArray:
    return np.array(values, np.float64) * chart.y_axis.scale


def _draw_series(axes: Axes, chart: LineChart, x: AnyArray, series: Series, index: int) -> Artist:
    no_values = [None] * len(series.values)
    columns = [_scale_values(chart, values or no_values) for values in (series.values, series.low, series.high)]
    # An agent has no value in a round for which it was not selected.
    x, y, low, high = (column[np.isfinite(columns[0])] for column in (x[: len(series.values)], *columns))
    series_count, colour = len(chart.series), _COLOURS[index]
    line_style: Any = (0, _DASHES[index]) if index else "-"
    marker_step = math.ceil(len(x) / (_MAX_ROUND_MARKERS if chart.x_axis == "round" else _MAX_CURVE_MARKERS))
    if isinstance(chart.x_axis, CategoryAxis):
        line_style, marker_step = line_style if chart.x_axis.is_ordered else "none", 1
    marker_indices = (index * marker_step // series_count, marker_step)
    has_intervals = bool(np.isfinite(low).any())
    if isinstance(chart.x_axis, CategoryAxis) or (chart.x_axis == "round" and has_intervals):
        x = x + (index - (series_count - 1) / 2) * 0.09  # Offset, so that the intervals do not hide each other.
    if has_intervals:
        # Bars, since overlapping bands cannot be told apart in greyscale.
        errors = y - low, high - y
        axes.errorbar(x, y, errors, fmt="none", ecolor=colour, elinewidth=0.5, capsize=1.5, errorevery=marker_indices)
    (line,) = axes.plot(
        x,
        y,
        color=colour,
        linestyle=line_style,
        marker=_MARKERS[index],
        markerfacecolor="none" if index % 2 else colour,
        markevery=marker_indices,
        clip_on=False,
    )
    return line


def _draw_quartiles(axes: Axes, chart: LineChart, x: AnyArray, all_series: list[Series]) -> list[tuple[Artist, str]]:
    table = np.array([_scale_values(chart, series.values) for series in all_series])
    has_value = np.isfinite(table).any(axis=0)
    x = x[has_value]
    minimum, lower, median, upper, maximum = np.nanpercentile(table[:, has_value], range(0, 101, 25), axis=0)
    if len(x) == 1:
        x = x + np.array([-0.1, 0.1])  # A band needs a width.
    return [
        (axes.fill_between(x, minimum, maximum, color="#dbe6f1", linewidth=0), f"Range of {len(all_series):,}"),
        (axes.fill_between(x, lower, upper, color="#96b4d4", linewidth=0), "Middle half"),
        (axes.plot(x, np.broadcast_to(median, x.shape), color=_COLOURS[0], clip_on=False)[0], "Median"),
    ]


def _draw_grid(chart: GridChart) -> Axes:
    counts = np.array(chart.counts)
    (row_count, column_count), (cell_width, cell_height) = counts.shape, _GRID_CELL_SIZES[chart.style]
    if chart.style == "shares":
        cell_width = min(cell_width, 4.8 / column_count)
    axes = _create_axes(max(1.5, column_count * cell_width), max(1.0, row_count * cell_height))
    rows, columns = np.nonzero(counts)
    if chart.style == "circles":
        area_per_row = _MAX_MARKER_AREA / counts.max()
        circles = axes.scatter(columns, rows, counts[rows, columns] * area_per_row, _COLOURS[0], linewidths=0.6)
        sizes = [size for exponent in range(3) if (size := int(float(f"{counts.max():.1g}")) // 10**exponent)]
        axes.legend(
            [axes.scatter([], [], size * area_per_row, circles.get_facecolor(), linewidths=0.6) for size in sizes],
            [f"{size:,}" for size in sizes],
            title="Rows",
            loc="upper left",
            bbox_to_anchor=(1, 1),
            handlelength=2,
            labelspacing=1.1,
        )
        axes.grid()
    else:
        shares = 100 * counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        axes.pcolormesh(range(column_count), range(row_count), shares, cmap="Blues", vmin=0, vmax=100)
        for row, column in zip(rows, columns, strict=True):
            share = shares[row, column]
            text = f"{share:.1f}" if share >= 0.05 else "<0.1"
            colour = "white" if share > 60 else "black"
            axes.text(column, row, text, color=colour, fontsize=min(7, 20 * cell_width), ha="center", va="center")
    axes.set_xticks(range(column_count), _shorten_labels(chart.column_names), rotation=40, ha="right")
    axes.set_yticks(range(row_count), _shorten_labels(chart.row_names))
    axes.tick_params(labelsize=7)
    axes.tick_params("x", labelrotation_mode="anchor")
    axes.set(xlabel=chart.column_label, ylabel=chart.row_label)
    axes.set(xlim=(-0.5, column_count - 0.5), ylim=(row_count - 0.5, -0.5))
    return axes


def _replace_unprintable(text: str) -> str:
    """XML cannot represent most control characters."""
    return "".join(character if character.isprintable() else " " for character in text)


def _wrap_label(label: str) -> str:
    lines = textwrap.wrap(_replace_unprintable(label), _LABEL_COLUMNS, max_lines=_MAX_LABEL_LINES, placeholder="…")
    return "\n".join(lines) or " "


def _shorten_label(label: str) -> str:
    """Remove the middle of a long `label`, since similar names differ at one end."""
    half = _TICK_LABEL_COLUMNS // 2
    return _replace_unprintable(label if len(label) <= _TICK_LABEL_COLUMNS else f"{label[: half - 1]}…{label[-half:]}")


def _shorten_labels(labels: Sequence[str]) -> list[str]:
    return list(map(_shorten_label, labels))
