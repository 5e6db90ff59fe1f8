"""A user's Keras network, for local experiments."""

import math
import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from models.arrays import FloatArray
from models.encoding import scale_min_max
from models.errors import DataError
from models.model import Model
from models.schema import Schema
from models.training.keras_network import assign_variables, import_tensorflow, pack_variables
from models.weights import Weights

# All variables are stored in this one tensor, so their number is not limited. 8-bit updates have a step for each row.
_TENSOR_NAME = "parameters"
_ROW_WIDTH = 64
_ROWS_PER_CALL = 1024
_PROBE_ROW_COUNT = 4


class KerasNetworkPlugin:
    """`build_function` maps the numbers of features and classes to a Keras model from scaled rows to logits."""

    def __init__(self, name: str, build_function: Callable[[int, int], Any]) -> None:
        self._name, self._build_function = name, build_function
        self._get_scoring_model = lru_cache(1)(self.build_model)
        self._lock = threading.Lock()

    def build_model(self, schema: Schema, seed: int = 0) -> Any:
        """Return a new Keras model. Raises DataError unless it maps rows of `schema` to logits."""
        keras, feature_count, class_count = import_tensorflow().keras, len(schema.features), len(schema.classes)
        keras.utils.set_random_seed(seed % (1 << 32))
        keras_model = self._build_function(feature_count, class_count)
        hint = f"It must return a keras.Model that maps {feature_count} features to {class_count} logits."
        if not isinstance(keras_model, keras.Model):
            raise DataError(f"The plug-in {self._name} returned a {type(keras_model).__name__}.", hint=hint)
        try:
            outputs = np.asarray(keras_model(np.random.default_rng(0).random((_PROBE_ROW_COUNT, feature_count), "f")))
        except Exception as error:  # A user's layer may raise anything.
            raise DataError(f"The network of the plug-in {self._name} fails on a batch: {error}", hint=hint) from error
        if outputs.shape != (_PROBE_ROW_COUNT, class_count) or not keras_model.trainable_weights:
            raise DataError(
                f"The network of the plug-in {self._name} has outputs of shape {outputs.shape[1:]} and "
                f"{len(keras_model.trainable_weights)} trainable variables.",
                hint=hint,
            )
        if (outputs >= 0).all() and np.allclose(outputs.sum(axis=1), 1):
            raise DataError(f"The network of the plug-in {self._name} ends in a softmax. Remove it.", hint=hint)
        return keras_model

    def get_tensor_shapes(self, schema: Schema) -> dict[str, tuple[int, ...]]:
        value_count = sum(math.prod(variable.shape) for variable in self._get_scoring_model(schema).weights)
        return {_TENSOR_NAME: (math.ceil(value_count / _ROW_WIDTH), _ROW_WIDTH)}

    def initialize_weights(self, schema: Schema, seed: int) -> Weights:
        shapes = self.get_tensor_shapes(schema)
        return Weights(pack_variables(self.build_model(schema, seed).get_weights(), shapes))

    def predict_probabilities(self, model: Model, x: FloatArray) -> FloatArray:
        softmax = import_tensorflow().nn.softmax
        probabilities = np.empty((len(x), len(model.schema.classes)), np.float32)
        with self._lock:
            keras_model = self._get_scoring_model(model.schema)
            assign_variables(keras_model, [model.weights.tensors[_TENSOR_NAME]])
            for start in range(0, len(x), _ROWS_PER_CALL):
                scaled = scale_min_max(x[start : start + _ROWS_PER_CALL], *model.spec.feature_bounds)
                probabilities[start : start + len(scaled)] = softmax(keras_model(scaled, training=False))
        return probabilities
