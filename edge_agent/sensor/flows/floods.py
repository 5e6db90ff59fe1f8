"""Counts evidence of floods that need not have a high packet rate: reflection, fragments and MQTT messages."""

from socket import IPPROTO_ICMP, IPPROTO_TCP, IPPROTO_UDP

from edge_agent.sensor.codes import FragmentPosition, SenderRole
from edge_agent.sensor.flows.endpoints import Endpoints
from edge_agent.sensor.flows.roles import AMPLIFIER_PORTS
from edge_agent.sensor.flows.tables import (
    RATE_DECAY_SECONDS,
    SHORT_DECAY_SECONDS,
    CounterKind,
    FlowTables,
    add_count,
    clip_count,
    count_distinct,
    lookup_host,
)
from edge_agent.sensor.hash_table import StructuredRecord
from models.kernels.decorators import compile_inline

_QUIC_PORT = 443  # a one-way view of web browsing has many such servers
_MIN_AMPLIFIED_BYTES = 200  # most ordinary DNS and NTP responses are smaller
_MAX_MIDDLE_FRAGMENTS = 44  # of a 64 KiB datagram on Ethernet
_MQTT_HEADER_BYTES = 2
_MIN_REPORTED_PUBLISHES, _PUBLISH_DECAY_SECONDS = 80, 3.0


@compile_inline
def track_reflection(
    tables: FlowTables,
    packet: StructuredRecord,
    detail: StructuredRecord,
    row: StructuredRecord,
    endpoints: Endpoints,
    ports: tuple[int, int],
    has_request: bool,
    now: float,
) -> None:
    """Count a packet of an unanswered flow if it resembles a response, since no request for it was captured."""
    source_port, destination_port = ports
    is_amplifier, is_large = False, detail.payload_length >= _MIN_AMPLIFIED_BYTES
    if packet.protocol == IPPROTO_UDP:
        # The responses of an unknown service are recognized by their common source port.
        target = lookup_host(tables, endpoints.destination, now)
        is_repeated_port = target.last_source_port == source_port != destination_port
        target.last_source_port = source_port
        is_server = row.flow_role == SenderRole.SERVER.value
        is_amplifier = source_port in AMPLIFIER_PORTS and (is_server or source_port != destination_port)
        is_response = source_port != _QUIC_PORT and (is_server or is_amplifier or (is_repeated_port and is_large))
    else:
        is_response = not has_request and packet.protocol in (IPPROTO_TCP, IPPROTO_ICMP)
    if not is_response:
        return
    key, kind = endpoints.destination, CounterKind.REFLECTORS.value
    row.target_reflectors = clip_count(
        count_distinct(tables, kind, key, endpoints.source, SHORT_DECAY_SECONDS, now) - 1
    )
    kind = CounterKind.REFLECTED_PACKETS.value
    row.target_reflected = clip_count(add_count(tables, kind, key, 1.0, SHORT_DECAY_SECONDS, now) - 1)
    if is_amplifier and is_large:
        kind, kilobytes = CounterKind.REFLECTED_KILOBYTES.value, detail.payload_length / 1000
        row.target_reflected_kb = clip_count(add_count(tables, kind, key, kilobytes, SHORT_DECAY_SECONDS, now))


@compile_inline
def retract_response(tables: FlowTables, target: int, now: float) -> None:
    """Subtract a SYN-ACK whose connection continued, so that the SYN was sent but not captured."""
    add_count(tables, CounterKind.REFLECTED_PACKETS.value, target, -1.0, SHORT_DECAY_SECONDS, now)


@compile_inline
def track_fragments(tables: FlowTables, row: StructuredRecord, target: int, now: float) -> None:
    """Write the number of fragments to `target` that cannot be part of a complete datagram, in any order."""
    is_first = 1.0 if row.ip_fragment == FragmentPosition.FIRST.value else 0.0
    is_last = 1.0 if row.ip_fragment == FragmentPosition.LAST.value else 0.0
    is_middle = 1.0 - is_first - is_last
    first_count = add_count(tables, CounterKind.FIRST_FRAGMENTS.value, target, is_first, SHORT_DECAY_SECONDS, now)
    middle_count = add_count(tables, CounterKind.MIDDLE_FRAGMENTS.value, target, is_middle, SHORT_DECAY_SECONDS, now)
    last_count = add_count(tables, CounterKind.LAST_FRAGMENTS.value, target, is_last, SHORT_DECAY_SECONDS, now)
    excess_middle_count = max(middle_count - _MAX_MIDDLE_FRAGMENTS * min(first_count, last_count), 0.0)
    row.target_fragments = clip_count(abs(first_count - last_count) + excess_middle_count - 1)


@compile_inline
def track_pings(tables: FlowTables, row: StructuredRecord, target: int, now: float) -> None:
    """Count an echo request. Unlike target.rate, this includes those that the target answers."""
    row.target_pings = clip_count(add_count(tables, CounterKind.PINGS.value, target, 1.0, RATE_DECAY_SECONDS, now) - 1)


@compile_inline
def track_publishes(
    tables: FlowTables, detail: StructuredRecord, row: StructuredRecord, service_key: int, now: float
) -> None:
    """Count a client's PUBLISH messages. A segment's messages are assumed to be as long as its first."""
    message_count = max(detail.payload_length // (max(row.mqtt_len, 0.0) + _MQTT_HEADER_BYTES), 1.0)
    count = add_count(tables, CounterKind.PUBLISHES.value, service_key, message_count, _PUBLISH_DECAY_SECONDS, now)
    if count >= _MIN_REPORTED_PUBLISHES:
        row.service_publishes = clip_count(count)
