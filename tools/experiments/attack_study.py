"""`blockhfl attacks`: compares each attack with the clean run, with the defence and with plain averaging."""

from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

from models.rows import LabeledRows
from tools.console import console, create_progress_bar
from tools.experiments.job import ExperimentJob, validate_attack
from tools.experiments.preparation import load_dataset_with_progress
from tools.experiments.printing import print_plan_warnings, write_and_print_study
from tools.experiments.run_directory import check_writable
from tools.federation.experiment import ExperimentPlan, PoisoningAttack, PoisoningAttackName, prepare_experiment
from tools.federation.simulation import simulate_federation
from tools.report import provenance, scores
from tools.report.attack_report import AttackCaseResult, AttackStudyReport
from tools.report.run_report import MetricsSummary


def evaluate_plan(rows: LabeledRows, plan: ExperimentPlan, seeds: Sequence[int]) -> AttackCaseResult:
    test_scores, unseen_scores = [], []
    for seed in seeds:
        experiment = prepare_experiment(rows, replace(plan, seed=seed))
        model = simulate_federation(experiment)
        unseen_rows = scores.select_unseen_rows(model, experiment.test, (shard.train for shard in experiment.shards))
        test_scores.append(MetricsSummary.from_metrics(scores.evaluate_model(model, experiment.test)))
        unseen_scores.append(scores.compute_metrics_summary(model, unseen_rows))
    return AttackCaseResult(plan, test_scores, unseen_scores)


def with_plain_averaging(plan: ExperimentPlan) -> ExperimentPlan:
    return replace(plan, recipe=plan.recipe.with_plain_averaging())


def run_attack_study(
    job: ExperimentJob, seeds: Sequence[int], attacker_count: int, byzantine_gateway_count: int
) -> None:
    check_writable(job.output_directory)
    attack_names = get_args(PoisoningAttackName)
    attacks = [PoisoningAttack(name, agents=attacker_count) for name in attack_names if attacker_count]
    attacks += [
        PoisoningAttack(name, gateways=byzantine_gateway_count) for name in attack_names if byzantine_gateway_count
    ]
    plans = [replace(job.plan, attack=attack) for attack in (None, *attacks)]
    for plan in plans:
        validate_attack(plan)
    if job.plan == with_plain_averaging(job.plan):
        console.print(
            "The recipe is plain averaging, so both columns are undefended. Leave out --no-defence.", style="yellow"
        )
    print_plan_warnings([job.plan])
    undefended_plan = replace(job.plan, recipe=job.plan.recipe.without_defences())
    plain_plans = list(map(with_plain_averaging, plans))
    with job.activate_plugins():
        dataset = load_dataset_with_progress(job.data_paths, job.table_options)
        with create_progress_bar() as progress:
            distinct_plans = list(dict.fromkeys([undefended_plan, *plans, *plain_plans]))
            results = {
                plan: evaluate_plan(dataset.rows, plan, seeds)
                for plan in progress.track(distinct_plans, description="Federating")
            }
    report = AttackStudyReport(
        origin=provenance.collect_provenance(job.command_line),
        data=provenance.summarize_dataset(dataset),
        seeds=seeds,
        undefended=results[undefended_plan],
        defended=[results[plan] for plan in plans],
        plain=[results[plan] for plan in plain_plans],
    )
    write_and_print_study(report, job.output_directory, ("accuracy", "changes", "no-attack"))
