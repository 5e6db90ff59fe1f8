"""Poisoning: on the Edge-IIoTset sample with 16 agents and 3 gateways, and through the commands."""

import json
from dataclasses import replace
from functools import cache
from typing import get_args

import pytest
from click.testing import CliRunner

from models.tables import load_dataset
from tests.support.command import run_command, write_csv
from tests.support.environment import require_shared_data
from tools.commands.federation import federate
from tools.commands.federation_options import POISONING_ATTACK_NAMES
from tools.errors import RunError
from tools.experiments.attack_study import evaluate_plan, with_plain_averaging
from tools.experiments.job import validate_attack
from tools.federation.experiment import ExperimentPlan, PoisoningAttack, PoisoningAttackName, prepare_experiment
from tools.federation.simulation import simulate_federation
from tools.traffic.synthetic_rows import generate_rows

pytestmark = pytest.mark.slow

PLAN = ExperimentPlan(agents=16)
# `blockhfl attacks` runs seeds 0 to 4, and plain averaging on them all.
SEEDS = range(3)


@cache
def load_sample_rows():
    return load_dataset([require_shared_data("edge-iiotset/sample.csv")]).rows


@cache
def evaluate_clean_plan():
    return evaluate_plan(load_sample_rows(), PLAN, SEEDS)


@pytest.mark.parametrize("name", POISONING_ATTACK_NAMES)
def test_four_attackers_or_a_byzantine_gateway_cost_under_one_point(name):
    """`little-is-enough` does not harm plain averaging here: its case checks that the defence does not amplify it."""
    for attack in (PoisoningAttack(name, agents=4), PoisoningAttack(name, gateways=1)):
        attacked = evaluate_plan(load_sample_rows(), replace(PLAN, attack=attack), SEEDS)
        assert attacked.accuracy >= evaluate_clean_plan().accuracy - 0.01, attack
        assert attacked.macro_f1 >= evaluate_clean_plan().macro_f1 - 0.03, attack


@pytest.mark.parametrize(("name", "max_accuracy"), [("sign-flip", 0.8), ("scale", 0.8), ("noise", 0.86)])
def test_strong_attacks_break_plain_averaging(name, max_accuracy):
    """The clean accuracy is about 0.96. Local training repairs some of the noise."""
    plain = evaluate_plan(
        load_sample_rows(), with_plain_averaging(replace(PLAN, attack=PoisoningAttack(name, agents=4))), [0]
    )
    assert plain.accuracy < max_accuracy


def test_label_flip_by_a_gateway_breaks_plain_averaging():
    """Four label-flipping agents cost plain averaging under a point, so only this case needs the defence."""
    plan = with_plain_averaging(replace(PLAN, attack=PoisoningAttack("label-flip", gateways=1)))
    assert evaluate_plan(load_sample_rows(), plan, range(5)).accuracy < 0.9


def test_defence_preserves_clean_accuracy():
    undefended = evaluate_plan(load_sample_rows(), replace(PLAN, recipe=PLAN.recipe.without_defences()), SEEDS)
    assert evaluate_clean_plan().accuracy >= undefended.accuracy - 0.002


def test_federate_reports_excluded_agents_and_gateways(tmp_path):
    table_path = write_csv(tmp_path / "rows.csv", generate_rows(3000, seed=0))
    attack = "--attack", "scale", "--attackers", 2, "--liars", 1
    run_command("federate", table_path, "--agents", 6, "--rounds", 3, *attack, "--no-baselines", "--out", tmp_path)
    report = json.loads((tmp_path / "report.json").read_bytes())
    exclusions = {(exclusion["sender"], exclusion["by"]) for exclusion in report["rounds"][-1]["excluded"]}
    assert exclusions >= {("agent-2", "site-2"), ("site-1", "quorum")}
    assert report["in_process"]
    assert "agent-2" in (tmp_path / "report.html").read_text().partition("Poisoning defence")[2]
    plan = ExperimentPlan(6, 3, 3, attack=PoisoningAttack("scale", 2, 1))
    experiment = prepare_experiment(load_dataset([table_path]).rows, plan)
    assert simulate_federation(experiment).to_bytes() == (tmp_path / "model.safetensors").read_bytes()


def test_study_compares_plain_averaging_with_the_selected_merge(tmp_path):
    table_path = write_csv(tmp_path / "rows.csv", generate_rows(600, seed=0))
    options = "--agents", 3, "--attackers", 1, "--liars", 0, "--rounds", 1, "--seeds", 0, "--merge", "median"
    run_command("attacks", table_path, *options, "--out", tmp_path)
    study = json.loads((tmp_path / "attacks.json").read_bytes())
    assert tuple(case["plan"]["attack"]["name"] for case in study["plain"][1:]) == POISONING_ATTACK_NAMES
    defended_recipe, plain = (study[key][0]["plan"]["recipe"] for key in ("defended", "plain"))
    assert (defended_recipe["merge"], defended_recipe["clip"], plain["merge"], plain["clip"]) == (
        "median",
        12,
        "mean",
        None,
    )


def test_the_command_offers_every_attack():
    assert get_args(PoisoningAttackName) == POISONING_ATTACK_NAMES


@pytest.mark.parametrize("options", ["--attack noise", "--attackers 1", "--liars 1"])
def test_incomplete_attack_options_are_rejected(options):
    result = CliRunner().invoke(federate, ["rows.csv", *options.split()])
    assert "Give --attack together with" in result.output


@pytest.mark.parametrize("attack", [PoisoningAttack("noise", agents=3), PoisoningAttack("noise", gateways=3)])
def test_more_attackers_than_nodes_are_rejected(attack):
    with pytest.raises(RunError, match="Lower it"):
        validate_attack(ExperimentPlan(agents=2, attack=attack))
