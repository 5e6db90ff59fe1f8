"""Counts evidence of DNS tunnels and of forged DNS responses."""

from edge_agent.sensor.flows.endpoints import Endpoints
from edge_agent.sensor.flows.tables import (
    HOUR_DECAY_SECONDS,
    MEDIUM_DECAY_SECONDS,
    SHORT_DECAY_SECONDS,
    TEN_MINUTE_DECAY_SECONDS,
    CounterKind,
    FlowTables,
    add_count,
    add_member,
    clip_count,
    hash_pair,
)
from edge_agent.sensor.hash_table import StructuredRecord
from models.kernels.decorators import compile_inline

# Over an hour, a browser looks up many short generated host names of one CDN, but few records that can carry data.
_HOST_RECORD_TYPES = (1, 12, 28, 64, 65)  # A, PTR, AAAA, SVCB and HTTPS
_MIN_LONG_SUBDOMAIN_BYTES, _SHORT_SUBDOMAIN_WEIGHT, _MIN_DATA_QUERY_BYTES = 48, 0.125, 56.0
_MIN_NEW_NAME_INCREASE = 0.999  # of a name's recency; a name that was seen in the last hours is not new
_WRONG_TRANSACTION = 2  # dns.unsolicited, if the conversation has queries but none matches
_MAX_PENDING_QUERIES = 255


@compile_inline
def track_dns_message(
    tables: FlowTables,
    flow: StructuredRecord,
    detail: StructuredRecord,
    row: StructuredRecord,
    endpoints: Endpoints,
    now: float,
) -> None:
    """Write the domain columns on the first message with a new name, and the client columns on a suspect response."""
    if row.flow_multicast:
        return
    client = endpoints.destination if row.dns_flags_response else endpoints.source
    if row.dns_subdomain_len and row.dns_unsolicited != _WRONG_TRANSACTION:
        _count_subdomain(tables, detail, row, client, now)
    if not row.dns_flags_response:
        flow.pending_queries = min(flow.pending_queries + 1, _MAX_PENDING_QUERIES)
    elif row.dns_unsolicited == _WRONG_TRANSACTION:
        kind = CounterKind.DNS_MISMATCHES.value
        row.client_dns_mismatches = clip_count(add_count(tables, kind, client, 1.0, SHORT_DECAY_SECONDS, now))
    elif flow.pending_queries:
        # A query that was sent twice may have two different responses.
        flow.pending_queries -= 1
    elif row.dns_conflict:
        kind = CounterKind.DNS_CONFLICTS.value
        row.client_dns_conflicts = clip_count(add_count(tables, kind, client, 1.0, TEN_MINUTE_DECAY_SECONDS, now))


@compile_inline
def _count_subdomain(
    tables: FlowTables, detail: StructuredRecord, row: StructuredRecord, client: int, now: float
) -> None:
    kind, key = CounterKind.SUBDOMAIN_BYTES.value, hash_pair(client, detail.parent_hash)
    if add_member(tables, kind, hash_pair(client, detail.name_hash), HOUR_DECAY_SECONDS, now) < _MIN_NEW_NAME_INCREASE:
        return
    length = float(row.dns_subdomain_len)
    row.domain_new_bytes = clip_count(add_count(tables, kind, key, length, MEDIUM_DECAY_SECONDS, now))
    if int(row.dns_qry_type) not in _HOST_RECORD_TYPES:
        length = max(length, _MIN_DATA_QUERY_BYTES)
    elif length < _MIN_LONG_SUBDOMAIN_BYTES:
        length *= _SHORT_SUBDOMAIN_WEIGHT
    kind = CounterKind.HOURLY_SUBDOMAIN_BYTES.value
    row.domain_hourly_bytes = clip_count(add_count(tables, kind, key, length, HOUR_DECAY_SECONDS, now))
