"""Local training on TensorFlow, with the same `TrainingPlan` as `models.training.numba_trainer`.

Keras's Adam updates every embedding row in every batch, whereas the kernels update only the rows that the batch uses.
For the default network the two updates therefore differ, but reach similar accuracy.
"""

import threading
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from msgspec import structs

from models.arrays import FloatArray, IntArray
from models.model import Model, ModelSpec
from models.recipe import Recipe
from models.rows import LabeledRows
from models.schema import Schema
from models.training import keras_network
from models.training.keras_network import KerasNetwork
from models.training.numba_trainer import prepare_training_plan
from models.training.rehearsal import TrainingPlan
from models.weights import Weights

_STEPS_PER_EXECUTION = 64

# Keras's global state and the cached trainer are shared by all threads.
_lock = threading.Lock()


class _KerasTrainer:
    """A compiled network. All that differs between updates is in variables, so it is traced only once."""

    def __init__(self, network: KerasNetwork, spec: ModelSpec) -> None:
        tf, recipe, keras_model = keras_network.import_tensorflow(), spec.recipe, network.keras_model
        self.network = network
        self._logit_offsets = tf.Variable(np.zeros(len(spec.schema.classes), np.float32), trainable=False)
        self._parent_values = [
            (variable, _add_proximal_term(variable, recipe.proximal_mu))
            for variable in keras_model.trainable_weights
            if recipe.proximal_mu
        ]

        def compute_loss(targets: Any, logits: Any) -> Any:
            return tf.keras.losses.categorical_crossentropy(targets, logits + self._logit_offsets, from_logits=True)

        self._optimizer = tf.keras.optimizers.Adam(recipe.learning_rate, epsilon=recipe.epsilon)
        keras_model.compile(self._optimizer, compute_loss, steps_per_execution=_STEPS_PER_EXECUTION)
        self._optimizer.build(keras_model.trainable_variables)

    def train_network(self, network: KerasNetwork, plan: TrainingPlan, targets: FloatArray, seed: int) -> Weights:
        """Return the update from `network.initial_weights`. `network` must have this trainer's Keras model."""
        keras_model = network.keras_model
        network.assign_initial_weights()
        self._logit_offsets.assign(plan.logit_offsets)
        for variable, parent_value in self._parent_values:
            parent_value.assign(variable.value)
        for variable in self._optimizer.variables:
            variable.assign(np.zeros(variable.shape, variable.dtype))
        # The states of a plug-in's random layers, such as Dropout.
        random_states = [variable for variable in keras_model.variables if variable.name == "seed_generator_state"]
        for index, variable in enumerate(random_states):
            variable.assign(np.array([(seed + index) % (1 << 31), 0], variable.dtype))
        for order, learning_rate in plan.iter_epochs():
            self._optimizer.learning_rate = learning_rate
            keras_model.fit(network.inputs[order], targets[order], plan.recipe.batch_size, shuffle=False, verbose=0)
        return network.compute_update()


def _add_proximal_term(variable: Any, proximal_mu: float) -> Any:
    """Add FedProx's term (Li et al., 2020) to the loss of `variable`, and return its anchor, the parent's value."""
    tf = keras_network.import_tensorflow()
    parent_value, existing_regularizer = tf.Variable(variable.value, trainable=False), variable.regularizer

    class ProximalTerm(tf.keras.regularizers.Regularizer):  # type: ignore[misc, name-defined]
        def __call__(self, value: Any) -> Any:
            loss = proximal_mu / 2 * tf.reduce_sum(tf.square(value - parent_value))
            return loss + existing_regularizer(value) if existing_regularizer else loss

    variable.regularizer = ProximalTerm()
    return parent_value


@lru_cache(1)
def _get_cached_trainer(schema: Schema, recipe: Recipe) -> _KerasTrainer:
    """Return the trainer of a network whose shape is the same in every round. Tracing costs more than a round."""
    rows = LabeledRows(schema, np.zeros((1, len(schema.features)), np.float32), np.zeros(1, np.int32))
    model = Model.create_genesis(recipe, rows, seed=0)
    return _KerasTrainer(keras_network.build_keras_network(model, rows.x), model.spec)


def train_update(model: Model, rows: LabeledRows, seed: int, trainable_buckets: IntArray | None = None) -> Weights:
    plan = prepare_training_plan(model, rows, seed)
    if not len(rows):
        return model.weights - model.weights
    x, targets = plan.build_examples()
    with _lock:
        if model.spec.recipe.network != "buckets":
            # Each epoch sets the learning rate, so it is not part of the cache key.
            trainer = _get_cached_trainer(model.schema, structs.replace(plan.recipe, learning_rate=1.0))
            inputs = keras_network.encode_scaled_inputs(model, x)
            network = replace(trainer.network, inputs=inputs, initial_weights=model.weights)
            return trainer.train_network(network, plan, targets, seed)
        network = keras_network.build_keras_network(model, x, trainable_buckets=trainable_buckets)
        update = _KerasTrainer(network, model.spec).train_network(network, plan, targets, seed)
        # Keras would otherwise retain memory for each round's network.
        keras_network.import_tensorflow().keras.backend.clear_session()
    return update if trainable_buckets is None else update.reindex_embedding(trainable_buckets)
