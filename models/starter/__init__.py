"""The model that a site starts with, its validation set, and reference rows. `make starter` rebuilds them."""

import lzma
from functools import lru_cache
from pathlib import Path

import numpy as np

from models.model import Model
from models.rows import LabeledRows
from models.schema import Schema

MODEL_PATH = Path(__file__).with_name("model.safetensors")
VALIDATION_PATH = Path(__file__).with_name("validation.safetensors")
REFERENCE_PATH = Path(__file__).with_name("reference.safetensors.xz")


def load_model() -> Model:
    return Model.from_file(MODEL_PATH)


def load_validation_set() -> LabeledRows:
    return LabeledRows.from_bytes(VALIDATION_PATH.read_bytes())


@lru_cache(1)
def load_reference_rows(schema: Schema) -> LabeledRows:
    """Return generated rows of normal traffic and attacks, which stand in for the other sites during training.

    The result has the rows whose class `schema` has. It is empty unless most features of `schema` are the sensor's.
    """
    reference = LabeledRows.from_bytes(lzma.decompress(REFERENCE_PATH.read_bytes()))
    columns = {name: index for index, name in enumerate(reference.schema.feature_names)}
    class_names = [
        schema.normal[0] if name in reference.schema.normal and schema.normal else name
        for name in reference.schema.classes
    ]
    y = np.array([schema.classes.index(name) if name in schema.classes else -1 for name in class_names])[reference.y]
    is_selected = (y >= 0) & (2 * len(columns.keys() & schema.feature_names) > len(schema.features))
    x = np.zeros((is_selected.sum(), len(schema.features)), np.float32)
    for index, name in enumerate(schema.feature_names):
        if name in columns:
            x[:, index] = reference.x[is_selected, columns[name]]
    return LabeledRows(schema, x, y[is_selected].astype(np.int32))
