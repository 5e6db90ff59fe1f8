"""The thresholds from which a row is evidence of an attack. They label the training rows and initialize the network.

Each threshold is the lower edge of a bucket (see `models.encoding`), so the network can represent it exactly.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from edge_agent.sensor.codes import AppProtocol, SenderRole
from edge_agent.sensor.protocols import TCP_ACK
from models.arrays import AnyArray, FloatArray, IntArray
from tools.starter.schema import STARTER_CLASSES, STARTER_SCHEMA


@dataclass(frozen=True)
class Condition:
    """A test of one cell: that it is one of `values`, or if there are none, that it is at least `threshold`."""

    threshold: float = 1
    values: Collection[int] = ()
    is_negated: bool = False

    def __invert__(self) -> Condition:
        return replace(self, is_negated=not self.is_negated)

    def match_cells(self, cells: FloatArray) -> AnyArray:
        is_match: AnyArray = np.isin(cells, list(self.values)) if self.values else cells >= self.threshold
        return ~is_match if self.is_negated else is_match


@dataclass(frozen=True)
class Rule:
    """Matches a row that meets at least `min_match_count` of the conditions, which are keyed by column name."""

    conditions: Mapping[str, Condition]
    min_match_count: int

    def match_rows(self, features: FloatArray) -> AnyArray:
        names = STARTER_SCHEMA.feature_names
        matches = [condition.match_cells(features[:, names.index(name)]) for name, condition in self.conditions.items()]
        is_match: AnyArray = np.sum(matches, axis=0) >= self.min_match_count
        return is_match


type _Conditions = Mapping[str, Condition | int]


def _require_all(conditions: _Conditions) -> Rule:
    """Return the conjunction of `conditions`, in which a number is a threshold."""
    converted = {name: Condition(value) if isinstance(value, int) else value for name, value in conditions.items()}
    return Rule(converted, len(converted))


def _require_any(conditions: _Conditions) -> Rule:
    return replace(_require_all(conditions), min_match_count=1)


_ABSENT = ~Condition(1)
_OLD_SENSOR = {"flow.role": _ABSENT}  # a 0.1.0 sensor has none of the columns that replace these rules
_UNICAST_REQUEST = {"flow.multicast": _ABSENT, "flow.role": ~Condition(values=[SenderRole.SERVER])}
_PORT_PROBE = {**_UNICAST_REQUEST, "eth.dst.ig": _ABSENT}
_UNANSWERED_UNICAST = {"flow.multicast": _ABSENT, "flow.answered": _ABSENT}
_MANY_FAILED_PEERS = {"source.peers": 48, "source.failures": 40}
# In packets per second. A single unanswered flow may be a video stream.
_FLOOD_RATE, _STREAM_FLOOD_RATE = 768, 1024
_FAST_NEW_FLOWS: _Conditions = {"target.rate": _FLOOD_RATE, "flow.unanswered": ~Condition(8), **_UNANSWERED_UNICAST}
_FLOODED_TARGET: _Conditions = {**_FAST_NEW_FLOWS, "pair.ports": ~Condition(12)}
_HALF_OPEN_TARGET: _Conditions = {"target.half_open": 512, "tcp.flags": 1, **_UNANSWERED_UNICAST}
_ACK_FLAGS = [flags for flags in range(512) if flags & TCP_ACK]
_UNSOLICITED_OVERRIDE_FLAGS = (1, 5)  # nd.flags of a neighbour advertisement from a host and from a router
_TELNET_PORTS, _BITTORRENT_PORTS, _QUIC_PORT = (23, 2323), (6881, 51413), 443
# DNS, NTP, QUIC and STUN clients use many servers, whose responses a one-way capture lacks.
_MANY_SERVER_UDP_PORTS = (53, 123, _QUIC_PORT, 3478, *_BITTORRENT_PORTS)
_DNS_NULL_TYPE = 10  # carries arbitrary data, so even a short name in it may be a tunnel's poll

# The first group with a matching rule gives a row's class. A fast scan, for example, also has the rate of a flood.
RULE_GROUPS: tuple[tuple[str, tuple[Rule, ...]], ...] = (
    (
        "Injection",
        (_require_any({f"http.{kind}_tokens": 3 for kind in ("sql", "script", "traversal", "shell", "code")}),),
    ),
    (
        "MITM",
        (
            _require_any({"address.repeats": 5, "address.takeovers": 3, "address.announcements": 3}),
            _require_any({"router.rivals": 7, "client.dns_conflicts": 2, "client.dns_mismatches": 16}),
            _require_all({"address.takeovers": 2, "address.announcements": 2}),
            # RFC 4861 sends an unsolicited neighbour advertisement to all nodes, so a unicast one is no failover.
            _require_all(
                {
                    "address.takeovers": 1,
                    "address.announcements": 1,
                    "nd.flags": Condition(values=_UNSOLICITED_OVERRIDE_FLAGS),
                    "flow.multicast": _ABSENT,
                }
            ),
            _require_all({"mac.unasked_replies": 4, **_OLD_SENSOR}),
            _require_all({"mac.unasked_replies": 1, "address.moves": 1}),
            _require_all({"mac.unicast_requests": 4, "address.moves": 1, "mac.claims": 1}),
        ),
    ),
    (
        "Malware",
        (
            _require_any({"domain.new_bytes": 1536, "telnet.shell_tokens": 4}),
            _require_all({"domain.hourly_bytes": 1792, "dns.label_len": 12}),
            _require_all({"domain.hourly_bytes": 1792, "dns.qry.type": Condition(values=[_DNS_NULL_TYPE])}),
            _require_all({"scan.networks": 16, "flow.server_port": Condition(values=_TELNET_PORTS)}),
        ),
    ),
    (
        "DDoS",
        (
            _require_any({"target.fragments": 192, "service.publishes": 1280}),
            _require_all({"target.reflectors": 5, "target.reflected_kb": 256}),
            _require_all({"target.reflectors": 20, "target.reflected": 448}),
            _require_all({**_FAST_NEW_FLOWS, "udp.length": 384, "icmp.type": _ABSENT}),
        ),
    ),
    (
        "Scanning",
        (
            _require_any({"scan.ports": 16, "scan.hosts": 64, "scan.probe_kinds": 3}),
            _require_any({"service.errors": 20, "service.units": 20, "http.scanner_agent": 1}),
            _require_all({"scan.ports": 10, "pair.ports": 10}),
            _require_all({"scan.hosts": 40, "source.peers": 28}),
            _require_all({"pair.ports": 12, "source.failures": 8, "udp.length": _ABSENT, **_PORT_PROBE, **_OLD_SENSOR}),
            _require_all({"pair.ports": 40, "source.failures": 8, "udp.length": 1, **_PORT_PROBE}),
            _require_all({"pair.ports": 160, **_PORT_PROBE}),
            _require_all({**_MANY_FAILED_PEERS, **_OLD_SENSOR}),
            _require_all(
                {
                    **_MANY_FAILED_PEERS,
                    "scan.networks": 32,
                    "udp.length": _ABSENT,
                    "flow.server_port": ~Condition(values=_BITTORRENT_PORTS),
                }
            ),
            _require_all(
                {
                    **_MANY_FAILED_PEERS,
                    "scan.networks": 32,
                    "flow.server_port": ~Condition(values=_MANY_SERVER_UDP_PORTS),
                }
            ),
        ),
    ),
    (
        "DDoS",
        (
            # A known host's ordinary flow to a flooded target is not part of the flood, and one-way TCP is no flood.
            _require_all({**_FLOODED_TARGET, "source.stranger": 1, "tcp.flags": _ABSENT}),
            _require_all({**_FLOODED_TARGET, "source.stranger": 1, "target.sources": 16}),
            _require_all({**_FLOODED_TARGET, "target.reflected": 448}),
            _require_all({**_FLOODED_TARGET, "flow.opens": _ABSENT, **_OLD_SENSOR}),
            _require_all(
                {
                    "target.rate": _STREAM_FLOOD_RATE,
                    "flow.unanswered": 8,
                    "tcp.flags": ~Condition(values=_ACK_FLAGS),
                    "flow.server_port": ~Condition(values=[_QUIC_PORT]),
                    **_UNANSWERED_UNICAST,
                }
            ),
            _require_all({**_HALF_OPEN_TARGET, "source.stranger": 1, "pair.ports": ~Condition(12)}),
            _require_all({**_HALF_OPEN_TARGET, "service.connections": 320}),
            # A collector of logs or media also sends no response, but its senders reuse their flows.
            _require_all(
                {
                    "target.half_open": 1024,
                    "target.sources": 64,
                    "udp.length": 1,
                    "source.stranger": 1,
                    "flow.server_port": ~Condition(values=_MANY_SERVER_UDP_PORTS),
                    **_UNANSWERED_UNICAST,
                }
            ),
            _require_all({"target.sources": 640, "target.rate": 96, "source.stranger": 1, **_UNANSWERED_UNICAST}),
            _require_all({"service.rate": 96, "service.connections": 320, "tcp.flags": 1, **_UNICAST_REQUEST}),
            _require_any({"service.held": 224, "target.pings": 320}),
            _require_all({"flow.rate": 320, "icmp.type": 1}),
        ),
    ),
    (
        "BruteForce",
        (
            _require_any({"login.attempts": 16, "login.failures": 24, "login.sessions": 8}),
            _require_all({"login.guesses": 12, "app.protocol": ~Condition(values=[AppProtocol.MQTT])}),
            # An MQTT device with an expired token also varies its password, but retries slowly.
            _require_all({"login.guesses": 12, "login.failures": 6}),
            _require_all({"service.refused": 10, **_OLD_SENSOR}),
            _require_all(
                {
                    "service.refused": 10,
                    "app.protocol": Condition(values=(AppProtocol.HTTP, AppProtocol.MQTT)),
                    "service.errors": ~Condition(4),
                }
            ),
            _require_all(
                {
                    "service.logins": 16,
                    "source.stranger": _ABSENT,
                    "login.successes": _ABSENT,
                    "target.half_open": ~Condition(32),
                }
            ),
            # A one-way capture lacks Telnet's prompts and refusals, and its clients never complete a handshake.
            _require_all(
                {
                    "service.connections": 16,
                    "app.protocol": Condition(values=[AppProtocol.TELNET]),
                    "tcp.len": 1,
                    "source.stranger": 1,
                }
            ),
        ),
    ),
)
RULES = tuple(rule for _, rules in RULE_GROUPS for rule in rules)


def classify_rows(features: FloatArray) -> IntArray:
    """Return each row's index in STARTER_CLASSES according to RULE_GROUPS, or 0 if no rule matches it."""
    labels = np.zeros(len(features), np.int32)
    for class_name, rules in reversed(RULE_GROUPS):
        labels[np.any([rule.match_rows(features) for rule in rules], axis=0)] = STARTER_CLASSES.index(class_name)
    return labels
