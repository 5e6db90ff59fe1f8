import json
import shlex
import signal

import numpy as np
import pytest
from click.testing import CliRunner
from scipy import stats

from tests.support.command import read_until, run_command, run_failing_command, start_command, write_csv
from tools.commands.federation import federate
from tools.commands.studies import sweep as sweep_command
from tools.traffic.synthetic_rows import generate_rows

pytestmark = pytest.mark.slow

SMALL_RUN_OPTIONS = ("--agents", 2, "--gateways", 1, "--rounds", 1, "--epochs", 1)


@pytest.fixture
def table_path(tmp_path):
    return write_csv(tmp_path / "rows.csv", generate_rows(600, seed=0))


def invoke_sweep(table_path, *options):
    """Return sweep.json and the result of a sweep in this process."""
    arguments = map(str, [table_path, *options, "--out", table_path.parent])
    result = CliRunner().invoke(sweep_command, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads((table_path.parent / "sweep.json").read_text()), result


def test_sweep_aggregates_federate_runs_and_times_both_topologies(tmp_path, table_path):
    options = (table_path, "--agents", 2, "--gateways", 2, "--rounds", 2, "--epochs", 1, "--out", tmp_path)
    output = run_command("sweep", *options, "--seeds", "3-4")
    sweep = json.loads((tmp_path / "sweep.json").read_text())
    assert [(run["seed"], run["in_process"]) for run in sweep["runs"]] == [(3, False), (4, True)]
    final_rounds = [run["rounds"][-1] for run in sweep["runs"]]
    assert final_rounds[0]["cid"] != final_rounds[1]["cid"]

    scores = [final_round["test"]["macro_f1"] for final_round in final_rounds]
    statistics = sweep["table"][-1]["macro_f1"]
    expected = np.mean(scores), np.std(scores, ddof=1), stats.t.ppf(0.975, 1) * stats.sem(scores)
    assert (statistics["mean"], statistics["deviation"], statistics["margin"]) == pytest.approx(expected)
    cell = f"{100 * statistics['mean']:.2f} ± {100 * statistics['margin']:.2f}"
    assert cell in output and cell in (tmp_path / "sweep.html").read_text().replace("\xa0", " ")
    flat, hierarchy = sweep["timings"]
    assert (flat["gateways"], hierarchy["gateways"]) == (1, 2)
    assert flat["median"] != hierarchy["median"] == final_rounds[0]["seconds"]

    run_report = json.loads((tmp_path / sweep["runs"][0]["directory"] / "report.json").read_text())
    arguments = [*shlex.split(run_report["origin"]["command"])[2:], "--in-process", "--no-baselines"]
    CliRunner().invoke(federate, [*arguments, "--out", str(tmp_path)], catch_exceptions=False)
    federate_report = json.loads((tmp_path / "report.json").read_text())
    assert federate_report["rounds"][-1]["cid"] == final_rounds[0]["cid"]
    assert federate_report["rounds"][-1]["install_seconds"] is None
    assert sweep["runs"][0]["curves"] == federate_report["curves"]
    assert sweep["runs"][0]["unseen"]["accuracy"] == federate_report["unseen"]["accuracy"]
    unseen_accuracy = np.mean([run["unseen"]["accuracy"] for run in sweep["runs"]])
    assert sweep["table"][-1]["unseen_accuracy"]["mean"] == pytest.approx(unseen_accuracy)
    assert f"{100 * unseen_accuracy:.2f} ± " in output


def test_grid_varies_the_data_and_the_plan_and_reports_poisoning(table_path):
    options = "--vary", "attackers=0,1", "--vary", "classes=none,2", "--attack", "noise", "--seeds", 5
    sweep, result = invoke_sweep(table_path, *SMALL_RUN_OPTIONS, *options)
    expected_options = [{"attackers": count, "classes": classes} for count in "01" for classes in ("none", "2")]
    assert [row["options"] for row in sweep["table"]] == expected_options
    assert [bool(run["plan"]["attack"]) for run in sweep["runs"]] == [False, False, True, True]
    digests = [run["data_sha256"] for run in sweep["runs"]]
    assert digests[0] == digests[2] != digests[1] == digests[3]
    assert "--vary attackers=0,1 --vary classes=none,2" in sweep["origin"]["command"]
    for text in (result.stdout, (table_path.parent / "sweep.html").read_text()):
        assert "Poisoned runs: noise (attacking agents: 1, Byzantine gateways: 0), with attackers=1" in text
        assert "one seed (5), so there is no confidence interval" in text


def test_round_one_is_not_timed_and_a_model_that_always_says_normal_is_reported(tmp_path):
    (tmp_path / "rows.csv").write_text("size,label\n" + "5,Normal\n" * 300 + "5,Scan\n" * 30)
    sweep, result = invoke_sweep(tmp_path / "rows.csv", "--agents", 2, "--gateways", 2, "--rounds", 1, "--seeds", 0)
    assert sweep["timings"] == [] and "Nothing is timed" in result.stderr
    for text in (result.stdout, (tmp_path / "sweep.html").read_text()):
        assert "the model detects no attack in the test split, with agents=2 (1 of 1 seeds)" in text
        assert "Every test row duplicates a training row" in text


def test_interrupted_sweep_resumes_without_repeating_finished_runs(tmp_path, table_path):
    options = (*SMALL_RUN_OPTIONS, "--no-timing")
    stored_reports = {}
    for signal_number in (signal.SIGKILL, signal.SIGINT):
        with start_command("sweep", table_path, *options, "--seeds", "0-999", "--out", tmp_path) as process:
            output = read_until(process, f"seed={len(stored_reports)}:")
            process.send_signal(signal_number)
            assert "Traceback" not in process.stdout.read()
        assert output.count("(reused)") == len(stored_reports)
        previous_reports = stored_reports
        stored_reports = {path: path.read_bytes() for path in tmp_path.glob("sweep-runs/*/report.json")}
        assert stored_reports.items() > previous_reports.items()
    assert not (tmp_path / "sweep.json").exists()

    sweep, result = invoke_sweep(table_path, *options, "--seeds", f"0-{len(stored_reports)}")
    assert result.stderr.count("(reused)") == len(stored_reports) == len(sweep["runs"]) - 1
    assert all(path.read_bytes() == content for path, content in stored_reports.items())


def test_too_many_agents_are_rejected_before_the_first_run(tmp_path, table_path):
    assert "Lower --agents" in run_failing_command(
        "sweep", table_path, "--agents", "2,5000", "--rounds", 100_000, cwd=tmp_path
    )
    assert not (tmp_path / "sweep").exists()
