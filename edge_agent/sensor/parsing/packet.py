"""Parses frames into rows of packet fields, one protocol layer at a time."""

from socket import IPPROTO_GRE, IPPROTO_ICMP, IPPROTO_ICMPV6, IPPROTO_TCP, IPPROTO_UDP
from typing import NamedTuple

import numpy as np

from edge_agent.sensor.capture.frames import ByteArray
from edge_agent.sensor.codes import FragmentPosition, RejectReason
from edge_agent.sensor.details import PacketDetails
from edge_agent.sensor.hash_table import StructuredRecord
from edge_agent.sensor.parsing import application, network, text_spans, transport, tunnels
from edge_agent.sensor.parsing.application import Payload
from edge_agent.sensor.parsing.byte_readers import hash_bytes, mix_hash, read_u16, read_u32
from edge_agent.sensor.parsing.columns import COLUMNS, PACKET_FIELD_COUNT, FieldRow
from edge_agent.sensor.parsing.conversations import find_or_insert_conversation
from edge_agent.sensor.parsing.identification import get_sender_role
from edge_agent.sensor.parsing.link import ETHERTYPE_IPV4, ETHERTYPE_IPV6, parse_arp, parse_link_header, store_address
from edge_agent.sensor.parsing.neighbor_discovery import parse_neighbor_discovery
from edge_agent.sensor.parsing.network import NO_OFFSET, DatagramLayout
from edge_agent.sensor.parsing.state import ParserState
from edge_agent.sensor.parsing.tcp_probes import classify_tcp_probe
from edge_agent.sensor.protocols import IPV4_ADDRESS_BYTES, IPV6_ADDRESS_BYTES
from models.arrays import AnyArray, CountArray, FloatArray
from models.kernels.decorators import compile_inline, compile_kernel
from models.schema import encode_text
from wire.messages.packets import ETHER_TYPE_ARP, PacketRecords

# Text codes for dns.qry.name.len and mqtt.conack.flags, which are bytes with the feature kind "text".
_BYTE_CODES = np.array([encode_text(str(number)) for number in range(256)], np.float32)


class FrameOutputs(NamedTuple):
    row: FieldRow
    dns_name: ByteArray
    packet: StructuredRecord
    details: StructuredRecord
    message: StructuredRecord


@compile_inline
def _parse_tcp(
    data: ByteArray,
    offset: int,
    end: int,
    payload_end: int,
    key: int,
    direction: int,
    state: ParserState,
    outputs: FrameOutputs,
) -> bool:
    """Parse a segment, and return whether its payload needs content analysis."""
    row, dns_name, packet, details, message = outputs
    header_length = transport.parse_tcp_header(data, offset, end, row)
    payload_offset = offset + header_length
    if not header_length or payload_offset > payload_end:
        details["reject_reason"] = RejectReason.MALFORMED_TCP_HEADER.value
        return False
    row[COLUMNS.tcp_len] = details["payload_length"] = payload_length = payload_end - payload_offset
    row[COLUMNS.tcp_probe] = classify_tcp_probe(data, offset, end, header_length)
    connection = state.tcp[transport.track_tcp_connection(data, offset, state.tcp, key, direction, packet["time"], row)]
    session, seq = connection["session"], read_u32(data, offset + transport.TCP_SEQUENCE)
    is_repeated = payload_length > 0 and transport.is_repeated_segment(connection, direction, seq, payload_length)
    needs_analysis, details["is_retransmission"] = False, is_repeated
    if transport.advance_sequence(data, offset, payload_length, connection, direction) and payload_offset < end:
        ports = read_u16(data, offset), read_u16(data, offset + transport.DESTINATION_PORT)
        payload = Payload(payload_offset, end, payload_length, key, direction, ports, True)
        if not is_repeated:
            application.identify_session(data, payload, session, row)
        application.parse_tcp_payload(data, payload, seq, connection, state, row, dns_name, message)
        if not is_repeated:
            needs_analysis = application.describe_payload(data, payload, session, state, row, details, message)
    row[COLUMNS.app_protocol] = session["protocol"] if payload_length else 0
    details["sender_role"] = get_sender_role(session, direction)
    return needs_analysis


@compile_inline
def _parse_udp(
    data: ByteArray,
    offset: int,
    end: int,
    key: int,
    direction: int,
    is_quoted: bool,
    state: ParserState,
    outputs: FrameOutputs,
) -> bool:
    """Parse a datagram, and return whether its payload needs content analysis."""
    row, dns_name, packet, details, message = outputs
    payload_offset = offset + transport.UDP_HEADER_BYTES
    row[COLUMNS.udp_length] = length = read_u16(data, offset + transport.UDP_LENGTH) if payload_offset <= end else 0
    if length < transport.UDP_HEADER_BYTES:
        details["reject_reason"] = 0 if is_quoted else RejectReason.MALFORMED_UDP_HEADER.value
        return False
    index = transport.track_udp_stream(state.udp, key, packet["time"], is_quoted, state.counters, row)
    session, ports = (
        state.udp[index]["session"],
        (read_u16(data, offset), read_u16(data, offset + transport.DESTINATION_PORT)),
    )
    end, payload_length = min(end, offset + length), length - transport.UDP_HEADER_BYTES
    payload = Payload(payload_offset, end, payload_length, key, direction, ports, False)
    if not is_quoted:
        details["payload_length"] = payload_length
    if payload_offset >= end:
        return False
    if not is_quoted:
        application.identify_session(data, payload, session, row)
    application.parse_udp_payload(
        data, payload, session, packet["time"], is_quoted, state, row, dns_name, details, message
    )
    if is_quoted:
        return False
    needs_analysis = application.describe_payload(data, payload, session, state, row, details, message)
    row[COLUMNS.app_protocol], details["sender_role"] = session["protocol"], get_sender_role(session, direction)
    return needs_analysis


@compile_inline
def _track_fragment(
    data: ByteArray, layout: DatagramLayout, end: int, address_length: int, table: AnyArray, outputs: FrameOutputs
) -> None:
    """Record the ports of a first fragment, or copy them to the details of a later one."""
    addresses_hash = hash_bytes(data, layout.addresses_offset, layout.addresses_offset + 2 * address_length)
    index, is_new = find_or_insert_conversation(table, mix_hash(addresses_hash, layout.fragment_id))
    entry, details, offset = table[index], outputs.details, layout.payload_offset
    if layout.fragment == FragmentPosition.FIRST.value:
        has_ports = layout.protocol in (IPPROTO_TCP, IPPROTO_UDP) and offset + transport.PORTS_BYTES <= end
        entry["source_port"] = read_u16(data, offset) if has_ports else 0
        entry["destination_port"] = read_u16(data, offset + transport.DESTINATION_PORT) if has_ports else 0
        entry["eviction_priority"] = outputs.packet["time"]
    elif is_new:
        entry["key"] = entry["eviction_priority"] = 0
        details["reject_reason"] = RejectReason.MISSING_FIRST_FRAGMENT.value
    else:
        details["fragment_source_port"] = entry["source_port"]
        details["fragment_destination_port"] = entry["destination_port"]


@compile_inline
def _parse_ip_header(
    data: ByteArray, offset: int, end: int, wire_end: int, ether_type: int, row: FieldRow, is_quoted: bool
) -> DatagramLayout:
    if ether_type == ETHERTYPE_IPV4:
        return network.parse_ipv4(data, offset, end, wire_end, row, is_quoted)
    return network.parse_ipv6(data, offset, end, wire_end, row, is_quoted)


@compile_inline
def _parse_icmp(data: ByteArray, offset: int, end: int, protocol: int, outputs: FrameOutputs) -> bool:
    """Parse an IP payload that is neither TCP nor UDP, and return whether it is an error that quotes a packet."""
    row, details = outputs.row, outputs.details
    if protocol not in (IPPROTO_ICMP, IPPROTO_ICMPV6):
        details["reject_reason"] = details["reject_reason"] or RejectReason.UNSUPPORTED_IP_PROTOCOL.value
        return False
    if offset + network.ICMP_HEADER_BYTES > end:
        details["reject_reason"] = RejectReason.TRUNCATED_ICMP_HEADER.value
    if protocol == IPPROTO_ICMP:
        return network.parse_icmp(data, offset, end, row)
    if offset < end:
        parse_neighbor_discovery(data, offset, end, row, details)
    return network.parse_icmpv6(data, offset, end, row)


@compile_inline
def _parse_datagram(
    data: ByteArray, layout: DatagramLayout, end: int, state: ParserState, outputs: FrameOutputs
) -> bool:
    """Parse an IP payload and, if it is an ICMP error, the datagram that it quotes.

    Return whether the payload needs content analysis.
    """
    row, packet, details = outputs.row, outputs.packet, outputs.details
    address_length = IPV4_ADDRESS_BYTES if packet["ether_type"] == ETHERTYPE_IPV4 else IPV6_ADDRESS_BYTES
    if layout.addresses_offset != NO_OFFSET:
        packet["protocol"], row[COLUMNS.ip_fragment] = layout.protocol, layout.fragment
        store_address(data, layout.addresses_offset, address_length, packet["source"])
        store_address(data, layout.addresses_offset + address_length, address_length, packet["destination"])
    if layout.payload_offset == NO_OFFSET:
        details["reject_reason"] = RejectReason.MALFORMED_IP_HEADER.value
        return False
    details["payload_length"] = max(layout.payload_end - layout.payload_offset, 0)
    if layout.fragment:
        _track_fragment(data, layout, min(end, layout.payload_end), address_length, state.fragments, outputs)
    for depth in range(2):
        is_quoted = depth > 0
        protocol, addresses_offset, offset, payload_end, fragment, _ = layout
        if offset == NO_OFFSET or fragment > FragmentPosition.FIRST.value:
            break
        end = min(end, payload_end)
        if protocol not in (IPPROTO_TCP, IPPROTO_UDP):
            if is_quoted or not _parse_icmp(data, offset, end, protocol, outputs):
                break
            offset += network.ICMP_HEADER_BYTES
            layout = _parse_ip_header(data, offset, end, payload_end, packet["ether_type"], row, True)
            details["quoted_protocol"] = layout.protocol
            continue
        if offset + transport.PORTS_BYTES > end:
            reason = RejectReason.MALFORMED_TCP_HEADER if protocol == IPPROTO_TCP else RejectReason.MALFORMED_UDP_HEADER
            details["reject_reason"] = 0 if is_quoted else reason.value
            break
        destination_port = read_u16(data, offset + transport.DESTINATION_PORT)
        if is_quoted:
            details["quoted_port"] = destination_port
        else:
            packet["source_port"], packet["destination_port"] = read_u16(data, offset), destination_port
        key, direction = transport.compute_conversation_key(data, addresses_offset, address_length, offset)
        if protocol == IPPROTO_UDP:
            return _parse_udp(data, offset, end, key, direction, is_quoted, state, outputs)
        if not is_quoted:
            return _parse_tcp(data, offset, end, payload_end, key, direction, state, outputs)
        if not transport.parse_tcp_header(data, offset, end, row) and offset + transport.TCP_ACK_NUMBER <= end:
            row[COLUMNS.tcp_seq] = read_u32(data, offset + transport.TCP_SEQUENCE)
    return False


@compile_inline
def _parse_frame(
    data: ByteArray, offset: int, end: int, wire_length: int, link_type: int, state: ParserState, outputs: FrameOutputs
) -> bool:
    """Parse the innermost packet of a frame, and return whether its payload needs content analysis."""
    row, packet, details = outputs.row, outputs.packet, outputs.details
    wire_end, depth = max(end, offset + wire_length), 0
    while True:
        for column in range(PACKET_FIELD_COUNT):
            row[column] = 0
        row[COLUMNS.frame_len] = wire_length
        ether_type, offset = parse_link_header(data, offset, end, link_type, row, packet, details)
        packet["ether_type"] = ether_type
        if ether_type not in (ETHERTYPE_IPV4, ETHERTYPE_IPV6):
            if ether_type != ETHER_TYPE_ARP:
                details["reject_reason"] = details["reject_reason"] or RejectReason.UNSUPPORTED_ETHER_TYPE.value
            elif not parse_arp(data, offset, end, row, packet):
                details["reject_reason"] = RejectReason.MALFORMED_ARP.value
            return False
        layout = _parse_ip_header(data, offset, end, wire_end, ether_type, row, False)
        has_header = layout.payload_offset != NO_OFFSET and layout.fragment <= FragmentPosition.FIRST.value
        if not has_header or layout.protocol not in (IPPROTO_UDP, IPPROTO_GRE):
            break
        end, wire_end = min(end, layout.payload_end), layout.payload_end
        link_type, offset = tunnels.find_inner_frame(data, layout.payload_offset, end, layout.protocol)
        if link_type == tunnels.MALFORMED_TUNNEL:
            details["reject_reason"] = RejectReason.MALFORMED_TUNNEL_HEADER.value
        elif link_type != tunnels.NO_TUNNEL and depth == tunnels.MAX_TUNNEL_DEPTH:
            details["reject_reason"] = RejectReason.TUNNEL_DEPTH_EXCEEDED.value
        if details["reject_reason"] or link_type == tunnels.NO_TUNNEL:
            break
        depth += 1
        # The outer MAC is that of the tunnel's endpoint, and says nothing about the inner sender.
        details["link_mac"] = 0
        for index in range(len(packet["source_mac"])):
            packet["source_mac"][index] = 0
    return _parse_datagram(data, layout, end, state, outputs)


@compile_kernel
def parse_frames(
    data: ByteArray,
    offsets: CountArray,
    captured_lengths: CountArray,
    wire_lengths: CountArray,
    timestamps_ns: CountArray,
    link_types: CountArray,
    state: ParserState,
    features: FloatArray,
    packets: PacketRecords,
    details: PacketDetails,
    messages: AnyArray,
    span_records: AnyArray,
    exact_values: FieldRow,
    dns_names: ByteArray,
) -> tuple[int, int]:
    """Fill the packet columns of `features`, and the zero-initialized `packets` and `details`.

    Return the numbers of `messages` and of `span_records` that were written.
    `exact_values` and `dns_names` have one row per frame, or one scratch row if the caller does not need them.
    """
    message_count = span_count = 0
    for frame_index in range(len(offsets)):
        exact_index = min(frame_index, len(exact_values) - 1)
        row, packet = exact_values[exact_index], packets[frame_index]
        start = min(max(offsets[frame_index], 0), len(data))
        end = start + min(max(captured_lengths[frame_index], 0), len(data) - start)
        state.counters[transport.FRAME_COUNTER] += 1
        packet["time"], messages[message_count]["row"] = timestamps_ns[frame_index], frame_index
        outputs = FrameOutputs(row, dns_names[exact_index], packet, details[frame_index], messages[message_count])
        message_count += _parse_frame(
            data, start, end, wire_lengths[frame_index], link_types[frame_index], state, outputs
        )
        feature_row = features[frame_index]
        for column in range(PACKET_FIELD_COUNT):
            feature_row[column] = row[column]
        for column in (COLUMNS.dns_qry_name_len, COLUMNS.mqtt_conack_flags):
            feature_row[column] = _BYTE_CODES[int(row[column])]
        span_count = text_spans.collect_spans(data, state.spans, frame_index, span_records, span_count)
    return message_count, span_count
