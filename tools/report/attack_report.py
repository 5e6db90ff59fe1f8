"""The schema of `attacks.json`."""

from collections.abc import Sequence
from statistics import fmean

from msgspec import Struct

from tools.federation.experiment import ExperimentPlan
from tools.report.run_report import DatasetSummary, MetricsSummary, RunProvenance


class AttackCaseResult(Struct, frozen=True):
    """A plan's scores, one for each seed."""

    plan: ExperimentPlan
    scores: list[MetricsSummary]  # on the test split
    unseen: list[MetricsSummary | None] = []  # on its unseen rows; empty in the reports of release 0.1.0

    @property
    def accuracy(self) -> float:
        return fmean(score.accuracy for score in self.scores)

    @property
    def macro_f1(self) -> float:
        return fmean(score.macro_f1 for score in self.scores)


class AttackStudyReport(Struct, frozen=True, kw_only=True):
    version: int = 1
    origin: RunProvenance
    data: DatasetSummary
    seeds: Sequence[int]
    undefended: AttackCaseResult  # no attack, and the same merge
    defended: list[AttackCaseResult]  # the case without an attack is first
    plain: list[AttackCaseResult]
