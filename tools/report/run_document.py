"""The content of `report.html`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import attrgetter
from statistics import fmean

from models.metrics import ClassificationMetrics
from tools.console import format_percent
from tools.report import common_blocks, sampling
from tools.report.baselines import EARLY_STOPPING_ROUNDS
from tools.report.common_blocks import ACCURACY, DETECTION_RATE, FALSE_ALARM_RATE, MACRO_F1, PRECISION
from tools.report.document import (
    Block,
    CellValue,
    ChartFigure,
    Column,
    DataTable,
    Document,
    GridChart,
    LineChart,
    Paragraph,
    Section,
    Series,
    build_figures,
)
from tools.report.plan_warnings import list_plan_warnings
from tools.report.run_report import BaselineResult, LocalRoundReport, RunReport

_MIN_RELIABLE_CLASS_ROWS = 10
_MAX_DRAWN_CLASSES = 20


def build_run_document(report: RunReport) -> Document:
    plan, test = report.plan, report.test
    notes = [f"The model's CID is {report.rounds[-1].cid}. report.json has the values behind every figure."]
    return Document(
        "Block-HFL federation report",
        f"Agents: {plan.agents:,} · {common_blocks.describe_plan(plan, report.data)} · seed {plan.seed}",
        [*list_run_warnings(report), *list_plan_warnings(plan), *common_blocks.list_leak_warnings(report.data)],
        [
            Section("The global model", _build_model_blocks(report)),
            Section("Agents", _build_agent_blocks(report)),
            Section("Leaders", _build_election_blocks(report)),
            Section("Poisoning defence", _build_defence_blocks(report)),
            Section("Cost", _build_cost_blocks(report)),
            common_blocks.build_method_section(report.origin, plan, report.data, notes),
        ],
        [
            ("Test accuracy", format_percent(test.accuracy)),
            ("On unseen rows", format_percent(report.unseen.accuracy if report.unseen else None)),
            ("Macro-F1", format_percent(test.macro_f1)),
            ("Attacks detected", format_percent(test.detection_rate)),
            ("False alarms", format_percent(test.false_alarm_rate)),
        ],
    )


def list_run_warnings(report: RunReport) -> list[str]:
    """Return what a reader must know before citing the run's scores."""
    warnings = []
    if not report.unseen:
        warnings.append("Every test row duplicates a training row, so the score says nothing about new traffic.")
    if problem := common_blocks.describe_constant_prediction(report.test):
        warnings.append(f"Warning: the model {problem}. Try a lower --learning-rate or more rows.")
    if report.plan.attack:
        warnings.append(f"Poisoned run: {common_blocks.describe_attack(report.plan.attack)}.")
    if privacy := report.privacy:
        warnings.append(
            f"Differential privacy: epsilon {privacy.epsilon:g}, delta {privacy.delta:g}, for {privacy.unit}. Without "
            f"it the accuracy is {format_percent(privacy.test_without_privacy.accuracy)}, so privacy costs "
            f"{100 * privacy.accuracy_cost:.2f} points. The noise is not seeded, so each run gives another model. The "
            "guarantee covers the updates and models, but not the validation rows or this report."
        )
    return warnings


def _get_agent_names(report: RunReport) -> Sequence[str]:
    return report.data.sites or [agent.name for agent in report.agents]


def _build_round_series(report: RunReport, fields_by_name: dict[str, str]) -> list[Series]:
    return [Series(name, list(map(attrgetter(field), report.rounds))) for name, field in fields_by_name.items()]


def _build_agent_series(report: RunReport, get_value: Callable[[LocalRoundReport], float | None]) -> list[Series]:
    all_series = []
    for name, agent in zip(_get_agent_names(report), report.agents, strict=True):
        values_by_round = {local_round.round: get_value(local_round) for local_round in agent.rounds}
        all_series.append(Series(name, [values_by_round.get(round.round) for round in report.rounds]))
    return all_series


def _build_model_blocks(report: RunReport) -> list[Block]:
    accuracy_fields = {
        "Global, test": "test.accuracy",
        "Global, election": "validation_accuracy",
        "Best agent": "best_agent_accuracy",
        "Worst agent": "worst_agent_accuracy",
    }
    macro_fields = {"Precision": "test.macro_precision", "Recall": "test.macro_recall", "F1": "test.macro_f1"}
    detection, false_alarms = (
        _build_round_series(report, {"": field}) for field in ("test.detection_rate", "test.false_alarm_rate")
    )
    return [
        _build_score_table(report),
        _build_class_table(report),
        *_build_confusion_blocks(report),
        *_build_curve_blocks(report),
        *build_figures(
            f"Convergence. The global model is scored on the test split and on the election's "
            f"{report.validation_rows:,} validation rows. An agent is scored on its own held-out rows, whose mix of "
            "classes may be easier or harder.",
            LineChart("accuracy-by-round", ACCURACY, _build_round_series(report, accuracy_fields)),
            LineChart(
                "macro-scores-by-round", Column.for_score("Macro mean"), _build_round_series(report, macro_fields)
            ),
            LineChart("detection-by-round", DETECTION_RATE, detection),
            LineChart("false-alarms-by-round", FALSE_ALARM_RATE, false_alarms, from_zero=True),
        ),
    ]


def _rank_agent_baselines(report: RunReport) -> list[BaselineResult]:
    results = report.baselines.alone.values() if report.baselines else ()
    return sorted(results, key=attrgetter("test.accuracy"), reverse=True)


def _build_score_table(report: RunReport) -> DataTable:
    def build_row(name: str, score: ClassificationMetrics, train_row_count: int, epochs: int) -> list[CellValue]:
        scores = score.accuracy, score.macro_f1, score.detection_rate, score.false_alarm_rate
        return [name, *scores, score.rows, train_row_count, epochs]

    shard_sizes = [sum(agent.train_rows) for agent in report.agents]
    training = sum(shard_sizes), report.plan.rounds * report.plan.recipe.epochs
    rows = [build_row("Federation", report.test, *training)]
    if report.unseen:
        rows.append(build_row("Federation, unseen rows", report.unseen, *training))
    if report.privacy:
        rows.append(build_row("Federation, without privacy", report.privacy.test_without_privacy, *training))
    caption = (
        "The last round's model on the test split, for one seed. An attack is detected if it is classified as any "
        f"attack. {common_blocks.UNSEEN_DEFINITION} "
    )
    if report.baselines:
        alone = _rank_agent_baselines(report)
        baselines = {
            "All rows in one place": report.baselines.central,
            "Validation rows alone": report.baselines.validation_only,
            "Best agent alone": alone[0],
            "Median agent alone": alone[len(alone) // 2],
            "Worst agent alone": alone[-1],
        }
        rows += [build_row(name, result.test, result.train_rows, result.epochs) for name, result in baselines.items()]
        caption += (
            "Baselines follow the same recipe from the same initial weights, but without annealing, disclosure limits "
            "or differential privacy. Each keeps its best round on the "
            f"validation rows and stops after {EARLY_STOPPING_ROUNDS} rounds without gain; the one that trains on "
            "those rows runs to the end."
        )
        if len(alone) < sum(map(bool, shard_sizes)):
            caption += f" {len(alone)} agents, evenly spaced by size, were trained alone."
    else:
        caption += "The baselines were skipped."
    count_columns = map(Column, ("Test rows", "Training rows", "Epochs"))
    columns = [Column("Model"), ACCURACY, MACRO_F1, DETECTION_RATE, FALSE_ALARM_RATE, *count_columns]
    return DataTable("scores", caption, columns, rows)


def _build_class_table(report: RunReport) -> DataTable:
    headings = ["Precision", "Recall", "F1"]
    baseline_groups = []
    if report.baselines:
        headings += ["Recall, all in one place", "Recall, validation alone", "Mean recall, agents alone"]
        baseline_groups = [
            [report.baselines.central],
            [report.baselines.validation_only],
            _rank_agent_baselines(report),
        ]
    rows: list[list[CellValue]] = []
    for name, metrics in report.test.per_class.items():
        recalls = [fmean(result.test.per_class[name].recall for result in group) for group in baseline_groups]
        scores = metrics.precision, metrics.recall, metrics.f1, *recalls
        rows.append([name, metrics.rows, *(score if metrics.rows else None for score in scores)])
    caption = "Each class on the test split. Macro means give the same weight to every class that has test rows."
    per_class = report.test.per_class.items()
    if rare_classes := [name for name, metrics in per_class if 0 < metrics.rows < _MIN_RELIABLE_CLASS_ROWS]:
        caption += (
            f" These have under {_MIN_RELIABLE_CLASS_ROWS} rows, so their scores are mostly chance: "
            f"{', '.join(rare_classes)}."
        )
    columns = [Column("Class"), Column("Test rows"), *map(Column.for_score, headings)]
    return DataTable("classes", caption, columns, rows)


def _build_confusion_blocks(report: RunReport) -> list[Block]:
    classes, confusion = report.data.classes, report.test.confusion
    blocks: list[Block] = [
        DataTable(
            "confusion",
            "Confusion matrix: the number of test rows of each class, with a column for each predicted class.",
            [Column("True class"), *map(Column, classes)],
            [[name, *counts] for name, counts in zip(classes, confusion, strict=True)],
            layout="matrix" if len(classes) > 6 else "numbers",
        )
    ]
    if len(classes) <= _MAX_DRAWN_CLASSES:
        chart = GridChart("confusion", "shares", "True class", classes, "Predicted class", classes, confusion)
        blocks.append(ChartFigure("Confusion matrix on the test split, in percent of each true class.", [chart]))
    return blocks


def _build_curve_blocks(report: RunReport) -> list[Block]:
    candidates = ("Test split", report.curves), ("Unseen rows", report.unseen_curves)
    if not (named_curves := [(name, curves) for name, curves in candidates if curves]):
        return []
    detection_rates = [Series(name, curves.detection_rates) for name, curves in named_curves]
    precisions = [Series(name, curves.precisions) for name, curves in named_curves]
    return [
        *build_figures(
            common_blocks.CURVES_DEFINITION,
            LineChart("roc", DETECTION_RATE, detection_rates, "false-alarm-rate", from_zero=True),
            LineChart("precision-recall", PRECISION, precisions, "recall"),
        ),
        DataTable(
            "areas",
            "The areas under the ROC and precision-recall curves.",
            [Column("Rows"), *common_blocks.AREA_COLUMNS],
            [(name, curves.roc_auc, curves.average_precision) for name, curves in named_curves],
        ),
    ]


def _build_agent_blocks(report: RunReport) -> list[Block]:
    def build_chart(name: str, field: str) -> LineChart:
        all_series = _build_agent_series(report, lambda local: getattr(local.score, field) if local.score else None)
        return LineChart(f"agent-{field.replace('_', '-')}", Column.for_score(name), all_series)

    return [
        _build_shard_figure(report),
        *build_figures(
            "Each agent's local model, the round's parent plus its upload, on its own held-out rows: its part of the "
            "test split. Agents with no training rows or no held-out rows are left out.",
            build_chart("Accuracy", "accuracy"),
            build_chart("Macro precision", "macro_precision"),
            build_chart("Macro recall", "macro_recall"),
            build_chart("Macro-F1", "macro_f1"),
        ),
        _build_agent_table(report),
    ]


def _build_shard_figure(report: RunReport) -> ChartFigure:
    agents, classes, names = report.agents, report.data.classes, _get_agent_names(report)
    agent_indices = sampling.select_representative_agents([sum(agent.train_rows) for agent in agents])
    class_sizes = [sum(counts) for counts in zip(*(agent.train_rows for agent in agents), strict=True)]
    class_indices = sorted(sorted(range(len(classes)), key=lambda index: -class_sizes[index])[:_MAX_DRAWN_CLASSES])
    caption = "Shards by class. A circle's area is the number of training rows."
    if len(agent_indices) < len(agents):
        caption += f" {len(agent_indices)} of the {len(agents):,} agents are drawn, evenly spaced by size."
    if len(class_indices) < len(classes):
        caption += f" The {len(class_indices)} largest of the {len(classes)} classes are drawn."
    counts = [[agents[agent].train_rows[index] for index in class_indices] for agent in agent_indices]
    agent_names, class_names = [names[index] for index in agent_indices], [classes[index] for index in class_indices]
    return ChartFigure(caption, [GridChart("shards", "circles", "Agent", agent_names, "Class", class_names, counts)])


def _build_agent_table(report: RunReport) -> DataTable:
    rows: list[list[CellValue]] = []
    for name, agent in zip(_get_agent_names(report), report.agents, strict=True):
        baseline = report.baselines.alone.get(agent.name) if report.baselines else None
        scores = agent.rounds[-1].score if agent.rounds else None, agent.final, baseline.test if baseline else None
        counts = sum(map(bool, agent.train_rows)), sum(agent.train_rows), sum(agent.held_out_rows)
        rows.append([name, agent.gateway, *counts, *(score.accuracy if score else None for score in scores)])
    columns = [
        *map(Column, ("Agent", "Gateway", "Classes", "Training rows", "Held-out rows")),
        *map(Column.for_score, ("Local model, own rows", "Global model, own rows", "Trained alone, test split")),
    ]
    caption = "Every agent's shard, and the accuracy of its last local model and of the last global model."
    return DataTable("agents", caption, columns, rows)


def _build_election_blocks(report: RunReport) -> list[Block]:
    rounds = report.rounds
    sites = list(dict.fromkeys(site for round in rounds for site in round.election))
    all_series = [Series(site, [round.election.get(site) for round in rounds]) for site in sites]
    return [
        *build_figures(
            "The election. The gateway whose merge of its agents does best on the validation rows leads the round.",
            LineChart("election", Column.for_score("Accuracy of input"), all_series),
        ),
        DataTable(
            "leaders",
            "The number of rounds that each gateway led.",
            [Column("Gateway"), Column("Rounds led")],
            [(site, sum(round.leader == site for round in rounds)) for site in sites],
        ),
    ]


def _build_defence_blocks(report: RunReport) -> list[Block]:
    senders = defaultdict(list)
    for round in report.rounds:
        for exclusion in round.excluded:
            senders[round.round, exclusion.by, exclusion.reason].append(exclusion.sender)
    blocks: list[Block] = []
    if attack := report.plan.attack:
        blocks.append(Paragraph(f"The first agents and gateways attacked: {common_blocks.describe_attack(attack)}."))
    if report.plan.recipe.screen_margin is None:
        blocks.append(Paragraph("The screen was off."))
    elif not senders:
        blocks.append(Paragraph("The screen left out no update or input."))
    if senders:
        caption = (
            "What the screen left out. On the validation rows, each made its parent worse alone (harms-parent), or "
            "that and the merge of the others too (harms-merge). An honest update can do so."
        )
        columns = list(map(Column, ("Round", "Left out by", "Reason", "Senders")))
        rows = [(*key, ", ".join(names)) for key, names in senders.items()]
        blocks.append(DataTable("exclusions", caption, columns, rows, key_count=3, layout="text"))
    return blocks


def _build_cost_blocks(report: RunReport) -> list[Block]:
    sentences = [f"Times are wall-clock, with all nodes sharing {report.origin.machine.cores} cores."]
    if report.baselines:
        sentences.append("The baselines trained at the same time; --no-baselines leaves them out.")
    sentences.append("A transaction's time runs from sending to the receipt.")
    if report.embedded_chain:
        sentences.append("The embedded chain mines at once, so it has no wait for a block.")
    sentences.append(
        "In one process no update crosses a socket, so commit to install is not measured, and a round's time is only "
        "computation."
        if report.in_process
        else "Commit to install runs from sending the transaction until the last agent has verified and installed the "
        "model. The first round includes start-up."
    )
    time_fields = {
        "Whole round": "seconds",
        "Transaction": "transaction_seconds",
        "Commit to install": "install_seconds",
    }
    training, uploads = (_build_agent_series(report, attrgetter(name)) for name in ("training_seconds", "upload_bytes"))
    gas = _build_round_series(report, {"": "gas"})
    return [
        *build_figures(
            " ".join(sentences),
            LineChart("training-time", Column("Local training (s)"), training, from_zero=True),
            LineChart("upload", Column("Upload (kB)", scale=0.001), uploads, from_zero=True),
            LineChart("latency", Column("Time (s)"), _build_round_series(report, time_fields), from_zero=True),
            LineChart("gas", Column("Gas"), gas, from_zero=True),
        ),
        _build_round_table(report),
    ]


def _build_round_table(report: RunReport) -> DataTable:
    get_values = attrgetter(
        *("leader", "validation_accuracy", "test.accuracy", "best_agent_accuracy", "worst_agent_accuracy", "gas"),
        *("transaction_seconds", "install_seconds", "seconds"),
    )
    columns = [
        *map(Column, ("Round", "Leader")),
        *map(Column.for_score, ("Election", "Test", "Best agent", "Worst agent")),
        Column("Gas"),
        *(Column(f"{name} (s)", 3) for name in ("Transaction", "Install", "Round")),
    ]
    rows = [
        [f"{round.round} (held)" if round.kind == "held" else round.round, *get_values(round)]
        for round in report.rounds
    ]
    return DataTable("rounds", "Every round's accuracy and cost.", columns, rows)
