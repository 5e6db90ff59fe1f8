"""A federation's hyperparameters. The recipe is stored in the model file, so every node uses the same one."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, structs

NetworkName = Literal["buckets", "cnn", "lstm", "transformer", "plugin"]
MergeRule = Literal["mean", "median", "trimmed-mean", "by-rows", "krum", "plugin"]
# A per-agent setting. Both trainers follow the recipe.
TrainerName = Literal["numba", "keras"]

# The networks that have Numba kernels. The others train only with Keras.
COMPILED_NETWORKS: tuple[NetworkName, ...] = ("buckets", "cnn")

# The last part of an annealing cycle, as a fraction of its rounds, over which the learning rate falls.
_ANNEALED_FRACTION = 0.7


class Recipe(Struct, frozen=True, forbid_unknown_fields=True):
    """A field that is UNSET, which is falsy, is not serialized. Release 0.1.0 lacks those fields."""

    network: NetworkName = "buckets"
    epochs: Annotated[int, Meta(ge=1, le=1000)] = 5
    batch_size: Annotated[int, Meta(ge=1, le=65536)] = 32
    learning_rate: Annotated[float, Meta(gt=0, le=1)] = 1e-2
    # The fraction by which the learning rate decays, linearly, over a round's epochs.
    decay: Annotated[float, Meta(ge=0, le=1)] = 1.0
    # Adam's epsilon. Much smaller gradients have no effect, so a converged agent sends an update with a small norm.
    epsilon: Annotated[float, Meta(ge=1e-9, le=1)] = 2e-3
    # Reference rows per local row, for the starter model.
    rehearsal: Annotated[float, Meta(ge=0, le=10)] = 0.3
    # The number of normal reference rows to search for hard negatives, which resemble the agent's attack rows.
    # Training on them keeps a few attack labels from generalizing to a whole protocol. 0 disables rehearsal,
    # since the reference rows represent only the traffic of a starter model.
    lookalike_search: Annotated[int, Meta(ge=0, le=1 << 16)] = 0
    # The aggregation rule, at both tiers.
    merge: MergeRule = "mean"
    # Weight each update by its L2 norm in the mean.
    weigh_by_length: bool = True
    # Add log(local class prior / federation class prior) to the logits during training.
    balance: bool = True
    # Upload 8-bit updates.
    quantize: bool = True
    # Hold a round whose validation accuracy is this far below the best so far. 1 never holds.
    hold_margin: Annotated[float, Meta(ge=0, le=1)] = 0.02
    # The maximum L2 norm of an update. Larger updates are scaled down.
    clip: Annotated[float, Meta(gt=0, le=1e6)] | None = 12.0
    # Exclude an update that raises the aggregate's validation loss by more than this times its weight fraction.
    screen_margin: Annotated[float, Meta(ge=0, le=1)] | None = 0.005
    # Generated rows per local row, on which the bucket network preserves its parent's predictions.
    distillation: Annotated[float, Meta(gt=0, le=10)] | UnsetType = UNSET
    # With `weigh_by_length`, weight each embedding row by its own L2 norm.
    merge_by_bucket: bool | UnsetType = UNSET
    # The length of a cycle of rounds, towards whose end the learning rate falls linearly.
    annealing_rounds: Annotated[int, Meta(ge=1)] | UnsetType = UNSET
    # A gateway accepts an agent's excluded update at a smaller scale, if it then lowers the validation loss.
    backtracking: bool | UnsetType = UNSET
    # The number of attackers that Krum assumes in each merge. By default, as many as it tolerates.
    krum_attackers: Annotated[int, Meta(ge=0, le=1 << 16)] | UnsetType = UNSET
    # FedProx: the local loss gains proximal_mu / 2 times the squared distance from the parent's weights.
    proximal_mu: Annotated[float, Meta(gt=0, le=1000)] | UnsetType = UNSET
    # FedAdam: the merged update is the pseudo-gradient of an Adam step with this learning rate.
    server_learning_rate: Annotated[float, Meta(gt=0, le=10)] | UnsetType = UNSET
    # For ablations: train without the limits of `models.training.disclosure`.
    unlimited_disclosure: bool | UnsetType = UNSET
    # The names and digests of the merge and network plug-ins. They are only compared, and never used to load code.
    plugins: tuple[Annotated[str, Meta(max_length=512)], ...] | UnsetType = UNSET

    @property
    def format_version(self) -> int:
        """The lowest model format version that can store this recipe."""
        has_later_field = any(
            field.default is UNSET and getattr(self, field.name) is not UNSET for field in structs.fields(self)
        )
        has_later_value = self.network not in COMPILED_NETWORKS or self.merge not in ("mean", "median", "trimmed-mean")
        return 2 if has_later_field or has_later_value else 1

    @property
    def counts_rows(self) -> bool:
        """Whether an update states its number of training rows."""
        return self.merge in ("by-rows", "plugin")

    @property
    def merges_by_bucket(self) -> bool:
        is_mean_by_norm = self.merge == "mean" and self.weigh_by_length
        return bool(self.merge_by_bucket) and is_mean_by_norm and self.network == "buckets"

    def compute_learning_rate(self, round: int) -> float:
        """Return the learning rate of the first epoch of `round`. Rounds start at 1."""
        if not (cycle_length := self.annealing_rounds):
            return self.learning_rate
        remaining_rounds = cycle_length - (round - 1) % cycle_length
        return self.learning_rate * min(1, remaining_rounds / (_ANNEALED_FRACTION * cycle_length))

    def with_defences(self) -> Recipe:
        default = PRESETS["default"]
        return structs.replace(
            self,
            clip=default.clip,
            screen_margin=default.screen_margin,
            hold_margin=default.hold_margin,
            backtracking=default.backtracking,
        )

    def without_defences(self) -> Recipe:
        return structs.replace(self, clip=None, screen_margin=None, hold_margin=1.0, backtracking=UNSET)

    def with_plain_averaging(self) -> Recipe:
        """Return the recipe with the same local training, an unweighted mean and no defence."""
        return structs.replace(
            self.without_defences(),
            merge="mean",
            weigh_by_length=False,
            krum_attackers=UNSET,
            server_learning_rate=UNSET,
        )


PRESETS = {
    "default": Recipe(
        learning_rate=2e-2, epsilon=4e-3, distillation=0.2, merge_by_bucket=True, annealing_rounds=10, backtracking=True
    ),
    # The paper's table 5, with Keras's default learning rate and no extensions.
    "paper": Recipe(
        network="cnn",
        learning_rate=1e-3,
        decay=0.0,
        epsilon=1e-7,
        rehearsal=0.0,
        weigh_by_length=False,
        balance=False,
        quantize=False,
    ).without_defences(),
}

# For each part of the default recipe, the field values that switch it off.
ABLATIONS: dict[str, dict[str, Any]] = {
    "balanced-logits": {"balance": False},
    "disclosure-limits": {"unlimited_disclosure": True},
    "adam-epsilon": {"epsilon": PRESETS["paper"].epsilon},
    "decay": {"decay": 0.0},
    "annealing": {"annealing_rounds": UNSET},
    "distillation": {"distillation": UNSET},
    "merge-by-bucket": {"merge_by_bucket": UNSET},
    "merge-by-norm": {"weigh_by_length": False},
    "quantization": {"quantize": False},
    "clipping": {"clip": None},
    "screen": {"screen_margin": None},
    "backtracking": {"backtracking": UNSET},
    "held-rounds": {"hold_margin": 1.0},
}
# The parts that the other networks do not have.
BUCKET_NETWORK_PARTS = ("disclosure-limits", "distillation", "merge-by-bucket")
