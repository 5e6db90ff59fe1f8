"""Counts a client's probes that have not succeeded, over an hour.

A probe counts as soon as it is sent, and is subtracted when it is answered. A burst therefore shows before any
timeout, and also if the timestamps do not advance.
"""

from socket import IPPROTO_ICMP, IPPROTO_ICMPV6, IPPROTO_TCP, IPPROTO_UDP

from edge_agent.sensor.codes import SenderRole
from edge_agent.sensor.flows.endpoints import Endpoints, hash_endpoint
from edge_agent.sensor.flows.roles import MIN_EPHEMERAL_PORT, MIN_REGISTERED_PORT
from edge_agent.sensor.flows.tables import (
    HOUR_DECAY_SECONDS,
    MEDIUM_DECAY_SECONDS,
    CounterKind,
    FlowTables,
    add_count,
    clip_count,
    count_distinct,
    hash_pair,
    lookup_host,
    lookup_service,
)
from edge_agent.sensor.hash_table import StructuredRecord
from edge_agent.sensor.protocols import TCP_RST, TCP_SYN
from models.kernels.decorators import compile_inline

_ICMP_UNREACHABLE, _PROTOCOL_UNREACHABLE, _PORT_UNREACHABLE = 3, 2, 3
_UDP_HEADER_BYTES = 8
_NETWORK_MASK = (1 << 56) - 1  # of an address's second little-endian word: all but the last byte
# Without a SYN, a packet to an ephemeral port may be a server's, in a connection that began before the capture.
_EPHEMERAL_PORT_WEIGHT = 0.25
_MIN_NETWORK_HOSTS = 0.5  # a network counts while its decayed count of failed hosts is above this


@compile_inline
def _get_port_weight(protocol: int, port: int, has_syn: bool, has_payload: bool) -> float:
    """Return the amount that a failed probe adds to scan.ports. UDP with a payload may be a one-way stream."""
    if protocol == IPPROTO_TCP:
        return 1.0 if has_syn or port < MIN_EPHEMERAL_PORT else _EPHEMERAL_PORT_WEIGHT
    return 0.0 if protocol == IPPROTO_UDP and has_payload and port >= MIN_REGISTERED_PORT else 1.0


@compile_inline
def _add_failed_ports(tables: FlowTables, to_server: Endpoints, amount: float, now: float) -> float:
    key = hash_pair(to_server.source, to_server.destination)
    return add_count(tables, CounterKind.FAILED_PORTS.value, key, amount, HOUR_DECAY_SECONDS, now)


@compile_inline
def track_probes(
    tables: FlowTables,
    flow: StructuredRecord,
    packet: StructuredRecord,
    detail: StructuredRecord,
    row: StructuredRecord,
    to_server: Endpoints,
    has_request: bool,
    now: float,
) -> None:
    """Write the scan columns of a probe, or of a refusal whose probe was not captured."""
    is_client, is_tcp = row.flow_role == SenderRole.CLIENT.value, packet.protocol == IPPROTO_TCP
    if row.tcp_probe and is_tcp:
        key = hash_pair(to_server.source + to_server.destination, 0)
        kind, member = CounterKind.PROBE_KINDS.value, int(row.tcp_probe)
        row.scan_probe_kinds = clip_count(count_distinct(tables, kind, key, member, MEDIUM_DECAY_SECONDS, now))
    if not has_request:
        # A reset after a SYN-ACK ends a connection whose client's packets were not captured.
        if not (is_client or flow.has_syn):
            _track_refusal(tables, packet, detail, row, to_server, now)
        return
    # A TCP payload without a SYN belongs to a connection that began before the capture.
    is_mid_flow = is_tcp and row.tcp_len > 0 and not int(row.tcp_flags) & TCP_SYN
    is_probe = row.flow_opens and is_client and not (is_mid_flow or row.flow_multicast or row.arp_gratuitous)
    if is_probe:
        # Ignore a host's first flow, so that a flood from spoofed sources creates no counters.
        client = lookup_host(tables, to_server.source, now)
        is_probe, client.has_opened = client.has_opened != 0, 1
    if is_probe or (flow.is_probe and (flow.is_answered or is_mid_flow)):
        _update_failures(tables, flow, packet, row, to_server, bool(is_probe), now)


@compile_inline
def _update_failures(
    tables: FlowTables,
    flow: StructuredRecord,
    packet: StructuredRecord,
    row: StructuredRecord,
    to_server: Endpoints,
    is_probe: bool,
    now: float,
) -> None:
    """Count the flow's service as failed if `is_probe`, or else as one that has answered."""
    service = lookup_service(tables, to_server.source, to_server.destination_endpoint, now)
    flow.is_probe = is_probe and not service.has_answered
    if service.has_answered:
        return
    failure = 1.0 if is_probe else 0.0
    change, service.failure, service.has_answered = failure - service.failure, failure, not is_probe
    port = int(row.flow_server_port)
    has_payload = flow.payload_bytes[0] > 0 or row.udp_length > _UDP_HEADER_BYTES
    weight = _get_port_weight(packet.protocol, port, flow.has_syn != 0 or row.tcp_probe != 0, has_payload)
    port_count = _add_failed_ports(tables, to_server, weight * change, now)

    server = packet.destination if row.flow_role == SenderRole.CLIENT.value else packet.source
    port_key = hash_endpoint(to_server.source, packet.ether_type, packet.protocol, port)
    network_key = hash_pair(hash_pair(port_key, server[0]), server[1] & _NETWORK_MASK)
    host_count = add_count(tables, CounterKind.FAILED_HOSTS.value, network_key, change, HOUR_DECAY_SECONDS, now)
    network_change = float(int(host_count > _MIN_NETWORK_HOSTS) - int(host_count - change > _MIN_NETWORK_HOSTS))
    kind = CounterKind.FAILED_NETWORKS.value
    network_count = add_count(tables, kind, port_key, network_change, HOUR_DECAY_SECONDS, now)
    if is_probe:
        row.scan_ports = clip_count(port_count - weight) if weight else 0.0
        row.scan_hosts, row.scan_networks = clip_count(host_count - 1), clip_count(network_count - 1)


@compile_inline
def _track_refusal(
    tables: FlowTables,
    packet: StructuredRecord,
    detail: StructuredRecord,
    row: StructuredRecord,
    to_server: Endpoints,
    now: float,
) -> None:
    """Count a reset or an ICMP error, unless its probe was counted."""
    protocol, port = int(packet.protocol), int(packet.source_port)
    if protocol == IPPROTO_ICMP and row.icmp_type == _ICMP_UNREACHABLE:
        protocol, port = int(detail.quoted_protocol), int(detail.quoted_port)
        # A late response to a closed client port also causes a port-unreachable error.
        is_closed_port = row.icmp_code == _PORT_UNREACHABLE and port < MIN_REGISTERED_PORT
        if not (is_closed_port or row.icmp_code == _PROTOCOL_UNREACHABLE) or protocol in (IPPROTO_ICMP, IPPROTO_ICMPV6):
            return
    elif protocol != IPPROTO_TCP or not int(row.tcp_flags) & TCP_RST or port >= MIN_EPHEMERAL_PORT:
        return
    endpoint = hash_endpoint(to_server.destination, packet.ether_type, protocol, port)
    service = lookup_service(tables, to_server.source, endpoint, now)
    if not (service.failure or service.has_answered or service.session_count):
        service.failure = 1
        row.scan_ports = clip_count(_add_failed_ports(tables, to_server, 1.0, now) - 1)
