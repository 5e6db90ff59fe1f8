"""Decides which end of a flow is the server, also if the capture is one-way or starts mid-flow."""

from socket import IPPROTO_TCP, IPPROTO_UDP

from edge_agent.sensor.codes import SenderRole
from edge_agent.sensor.flows.endpoints import Endpoints
from edge_agent.sensor.flows.tables import SHORT_DECAY_SECONDS, CounterKind, FlowTables, add_member, get_recency
from edge_agent.sensor.hash_table import StructuredRecord
from edge_agent.sensor.protocols import TCP_ACK, TCP_RST, TCP_SYN
from models.kernels.decorators import compile_inline

MIN_REGISTERED_PORT, MIN_EPHEMERAL_PORT = 1024, 32768
# UDP services whose responses are much larger than the requests, so that reflection attacks use them.
AMPLIFIER_PORTS = (
    *(17, 19, 53, 69, 111, 123, 137, 161, 177, 389, 427, 500, 520, 623, 1194, 1434, 1900, 3283, 3389, 3702, 4500),
    *(5093, 5351, 5353, 5683, 10001, 11211, 27015, 32414, 37810, 47808),
)

# Address words are little-endian, so an address's first byte is the lowest.
_IPV4_MAPPED_PREFIX, _IPV4_MULTICAST_NIBBLE, _IPV6_MULTICAST_BYTE = 0xFFFF0000, 0xE, 0xFF
_MIN_DISCOVERY_RECENCY = 0.2  # 16 seconds after the request


@compile_inline
def _is_multicast(packet: StructuredRecord, row: StructuredRecord) -> bool:
    """Return whether an IP packet has a broadcast or multicast destination. Some link types have no MAC address."""
    if row.arp_opcode:
        return False
    first_word, second_word = packet.destination[0], packet.destination[1]
    if first_word == 0 and second_word & 0xFFFFFFFF == _IPV4_MAPPED_PREFIX:
        return bool(row.eth_dst_ig or second_word >> 36 & 0xF == _IPV4_MULTICAST_NIBBLE or second_word >> 32 == -1)
    return bool(row.eth_dst_ig or first_word & 0xFF == _IPV6_MULTICAST_BYTE)


@compile_inline
def _is_server_port(protocol: int, port: int, peer_port: int) -> bool:
    """Return whether `port` is more likely than `peer_port` to be the server's."""
    if protocol == IPPROTO_TCP:
        return port < peer_port
    if peer_port < MIN_REGISTERED_PORT or port == peer_port:
        return False
    return port < MIN_REGISTERED_PORT or (port in AMPLIFIER_PORTS and peer_port not in AMPLIFIER_PORTS)


@compile_inline
def track_roles(
    tables: FlowTables,
    flow: StructuredRecord,
    packet: StructuredRecord,
    detail: StructuredRecord,
    row: StructuredRecord,
    endpoints: Endpoints,
    ports: tuple[int, int],
    has_request: bool,
    now: float,
) -> None:
    """Write flow.role, flow.server_port, flow.answered and flow.multicast.

    `has_request` is false if the flow has had only packets that cannot open one, such as resets.
    """
    source_port, destination_port = ports
    flags = int(row.tcp_flags) if packet.protocol == IPPROTO_TCP else 0
    sender_side = 1 if endpoints.source_endpoint <= endpoints.destination_endpoint else 2
    is_multicast = _is_multicast(packet, row)
    is_udp, kind = packet.protocol == IPPROTO_UDP, CounterKind.DISCOVERY_REQUEST.value
    if is_udp and is_multicast:
        add_member(tables, kind, endpoints.source_endpoint, SHORT_DECAY_SECONDS, now)
    if row.flow_opens:
        flow.is_answered = flow.is_probe = 0
        if is_udp and not is_multicast and source_port != destination_port:
            recency = get_recency(tables, kind, endpoints.destination_endpoint, SHORT_DECAY_SECONDS, now)
            flow.is_discovery_reply = recency > _MIN_DISCOVERY_RECENCY

    if flags & TCP_SYN:
        flow.has_syn, flow.client_side = 1, 3 - sender_side if flags & TCP_ACK else sender_side
    elif row.tcp_probe and row.flow_opens:
        flow.client_side = sender_side
    elif detail.sender_role and not flow.has_syn and not flow.is_discovery_reply:
        flow.client_side = sender_side if detail.sender_role == SenderRole.CLIENT.value else 3 - sender_side
    elif not flow.client_side or (row.flow_opens and not destination_port):
        if packet.protocol == IPPROTO_TCP or (is_udp and has_request and detail.payload_length):
            is_server = _is_server_port(packet.protocol, source_port, destination_port)
        else:
            is_server = not has_request
        flow.client_side = 3 - sender_side if is_server or flow.is_discovery_reply else sender_side

    is_client = flow.client_side == sender_side
    # A packet in the opposite direction to the first is an answer. In a one-way view, so is the ACK after a SYN.
    continues_handshake = flow.has_syn and flags & (TCP_SYN | TCP_ACK) == TCP_ACK
    if has_request and not flags & TCP_RST and (flow.initiator != endpoints.source_endpoint or continues_handshake):
        flow.is_answered = 1
    row.flow_role = SenderRole.CLIENT.value if is_client else SenderRole.SERVER.value
    row.flow_server_port = destination_port if is_client else source_port
    row.flow_answered, row.flow_multicast = flow.is_answered, is_multicast
