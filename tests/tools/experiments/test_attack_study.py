import json
import re

import pytest
from click.testing import CliRunner

from tests.support.command import write_csv
from tools.commands.studies import attacks
from tools.traffic.synthetic_rows import generate_rows

pytestmark = pytest.mark.slow

OPTIONS = ("--agents", 4, "--gateways", 1, "--attackers", 1, "--liars", 0, "--seeds", 0)


def invoke_attacks(table_path, *options):
    arguments = map(str, [table_path, *OPTIONS, *options, "--out", table_path.parent])
    result = CliRunner().invoke(attacks, arguments, catch_exceptions=False)
    return json.loads((table_path.parent / "attacks.json").read_text()), result


def test_paper_preset_has_a_defended_and_an_undefended_column_with_unseen_rows(tmp_path):
    table_path = write_csv(tmp_path / "rows.csv", generate_rows(1000, seed=0))
    study, result = invoke_attacks(table_path, "--preset", "paper", "--rounds", 2, "--alpha", 100)
    defended, plain = (
        next(case for case in study[key][1:] if case["plan"]["attack"]["name"] == "scale")
        for key in ("defended", "plain")
    )
    assert (defended["plan"]["recipe"]["clip"], plain["plan"]["recipe"]["clip"]) == (12, None)
    assert defended["scores"][0]["accuracy"] > plain["scores"][0]["accuracy"] + 0.1
    cells = [f"{100 * case[key][0]['accuracy']:.2f}" for case in (defended, plain) for key in ("scores", "unseen")]
    assert ["scale", "1", "0", *cells] in map(str.split, result.stdout.splitlines())
    assert re.search(r"Defended \(%\).* Undefended \(%\)", result.stdout)
    assert "both columns" not in result.stderr


def test_model_that_always_says_normal_and_identical_columns_are_reported(tmp_path):
    (tmp_path / "rows.csv").write_text("size,label\n" + "5,Normal\n" * 300 + "5,Scan\n" * 30)
    study, result = invoke_attacks(tmp_path / "rows.csv", "--rounds", 1, "--no-defence", "--merge", "mean")
    assert study["undefended"]["unseen"] == [None]
    assert "both columns are undefended" in result.stderr
    for text in (result.stdout, (tmp_path / "attacks.html").read_text()):
        assert "model detects no attack in the test split, with no attack (1 of 1 seeds)" in text
