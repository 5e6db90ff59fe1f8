"""The content of `attacks.html`."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from tools.report import common_blocks
from tools.report.attack_report import AttackCaseResult, AttackStudyReport
from tools.report.common_blocks import ACCURACY, MACRO_F1, UNSEEN_ACCURACY
from tools.report.document import CellValue, Column, DataTable, Document, Section
from tools.report.intervals import SummaryStatistics, describe_intervals
from tools.report.plan_warnings import list_plan_warnings

_KEY_COLUMNS = (Column("Attack"), Column("Agents"), Column("Gateways"))


def build_attack_document(report: AttackStudyReport) -> Document:
    plan = report.defended[0].plan
    recipe_name = "Selected recipe" if plan.recipe == plan.recipe.without_defences() else "Defended"
    cases_by_name = {recipe_name: report.defended, "Undefended": report.plain}
    tables = [_build_accuracy_table(report, recipe_name), _build_cost_table(report, recipe_name)]
    if recipe_name == "Defended":
        tables.append(_build_clean_table(report))
    notes = ["attacks.json has the scores of every seed."]
    return Document(
        "Block-HFL attack study",
        f"Agents: {plan.agents:,} · {common_blocks.describe_plan(plan, report.data)} · "
        f"seeds: {', '.join(map(str, report.seeds))}",
        [
            *(warning for name, cases in cases_by_name.items() for warning in _list_warnings(name, cases)),
            *list_plan_warnings(plan),
            *common_blocks.list_privacy_warnings([plan]),
            *common_blocks.list_leak_warnings(report.data),
        ],
        [Section("Results", tables), common_blocks.build_method_section(report.origin, plan, report.data, notes)],
    )


def _list_warnings(recipe_name: str, cases: Sequence[AttackCaseResult]) -> list[str]:
    names_by_problem = defaultdict(list)
    for case in cases:
        attack = case.plan.attack
        name = f"{attack.name} by {'agents' if attack.agents else 'gateways'}" if attack else "no attack"
        problems = list(filter(None, map(common_blocks.describe_constant_prediction, case.scores)))
        for problem in dict.fromkeys(problems):
            names_by_problem[problem].append(f"{name} ({problems.count(problem)} of {len(case.scores)} seeds)")
    return [
        f'Warning: the "{recipe_name}" model {problem}, with {"; ".join(names)}.'
        for problem, names in names_by_problem.items()
    ]


def _get_key_cells(case: AttackCaseResult) -> tuple[CellValue, ...]:
    attack = case.plan.attack
    return (attack.name, attack.agents, attack.gateways) if attack else ("No attack", 0, 0)


def _summarize_accuracies(case: AttackCaseResult) -> list[CellValue]:
    return [
        SummaryStatistics.from_values(score.accuracy for score in scores if score)
        for scores in (case.scores, case.unseen)
    ]


def _summarize_macro_f1(case: AttackCaseResult) -> CellValue:
    return SummaryStatistics.from_values(score.macro_f1 for score in case.scores)


def _build_accuracy_table(report: AttackStudyReport, recipe_name: str) -> DataTable:
    caption = (
        "Accuracy on the test split, by the number of attacking agents and gateways. Undefended is plain averaging. "
        f"{describe_intervals(report.seeds)} {common_blocks.UNSEEN_DEFINITION}"
    )
    headings = recipe_name, f"{recipe_name}, unseen rows", "Undefended", "Undefended, unseen rows"
    rows = [
        [*_get_key_cells(case), *_summarize_accuracies(case), *_summarize_accuracies(plain_case)]
        for case, plain_case in zip(report.defended, report.plain, strict=True)
    ]
    return DataTable("accuracy", caption, [*_KEY_COLUMNS, *map(Column.for_score, headings)], rows, key_count=3)


def _build_cost_table(report: AttackStudyReport, recipe_name: str) -> DataTable:
    rows = []
    for case, plain_case in zip(report.defended, report.plain, strict=True):
        score_pairs = zip(case.scores, report.defended[0].scores, strict=True)
        changes = [score.accuracy - clean_score.accuracy for score, clean_score in score_pairs]
        macro_f1_cells = map(_summarize_macro_f1, (case, plain_case))
        rows.append([*_get_key_cells(case), fmean(changes), min(changes), *macro_f1_cells])
    caption = (
        f'The change in the "{recipe_name}" accuracy from the same seed without an attack, and macro-F1. '
        + describe_intervals(report.seeds)
    )
    columns = [
        *_KEY_COLUMNS,
        *(Column(f"{name} (points)", 2, 100) for name in ("Mean change", "Worst seed")),
        *(Column.for_score(f"{name} macro-F1") for name in (recipe_name, "Undefended")),
    ]
    return DataTable("changes", caption, columns, rows, key_count=3)


def _build_clean_table(report: AttackStudyReport) -> DataTable:
    cases = {"With the defence": report.defended[0], "Without it": report.undefended}
    return DataTable(
        "no-attack",
        "What the defence costs without an attack, with the same merge.",
        [Column("Recipe"), ACCURACY, UNSEEN_ACCURACY, MACRO_F1],
        [[name, *_summarize_accuracies(case), _summarize_macro_f1(case)] for name, case in cases.items()],
    )
