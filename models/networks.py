"""Tensor shapes of the networks, in Keras's layout, and their initial values.

buckets: relu(sum of embedding rows + embedding_bias), Dense(32, relu), Dense(softmax)

cnn: Conv1D(64, 3, relu), Flatten, Dense(32, relu), Dense(softmax), as in the paper's table 5

lstm, transformer: an encoder of `models.sequence_networks`, Dense(32, relu), Dense(softmax)

The order of the shapes is that of the Keras model's variables.
"""

import math

import numpy as np

from models import plugins, sequence_networks
from models.arrays import FloatArray
from models.dimensions import CONV_KERNEL_SIZE, FIRST_LAYER_WIDTH, HIDDEN_LAYER_WIDTH
from models.encoding import BUCKETS_PER_FEATURE
from models.errors import DataError
from models.recipe import NetworkName
from models.schema import Schema
from models.weights import EMBEDDING_TENSOR, Weights


def get_tensor_shapes(network: NetworkName, schema: Schema, embedding_row_count: int = 0) -> dict[str, tuple[int, ...]]:
    if network == "plugin":
        return plugins.get_network_plugin().get_tensor_shapes(schema)
    first_layer_shapes: dict[str, tuple[int, ...]]
    if network == "buckets":
        first_layer_shapes = {
            EMBEDDING_TENSOR: (embedding_row_count, FIRST_LAYER_WIDTH),
            "embedding_bias": (FIRST_LAYER_WIDTH,),
        }
        hidden_input_width = FIRST_LAYER_WIDTH
    elif network != "cnn":
        first_layer_shapes, hidden_input_width = sequence_networks.get_encoder_shapes(network, len(schema.features))
    else:
        window_count = len(schema.features) - CONV_KERNEL_SIZE + 1
        if window_count < 1:
            raise DataError(f"The CNN needs at least {CONV_KERNEL_SIZE} features. Use the default network.")
        first_layer_shapes = {"conv": (CONV_KERNEL_SIZE, FIRST_LAYER_WIDTH), "conv_bias": (FIRST_LAYER_WIDTH,)}
        hidden_input_width = window_count * FIRST_LAYER_WIDTH
    return first_layer_shapes | {
        "hidden": (hidden_input_width, HIDDEN_LAYER_WIDTH),
        "hidden_bias": (HIDDEN_LAYER_WIDTH,),
        "output": (HIDDEN_LAYER_WIDTH, len(schema.classes)),
        "output_bias": (len(schema.classes),),
    }


def initialize_weights(network: NetworkName, schema: Schema, seed: int) -> Weights:
    """Return Glorot-uniform kernel matrices and zero biases, as in Keras."""
    if network == "plugin":
        return plugins.get_network_plugin().initialize_weights(schema, seed)
    rng = np.random.default_rng(seed)

    def initialize_tensor(name: str, shape: tuple[int, ...]) -> FloatArray:
        if name == "embedding_bias":
            # The embedding starts at zero, where ReLU passes no gradient.
            return np.full(shape, 0.1, np.float32)
        if name.endswith("_gain"):
            return np.ones(shape, np.float32)
        if name == "lstm_bias":
            # The forget gate starts open.
            return np.repeat(np.array([0, 1, 0, 0], np.float32), shape[0] // 4)
        if name == EMBEDDING_TENSOR or name.endswith("_bias"):
            return np.zeros(shape, np.float32)
        fan_sum = CONV_KERNEL_SIZE * (1 + FIRST_LAYER_WIDTH) if name == "conv" else sum(shape)
        return (rng.uniform(-1, 1, shape) * math.sqrt(6 / fan_sum)).astype(np.float32)

    return Weights({name: initialize_tensor(name, shape) for name, shape in get_tensor_shapes(network, schema).items()})


def validate_weights(weights: Weights, network: NetworkName, schema: Schema) -> None:
    """Raise DataError unless `weights` match `network` and `schema`. The kernels rely on this for memory safety."""
    buckets = weights.buckets
    bucket_count = len(schema.features) * BUCKETS_PER_FEATURE if network == "buckets" else 0
    if buckets.dtype != np.int32 or buckets.ndim != 1:
        raise DataError(f"buckets must be a one-dimensional int32 array, not {buckets.ndim}-D {buckets.dtype}")
    if ((buckets < 0) | (buckets >= bucket_count)).any() or (np.diff(buckets) <= 0).any():
        raise DataError(f"the buckets are out of range or out of order: they must ascend within [0, {bucket_count})")
    weights.profile.validate_structure(schema)
    weights.rule_set.validate_indices(schema)
    if weights.rule_set and network != "buckets":
        raise DataError(f"the {network} network cannot have learned rules")
    shapes = {name: tensor.shape for name, tensor in weights.tensors.items()}
    if shapes != get_tensor_shapes(network, schema, len(buckets)):
        raise DataError(f"the tensors are not those of the {network} network for these features and classes")
    for name, tensor in weights.tensors.items():
        if tensor.dtype != np.float32 or not np.isfinite(tensor).all():
            raise DataError(f"tensor {name} must contain only finite float32 values")
