"""The options for strategies, ablations and partial participation."""

import re

import click
import pytest

from models.model import Model
from models.recipe import ABLATIONS, PRESETS
from models.tables import load_dataset
from models.weight_vectors import flatten_weights
from tests.support import fixtures
from tests.support.command import run_command, write_csv
from tests.support.environment import REPOSITORY_ROOT
from tests.support.experiments import invoke_federate
from tools.commands.federation import build_federate_job, federate
from tools.commands.federation_options import build_job
from tools.commands.studies import attacks
from tools.federation.experiment import prepare_experiment
from tools.federation.simulation import simulate_federation
from tools.report.plan_warnings import list_plan_warnings
from tools.traffic.synthetic_rows import generate_rows
from tools.verification import RunDirectorySource, verify_rounds


def build_plan(options):
    return build_federate_job(federate.make_context("federate", ["rows.csv", *options.split()])).plan


@pytest.fixture
def table_path(tmp_path):
    return write_csv(tmp_path / "rows.csv", fixtures.make_rows(600))


def test_strategy_replaces_the_defence_unless_it_is_requested():
    recipe = build_plan("--strategy fedprox").recipe
    assert (recipe.merge, recipe.proximal_mu, recipe) == ("by-rows", 0.01, recipe.without_defences())
    assert build_plan("--strategy fedprox --defence").recipe == recipe.with_defences() != recipe


def test_defence_can_be_added_to_the_paper_preset():
    defended_recipe = build_plan("--preset paper --defence").recipe
    assert defended_recipe.with_plain_averaging() == PRESETS["paper"] != defended_recipe
    context = attacks.make_context("attacks", ["rows.csv", "--preset", "paper"])
    assert build_job(context, 4, 0).plan.recipe == defended_recipe


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--strategy fedavg --merge median", "both select the merge rule"),
        ("--defence --no-defence", "contradict"),
        ("--krum-attackers 1", "needs --strategy krum"),
        ("--network lstm --trainer numba", "only with Keras"),
        ("--without rehearsal", "not one of"),
        ("--preset paper --without decay", "has no decay"),
        ("--network cnn --without disclosure-limits", "has no disclosure-limits"),
        ("--merge mean --without merge-by-bucket", "has no merge-by-bucket"),
        ("--strategy krum --without screen", "has no screen"),
        ("--merge missing.py:rule", "missing.py does not exist"),
        ("--participation 0", "not above 0"),
        ("--proximal-mu nan", "not above 0"),
    ],
)
def test_conflicting_options_are_rejected(options, message):
    with pytest.raises(click.UsageError, match=message):
        build_plan(options)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--merge median --gateways 2", ["equals the mean within a site and across sites"]),
        ("--merge trimmed-mean --agents 7", ["equals the mean within a site,"]),
        ("--merge median --agents 3 --gateways 1", []),
        ("--merge median --agents 9 --participation 0.7", ["equals the mean within a site,"]),
        ("--strategy krum --agents 15", ["3 updates across sites, and needs 5"]),
        ("--strategy krum --agents 5 --gateways 1", []),
        ("--strategy krum --agents 6 --gateways 1 --krum-attackers 2", ["needs 7 to tolerate 2"]),
        ("--participation 0.1", ["selects 1 of 4 agents"]),
    ],
)
def test_degenerate_merge_is_reported(options, expected):
    warnings = list_plan_warnings(build_plan(options))
    assert all(text in warning for text, warning in zip(expected, warnings, strict=True))


def test_each_training_and_merge_ablation_changes_the_weights():
    rows = generate_rows(600, seed=0)
    # These steps of the defence have no effect on an honest run.
    parts = ["none", *(part for part in ABLATIONS if part not in ("clipping", "screen", "backtracking", "held-rounds"))]
    models = [
        simulate_federation(prepare_experiment(rows, build_plan(f"--without {part} --rounds 5 --epochs 2")))
        for part in parts
    ]
    assert len({flatten_weights(model.weights).tobytes() for model in models}) == len(parts)
    assert (
        build_plan("--without clipping,screen,backtracking,held-rounds").recipe == PRESETS["default"].without_defences()
    )


def test_every_ablation_is_documented():
    section = (
        (REPOSITORY_ROOT / "docs" / "experiments.md").read_text().partition("## Ablations")[2].partition("\n## ")[0]
    )
    assert set(ABLATIONS) <= set(re.findall(r"`([a-z-]+)`", section))


def test_partial_participation_trains_a_new_sample_in_each_round(table_path, tmp_path):
    options = "--agents 6 --gateways 3 --rounds 4 --participation 0.4 --strategy fedadam"
    report, _ = invoke_federate(tmp_path, table_path, *options.split())
    samples = [
        frozenset(agent["name"] for agent in report["agents"] if number in [item["round"] for item in agent["rounds"]])
        for number in range(1, 5)
    ]
    assert set(map(len, samples)) == {2} and len(set(samples)) > 1
    manifests = list(verify_rounds(RunDirectorySource(tmp_path), first_round=1))
    assert [sum(item.agents for item in manifest.inputs) for manifest in manifests] == [2] * 4
    model = simulate_federation(prepare_experiment(load_dataset([table_path]).rows, build_plan(options)))
    assert model.to_bytes() == (tmp_path / "model.safetensors").read_bytes()


@pytest.mark.slow
def test_processes_give_the_same_model_with_row_counts_proximal_term_and_server_state(table_path, tmp_path):
    options = "--agents 3 --gateways 2 --rounds 3 --strategy fedadam --proximal-mu 0.1"
    run_command("federate", table_path, *options.split(), "--no-baselines", "--out", tmp_path / "processes")
    invoke_federate(tmp_path / "one", table_path, *options.split())
    model = Model.from_file(tmp_path / "processes" / "model.safetensors")
    assert model.to_bytes() == (tmp_path / "one" / "model.safetensors").read_bytes()
    assert model.server_state.step_count == 3


def test_model_that_detects_nothing_is_reported(tmp_path):
    (tmp_path / "rows.csv").write_text("size,label\n" + "5,Normal\n" * 300 + "5,Scan\n" * 30)
    report, output = invoke_federate(tmp_path, tmp_path / "rows.csv")
    assert report["test"]["detection_rate"] == 0 and "detects no attack" in output
    assert "Every test row duplicates a training row" in output
