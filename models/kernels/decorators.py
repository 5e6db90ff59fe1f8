"""Decorators that compile kernels with Numba, and the key of their disk cache."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, cast

from numba import njit, types
from numba.extending import intrinsic, register_jitable

_SOURCE_ROOT = Path(__file__).parents[2]
_SHARED_SOURCES = ("models/arrays.py", "models/dimensions.py", "models/errors.py", "models/schema.py", "wire/errors.py")
# For each top-level package, every file that its kernels import, directly or not. A test checks the import graph.
_SOURCE_PATTERNS = {
    "models": (
        *_SHARED_SOURCES,
        "models/kernels/*.py",
        *(f"models/{name}.py" for name in ("categories", "encoding", "profile", "rules", "weights")),
    ),
    "edge_agent": (
        *_SHARED_SOURCES,
        "models/kernels/decorators.py",
        "models/kernels/simd.py",
        "models/vocabularies.py",
        *(f"edge_agent/sensor/{name}/*.py" for name in ("content", "flows", "parsing")),
        *(f"edge_agent/sensor/{name}.py" for name in ("codes", "details", "fields", "hash_table", "protocols")),
        "edge_agent/sensor/capture/frames.py",
        "edge_agent/sensor/capture/pcap_index.py",
        "wire/messages/annotations.py",
        "wire/messages/packets.py",
    ),
}


def list_kernel_sources(package: str) -> list[Path]:
    """Return the source files whose content is the cache key of the kernels in the top-level `package`."""
    return sorted({path for pattern in _SOURCE_PATTERNS[package] for path in _SOURCE_ROOT.glob(pattern)})


@cache
def _hash_kernel_sources(package: str) -> str:
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in list_kernel_sources(package))).hexdigest()[:16]


def compile_helper[F: Callable[..., Any]](function: F) -> F:
    """Make `function` callable from kernels."""
    return cast(F, register_jitable(error_model="numpy")(function))


def compile_inline[F: Callable[..., Any]](function: F) -> F:
    """Make `function` callable from kernels and inline it, for code where passing the arrays would dominate."""
    return cast(F, register_jitable(error_model="numpy", forceinline=True)(function))


@intrinsic  # type: ignore[untyped-decorator]
def _borrow_arrays(_: Any, arguments_type: Any) -> Any:
    """Return the tuple with each array, at any depth, replaced by a view without an owner, as from `numba.carray`.

    Numba emits no reference counting for such views, which makes feature extraction about 1.5 times as fast.
    """

    def emit_code(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        def clear_owners(numba_type: Any, value: Any) -> Any:
            if isinstance(numba_type, types.Array):
                index = context.data_model_manager[numba_type].get_field_position("meminfo")
                return builder.insert_value(value, value.type.elements[index](None), index)
            if isinstance(numba_type, types.BaseTuple):
                for index, item_type in enumerate(numba_type):
                    item = clear_owners(item_type, builder.extract_value(value, index))
                    value = builder.insert_value(value, item, index)
            return value

        return clear_owners(arguments_type, values[0])

    return arguments_type(arguments_type), emit_code


_kernel_body: Callable[..., Any]  # bound separately in the globals of each copy of `_call_kernel_body`


def _call_kernel_body(*arguments: Any) -> Any:
    return _kernel_body(*_borrow_arrays(arguments))  # noqa: F821


def compile_kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` as an entry point that takes positional arguments, releases the GIL and is cached on disk.

    It borrows its array arguments from the caller, so it must not return an array.
    Numba caches in NUMBA_CACHE_DIR, else in `__pycache__`, else, if that is read-only, in the user's cache directory.
    """
    # A closure would be simpler, but Numba puts its pickled cells in the cache key, and they differ between processes.
    entry_point = FunctionType(_call_kernel_body.__code__, globals() | {"_kernel_body": compile_inline(function)})
    # Numba checks only one source file for changes, but it names the cache file after `__qualname__`.
    source_hash = _hash_kernel_sources(function.__module__.partition(".")[0])
    entry_point.__qualname__ = f"{function.__module__}.{function.__name__}_{source_hash}"
    return cast(F, njit(cache=True, nogil=True, error_model="numpy")(entry_point))
