"""The inference graph, including feature encoding, defined once for all export formats."""

import json
import math
from typing import Literal, Protocol

import numpy as np

from models import encoding
from models.arrays import AnyArray, FloatArray, IntArray
from models.categories import OVERFLOW_VALUE, build_category_tables
from models.dimensions import CONV_KERNEL_SIZE, FIRST_LAYER_WIDTH
from models.export.rule_units import expand_rules
from models.model import Model
from models.schema import MAX_TEXT_CODE
from models.sequence_networks import SequenceGraphBuilder, build_encoder
from models.weights import EMBEDDING_TENSOR

Activation = Literal["relu", "softmax"]


class GraphBuilder[T](SequenceGraphBuilder[T], Protocol):
    """The operations that an export format implements. Arrays are constants, and axis 0 of a `T` is the batch."""

    def cast_to_int(self, x: T) -> T:
        """Cast to int32, rounding towards zero."""

    def gather_rows(self, table: AnyArray, index: T) -> T: ...

    def sum_embeddings(self, table: AnyArray, index: T, bias: AnyArray) -> T:
        """Return relu(table[index].sum(axis=1) + bias)."""

    def apply_convolution(self, x: T, kernel: AnyArray, bias: AnyArray, window_count: int) -> T:
        """Apply Conv1D and ReLU over each row's features, and flatten the result in window order."""

    def apply_dense(self, x: T, kernel: AnyArray, bias: AnyArray, activation: Activation) -> T: ...


def get_input_width(model: Model, embedded_input: bool) -> int:
    return FIRST_LAYER_WIDTH + len(model.weights.rule_set.rules) if embedded_input else len(model.schema.features)


def build_inference_graph[T](builder: GraphBuilder[T], model: Model, x: T, embedded_input: bool = False) -> T:
    """Return the probabilities tensor. `x` is raw rows or, if `embedded_input`, the output of an `Embedder`."""
    model = expand_rules(model)
    tensors = model.weights.tensors
    if embedded_input:
        activations = builder.apply_elementwise("maximum", x, _to_float32(0))
    elif model.spec.recipe.network == "buckets":
        table, row_indices = build_embedding_lookup(model)
        indices = _build_embedding_indices(builder, model, row_indices, x)
        activations = builder.sum_embeddings(table, indices, tensors["embedding_bias"])
    elif model.spec.recipe.network != "cnn":
        scaled = _build_min_max_scaling(builder, model, x)
        activations = build_encoder(builder, model.spec.recipe.network, tensors, scaled, len(model.schema.features))
    else:
        window_count = len(model.schema.features) - CONV_KERNEL_SIZE + 1
        scaled = _build_min_max_scaling(builder, model, x)
        activations = builder.apply_convolution(scaled, tensors["conv"], tensors["conv_bias"], window_count)
    hidden = builder.apply_dense(activations, tensors["hidden"], tensors["hidden_bias"], "relu")
    return builder.apply_dense(hidden, tensors["output"], tensors["output_bias"], "softmax")


def build_embedding_lookup(model: Model) -> tuple[FloatArray, IntArray]:
    """Return the embedding table and each bucket's row index. Row 0 is zero, for absent and untrained buckets."""
    row_indices = np.zeros(len(model.schema.features) * encoding.BUCKETS_PER_FEATURE, np.int32)
    row_indices[model.weights.buckets] = 1 + np.arange(len(model.weights.buckets))
    return np.pad(model.weights.tensors[EMBEDDING_TENSOR], ((1, 0), (0, 0))), row_indices


def build_metadata(model: Model) -> dict[str, str]:
    """Return the feature and class names that a user of the exported file needs, as JSON lists."""
    schema = model.schema
    metadata = {
        "features": schema.feature_names,
        "classes": schema.classes,
        "normal": schema.normal,
        "text_features": [feature.name for feature in schema.features if feature.kind == "text"],
    }
    return {key: json.dumps(value) for key, value in metadata.items()}


def _to_float32(value: object) -> AnyArray:
    return np.asarray(value, np.float32)


def _to_int32(value: object) -> AnyArray:
    return np.asarray(value, np.int32)


def _build_min_max_scaling[T](builder: GraphBuilder[T], model: Model, x: T) -> T:
    low, high = model.spec.feature_bounds
    apply_op = builder.apply_elementwise
    x = apply_op("where", apply_op("equal", x, x), x, _to_float32(0))
    x = apply_op("minimum", apply_op("maximum", x, low), high)
    return apply_op("multiply", apply_op("subtract", x, low), encoding.compute_scale_factors(low, high))


def _build_magnitude_index[T](builder: GraphBuilder[T], absolute: T) -> T:
    """Compute the magnitude index of `encoding` without a bit cast, which some formats do not have.

    The logarithm gives the index or the next one, with a tolerance of about 0.3 steps on each side for a runtime's
    rounding. One exact comparison with that bucket's edge corrects it.
    """
    apply_op, edges = builder.apply_elementwise, encoding.BUCKET_EDGES
    absolute = apply_op("minimum", apply_op("maximum", absolute, _to_float32(edges[0])), _to_float32(edges[-2]))
    steps = apply_op("multiply", apply_op("log", absolute), _to_float32(encoding.BUCKETS_PER_DOUBLING / math.log(2)))
    offset = _to_float32(0.3 - encoding.BUCKETS_PER_DOUBLING * encoding.MIN_EXPONENT)
    estimate = builder.cast_to_int(apply_op("add", steps, offset))
    is_too_high = apply_op("less", absolute, builder.gather_rows(edges, estimate))
    return apply_op("subtract", estimate, builder.cast_to_int(is_too_high))


def _build_category_codes[T](builder: GraphBuilder[T], model: Model, x: T, is_present: T) -> T:
    """Compute `CategoryTables.encode_cells`. Other kinds of feature read element 0, which is code 0."""
    apply_op, tables = builder.apply_elementwise, build_category_tables(model.schema.features)
    upper_bounds = _to_float32((tables.offsets >= 0) * OVERFLOW_VALUE)
    values = apply_op("maximum", apply_op("where", is_present, x, _to_float32(0)), _to_float32(0))
    indices = builder.cast_to_int(apply_op("minimum", values, upper_bounds))
    return builder.gather_rows(tables.codes, apply_op("add", indices, _to_int32(tables.offsets.clip(0))))


def _build_embedding_indices[T](builder: GraphBuilder[T], model: Model, row_indices: IntArray, x: T) -> T:
    kinds = np.array([feature.kind for feature in model.schema.features])
    apply_op = builder.apply_elementwise
    absolute = apply_op("abs", x)
    is_present = apply_op("greater_equal", absolute, _to_float32(encoding.MIN_PRESENT_MAGNITUDE))
    absolute = apply_op("where", is_present, absolute, _to_float32(0))
    is_negative = builder.cast_to_int(apply_op("less", x, _to_float32(0)))
    sign_offset = apply_op("multiply", is_negative, _to_int32(encoding.MAGNITUDE_COUNT))
    bucket = apply_op("add", _build_magnitude_index(builder, absolute), sign_offset)
    bucket = apply_op("multiply", bucket, _to_int32(kinds == "number"))
    if "text" in kinds:
        code = builder.cast_to_int(apply_op("minimum", absolute, _to_float32((kinds == "text") * MAX_TEXT_CODE)))
        bucket = apply_op("add", bucket, code)
    if "category" in kinds:
        bucket = apply_op("add", bucket, _build_category_codes(builder, model, x, is_present))
    bucket = apply_op("add", bucket, _to_int32(np.arange(len(kinds)) * encoding.BUCKETS_PER_FEATURE))
    return apply_op("multiply", builder.gather_rows(row_indices, bucket), builder.cast_to_int(is_present))
