"""`blockhfl report`, on the reports that release 0.1.0 wrote."""

import csv
import json
import shutil
import subprocess

import pytest

from tests.compatibility.fixtures import RELEASE_DIRECTORY, invoke_command, read_json
from tests.support.environment import require_program
from tools.errors import RunError


def read_csv_rows(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


@pytest.mark.slow
def test_run_is_exported_and_left_unchanged(tmp_path):
    for name in ("report.json", "report.html"):
        shutil.copy(RELEASE_DIRECTORY / "run" / name, tmp_path)
    assert "15 charts (SVG, PDF)" in invoke_command("report", tmp_path)
    assert (tmp_path / "report.html").read_bytes() == (RELEASE_DIRECTORY / "run/report.html").read_bytes()
    export_directory = tmp_path / "report-export"
    stems = {
        suffix: {path.stem for path in export_directory.glob(f"*.{suffix}")} for suffix in ("svg", "pdf", "csv", "tex")
    }
    assert stems["svg"] == stems["pdf"] >= {"confusion", "accuracy-by-round", "shards"}
    assert stems["csv"] == stems["tex"] >= {"confusion", "scores", "classes", "rounds"}
    expected = read_json("run/report.json")["test"]
    federation = read_csv_rows(export_directory / "scores.csv")[0]
    assert float(federation["Macro-F1 (%)"]) == pytest.approx(100 * expected["macro_f1"])
    confusion = [list(row.values())[1:] for row in read_csv_rows(export_directory / "confusion.csv")]
    assert [list(map(int, row)) for row in confusion] == expected["confusion"]
    pdf_path = export_directory / "accuracy-by-round.pdf"
    assert "Worst agent" in subprocess.check_output([require_program("pdftotext"), pdf_path, "-"], text=True)
    assert b"/Type3" not in pdf_path.read_bytes()


@pytest.mark.slow
def test_sweep_and_attack_study_are_exported_to_another_directory(tmp_path):
    invoke_command("report", RELEASE_DIRECTORY / "experiments", "--out", tmp_path)
    (result,) = read_csv_rows(tmp_path / "sweep-export" / "results.csv")
    expected = read_json("experiments/sweep.json")["table"][-1]["test_accuracy"]["mean"]
    assert (result["Agents"], float(result["Accuracy (%)"])) == ("2", pytest.approx(100 * expected))
    assert not (tmp_path / "sweep-export" / "timing.csv").exists()  # That sweep timed only round 1.
    assert len(read_csv_rows(tmp_path / "attacks-export" / "accuracy.csv")) == 11


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "none of report.json"),
        ("", "not a valid report"),
        ('{"test": 1}', "not a valid report"),
        (json.dumps(read_json("run/report.json") | {"rounds": []}), "inconsistent"),
    ],
    ids=["missing", "empty", "other schema", "no rounds"],
)
def test_missing_or_damaged_report_is_rejected(tmp_path, content, message):
    if content is not None:
        (tmp_path / "report.json").write_text(content)
    with pytest.raises(RunError, match=message):
        invoke_command("report", tmp_path)
    assert not (tmp_path / "report-export").exists()
