"""Prints the reports to A4 with Chromium, and reads the pages back with Poppler."""

import csv
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from tests.compatibility.fixtures import invoke_command
from tests.support.chromium import launch_chromium
from tests.support.environment import require_program
from tools.report import output, sweep_report
from tools.report.sweep_report import SweepReport, SweepRun, SweepTiming

pytestmark = pytest.mark.slow

# The 15 classes of Edge-IIoTset, with test row counts of the order of the whole data set's.
TEST_ROWS_BY_CLASS = {
    "Normal": 136_000,
    "DDoS_UDP": 12_100,
    "DDoS_ICMP": 6_800,
    "SQL_injection": 5_000,
    "DDoS_TCP": 5_000,
    "Vulnerability_scanner": 5_000,
    "Password": 4_900,
    "DDoS_HTTP": 4_800,
    "Uploading": 3_600,
    "Backdoor": 2_400,
    "Port_Scanning": 1_900,
    "XSS": 1_500,
    "Ransomware": 960,
    "Fingerprinting": 85,
    "MITM": 36,
}
# 210 mm less two margins of 15 mm, in CSS pixels.
PRINTED_WIDTH = 680

FIND_CLIPPED_TABLES_SCRIPT = """() => [...document.querySelectorAll("table")]
    .filter(table => table.getBoundingClientRect().right > table.parentElement.getBoundingClientRect().right + 1
        || table.getBoundingClientRect().right > innerWidth + 1
        || [...table.querySelectorAll("th, td")].some(cell => cell.scrollWidth > cell.clientWidth + 1))
    .map(table => table.rows[0].innerText)"""
LIST_ROWS_SCRIPT = """() => [...document.querySelectorAll("tbody tr")]
    .filter(row => row.checkVisibility()).map(row => row.textContent)"""
# A table's caption is above its first row, and a figure's is below its charts.
LIST_CAPTIONS_SCRIPT = """() => [...document.querySelectorAll("figure")].map(figure => [
    figure.querySelector("figcaption").textContent,
    [...figure.querySelectorAll("img")].map(image => image.alt),
    figure.querySelector("tbody tr")?.textContent ?? ""])"""


@pytest.fixture(scope="module")
def run_report(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("run"), np.random.default_rng(0)
    with (directory / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerow(["size", "gap", "label"])
        for index, name in enumerate(TEST_ROWS_BY_CLASS):
            csv.writer(file).writerows([2 ** (index + rng.normal(0, 0.4)), rng.random(), name] for _ in range(100))
    invoke_command("federate", directory / "rows.csv", "--in-process", "--rounds", 3, "--out", directory)
    ((report, _),) = output.load_reports(directory)
    scales = [[TEST_ROWS_BY_CLASS[name] // 10] for name in report.data.classes]
    return structs.replace(
        report, test=structs.replace(report.test, confusion=np.multiply(report.test.confusion, scales).tolist())
    )


def build_sweep_report(run_report):
    """Return a sweep over 3 agent counts. Each seed has the run's rounds in another order, so intervals are wide."""
    runs = [
        SweepRun.from_report(
            structs.replace(
                run_report,
                plan=replace(run_report.plan, agents=agent_count, seed=seed),
                rounds=[
                    structs.replace(run_report.rounds[(index + seed * agent_count // 4) % 3], round=index + 1)
                    for index in range(3)
                ],
            ),
            {},
            "",
        )
        for agent_count in (4, 8, 16)
        for seed in range(3)
    ]
    table = [row for group in sweep_report.group_by_configuration(runs) for row in sweep_report.build_table_rows(group)]
    timings = [SweepTiming.from_run(structs.replace(run, gateways=count)) for run in runs[::3] for count in (1, 3)]
    common_fields = {name: getattr(run_report, name) for name in ("origin", "plan", "data")}
    return SweepReport(**common_fields, seeds=(0, 1, 2), table=table, timings=timings, runs=runs)


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


def remove_whitespace(text):
    return "".join(text.split())


def print_to_a4(browser, html_path):
    """Return the page with its print layout, and the text of each printed page without whitespace."""
    page = browser.new_page(viewport={"width": PRINTED_WIDTH, "height": 1000})
    page.goto(html_path.as_uri())
    page.emulate_media(media="print")
    pdf_path = html_path.with_suffix(".pdf")
    page.pdf(path=pdf_path, format="A4", margin=dict.fromkeys(("left", "right", "top", "bottom"), "15mm"))
    text = subprocess.check_output([require_program("pdftotext"), "-raw", pdf_path, "-"], text=True)
    return page, list(map(remove_whitespace, text.split("\f")))


def assert_tables_are_whole(page, page_texts):
    assert page.evaluate(FIND_CLIPPED_TABLES_SCRIPT) == []
    rows = page.evaluate(LIST_ROWS_SCRIPT)
    assert len(rows) > 20
    assert [row for row in rows if not any(remove_whitespace(row) in text for text in page_texts)] == []


@pytest.mark.parametrize("name", ["report", "sweep"])
def test_printed_tables_are_whole_and_captions_stay_with_their_figures(browser, run_report, tmp_path, name):
    if name == "report":
        document = output.write_report(run_report, tmp_path)
    else:
        document = output.write_report(build_sweep_report(run_report), tmp_path)
    page, page_texts = print_to_a4(browser, tmp_path / f"{name}.html")
    assert_tables_are_whole(page, page_texts)

    labels = {
        chart.description: chart.y_axis.heading if hasattr(chart, "y_axis") else chart.column_label
        for chart in document.list_charts()
    }
    counts = {"Table": 0, "Figure": 0}
    for caption, descriptions, first_row in page.evaluate(LIST_CAPTIONS_SCRIPT):
        kind = "Figure" if descriptions else "Table"
        counts[kind] += 1
        (page_text,) = (text for text in page_texts if remove_whitespace(f"{kind}{counts[kind]}.{caption}") in text)
        for content in (first_row, *map(labels.get, descriptions)):
            assert remove_whitespace(content) in page_text, caption
    assert min(counts.values()) >= 5
