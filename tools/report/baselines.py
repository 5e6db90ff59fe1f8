"""Non-federated baselines for the same network.

Each baseline trains the federation's genesis model with its recipe, for at most as many rounds. The round with
the best validation accuracy is scored on the full test split.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from models.rows import LabeledRows
from models.training.backends import get_train_function
from tools.federation.experiment import AgentShard, Experiment
from tools.report.run_report import BaselineComparison, BaselineResult
from tools.report.sampling import select_representative_agents
from tools.report.scores import evaluate_model

# The number of rounds without a gain in validation accuracy after which a baseline stops.
EARLY_STOPPING_ROUNDS = 3


def measure_baselines(experiment: Experiment) -> BaselineComparison:
    shards = experiment.shards
    pooled = LabeledRows(
        experiment.test.schema,
        np.concatenate([shard.train.x for shard in shards]),
        np.concatenate([shard.train.y for shard in shards]),
    )
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        train_baseline = partial(_train_baseline, experiment)
        central, validation_only = (
            pool.submit(train_baseline, pooled),
            pool.submit(train_baseline, experiment.validation),
        )
        agent_futures = {shard.agent: pool.submit(train_baseline, shard.train) for shard in _select_shards(shards)}
    agent_results = {name: future.result() for name, future in agent_futures.items()}
    return BaselineComparison(central.result(), validation_only.result(), agent_results)


def _select_shards(shards: tuple[AgentShard, ...]) -> list[AgentShard]:
    """Return a sample of `shards`: with many agents, evaluating each would cost far more than the training."""
    non_empty_shards = [shard for shard in shards if len(shard.train)]
    return [
        non_empty_shards[index]
        for index in select_representative_agents([len(shard.train) for shard in non_empty_shards])
    ]


def _train_baseline(experiment: Experiment, rows: LabeledRows) -> BaselineResult:
    plan, train_update = experiment.plan, get_train_function(experiment.plan.recipe.network)
    model = best_model = experiment.genesis
    best_round, best_accuracy = 0, -1.0
    for round in range(1, plan.rounds + 1):
        if round > best_round + EARLY_STOPPING_ROUNDS:
            break
        seed = int(np.random.SeedSequence([plan.seed, round]).generate_state(1)[0])
        model = model.apply_update(train_update(model, rows, seed))
        accuracy = evaluate_model(model, experiment.validation).accuracy
        # Early stopping is invalid on the training rows, so the validation-only baseline runs all rounds.
        if accuracy > best_accuracy or rows is experiment.validation:
            best_model, best_round, best_accuracy = model, round, accuracy
    return BaselineResult(len(rows), best_round * plan.recipe.epochs, evaluate_model(best_model, experiment.test))
