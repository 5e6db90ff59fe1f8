"""Covers a table's rows with narrow rules, for a model to which no reference rows apply.

Nothing shows which other rows exist, so a rule is the bounding box of a group of rows, and requires the features that
they lack to be absent. A group whose box holds a normal row is split.
"""

import heapq
from collections.abc import Callable

import numpy as np

from models.arrays import AnyArray, IntArray
from models.encoding import ABSENT_BUCKET
from models.rules import MAX_CONDITIONS, MAX_RULES_PER_UPDATE
from models.schema import Schema
from models.training import rule_search
from models.training.rule_search import Conditions

MAX_COVERING_RULES = MAX_RULES_PER_UPDATE // 2
_MAX_TRIED_GROUPS = 16 * MAX_COVERING_RULES
# A smaller group that the model mostly flags is taken for packets that all attacks have, and keeps its class.
_MIN_FLAGGED_GROUP_FRACTION = 0.1


def fit_bounding_box(schema: Schema, rows: IntArray, includes_absences: bool) -> Conditions:
    """Return the ranges of all features of `rows`, narrowest first, and then optionally their absent features."""
    ranges = rule_search.fit_all_ranges(schema, rows, slack=1, outlier_fraction=0).values()
    absent_features = np.flatnonzero((rows == ABSENT_BUCKET).all(axis=0)).tolist() if includes_absences else []
    absences = [rule_search.build_presence_condition(index, False) for index in absent_features]
    return tuple((sorted(ranges, key=lambda item: item.last - item.first) + absences)[:MAX_CONDITIONS])


def cover_rows(
    schema: Schema, rows: IntArray, is_flagged: AnyArray, is_safe: Callable[[Conditions], bool], min_rows: int
) -> list[Conditions]:
    """Return rules for the largest groups of at least `min_rows` of `rows` whose bounding box `is_safe`.

    `is_flagged` marks the rows to which the model gives another attack class.
    """
    groups = [(-len(indices), indices.tolist()) for indices in rule_search.iter_groups(rows != ABSENT_BUCKET, min_rows)]
    heapq.heapify(groups)
    rules: list[Conditions] = []
    for _ in range(_MAX_TRIED_GROUPS):
        if not groups or len(rules) == MAX_COVERING_RULES:
            break
        indices = np.array(heapq.heappop(groups)[1])
        if is_flagged[indices].mean() > 0.5 and len(indices) < _MIN_FLAGGED_GROUP_FRACTION * len(rows):
            continue
        group = rows[indices]
        if (rule := fit_bounding_box(schema, group, includes_absences=True)) and is_safe(rule):
            rules.append(rule)
            continue
        column = group[:, np.ptp(group, axis=0).argmax()]
        is_low = column <= (int(column.min()) + int(column.max())) // 2
        for part in (indices[is_low], indices[~is_low]):
            if min_rows <= len(part) < len(indices):
                heapq.heappush(groups, (-len(part), part.tolist()))
    return rules
