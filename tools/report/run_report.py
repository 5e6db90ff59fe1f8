"""The schema of `report.json`. Scores are fractions, or None if there were no rows to score."""

from pathlib import Path
from typing import Self

import msgspec
from msgspec import Struct

from models.metrics import ClassificationMetrics
from models.tables import DroppedItem, LeakingColumn
from tools.federation.experiment import ExperimentPlan
from tools.report.curves import DetectionCurves
from tools.report.machine_info import MachineInfo
from wire.service import shutdown


class MetricsSummary(Struct, frozen=True):
    """Classification metrics without the per-class values, stored for each agent and round."""

    accuracy: float
    macro_precision: float
    macro_recall: float
    macro_f1: float
    false_alarm_rate: float | None
    detection_rate: float | None

    @classmethod
    def from_metrics(cls, metrics: ClassificationMetrics) -> Self:
        return msgspec.convert(metrics, cls, from_attributes=True)


class LocalRoundReport(Struct, frozen=True):
    """`score` is of the round's parent plus the agent's upload, on the agent's held-out rows."""

    round: int
    score: MetricsSummary | None
    training_seconds: float
    upload_bytes: int


class AgentReport(Struct, frozen=True):
    name: str
    gateway: str
    train_rows: list[int]  # by class
    held_out_rows: list[int]
    rounds: list[LocalRoundReport]  # empty without training rows
    final: MetricsSummary | None  # the last global model on this agent's held-out rows


class ExclusionReport(Struct, frozen=True):
    """An agent excluded by its gateway, or a gateway excluded by the quorum."""

    sender: str
    by: str
    reason: str


class RoundReport(Struct, frozen=True, kw_only=True):
    round: int
    kind: str
    leader: str
    election: dict[str, float]  # the validation accuracy of each gateway's input
    excluded: list[ExclusionReport]
    cid: str
    manifest: str
    validation_accuracy: float
    test: MetricsSummary
    best_agent_accuracy: float | None
    worst_agent_accuracy: float | None
    slowest_training_seconds: float
    upload_bytes: int  # of all agents
    transaction: str
    gas: int
    transaction_seconds: float
    install_seconds: float | None  # from sending the transaction to the last install; None in one process
    seconds: float  # from the previous commit to this one


class BaselineResult(Struct, frozen=True):
    train_rows: int
    epochs: int  # of the model that was scored
    test: ClassificationMetrics


class BaselineComparison(Struct, frozen=True):
    central: BaselineResult
    validation_only: BaselineResult
    alone: dict[str, BaselineResult]  # by agent


class PrivacyReport(Struct, frozen=True):
    """The guarantee for each agent's updates, and its cost against the same federation without privacy."""

    epsilon: float
    delta: float
    unit: str
    test_without_privacy: ClassificationMetrics
    accuracy_cost: float  # the accuracy without privacy minus that with it


class DatasetSummary(Struct, frozen=True):
    rows_read: int
    rows: int
    sha256: str  # of the retained rows' features and classes
    features: tuple[str, ...]
    classes: tuple[str, ...]
    sites: tuple[str, ...]  # with --partition-by, the value that each agent holds
    dropped: tuple[DroppedItem, ...]
    giveaways: tuple[LeakingColumn, ...]
    has_fixed_test_split: bool = False  # --test or --split-by selected the test rows


class RunProvenance(Struct, frozen=True):
    command: str
    versions: dict[str, str]
    machine: MachineInfo


class RunReport(Struct, frozen=True, kw_only=True):
    version: int = 1
    origin: RunProvenance
    plan: ExperimentPlan
    in_process: bool
    embedded_chain: bool
    data: DatasetSummary
    validation_rows: int
    test: ClassificationMetrics
    unseen: ClassificationMetrics | None  # the test rows whose encoded features no training row has
    curves: DetectionCurves | None = None  # None unless the test split has normal and attack rows
    unseen_curves: DetectionCurves | None = None
    baselines: BaselineComparison | None
    privacy: PrivacyReport | None = None
    rounds: list[RoundReport]
    agents: list[AgentReport]


def write_json(path: Path, value: object) -> None:
    with shutdown.defer_exit():
        path.write_bytes(msgspec.json.format(msgspec.json.encode(value)) + b"\n")
