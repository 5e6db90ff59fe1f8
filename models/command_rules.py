"""Identifies the learned rules that match an industrial command from any host, whatever else the packet holds.

Such a command is an attack from one host and routine from another, so a site's baseline may overrule these rules.
"""

from dataclasses import replace

from models.model import Model
from models.rules import LearnedRule, RuleSet
from models.schema import Schema

_OPERATION_FEATURE = "ics.operation"
_COMMAND_FEATURES = frozenset((_OPERATION_FEATURE, "app.protocol", "udp.length"))


def is_command_rule(schema: Schema, rule: LearnedRule) -> bool:
    names = {schema.features[condition.feature_index].name for condition in rule.conditions}
    return _OPERATION_FEATURE in names and names <= _COMMAND_FEATURES


def remove_command_rules(model: Model) -> Model | None:
    """Return `model` without its command rules, or None if it has none."""
    rules = model.weights.rule_set.rules
    other_rules = tuple(rule for rule in rules if not is_command_rule(model.schema, rule))
    if len(other_rules) == len(rules):
        return None
    return replace(model, weights=replace(model.weights, rule_set=RuleSet(other_rules)))
