"""The encoders of the LSTM and the transformer: their tensor shapes, and their graph for every runtime.

Both read a row's min-max scaled features as a sequence of at most MAX_TOKEN_COUNT tokens of adjacent features, so
neither the graph nor the cost of attention grows with the number of features.

lstm: LSTM(32), of which the last hidden state is the output (Hochreiter and Schmidhuber, 1997)

transformer: a linear token embedding with a bias for each position, one post-norm encoder block, and Flatten
(Vaswani et al., 2017)
"""

import math
from collections.abc import Mapping
from typing import Literal, Protocol

import numpy as np

from models.arrays import AnyArray, FloatArray, IntArray
from models.recipe import NetworkName

MAX_TOKEN_COUNT = 8
ENCODER_WIDTH = 32
ATTENTION_HEAD_COUNT = 2
FEED_FORWARD_WIDTH = 64
LAYER_NORM_EPSILON = 1e-3

ElementwiseOp = Literal[
    "abs",
    "add",
    "divide",
    "equal",
    "greater_equal",
    "less",
    "log",
    "maximum",
    "minimum",
    "multiply",
    "sigmoid",
    "sqrt",
    "subtract",
    "tanh",
    "where",
]
# In Keras's order: the input gate, the forget gate, the candidate and the output gate.
_GATE_ACTIVATIONS: tuple[ElementwiseOp, ...] = ("sigmoid", "sigmoid", "tanh", "sigmoid")


class SequenceGraphBuilder[T](Protocol):
    """The operations of the encoders. Arrays are constants, and axis 0 of a `T` is the batch."""

    def apply_elementwise(self, name: ElementwiseOp, *inputs: T | AnyArray) -> T:
        """Apply the equivalent of the NumPy function `name`, or the logistic sigmoid."""

    def apply_projection(self, x: T, kernel: AnyArray, bias: AnyArray) -> T:
        """Return x @ kernel + bias, for a two- or three-dimensional `x`."""

    def apply_softmax(self, x: T) -> T:
        """Apply softmax along the last axis."""

    def gather_columns(self, x: T, indices: AnyArray) -> T:
        """Return x[:, indices]."""

    def multiply_matrices(self, left: T, right: T, transpose_right: bool) -> T:
        """Return the product of each row's two matrices."""

    def reshape_rows(self, x: T, shape: tuple[int, ...]) -> T: ...


def compute_token_indices(feature_count: int) -> IntArray:
    """Return the feature indices of each token. The last feature is repeated to fill the last token."""
    token_width = math.ceil(feature_count / MAX_TOKEN_COUNT)
    indices = np.arange(math.ceil(feature_count / token_width) * token_width, dtype=np.int32)
    return indices.clip(max=feature_count - 1).reshape(-1, token_width)


def get_encoder_shapes(network: NetworkName, feature_count: int) -> tuple[dict[str, tuple[int, ...]], int]:
    """Return the encoder's tensor shapes, and the width of its output."""
    (token_count, token_width), width = compute_token_indices(feature_count).shape, ENCODER_WIDTH
    if network == "lstm":
        return {"lstm": (token_width, 4 * width), "recurrent": (width, 4 * width), "lstm_bias": (4 * width,)}, width
    shapes: dict[str, tuple[int, ...]] = {"token": (token_width, width), "position": (token_count, width)}
    for name in ("query", "key", "value", "attention"):
        shapes |= {name: (width, width), f"{name}_bias": (width,)}
    return shapes | {
        "attention_norm_gain": (width,),
        "attention_norm_bias": (width,),
        "expansion": (width, FEED_FORWARD_WIDTH),
        "expansion_bias": (FEED_FORWARD_WIDTH,),
        "contraction": (FEED_FORWARD_WIDTH, width),
        "contraction_bias": (width,),
        "output_norm_gain": (width,),
        "output_norm_bias": (width,),
    }, token_count * width


def build_encoder[T](
    builder: SequenceGraphBuilder[T], network: NetworkName, tensors: Mapping[str, FloatArray], x: T, feature_count: int
) -> T:
    """Return the encoder's output for the scaled rows `x`."""
    build = _build_lstm if network == "lstm" else _build_transformer
    return build(builder, tensors, x, compute_token_indices(feature_count))


def _build_lstm[T](
    builder: SequenceGraphBuilder[T], tensors: Mapping[str, FloatArray], x: T, token_indices: IntArray
) -> T:
    """Unroll the recurrence, which then needs no control flow in a runtime. Both states start at zero."""
    apply_op, bias = builder.apply_elementwise, tensors["lstm_bias"]
    gate_indices = np.arange(len(bias), dtype=np.int32).reshape(4, -1)
    state: tuple[T, T] | None = None  # the hidden state and the cell state
    for indices in token_indices:
        gates = builder.apply_projection(builder.gather_columns(x, indices), tensors["lstm"], bias)
        if state:
            gates = apply_op("add", gates, builder.apply_projection(state[0], tensors["recurrent"], bias * 0))
        input_gate, forget_gate, candidate, output_gate = (
            apply_op(activation, builder.gather_columns(gates, columns))
            for activation, columns in zip(_GATE_ACTIVATIONS, gate_indices, strict=True)
        )
        cell = apply_op("multiply", input_gate, candidate)
        if state:
            cell = apply_op("add", cell, apply_op("multiply", forget_gate, state[1]))
        state = apply_op("multiply", output_gate, apply_op("tanh", cell)), cell
    assert state
    return state[0]


def _build_transformer[T](
    builder: SequenceGraphBuilder[T], tensors: Mapping[str, FloatArray], x: T, token_indices: IntArray
) -> T:
    apply_op, zero_bias = builder.apply_elementwise, np.zeros(ENCODER_WIDTH, np.float32)
    tokens = builder.apply_projection(builder.gather_columns(x, token_indices), tensors["token"], zero_bias)
    tokens = apply_op("add", tokens, tensors["position"][None])
    tokens = _build_layer_norm(builder, tensors, "attention_norm", _add_self_attention(builder, tensors, tokens))
    expanded = builder.apply_projection(tokens, tensors["expansion"], tensors["expansion_bias"])
    expanded = apply_op("maximum", expanded, np.zeros((), np.float32))
    contracted = builder.apply_projection(expanded, tensors["contraction"], tensors["contraction_bias"])
    tokens = _build_layer_norm(builder, tensors, "output_norm", apply_op("add", tokens, contracted))
    return builder.reshape_rows(tokens, (tensors["position"].size,))


def _add_self_attention[T](builder: SequenceGraphBuilder[T], tensors: Mapping[str, FloatArray], tokens: T) -> T:
    """Return `tokens` plus their multi-head attention. Each head uses its slice of the tensors."""
    total, head_width = tokens, ENCODER_WIDTH // ATTENTION_HEAD_COUNT
    for start in range(0, ENCODER_WIDTH, head_width):
        head = slice(start, start + head_width)
        query, key, value = (
            builder.apply_projection(tokens, tensors[name][:, head] * scale, tensors[f"{name}_bias"][head] * scale)
            for name, scale in (("query", head_width**-0.5), ("key", 1.0), ("value", 1.0))
        )
        attention = builder.apply_softmax(builder.multiply_matrices(query, key, transpose_right=True))
        context = builder.multiply_matrices(attention, value, transpose_right=False)
        output_bias = tensors["attention_bias"] / ATTENTION_HEAD_COUNT
        total = builder.apply_elementwise(
            "add", total, builder.apply_projection(context, tensors["attention"][head], output_bias)
        )
    return total


def _build_layer_norm[T](builder: SequenceGraphBuilder[T], tensors: Mapping[str, FloatArray], name: str, x: T) -> T:
    """Each mean is a projection, so a builder needs no reduction."""
    apply_op, mean_kernel = builder.apply_elementwise, np.full((ENCODER_WIDTH, 1), 1 / ENCODER_WIDTH, np.float32)
    centered = apply_op("subtract", x, builder.apply_projection(x, mean_kernel, np.zeros(1, np.float32)))
    epsilon = np.full(1, LAYER_NORM_EPSILON, np.float32)
    variance = builder.apply_projection(apply_op("multiply", centered, centered), mean_kernel, epsilon)
    normalized = apply_op("divide", centered, apply_op("sqrt", variance))
    gain, bias = tensors[f"{name}_gain"][None, None], tensors[f"{name}_bias"][None, None]
    return apply_op("add", apply_op("multiply", normalized, gain), bias)
