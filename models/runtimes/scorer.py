"""Scoring a model in any inference runtime."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from models.arrays import FloatArray
from models.encoding import EmbeddingTable
from models.errors import DataError
from models.model import Model
from models.runtimes.embedder import Embedder

# Small enough that the intermediate tensors stay in the CPU cache.
MAX_ROWS_PER_CALL = 2048
_MAX_DENSE_ROWS_PER_CALL = 256


class InferenceRuntime(Protocol):
    display_name: str

    def load_model(self, model: Model, embedded_input: bool) -> Callable[[FloatArray], FloatArray]:
        """Return a function that maps rows (from an `Embedder` if `embedded_input`) to class probabilities."""


class Scorer:
    """Maps raw rows to class probabilities. Not thread-safe."""

    def __init__(self, model: Model, runtime: InferenceRuntime) -> None:
        self._embedder = Embedder(model) if model.spec.recipe.network == "buckets" else None
        self._run_model = runtime.load_model(model, embedded_input=self._embedder is not None)
        self._rows_per_call = MAX_ROWS_PER_CALL if self._embedder else _MAX_DENSE_ROWS_PER_CALL
        self._class_count = len(model.schema.classes)
        probe_rows = np.outer([0, 1, 1000], np.ones(len(model.schema.features))).astype(np.float32)
        if not np.isfinite(self(probe_rows)).all():
            raise DataError("the model returns scores that are not finite")

    @property
    def embedding_table(self) -> EmbeddingTable | None:
        """The first layer, or None for a network without embeddings."""
        return self._embedder.table if self._embedder else None

    def __call__(self, x: FloatArray, is_embedded: bool = False) -> FloatArray:
        """If `is_embedded`, `x` holds the sums of `embedding_table` in place of raw rows."""
        embedder = None if is_embedded else self._embedder
        scores = np.empty((len(x), self._class_count), np.float32)
        for start in range(0, len(x), self._rows_per_call):
            batch = x[start : start + self._rows_per_call]
            scores[start : start + len(batch)] = self._run_model(embedder(batch) if embedder else batch)
        return scores
