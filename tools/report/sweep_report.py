"""The schema of `sweep.json`: the runs, and their statistics over seeds."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Self

from msgspec import Struct

from tools.federation.experiment import ExperimentPlan
from tools.report.curves import DetectionCurves
from tools.report.intervals import SummaryStatistics
from tools.report.run_report import DatasetSummary, MetricsSummary, RoundReport, RunProvenance, RunReport


class SweepRun(Struct, frozen=True):
    """The fields with defaults are missing in the reports of release 0.1.0."""

    agents: int
    gateways: int
    seed: int
    in_process: bool
    rounds: list[RoundReport]
    options: dict[str, str] = {}  # the value of each option of --vary
    plan: ExperimentPlan | None = None
    data_sha256: str | None = None
    unseen: MetricsSummary | None = None  # the last round's model on the unseen test rows
    unseen_rows: int | None = None
    curves: DetectionCurves | None = None
    directory: str | None = None  # where the run's own report.json is, relative to sweep.json

    @classmethod
    def from_report(cls, report: RunReport, options: dict[str, str], directory: str) -> Self:
        plan, unseen = report.plan, report.unseen
        return cls(
            *(plan.agents, plan.gateways, plan.seed, report.in_process, report.rounds),
            options=options,
            plan=plan,
            data_sha256=report.data.sha256,
            unseen=MetricsSummary.from_metrics(unseen) if unseen else None,
            unseen_rows=unseen.rows if unseen else 0,
            curves=report.curves,
            directory=directory,
        )


class SweepTableRow(Struct, frozen=True):
    """Statistics over seeds for one configuration and round. Unseen rows and areas are scored in the last round."""

    agents: int
    round: int
    best_agent_accuracy: SummaryStatistics | None
    worst_agent_accuracy: SummaryStatistics | None
    validation_accuracy: SummaryStatistics | None
    test_accuracy: SummaryStatistics | None
    macro_f1: SummaryStatistics | None
    false_alarm_rate: SummaryStatistics | None
    options: dict[str, str] = {}
    detection_rate: SummaryStatistics | None = None
    unseen_accuracy: SummaryStatistics | None = None
    unseen_macro_f1: SummaryStatistics | None = None
    roc_auc: SummaryStatistics | None = None
    average_precision: SummaryStatistics | None = None


class SweepTiming(Struct, frozen=True):
    """Round durations in seconds, without round 1, which includes start-up."""

    agents: int
    gateways: int
    median: float
    low: float
    high: float
    training: float  # the median of each round's slowest agent

    @classmethod
    def from_run(cls, run: SweepRun) -> Self:
        """Return the timing of `run`, which must have at least 2 rounds."""
        seconds = [round.seconds for round in run.rounds[1:]]
        training = statistics.median(round.slowest_training_seconds for round in run.rounds[1:])
        return cls(run.agents, run.gateways, statistics.median(seconds), min(seconds), max(seconds), training)


class SweepReport(Struct, frozen=True, kw_only=True):
    version: int = 1
    origin: RunProvenance
    plan: ExperimentPlan  # the first run's
    seeds: tuple[int, ...]
    data: DatasetSummary  # the first run's
    table: list[SweepTableRow]
    timings: list[SweepTiming]
    runs: list[SweepRun]


def group_by_configuration(runs: Iterable[SweepRun]) -> list[list[SweepRun]]:
    """Return groups of runs that differ only in their seed."""
    groups = defaultdict(list)
    for run in runs:
        groups[run.agents, *run.options.values()].append(run)
    return list(groups.values())


def build_table_rows(seed_runs: Sequence[SweepRun]) -> list[SweepTableRow]:
    """Return a row for each round of one configuration."""
    return [_build_table_row(seed_runs, index) for index in range(len(seed_runs[0].rounds))]


def _build_table_row(seed_runs: Sequence[SweepRun], round_index: int) -> SweepTableRow:
    def summarize_metric(field: str, sources: Iterable[object]) -> SummaryStatistics | None:
        return SummaryStatistics.from_values(attrgetter(field)(source) for source in sources if source)

    rounds = [run.rounds[round_index] for run in seed_runs]
    finished_runs = [run for run in seed_runs if round_index == len(run.rounds) - 1]
    unseen_scores, curves = [run.unseen for run in finished_runs], [run.curves for run in finished_runs]
    return SweepTableRow(
        agents=seed_runs[0].agents,
        round=rounds[0].round,
        best_agent_accuracy=summarize_metric("best_agent_accuracy", rounds),
        worst_agent_accuracy=summarize_metric("worst_agent_accuracy", rounds),
        validation_accuracy=summarize_metric("validation_accuracy", rounds),
        test_accuracy=summarize_metric("test.accuracy", rounds),
        macro_f1=summarize_metric("test.macro_f1", rounds),
        false_alarm_rate=summarize_metric("test.false_alarm_rate", rounds),
        options=seed_runs[0].options,
        detection_rate=summarize_metric("test.detection_rate", rounds),
        unseen_accuracy=summarize_metric("accuracy", unseen_scores),
        unseen_macro_f1=summarize_metric("macro_f1", unseen_scores),
        roc_auc=summarize_metric("roc_auc", curves),
        average_precision=summarize_metric("average_precision", curves),
    )
