"""Converts a model's learned rules to additional units of its layers, which every runtime can execute."""

from dataclasses import replace

import numpy as np

from models.model import Model
from models.rules import get_rule_logits
from models.weights import EMBEDDING_TENSOR, Weights


def expand_rules(model: Model) -> Model:
    """Return an equivalent model that has wider layers and no rules. It is for inference only.

    A rule's unit in the first layer counts the true conditions, and its bias leaves 1 if all are true. Each class has
    two hidden units, relu(n) and relu(n - 1) of its n matching rules, whose difference is 1 if any rule matches.
    """
    if not (rules := model.weights.rule_set.rules):
        return model
    ranges = [np.arange(item.first, item.last + 1, dtype=np.int32) for rule in rules for item in rule.conditions]
    weights = model.weights.reindex_embedding(np.unique(np.concatenate([model.weights.buckets, *ranges])))
    class_indices = sorted({rule.class_index for rule in rules})
    embedding, bias = np.zeros((len(weights.buckets), len(rules))), np.ones(len(rules))
    for unit, rule in enumerate(rules):
        for condition in rule.conditions:
            start, end = weights.buckets.searchsorted([condition.first, condition.last + 1])
            embedding[start:end, unit] = -1 if condition.is_negated else 1
            bias[unit] -= not condition.is_negated
    hidden = np.tile(np.equal.outer([rule.class_index for rule in rules], class_indices), 2)
    output = np.diag(get_rule_logits(model.schema))[class_indices]
    base = weights.tensors
    tensors = {
        EMBEDDING_TENSOR: np.hstack([base[EMBEDDING_TENSOR], embedding]),
        "embedding_bias": np.concatenate([base["embedding_bias"], bias]),
        "hidden": np.block(
            [
                [base["hidden"], np.zeros((len(base["hidden"]), hidden.shape[1]))],
                [np.zeros((len(rules), len(base["hidden_bias"]))), hidden],
            ]
        ),
        "hidden_bias": np.concatenate([base["hidden_bias"], np.repeat([0, -1], len(class_indices))]),
        "output": np.vstack([base["output"], output, -output]),
        "output_bias": base["output_bias"],
    }
    float_tensors = {name: tensor.astype(np.float32) for name, tensor in tensors.items()}
    return replace(model, weights=Weights(float_tensors, weights.buckets))
