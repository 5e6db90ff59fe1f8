"""A validation set that is encoded once and evaluated with many sets of weights."""

import threading
from functools import lru_cache

import numpy as np

from models import networks
from models.arrays import FloatArray
from models.encoding import encode_buckets
from models.kernels.inputs import encode_sparse_rows
from models.kernels.network_state import CompiledNetwork
from models.model import Model, ModelSpec
from models.recipe import COMPILED_NETWORKS
from models.rows import LabeledRows
from models.rules import apply_rules
from models.training.backends import predict_probabilities
from models.weights import Weights

_BATCH_SIZE = 64


class EncodedValidationSet(CompiledNetwork):
    """Rows with the same buckets are stored as one unique row."""

    def __init__(self, rows: LabeledRows, spec: ModelSpec) -> None:
        network, class_count = spec.recipe.network, len(spec.schema.classes)
        patterns = (
            encode_sparse_rows(spec.schema, rows.x)[0].pattern_indices if network == "buckets" else np.arange(len(rows))
        )
        _, first_indices, unique_indices = np.unique(patterns, return_index=True, return_inverse=True)
        flat_counts = np.bincount(unique_indices * class_count + rows.y, minlength=len(first_indices) * class_count)
        self.class_counts = flat_counts.reshape(-1, class_count)  # indexed by unique row and class
        self._schema, self._buckets = spec.schema, np.asfortranarray(encode_buckets(spec.schema, rows.x[first_indices]))
        self._lock = threading.Lock()
        initial_model = Model(spec, networks.initialize_weights(network, spec.schema, seed=0))
        super().__init__(initial_model, rows.x[first_indices], _BATCH_SIZE, np.zeros(class_count, np.float32))

    def predict_with_weights(self, weights: Weights) -> FloatArray:
        """Return the class probabilities of each unique row. Thread-safe."""
        tensors = weights.reindex_embedding(self._initial_weights.buckets).tensors
        with self._lock:
            for name, view in self._get_tensors("weights").items():
                view[:] = tensors[name]
            # `_get_tensors` returns views, except for the output layer.
            self._classifier.output_layer.weights[:] = tensors["output"].T
            probabilities = self.predict_probabilities()
        return apply_rules(weights.rule_set.rules, self._schema, self._buckets, probabilities)


class UncompiledValidationSet:
    """The counterpart of `EncodedValidationSet` for a network without kernels."""

    def __init__(self, rows: LabeledRows, spec: ModelSpec) -> None:
        self.class_counts = np.eye(len(spec.schema.classes), dtype=np.int64)[rows.y]
        self._spec, self._x = spec, rows.x

    def predict_with_weights(self, weights: Weights) -> FloatArray:
        return predict_probabilities(Model(self._spec, weights), self._x)


def encode_validation_set(rows: LabeledRows, spec: ModelSpec) -> EncodedValidationSet | UncompiledValidationSet:
    return (EncodedValidationSet if spec.recipe.network in COMPILED_NETWORKS else UncompiledValidationSet)(rows, spec)


# A validation set is reused for many rounds.
_get_encoded_validation_set = lru_cache(1)(encode_validation_set)


def count_correct_predictions(model: Model, validation_set: LabeledRows) -> int:
    encoded_set = _get_encoded_validation_set(validation_set, model.spec)
    predicted_classes = encoded_set.predict_with_weights(model.weights).argmax(axis=1)
    return int(np.take_along_axis(encoded_set.class_counts, predicted_classes[:, None], 1).sum())


def exceeds_hold_margin(correct_count: int, best_correct_count: int, row_count: int, spec: ModelSpec) -> bool:
    return correct_count < best_correct_count - int(spec.recipe.hold_margin * row_count)
