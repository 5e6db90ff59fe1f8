from xml.etree import ElementTree

import matplotlib
import pytest

from tools.report import curves, drawing
from tools.report.chart_worker import render_svg_charts
from tools.report.document import MAX_SERIES, CategoryAxis, Column, GridChart, LineChart, Series

NAMES = ["_hidden", r"$\frac{a$ 5%", "<script>&", "=1+1", "攻击"]
LONG_NAMES = [f"{'W' * 30} {'M' * 100} {index}" for index in range(MAX_SERIES)]
SCORE = Column.for_score("Accuracy, unseen rows")


def build_series(names, value_count=3, value=0.99995):
    return [Series(name, [value - index / 1e5] * value_count) for index, name in enumerate(names)]


def list_svg_texts(chart):
    (svg,) = render_svg_charts([chart]).values()
    return [element.text for element in ElementTree.fromstring(svg).iterfind(".//{*}text")]


@pytest.mark.parametrize(
    "chart",
    [
        LineChart("legend", SCORE, build_series([*NAMES, "bell\a"])),
        LineChart("ticks", SCORE, build_series([""], len(NAMES)), CategoryAxis("Option", NAMES, False)),
        GridChart("grid", "shares", "True", NAMES, "Predicted", ["bell\a"], [[1]] * len(NAMES)),
    ],
    ids=lambda chart: chart.name,
)
def test_names_stay_text_in_svg_whatever_the_users_settings(chart):
    with matplotlib.rc_context({"text.usetex": True}):
        assert set(NAMES) <= set(list_svg_texts(chart))


def test_series_differ_in_marker_and_line_style():
    with drawing.use_chart_style():
        figure, _ = drawing.draw_chart(LineChart("chart", SCORE, build_series("abcdefgh")))
    (svg,) = render_svg_charts([LineChart("chart", SCORE, build_series("abcdefgh"))]).values()
    assert len({line.get_marker() for line in figure.axes[0].lines}) == MAX_SERIES
    styles = [element.get("style", "") for element in ElementTree.fromstring(svg).iterfind(".//{*}path")]
    dashes = {field for style in styles for field in style.split("; ") if field.startswith("stroke-dasharray")}
    assert len(dashes) == MAX_SERIES - 1  # The first line is solid.


def test_many_series_are_drawn_as_quartiles():
    assert {"Range of 9", "Median"} <= set(list_svg_texts(LineChart("chart", SCORE, build_series("abcdefghi", 1))))


@pytest.mark.parametrize(
    "chart",
    [
        LineChart("narrow-range", SCORE, build_series(LONG_NAMES, 1000)),
        LineChart("gas", Column("Gas"), build_series([""], value=950_000), from_zero=True),
        LineChart("roc", SCORE, build_series("ab", len(curves.FALSE_ALARM_RATES)), "false-alarm-rate"),
        LineChart("categories", SCORE, build_series("ab", MAX_SERIES), CategoryAxis("Option", LONG_NAMES, False)),
        GridChart("shards", "circles", "Agent", LONG_NAMES, "Class", LONG_NAMES[:1], [[5_000]] * MAX_SERIES),
    ],
    ids=lambda chart: chart.name,
)
def test_saved_area_contains_every_label_and_the_legend(chart):
    with drawing.use_chart_style():
        figure, saved_box = drawing.draw_chart(chart)
        content_box = figure.get_tightbbox()
    assert (saved_box.min <= content_box.min).all() and (content_box.max <= saved_box.max).all()


def test_missing_characters_are_found():
    with drawing.use_chart_style():
        assert drawing.find_missing_characters("Négatif ± 攻\n") == "攻"
