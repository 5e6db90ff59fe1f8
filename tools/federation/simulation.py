"""Simulates a federation's training and aggregation, without keys or a chain."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

from fog_gateway.rounds.aggregator import RoundAggregator
from models.aggregation.validation import count_correct_predictions
from models.model import Model
from models.recipe import TrainerName
from tools.federation import poisoning
from tools.federation.experiment import AgentShard, Experiment

# Maps (shard, parent model, round number) to an agent's update, which is empty if it has no training rows.
UpdateFunction = Callable[[AgentShard, Model, int], bytes]


def train_honest_update(shard: AgentShard, parent: Model, round_number: int, trainer: TrainerName = "numba") -> bytes:
    return shard.train_update(parent, round_number, trainer)[0]


def simulate_rounds(experiment: Experiment, update_function: UpdateFunction | None = None) -> Iterator[Model]:
    """Yield the model after each round."""
    update_function = update_function or partial(train_honest_update, trainer=experiment.plan.trainer)
    model = experiment.genesis
    best_count = count_correct_predictions(model, experiment.validation)
    for round_number in range(1, experiment.plan.rounds + 1):
        aggregator = RoundAggregator(model, experiment.validation, len(experiment.sites))
        participants = experiment.select_participants(round_number)
        honest_updates = {
            shard.agent: update_function(shard, model, round_number) if shard.agent in participants else b""
            for shard in experiment.shards
        }
        uploads, inputs = poisoning.poison_updates(experiment, model, round_number, honest_updates)
        for site in set(experiment.sites) - set(inputs):
            site_updates = {agent: uploads[agent] for agent in experiment.get_site_agents(site) if uploads[agent]}
            inputs[site], _ = aggregator.merge_site_updates(site_updates)
        updates = aggregator.screen_inputs(tuple(inputs.items())).accepted_updates
        merged_model, best_count = aggregator.select_model(updates, aggregator.score_updates(updates), best_count)
        model = merged_model or model
        yield model


def simulate_federation(experiment: Experiment, update_function: UpdateFunction | None = None) -> Model:
    """Return the final model, which equals that of `blockhfl federate`."""
    return deque(simulate_rounds(experiment, update_function), maxlen=1).pop()
