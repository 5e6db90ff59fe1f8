"""Initializes the starter network from the rules, so that training starts from their decision boundary.

The network has a separate embedding for each bucket, and cannot infer that a larger count is more evidence. Here each
rule gets a first-layer unit, and each rule group a hidden unit. The other units keep their random weights.
"""

from dataclasses import replace

import numpy as np

from edge_agent.sensor.fields import COUNTER_FEATURES
from edge_agent.sensor.flows.tables import MAX_REPORTED_COUNT
from models import encoding
from models.arrays import FloatArray
from models.model import Model
from models.weights import EMBEDDING_TENSOR, Weights
from tools.starter.rules import RULE_GROUPS, RULES
from tools.starter.schema import STARTER_CLASSES, STARTER_SCHEMA

_MAX_UNCLIPPED_COUNT = 2.0**28  # four times the count of a flood of a million packets per second
# A rule's unit has the input +_RULE_MARGIN if the rule just matches, and at most -_RULE_MARGIN if it does not.
_RULE_MARGIN = 2.0
_HIDDEN_MARGIN = 0.5
_PRIORITY_WEIGHT = 32.0  # exceeds the sum of any group's matches
_ATTACK_LOGIT_BIAS, _MATCH_LOGIT = -6.0, 12.0


def get_max_value(column_name: str) -> float:
    """Return the largest value of a number column for which the network gets weights."""
    is_unclipped = any(feature.name == column_name for feature in COUNTER_FEATURES)
    return _MAX_UNCLIPPED_COUNT if is_unclipped else MAX_REPORTED_COUNT


def _build_rule_layer(bias: FloatArray) -> FloatArray:
    """Set the rule units' `bias`, and return their embedding for every bucket."""
    buckets = np.arange(len(STARTER_SCHEMA.features) * encoding.BUCKETS_PER_FEATURE)
    values = encoding.decode_buckets(STARTER_SCHEMA, buckets)
    embedding = np.zeros((len(buckets), len(bias)), np.float32)
    for unit, rule in enumerate(RULES):
        absent_match_count = 0
        for name, condition in rule.conditions.items():
            is_column = buckets // encoding.BUCKETS_PER_FEATURE == STARTER_SCHEMA.feature_names.index(name)
            is_possible = is_column & (values >= 1) & (values <= get_max_value(name))
            # An absent cell has no embedding, so its contribution is in the bias.
            matches_absent = int(condition.match_cells(np.zeros(1, np.float32))[0])
            embedding[is_possible, unit] = condition.match_cells(values[is_possible]).astype(int) - matches_absent
            absent_match_count += matches_absent
        bias[unit] = 2 * _RULE_MARGIN * (absent_match_count - rule.min_match_count + 0.5)
    return embedding * np.float32(2 * _RULE_MARGIN)


def initialize_from_rules(model: Model) -> Model:
    """Return the untrained `model` with weights that reproduce `rules.classify_rows`."""
    tensors = {name: tensor.copy() for name, tensor in model.weights.tensors.items()}
    tensors[EMBEDDING_TENSOR] = _build_rule_layer(tensors["embedding_bias"])
    hidden, output = tensors["hidden"], tensors["output"]
    hidden[: len(RULES)] = hidden[:, : len(RULE_GROUPS)] = output[: len(RULE_GROUPS)] = 0
    tensors["output_bias"][1:] = _ATTACK_LOGIT_BIAS
    start = 0
    for group_index, (class_name, rules) in enumerate(RULE_GROUPS):
        hidden[:start, group_index] = -_PRIORITY_WEIGHT / _RULE_MARGIN
        hidden[start : start + len(rules), group_index] = (1 + _HIDDEN_MARGIN) / _RULE_MARGIN
        tensors["hidden_bias"][group_index] = -_HIDDEN_MARGIN
        output[group_index, STARTER_CLASSES.index(class_name)] = _MATCH_LOGIT
        start += len(rules)
    all_buckets = np.arange(len(tensors[EMBEDDING_TENSOR]), dtype=np.int32)
    return replace(model, weights=Weights(tensors, all_buckets).drop_zero_rows())
