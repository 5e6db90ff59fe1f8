"""The warnings, columns and sections that the reports of runs, sweeps and attack studies share."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import msgspec

from models.metrics import ClassificationMetrics
from models.privacy.budget import PRIVACY_UNIT
from tools.console import format_percent
from tools.federation.experiment import ExperimentPlan, PoisoningAttack
from tools.report.document import Block, Column, DataTable, Paragraph, Section
from tools.report.run_report import DatasetSummary, MetricsSummary, RunProvenance

ACCURACY = Column.for_score("Accuracy")
UNSEEN_ACCURACY = Column.for_score("Accuracy, unseen rows")
MACRO_F1 = Column.for_score("Macro-F1")
DETECTION_RATE = Column.for_score("Attacks detected")
FALSE_ALARM_RATE = Column.for_score("False alarms")
PRECISION = Column.for_score("Precision")
AREA_COLUMNS = (Column.for_score("ROC AUC"), Column.for_score("Average precision"))

UNSEEN_DEFINITION = "A test row is unseen if no training row gives the network the same input."
CURVES_DEFINITION = "ROC and precision-recall curves of the attack classes' total probability, on the test split."


def describe_constant_prediction(score: ClassificationMetrics | MetricsSummary) -> str | None:
    """Return what is wrong with a model that calls no attack, or every normal row, an attack. Otherwise None."""
    if score.detection_rate == 0:
        return "detects no attack in the test split"
    if score.false_alarm_rate == 1:
        return "flags every normal row of the test split"
    return None


def describe_attack(attack: PoisoningAttack) -> str:
    return f"{attack.name} (attacking agents: {attack.agents}, Byzantine gateways: {attack.gateways})"


def list_privacy_warnings(plans: Iterable[ExperimentPlan]) -> list[str]:
    """Return the warning for a sweep or an attack study, if any of its `plans` has differential privacy."""
    if not (budgets := dict.fromkeys(plan.privacy for plan in plans if plan.privacy)):
        return []
    settings = "; ".join(f"epsilon {budget.epsilon:g}, delta {budget.delta:g}" for budget in budgets)
    return [
        f"Differential privacy: {settings}, for {PRIVACY_UNIT} in one run. The noise is not seeded, so runs with the "
        "same seed also differ by their noise. The guarantee does not cover this report."
    ]


def list_leak_warnings(data: DatasetSummary) -> list[str]:
    return [
        f'Column "{leak.column}" alone predicts {"the class" if leak.of == "class" else "attack against normal"} on '
        f"{format_percent(leak.accuracy)} of rows. If it is a leak, the scores are too high: exclude it with --drop."
        for leak in data.giveaways
    ]


def describe_plan(plan: ExperimentPlan, data: DatasetSummary) -> str:
    partition = "the data's own sites" if data.sites else f"Dirichlet alpha {plan.alpha:g}"
    return (
        f"gateways: {plan.gateways} · rounds: {plan.rounds:,} · network: {plan.recipe.network} · "
        f"classes: {len(data.classes)} · {partition}"
    )


def build_method_section(
    origin: RunProvenance, plan: ExperimentPlan, data: DatasetSummary, notes: Sequence[str]
) -> Section:
    split = (
        "The test rows were selected with --test or --split-by, and each class of the others was split 90/10 into "
        "training and validation rows."
        if data.has_fixed_test_split
        else "Each class was split 80/10/10 into training, validation and test rows."
    )
    sentences = [
        f"{data.rows:,} of the {data.rows_read:,} rows read were kept. {split}",
        "The validation rows elect leaders; the test rows take no part in training or election.",
        *([] if data.giveaways else ["No single column was found to predict the label."]),
        *notes,
    ]
    blocks: list[Block] = [Paragraph(" ".join(sentences))]
    dropped_by_reason = defaultdict(list)
    for item in data.dropped:
        dropped_by_reason[item.why].append(item.what)
    if dropped_rows := [(reason, ", ".join(items)) for reason, items in dropped_by_reason.items()]:
        columns = [Column("Reason"), Column("Left out")]
        blocks.append(DataTable("dropped", "What was left out.", columns, dropped_rows, layout="text"))
    recipe_fields = msgspec.to_builtins(plan.recipe).items()
    method_rows = [
        ("Command", origin.command),
        ("Recipe", ", ".join(f"{name}={value}" for name, value in recipe_fields)),
        ("Features", ", ".join(data.features)),
        ("SHA-256 of the rows kept", data.sha256),
        ("Versions", ", ".join(f"{name} {version}" for name, version in origin.versions.items())),
        ("Machine", str(origin.machine)),
    ]
    columns = [Column("Item"), Column("Value")]
    blocks.append(DataTable("method", "How to repeat this.", columns, method_rows, layout="text"))
    return Section("Data and method", blocks)
