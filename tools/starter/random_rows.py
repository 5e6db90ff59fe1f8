"""Rows with random values, labelled by the rules. Real benign traffic has values that no generator foresees."""

import numpy as np

from models.arrays import FloatArray
from models.rows import LabeledRows
from tools.starter.initialization import get_max_value
from tools.starter.rules import RULES, classify_rows
from tools.starter.schema import STARTER_SCHEMA

_RULE_COLUMN_NAMES = frozenset(name for rule in RULES for name in rule.conditions)
_RULE_COLUMN_RATE, _OTHER_COLUMN_RATE = 0.02, 0.2  # the probability that a cell is replaced
_NEAR_THRESHOLD_FRACTION = 0.6


def _sample_cells(column: int, cell_count: int, rng: np.random.Generator) -> FloatArray:
    feature = STARTER_SCHEMA.features[column]
    if feature.kind == "category":
        return rng.choice(feature.categories, cell_count).astype(np.float32)
    return np.floor(get_max_value(feature.name) ** rng.random(cell_count)).astype(np.float32)


def generate_random_rows(base_features: FloatArray, row_count: int, rng: np.random.Generator) -> LabeledRows:
    """Return rows of `base_features` with random cells, each with one rule's columns on either side of its limits."""
    names = STARTER_SCHEMA.feature_names
    features = base_features[rng.integers(len(base_features), size=row_count)]
    for column, name in enumerate(names):
        is_replaced = rng.random(row_count) < (_RULE_COLUMN_RATE if name in _RULE_COLUMN_NAMES else _OTHER_COLUMN_RATE)
        features[is_replaced, column] = _sample_cells(column, int(is_replaced.sum()), rng)
    rule_indices = rng.integers(len(RULES), size=row_count)
    for rule_index, rule in enumerate(RULES):
        row_indices = np.flatnonzero(rule_indices == rule_index)
        cell_count = len(row_indices)
        for name, condition in rule.conditions.items():
            near_cells = (
                rng.choice(list(condition.values), cell_count)
                if condition.values
                else np.rint(condition.threshold * 2 ** rng.uniform(-1, 1.5, cell_count))
            )
            is_near = rng.random(cell_count) < _NEAR_THRESHOLD_FRACTION
            cells = np.where(is_near, near_cells, _sample_cells(names.index(name), cell_count, rng))
            absent_rate = 0.8 if condition.is_negated else 0.1 if rule.min_match_count > 1 else 0.7
            features[row_indices, names.index(name)] = cells * (rng.random(cell_count) >= absent_rate)
    return LabeledRows(STARTER_SCHEMA, features, classify_rows(features))
