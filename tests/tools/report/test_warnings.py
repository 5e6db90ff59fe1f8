"""A stored report states the conditions under which its figures mislead."""

from dataclasses import replace

import pytest
from msgspec import structs

from models.privacy.budget import PrivacyBudget
from tests.compatibility.fixtures import RELEASE_DIRECTORY
from tools.report import output


def load_report(name):
    ((report, _),) = output.load_reports(RELEASE_DIRECTORY / ("run" if name == "report.json" else "experiments") / name)
    return report


def list_warnings(name, **fields):
    """Return the warnings of the report `name`, with `fields` replaced in the plan of its first run."""
    report = load_report(name)
    match name:
        case "report.json":
            report = structs.replace(report, plan=replace(report.plan, **fields))
        case "sweep.json":
            report.runs[0] = structs.replace(report.runs[0], plan=replace(report.plan, **fields))
        case "attacks.json":
            case = report.defended[0]
            report.defended[0] = structs.replace(case, plan=replace(case.plan, **fields))
    return " ".join(output.build_document(report).warnings)


@pytest.mark.parametrize("name", ["report.json", "sweep.json", "attacks.json"])
def test_median_of_two_updates_is_in_the_report(name):
    recipe = structs.replace(load_report("report.json").plan.recipe, merge="median")
    assert "equals the mean" in list_warnings(name, agents=4, gateways=2, recipe=recipe)
    assert "equals the mean" not in list_warnings(name, agents=9, gateways=3, recipe=recipe)


@pytest.mark.parametrize("name", ["sweep.json", "attacks.json"])
def test_study_states_its_differential_privacy(name):
    assert "epsilon 4, delta 1e-05" in list_warnings(name, privacy=PrivacyBudget(4))
    assert "epsilon" not in list_warnings(name)


@pytest.mark.parametrize("is_fixed", [False, True])
def test_sweep_says_whether_its_seeds_share_the_test_rows(is_fixed):
    report = load_report("sweep.json")
    report = structs.replace(report, data=structs.replace(report.data, has_fixed_test_split=is_fixed))
    assert ("the same test rows" in output.build_document(report).list_tables()[0].caption) == is_fixed
