"""Prints the warnings and the results of `federate`, `sweep` and `attacks`."""

from collections.abc import Collection, Iterable
from pathlib import Path

from tools.console import console, format_percent, format_score_summary, print_table
from tools.experiments.run_directory import move_previous_run
from tools.federation.experiment import Experiment, ExperimentPlan
from tools.report import output
from tools.report.attack_report import AttackStudyReport
from tools.report.plan_warnings import list_distinct_plan_warnings
from tools.report.run_document import list_run_warnings
from tools.report.run_report import RunReport
from tools.report.sweep_report import SweepReport


def warn_about_missing_rows(experiment: Experiment) -> None:
    shards, test = experiment.shards, experiment.test
    if untrained_count := sum(not len(shard.train) for shard in shards):
        console.print(f"Agents with no training rows, which send no update: {untrained_count} of {len(shards)}")
    if unscored_count := sum(not len(shard.held_out) for shard in shards):
        console.print(f"Agents with no held-out rows, and therefore no local score: {unscored_count} of {len(shards)}")
    class_row_counts = zip(test.schema.classes, test.count_rows_by_class(), strict=True)
    if untested_classes := [name for name, row_count in class_row_counts if not row_count]:
        console.print(f"Classes with too few rows to test: {', '.join(untested_classes)}")


def print_plan_warnings(plans: Iterable[ExperimentPlan]) -> None:
    for warning in list_distinct_plan_warnings(plans):
        console.print(warning, style="yellow")


def print_run_summary(report: RunReport, output_directory: Path) -> None:
    print(f"Test split, {format_score_summary(report.test)}")
    if report.unseen:
        print(f"Test rows that duplicate no training row, {format_score_summary(report.unseen)}")
    for warning in list_run_warnings(report):
        print(warning)
    if baseline_results := report.baselines:
        agent_accuracies = [baseline.test.accuracy for baseline in baseline_results.alone.values()]
        print(
            f"Baseline accuracy: centralized training {format_percent(baseline_results.central.test.accuracy)}, "
            f"validation rows alone {format_percent(baseline_results.validation_only.test.accuracy)}, "
            f"an agent alone {format_percent(min(agent_accuracies))} to {format_percent(max(agent_accuracies))}"
        )
    print(f"Model: {output_directory / 'model.safetensors'}")
    print(f"Report: {output_directory / 'report.html'}, {output_directory / 'report.json'}")


def write_and_print_study(
    report: SweepReport | AttackStudyReport, output_directory: Path, table_names: Collection[str]
) -> None:
    """Write the files of `report`, and print its tables `table_names` and its warnings."""
    json_name, html_name, _ = entry_names = output.list_entry_names(type(report))
    output_directory.mkdir(parents=True, exist_ok=True)
    move_previous_run(output_directory, entry_names)
    document = output.write_report(report, output_directory)
    for table in document.list_tables():
        if table.name in table_names:
            print(table.caption)
            print_table([column.heading for column in table.columns], table.format_rows())
            print()
    for warning in document.warnings:
        print(warning)
    print(f"Report: {output_directory / html_name}, {output_directory / json_name}")
