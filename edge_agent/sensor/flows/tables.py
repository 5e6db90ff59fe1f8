"""The flow tracker's state: seven fixed-size hash tables, 15 MiB in total.

Counters decay exponentially. Decay is applied lazily: each lookup returns an entry that is decayed to `now`.
"""

import math
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from edge_agent.sensor.flows.clock import CLOCK_DTYPE
from edge_agent.sensor.hash_table import StructuredRecord, find_or_insert_entry
from edge_agent.sensor.parsing import byte_readers
from models.arrays import AnyArray
from models.kernels.decorators import compile_helper, compile_inline


def _build_entry_dtype(counter_names: str, *extra_fields: tuple[Any, ...]) -> np.dtype[Any]:
    # `eviction_priority` is an expiry time, and `decayed_at` is the time to which the counters are decayed.
    header_fields = [("key", "i8"), ("eviction_priority", "f8"), ("decayed_at", "f8"), ("hits", "i4")]
    return np.dtype([*header_fields, *((name, "f4") for name in counter_names.split()), *extra_fields], align=True)


# Flow states. SYN_RECEIVED and CONNECTED occur only in a TCP flow whose SYN was captured.
NEW, UNANSWERED, SYN_RECEIVED, CONNECTED, ACTIVE, CLOSED = range(6)

# Both directions between two endpoints. `initiator` is the endpoint that sent the first packet. Arrays are indexed
# by direction: 0 for the client's packets, and 1 for the server's.
_FLOW_DTYPE = _build_entry_dtype(
    "rate unanswered",
    ("state", "i4"),
    ("initiator", "i8"),
    ("opened_at", "f8"),
    ("last_seen", "f8"),
    ("request_hash", "i8"),  # of the HTTP or Modbus request that has no response yet
    ("payload_bytes", "f4", 2),
    ("payload_sizes", "u2", (2, 2)),  # of the first two payloads
    ("pending_queries", "u1"),  # DNS
    ("client_side", "u1"),  # 1 if the client is the endpoint with the lower hash, 2 if not, 0 before any packet
    ("has_syn", "u1"),
    ("is_answered", "u1"),
    ("is_probe", "u1"),  # counted by `scans`, and not yet successful
    ("is_discovery_reply", "u1"),
    ("has_new_credential", "u1"),  # the last login attempt differed in length from its predecessor
    ("has_final_shape", "u1"),
    ("has_encrypted_login", "u1"),  # whose success has not been inferred
    ("small_payload_count", "u1"),  # SSH
    ("service_message_bytes", "u1"),  # the length of SSH's first encrypted message
)
# `recent_unanswered` counts the same flows as `unanswered_flows`, but decays with RATE_DECAY_SECONDS.
_HOST_DTYPE = _build_entry_dtype(
    "peers unanswered_flows recent_unanswered rate sources half_open mac_changes",
    ("has_connected", "u1"),
    ("has_opened", "u1"),
    ("last_source_port", "u2"),  # of the last unanswered UDP packet to this host
    ("mac", "i8"),
    ("owner_mac", "i8"),  # like `mac`, but changed only by ARP and neighbour discovery
    ("owner_seen_at", "f8"),
    ("contested_until", "f8"),
)
# A client and a server. `recency` is set to 1 when the client opens a flow, and then decays.
_PAIR_DTYPE = _build_entry_dtype("recency ports")
# A client and one port of a server. `failure` is set to 1 by a probe, and decays with HOUR_DECAY_SECONDS.
_SERVICE_DTYPE = _build_entry_dtype(
    "recency connections rate held refused failure period period_deviation",
    ("session_count", "u1"),
    ("has_answered", "u1"),
    ("attempt_length", "u2"),  # of the last login attempt
    ("session_started_at", "f8"),
)
_MAC_DTYPE = _build_entry_dtype("address_takeovers claims unicast_requests unsolicited_replies")
# One count, whose time constant the caller supplies.
_COUNTER_DTYPE = _build_entry_dtype("total")
# The first IPv6 default router of a VLAN.
_ROUTER_DTYPE = np.dtype([("mac", "i8"), ("expires_at", "f8"), ("solicited_until", "f8"), ("is_preferred", "i8")])
VLAN_COUNT = 4096


class FlowTables(NamedTuple):
    clock: AnyArray
    routers: AnyArray
    flows: AnyArray
    hosts: AnyArray
    pairs: AnyArray
    services: AnyArray
    macs: AnyArray
    counters: AnyArray
    members: AnyArray  # of distinct counts. They have their own table, so that they cannot evict the counters.

    @classmethod
    def create_empty(cls) -> FlowTables:
        index_bits = (
            *((_FLOW_DTYPE, 16), (_HOST_DTYPE, 14), (_PAIR_DTYPE, 15), (_SERVICE_DTYPE, 15), (_MAC_DTYPE, 12)),
            *((_COUNTER_DTYPE, 15), (_COUNTER_DTYPE, 16)),
        )
        # Each hash table's last entry stays zero, and is copied over an evicted entry.
        hash_tables = (np.zeros((1 << bits) + 1, dtype) for dtype, bits in index_bits)
        return cls(np.zeros(1, CLOCK_DTYPE), np.zeros(VLAN_COUNT, _ROUTER_DTYPE), *hash_tables)


class CounterKind(IntEnum):
    """Separates the entries of `counters` and `members` that have the same key."""

    FAILED_PORTS = 1
    FAILED_HOSTS = 2
    FAILED_NETWORKS = 3
    PROBE_KINDS = 4
    DISCOVERY_REQUEST = 5
    REFLECTORS = 6
    REFLECTED_KILOBYTES = 7
    FIRST_FRAGMENTS = 8
    MIDDLE_FRAGMENTS = 9
    LAST_FRAGMENTS = 10
    PUBLISHES = 11
    LOGIN_ATTEMPTS = 12
    LOGIN_FAILURES = 13
    LOGIN_GUESSES = 14
    LOGIN_SESSIONS = 15
    PATHS = 16
    REQUEST_ERRORS = 17
    MODBUS_UNITS = 18
    SUBDOMAIN_BYTES = 19
    HOURLY_SUBDOMAIN_BYTES = 20
    DNS_CONFLICTS = 21
    DNS_MISMATCHES = 22
    TAKEOVERS = 23
    ANNOUNCEMENTS = 24
    RIVAL_ADVERTISEMENTS = 25
    REFLECTED_PACKETS = 26
    LOGIN_SUCCESSES = 27
    ANSWERED_UNITS = 28
    REPEATED_REPLIES = 29
    PINGS = 30


# Time constants: the seconds in which a counter decays to 1/e.
RATE_DECAY_SECONDS, SHORT_DECAY_SECONDS, MEDIUM_DECAY_SECONDS, LONG_DECAY_SECONDS = 1.0, 10.0, 60.0, 300.0
TEN_MINUTE_DECAY_SECONDS, HOUR_DECAY_SECONDS = 600.0, 3600.0
# Decay is skipped for shorter intervals, so that a flood costs few exponentials.
_MIN_DECAY_STEP_SECONDS = 0.02
# Each hit extends an entry's expiry, so the single-packet entries of a spoofed flood evict one another.
_RETENTION_SECONDS_PER_HIT, _MAX_HITS = 20.0, 16
MAX_REPORTED_COUNT = 65_535


@compile_inline
def round_count(count: float) -> float:
    return float(np.rint(count)) if count > 0.5 else 0.0


@compile_inline
def clip_count(count: float) -> float:
    """Return `count` rounded and limited to MAX_REPORTED_COUNT, so that a model needs few buckets for its column."""
    return round_count(min(count, MAX_REPORTED_COUNT))


@compile_inline
def hash_pair(key: int, word: int) -> int:
    """Return an order-dependent 64-bit hash of `key` and `word`."""
    return byte_readers.mix_hash(byte_readers.mix_hash(key, 1), word)


@compile_inline
def compute_decay_factor(elapsed_seconds: float, time_constant_seconds: float) -> float:
    return math.exp(-elapsed_seconds / time_constant_seconds)


@compile_inline
def _lookup_index(table: AnyArray, key: int, now: float) -> int:
    index, is_new = find_or_insert_entry(table, key, key)
    entry = table[index]
    if is_new:
        table[index] = table[-1]
        entry.key, entry.decayed_at = key, now
    entry.hits = min(entry.hits + 1, _MAX_HITS)
    entry.eviction_priority = max(entry.eviction_priority, now + _RETENTION_SECONDS_PER_HIT * entry.hits)
    return index


@compile_inline
def _lookup_entry(table: AnyArray, key: int, now: float) -> StructuredRecord:
    return table[_lookup_index(table, key, now)]


@compile_inline
def extend_expiry(host: StructuredRecord, entry: StructuredRecord) -> None:
    """Extend the expiry of `entry` to that of `host`, so that a spoofed flood does not evict a known host's flows."""
    entry.eviction_priority = max(entry.eviction_priority, host.eviction_priority)


@compile_inline
def lookup_flow(tables: FlowTables, key: int, now: float) -> StructuredRecord:
    flow = _lookup_entry(tables.flows, key, now)
    elapsed = now - flow.decayed_at
    if elapsed > _MIN_DECAY_STEP_SECONDS:
        flow.decayed_at = now
        flow.rate *= compute_decay_factor(elapsed, RATE_DECAY_SECONDS)
        if flow.unanswered:
            flow.unanswered *= compute_decay_factor(elapsed, SHORT_DECAY_SECONDS)
    return flow


@compile_inline
def lookup_host(tables: FlowTables, address: int, now: float) -> StructuredRecord:
    host = _lookup_entry(tables.hosts, address, now)
    elapsed = now - host.decayed_at
    if elapsed > _MIN_DECAY_STEP_SECONDS:
        host.decayed_at = now
        rate_decay = compute_decay_factor(elapsed, RATE_DECAY_SECONDS)
        medium_decay = compute_decay_factor(elapsed, MEDIUM_DECAY_SECONDS)
        host.peers *= medium_decay
        host.unanswered_flows *= medium_decay
        host.recent_unanswered *= rate_decay
        host.rate *= rate_decay
        host.sources *= medium_decay
        host.half_open *= compute_decay_factor(elapsed, SHORT_DECAY_SECONDS)
        host.mac_changes *= medium_decay
    return host


@compile_inline
def lookup_pair(tables: FlowTables, client: int, server: int, now: float) -> StructuredRecord:
    pair = _lookup_entry(tables.pairs, hash_pair(client, server), now)
    elapsed = now - pair.decayed_at
    if elapsed > _MIN_DECAY_STEP_SECONDS:
        pair.decayed_at = now
        medium_decay = compute_decay_factor(elapsed, MEDIUM_DECAY_SECONDS)
        pair.recency *= medium_decay
        pair.ports *= medium_decay
    return pair


@compile_inline
def lookup_service(tables: FlowTables, client: int, endpoint: int, now: float) -> StructuredRecord:
    service = _lookup_entry(tables.services, hash_pair(client, endpoint), now)
    elapsed = now - service.decayed_at
    if elapsed > _MIN_DECAY_STEP_SECONDS:
        service.decayed_at = now
        medium_decay = compute_decay_factor(elapsed, MEDIUM_DECAY_SECONDS)
        service.recency *= medium_decay
        service.connections *= medium_decay
        service.rate *= compute_decay_factor(elapsed, RATE_DECAY_SECONDS)
        service.held *= compute_decay_factor(elapsed, LONG_DECAY_SECONDS)
        service.refused *= medium_decay
        if service.failure:
            service.failure *= compute_decay_factor(elapsed, HOUR_DECAY_SECONDS)
    return service


@compile_inline
def lookup_mac(tables: FlowTables, address: int, now: float) -> StructuredRecord:
    mac = _lookup_entry(tables.macs, hash_pair(0, address), now)
    elapsed = now - mac.decayed_at
    if elapsed > _MIN_DECAY_STEP_SECONDS:
        mac.decayed_at = now
        medium_decay = compute_decay_factor(elapsed, MEDIUM_DECAY_SECONDS)
        mac.address_takeovers *= medium_decay
        mac.claims *= medium_decay
        mac.unicast_requests *= medium_decay
        mac.unsolicited_replies *= medium_decay
    return mac


@compile_helper
def _lookup_counter(table: AnyArray, key: int, decay_seconds: float, now: float) -> int:
    """Return the index of the decayed entry for `key`. It has many callers, so it is not inlined."""
    index = _lookup_index(table, key, now)
    counter = table[index]
    elapsed = now - counter.decayed_at
    if elapsed > _MIN_DECAY_STEP_SECONDS:
        counter.decayed_at = now
        counter.total *= compute_decay_factor(elapsed, decay_seconds)
    return index


@compile_inline
def add_count(tables: FlowTables, kind: int, key: int, amount: float, decay_seconds: float, now: float) -> float:
    """Add `amount`, which may be zero or negative, to a counter. Return the new count, which is at least 0."""
    counter = tables.counters[_lookup_counter(tables.counters, hash_pair(key, kind), decay_seconds, now)]
    counter.total = max(counter.total + amount, 0.0)
    return float(counter.total)


@compile_inline
def get_recency(tables: FlowTables, kind: int, key: int, decay_seconds: float, now: float) -> float:
    """Return the decayed remainder of the 1 that `add_member` last stored for `key`."""
    return float(tables.members[_lookup_counter(tables.members, hash_pair(key, kind), decay_seconds, now)].total)


@compile_inline
def remove_member(tables: FlowTables, kind: int, key: int, decay_seconds: float, now: float) -> float:
    """Set the recency of `key` to 0, and return its previous value."""
    member = tables.members[_lookup_counter(tables.members, hash_pair(key, kind), decay_seconds, now)]
    recency, member.total = float(member.total), 0
    return recency


@compile_inline
def add_member(tables: FlowTables, kind: int, key: int, decay_seconds: float, now: float) -> float:
    """Set the recency of `key` to 1, and return the increase: 1 for a new member, and 0 for one just seen."""
    member = tables.members[_lookup_counter(tables.members, hash_pair(key, kind), decay_seconds, now)]
    increase, member.total = 1.0 - member.total, 1
    return float(increase)


@compile_inline
def count_distinct(tables: FlowTables, kind: int, key: int, member: int, decay_seconds: float, now: float) -> float:
    """Add `member` to the set `key`, and return the sum of its members' recency."""
    increase = add_member(tables, kind, hash_pair(key, member), decay_seconds, now)
    return add_count(tables, kind, key, increase, decay_seconds, now)
