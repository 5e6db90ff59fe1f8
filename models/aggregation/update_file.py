"""The file format of a model update, with float32 or 8-bit quantized tensors."""

from typing import Annotated

import numpy as np
from msgspec import UNSET, Meta, UnsetType

from models import networks, tensor_file
from models.aggregation import fedavg
from models.arrays import AnyArray, FloatArray
from models.errors import DataError
from models.model import MAX_MODEL_BYTES, ModelSpec
from models.profile import TrafficProfile
from models.rules import RuleSet
from models.weights import Weights

_STEP_SUFFIX = ".step"


class _UpdateHeader(tensor_file.TensorFileHeader, frozen=True, tag="update"):
    rows: Annotated[int, Meta(ge=1, le=fedavg.MAX_ROW_COUNT)] | UnsetType = UNSET  # only if `Recipe.counts_rows`


def encode_update(update: Weights, quantize: bool = False) -> bytes:
    update = update.drop_zero_rows()
    tensors: dict[str, AnyArray] = {"buckets": update.buckets, **update.profile.to_tensors(quantize)}
    tensors |= update.rule_set.to_tensors()
    for name, tensor in update.tensors.items():
        if quantize:
            tensors[name], tensors[name + _STEP_SUFFIX] = _quantize_tensor(tensor)
        else:
            tensors[name] = tensor
    return tensor_file.encode_tensor_file(_UpdateHeader(rows=fedavg.get_row_count(update) or UNSET), tensors)


def decode_update(data: bytes, spec: ModelSpec) -> Weights:
    """Return the update in `data`. Raises DataError unless it matches `spec` and all its values are finite."""
    if len(data) > MAX_MODEL_BYTES:
        raise DataError(f"an update may be at most {MAX_MODEL_BYTES >> 20} MiB")
    header, tensors = tensor_file.decode_tensor_file(data, _UpdateHeader)
    buckets = tensors.pop("buckets", np.empty(0, np.int32))
    profile, rule_set = TrafficProfile.pop_from_tensors(tensors), RuleSet.pop_from_tensors(tensors)
    for name in [name for name, tensor in tensors.items() if tensor.dtype == np.int8 and tensor.ndim]:
        step = tensors.pop(name + _STEP_SUFFIX, None)
        if step is None or step.shape != (*tensors[name].shape[:-1], 1):
            raise DataError(f"8-bit tensor {name} has no step for each of its rows")
        with np.errstate(over="ignore", invalid="ignore"):
            tensors[name] = tensors[name] * step
    update = Weights(tensors, buckets, profile, rule_set)
    networks.validate_weights(update, spec.recipe.network, spec.schema)
    profile.validate_update_counts(spec.schema)
    return fedavg.attach_row_count(update, header.rows or 0, spec.recipe)


def _quantize_tensor(tensor: FloatArray) -> tuple[AnyArray, FloatArray]:
    """Return int8 levels from -127 to 127, and each row's quantization step."""
    step = np.divide(np.abs(tensor).max(axis=-1, keepdims=True), 127, dtype=np.float32)
    levels = np.divide(tensor, step, out=np.zeros_like(tensor), where=step >= np.finfo(np.float32).tiny)
    return np.rint(levels).astype(np.int8), step
