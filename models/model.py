"""The model file: weights and their specification. It contains no code, timestamp or host name."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from msgspec import structs

from models import networks, plugins, tensor_file
from models.arrays import FloatArray
from models.errors import DataError
from models.profile import TrafficProfile
from models.recipe import Recipe
from models.rows import LabeledRows
from models.rules import RuleSet
from models.schema import Schema
from models.server_state import ServerAdamState
from models.weights import Weights

MAX_MODEL_BYTES = 64 << 20
# The prior of a class that is missing from the validation set. A prior near zero would prevent training it.
UNSEEN_CLASS_PRIOR = 0.03
_RULES_FORMAT_VERSION = 2


class ModelSpec(tensor_file.SchemaFileHeader, frozen=True, tag="model", forbid_unknown_fields=True):
    """The part of a model that is constant across rounds."""

    recipe: Recipe
    class_shares: tuple[float, ...]  # class priors of the validation set, smoothed
    low: tuple[float, ...] = ()  # each feature's range, for every network but the bucket network
    high: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        structs.force_setattr(self, "version", max(self.version, self.recipe.format_version))
        priors = self.class_shares
        if len(priors) != len(self.schema.classes) or not all(0 < prior <= 1 for prior in priors):
            raise ValueError(f"class_shares must have one value in (0, 1] for each class ({len(self.schema.classes)})")
        range_count = 0 if self.recipe.network == "buckets" else len(self.schema.features)
        if len(self.low) != range_count or len(self.high) != range_count:
            raise ValueError(
                "low and high must be empty for the bucket network, and otherwise have a value per feature"
            )
        max_float32 = float(np.finfo(np.float32).max)
        if not all(-max_float32 <= low <= high <= max_float32 for low, high in zip(self.low, self.high, strict=True)):
            raise ValueError("each feature needs low <= high, both within the float32 range")

    @property
    def feature_bounds(self) -> tuple[FloatArray, FloatArray]:
        return np.array(self.low, np.float32), np.array(self.high, np.float32)


@dataclass(frozen=True, eq=False)
class Model:
    spec: ModelSpec
    weights: Weights
    server_state: ServerAdamState | None = None  # only after a FedAdam round

    @classmethod
    def create_genesis(
        cls, recipe: Recipe, validation: LabeledRows, seed: int, scaling_features: FloatArray | None = None
    ) -> Model:
        """Return an untrained model. Any feature ranges come from `scaling_features`, or else `validation`."""
        counts = validation.count_rows_by_class()
        counts = 1 + np.where(counts, counts, int(UNSEEN_CLASS_PRIOR * len(validation)))
        x = validation.x if scaling_features is None else scaling_features
        bounds = () if recipe.network == "buckets" else (x.min(axis=0), x.max(axis=0))
        priors = tuple((counts / counts.sum()).tolist())
        spec = ModelSpec(validation.schema, recipe, priors, *(tuple(bound.tolist()) for bound in bounds))
        return cls(spec, networks.initialize_weights(recipe.network, spec.schema, seed))

    @property
    def schema(self) -> Schema:
        return self.spec.schema

    def apply_update(self, update: Weights) -> Model:
        weights = self.weights + update
        return replace(self, weights=replace(weights, rule_set=RuleSet(weights.rule_set.rules)))

    def to_bytes(self) -> bytes:
        weights, header = self.weights, self.spec
        if weights.rule_set:
            header = header.copy_with_version(_RULES_FORMAT_VERSION)
        extra_tensors = {"buckets": weights.buckets, **weights.profile.to_tensors(), **weights.rule_set.to_tensors()}
        if self.server_state:
            extra_tensors |= self.server_state.to_tensors(weights.buckets)
        return tensor_file.encode_tensor_file(header, {**weights.tensors, **extra_tensors})

    @classmethod
    def from_bytes(cls, data: bytes, inference_only: bool = False) -> Model:
        """Return the model. Raises DataError if it is invalid, or needs a plug-in that is not active.

        With `inference_only`, a merge plug-in is not needed.
        """
        if len(data) > MAX_MODEL_BYTES:
            raise DataError(f"a model may be at most {MAX_MODEL_BYTES >> 20} MiB")
        spec, tensors = tensor_file.decode_tensor_file(data, ModelSpec)
        plugins.require_plugins(spec.recipe, inference_only)
        state_tensors = ServerAdamState.pop_tensors(tensors) if spec.recipe.server_learning_rate else {}
        buckets = tensors.pop("buckets", np.empty(0, np.int32))
        weights = Weights(tensors, buckets, TrafficProfile.pop_from_tensors(tensors), RuleSet.pop_from_tensors(tensors))
        networks.validate_weights(weights, spec.recipe.network, spec.schema)
        return cls(spec, weights, ServerAdamState.from_tensors(state_tensors, weights) if state_tensors else None)

    @classmethod
    def from_file(cls, path: Path, inference_only: bool = False) -> Model:
        with path.open("rb") as file:
            data = file.read(MAX_MODEL_BYTES + 1)
        try:
            return cls.from_bytes(data, inference_only)
        except DataError as error:
            raise DataError(f"{path}: {error}") from error
