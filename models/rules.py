"""Learned rules: the part of a model that operators' labels add.

A rule is a conjunction of conditions on buckets. It is one more unit of the first layer, whose output overrides the
class of the rows that match. The other weights do not change, so a rule has no effect on any other row, and removing
it restores the model exactly.
"""

import hashlib
import hmac
from collections.abc import Mapping, Sequence
from typing import Annotated, Self

import msgspec
import numpy as np
from msgspec import Meta, Struct, structs

from models.arrays import AnyArray, FloatArray, IntArray
from models.encoding import BUCKETS_PER_FEATURE
from models.errors import DataError
from models.schema import Schema

MAX_RULES = 512  # in a model
MAX_RULES_PER_UPDATE = 64  # of one agent
MAX_CONDITIONS = 32
# Added to a class's logit if one of its rules matches. A normal rule therefore never overrides an attack rule.
NORMAL_RULE_LOGIT, ATTACK_RULE_LOGIT = 256.0, 512.0

_TENSOR_NAME = "rules"
_TOKEN_BYTES = 16
_MAX_ENCODED_BYTES = 1 << 20
_MIN_PROBABILITY = 1e-30

_Index = Annotated[int, Meta(ge=0, lt=1 << 32)]
_Token = Annotated[bytes, Meta(min_length=_TOKEN_BYTES, max_length=_TOKEN_BYTES)]


class RuleCondition(Struct, frozen=True, order=True, array_like=True, forbid_unknown_fields=True):
    """True if a row has a bucket from `first` to `last`, which are of one feature. `is_negated` inverts that."""

    first: _Index
    last: _Index
    is_negated: bool = False

    @property
    def feature_index(self) -> int:
        return self.first // BUCKETS_PER_FEATURE

    def match_rows(self, buckets: IntArray) -> AnyArray:
        """Return a mask of the matching rows of `buckets`, which is a result of `encode_buckets`."""
        column = buckets[:, self.feature_index]
        is_match: AnyArray = ((column >= self.first) & (column <= self.last)) != self.is_negated
        return is_match


class LearnedRule(Struct, frozen=True, order=True, forbid_unknown_fields=True):
    """`tag` is the hash of a token that only the rule's author can compute, and publishes to retract the rule."""

    round: _Index  # in which the author trained it
    class_index: _Index
    conditions: Annotated[tuple[RuleCondition, ...], Meta(min_length=1, max_length=MAX_CONDITIONS)]
    tag: _Token = bytes(_TOKEN_BYTES)

    def match_rows(self, buckets: IntArray) -> AnyArray:
        is_match: AnyArray = np.all([condition.match_rows(buckets) for condition in self.conditions], axis=0)
        return is_match

    def compute_token(self, secret: bytes) -> bytes:
        content = msgspec.json.encode([self.round, self.class_index, self.conditions])
        return hmac.digest(secret, content, "sha256")[:_TOKEN_BYTES]

    def add_tag(self, secret: bytes) -> Self:
        return structs.replace(self, tag=_hash_token(self.compute_token(secret)))

    def is_authored_with(self, secret: bytes) -> bool:
        return self == self.add_tag(secret)


class RuleSet(Struct, frozen=True, forbid_unknown_fields=True):
    """A model's rules, or an update's new rules and the tokens of those that it retracts. Both are sorted."""

    rules: Annotated[tuple[LearnedRule, ...], Meta(max_length=MAX_RULES)] = ()
    retractions: Annotated[tuple[_Token, ...], Meta(max_length=MAX_RULES)] = ()

    def __bool__(self) -> bool:
        return bool(self.rules or self.retractions)

    def __add__(self, other: RuleSet) -> RuleSet:
        """Return the union without the retracted rules. Past MAX_RULES, the last rules of `other` are omitted."""
        if not other:
            return self
        retractions = list(dict.fromkeys(self.retractions + other.retractions))[:MAX_RULES]
        retracted_tags = set(map(_hash_token, retractions))
        rules = [rule for rule in dict.fromkeys(self.rules + other.rules) if rule.tag not in retracted_tags]
        return RuleSet(tuple(sorted(rules[:MAX_RULES])), tuple(sorted(retractions)))

    def to_tensors(self) -> Mapping[str, AnyArray]:
        return {_TENSOR_NAME: np.frombuffer(msgspec.json.encode(self), np.uint8)} if self else {}

    @classmethod
    def pop_from_tensors(cls, tensors: dict[str, AnyArray]) -> RuleSet:
        """Remove the rules from `tensors` and return them. Raises DataError if they are malformed."""
        if (tensor := tensors.pop(_TENSOR_NAME, None)) is None:
            return cls()
        if tensor.nbytes > _MAX_ENCODED_BYTES:
            raise DataError(f"the rules are {tensor.nbytes:,} bytes; the limit is {_MAX_ENCODED_BYTES:,}")
        try:
            return msgspec.json.decode(tensor.tobytes(), type=cls)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise DataError(f"the rules are malformed: {repr(str(error)[:200])[1:-1]}") from None

    def validate_indices(self, schema: Schema) -> None:
        """Raise DataError unless every rule refers to a class of `schema`, and once to each of its features."""
        for rule in self.rules:
            feature_indices = {condition.feature_index for condition in rule.conditions}
            if rule.class_index >= len(schema.classes) or max(feature_indices) >= len(schema.features):
                raise DataError("a rule refers to a class or a feature that the model does not have")
            if len(feature_indices) < len(rule.conditions) or not all(
                item.first <= item.last < (item.feature_index + 1) * BUCKETS_PER_FEATURE for item in rule.conditions
            ):
                raise DataError("each condition of a rule must be a range of buckets of a different feature")


def _hash_token(token: bytes) -> bytes:
    return hashlib.sha256(token).digest()[:_TOKEN_BYTES]


def get_rule_logits(schema: Schema) -> FloatArray:
    """Return what a matching rule adds to the logit of each class."""
    return np.where(schema.is_attack, ATTACK_RULE_LOGIT, NORMAL_RULE_LOGIT).astype(np.float32)


def apply_rules(
    rules: Sequence[LearnedRule], schema: Schema, buckets: IntArray, probabilities: FloatArray
) -> FloatArray:
    """Return the network's `probabilities` for the rows `buckets`, with the classes of matching rules overriding."""
    if not rules:
        return probabilities
    logits, rule_logits = np.zeros_like(probabilities), get_rule_logits(schema)
    buckets = np.asfortranarray(buckets)
    for rule in rules:
        logits[rule.match_rows(buckets), rule.class_index] = rule_logits[rule.class_index]
    max_logits = logits.max(axis=1, keepdims=True)
    scores = (probabilities + np.float32(_MIN_PROBABILITY)) * (logits == max_logits)
    return np.where(max_logits > 0, scores / scores.sum(axis=1, keepdims=True), probabilities)
