"""Numba intrinsics for float32 vectors of `LANES` values or of one matrix row.

These are LLVM's portable vectors, which it splits across the CPU's registers. Numba's loop vectorizer cannot keep a
block of accumulators in registers, which a small matrix product needs for speed.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from models.dimensions import FIRST_LAYER_WIDTH

type Vector = Any


def _has_avx512() -> bool:
    """Return whether Numba's target CPU, which is part of its cache key, has AVX-512."""
    if config.CPU_FEATURES is not None:
        return "+avx512f" in config.CPU_FEATURES
    try:
        return bool(config.ENABLE_AVX and binding.get_host_cpu_features().get("avx512f"))
    except RuntimeError:  # LLVM cannot detect the features on this platform.
        return False


# Four accumulator vectors must fit in the registers with their operands, and saturate the CPU's multipliers.
LANES = 32 if _has_avx512() else 16
TILE_SIZE = LANES // 2
CACHE_LINE_BYTES = 64

_INT32 = ir.IntType(32)


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, lanes: int) -> None:
        super().__init__(f"float32x{lanes}")
        self.llvm_type = ir.VectorType(ir.FloatType(), lanes)


register_model(_VectorType)(lambda manager, vector: models.PrimitiveModel(manager, vector, vector.llvm_type))
_VECTOR = _VectorType(LANES)
_FLOAT_VECTOR, _INT_VECTOR = _VECTOR.llvm_type, ir.VectorType(_INT32, LANES)


def _find_vector_type(*numba_types: Any) -> Any:
    return next((numba_type for numba_type in numba_types if isinstance(numba_type, _VectorType)), None)


class _IntrinsicCall:
    """The arguments of an intrinsic call, with helpers that emit its LLVM instructions."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.context, self.builder, self.argument_types, self.values = context, builder, signature.args, values
        self.llvm_type = (_find_vector_type(signature.return_type, *signature.args) or _VECTOR).llvm_type

    def get_vector(self, argument_index: int) -> Any:
        """Return the argument as a vector. A scalar is broadcast to every lane."""
        numba_type, value = self.argument_types[argument_index], self.values[argument_index]
        if isinstance(numba_type, _VectorType):
            return value
        scalar = self.context.cast(self.builder, value, numba_type, types.float32)
        first_lane = self.builder.insert_element(self.llvm_type(None), scalar, _INT32(0))
        return self.emit_shuffle(first_lane, first_lane, [0] * self.llvm_type.count)

    def emit_address(self, array_index: int, indices: Any, pointee_type: Any) -> Any:
        """Emit a pointer to the element at `indices` of the array that is argument `array_index`."""
        array_type = self.argument_types[array_index]
        array = self.context.make_array(array_type)(self.context, self.builder, self.values[array_index])
        pointer = cgutils.get_item_pointer(self.context, self.builder, array_type, array, indices)
        return self.builder.bitcast(pointer, pointee_type.as_pointer())

    def emit_load(self, indices: Any, value_type: Any) -> Any:
        """Emit a load from the first argument, a float32 array."""
        return self.builder.load(self.emit_address(0, indices, value_type), align=4)

    def emit_store(self, array_index: int, indices: Any, value: Any) -> None:
        self.builder.store(value, self.emit_address(array_index, indices, value.type), align=4)

    def emit_llvm_call(self, name: str) -> Any:
        """Emit a call of the unary LLVM intrinsic `name`."""
        function_type = ir.FunctionType(self.llvm_type, [self.llvm_type])
        name = f"llvm.{name}.v{self.llvm_type.count}f32"
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, function_type, name), self.values)

    def emit_shuffle(self, first: Any, second: Any, lanes: list[int]) -> Any:
        return self.builder.shuffle_vector(first, second, ir.VectorType(_INT32, len(lanes))(lanes))


def _bind_codegen(signature: Any, emit_code: Callable[[_IntrinsicCall], Any]) -> Any:
    return signature, lambda *arguments: emit_code(_IntrinsicCall(*arguments))


def _define_intrinsic(typer: Callable[..., Any]) -> Callable[..., Any]:
    """Register an intrinsic. `typer` receives a context and the argument types; kernels pass only the arguments."""
    registered_intrinsic: Callable[..., Any] = intrinsic(typer)
    return registered_intrinsic


def _register_operator(operation: Any, instruction: str) -> None:
    def emit_code(*arguments: Any) -> Any:
        call = _IntrinsicCall(*arguments)
        return getattr(call.builder, instruction)(call.get_vector(0), call.get_vector(1), flags=["contract"])

    type_callable(operation)(lambda _: lambda a, b: _find_vector_type(a, b))
    for operands in (_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType):
        lower_builtin(operation, *operands)(emit_code)


_register_operator(operator.add, "fadd")
_register_operator(operator.iadd, "fadd")
_register_operator(operator.sub, "fsub")
_register_operator(operator.mul, "fmul")
_register_operator(operator.truediv, "fdiv")


@_define_intrinsic
def broadcast_scalar(_: Any, number: Any) -> Any:
    return _bind_codegen(_VECTOR(number), lambda call: call.get_vector(0))


@_define_intrinsic
def load_scalar(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Return matrix[row, column], without the check for negative indices."""
    signature = types.float32(matrix, types.intp, types.intp)
    return _bind_codegen(signature, lambda call: call.emit_load(call.values[1:3], ir.FloatType()))


def _emit_vector_load(call: _IntrinsicCall) -> Any:
    return call.emit_load(call.values[1:3], call.llvm_type)


@_define_intrinsic
def load_vector(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Return matrix[row, column : column + LANES]."""
    return _bind_codegen(_VECTOR(matrix, types.intp, types.intp), _emit_vector_load)


@_define_intrinsic
def load_row(_: Any, matrix: Any, row: Any) -> Any:
    """Return matrix[row] as one vector of FIRST_LAYER_WIDTH lanes."""
    signature = _VectorType(FIRST_LAYER_WIDTH)(matrix, types.intp)
    return _bind_codegen(
        signature, lambda call: call.emit_load([call.values[1], call.values[1].type(0)], call.llvm_type)
    )


@_define_intrinsic
def load_vector_like(_: Any, matrix: Any, row: Any, column: Any, vector: Any) -> Any:
    """Like `load_vector`, with the lane count of `vector`."""
    return _bind_codegen(vector(matrix, types.intp, types.intp, vector), _emit_vector_load)


@_define_intrinsic
def store_vector(_: Any, matrix: Any, row: Any, column: Any, value: Any) -> Any:
    """Write `value` to matrix[row], starting at `column`. A scalar fills `LANES` elements."""
    signature = types.void(matrix, types.intp, types.intp, value)
    return _bind_codegen(signature, lambda call: call.emit_store(0, call.values[1:3], call.get_vector(3)))


@_define_intrinsic
def prefetch_item(_: Any, array: Any, item_index: Any) -> Any:
    """Prefetch array[item_index], a scalar or a row of FIRST_LAYER_WIDTH floats. Any index is safe."""

    def emit_code(call: _IntrinsicCall) -> None:
        builder, byte_type, index = call.builder, ir.IntType(8), call.values[1]
        function_type = ir.FunctionType(ir.VoidType(), [byte_type.as_pointer(), _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        columns = (
            [[]] if array.ndim == 1 else [[index.type(j)] for j in range(0, FIRST_LAYER_WIDTH, CACHE_LINE_BYTES // 4)]
        )
        for column in columns:
            read_access, locality, data_cache = _INT32(0), _INT32(3), _INT32(1)
            address = call.emit_address(0, [index, *column], byte_type)
            builder.call(function, [address, read_access, locality, data_cache])

    return _bind_codegen(types.void(array, types.intp), emit_code)


@_define_intrinsic
def select_if_greater(_: Any, a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true` in the lanes where a > b, and `if_false` in the others."""

    def emit_code(call: _IntrinsicCall) -> Any:
        is_greater = call.builder.fcmp_ordered(">", call.get_vector(0), call.get_vector(1))
        return call.builder.select(is_greater, call.get_vector(2), call.get_vector(3))

    return _bind_codegen(_find_vector_type(a, b)(a, b, if_true, if_false), emit_code)


@_define_intrinsic
def compute_at_least_mask(_: Any, value: Any, threshold: Any) -> Any:
    """Return a uint64 whose bit n is set if lane n of `value` is at least `threshold`."""

    def emit_code(call: _IntrinsicCall) -> Any:
        is_at_least = call.builder.fcmp_ordered(">=", call.get_vector(0), call.get_vector(1))
        return call.builder.zext(call.builder.bitcast(is_at_least, ir.IntType(call.llvm_type.count)), ir.IntType(64))

    return _bind_codegen(types.uint64(value, threshold), emit_code)


@_define_intrinsic
def count_trailing_zeros(_: Any, mask: Any) -> Any:
    return _bind_codegen(types.int64(types.uint64), lambda call: call.builder.cttz(call.values[0], ir.IntType(1)(0)))


@_define_intrinsic
def compute_sqrt(_: Any, value: Any) -> Any:
    return _bind_codegen(value(value), lambda call: call.emit_llvm_call("sqrt"))


@_define_intrinsic
def compute_abs(_: Any, value: Any) -> Any:
    return _bind_codegen(value(value), lambda call: call.emit_llvm_call("fabs"))


@_define_intrinsic
def round_to_integer(_: Any, value: Any) -> Any:
    return _bind_codegen(value(value), lambda call: call.emit_llvm_call("rint"))


@_define_intrinsic
def compute_exp2(_: Any, integer_exponent: Any) -> Any:
    """Return 2 ** integer_exponent, for integers from -126 to 127."""

    def emit_code(call: _IntrinsicCall) -> Any:
        exponent = call.builder.add(call.builder.fptosi(call.get_vector(0), _INT_VECTOR), _INT_VECTOR([127] * LANES))
        return call.builder.bitcast(call.builder.shl(exponent, _INT_VECTOR([23] * LANES)), _FLOAT_VECTOR)

    return _bind_codegen(_VECTOR(integer_exponent), emit_code)


@_define_intrinsic
def sum_lanes(_: Any, value: Any) -> Any:

    def emit_code(call: _IntrinsicCall) -> Any:
        sums = call.get_vector(0)
        while half := sums.type.count // 2:
            low, high = (call.emit_shuffle(sums, sums, list(range(offset, offset + half))) for offset in (0, half))
            sums = call.builder.fadd(low, high)
        return call.builder.extract_element(sums, _INT32(0))

    return _bind_codegen(types.float32(value), emit_code)


@_define_intrinsic
def transpose_tile(_: Any, source: Any, row: Any, column: Any, target: Any) -> Any:
    """Copy the TILE_SIZE square at source[row, column] to target[column, row], transposed."""

    def emit_code(call: _IntrinsicCall) -> None:
        builder, (_, row, column, _) = call.builder, call.values
        row_type, half = ir.VectorType(ir.FloatType(), TILE_SIZE), TILE_SIZE // 2
        interleave_masks = [[offset + i + side for i in range(half) for side in (0, TILE_SIZE)] for offset in (0, half)]
        tile_rows = [call.emit_load([builder.add(row, row.type(i)), column], row_type) for i in range(TILE_SIZE)]
        # Each perfect shuffle rotates the bits of (row, lane) by one, so log2(TILE_SIZE) shuffles swap the two.
        for _ in range(TILE_SIZE.bit_length() - 1):
            pairs = zip(tile_rows[:half], tile_rows[half:], strict=True)
            tile_rows = [call.emit_shuffle(upper, lower, mask) for upper, lower in pairs for mask in interleave_masks]
        for i, value in enumerate(tile_rows):
            call.emit_store(3, [builder.add(column, row.type(i)), row], value)

    return _bind_codegen(types.void(source, types.intp, types.intp, target), emit_code)
