"""The file format of models, updates and labelled rows: safetensors with one JSON header.

safetensors writes multiple metadata keys in arbitrary order, so the header uses a single key, which makes the
encoding deterministic.
"""

import re
from collections.abc import Mapping
from typing import ClassVar, Self

import msgspec
import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from models.arrays import AnyArray
from models.errors import DataError
from models.schema import Schema

MAX_HEADER_BYTES = 1 << 20
MAX_TENSORS = 64

_TENSOR_NAME_PATTERN = re.compile(r"\w{1,64}(\.\w{1,16})?", re.ASCII)
# No type is wider than float32, so arithmetic on a decoded tensor yields at most 4 bytes per stored byte.
_ALLOWED_DTYPES = ("F32", "I32", "U32", "I8", "U8")


class TensorFileHeader(msgspec.Struct, frozen=True, kw_only=True, tag_field="format", tag=str.lower):
    """Each subclass defines a format. `version` is incremented when that format changes."""

    SUPPORTED_VERSIONS: ClassVar[tuple[int, ...]] = (1,)

    version: int = 1


class SchemaFileHeader(TensorFileHeader, frozen=True):
    """A header whose `version` is the lowest that can store `schema`.

    An earlier release therefore reads every file that it can interpret, and reports that the others need an upgrade.
    """

    SUPPORTED_VERSIONS: ClassVar[tuple[int, ...]] = (1, 2)

    schema: Schema

    def __post_init__(self) -> None:
        msgspec.structs.force_setattr(self, "version", self.schema.format_version)

    def copy_with_version(self, min_version: int) -> Self:
        """Return the header for a file whose tensors need at least `min_version`."""
        header = msgspec.structs.replace(self)
        msgspec.structs.force_setattr(header, "version", max(self.version, min_version))
        return header


class _SafetensorsEntry(msgspec.Struct):
    """An entry of the safetensors header: a tensor's description, or the metadata."""

    dtype: str = ""
    blockhfl: str = ""


def encode_tensor_file(header: TensorFileHeader, tensors: Mapping[str, AnyArray]) -> bytes:
    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    return safetensors.numpy.save(contiguous, {"blockhfl": msgspec.json.encode(header).decode()})


def decode_tensor_file[H: TensorFileHeader](data: bytes, header_type: type[H]) -> tuple[H, dict[str, AnyArray]]:
    error_prefix = f"not a Block-HFL {header_type.__struct_config__.tag} file"
    header_length = int.from_bytes(data[:8], "little")
    if not 0 < header_length <= min(MAX_HEADER_BYTES, len(data) - 8):
        raise DataError(f"{error_prefix}: it does not start with a safetensors header")
    try:
        entries = msgspec.json.decode(data[8 : 8 + header_length], type=dict[str, _SafetensorsEntry])
        header_json = entries.pop("__metadata__").blockhfl
        version = msgspec.json.decode(header_json, type=dict[str, object]).get("version")
        if version not in header_type.SUPPORTED_VERSIONS:
            raise DataError(f"format version {version!r:.20} is not one that this release reads. Upgrade Block-HFL.")
        if len(entries) > MAX_TENSORS or not all(map(_TENSOR_NAME_PATTERN.fullmatch, entries)):
            raise DataError(f"{error_prefix}: it has more than {MAX_TENSORS} tensors, or an invalid tensor name")
        if any(entry.dtype not in _ALLOWED_DTYPES for entry in entries.values()):
            raise DataError(f"{error_prefix}: each tensor's dtype must be one of {sorted(_ALLOWED_DTYPES)}")
        return msgspec.json.decode(header_json, type=header_type), safetensors.numpy.load(data)
    except (msgspec.DecodeError, SafetensorError, KeyError, ValueError, RecursionError) as error:
        # Parser errors quote untrusted file content, so it is truncated and escaped.
        raise DataError(f"{error_prefix}: {repr(str(error)[:200])[1:-1]}") from error
