"""The content of `sweep.html`. A configuration is one combination of the number of agents and the varied options."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter

from tools.report import common_blocks
from tools.report.common_blocks import ACCURACY, DETECTION_RATE, FALSE_ALARM_RATE, MACRO_F1, PRECISION, UNSEEN_ACCURACY
from tools.report.document import (
    MAX_SERIES,
    Block,
    CategoryAxis,
    CellValue,
    Column,
    DataTable,
    Document,
    LineChart,
    Paragraph,
    Section,
    Series,
    build_figures,
)
from tools.report.intervals import SummaryStatistics, describe_intervals
from tools.report.plan_warnings import list_distinct_plan_warnings
from tools.report.sweep_report import SweepReport, SweepRun, SweepTableRow, build_table_rows, group_by_configuration

# A figure shows MAX_SERIES series. Those beyond this many figures are only in the tables.
_MAX_FIGURE_GROUPS = 4
_MAX_LISTED_CONFIGURATIONS = 6
_NUMBER_PATTERN = re.compile(r"[\d.]+(e-?\d+)?")


@dataclass(frozen=True)
class _Configuration:
    settings: dict[str, str]  # the values that distinguish it from the others, by option
    runs: list[SweepRun]
    rows: list[SweepTableRow]  # by round


def format_settings(settings: Mapping[str, str]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())


def build_sweep_document(report: SweepReport) -> Document:
    configurations = _list_configurations(report)
    varied_names = ", ".join(configurations[0].settings)
    notes = [f"The recipe is that of the first run ({format_settings(configurations[0].settings)})."]
    if len({run.data_sha256 for run in report.runs}) > 1:
        notes.append("So are the rows, which the varied options change.")
    notes.append("sweep.json has the values behind every figure.")
    plan_description = "" if report.runs[0].options else f" · {common_blocks.describe_plan(report.plan, report.data)}"
    plans = [run.plan for run in report.runs if run.plan]
    return Document(
        "Block-HFL sweep report",
        f"Varied: {varied_names}{plan_description} · seeds: {', '.join(map(str, report.seeds))}",
        [
            *_list_warnings(configurations),
            *list_distinct_plan_warnings(plans),
            *common_blocks.list_privacy_warnings(plans),
            *common_blocks.list_leak_warnings(report.data),
        ],
        [
            Section("Results", _build_result_blocks(report, configurations)),
            Section("Convergence", _build_convergence_blocks(report, configurations)),
            *_build_curve_sections(report, configurations),
            *_build_timing_sections(report),
            Section("Runs", [_build_run_table(configurations)]),
            common_blocks.build_method_section(report.origin, report.plan, report.data, notes),
        ],
    )


def _list_configurations(report: SweepReport) -> list[_Configuration]:
    """The statistics are computed again, since the table of a 0.1.0 report has no confidence intervals."""
    shows_agents = len({run.agents for run in report.runs}) > 1 or not report.runs[0].options
    return [
        _Configuration(runs[0].options | ({"agents": str(runs[0].agents)} if shows_agents else {}), runs, rows)
        for runs in group_by_configuration(report.runs)
        for rows in [build_table_rows(runs)]
    ]


def _list_warnings(configurations: Sequence[_Configuration]) -> list[str]:
    cases_by_problem = defaultdict(list)
    for configuration in configurations:
        seeds_by_problem = defaultdict(list)
        for run in configuration.runs:
            if problem := common_blocks.describe_constant_prediction(run.rounds[-1].test):
                seeds_by_problem[f"Warning: the model {problem}"].append(run.seed)
            if run.unseen_rows == 0:
                seeds_by_problem["Every test row duplicates a training row, so no row is unseen"].append(run.seed)
        name = format_settings(configuration.settings)
        for problem, seeds in seeds_by_problem.items():
            cases_by_problem[problem].append(f"{name} ({len(seeds)} of {len(configuration.runs)} seeds)")
        if (plan := configuration.runs[0].plan) and plan.attack:
            cases_by_problem[f"Poisoned runs: {common_blocks.describe_attack(plan.attack)}"].append(name)
    warnings = []
    for problem, cases in cases_by_problem.items():
        if (hidden_count := len(cases) - _MAX_LISTED_CONFIGURATIONS) > 0:
            cases[_MAX_LISTED_CONFIGURATIONS:] = [f"and {hidden_count:,} more"]
        warnings.append(f"{problem}, with {'; '.join(cases)}.")
    return warnings


def _build_table(
    name: str,
    caption: str,
    configurations: Sequence[_Configuration],
    columns: Sequence[Column],
    build_rows: Callable[[_Configuration], Sequence[Sequence[CellValue]]],
    extra_key_count: int = 0,
) -> DataTable:
    key_columns = [Column(option.capitalize()) for option in configurations[0].settings]
    rows = [
        [*configuration.settings.values(), *row]
        for configuration in configurations
        for row in build_rows(configuration)
    ]
    return DataTable(name, caption, [*key_columns, *columns], rows, len(key_columns) + extra_key_count)


def _split_into_groups[Item](items: Sequence[Item]) -> list[tuple[str, str, tuple[Item, ...]]]:
    """Return the file name suffix, the caption suffix and the items of each figure."""
    if len(items) <= MAX_SERIES:
        return [("", "", tuple(items))]
    groups = list(itertools.batched(items, MAX_SERIES, strict=False))[:_MAX_FIGURE_GROUPS]
    return [
        (f"-{index + 1}", f" Series {start + 1} to {start + len(group)} of {len(items):,}.", group)
        for index, group in enumerate(groups)
        for start in [index * MAX_SERIES]
    ]


def _build_result_blocks(report: SweepReport, configurations: Sequence[_Configuration]) -> list[Block]:
    get_scores = attrgetter("test_accuracy", "unseen_accuracy", "macro_f1", "detection_rate", "false_alarm_rate")
    omits_option = any("none" in configuration.settings.values() for configuration in configurations)
    seed_note = (
        "With --test or --split-by, all seeds have the same test rows, so an interval omits their sampling error."
        if report.data.has_fixed_test_split
        else "Each seed has its own split, shards and initial weights."
    )
    table = _build_table(
        "results",
        f"The last round's global model on the test split. {describe_intervals(report.seeds)} {seed_note} "
        f"{common_blocks.UNSEEN_DEFINITION}"
        + (' The value "none" means that the option was left out.' if omits_option else ""),
        configurations,
        [ACCURACY, UNSEEN_ACCURACY, MACRO_F1, DETECTION_RATE, FALSE_ALARM_RATE],
        lambda configuration: [get_scores(configuration.rows[-1])],
    )
    return [table, *_build_effect_figures(report, configurations)]


def _build_effect_figures(report: SweepReport, configurations: Sequence[_Configuration]) -> list[Block]:
    """Return charts of the final scores against the first option, with a series for each combination of the others."""
    option = next(iter(configurations[0].settings))
    values = list(dict.fromkeys(configuration.settings[option] for configuration in configurations))
    axis = CategoryAxis(option.capitalize(), values, all(map(_NUMBER_PATTERN.fullmatch, values)))
    rows_by_series: dict[str, dict[str, SweepTableRow]] = defaultdict(dict)
    for configuration in configurations:
        other_settings = dict(configuration.settings)
        value = other_settings.pop(option)
        rows_by_series[format_settings(other_settings)][value] = configuration.rows[-1]

    def build_chart(name: str, column: Column, field: str, series_names: Sequence[str]) -> LineChart:
        all_series = [
            Series.from_statistics(
                series, [getattr(rows_by_series[series].get(value), field, None) for value in values]
            )
            for series in series_names
        ]
        return LineChart(name, column, all_series, axis, from_zero=column is FALSE_ALARM_RATE)

    return [
        figure
        for suffix, note, series_names in _split_into_groups(list(rows_by_series))
        for figure in build_figures(
            f"The last round's global model on the test split. {describe_intervals(report.seeds)}{note}",
            build_chart(f"accuracy{suffix}", ACCURACY, "test_accuracy", series_names),
            build_chart(f"unseen-accuracy{suffix}", UNSEEN_ACCURACY, "unseen_accuracy", series_names),
            build_chart(f"macro-f1{suffix}", MACRO_F1, "macro_f1", series_names),
            build_chart(f"false-alarms{suffix}", FALSE_ALARM_RATE, "false_alarm_rate", series_names),
        )
    ]


def _build_convergence_blocks(report: SweepReport, configurations: Sequence[_Configuration]) -> list[Block]:
    columns_by_field = {
        "best_agent_accuracy": Column.for_score("Best agent"),
        "worst_agent_accuracy": Column.for_score("Worst agent"),
        "validation_accuracy": Column.for_score("Global, election"),
        "test_accuracy": Column.for_score("Global, test"),
    }

    def build_rows(configuration: _Configuration) -> list[Sequence[CellValue]]:
        rows = configuration.rows
        return [attrgetter("round", *columns_by_field)(row) for row in rows if row is rows[0] or row is rows[-1]]

    def build_chart(field: str, column: Column, suffix: str, group: Sequence[_Configuration]) -> LineChart:
        all_series = [
            Series.from_statistics(format_settings(member.settings), [getattr(row, field) for row in member.rows])
            for member in group
        ]
        name = f"{field.replace('_', '-')}-by-round{suffix}"
        return LineChart(name, column, all_series, from_zero=column is FALSE_ALARM_RATE)

    intervals = describe_intervals(report.seeds)
    caption = (
        "Accuracy after the first and the last round. Agents' local models are scored on their own held-out rows, and "
        f"the global model on the election's validation rows and on the test split. {intervals}"
    )
    columns = [Column("Round"), *columns_by_field.values()]
    blocks: list[Block] = [_build_table("rounds", caption, configurations, columns, build_rows, extra_key_count=1)]
    figures = {
        "Accuracy by round.": columns_by_field,
        "The global model on the test split, by round.": {"macro_f1": MACRO_F1, "false_alarm_rate": FALSE_ALARM_RATE},
    }
    for (title, fields), (suffix, note, group) in itertools.product(
        figures.items(), _split_into_groups(configurations)
    ):
        charts = (build_chart(field, column, suffix, group) for field, column in fields.items())
        blocks += build_figures(f"{title} {intervals}{note}", *charts)
    return blocks


def _build_curve_sections(report: SweepReport, configurations: Sequence[_Configuration]) -> list[Section]:
    def average_curves(field: str, group: Sequence[_Configuration]) -> list[Series]:
        return [
            Series.from_statistics(
                format_settings(member.settings), list(map(SummaryStatistics.from_values, zip(*curves, strict=True)))
            )
            for member in group
            for curves in [[getattr(run.curves, field) for run in member.runs if run.curves]]
        ]

    if not any(run.curves for run in report.runs):
        return []
    intervals, blocks = describe_intervals(report.seeds), list[Block]()
    for suffix, note, group in _split_into_groups(configurations):
        detection_rates = average_curves("detection_rates", group)
        blocks += build_figures(
            f"{common_blocks.CURVES_DEFINITION} {intervals}{note}",
            LineChart(f"roc{suffix}", DETECTION_RATE, detection_rates, "false-alarm-rate", from_zero=True),
            LineChart(f"precision-recall{suffix}", PRECISION, average_curves("precisions", group), "recall"),
        )
    table = _build_table(
        "areas",
        f"The areas under the ROC and precision-recall curves. {intervals}",
        configurations,
        common_blocks.AREA_COLUMNS,
        lambda configuration: [(configuration.rows[-1].roc_auc, configuration.rows[-1].average_precision)],
    )
    return [Section("Attack against normal", [*blocks, table])]


def _build_timing_sections(report: SweepReport) -> list[Section]:
    # Release 0.1.0 stored the timing of round 1 if there was no other.
    if not report.timings or report.plan.rounds == 1:
        return []
    all_series = []
    for gateway_count in dict.fromkeys(timing.gateways for timing in report.timings):
        timings = [timing for timing in report.timings if timing.gateways == gateway_count]
        name = "One aggregator" if gateway_count == 1 else f"{gateway_count} gateways"
        all_series.append(Series(name, *zip(*map(attrgetter("median", "low", "high"), timings), strict=True)))
    axis = CategoryAxis("Agents", list(dict.fromkeys(str(timing.agents) for timing in report.timings)), True)
    cores = report.origin.machine.cores
    time_columns = [Column(f"{name} (s)", 3) for name in ("Median", "Fastest", "Slowest", "Slowest agent's training")]
    blocks: list[Block] = [
        *build_figures(
            f"The time of a round, from commit to commit, for seed {report.seeds[0]}: the median and the range. Every "
            "agent and gateway is a process, and they communicate over gRPC.",
            LineChart("timing", Column("Round (s)"), all_series, axis, from_zero=True),
        ),
        DataTable(
            "timing",
            f"The time of a round, with all processes on {cores} cores, without round 1, which includes start-up.",
            [Column("Agents"), Column("Gateways"), *time_columns],
            list(map(attrgetter("agents", "gateways", "median", "low", "high", "training"), report.timings)),
            key_count=2,
        ),
        Paragraph(
            "Both layouts train on the same rows with the same cores, so this shows what the hierarchy costs: each "
            "gateway checks and signs every round. It cannot show what the hierarchy saves between real sites, where "
            "each gateway has its own processor and sends one merged update over the slow link."
        ),
    ]
    return [Section("One aggregator against the hierarchy", blocks)]


def _build_run_table(configurations: Sequence[_Configuration]) -> DataTable:
    def build_row(run: SweepRun) -> list[CellValue]:
        test, unseen_accuracy = run.rounds[-1].test, run.unseen.accuracy if run.unseen else None
        scores = test.accuracy, unseen_accuracy, test.macro_f1, test.detection_rate, test.false_alarm_rate
        return [str(run.seed), *scores, run.unseen_rows]

    return _build_table(
        "runs",
        "Every run's last global model on the test split.",
        configurations,
        [Column("Seed"), ACCURACY, UNSEEN_ACCURACY, MACRO_F1, DETECTION_RATE, FALSE_ALARM_RATE, Column("Unseen rows")],
        lambda configuration: list(map(build_row, configuration.runs)),
        extra_key_count=1,
    )
