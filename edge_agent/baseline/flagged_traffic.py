"""Relates unflagged packets to the attacks that the classifier flags, so that no part of an attack is learnt."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from edge_agent.alerts.row_weights import MIN_INCIDENT_ROWS
from edge_agent.baseline.conversations import EXTERNAL_PEER, Conversation, ConversationKey

MAX_PATTERNS = 8192
# An attack continues until this long after its last flagged row.
ATTACK_TIMEOUT_SECONDS = 600
# An attack may have begun this long before its first flagged row: a slow scan, and a flood from many sources.
MAX_ATTACK_LEAD_SECONDS, MAX_FLOOD_LEAD_SECONDS = 3600, 60


class AttackPatterns(NamedTuple):
    """What a packet may have in common with the other packets of an attack."""

    host_pair: tuple[object, ...]  # a port scan, guessing or an exploit
    client_and_port: tuple[object, ...]  # a sweep
    server_and_port: tuple[object, ...]  # an attack from many sources

    @classmethod
    def from_conversation(cls, key: ConversationKey, client_address: str, server_address: str) -> AttackPatterns:
        return cls(
            (min(client_address, server_address), max(client_address, server_address)),
            (client_address, key.protocol, key.port),
            (server_address, key.protocol, key.port, key.client == EXTERNAL_PEER),
        )


class FlaggedTraffic:
    def __init__(self) -> None:
        self._weights: OrderedDict[object, tuple[float, float]] = OrderedDict()  # pattern -> (weight, last clock)
        # pattern -> the entries learnt with it, and the clock until which an attack would include each
        self._recent_entries: defaultdict[object, list[tuple[Conversation, float]]] = defaultdict(list)

    def record_flagged(self, patterns: Iterable[object], weight: float, clock: float) -> list[Conversation]:
        """Add `weight` to each pattern. Return the recently learnt entries that now belong to an attack."""
        entries = []
        for pattern in patterns:
            total, last_clock = self._weights.pop(pattern, (0.0, clock))
            total = weight + (total if clock - last_clock <= ATTACK_TIMEOUT_SECONDS else 0)
            self._weights[pattern] = (total, clock)
            if total >= MIN_INCIDENT_ROWS:
                entries += [entry for entry, end_clock in self._recent_entries.pop(pattern, ()) if clock <= end_clock]
        while len(self._weights) > MAX_PATTERNS:
            self._weights.popitem(last=False)
        return entries

    def matches_attack(self, patterns: AttackPatterns, min_clock: float) -> bool:
        """Return whether an attack with one of `patterns` was flagged at or after `min_clock`."""
        records = filter(None, map(self._weights.get, patterns))
        return any(weight >= MIN_INCIDENT_ROWS and last_clock >= min_clock for weight, last_clock in records)

    def record_learnt(self, entry: Conversation) -> None:
        patterns = AttackPatterns.from_conversation(entry.key, entry.client_address, entry.server_address)
        lead_times = (MAX_ATTACK_LEAD_SECONDS, MAX_ATTACK_LEAD_SECONDS, MAX_FLOOD_LEAD_SECONDS)
        for pattern, lead_seconds in zip(patterns, lead_times, strict=True):
            self._recent_entries[pattern].append((entry, entry.first_clock + lead_seconds))

    def reset_learnt(self, entries: Iterable[Conversation], clock: float) -> None:
        """Replace the recently learnt entries with the recent ones of `entries`."""
        self._recent_entries.clear()
        for entry in entries:
            if entry.status == "learnt" and entry.first_clock + MAX_ATTACK_LEAD_SECONDS >= clock:
                self.record_learnt(entry)
