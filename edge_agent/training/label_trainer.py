"""Turns a site's labels into an update of learned rules, trying each label alone before it is uploaded."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from edge_agent.training.protected_rows import match_protected_rows
from edge_agent.training.rule_proposals import MAX_RULES_PER_TIER, RuleProposer
from models import encoding, starter
from models.aggregation import update_file
from models.arrays import FloatArray, IntArray
from models.command_rules import is_command_rule
from models.model import Model
from models.rules import MAX_RULES, MAX_RULES_PER_UPDATE, LearnedRule, RuleSet
from models.sensor_columns import has_context_columns
from models.training import rule_covering, rule_search
from models.training.labels import LabelOutcome, TrainingLabel, is_label_learnt, measure_recall, predict_classes
from models.training.rule_search import Conditions
from models.weights import Weights

_MAX_NORMAL_RULES = 16  # for one label
# From this fraction of protected rows, the rest of a label is taken for the first packets and replies of that attack.
_MIN_KNOWN_ATTACK_FRACTION = 0.2

_TOO_FEW_ROWS = "The label has no rows that the model can read. Label a capture or a period that has the traffic."
_RESEMBLES_REFERENCE = (
    "Nothing that the model reads separates these flows from ordinary traffic or from another attack class. Label "
    "only the attacker's flows, or a longer period of them. If they are unusual only at this site, use a baseline."
)
_RESEMBLES_SITE = (
    "Every rule for these flows also matches this site's normal traffic. If that traffic is the same attack, at an "
    "earlier time or from another host, label it too. Otherwise label only the attacker's flows, or use a baseline."
)
_RESEMBLES_ATTACK = (
    "These flows cannot be told apart from a known or labelled attack, so every site would miss that attack. Dismiss "
    "the incident instead, which applies only to this site."
)
_HAS_OTHER_CLASS = (
    "The model already detects these flows as {name}, and nothing tells them apart from that attack. Confirm that "
    "class instead. If a label taught it wrongly, ask the site in the incident's provenance to withdraw that label."
)
_MODEL_IS_FULL = f"The model has its limit of {MAX_RULES} rules. Remove labels that are no longer needed."


@dataclass(frozen=True, eq=False)
class LabelTrainingResult:
    """`rule_set` has the new rules and the retractions. A label that is left for the next round has no outcome."""

    rule_set: RuleSet
    outcomes: tuple[LabelOutcome, ...]


@dataclass(eq=False)
class _RuleVetoes:
    """The rows that an attack rule must not match, and which of them have vetoed a rule."""

    protected_rows: IntArray
    site_rows: IntArray
    matches_protected: bool = False
    matches_site: bool = False

    def is_safe(self, rule: Conditions) -> bool:
        matches_protected, matches_site = (
            len(rule_search.match_conditions(rule, rows)) > 0 for rows in (self.protected_rows, self.site_rows)
        )
        self.matches_protected |= matches_protected
        self.matches_site |= matches_site
        return not (matches_protected or matches_site)


class LabelTrainer:
    """`secret` identifies the site's own rules. `load_normal_rows` is called only if a label needs new rules."""

    def __init__(
        self,
        parent: Model,
        labels: Sequence[TrainingLabel],
        load_normal_rows: Callable[[], FloatArray],
        secret: bytes,
        round: int,
    ) -> None:
        self._parent, self._schema, self._labels = parent, parent.schema, labels
        self._load_normal_rows, self._secret, self._round = load_normal_rows, secret, round
        self._is_attack = np.array(parent.schema.is_attack)

    def train_rules(self) -> LabelTrainingResult:
        """Retract the site's rules that no label needs, and add rules for each label that is not yet learnt."""
        rule_set, outcomes = RuleSet(retractions=self._find_retractions()), []
        for label in self._labels:
            new_rules, reason = self.train_label(label, rule_set)
            if len(rule_set.rules) + len(new_rules.rules) <= MAX_RULES_PER_UPDATE:
                rule_set += new_rules
                recall = measure_recall(_add_rules(self._parent, rule_set), label)
                outcomes.append(LabelOutcome(label.id, not reason, recall, reason))
        return LabelTrainingResult(rule_set, tuple(outcomes))

    def train_label(self, label: TrainingLabel, pending: RuleSet | None = None) -> tuple[RuleSet, str]:
        """Return the rules that `label` needs besides the parent's and `pending`, or none and why it is rejected."""
        model = _add_rules(self._parent, pending or RuleSet())
        if not len(label.x):
            return RuleSet(), _TOO_FEW_ROWS
        rules, reason = ((), "") if is_label_learnt(model, label) else self._fit_rules(model, label)
        if len(model.weights.rule_set.rules) + len(rules) > MAX_RULES:
            return RuleSet(), _MODEL_IS_FULL
        return RuleSet(rules), reason

    def _encode_rows(self, x: FloatArray) -> IntArray:
        # Conditions read one column at a time.
        return np.asfortranarray(encoding.encode_buckets(self._schema, x))

    def _find_retractions(self) -> tuple[bytes, ...]:
        unused_rules = [rule for rule in self._parent.weights.rule_set.rules if rule.is_authored_with(self._secret)]
        for label in self._labels if unused_rules else ():
            rows = self._encode_rows(label.x)
            unused_rules = [
                rule
                for rule in unused_rules
                if rule.class_index != label.class_index
                or rule.match_rows(rows).sum() < self._get_min_rows(label, rule)
            ]
        return tuple(sorted(rule.compute_token(self._secret) for rule in unused_rules))

    def _get_min_rows(self, label: TrainingLabel, rule: LearnedRule) -> int:
        """Return how many of the label's rows `rule` must match for the label to need it."""
        needs_one_row = is_command_rule(self._schema, rule) or not self._is_attack[label.class_index]
        return 1 if needs_one_row else label.min_matched_rows

    @cached_property
    def _reference(self) -> tuple[IntArray, IntArray]:
        """The buckets and classes of the reference rows, without the attack rows that the parent does not flag.

        A model without context fields has none: it learnt single packets as attacks, which are normal in those rows.
        """
        if not has_context_columns(self._schema.feature_names):
            return np.empty((0, len(self._schema.features)), np.int32), np.empty(0, np.int32)
        rows = starter.load_reference_rows(self._schema)
        is_selected = ~self._is_attack[rows.y] | (predict_classes(self._parent, rows.x) == rows.y)
        return self._encode_rows(rows.x[is_selected]), rows.y[is_selected]

    @cached_property
    def _site_rows(self) -> IntArray:
        """The buckets of the site's unflagged rows, and of its normal labels."""
        x = self._load_normal_rows()
        normal_labels = [label.x for label in self._labels if not self._is_attack[label.class_index]]
        return self._encode_rows(
            np.concatenate([x[~self._is_attack[predict_classes(self._parent, x)]], *normal_labels])
        )

    def _fit_rules(self, model: Model, label: TrainingLabel) -> tuple[tuple[LearnedRule, ...], str]:
        """Return rules with which `model` learns `label`, or else none and the reason."""
        rows, classes = self._encode_rows(label.x), predict_classes(model, label.x)
        is_protected = match_protected_rows(model, label.class_index, rows, classes, self._reference)
        if not self._is_attack[label.class_index]:
            rules = () if is_protected.any() else self._build_rules(label, self._propose_normal_rules(model, label))
            return (rules, "") if self._is_learnt_with(model, rules, label) else ((), _RESEMBLES_ATTACK)
        is_known_attack = bool(is_protected.mean() >= _MIN_KNOWN_ATTACK_FRACTION)
        vetoes = _RuleVetoes(np.asfortranarray(rows[is_protected]), self._site_rows)
        is_flagged = self._is_attack[classes] & (classes != label.class_index)
        rows, is_flagged = rows[~is_protected], is_flagged[~is_protected]
        tiers: Iterable[list[Conditions]] = (
            self._iter_safe_tiers(label, rows, vetoes.is_safe, is_known_attack)
            if len(self._reference[0])
            else [rule_covering.cover_rows(self._schema, rows, is_flagged, vetoes.is_safe, label.min_matched_rows)]
        )
        for proposals in tiers:
            rules = self._build_rules(label, proposals)
            if rules and self._is_learnt_with(model, rules, label) and self._keeps_other_labels(model, rules):
                return rules, ""
        if is_known_attack or vetoes.matches_protected:
            return (), _HAS_OTHER_CLASS.format(name=self._schema.classes[np.bincount(classes[is_protected]).argmax()])
        return (), _RESEMBLES_SITE if vetoes.matches_site else _RESEMBLES_REFERENCE

    def _iter_safe_tiers(
        self, label: TrainingLabel, rows: IntArray, is_safe: Callable[[Conditions], bool], is_known_attack: bool
    ) -> Iterator[list[Conditions]]:
        """Yield lists of safe rules for `rows`, each more specific than the last."""
        reference_rows, reference_classes = self._reference
        negatives = np.asfortranarray(reference_rows[reference_classes != label.class_index])
        proposer = RuleProposer(self._schema, rows, negatives, label.min_matched_rows)
        for tier in proposer.iter_attack_tiers(includes_ranges=not is_known_attack):
            yield list(filter(is_safe, tier))[:MAX_RULES_PER_TIER]

    def _propose_normal_rules(self, model: Model, label: TrainingLabel) -> list[Conditions]:
        """Return narrow rules for the flagged rows of `label`, which match no known or labelled attack."""
        reference_rows, reference_classes = self._reference
        attacks = [reference_rows[self._is_attack[reference_classes]]]
        attacks += [self._select_flagged(model, other) for other in self._labels if self._is_attack[other.class_index]]
        proposer = RuleProposer(self._schema, self._select_flagged(model, label), np.concatenate(attacks), 1)
        return proposer.propose_normal_rules(includes_absences=not len(reference_rows))[:_MAX_NORMAL_RULES]

    def _select_flagged(self, model: Model, label: TrainingLabel) -> IntArray:
        return self._encode_rows(label.x[self._is_attack[predict_classes(model, label.x)]])

    def _build_rules(self, label: TrainingLabel, proposals: Sequence[Conditions]) -> tuple[LearnedRule, ...]:
        rules = (LearnedRule(self._round, label.class_index, tuple(sorted(conditions))) for conditions in proposals)
        return tuple(sorted({rule.add_tag(self._secret) for rule in rules}))

    def _is_learnt_with(self, model: Model, rules: tuple[LearnedRule, ...], label: TrainingLabel) -> bool:
        return is_label_learnt(_add_rules(model, RuleSet(rules)), label)

    def _keeps_other_labels(self, model: Model, rules: tuple[LearnedRule, ...]) -> bool:
        return all(self._is_learnt_with(model, rules, label) for label in self._labels if is_label_learnt(model, label))


def _add_rules(model: Model, rule_set: RuleSet) -> Model:
    if not rule_set:
        return model
    return replace(model, weights=replace(model.weights, rule_set=model.weights.rule_set + rule_set))


def supports_rules(model: Model) -> bool:
    return model.spec.recipe.network == "buckets"


def encode_rule_update(parent: Model, rule_set: RuleSet, gradient_update: bytes = b"") -> bytes:
    """Return an update with `rule_set` and the tensors of `gradient_update`. It is empty if both are."""
    if not rule_set:
        return gradient_update
    if gradient_update:
        update = update_file.decode_update(gradient_update, parent.spec)
    else:
        weights = parent.weights.reindex_embedding(np.empty(0, np.int32))
        update = Weights({name: np.zeros_like(tensor) for name, tensor in weights.tensors.items()})
    return update_file.encode_update(replace(update, rule_set=rule_set), parent.spec.recipe.quantize)
