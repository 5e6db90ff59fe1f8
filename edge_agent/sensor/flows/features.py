"""Computes each packet's context features from the recent activity of its flow, hosts and source MAC.

This module follows each flow's state, in which the client is the endpoint that sent the first packet, and calls the
modules that count evidence of one kind of attack. Counts are written only on the rows that they describe, such as a
flow's opening or a login attempt, so nearly every column is zero for replies and for established flows.
"""

from socket import IPPROTO_ICMP, IPPROTO_ICMPV6, IPPROTO_TCP

import numpy as np

from edge_agent.sensor.codes import FragmentPosition, SenderRole
from edge_agent.sensor.details import DETAILS_DTYPE, PacketDetails
from edge_agent.sensor.fields import CONTEXT_FEATURES, PACKET_FEATURES
from edge_agent.sensor.flows import dns, floods, logins, requests, roles, scans, shape, spoofing
from edge_agent.sensor.flows import tables as flow_tables
from edge_agent.sensor.flows.clock import advance_clock
from edge_agent.sensor.flows.endpoints import Endpoints, hash_endpoints, reverse_endpoints
from edge_agent.sensor.flows.tables import (
    ACTIVE,
    CLOSED,
    CONNECTED,
    NEW,
    SYN_RECEIVED,
    UNANSWERED,
    FlowTables,
    compute_decay_factor,
    hash_pair,
    round_count,
)
from edge_agent.sensor.hash_table import StructuredRecord, prefetch_entries
from edge_agent.sensor.protocols import (
    ARP_REPLY,
    MQTT_CONNACK,
    MQTT_CONNECT,
    MQTT_PUBLISH,
    TCP_ACK,
    TCP_FIN,
    TCP_RST,
    TCP_SYN,
)
from models.arrays import AnyArray, FloatArray
from models.kernels.decorators import compile_inline, compile_kernel
from wire.messages.packets import ETHER_TYPE_ARP, PACKET_DTYPE, PacketRecords

_COLUMNS = PACKET_FEATURES + CONTEXT_FEATURES
_FIRST_CONTEXT_COLUMN, _COLUMN_COUNT = len(PACKET_FEATURES), len(_COLUMNS)
_ROW_DTYPE = np.dtype([(feature.name.replace(".", "_"), "f4") for feature in _COLUMNS])
# PACKET_DTYPE with each address viewed as 64-bit words.
_PACKET_WORDS_DTYPE = np.dtype(
    [
        (name, "<i8", (PACKET_DTYPE[name].itemsize // 8,)) if PACKET_DTYPE[name].shape else (name, PACKET_DTYPE[name])
        for name in PACKET_DTYPE.names or ()
    ]
)

_ICMP_REQUESTS, _ICMPV6_REQUEST = (8, 13, 15, 17), 128
_ICMP_ECHO_REQUEST = 8
_LOGIN_PORTS = (21, 22, 23, 2222, 2323, 3389, 5900)
_UNSPECIFIED_IPV4 = 0xFFFF0000  # the second word of 0.0.0.0, mapped into IPv6

_UNANSWERED_TIMEOUT_SECONDS = 120.0  # after this idle time, an unanswered flow's next packet reopens it
_PREFETCH_DISTANCE = 6  # in packets
_MIN_REPORTED_RATE = 8  # packets per second; a lower rate is reported as 0


class FlowTracker:
    """Tracks one packet stream. Pass each packet once, in order; block boundaries do not affect the result."""

    def __init__(self) -> None:
        self._tables = FlowTables.create_empty()

    def compute_features(
        self, packets: PacketRecords, features: FloatArray, details: PacketDetails | None = None
    ) -> None:
        """Write the context columns of `features`, a C-contiguous float32 matrix with one row per packet."""
        expected_shape = (len(packets), len(_COLUMNS))
        if features.dtype != np.float32 or features.shape != expected_shape or packets.dtype != PACKET_DTYPE:
            raise ValueError(f"Expected PACKET_DTYPE records, and {len(_COLUMNS)} float32 columns for each.")
        if details is None:
            details = np.zeros(len(packets), DETAILS_DTYPE)
        if details.dtype != DETAILS_DTYPE or details.shape != packets.shape:
            raise ValueError(f"Expected {len(packets)} DETAILS_DTYPE records, one for each packet.")
        packet_words, rows = np.ascontiguousarray(packets).view(_PACKET_WORDS_DTYPE), features.view(_ROW_DTYPE)[:, 0]
        _compute_rows(self._tables, packet_words, np.ascontiguousarray(details), features, rows)


@compile_kernel
def _compute_rows(
    tables: FlowTables, packets: PacketRecords, details: PacketDetails, features: FloatArray, rows: AnyArray
) -> None:
    """`rows` is a structured view of `features`."""
    for index in range(len(packets)):
        for column in range(_FIRST_CONTEXT_COLUMN, _COLUMN_COUNT):
            features[index, column] = 0
        if index + _PREFETCH_DISTANCE < len(packets):
            _prefetch_packet_entries(tables, packets[index + _PREFETCH_DISTANCE])
        packet, detail, row = packets[index], details[index], rows[index]
        now = advance_clock(tables.clock[0], packet.time)
        # Senders with the unspecified address, as in DHCP or an ARP probe, are indistinguishable.
        if packet.source[0] == 0 and packet.source[1] in (0, _UNSPECIFIED_IPV4):
            continue
        endpoints = hash_endpoints(packet, packet.source_port, packet.destination_port)
        flow = flow_tables.lookup_flow(tables, endpoints.source_endpoint + endpoints.destination_endpoint, now)
        is_solicited = _track_flow(tables, flow, packet, row, endpoints, now)
        _track_evidence(tables, flow, packet, detail, row, endpoints, now)
        if packet.source_mac[0]:
            spoofing.track_mac(tables, packet, row, endpoints.source, is_solicited, now)
            spoofing.track_address_owner(tables, packet, detail, row, endpoints, is_solicited, now)


@compile_inline
def _prefetch_packet_entries(tables: FlowTables, packet: StructuredRecord) -> None:
    endpoints = hash_endpoints(packet, packet.source_port, packet.destination_port)
    prefetch_entries(tables.flows, endpoints.source_endpoint + endpoints.destination_endpoint)
    prefetch_entries(tables.hosts, endpoints.source)
    prefetch_entries(tables.pairs, hash_pair(endpoints.source, endpoints.destination))
    prefetch_entries(tables.services, hash_pair(endpoints.source, endpoints.destination_endpoint))


@compile_inline
def _track_evidence(
    tables: FlowTables,
    flow: StructuredRecord,
    packet: StructuredRecord,
    detail: StructuredRecord,
    row: StructuredRecord,
    endpoints: Endpoints,
    now: float,
) -> None:
    """Write the sender's role, the flow's shape, and the counts that are specific to one kind of attack."""
    ports = (int(packet.source_port), int(packet.destination_port))
    is_later_fragment = row.ip_fragment > FragmentPosition.FIRST.value
    if is_later_fragment and detail.fragment_destination_port:
        ports = (int(detail.fragment_source_port), int(detail.fragment_destination_port))
        endpoints = hash_endpoints(packet, ports[0], ports[1])
        flow = flow_tables.lookup_flow(tables, endpoints.source_endpoint + endpoints.destination_endpoint, now)
    if row.flow_opens:
        shape.reset_shape(flow)
    has_request = flow.state != NEW
    roles.track_roles(tables, flow, packet, detail, row, endpoints, ports, has_request, now)
    if not (row.flow_multicast or flow.is_answered or flow.is_discovery_reply):
        floods.track_reflection(tables, packet, detail, row, endpoints, ports, has_request, now)
    elif row.flow_opens and flow.is_answered and row.flow_role == SenderRole.SERVER.value:
        floods.retract_response(tables, endpoints.destination, now)
    if row.ip_fragment:
        floods.track_fragments(tables, row, endpoints.destination, now)
    if is_later_fragment:
        return
    if row.icmp_type == _ICMP_ECHO_REQUEST or row.icmpv6_type == _ICMPV6_REQUEST:
        floods.track_pings(tables, row, endpoints.destination, now)
    # From here on, the source of `to_server` is the client.
    is_client = row.flow_role == SenderRole.CLIENT.value
    to_server = endpoints if is_client else reverse_endpoints(endpoints)
    scans.track_probes(tables, flow, packet, detail, row, to_server, has_request, now)
    shape.track_shape(tables, flow, packet, detail, row, to_server, now)
    service_key = hash_pair(to_server.source, to_server.destination_endpoint)
    if row.service_logins:
        logins.write_login_successes(tables, row, service_key, now)
    # An ICMP error has the fields of the packet that it quotes.
    if detail.payload_length and packet.destination_port and not detail.is_retransmission:
        if row.app_login or flow.has_encrypted_login:
            logins.track_login(tables, flow, detail, row, to_server, now)
        if row.http_request_method or row.http_response_code or row.modbus_func_code:
            requests.track_request(tables, flow, detail, row, service_key, now)
        if row.dns_qry_name:
            dns.track_dns_message(tables, flow, detail, row, endpoints, now)
        if row.mqtt_msgtype == MQTT_PUBLISH and is_client:
            floods.track_publishes(tables, detail, row, service_key, now)


@compile_inline
def _track_flow(
    tables: FlowTables,
    flow: StructuredRecord,
    packet: StructuredRecord,
    row: StructuredRecord,
    endpoints: Endpoints,
    now: float,
) -> bool:
    """Update the state of `flow`, and return whether the packet responds to a request."""
    source_endpoint = endpoints.source_endpoint
    flags = int(row.tcp_flags)
    idle_seconds, flow.last_seen = now - flow.last_seen, now
    is_reply = _is_reply(packet, row, flags)
    if not is_reply and (
        flow.state == NEW
        or (flow.state == UNANSWERED and idle_seconds > _UNANSWERED_TIMEOUT_SECONDS)
        or (flow.state >= CONNECTED and (flags & TCP_SYN or packet.ether_type == ETHER_TYPE_ARP))
    ):
        flow.state, flow.initiator, flow.opened_at, flow.unanswered = UNANSWERED, source_endpoint, now, 0
        row.flow_opens = 1

    if flow.state == NEW:
        if packet.ether_type != ETHER_TYPE_ARP:
            _count_unsolicited_reply(tables, row, endpoints.destination, now)
        return False
    if flow.initiator != source_endpoint:
        is_solicited: bool = flow.state == UNANSWERED or idle_seconds < flow_tables.RATE_DECAY_SECONDS
        _track_server_packet(tables, flow, row, reverse_endpoints(endpoints), flags, now)
        return is_solicited
    _track_client_packet(tables, flow, packet, row, endpoints, flags, now)
    return False


@compile_inline
def _is_reply(packet: StructuredRecord, row: StructuredRecord, flags: int) -> bool:
    """Return whether the packet is of a type that cannot open a flow."""
    if packet.protocol == IPPROTO_ICMP:
        return int(row.icmp_type) not in _ICMP_REQUESTS
    if packet.protocol == IPPROTO_ICMPV6:
        return int(row.icmpv6_type) != _ICMPV6_REQUEST
    if flags:
        return flags & TCP_RST != 0 or flags & (TCP_SYN | TCP_ACK) == TCP_SYN | TCP_ACK
    return bool(row.arp_opcode == ARP_REPLY or row.dns_flags_response or row.ip_frag_offset)


@compile_inline
def _count_unsolicited_reply(tables: FlowTables, row: StructuredRecord, destination: int, now: float) -> None:
    """Count a reply that has no request, as in a reflection attack, for its destination only."""
    target = flow_tables.lookup_host(tables, destination, now)
    row.target_rate = _round_rate(target.rate)
    target.rate += 1


@compile_inline
def _track_server_packet(
    tables: FlowTables, flow: StructuredRecord, row: StructuredRecord, to_server: Endpoints, flags: int, now: float
) -> None:
    if flow.state == UNANSWERED:
        client = flow_tables.lookup_host(tables, to_server.source, now)
        client.recent_unanswered = _subtract_flow(client.recent_unanswered, flow, now, flow_tables.RATE_DECAY_SECONDS)
        if flags & TCP_RST:
            _release_half_open(tables, flow, to_server, now)
            flow.state = CLOSED
        else:
            client.unanswered_flows = _subtract_flow(
                client.unanswered_flows, flow, now, flow_tables.MEDIUM_DECAY_SECONDS
            )
            flow.state = SYN_RECEIVED
            if not flags & TCP_SYN:
                _release_half_open(tables, flow, to_server, now)
                flow.state = ACTIVE
    elif flags & (TCP_FIN | TCP_RST):
        _close_flow(tables, flow, to_server, now)

    if row.mqtt_msgtype == MQTT_CONNACK or row.http_response_code:
        service = flow_tables.lookup_service(tables, to_server.source, to_server.destination_endpoint, now)
        is_refused = row.mqtt_conack_val != 0 or int(row.http_response_code) in (401, 403)
        # A success cancels one refusal, since an authentication challenge that succeeds is not password guessing.
        service.refused = service.refused + 1 if is_refused else max(service.refused - 1, 0)


@compile_inline
def _track_client_packet(
    tables: FlowTables,
    flow: StructuredRecord,
    packet: StructuredRecord,
    row: StructuredRecord,
    to_server: Endpoints,
    flags: int,
    now: float,
) -> None:
    if not flags or row.tcp_len or flow.state < CONNECTED:
        row.flow_rate = _round_rate(flow.rate)
        flow.rate += 1
    if flow.state == SYN_RECEIVED and not flags & (TCP_SYN | TCP_RST):
        _release_half_open(tables, flow, to_server, now)
        flow.state, flow.opened_at = CONNECTED, now
        flow_tables.lookup_host(tables, to_server.source, now).has_connected = 1
        flow_tables.lookup_service(tables, to_server.source, to_server.destination_endpoint, now).held += 1
    if flags & (TCP_FIN | TCP_RST) and flow.state != UNANSWERED:
        _close_flow(tables, flow, to_server, now)

    if flow.state <= SYN_RECEIVED:
        service = _write_service_features(tables, packet, row, to_server, now)
        _write_attempt_features(tables, flow, service, row, to_server, now)
    elif row.mqtt_msgtype == MQTT_CONNECT or row.http_request_method:
        _write_service_features(tables, packet, row, to_server, now)


@compile_inline
def _write_service_features(
    tables: FlowTables, packet: StructuredRecord, row: StructuredRecord, to_server: Endpoints, now: float
) -> StructuredRecord:
    service = flow_tables.lookup_service(tables, to_server.source, to_server.destination_endpoint, now)
    row.service_connections = round_count(service.connections)
    row.service_rate = _round_rate(service.rate)
    row.service_held = round_count(service.held)
    row.service_refused = round_count(service.refused)
    if packet.protocol == IPPROTO_TCP and packet.destination_port in _LOGIN_PORTS:
        row.service_logins = row.service_connections
    service.rate += 1
    return service


@compile_inline
def _write_attempt_features(
    tables: FlowTables,
    flow: StructuredRecord,
    service: StructuredRecord,
    row: StructuredRecord,
    to_server: Endpoints,
    now: float,
) -> None:
    """Write the features of a client packet in a flow that is not established, and update the counters."""
    client = flow_tables.lookup_host(tables, to_server.source, now)
    pair = flow_tables.lookup_pair(tables, to_server.source, to_server.destination, now)
    target = flow_tables.lookup_host(tables, to_server.destination, now)
    flow_tables.extend_expiry(client, flow)
    flow_tables.extend_expiry(client, pair)
    flow_tables.extend_expiry(client, service)
    # A distinct count is the sum of its members' recency, so a subtraction excludes the current member.
    row.flow_unanswered = round_count(flow.unanswered)
    row.source_stranger = 1 - client.has_connected
    row.source_peers = round_count(client.peers - pair.recency)
    row.source_failures = round_count(client.unanswered_flows - client.recent_unanswered)
    row.pair_ports = round_count(pair.ports - service.recency)
    row.target_rate = _round_rate(target.rate)
    row.target_sources = round_count(target.sources - pair.recency)
    row.target_half_open = round_count(target.half_open)
    flow.unanswered += 1
    target.rate += 1
    if row.flow_opens:
        client.peers += 1 - pair.recency
        target.sources += 1 - pair.recency
        pair.ports += 1 - service.recency
        pair.recency = service.recency = 1
        service.connections += 1
        # A multicast packet expects no response, unless it is ARP.
        if row.arp_opcode or not row.eth_dst_ig:
            client.unanswered_flows += 1
            client.recent_unanswered += 1
            target.half_open += 1


@compile_inline
def _subtract_flow(count: float, flow: StructuredRecord, now: float, decay_seconds: float) -> float:
    """Return `count` minus the decayed remainder of the 1 that `flow` added to it at `opened_at`."""
    return max(count - compute_decay_factor(now - flow.opened_at, decay_seconds), 0)


@compile_inline
def _release_half_open(tables: FlowTables, flow: StructuredRecord, to_server: Endpoints, now: float) -> None:
    target = flow_tables.lookup_host(tables, to_server.destination, now)
    target.half_open = _subtract_flow(target.half_open, flow, now, flow_tables.SHORT_DECAY_SECONDS)


@compile_inline
def _close_flow(tables: FlowTables, flow: StructuredRecord, to_server: Endpoints, now: float) -> None:
    if flow.state == SYN_RECEIVED:
        _release_half_open(tables, flow, to_server, now)
    elif flow.state == CONNECTED:
        service = flow_tables.lookup_service(tables, to_server.source, to_server.destination_endpoint, now)
        service.held = _subtract_flow(service.held, flow, now, flow_tables.LONG_DECAY_SECONDS)
    flow.state = CLOSED


@compile_inline
def _round_rate(rate: float) -> float:
    return round_count(rate) if rate >= _MIN_REPORTED_RATE else 0.0
