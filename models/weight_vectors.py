"""Conversion between `Weights` and flat vectors, in the order of the tensors' names."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from models.arrays import AnyArray
from models.weights import Weights, compute_bucket_union


def flatten_weights(weights: Weights) -> AnyArray:
    """Return all values of the tensors as one float64 vector."""
    return np.concatenate([weights.tensors[name].ravel() for name in sorted(weights.tensors)], dtype=np.float64)


def stack_weights(weight_sets: Sequence[Weights]) -> AnyArray:
    """Return a row for each of `weight_sets`, over the union of their buckets."""
    buckets = compute_bucket_union(weight_sets)
    return np.stack([flatten_weights(weights.reindex_embedding(buckets)) for weights in weight_sets])


def unflatten_weights(vector: AnyArray, template: Weights) -> Weights:
    """Return `template` with the values of `vector`, rounded to float32."""
    tensors, offset = {}, 0
    for name, tensor in sorted(template.tensors.items()):
        tensors[name] = vector[offset : offset + tensor.size].astype(np.float32).reshape(tensor.shape)
        offset += tensor.size
    return replace(template, tensors=tensors)
