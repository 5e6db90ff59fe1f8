"""The networks in Keras. For those with kernels, it is also the test oracle and the benchmark baseline."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from models import encoding, networks, plugins, sequence_networks
from models.arrays import AnyArray, FloatArray, IntArray
from models.dimensions import CONV_KERNEL_SIZE, FIRST_LAYER_WIDTH, HIDDEN_LAYER_WIDTH
from models.errors import DataError
from models.model import Model
from models.weights import Weights
from wire.extras import format_install_hint


def import_tensorflow() -> Any:
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        import tensorflow
    except ImportError as error:
        raise DataError(
            f"This needs TensorFlow, which did not load ({error}).", hint=format_install_hint("tensorflow")
        ) from error
    return tensorflow


def _split_values(arrays: Sequence[Any], shapes: Sequence[tuple[int, ...]]) -> list[FloatArray]:
    """Return the values of `arrays`, in order, as arrays of `shapes`. The end is padded with zeros or cut off."""
    offsets = np.cumsum([math.prod(shape) for shape in shapes])
    values = np.concatenate([np.ravel(array) for array in arrays], dtype=np.float32)
    parts = np.split(np.pad(values, (0, max(0, offsets[-1] - len(values)))), offsets)
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=False)]


def pack_variables(values: Sequence[Any], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, FloatArray]:
    """Return the tensors of `shapes` that hold `values`, which are ordered like a Keras model's variables."""
    return dict(zip(shapes, _split_values(values, list(shapes.values())), strict=True))


def assign_variables(keras_model: Any, tensors: Sequence[FloatArray]) -> None:
    """Set the variables of `keras_model`. This is the inverse of `pack_variables`."""
    keras_model.set_weights(_split_values(tensors, [tuple(variable.shape) for variable in keras_model.weights]))


@dataclass(frozen=True, eq=False)
class KerasNetwork:
    """`keras_model` maps `inputs` to logits, and was initialized with `initial_weights`."""

    keras_model: Any
    inputs: AnyArray
    initial_weights: Weights
    epsilon: float
    tensor_shapes: Mapping[str, tuple[int, ...]]

    def compile_model(self, learning_rate: float, sparse_labels: bool = True, **options: Any) -> None:
        """Compile with a new Adam optimizer and cross-entropy, on labels if `sparse_labels`, else on probabilities.

        `options` are passed to Keras's `compile`.
        """
        keras = import_tensorflow().keras
        loss_class = (
            keras.losses.SparseCategoricalCrossentropy if sparse_labels else keras.losses.CategoricalCrossentropy
        )
        loss = loss_class(from_logits=True)
        self.keras_model.compile(keras.optimizers.Adam(learning_rate, epsilon=self.epsilon), loss, **options)

    def to_weights(self, tensors: list[Any]) -> Weights:
        """Convert `tensors`, which are ordered like the network's variables, to `Weights`."""
        return Weights(pack_variables(tensors, self.tensor_shapes), self.initial_weights.buckets)

    def assign_initial_weights(self) -> None:
        assign_variables(self.keras_model, [self.initial_weights.tensors[name] for name in self.tensor_shapes])

    def compute_update(self) -> Weights:
        return self.to_weights(self.keras_model.get_weights()) - self.initial_weights


def build_keras_network(
    model: Model, x: FloatArray, logit_offsets: FloatArray | None = None, trainable_buckets: IntArray | None = None
) -> KerasNetwork:
    """Return `model` in Keras, with the raw rows `x` encoded for it. `logit_offsets` are added to the logits.

    The embedding has only the buckets that occur in `x`, since Keras's Adam updates every row. If
    `trainable_buckets` is given, the other embedding rows get no gradient.
    """
    keras, network_name = import_tensorflow().keras, model.spec.recipe.network
    inputs: AnyArray
    if network_name == "buckets":
        inputs, initial_weights = _encode_embedding_indices(model, x)
        buckets = initial_weights.buckets
        is_trainable = None if trainable_buckets is None else np.isin(buckets, trainable_buckets)[:, None]
        input_tensor, features = _build_embedding_layer(inputs.shape[1], len(buckets), is_trainable)
        logits = _build_classifier(features, model)
    else:
        inputs, initial_weights = encode_scaled_inputs(model, x), model.weights
        input_tensor = keras.Input(inputs.shape[1:])
        if network_name == "plugin":
            logits = plugins.get_network_plugin().build_model(model.schema)(input_tensor)
        else:
            logits = _build_classifier(_ENCODER_BUILDERS[network_name](keras.layers, input_tensor), model)
    keras_model = keras.Model(input_tensor, logits if logit_offsets is None else logits + logit_offsets[None])
    shapes = networks.get_tensor_shapes(network_name, model.schema, len(initial_weights.buckets))
    network = KerasNetwork(keras_model, inputs, initial_weights, model.spec.recipe.epsilon, shapes)
    network.assign_initial_weights()
    return network


def encode_scaled_inputs(model: Model, x: FloatArray) -> FloatArray:
    """Return the raw rows `x` as the input of the Keras model of any network but the bucket network."""
    scaled, network_name = encoding.scale_min_max(x, *model.spec.feature_bounds), model.spec.recipe.network
    if network_name == "plugin":
        return scaled
    return (
        scaled[..., None] if network_name == "cnn" else scaled[:, sequence_networks.compute_token_indices(x.shape[1])]
    )


def _build_classifier(features: Any, model: Model) -> Any:
    layers = import_tensorflow().keras.layers
    return layers.Dense(len(model.schema.classes))(layers.Dense(HIDDEN_LAYER_WIDTH, activation="relu")(features))


def _build_cnn(layers: Any, x: Any) -> Any:
    return layers.Flatten()(layers.Conv1D(FIRST_LAYER_WIDTH, CONV_KERNEL_SIZE, activation="relu")(x))


def _build_lstm(layers: Any, tokens: Any) -> Any:
    return layers.LSTM(sequence_networks.ENCODER_WIDTH, unroll=True)(tokens)


def _build_transformer(layers: Any, tokens: Any) -> Any:
    width, head_count = sequence_networks.ENCODER_WIDTH, sequence_networks.ATTENTION_HEAD_COUNT
    x = layers.EinsumDense("btf,fd->btd", (tokens.shape[1], width), bias_axes="td")(tokens)
    attended = layers.MultiHeadAttention(head_count, width // head_count)(x, x)
    x = layers.LayerNormalization(epsilon=sequence_networks.LAYER_NORM_EPSILON)(x + attended)
    contracted = layers.Dense(width)(layers.Dense(sequence_networks.FEED_FORWARD_WIDTH, activation="relu")(x))
    return layers.Flatten()(layers.LayerNormalization(epsilon=sequence_networks.LAYER_NORM_EPSILON)(x + contracted))


_ENCODER_BUILDERS = {"cnn": _build_cnn, "lstm": _build_lstm, "transformer": _build_transformer}


def _encode_embedding_indices(model: Model, x: FloatArray) -> tuple[AnyArray, Weights]:
    """Return each row's embedding indices, padded with ABSENT_BUCKET to equal length, and the weights they index."""
    indices = encoding.encode_buckets(model.schema, x)
    is_present = indices != encoding.ABSENT_BUCKET
    buckets, indices[is_present] = np.unique(indices[is_present], return_inverse=True)
    max_length = is_present.sum(axis=1).max(initial=1)
    return np.ascontiguousarray(np.sort(indices, axis=1)[:, -max_length:]), model.weights.reindex_embedding(buckets)


def _build_embedding_layer(
    input_length: int, embedding_row_count: int, is_trainable: AnyArray | None
) -> tuple[Any, Any]:
    tf = import_tensorflow()
    keras, ops = tf.keras, tf.keras.ops

    class BucketSum(keras.layers.Layer):  # type: ignore[misc, name-defined]
        def build(self, _: Any) -> None:
            self.embedding = self.add_weight((embedding_row_count, FIRST_LAYER_WIDTH), "zeros")
            self.bias = self.add_weight((FIRST_LAYER_WIDTH,), "zeros")

        def call(self, indices: Any) -> Any:
            embedding = self.embedding
            if is_trainable is not None:
                embedding = ops.where(is_trainable, embedding, ops.stop_gradient(embedding))
            # ABSENT_BUCKET selects a row of zeros. Padding also makes the gradient dense: with a sparse gradient,
            # Keras's Adam squares each duplicate of a row separately instead of their sum.
            table = ops.pad(embedding, ((1, 0), (0, 0)))
            return ops.relu(ops.sum(tf.gather(table, indices - encoding.ABSENT_BUCKET), axis=1) + self.bias)

    input_tensor = keras.Input((input_length,), dtype="int32")
    return input_tensor, BucketSum()(input_tensor)
