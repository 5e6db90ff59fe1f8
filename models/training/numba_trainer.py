"""Local training and scoring, on compiled kernels. Importing this loads Numba."""

import numpy as np

from models.arrays import FloatArray, IntArray
from models.dimensions import CONV_KERNEL_SIZE
from models.encoding import encode_buckets
from models.errors import DataError
from models.kernels.classifier import TrainingTargets
from models.kernels.network_state import CompiledNetwork
from models.model import Model
from models.recipe import NetworkName, Recipe
from models.rows import LabeledRows
from models.rules import apply_rules
from models.schema import Feature, Schema
from models.training import rehearsal
from models.weights import Weights

_SCORING_BATCH_SIZE = 64


def train_update(model: Model, rows: LabeledRows, seed: int, trainable_buckets: IntArray | None = None) -> Weights:
    """Train on `rows` with the model's recipe, and return the update.

    It has the embedding rows of `trainable_buckets`, by default those of all training rows.
    """
    plan = prepare_training_plan(model, rows, seed)
    targets = TrainingTargets(plan.local_rows.y, plan.synthetic_targets)
    if plan.local_targets is not None:
        targets = TrainingTargets(plan.local_rows.y[:0], plan.build_targets())
    network = CompiledNetwork(
        model, plan.local_rows.x, plan.recipe.batch_size, plan.logit_offsets, plan.synthetic_features
    )
    if trainable_buckets is not None:
        network.limit_training(trainable_buckets)
    for order, learning_rate in plan.iter_epochs():
        network.train_epoch(targets, order, learning_rate)
    update = network.compute_update()
    return update if trainable_buckets is None else update.reindex_embedding(trainable_buckets)


def prepare_training_plan(model: Model, rows: LabeledRows, seed: int) -> rehearsal.TrainingPlan:
    """Return the training plan for `rows`. Raises DataError if they do not match the model's schema."""
    labels = _validate_labels(model, rows)
    return rehearsal.build_training_plan(
        model, LabeledRows(rows.schema, _validate_features(model, rows.x), labels), seed, predict_probabilities
    )


def predict_probabilities(model: Model, x: FloatArray) -> FloatArray:
    """Return each row's class probabilities. Raises DataError if `x` has the wrong shape."""
    offsets = np.zeros(len(model.schema.classes), np.float32)
    x = _validate_features(model, x)
    probabilities = CompiledNetwork(model, x, _SCORING_BATCH_SIZE, offsets).predict_probabilities()
    if rules := model.weights.rule_set.rules:
        return apply_rules(rules, model.schema, encode_buckets(model.schema, x), probabilities)
    return probabilities


def warm_up_kernels(network: NetworkName) -> None:
    """Compile the network's kernels into Numba's cache on disk, or load them from it."""
    schema = Schema(tuple(Feature(str(column)) for column in range(CONV_KERNEL_SIZE)), ("a", "b"), ())
    rows = LabeledRows(schema, np.eye(2, CONV_KERNEL_SIZE, dtype=np.float32), np.arange(2, dtype=np.int32))
    model = Model.create_genesis(Recipe(network, epochs=1), rows, seed=0)
    train_update(model, rows, seed=0)
    predict_probabilities(model, rows.x)


def _validate_features(model: Model, x: FloatArray) -> FloatArray:
    feature_count = len(model.schema.features)
    if x.ndim != 2 or x.shape[1] != feature_count:
        raise DataError(f"The model reads rows of {feature_count} features, but these have the shape {x.shape}.")
    return np.asarray(x, np.float32)


def _validate_labels(model: Model, rows: LabeledRows) -> IntArray:
    if (rows.schema.features, rows.schema.classes) != (model.schema.features, model.schema.classes):
        raise DataError("The rows' features or classes are not the model's. Read them with the model's schema.")
    if rows.y.shape != rows.x.shape[:1] or ((rows.y < 0) | (rows.y >= len(model.schema.classes))).any():
        raise DataError("Each row needs one label, and it must be a class of the model.")
    return rows.y.astype(np.int32)
