"""A model's weights and input rows, in the layout that the kernels use."""

from typing import Any

import numpy as np

from models.arrays import FloatArray, IndexArray, IntArray
from models.kernels import bucket_network, cnn
from models.kernels.adam import AdamOptions
from models.kernels.classifier import TrainingTargets, build_classifier
from models.kernels.inputs import encode_sparse_rows, scale_rows
from models.model import Model
from models.weights import Weights

# Python handles signals only between kernel calls, so this bounds the signal latency.
_ROWS_PER_CALL = 1 << 16


class CompiledNetwork:
    """A copy of the model's weights with a new Adam state. `logit_offsets` are added to the logits.

    The bucket network also accepts `extra_features`, whose rows are indexed after those of `x`.
    """

    def __init__(
        self, model: Model, x: FloatArray, batch_size: int, logit_offsets: FloatArray, *extra_features: FloatArray
    ) -> None:
        self._network: Any
        self._inputs: bucket_network.SparseRows | FloatArray
        if model.spec.recipe.network == "buckets":
            self._network = bucket_network
            self._inputs, buckets = encode_sparse_rows(model.schema, x, *extra_features)
            self._initial_weights = model.weights.reindex_embedding(buckets)
        else:
            self._network = cnn
            self._inputs, self._initial_weights = scale_rows(x, *model.spec.feature_bounds), model.weights
        row_count, recipe = len(x) + sum(map(len, extra_features)), model.spec.recipe
        options = AdamOptions(recipe.epsilon, recipe.proximal_mu or 0.0)
        self._output_shape = row_count, len(logit_offsets)
        self._batch_size = max(1, min(batch_size, row_count))
        self._first_layer = self._network.build_first_layer(self._initial_weights.tensors, self._batch_size, options)
        self._classifier = build_classifier(self._initial_weights.tensors, logit_offsets, self._batch_size, options)
        self._kernel_state = self._first_layer, self._classifier, self._inputs
        self._step_count = 0

    def limit_training(self, buckets: IntArray) -> None:
        """Freeze every embedding row that is not one of `buckets`."""
        self._first_layer.rate_factors[:] = np.isin(self._initial_weights.buckets, buckets)

    def train_epoch(self, targets: TrainingTargets, order: IndexArray, learning_rate: float) -> None:
        """Apply one Adam step for each batch of the row indices in `order`."""
        rows_per_call = _ROWS_PER_CALL // self._batch_size * self._batch_size
        for start in range(0, len(order), rows_per_call):
            row_indices = order[start : start + rows_per_call]
            self._network.train_batches(*self._kernel_state, targets, row_indices, self._step_count, learning_rate)
            self._step_count += -(-len(row_indices) // self._batch_size)

    def predict_probabilities(self) -> FloatArray:
        probabilities = np.empty(self._output_shape, np.float32)
        for start in range(0, len(probabilities), _ROWS_PER_CALL):
            row_indices = np.arange(start, min(start + _ROWS_PER_CALL, len(probabilities)))
            self._network.predict_batches(*self._kernel_state, row_indices, probabilities)
        return probabilities

    def compute_update(self) -> Weights:
        """Return the current weights minus the initial weights."""
        tensors, initial = self._get_tensors("weights"), self._initial_weights
        return Weights({name: tensors[name] - tensor for name, tensor in initial.tensors.items()}, initial.buckets)

    def get_first_moment(self) -> Weights:
        return Weights(self._get_tensors("first_moment"), self._initial_weights.buckets)

    def _get_tensors(self, field: str) -> dict[str, FloatArray]:
        classifier, layer_name = self._classifier, self._network.FIRST_LAYER
        first_layer = getattr(self._first_layer.parameters, field)
        hidden = getattr(classifier.hidden_layer.parameters, field)
        output, output_bias = getattr(classifier.output_layer, field), getattr(classifier.output_bias, field)
        return {
            layer_name: first_layer[:-1],
            f"{layer_name}_bias": first_layer[-1],
            "hidden": hidden[:-1],
            "hidden_bias": hidden[-1],
            "output": output.T.copy(),
            "output_bias": output_bias[0, : len(output)],
        }
