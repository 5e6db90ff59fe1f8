"""Keras export. It uses only built-in layers and operations, so that the file loads in safe mode."""

import tempfile
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from models.arrays import AnyArray
from models.export import INPUT_NAME, OUTPUT_NAME, graph
from models.model import Model
from models.sequence_networks import ElementwiseOp
from models.training.keras_network import import_tensorflow

keras = import_tensorflow().keras


def _apply_layer(layer: Any, x: Any, *weights: AnyArray) -> Any:
    output = layer(x)
    layer.set_weights(weights)
    return output


class _KerasGraphBuilder:
    """A `graph.GraphBuilder` for Keras symbolic tensors."""

    def apply_elementwise(self, name: ElementwiseOp, *inputs: Any) -> Any:
        return getattr(keras.ops, name)(*inputs)

    def cast_to_int(self, x: Any) -> Any:
        return keras.ops.cast(x, "int32")

    def gather_rows(self, table: AnyArray, index: Any) -> Any:
        # An Embedding stores the table with the weights, not in the file's JSON. Its float32 values are exact for
        # integers up to 2^24, which exceeds a model's maximum row count.
        gathered = self._apply_embedding(table.reshape(len(table), -1).astype(np.float32), index, trainable=False)
        return keras.ops.cast(keras.ops.reshape(gathered, (-1, *index.shape[1:], *table.shape[1:])), table.dtype.name)

    def _apply_embedding(self, table: AnyArray, index: Any, trainable: bool) -> Any:
        return _apply_layer(keras.layers.Embedding(*table.shape, trainable=trainable), index, table)

    def sum_embeddings(self, table: AnyArray, index: Any, bias: AnyArray) -> Any:
        total = keras.ops.sum(self._apply_embedding(table, index, trainable=True), axis=1)
        return keras.ops.relu(keras.ops.add(total, bias))

    def apply_convolution(self, x: Any, kernel: AnyArray, bias: AnyArray, window_count: int) -> Any:
        layer = keras.layers.Conv1D(len(bias), len(kernel), activation="relu")
        return keras.layers.Flatten()(_apply_layer(layer, keras.ops.expand_dims(x, -1), kernel[:, None], bias))

    def apply_dense(self, x: Any, kernel: AnyArray, bias: AnyArray, activation: graph.Activation) -> Any:
        return _apply_layer(keras.layers.Dense(len(bias), activation), x, kernel, bias)

    def apply_projection(self, x: Any, kernel: AnyArray, bias: AnyArray) -> Any:
        return _apply_layer(keras.layers.Dense(len(bias)), x, kernel, bias)

    def apply_softmax(self, x: Any) -> Any:
        return keras.layers.Softmax()(x)

    def gather_columns(self, x: Any, indices: AnyArray) -> Any:
        return keras.ops.take(x, indices, axis=1)

    def multiply_matrices(self, left: Any, right: Any, transpose_right: bool) -> Any:
        return keras.ops.matmul(left, keras.ops.transpose(right, (0, 2, 1)) if transpose_right else right)

    def reshape_rows(self, x: Any, shape: tuple[int, ...]) -> Any:
        return keras.layers.Reshape(shape)(x)


def export_model(model: Model) -> bytes:
    features = keras.Input((len(model.schema.features),), name=INPUT_NAME)
    output = graph.build_inference_graph(_KerasGraphBuilder(), model, features)
    probabilities = keras.layers.Identity(name=OUTPUT_NAME)(output)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "model.keras"
        keras.Model(features, probabilities, name="blockhfl").save(path)
        with zipfile.ZipFile(path, "a") as archive:
            for key, value in graph.build_metadata(model).items():
                archive.writestr(f"{key}.json", value)
        return path.read_bytes()
