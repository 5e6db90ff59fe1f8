"""Generates rows on which an agent preserves the parent model's predictions (data-free distillation).

Each row is a mutation of a local row, with some cells taken from the buckets that the model has learnt. The rows
that the model classifies confidently are selected, so they stand in for the classes that only other sites have.
Nothing but the model and the agent's own rows is read.
"""

from collections.abc import Callable

import numpy as np

from models import encoding
from models.arrays import AnyArray, FloatArray
from models.model import Model
from models.rows import LabeledRows
from models.weights import EMBEDDING_TENSOR

CANDIDATE_COUNT = 4096
SELECTED_COUNT = 1024

# The probability that a present cell is replaced, that an absent cell is added, and that any cell is removed.
_REPLACE_PROBABILITY = 0.5
_ADD_PROBABILITY = 0.02
_REMOVE_PROBABILITY = 0.1
# The fraction of candidates that start empty, for classes that share no feature with the local rows, and their
# expected number of cells.
_EMPTY_FRACTION = 0.4
_EMPTY_ROW_CELLS = 6
_CONFIDENCE_EXPONENT = 4
# In confident candidates. It keeps the few candidates of a class that the model hardly knows from being repeated.
_CLASS_SMOOTHING = 5


def generate_rows(
    model: Model,
    rows: LabeledRows,
    rows_per_epoch: int,
    predict_probabilities: Callable[[FloatArray], FloatArray],
    rng: np.random.Generator,
) -> tuple[FloatArray, FloatArray]:
    """Return SELECTED_COUNT raw rows and their predictions. `model` must have a non-zero embedding row."""
    candidates = _mutate_rows(model, rows.x[rng.integers(len(rows), size=CANDIDATE_COUNT)], rng)
    predictions = predict_probabilities(candidates)
    labels, confidences = predictions.argmax(axis=1), predictions.max(axis=1).astype(np.float64) ** _CONFIDENCE_EXPONENT
    class_weights = _compute_class_weights(model, rows.count_rows_by_class() / rows_per_epoch)
    class_weights /= np.bincount(labels, confidences, len(class_weights)) + _CLASS_SMOOTHING
    weights = confidences * class_weights[labels]
    selected = rng.choice(CANDIDATE_COUNT, SELECTED_COUNT, p=weights / weights.sum())
    return candidates[selected], predictions[selected]


def _mutate_rows(model: Model, x: FloatArray, rng: np.random.Generator) -> FloatArray:
    """Mutate `x` in place. A new cell's bucket is sampled in proportion to the L2 norm of its embedding row."""
    buckets, norms = model.weights.buckets, np.linalg.norm(model.weights.tensors[EMBEDDING_TENSOR], axis=1)
    cumulative_norms = np.concatenate([[0], np.cumsum(norms, dtype=np.float64)])
    feature_offsets = buckets.searchsorted(np.arange(x.shape[1] + 1) * encoding.BUCKETS_PER_FEATURE)
    starts, spans = cumulative_norms[feature_offsets[:-1]], np.diff(cumulative_norms[feature_offsets])
    probabilities = np.where(x != 0, np.float32(_REPLACE_PROBABILITY), np.float32(_ADD_PROBABILITY))
    empty_count = round(_EMPTY_FRACTION * len(x))
    x[:empty_count], probabilities[:empty_count] = 0, _EMPTY_ROW_CELLS / np.count_nonzero(spans)
    row_indices, features = np.nonzero((rng.random(x.shape, np.float32) < probabilities) & (spans > 0))
    positions = starts[features] + rng.random(len(features)) * spans[features]
    indices = np.minimum(cumulative_norms.searchsorted(positions, side="right"), feature_offsets[features + 1]) - 1
    x[row_indices, features] = encoding.decode_buckets(model.schema, buckets)[indices]
    np.putmask(x, rng.random(x.shape, np.float32) < _REMOVE_PROBABILITY, 0)
    return x


def _compute_class_weights(model: Model, local_rows_per_generated_row: AnyArray) -> AnyArray:
    """Return a weight for each class, which favours the federation's rare classes and those that the agent lacks."""
    target_fractions = np.sqrt(model.spec.class_shares)
    target_fractions /= target_fractions.sum()
    weights: AnyArray = target_fractions**2 / (target_fractions + local_rows_per_generated_row)
    return weights
