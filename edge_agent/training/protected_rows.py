"""Finds the rows of a label whose class one site must not change for the whole fleet.

The network flags counts and tokens, which a real attack and a false alarm have in common. Only the application can
tell them apart, so a label overrules the network only for an application that no known attack of that class uses.
"""

import numpy as np

from edge_agent.packet_filter import RowMask
from models.arrays import AnyArray, IntArray
from models.encoding import ABSENT_BUCKET
from models.model import Model
from models.schema import Schema

_MIN_APPLICATION_FRACTION = 0.9  # of the rows that are flagged as one class
_APPLICATION_FEATURES = ("app.protocol", "payload.signature")
# Any application's responses can be reflected.
_REFLECTION_FEATURE = "target.reflectors"


def match_protected_rows(
    model: Model, class_index: int, rows: IntArray, classes: AnyArray, reference: tuple[IntArray, AnyArray]
) -> RowMask:
    """Return a mask of the `rows` that `model` must not learn as `class_index`. `classes` are its predictions.

    `reference` has the buckets and classes of the reference rows.
    """
    schema, is_protected = model.schema, np.zeros(len(rows), np.bool_)
    for rule in model.weights.rule_set.rules:
        if schema.is_attack[rule.class_index] and rule.class_index != class_index:
            is_protected |= rule.match_rows(rows)
    if not {*_APPLICATION_FEATURES, _REFLECTION_FEATURE} <= set(schema.feature_names):
        return is_protected
    reference_rows, reference_classes = reference
    for other_index in np.intersect1d(classes[~is_protected], reference_classes).tolist():
        if schema.is_attack[other_index] and other_index != class_index:
            has_class = classes == other_index
            if not _is_distinct_application(schema, rows[has_class], reference_rows[reference_classes == other_index]):
                is_protected |= has_class
    return is_protected


def _is_distinct_application(schema: Schema, rows: IntArray, attack_rows: IntArray) -> bool:
    """Return whether nearly all `rows` are of one application, which none of `attack_rows` has."""
    applications = _identify_applications(schema, rows)
    applications[rows[:, schema.feature_names.index(_REFLECTION_FEATURE)] != ABSENT_BUCKET] = ABSENT_BUCKET
    values, counts = np.unique(applications, return_counts=True)
    is_main = (counts >= _MIN_APPLICATION_FRACTION * len(rows)) & (values != ABSENT_BUCKET)
    return bool(np.any(is_main & ~np.isin(values, _identify_applications(schema, attack_rows))))


def _identify_applications(schema: Schema, rows: IntArray) -> AnyArray:
    """Return the bucket of each row's protocol or, if that is unidentified, of its signature, or ABSENT_BUCKET."""
    protocols, signatures = (rows[:, schema.feature_names.index(name)] for name in _APPLICATION_FEATURES)
    return np.where(protocols != ABSENT_BUCKET, protocols, signatures)
