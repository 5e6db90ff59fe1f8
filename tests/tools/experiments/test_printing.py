import json

import pytest
from click.testing import CliRunner

from models.recipe import Recipe
from tools.commands.federation import federate
from tools.experiments.printing import print_plan_warnings
from tools.federation.experiment import ExperimentPlan

OPTIONS = ["--in-process", "--no-baselines", "--rounds", "1", "--gateways", "1", "--agents", "2"]


@pytest.mark.parametrize(("agents", "gateways", "expected"), [(4, 2, True), (9, 3, False)])
def test_median_of_two_updates_is_reported(capsys, agents, gateways, expected):
    print_plan_warnings([ExperimentPlan(agents, gateways, recipe=Recipe(merge="median"))])
    assert ("equals the mean" in "".join(capsys.readouterr())) == expected


def test_summary_reports_poisoning_and_no_detections_on_a_separate_test_set(tmp_path):
    (tmp_path / "train.csv").write_text("size,label\n" + "5,Normal\n" * 300 + "9,Scan\n" * 30)
    (tmp_path / "test.csv").write_text("size,label\n" + "5,Normal\n" * 4 + "5,Worm\n" * 3)
    arguments = [tmp_path / "train.csv", "--test", tmp_path / "test.csv", "--out", tmp_path / "run", *OPTIONS]
    result = CliRunner().invoke(
        federate, [*map(str, arguments), "--attack", "noise", "--attackers", "1"], catch_exceptions=False
    )
    score = json.loads((tmp_path / "run" / "report.json").read_text())["test"]
    assert (score["rows"], score["per_class"]["Worm"]["rows"], score["detection_rate"]) == (7, 3, 0)
    for text in (result.stdout, (tmp_path / "run" / "report.html").read_text()):
        assert "detects no attack" in text and "Poisoned run: noise" in text
        assert "Every test row duplicates a training row" in text
    assert "selected with --test" in (tmp_path / "run" / "report.html").read_text()
