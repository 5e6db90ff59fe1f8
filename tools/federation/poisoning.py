"""Poisoning attacks, for measuring the defence. No deployed agent or gateway has this code.

Attackers collude, and see every honest update of the round before they send their own.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from models import plugins
from models.aggregation import fedavg, merge, update_file
from models.model import Model
from models.rows import LabeledRows
from models.training.local_update import train_local_update
from models.weight_vectors import stack_weights, unflatten_weights
from models.weights import Weights, compute_bucket_union
from tools.federation.experiment import AgentShard, Experiment, PoisoningAttack

SIGN_FLIP_FACTOR = -4.0
SCALE_FACTOR = 100.0
NOISE_STANDARD_DEVIATION = 1.0
LITTLE_IS_ENOUGH_Z_SCORE = 1.5


def poison_updates(
    experiment: Experiment, parent: Model, round: int, honest_updates: Mapping[str, bytes]
) -> tuple[dict[str, bytes], dict[str, bytes]]:
    """Return the update that each agent uploads, and the input that each Byzantine gateway signs, by site.

    A Byzantine gateway has the rows that all its agents train on. An attacker that does not train in this round uploads
    nothing.
    """
    attack = experiment.plan.attack
    if attack is None:
        return dict(honest_updates), {}
    forge_weights = _create_update_forger(attack, experiment, parent, round, honest_updates)

    def forge_update(shards: Sequence[AgentShard]) -> Weights:
        """Attackers state their true numbers of rows."""
        return fedavg.attach_row_count(
            forge_weights(shards), sum(len(shard.released_rows) for shard in shards), parent.spec.recipe
        )

    uploads = {
        shard.agent: update_file.encode_update(forge_update([shard]), parent.spec.recipe.quantize)
        for shard in experiment.attacker_shards
        if honest_updates[shard.agent]
    }
    inputs = {
        site: update_file.encode_update(forge_update(shards))
        for site in experiment.byzantine_sites
        if (shards := [shard for shard in experiment.shards if shard.site == site and honest_updates[shard.agent]])
    }
    return {**honest_updates, **uploads}, inputs


def _create_update_forger(
    attack: PoisoningAttack, experiment: Experiment, parent: Model, round: int, honest_updates: Mapping[str, bytes]
) -> Callable[[Sequence[AgentShard]], Weights]:
    spec, plan = parent.spec, experiment.plan

    def aggregate_honest_updates(shards: Sequence[AgentShard]) -> Weights:
        return merge.aggregate_updates(
            [update_file.decode_update(honest_updates[shard.agent], spec) for shard in shards], spec.recipe
        )

    def train_on_flipped_labels(shards: Sequence[AgentShard]) -> Weights:
        """All attackers apply the same class permutation to their labels."""
        class_count = len(spec.schema.classes)
        features = np.concatenate([shard.released_rows.x for shard in shards])
        labels = (
            np.concatenate([shard.released_rows.y for shard in shards]) + 1 + plan.seed % max(class_count - 1, 1)
        ) % class_count
        update_bytes, _ = train_local_update(
            parent, LabeledRows(spec.schema, features, labels), shards[0].seed, round, plan.trainer
        )
        return update_file.decode_update(update_bytes, spec)

    def generate_noise_update(shards: Sequence[AgentShard]) -> Weights:
        rng, honest_update = np.random.default_rng([shards[0].seed, round]), aggregate_honest_updates(shards)
        noise_tensors = {
            name: NOISE_STANDARD_DEVIATION * rng.standard_normal(tensor.shape, np.float32)
            for name, tensor in sorted(honest_update.tensors.items())
        }
        return replace(honest_update, tensors=noise_tensors)

    def decode_honest_updates() -> list[Weights]:
        return [update_file.decode_update(data, spec) for data in honest_updates.values() if data]

    def call_attack_plugin(shards: Sequence[AgentShard]) -> Weights:
        attack_function, updates = plugins.get_active_plugins().attack, decode_honest_updates()
        assert attack_function
        own_update = aggregate_honest_updates(shards).reindex_embedding(compute_bucket_union(updates))
        vectors, rng = stack_weights([own_update, *updates]), np.random.default_rng([shards[0].seed, round])
        return unflatten_weights(attack_function(vectors[0], vectors[1:], rng), own_update)

    match attack.name:
        case "sign-flip":
            return lambda shards: aggregate_honest_updates(shards) * SIGN_FLIP_FACTOR
        case "scale":
            return lambda shards: train_on_flipped_labels(shards) * SCALE_FACTOR
        case "noise":
            return generate_noise_update
        case "label-flip":
            return train_on_flipped_labels
        case "little-is-enough":
            shifted_update = _shift_below_mean(decode_honest_updates())
            return lambda shards: shifted_update
        case "plugin":
            return call_attack_plugin


def _shift_below_mean(updates: Sequence[Weights]) -> Weights:
    """Return mean - z * deviation for each weight (Baruch, Baruch and Goldberg, "A Little Is Enough")."""
    mean = fedavg.aggregate_mean(updates)
    aligned_updates = [update.reindex_embedding(mean.buckets).tensors for update in updates]
    tensors = {
        name: tensor
        - np.float32(LITTLE_IS_ENOUGH_Z_SCORE) * np.std([update[name] for update in aligned_updates], axis=0)
        for name, tensor in mean.tensors.items()
    }
    return replace(mean, tensors=tensors)
