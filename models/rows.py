"""Labelled rows, in memory and as a file."""

from dataclasses import dataclass

import numpy as np

from models import tensor_file
from models.arrays import AnyArray, CountArray, FloatArray, IntArray
from models.errors import DataError
from models.schema import Schema


class _RowsHeader(tensor_file.SchemaFileHeader, frozen=True, tag="rows"):
    pass


@dataclass(frozen=True, eq=False)
class LabeledRows:
    """Raw features `x`, with columns in the schema's order, and class indices `y`."""

    schema: Schema
    x: FloatArray
    y: IntArray

    def __len__(self) -> int:
        return len(self.y)

    def select_rows(self, selector: AnyArray) -> LabeledRows:
        return LabeledRows(self.schema, self.x[selector], self.y[selector])

    def count_rows_by_class(self) -> CountArray:
        return np.bincount(self.y, minlength=len(self.schema.classes))

    def to_bytes(self) -> bytes:
        return tensor_file.encode_tensor_file(_RowsHeader(self.schema), {"x": self.x, "y": self.y})

    @classmethod
    def from_bytes(cls, data: bytes) -> LabeledRows:
        header, tensors = tensor_file.decode_tensor_file(data, _RowsHeader)
        x, y = tensors.get("x"), tensors.get("y")
        if x is None or y is None or x.dtype != np.float32 or y.dtype != np.int32 or y.ndim != 1:
            raise DataError("a rows file needs float32 features x and int32 classes y")
        if x.shape != (len(y), len(header.schema.features)):
            raise DataError(
                f"the shape of x, {x.shape}, does not match the label count ({len(y)}) "
                f"and the schema's feature count ({len(header.schema.features)})"
            )
        if ((y < 0) | (y >= len(header.schema.classes))).any():
            raise DataError(
                f"a row has a class that its schema does not list: y must be in [0, {len(header.schema.classes)})"
            )
        return cls(header.schema, x, y)
