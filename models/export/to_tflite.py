"""TFLite export, written straight into LiteRT's flatbuffer schema, without TensorFlow.

It uses only built-in operators that tflite-runtime 2.14 has too.
"""

from typing import Any

import numpy as np

from models.arrays import AnyArray
from models.errors import DataError
from models.export import INPUT_NAME, OUTPUT_NAME, graph
from models.model import Model
from models.sequence_networks import ElementwiseOp
from wire.extras import format_install_hint

try:
    import flatbuffers
    from ai_edge_litert import schema_py_generated as fb
except ImportError as error:
    raise DataError(f"This needs LiteRT, which did not load ({error}).", hint=format_install_hint("tflite")) from error

_SCHEMA_VERSION = 3
_SIGNATURE = "serving_default"
_ALIGNMENT = 16
_DYNAMIC_DIMENSION = -1

_OPERATOR_NAMES = {"divide": "DIV", "multiply": "MUL", "sigmoid": "LOGISTIC", "subtract": "SUB", "where": "SELECT_V2"}
_COMPARISONS = ("equal", "greater_equal", "less")
_TENSOR_TYPES = {"bool": fb.TensorType.BOOL, "float32": fb.TensorType.FLOAT32, "int32": fb.TensorType.INT32}


class _AlignedBuffer:
    """A `BufferT` with the alignment that the schema requires, since LiteRT reads constants without copying."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def Pack(self, builder: Any) -> Any:  # noqa: N802 (called by flatbuffers)
        builder.Prep(_ALIGNMENT, len(self._data))
        data = builder.CreateByteVector(self._data)
        fb.BufferStart(builder)
        fb.BufferAddData(builder, data)
        return fb.BufferEnd(builder)


class _TfliteGraphBuilder:
    """A `graph.GraphBuilder` whose tensors are TFLite tensor indices."""

    def __init__(self) -> None:
        self.tensors: list[Any] = []
        self.operators: list[Any] = []
        self.opcodes: list[int] = []
        self.buffers: list[Any] = [fb.BufferT()]  # Buffer 0 is empty; computed tensors refer to it.

    def add_buffer(self, data: bytes) -> int:
        self.buffers.append(_AlignedBuffer(data))
        return len(self.buffers) - 1

    def add_variable(self, dtype: int, shape: tuple[int, ...]) -> int:
        """Add a tensor with a dynamic batch dimension, and return its index."""
        return self._add_tensor(fb.TensorT([1, *shape], dtype, shapeSignature=[_DYNAMIC_DIMENSION, *shape]))

    def _add_constant(self, value: AnyArray) -> int:
        buffer_index = self.add_buffer(value.tobytes())
        return self._add_tensor(fb.TensorT(value.shape, _TENSOR_TYPES[value.dtype.name], buffer_index))

    def _add_tensor(self, tensor: Any) -> int:
        tensor.name, tensor.hasRank = f"tensor_{len(self.tensors)}", True
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def _get_row_shape(self, x: int) -> tuple[int, ...]:
        return tuple(self.tensors[x].shape[1:])

    def _add_operator(
        self,
        name: str,
        *inputs: int | AnyArray,
        shape: tuple[int, ...],
        dtype: int = fb.TensorType.FLOAT32,
        options: Any = None,
    ) -> int:
        opcode = getattr(fb.BuiltinOperator, name)
        if opcode not in self.opcodes:
            self.opcodes.append(opcode)
        input_indices = [value if isinstance(value, int) else self._add_constant(value) for value in inputs]
        output = self.add_variable(dtype, shape)
        options_type = getattr(fb.BuiltinOptions, type(options).__name__.removesuffix("T")) if options else 0
        self.operators.append(fb.OperatorT(self.opcodes.index(opcode), input_indices, [output], options_type, options))
        return output

    def apply_elementwise(self, name: ElementwiseOp, *inputs: int | AnyArray) -> int:
        input_indices = [value if isinstance(value, int) else self._add_constant(value) for value in inputs]
        shape = np.broadcast_shapes(*(self.tensors[index].shape for index in input_indices))[1:]
        dtype = fb.TensorType.BOOL if name in _COMPARISONS else self.tensors[input_indices[-1]].type
        return self._add_operator(_OPERATOR_NAMES.get(name, name.upper()), *input_indices, shape=shape, dtype=dtype)

    def cast_to_int(self, x: int) -> int:
        return self._add_operator("CAST", x, shape=self._get_row_shape(x), dtype=fb.TensorType.INT32)

    def gather_rows(self, table: AnyArray, index: int) -> int:
        shape = self._get_row_shape(index) + table.shape[1:]
        return self._add_operator("GATHER", table, index, shape=shape, dtype=_TENSOR_TYPES[table.dtype.name])

    def sum_embeddings(self, table: AnyArray, index: int, bias: AnyArray) -> int:
        axis = np.array([1], np.int32)
        total = self._add_operator(
            "SUM", self.gather_rows(table, index), axis, shape=bias.shape, options=fb.ReducerOptionsT()
        )
        relu = fb.AddOptionsT(fb.ActivationFunctionType.RELU)
        return self._add_operator("ADD", total, bias, shape=bias.shape, options=relu)

    def apply_convolution(self, x: int, kernel: AnyArray, bias: AnyArray, window_count: int) -> int:
        image = self.reshape_rows(x, (1, *self._get_row_shape(x), 1))
        filters = kernel.T[:, None, :, None]
        options = fb.Conv2DOptionsT(fb.Padding.VALID, 1, 1, fb.ActivationFunctionType.RELU)
        feature_maps = self._add_operator(
            "CONV_2D", image, filters, bias, shape=(1, window_count, len(bias)), options=options
        )
        return self.reshape_rows(feature_maps, (window_count * len(bias),))

    def reshape_rows(self, x: int, shape: tuple[int, ...]) -> int:
        return self._add_operator("RESHAPE", x, np.array([_DYNAMIC_DIMENSION, *shape], np.int32), shape=shape)

    def apply_dense(self, x: int, kernel: AnyArray, bias: AnyArray, activation: graph.Activation) -> int:
        fused = fb.ActivationFunctionType.RELU if activation == "relu" else fb.ActivationFunctionType.NONE
        x = self._add_operator(
            "FULLY_CONNECTED", x, kernel.T, bias, shape=bias.shape, options=fb.FullyConnectedOptionsT(fused)
        )
        return self.apply_softmax(x) if activation == "softmax" else x

    def apply_projection(self, x: int, kernel: AnyArray, bias: AnyArray) -> int:
        shape, options = (*self._get_row_shape(x)[:-1], len(bias)), fb.FullyConnectedOptionsT(keepNumDims=True)
        return self._add_operator("FULLY_CONNECTED", x, kernel.T, bias, shape=shape, options=options)

    def apply_softmax(self, x: int) -> int:
        return self._add_operator("SOFTMAX", x, shape=self._get_row_shape(x), options=fb.SoftmaxOptionsT(beta=1.0))

    def gather_columns(self, x: int, indices: AnyArray) -> int:
        return self._add_operator("GATHER", x, indices, shape=indices.shape, options=fb.GatherOptionsT(axis=1))

    def multiply_matrices(self, left: int, right: int, transpose_right: bool) -> int:
        shape = self._get_row_shape(left)[0], self._get_row_shape(right)[0 if transpose_right else 1]
        options = fb.BatchMatMulOptionsT(adjY=transpose_right)
        return self._add_operator("BATCH_MATMUL", left, right, shape=shape, options=options)


def export_model(model: Model, embedded_input: bool = False) -> bytes:
    builder = _TfliteGraphBuilder()
    input_index = builder.add_variable(fb.TensorType.FLOAT32, (graph.get_input_width(model, embedded_input),))
    output_index = graph.build_inference_graph(builder, model, input_index, embedded_input)
    builder.tensors[input_index].name, builder.tensors[output_index].name = INPUT_NAME, OUTPUT_NAME
    metadata = [
        fb.MetadataT(key, builder.add_buffer(value.encode())) for key, value in graph.build_metadata(model).items()
    ]
    # The deprecated one-byte opcode field holds a placeholder for codes that do not fit in it.
    placeholder = fb.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES
    root = fb.ModelT(
        version=_SCHEMA_VERSION,
        operatorCodes=[fb.OperatorCodeT(min(opcode, placeholder), builtinCode=opcode) for opcode in builder.opcodes],
        subgraphs=[fb.SubGraphT(builder.tensors, [input_index], [output_index], builder.operators, "blockhfl")],
        description="blockhfl",
        buffers=builder.buffers,
        metadata=metadata,
        signatureDefs=[
            fb.SignatureDefT(
                [fb.TensorMapT(INPUT_NAME, input_index)], [fb.TensorMapT(OUTPUT_NAME, output_index)], _SIGNATURE
            )
        ],
    )
    serializer = flatbuffers.Builder()
    serializer.Finish(root.Pack(serializer), file_identifier=b"TFL3")
    return bytes(serializer.Output())
