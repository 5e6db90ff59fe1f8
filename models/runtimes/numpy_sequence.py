"""Scores the LSTM and the transformer with NumPy, so that a gateway needs neither TensorFlow nor a runtime."""

from typing import Any

import numpy as np

from models.arrays import AnyArray, FloatArray
from models.encoding import scale_min_max
from models.model import Model
from models.sequence_networks import ElementwiseOp, build_encoder

# Small enough that the intermediate tensors stay in the CPU cache.
_ROWS_PER_CHUNK = 256


class _NumpyGraphBuilder:
    """A `SequenceGraphBuilder` that computes each operation immediately."""

    def apply_elementwise(self, name: ElementwiseOp, *inputs: AnyArray) -> Any:
        return (np.tanh(inputs[0] / 2) + 1) / 2 if name == "sigmoid" else getattr(np, name)(*inputs)

    def apply_projection(self, x: AnyArray, kernel: AnyArray, bias: AnyArray) -> Any:
        return (x.reshape(-1, len(kernel)) @ kernel + bias).reshape(*x.shape[:-1], len(bias))

    def apply_softmax(self, x: AnyArray) -> Any:
        exponentials = np.exp(x - x.max(axis=-1, keepdims=True))
        return exponentials / exponentials.sum(axis=-1, keepdims=True)

    def gather_columns(self, x: AnyArray, indices: AnyArray) -> Any:
        return x.take(indices, axis=1)

    def multiply_matrices(self, left: AnyArray, right: AnyArray, transpose_right: bool) -> Any:
        return left @ (right.mT if transpose_right else right)

    def reshape_rows(self, x: AnyArray, shape: tuple[int, ...]) -> Any:
        return x.reshape(-1, *shape)


def predict_probabilities(model: Model, x: FloatArray) -> FloatArray:
    """Return each raw row's class probabilities, which are NaN if a poisoned model overflows."""
    builder, tensors = _NumpyGraphBuilder(), model.weights.tensors
    probabilities = np.empty((len(x), len(model.schema.classes)), np.float32)
    for start in range(0, len(x), _ROWS_PER_CHUNK):
        scaled = scale_min_max(x[start : start + _ROWS_PER_CHUNK], *model.spec.feature_bounds)
        with np.errstate(all="ignore"):
            encoded = build_encoder(builder, model.spec.recipe.network, tensors, scaled, x.shape[1])
            hidden = builder.apply_projection(encoded, tensors["hidden"], tensors["hidden_bias"]).clip(0)
            logits = builder.apply_projection(hidden, tensors["output"], tensors["output_bias"])
            probabilities[start : start + len(scaled)] = builder.apply_softmax(logits)
    return probabilities
