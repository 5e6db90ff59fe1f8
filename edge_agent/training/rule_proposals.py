"""Proposes the rules for a label, from the most general description of its flows to the most specific.

Proposals depend only on the label's rows and the generated reference rows. The site's own traffic can only veto one.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from edge_agent.sensor.codes import AppProtocol, IcsOperation
from models import encoding
from models.arrays import AnyArray, IntArray
from models.encoding import ABSENT_BUCKET
from models.rules import MAX_CONDITIONS, RuleCondition
from models.schema import Schema
from models.training import rule_covering, rule_search
from models.training.rule_search import Conditions

MAX_RULES_PER_TIER = 6

# Whether these are allowed at all differs by site, so a label covers the protocol and the reference rows have no say.
POLICY_PROTOCOLS = (AppProtocol.BITTORRENT, AppProtocol.JSON_RPC)
# The sensor has columns for the content of these, which describe an attack better than the sizes of its flows.
_PARSED_PROTOCOLS = (AppProtocol.HTTP, AppProtocol.DNS, AppProtocol.MQTT, AppProtocol.MODBUS)
# Every host sends these, so they are in most labels without being part of the attack.
_HOUSEKEEPING_PROTOCOLS = [
    AppProtocol[name] for name in ("DHCP", "NTP", "MDNS", "LLMNR", "NETBIOS", "SSDP", "WS_DISCOVERY")
]
_MIN_HOUSEKEEPING_FRACTION = 0.9  # of a label's rows, at which the label is about such a protocol
_MIN_PROTOCOL_FRACTION = 0.2  # of a label's first payloads; a rarer protocol is background traffic
_MIN_GROUP_FRACTION = 0.1  # of the rows that a template applies to
_MIN_EXACT_GROUP_FRACTION = 0.02
_MAX_GROUP_ROWS = 4096  # to which ranges are fitted
_SLACK_BUCKETS = 3  # four buckets are a factor of 2
# These often differ between two instances of one attack.
_INCIDENTAL_FEATURES = frozenset(("flow.server_port", "payload.signature", "modbus.func_code", "ics.function"))


@dataclass(frozen=True)
class RuleTemplate:
    """Rows with equal `keys` form a group. Each of `ranges` is a feature and its slack in buckets.

    The template applies to rows that have all of these features. `optional_ranges` are used if a group has them.
    """

    keys: tuple[str, ...]
    ranges: tuple[tuple[str, int], ...] = ()
    optional_ranges: tuple[tuple[str, int], ...] = ()


_PAYLOAD_RANGES = ("payload.entropy", 1), ("payload.printable", 2)
_SERVER_SIZE_RANGE, _PERIOD_RANGE = ("flow.server_size_1", 1), ("service.period", 4)
# An unidentified protocol, by its port or, on any port, by its first message.
_PORT_TEMPLATE = RuleTemplate(("flow.server_port", "payload.signature"), optional_ranges=_PAYLOAD_RANGES)
_BINARY_TEMPLATE = RuleTemplate(
    ("payload.signature", "flow.role"), (*_PAYLOAD_RANGES, ("flow.client_size_1", 2)), (_SERVER_SIZE_RANGE,)
)
# The signatures of texts differ little, so the size must be exact.
_TEXT_TEMPLATE = RuleTemplate(
    ("payload.signature", "flow.role", "flow.client_size_1"), _PAYLOAD_RANGES, (_SERVER_SIZE_RANGE,)
)
_MIN_TEXT_PRINTABLE_PERCENT = 80
# One program's dialogue with one kind of server. Without a period, it takes more sizes to identify the program.
_CLIENT_KEYS = "flow.server_port", "flow.client_size_1", "flow.client_size_2"
_DIALOGUE_TEMPLATES = (
    RuleTemplate(_CLIENT_KEYS, (_SERVER_SIZE_RANGE, _PERIOD_RANGE)),
    RuleTemplate((*_CLIENT_KEYS, "flow.server_size_1", "flow.server_size_2", "flow.server_bytes")),
    RuleTemplate((*_CLIENT_KEYS, "flow.client_bytes"), (_SERVER_SIZE_RANGE, ("flow.server_bytes", 1), _PERIOD_RANGE)),
)
_PERIODIC_TEMPLATE = RuleTemplate(
    ("flow.server_port", "flow.client_size_1"), (_SERVER_SIZE_RANGE, _PERIOD_RANGE, ("service.regularity", 1))
)
# A beacon's period is a setting of each instance. At any period, it takes the bytes of a whole poll to identify one.
_VOLUME_FEATURES = "flow.client_bytes", "flow.server_bytes"
_BEACON_TEMPLATE = RuleTemplate(
    ("flow.server_port", "flow.client_size_1", "flow.server_size_1", *_VOLUME_FEATURES), (("service.regularity", 1),)
)
_MIN_BEACON_REGULARITY = 6


class RuleProposer:
    """`rows` and `negatives` are results of `encode_buckets`. A group of under `min_rows` rows gets no rule."""

    def __init__(self, schema: Schema, rows: IntArray, negatives: IntArray, min_rows: int) -> None:
        self._schema, self._rows, self._negatives, self._min_rows = schema, rows, negatives, min_rows
        self._columns = {name: index for index, name in enumerate(schema.feature_names)}

    def iter_attack_tiers(self, includes_ranges: bool) -> Iterator[list[Conditions]]:
        """Yield lists of rules, each more specific than the last. `includes_ranges` adds the last two kinds."""
        protocols, operations = (self._read_values(name, self._rows) for name in ("app.protocol", "ics.operation"))
        is_relevant = ~np.isin(protocols, _HOUSEKEEPING_PROTOCOLS)
        is_relevant |= np.count_nonzero(~is_relevant) >= _MIN_HOUSEKEEPING_FRACTION * len(protocols)
        has_shape = (self._read_values("payload.signature", self._rows) > 0) & is_relevant
        main_protocols = _find_main_values(protocols[has_shape])
        # A connection that is open for days has no first payloads in a label.
        frequent_protocols = main_protocols + _find_main_values(protocols[has_shape | (operations > 0)])
        # Whether a command is legitimate differs by site, so the reference rows have no say.
        commands = self._rows[(operations >= IcsOperation.WRITE) & np.isin(protocols, frequent_protocols)]
        yield list(self._apply_template(RuleTemplate(("ics.operation",)), commands, min_rows=1))

        policy_rows = self._rows[np.isin(protocols, np.intersect1d(main_protocols, POLICY_PROTOCOLS))]
        if len(policy_rows):
            buckets = np.unique(policy_rows[:, self._columns["app.protocol"]]).tolist()
            yield [(RuleCondition(bucket, bucket),) for bucket in buckets]

        yield [
            rule
            for code in main_protocols
            for rule in self._propose_for_protocol(self._rows[protocols == code], code, includes_ranges)
        ]
        if includes_ranges:
            yield self._propose_discriminative(self._rows[is_relevant])
            yield self._propose_exact(self._rows[is_relevant], _MIN_EXACT_GROUP_FRACTION)

    def propose_normal_rules(self, includes_absences: bool) -> list[Conditions]:
        """Return narrow rules that together match all rows, except for those that would match a negative."""
        return self._propose_exact(self._rows, 0, includes_absences)

    def _propose_exact(
        self, all_rows: IntArray, min_fraction: float, includes_absences: bool = False
    ) -> list[Conditions]:
        """Return, for each kind of packet among the rows, the ranges of all its features."""
        groups = self._iter_packet_kinds(all_rows, min_fraction)
        rules = (rule_covering.fit_bounding_box(self._schema, rows, includes_absences) for rows in groups)
        return self._drop_unsafe(filter(None, rules))

    def _propose_for_protocol(self, rows: IntArray, protocol: int, includes_ranges: bool) -> list[Conditions]:
        if protocol in _PARSED_PROTOCOLS:
            rules = self._propose_from_template(_PERIODIC_TEMPLATE, rows) + self._propose_beacon(rows)
            return rules + self._propose_discriminative(rows) if includes_ranges else rules
        rules = self._propose_for_signature(rows) if protocol == AppProtocol.UNKNOWN else []
        for template in (*_DIALOGUE_TEMPLATES, _PERIODIC_TEMPLATE):
            rules = rules or self._propose_from_template(template, rows)
        rules += self._propose_beacon(rows)
        return rules or (self._propose_discriminative(rows) if includes_ranges else [])

    def _propose_for_signature(self, rows: IntArray) -> list[Conditions]:
        rows = rows[self._read_values("payload.signature", rows) > 0]
        is_text = np.median(self._read_values("payload.printable", rows)) >= _MIN_TEXT_PRINTABLE_PERCENT
        templates = _PORT_TEMPLATE, _TEXT_TEMPLATE if is_text else _BINARY_TEMPLATE
        return [rule for template in templates for rule in self._propose_from_template(template, rows)]

    def _propose_beacon(self, rows: IntArray) -> list[Conditions]:
        """Return a rule for the latest payload that the regular sessions among `rows` have in common."""
        if not {*_VOLUME_FEATURES, "service.regularity"} <= self._columns.keys():
            return []
        rows = rows[self._read_values("service.regularity", rows) >= _MIN_BEACON_REGULARITY]
        volumes = rows[:, [self._columns[name] for name in _VOLUME_FEATURES]]
        groups = rule_search.iter_groups(volumes, max(self._min_rows, _MIN_GROUP_FRACTION * len(rows)))
        indices = max(groups, key=lambda group: tuple(volumes[group[0]]), default=None)
        return [] if indices is None else self._propose_from_template(_BEACON_TEMPLATE, rows[indices])[:1]

    def _propose_from_template(self, template: RuleTemplate, rows: IntArray) -> list[Conditions]:
        rules = self._apply_template(template, rows, self._min_rows, _MIN_GROUP_FRACTION)
        return self._drop_unsafe(rules)[: MAX_RULES_PER_TIER // 2]

    def _apply_template(
        self, template: RuleTemplate, rows: IntArray, min_rows: int, min_fraction: float = 0
    ) -> Iterator[Conditions]:
        """Yield a rule for each group. It also fixes the application protocol and the transport."""
        names = [*template.keys, *(name for name, _ in template.ranges)]
        if not {*names, "app.protocol", "udp.length"} <= self._columns.keys():
            return
        rows = rows[(rows[:, [self._columns[name] for name in names]] != ABSENT_BUCKET).all(axis=1)]
        key_columns = [self._columns[name] for name in ("app.protocol", *template.keys)]
        is_udp = rows[:, self._columns["udp.length"]] != ABSENT_BUCKET
        keys = np.column_stack([rows[:, key_columns], is_udp])
        for indices in rule_search.iter_groups(keys, max(min_rows, min_fraction * len(rows))):
            conditions = [rule_search.build_presence_condition(self._columns["udp.length"], bool(is_udp[indices[0]]))]
            conditions += [
                rule_search.fit_range(self._schema, rows[indices[:1]], column, 0)
                or rule_search.build_presence_condition(column, False)
                for column in key_columns
            ]
            for name, slack in template.ranges + template.optional_ranges:
                if name in self._columns and (condition := self._fit_present_range(rows[indices], name, slack)):
                    conditions.append(condition)
            yield tuple(conditions)

    def _fit_present_range(self, rows: IntArray, name: str, slack: int) -> RuleCondition | None:
        """Return the feature's range in the rows that have it, or None unless most do."""
        present_rows = rows[rows[:, self._columns[name]] != ABSENT_BUCKET]
        if 2 * len(present_rows) <= len(rows) or len(present_rows) < self._min_rows:
            return None
        return rule_search.fit_range(self._schema, present_rows, self._columns[name], slack)

    def _propose_discriminative(self, rows: IntArray) -> list[Conditions]:
        """Return, for each kind of packet, the ranges that best separate it from the negatives."""
        rules = []
        for group in self._iter_packet_kinds(rows, _MIN_GROUP_FRACTION):
            ranges = rule_search.fit_all_ranges(self._schema, group, _SLACK_BUCKETS)
            kind_conditions = tuple(ranges[column] for column in self._find_kind_columns() if column in ranges)
            candidates = [
                rule_search.remove_upper_bound(condition, self._negatives)
                if self._schema.features[column].kind == "number"
                else condition
                for column, condition in ranges.items()
            ]
            if rule := rule_search.refine_conditions(kind_conditions[:MAX_CONDITIONS], candidates, self._negatives):
                rules.append(rule)
        return rules

    def _find_kind_columns(self) -> list[int]:
        return [
            index
            for index, feature in enumerate(self._schema.features)
            if feature.kind == "category" and feature.name not in _INCIDENTAL_FEATURES
        ]

    def _iter_packet_kinds(self, rows: IntArray, min_fraction: float) -> Iterator[IntArray]:
        """Yield the groups of rows with equal categories or, if the schema has none, the same present features."""
        columns = self._find_kind_columns()
        keys = rows[:, columns] if columns else rows != ABSENT_BUCKET
        for indices in rule_search.iter_groups(keys, max(self._min_rows, min_fraction * len(rows))):
            yield rows[indices[:: 1 + len(indices) // _MAX_GROUP_ROWS]]

    def _drop_unsafe(self, rules: Iterable[Conditions]) -> list[Conditions]:
        return [rule for rule in rules if not len(rule_search.match_conditions(rule, self._negatives))]

    def _read_values(self, name: str, rows: IntArray) -> AnyArray:
        """Return a feature's integer value in each row, or 0 if the row or the schema does not have it."""
        if name not in self._columns:
            return np.zeros(len(rows), np.int64)
        buckets = rows[:, self._columns[name]]
        return np.where(buckets == ABSENT_BUCKET, 0, encoding.decode_buckets(self._schema, buckets)).astype(np.int64)


def _find_main_values(values: AnyArray) -> list[int]:
    """Return the non-negative integers that are at least _MIN_PROTOCOL_FRACTION of `values`."""
    return np.flatnonzero(np.bincount(values) >= max(_MIN_PROTOCOL_FRACTION * len(values), 1)).tolist()
