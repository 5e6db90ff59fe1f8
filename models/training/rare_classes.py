"""Protects an attack class that few sites hold from the agents whose other attacks are typical of the federation.

An agent with a skewed mix of attacks must correct the model where it confuses them with a class that the agent lacks.
An agent with a typical mix sees few such errors, so its updates would only erode that class. It therefore retains the
parent's probabilities for the classes that it lacks, and its own most frequent classes are not discounted.
"""

import numpy as np

from models.arrays import AnyArray, FloatArray
from models.model import Model
from models.rows import LabeledRows

# The mix is typical if, with each local fraction multiplied by the tolerance, it covers this much of the federation's.
_MIN_COVERAGE = 0.8
_FRACTION_TOLERANCE = 1.2
_RETAINED_PROBABILITY = np.float32(0.9)


def has_typical_attack_mix(model: Model, class_counts: AnyArray) -> bool:
    is_attack = np.array(model.schema.is_attack)
    priors, counts = np.array(model.spec.class_shares)[is_attack], class_counts[is_attack]
    if not counts.any():
        return False
    return bool(np.minimum(priors / priors.sum(), _FRACTION_TOLERANCE * counts / counts.sum()).sum() > _MIN_COVERAGE)


def cap_attack_offsets(model: Model, class_counts: AnyArray, logit_offsets: FloatArray) -> FloatArray:
    """Return `logit_offsets` with those of the agent's attack classes limited to their median."""
    is_held = np.array(model.schema.is_attack) & (class_counts > 0)
    return np.where(is_held, np.minimum(logit_offsets, np.median(logit_offsets[is_held])), logit_offsets)


def build_retaining_targets(rows: LabeledRows, parent_probabilities: FloatArray) -> FloatArray:
    """Return targets in which an attack row keeps most of the parent's probability for each missing attack class."""
    is_attack = np.array(rows.schema.is_attack)
    is_retained = is_attack[rows.y, None] & is_attack & (rows.count_rows_by_class() == 0)
    targets: FloatArray = _RETAINED_PROBABILITY * parent_probabilities * is_retained
    targets[np.arange(len(rows)), rows.y] = 1 - targets.sum(axis=1)
    return targets
