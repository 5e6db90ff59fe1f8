"""Partitions a data set among the agents of a federation."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from msgspec import structs

from models.arrays import AnyArray, FloatArray, IntArray
from models.model import Model
from models.privacy.budget import PrivacyBudget
from models.recipe import PRESETS, Recipe, TrainerName
from models.rows import LabeledRows
from models.sampling import SplitIndices, partition_dirichlet, split_stratified
from models.training.local_update import train_local_update
from tools.federation.fixed_split import split_with_test_mask

# The difference of two values below this magnitude fits a float32.
_MAX_MAGNITUDE = np.finfo(np.float32).max / 2
# Separates the selection of participants from the other random streams of a seed.
_PARTICIPATION_STREAM = 1


PoisoningAttackName = Literal["sign-flip", "scale", "noise", "label-flip", "little-is-enough"]


@dataclass(frozen=True)
class PoisoningAttack:
    """An attack by the first `agents` agents and the first `gateways` gateways."""

    name: Literal[PoisoningAttackName, "plugin"]
    agents: int = 0
    gateways: int = 0


@dataclass(frozen=True)
class ExperimentPlan:
    agents: int = 4
    gateways: int = 3
    rounds: int = 10
    alpha: float = 0.5
    seed: int = 0
    recipe: Recipe = PRESETS["default"]
    trainer: TrainerName = "numba"
    attack: PoisoningAttack | None = None
    participation: float = 1.0  # the fraction of the agents with training rows that trains in each round
    privacy: PrivacyBudget | None = None

    def __post_init__(self) -> None:
        if self.recipe.annealing_rounds:  # A run is one annealing cycle.
            object.__setattr__(self, "recipe", structs.replace(self.recipe, annealing_rounds=self.rounds))

    def count_participants(self, candidate_count: int) -> int:
        """Return FedAvg's max(floor(C * K), 1). The rounding undoes the representation error, as in 0.29 * 100."""
        return max(1, math.floor(round(self.participation * candidate_count, 6)))


@dataclass(frozen=True, eq=False)
class AgentShard:
    """An agent's rows. `held_out` is its partition of the test split, with the agent's class distribution."""

    agent: str
    site: str
    seed: int
    train: LabeledRows
    held_out: LabeledRows
    privacy: PrivacyBudget | None = None

    @cached_property
    def released_rows(self) -> LabeledRows:
        """The only rows that an update may depend on: `train`, or its synthetic rows with `privacy`."""
        if self.privacy is None:
            return self.train
        from models.privacy import accountant, synthesis  # These load OpenDP.

        return synthesis.synthesize_rows(self.train, accountant.compute_release_cost(self.privacy))

    def train_update(self, parent: Model, round_number: int, trainer: TrainerName) -> tuple[bytes, float]:
        """Return the update of an in-process agent, which is empty without rows, and the training time in seconds."""
        if not len(self.train):
            return b"", 0.0
        return train_local_update(parent, self.released_rows, self.seed, round_number, trainer)


@dataclass(frozen=True, eq=False)
class Experiment:
    plan: ExperimentPlan
    genesis: Model
    validation: LabeledRows
    test: LabeledRows
    sites: tuple[str, ...]
    shards: tuple[AgentShard, ...]

    @property
    def attacker_shards(self) -> tuple[AgentShard, ...]:
        return self.shards[: self.plan.attack.agents] if self.plan.attack else ()

    @property
    def byzantine_sites(self) -> tuple[str, ...]:
        return self.sites[: self.plan.attack.gateways] if self.plan.attack else ()

    def get_site_agents(self, site: str) -> tuple[str, ...]:
        return tuple(shard.agent for shard in self.shards if shard.site == site)

    def select_participants(self, round_number: int) -> frozenset[str]:
        """Return the agents that train in a round: a seeded sample, across all sites, of those with training rows."""
        candidates = [shard.agent for shard in self.shards if len(shard.train)]
        order = np.random.default_rng([self.plan.seed, round_number, _PARTICIPATION_STREAM]).permutation(
            len(candidates)
        )
        return frozenset(candidates[index] for index in order[: self.plan.count_participants(len(candidates))])


def assign_rows(
    rows: LabeledRows, plan: ExperimentPlan, agent_indices: IntArray | None = None, test_mask: AnyArray | None = None
) -> tuple[SplitIndices, IntArray]:
    """Return the splits, and each row's agent index, which has no meaning for a validation row."""
    split = (
        split_stratified(rows.y, plan.seed) if test_mask is None else split_with_test_mask(rows.y, test_mask, plan.seed)
    )
    if agent_indices is None:
        agent_indices = np.zeros(len(rows), np.int32)
        partitioned_indices = np.concatenate([split.train, split.test])
        agent_indices[partitioned_indices] = partition_dirichlet(
            rows.y[partitioned_indices], plan.agents, plan.alpha, plan.seed
        )
    return split, agent_indices


def prepare_experiment(
    rows: LabeledRows, plan: ExperimentPlan, agent_indices: IntArray | None = None, test_mask: AnyArray | None = None
) -> Experiment:
    """Return the splits, shards and genesis model.

    `agent_indices` replaces the Dirichlet partition, and `test_mask` replaces the random test split.
    """
    split, agent_indices = assign_rows(rows, plan, agent_indices, test_mask)
    sites = tuple(f"site-{index + 1}" for index in range(plan.gateways))
    train_indices, test_indices = (
        _group_by_agent(row_indices, agent_indices, plan.agents) for row_indices in (split.train, split.test)
    )
    shards = tuple(
        AgentShard(
            f"agent-{index + 1}",
            sites[index % len(sites)],
            int(np.random.SeedSequence([plan.seed, index]).generate_state(1)[0]),
            rows.select_rows(train_indices[index]),
            rows.select_rows(test_indices[index]),
            plan.privacy,
        )
        for index in range(plan.agents)
    )
    validation = rows.select_rows(split.validation)
    # The genesis model is public, so with privacy its feature ranges must not come from the agents' rows.
    feature_bounds = _compute_feature_bounds([validation] if plan.privacy else [shard.train for shard in shards])
    genesis = Model.create_genesis(plan.recipe, validation, plan.seed, feature_bounds)
    return Experiment(plan, genesis, validation, rows.select_rows(split.test), sites, shards)


def _group_by_agent(row_indices: AnyArray, agent_indices: IntArray, agent_count: int) -> list[AnyArray]:
    """Return each agent's subset of `row_indices`, in the original order."""
    end_offsets = np.cumsum(np.bincount(agent_indices[row_indices], minlength=agent_count))
    return np.split(row_indices[np.argsort(agent_indices[row_indices], kind="stable")], end_offsets[:-1])


def _compute_feature_bounds(row_sets: list[LabeledRows]) -> FloatArray:
    """Return each feature's minimum and maximum in `row_sets`, for min-max scaling.

    A table stores infinity as the largest float32, which would scale all other values to one point. It is
    excluded here, and later clamped to the nearest bound.
    """
    minimums, maximums = np.outer([_MAX_MAGNITUDE, -_MAX_MAGNITUDE], np.ones(row_sets[0].x.shape[1], np.float32))
    for rows in row_sets:
        features = rows.x
        is_finite = (features > -_MAX_MAGNITUDE) & (features < _MAX_MAGNITUDE)
        minimums = np.minimum(minimums, features.min(axis=0, where=is_finite, initial=_MAX_MAGNITUDE))
        maximums = np.maximum(maximums, features.max(axis=0, where=is_finite, initial=-_MAX_MAGNITUDE))
    return np.where(minimums <= maximums, [minimums, maximums], np.float32(0))
