"""ONNX export."""

import runpy
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from models.arrays import AnyArray
from models.export import INPUT_NAME, OUTPUT_NAME, graph
from models.model import Model
from models.sequence_networks import ElementwiseOp

# Old enough for the ONNX Runtime builds that Jetsons ship with.
_OPSET = 17
_IR_VERSION = 8

_OPERATOR_NAMES = {
    "divide": "Div",
    "greater_equal": "GreaterOrEqual",
    "maximum": "Max",
    "minimum": "Min",
    "multiply": "Mul",
    "subtract": "Sub",
}


def _load_protobuf_classes() -> SimpleNamespace:
    """Load only ONNX's protobuf classes. Importing the package would add 0.5 s and 14 MB to each start."""
    package = find_spec("onnx")
    assert package and package.origin
    return SimpleNamespace(**runpy.run_path(str(Path(package.origin).with_name("onnx_ml_pb2.py"))))


_pb = _load_protobuf_classes()
_TENSOR_TYPES = {"float32": _pb.TensorProto.FLOAT, "int32": _pb.TensorProto.INT32, "int64": _pb.TensorProto.INT64}


class _OnnxGraphBuilder:
    """A `graph.GraphBuilder` whose tensors are ONNX value names."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def add_node(self, operator: str, *inputs: str | AnyArray, **attributes: int | tuple[int, ...]) -> str:
        input_names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        output = f"{operator.lower()}_{len(self.nodes)}"
        int_attributes = [
            {"name": name}
            | ({"type": "INT", "i": value} if isinstance(value, int) else {"type": "INTS", "ints": value})
            for name, value in attributes.items()
        ]
        self.nodes.append(_pb.NodeProto(op_type=operator, input=input_names, output=[output], attribute=int_attributes))
        return output

    def _add_constant(self, value: AnyArray) -> str:
        name, data_type = f"constant_{len(self.constants)}", _TENSOR_TYPES[value.dtype.name]
        tensor = _pb.TensorProto(name=name, data_type=data_type, dims=value.shape, raw_data=value.tobytes())
        self.constants.append(tensor)
        return name

    def apply_elementwise(self, name: ElementwiseOp, *inputs: str | AnyArray) -> str:
        return self.add_node(_OPERATOR_NAMES.get(name, name.title()), *inputs)

    def cast_to_int(self, x: str) -> str:
        return self.add_node("Cast", x, to=_TENSOR_TYPES["int32"])

    def gather_rows(self, table: AnyArray, index: str) -> str:
        if table.ndim > 1:
            return self.add_node("Gather", table, index)
        # For scalar elements this is several times faster than Gather, which copies each element as a block.
        gathered = self.add_node("GatherElements", table, self.add_node("Reshape", index, np.array([-1])))
        return self.add_node("Reshape", gathered, self.add_node("Shape", index))

    def sum_embeddings(self, table: AnyArray, index: str, bias: AnyArray) -> str:
        total = self.add_node("ReduceSum", self.gather_rows(table, index), np.array([1], np.int64), keepdims=0)
        return self.add_node("Relu", self.add_node("Add", total, bias))

    def apply_convolution(self, x: str, kernel: AnyArray, bias: AnyArray, window_count: int) -> str:
        window_indices = np.arange(window_count)[:, None] + np.arange(len(kernel))
        # Transposed, so that Gather copies whole columns.
        columns = self.add_node("Gather", self.add_node("Transpose", x), window_indices.ravel())
        windows = self.add_node("Reshape", self.add_node("Transpose", columns), np.array([-1, len(kernel)]))
        feature_maps = self.apply_dense(windows, kernel, bias, "relu")
        return self.add_node("Reshape", feature_maps, np.array([-1, window_count * len(bias)]))

    def apply_dense(self, x: str, kernel: AnyArray, bias: AnyArray, activation: graph.Activation) -> str:
        return self.add_node(activation.title(), self.add_node("Gemm", x, kernel, bias))

    def apply_projection(self, x: str, kernel: AnyArray, bias: AnyArray) -> str:
        return self.add_node("Add", self.add_node("MatMul", x, kernel), bias)

    def apply_softmax(self, x: str) -> str:
        return self.add_node("Softmax", x)

    def gather_columns(self, x: str, indices: AnyArray) -> str:
        return self.add_node("Gather", x, indices, axis=1)

    def multiply_matrices(self, left: str, right: str, transpose_right: bool) -> str:
        return self.add_node(
            "MatMul", left, self.add_node("Transpose", right, perm=(0, 2, 1)) if transpose_right else right
        )

    def reshape_rows(self, x: str, shape: tuple[int, ...]) -> str:
        return self.add_node("Reshape", x, np.array([-1, *shape]))


def _build_value_info(name: str, width: int) -> Any:
    shape = {"dim": [{"dim_param": "rows"}, {"dim_value": width}]}
    return {"name": name, "type": {"tensor_type": {"elem_type": _TENSOR_TYPES["float32"], "shape": shape}}}


def export_model(model: Model, embedded_input: bool = False) -> bytes:
    builder = _OnnxGraphBuilder()
    graph.build_inference_graph(builder, model, INPUT_NAME, embedded_input)
    builder.nodes[-1].output[0] = OUTPUT_NAME
    proto = _pb.ModelProto(
        graph=_pb.GraphProto(
            name="blockhfl",
            node=builder.nodes,
            initializer=builder.constants,
            input=[_build_value_info(INPUT_NAME, graph.get_input_width(model, embedded_input))],
            output=[_build_value_info(OUTPUT_NAME, len(model.schema.classes))],
        ),
        opset_import=[{"domain": "", "version": _OPSET}],
        ir_version=_IR_VERSION,
        producer_name="blockhfl",
        metadata_props=[{"key": key, "value": value} for key, value in graph.build_metadata(model).items()],
    )
    return bytes(proto.SerializeToString())
