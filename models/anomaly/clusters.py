"""Gaussian clusters with diagonal covariance.

Initialization is k-means++ (Arthur and Vassilvitskii, 2007), which favours distant points, so a rare packet type gets
its own cluster.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from models.arrays import FloatArray, IndexArray

MAX_CLUSTERS = 128
MAX_SAMPLE_ROWS = 10_000
OUTLIER_SAMPLE_ROWS = 1_000
# Added to every variance, so that a constant feature may still vary by about 20%.
VARIANCE_FLOOR = 0.03
_KMEANS_ITERATIONS = 3
_MIN_SQUARED_DISTANCE = 1e-2  # smaller squared distances are rounding error


@dataclass(frozen=True, eq=False)
class GaussianClusters:
    centroids: FloatArray
    inverse_variances: FloatArray

    @classmethod
    def from_points(cls, points: FloatArray) -> GaussianClusters:
        """Fit clusters to `points`, deterministically."""
        rng = np.random.default_rng(0)
        if len(points) <= MAX_SAMPLE_ROWS:
            return cls._run_kmeans(points, rng)
        # A random sample misses rare events, so the points farthest from its clusters are added to it.
        sample = rng.choice(len(points), MAX_SAMPLE_ROWS, replace=False)
        _, distances = cls._run_kmeans(points[sample], rng).find_nearest(points)
        return cls._run_kmeans(points[np.union1d(sample, np.argsort(distances)[-OUTLIER_SAMPLE_ROWS:])], rng)

    @classmethod
    def _run_kmeans(cls, points: FloatArray, rng: np.random.Generator) -> GaussianClusters:
        centroids = _select_initial_centroids(points, rng)
        for _ in range(_KMEANS_ITERATIONS):
            assignments, _distances = cls(centroids, np.ones_like(centroids)).find_nearest(points)
            groups = [points[assignments == cluster] for cluster in np.unique(assignments)]
            centroids = np.array([group.mean(axis=0) for group in groups])
        return cls(centroids, 1 / (np.array([group.var(axis=0) for group in groups]) + VARIANCE_FLOOR))

    def find_nearest(self, points: FloatArray, chunk_size: int = 1024) -> tuple[IndexArray, FloatArray]:
        """Return each point's nearest cluster, and its squared distance in standard deviations."""
        linear, constant = self._distance_coefficients
        assignments, distances = np.empty(len(points), np.intp), np.empty(len(points), np.float32)
        for start in range(0, len(points), chunk_size):
            rows = slice(start, start + chunk_size)
            distance_matrix = np.hstack([np.square(points[rows]), points[rows]]) @ linear
            distance_matrix += constant
            assignments[rows] = distance_matrix.argmin(axis=1)
            distances[rows] = distance_matrix[np.arange(len(distance_matrix)), assignments[rows]]
        return assignments, np.maximum(distances, 0)

    def compute_feature_contributions(self, point: FloatArray) -> FloatArray:
        """Return each feature's term of the squared distance from `point` to its nearest cluster."""
        cluster = self.find_nearest(point[None])[0][0]
        contributions: FloatArray = np.square(point - self.centroids[cluster]) * self.inverse_variances[cluster]
        return contributions

    @cached_property
    def _distance_coefficients(self) -> tuple[FloatArray, FloatArray]:
        """Coefficients of w (p - c)^2 = w p^2 - 2 w c p + w c^2, which gives all distances in one matrix product."""
        scaled_centroids = self.inverse_variances * self.centroids
        linear = np.hstack([self.inverse_variances, -2 * scaled_centroids]).T.copy()
        return linear, (scaled_centroids * self.centroids).sum(axis=1)


def _select_initial_centroids(points: FloatArray, rng: np.random.Generator) -> FloatArray:
    squared_norms = np.square(points).sum(axis=1)
    indices, distances = [0], np.full(len(points), np.inf)
    while len(indices) < MAX_CLUSTERS:
        last_index = indices[-1]
        distances = np.minimum(distances, squared_norms - 2 * (points @ points[last_index]) + squared_norms[last_index])
        distances[distances < _MIN_SQUARED_DISTANCE] = 0
        if not distances.any():
            break
        indices.append(int(rng.choice(len(points), p=distances / distances.sum())))
    return points[indices]
