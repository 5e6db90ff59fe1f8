"""Measures what a run's differential privacy costs in accuracy."""

from dataclasses import replace

from models.metrics import ClassificationMetrics
from models.privacy.budget import PRIVACY_UNIT
from tools.federation.experiment import Experiment
from tools.report.run_report import PrivacyReport
from tools.report.scores import evaluate_model


def measure_privacy_cost(experiment: Experiment, test_metrics: ClassificationMetrics) -> PrivacyReport | None:
    """Simulate `experiment` without privacy, and compare with `test_metrics`. Return None if it has no privacy."""
    if (budget := experiment.plan.privacy) is None:
        return None
    from tools.federation.simulation import simulate_federation  # This loads the chain's libraries.

    shards = tuple(replace(shard, privacy=None) for shard in experiment.shards)
    metrics = evaluate_model(simulate_federation(replace(experiment, shards=shards)), experiment.test)
    return PrivacyReport(budget.epsilon, budget.delta, PRIVACY_UNIT, metrics, metrics.accuracy - test_metrics.accuracy)
