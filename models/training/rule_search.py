"""Fits the conditions of a learned rule to a group of rows, so that they exclude a set of negative rows."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from models.arrays import AnyArray, IndexArray, IntArray
from models.encoding import ABSENT_BUCKET, BUCKETS_PER_FEATURE, MAGNITUDE_COUNT
from models.rules import MAX_CONDITIONS, RuleCondition
from models.schema import Schema

type Conditions = tuple[RuleCondition, ...]

_OUTLIER_FRACTION = 0.05  # of a group's rows, which a range may omit at each end
# A finite sample of negatives cannot show that a rule is safe on other traffic. So a fitted rule has more conditions
# than the sample needs: each negative row fails this many, and together they are this improbable if independent.
_MIN_FAILED_CONDITIONS = 2
_MIN_SURPRISAL_BITS = 30


def match_conditions(conditions: Conditions, buckets: IntArray) -> IndexArray:
    """Return the indices of the rows of `buckets` that satisfy all `conditions`."""
    is_match = np.ones(len(buckets), np.bool_)
    for condition in conditions:
        is_match &= condition.match_rows(buckets)
    return np.flatnonzero(is_match)


def iter_groups(keys: AnyArray, min_rows: float) -> Iterator[IndexArray]:
    """Yield the indices of each set of at least `min_rows` equal rows of `keys`, largest first."""
    hashes = keys.astype(np.int64) @ np.random.default_rng(0).integers(1 << 40, size=keys.shape[1])
    _, group_indices, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    for group in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts >= min_rows)]:
        yield np.flatnonzero(group_indices == group)


def build_presence_condition(feature_index: int, is_present: bool) -> RuleCondition:
    first = feature_index * BUCKETS_PER_FEATURE
    return RuleCondition(first, first + BUCKETS_PER_FEATURE - 1, not is_present)


def fit_range(
    schema: Schema, rows: IntArray, feature_index: int, slack: int, outlier_fraction: float = _OUTLIER_FRACTION
) -> RuleCondition | None:
    """Return the range of a feature's buckets in `rows`, widened by `slack` buckets if the feature is a number.

    Returns None if the feature is absent, or is a code that varies, in more than `outlier_fraction` of `rows`.
    """
    buckets = np.sort(rows[:, feature_index])
    outlier_count = int(outlier_fraction * len(buckets))
    first, last = int(buckets[outlier_count]), int(buckets[-1 - outlier_count])
    if first == ABSENT_BUCKET:
        return None
    if schema.features[feature_index].kind != "number":
        return RuleCondition(first, last) if first == last else None
    # Positive and negative values each have MAGNITUDE_COUNT buckets.
    lowest, highest = first - first % MAGNITUDE_COUNT, last - last % MAGNITUDE_COUNT + MAGNITUDE_COUNT - 1
    return RuleCondition(max(first - slack, lowest), min(last + slack, highest))


def fit_all_ranges(
    schema: Schema, rows: IntArray, slack: int, outlier_fraction: float = _OUTLIER_FRACTION
) -> Mapping[int, RuleCondition]:
    """Return the result of `fit_range` for each feature that has one."""
    ranges = (fit_range(schema, rows, index, slack, outlier_fraction) for index in range(len(schema.features)))
    return {condition.feature_index: condition for condition in ranges if condition}


def remove_upper_bound(condition: RuleCondition, negatives: IntArray) -> RuleCondition:
    """Return a number's range without its upper bound if no negative row exceeds it, as for a count of failures."""
    highest = condition.last - condition.last % MAGNITUDE_COUNT + MAGNITUDE_COUNT - 1
    is_exceeded = negatives[:, condition.feature_index].max(initial=ABSENT_BUCKET) > condition.last
    return condition if is_exceeded else RuleCondition(condition.first, highest)


def refine_conditions(
    conditions: Conditions, candidates: Sequence[RuleCondition], negatives: IntArray
) -> Conditions | None:
    """Greedily add `candidates` until `negatives` are excluded with a margin. Returns None if that is impossible."""
    used_features = {condition.feature_index for condition in conditions}
    pool = [*conditions, *(item for item in candidates if item.feature_index not in used_features)]
    if not pool:
        return None
    is_failed = np.array([~condition.match_rows(negatives) for condition in pool])
    surprisal_bits = np.log2((len(negatives) + 1) / (len(negatives) + 1 - is_failed.sum(axis=1)))
    is_selected = np.arange(len(pool)) < len(conditions)
    while True:
        deficits = np.maximum(_MIN_FAILED_CONDITIONS - is_failed[is_selected].sum(axis=0), 0)
        if not deficits.any() and surprisal_bits[is_selected].sum() >= _MIN_SURPRISAL_BITS:
            return tuple(condition for condition, is_used in zip(pool, is_selected, strict=True) if is_used)
        (indices,) = deficits.nonzero()
        gains = (is_failed[:, indices] @ deficits[indices] ** 2 if len(indices) else surprisal_bits) * ~is_selected
        if not gains.any() or is_selected.sum() >= MAX_CONDITIONS:
            return None
        is_selected[gains.argmax()] = True
