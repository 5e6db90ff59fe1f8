"""Releases histograms with OpenDP's discrete Gaussian mechanisms.

OpenDP samples the noise exactly, from a cryptographically secure generator that cannot be seeded.
"""

import math
from functools import lru_cache

import numpy as np
from opendp.domains import atom_domain, map_domain, vector_domain
from opendp.measurements import make_gaussian, make_gaussian_threshold
from opendp.metrics import absolute_distance, l02inf_distance, l2_distance
from opendp.mod import Measurement, binary_search, enable_features

from models.arrays import AnyArray
from models.privacy.budget import PrivacyCost

_MAX_THRESHOLD_SCALES = 16

enable_features("contrib")


def compute_noise_scale(cells_per_row: int, rho: float) -> float:
    """Return the noise scale that gives `rho`-zCDP if a row adds 1 to at most `cells_per_row` counts."""
    return math.sqrt(cells_per_row / (2 * rho))


def release_dense_counts(counts: AnyArray, scale: float) -> AnyArray:
    """Return `counts` with independent noise in every cell, including the zero ones."""
    measurement = make_gaussian(vector_domain(atom_domain(T="i32")), l2_distance(T="f64"), scale)
    return np.array(measurement(counts.astype(np.int32).ravel()), np.float64).reshape(counts.shape)


def release_sparse_counts(counts: AnyArray, cost: PrivacyCost) -> AnyArray:
    """Return each noised count that exceeds a threshold, and 0 for the others.

    This is for keys that are themselves private: a key that only one row has is released with a probability of at most
    `cost.delta`. Each row must add 1 to one count.
    """
    scale, threshold = calibrate_threshold(cost)
    released_counts = np.zeros(len(counts), np.int64)
    for index, count in _build_threshold_measurement(scale, threshold)(dict(enumerate(counts.tolist()))).items():
        # OpenDP also returns a count that equals the threshold, but its delta is the probability of exceeding it.
        released_counts[index] = count if count > threshold else 0
    return released_counts


@lru_cache(16)
def calibrate_threshold(cost: PrivacyCost) -> tuple[float, int]:
    """Return the noise scale for `cost.rho`, and the lowest threshold at which OpenDP's delta is within `cost`."""
    scale = compute_noise_scale(1, cost.rho)

    def is_within_delta(threshold: float) -> bool:
        _, delta = _build_threshold_measurement(scale, int(threshold)).map((1, 1, 1))  # type: ignore[no-untyped-call]
        return bool(delta <= cost.delta)

    return scale, int(binary_search(is_within_delta, bounds=(1, 2 + math.ceil(_MAX_THRESHOLD_SCALES * scale)), T=int))


def _build_threshold_measurement(scale: float, threshold: int) -> Measurement:
    domain = map_domain(atom_domain(T="i32"), atom_domain(T="i32"))
    return make_gaussian_threshold(domain, l02inf_distance(absolute_distance(T="i32")), scale, threshold)
