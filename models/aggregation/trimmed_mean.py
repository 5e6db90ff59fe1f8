"""The coordinate-wise trimmed mean and median (Yin et al., "Byzantine-Robust Distributed Learning", 2018)."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from models.aggregation.fedavg import aggregate_mean
from models.weights import Weights


def aggregate_median(updates: Sequence[Weights]) -> Weights:
    return aggregate_trimmed_mean(updates, (len(updates) - 1) // 2)


def aggregate_trimmed_mean(updates: Sequence[Weights], trim_count: int) -> Weights:
    """Return each weight's mean without its `trim_count` lowest and `trim_count` highest values."""
    mean_update = aggregate_mean(updates)
    aligned = [update.reindex_embedding(mean_update.buckets).tensors for update in updates]
    tensors = {}
    for name, tensor in mean_update.tensors.items():
        sorted_values = np.sort([update_tensors[name] for update_tensors in aligned], axis=0)
        retained = sorted_values[trim_count : len(updates) - trim_count]
        # Sort implementations order 0 and -0 differently. Starting the sum at 0 normalizes both to 0.
        tensors[name] = (sum(retained, np.zeros(tensor.shape)) / len(retained)).astype(np.float32)
    return replace(mean_update, tensors=tensors)
