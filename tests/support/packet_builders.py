"""Builders of packets and capture files. Checksums are invalid, since the sensor does not verify them."""

import struct
from ipaddress import ip_address

from edge_agent.sensor.protocols import TCP_ACK, TCP_FIN, TCP_RST, TCP_SYN

CLIENT_IPV4, SERVER_IPV4, CLIENT_IPV6, SERVER_IPV6 = "192.0.2.1", "192.0.2.2", "2001:db8::1", "2001:db8::2"
SOURCE_MAC, DESTINATION_MAC, BROADCAST_MAC = b"\x02\0\0\0\0\x01", b"\x02\0\0\0\0\x02", b"\xff" * 6
START_EPOCH_SECONDS = 1_700_000_000


def build_ip_packet(protocol, payload, source=CLIENT_IPV4, destination=SERVER_IPV4, fragment=0, options=b""):
    addresses = ip_address(source).packed + ip_address(destination).packed
    if ":" in source:
        return struct.pack(">IHBB", 6 << 28, len(payload), protocol, 63) + addresses + payload
    header_length = 20 + len(options)
    header = struct.pack(
        ">BxHHHBBH", 0x40 | header_length // 4, header_length + len(payload), 7, fragment, 64, protocol, 1
    )
    return header + addresses + options + payload


def build_tcp_segment(source_port, destination_port, seq, ack, flags, payload=b""):
    return (
        struct.pack(">HHIIHHHH", source_port, destination_port, seq % 2**32, ack % 2**32, 5 << 12 | flags, 999, 7, 0)
        + payload
    )


def build_udp_datagram(source_port, destination_port, payload):
    return struct.pack(">HHHH", source_port, destination_port, 8 + len(payload), 9) + payload


def build_dns_message(transaction_id, name, flags=0x0100, query_type=1, query_class=1):
    labels = b"".join(bytes([len(label)]) + label for label in name.split(b".") if label)
    return struct.pack(">HHH6x", transaction_id, flags, 1) + labels + struct.pack(">xHH", query_type, query_class)


def encode_length_prefixed(text):
    return struct.pack(">H", len(text)) + text


def build_mqtt_packet(header_byte, body):
    remaining_length = [len(body)] if len(body) < 128 else [len(body) & 127 | 128, len(body) >> 7]
    return bytes([header_byte, *remaining_length]) + body


def build_arp_packet(opcode, sender_mac=SOURCE_MAC):
    addresses = sender_mac + ip_address(CLIENT_IPV4).packed + bytes(6) + ip_address(SERVER_IPV4).packed
    return struct.pack(">HHBBH", 1, 0x0800, 6, 4, opcode) + addresses


def get_ether_type(packet):
    return {4: b"\x08\0", 6: b"\x86\xdd", 0: b"\x08\x06"}[packet[0] >> 4]


def build_ethernet_frame(packet, vlan_tags=b"", destination_mac=DESTINATION_MAC):
    return (destination_mac + SOURCE_MAC + vlan_tags + get_ether_type(packet) + packet).ljust(60, b"\0")


LINK_ENCAPSULATIONS = {
    "ethernet": (1, build_ethernet_frame),
    "vlan": (1, lambda packet: build_ethernet_frame(packet, b"\x81\0\0\5", BROADCAST_MAC)),
    "qinq": (1, lambda packet: build_ethernet_frame(packet, b"\x88\xa8\0\7\x81\0\0\5")),
    "cooked": (113, lambda packet: struct.pack(">HHH8s", 0, 1, 6, SOURCE_MAC) + get_ether_type(packet) + packet),
    "cooked2": (276, lambda packet: get_ether_type(packet) + struct.pack(">2xIHBB8s", 2, 1, 0, 6, SOURCE_MAC) + packet),
    "raw": (101, lambda packet: packet),
    "loopback": (0, lambda packet: struct.pack("<I", 30 if packet[0] >> 4 == 6 else 2) + packet),
}


def build_tcp_session(client_port, server_port, *payloads, addresses=(CLIENT_IPV4, SERVER_IPV4), initial_sequence=1000):
    """Return the packets of a complete connection. `payloads` alternate, client first; a list is several segments."""
    ports, seq, packets = (client_port, server_port), [initial_sequence, 2**32 - 3], []

    def send_segment(direction, flags, payload=b""):
        segment = build_tcp_segment(
            ports[direction],
            ports[1 - direction],
            seq[direction],
            seq[1 - direction] * (flags != TCP_SYN),
            flags,
            payload,
        )
        packets.append(build_ip_packet(6, segment, addresses[direction], addresses[1 - direction]))
        seq[direction] += len(payload) + bool(flags & (TCP_SYN | TCP_FIN))

    for direction, flags in (0, TCP_SYN), (1, TCP_SYN | TCP_ACK), (0, TCP_ACK):
        send_segment(direction, flags)
    for index, message in enumerate(payloads):
        for payload in message if isinstance(message, list) else [message]:
            send_segment(index % 2, TCP_ACK, payload)
    send_segment(0, TCP_FIN | TCP_ACK)
    send_segment(1, TCP_RST | TCP_ACK)
    return packets


def _build_mqtt_session(client_port, protocol_name, version):
    properties = b"\0" * (version == 5)
    long_publish = build_mqtt_packet(0x30, encode_length_prefixed(b"a/long") + properties + b"0" * 200)
    return build_tcp_session(
        client_port,
        1883,
        build_mqtt_packet(
            0x10,
            encode_length_prefixed(protocol_name)
            + bytes([version, 2, 0, 60])
            + properties
            + encode_length_prefixed(b"id"),
        ),
        build_mqtt_packet(0x20, b"\1\5" + properties),
        [
            build_mqtt_packet(0x82, b"\0\1" + properties + encode_length_prefixed(b"home/#") + b"\0"),
            build_mqtt_packet(0xC0, b"")
            + build_mqtt_packet(0x30, encode_length_prefixed("küche/°C".encode()) + properties + b"21"),
            long_publish[:50],
            long_publish[50:100],
            long_publish[100:] + build_mqtt_packet(0xA2, b"\0\2" + properties + encode_length_prefixed(b"home/#")),
        ],
    )


def build_protocol_samples():
    query = build_udp_datagram(4000, 53, build_dns_message(7, b"example.org"))
    answer = build_ip_packet(
        17, build_udp_datagram(53, 4000, build_dns_message(7, b"example.org", 0x8183)), SERVER_IPV4, CLIENT_IPV4
    )
    post = b"POST /a?b HTTP/1.1\r\nHost: x\r\nREFERER:  http://x/=1\r\nContent-Length: 3\r\n\r\nabc"
    request = struct.pack(">HHHBBHH", 5, 0, 6, 1, 3, 0, 2)
    http_session = build_tcp_session(4001, 80, post, b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
    return [
        *http_session[:4],
        http_session[3],  # retransmission
        *http_session[4:],
        *build_tcp_session(4001, 80, b"GET / HTTP/1.0\r\n\r\n", initial_sequence=77),  # port reuse
        *build_tcp_session(40002, 18099, post, addresses=(CLIENT_IPV6, SERVER_IPV6)),
        *build_tcp_session(4003, 80, post)[3:],  # captured without its handshake
        *build_tcp_session(4009, 443, post),
        *_build_mqtt_session(4004, b"MQTT", 4),
        *_build_mqtt_session(4005, b"MQIsdp", 3),
        *_build_mqtt_session(4006, b"MQTT", 5),
        *build_tcp_session(4007, 502, request * 2, struct.pack(">HHHBBB", 5, 0, 3, 1, 0x83, 2)),
        *build_tcp_session(4008, 53, encode_length_prefixed(build_dns_message(9, b"over.tcp", query_type=252))),
        *[build_ip_packet(17, query)] * 2,
        *[answer] * 2,
        build_ip_packet(17, query),  # not a retransmission, since the previous query was answered
        build_ip_packet(17, build_udp_datagram(4000, 53, build_dns_message(8, b"", query_type=2))),
        build_ip_packet(17, build_udp_datagram(4000, 53, build_dns_message(9, b"a", query_type=2))),
        build_ip_packet(
            17,
            build_udp_datagram(5353, 5353, build_dns_message(0, b"_ipp._tcp.local", 0, 12, 0x8001)),
            CLIENT_IPV4,
            "224.0.0.251",
        ),
        build_ip_packet(
            17, build_udp_datagram(4010, 1900, b"M-SEARCH * HTTP/1.1\r\nMX: 1\r\n\r\n"), CLIENT_IPV4, "239.255.255.250"
        ),
        build_ip_packet(17, build_udp_datagram(4011, 4012, b"x"), options=b"\1\1\1\0"),
        build_ip_packet(17, build_udp_datagram(4011, 4012, bytes(40))[:24], fragment=0x2000),
        build_ip_packet(17, bytes(24), fragment=3),
        build_ip_packet(1, b"\x08\0\x12\x34\0\1\1\2ping"),
        build_ip_packet(1, b"\x0d\0\x12\x34\0\1\0\3" + bytes(12)),
        build_ip_packet(
            1,
            b"\3\3\x12\x34\0\0\0\0" + build_ip_packet(17, build_udp_datagram(4011, 4012, b"x")),
            SERVER_IPV4,
            CLIENT_IPV4,
        ),
        build_ip_packet(1, b"\3\4\x12\x34\0\0\5\0" + build_ip_packet(17, query), SERVER_IPV4, CLIENT_IPV4),
        build_ip_packet(
            1,
            b"\x0b\0\x12\x34\0\0\0\5" + build_ip_packet(6, build_tcp_segment(4020, 22, 5, 0, TCP_SYN))[:28],
            SERVER_IPV4,
            CLIENT_IPV4,
        ),
        build_ip_packet(
            1,
            b"\3\x0d\x12\x34\0\0\0\0" + build_ip_packet(6, build_tcp_segment(4021, 22, 5, 0, TCP_SYN)),
            SERVER_IPV4,
            CLIENT_IPV4,
        ),
        *(
            build_ip_packet(6, build_tcp_segment(4030 + flags, 22, 5, 6, flags))
            for flags in (0, TCP_FIN, TCP_ACK, 0x29, TCP_SYN | TCP_FIN, TCP_RST)
        ),
        build_ip_packet(58, b"\x80\0\0\0\0\1\0\1", CLIENT_IPV6, SERVER_IPV6),
        build_ip_packet(
            58,
            b"\1\4\0\0\0\0\0\0" + build_ip_packet(17, build_udp_datagram(4013, 4014, b"x"), CLIENT_IPV6, SERVER_IPV6),
            SERVER_IPV6,
            CLIENT_IPV6,
        ),
        build_ip_packet(0, b"\x3c\0\1\4\0\0\0\0" + b"\x11\1\1\x0c" + bytes(12) + query, CLIENT_IPV6, SERVER_IPV6),
        build_ip_packet(
            44, b"\x11\0\0\1\0\0\0\1" + build_udp_datagram(4011, 4012, bytes(40))[:24], CLIENT_IPV6, SERVER_IPV6
        ),
        build_ip_packet(44, b"\x11\0\0\x18\0\0\0\1" + bytes(24), CLIENT_IPV6, SERVER_IPV6),
        build_arp_packet(1),
        build_arp_packet(2),
    ]


def build_pcap(frames, link_type=1, byte_order="<", nanosecond_resolution=False):
    """Return a pcap file in which frame i has the timestamp START_EPOCH_SECONDS plus i milliseconds."""
    parts = [
        struct.pack(
            byte_order + "IHH8xII", 0xA1B23C4D if nanosecond_resolution else 0xA1B2C3D4, 2, 4, 1 << 18, link_type
        )
    ]
    for index, frame in enumerate(frames):
        timestamp = (START_EPOCH_SECONDS + index // 1000, index % 1000 * (10**6 if nanosecond_resolution else 1000))
        parts += [struct.pack(byte_order + "4I", *timestamp, len(frame), len(frame)), frame]
    return b"".join(parts)


def build_pcapng_block(block_type, body, byte_order="<"):
    body += bytes(-len(body) % 4)
    return (
        struct.pack(byte_order + "II", block_type, len(body) + 12)
        + body
        + struct.pack(byte_order + "I", len(body) + 12)
    )


def build_section_block(byte_order="<"):
    return build_pcapng_block(0x0A0D0D0A, struct.pack(byte_order + "IHHq", 0x1A2B3C4D, 1, 0, -1), byte_order)


def build_interface_block(link_type, resolution=6, offset_seconds=0, byte_order="<"):
    return build_pcapng_block(
        1, struct.pack(byte_order + "H2xIHHB3xHHq4x", link_type, 0, 9, 1, resolution, 14, 8, offset_seconds), byte_order
    )


def build_enhanced_packet_block(frame, ticks, interface_id=0, byte_order="<"):
    return build_pcapng_block(
        6,
        struct.pack(byte_order + "5I", interface_id, *divmod(ticks, 2**32), len(frame), len(frame)) + frame,
        byte_order,
    )


def build_mixed_pcapng():
    """Return a pcapng file with a section in each byte order, and several interfaces, resolutions and block types."""
    packet = build_ip_packet(17, build_udp_datagram(4000, 4001, b"x"))
    frame = build_ethernet_frame(packet)
    return b"".join(
        [
            build_section_block(),
            build_interface_block(1),
            build_interface_block(101, 9),
            build_enhanced_packet_block(frame, START_EPOCH_SECONDS * 10**6 + 1),
            build_pcapng_block(0x777, b"unknown"),
            build_enhanced_packet_block(packet, START_EPOCH_SECONDS * 10**9 + 2001, 1),
            build_section_block(">"),
            build_interface_block(101, 0x80 | 10, START_EPOCH_SECONDS, ">"),
            build_interface_block(1, 3, 0, ">"),
            build_enhanced_packet_block(packet, 1536, 0, ">"),
            build_pcapng_block(
                2, struct.pack(">HH4I", 1, 0, *divmod(START_EPOCH_SECONDS * 1000 + 2500, 2**32), 60, 60) + frame, ">"
            ),
            build_pcapng_block(3, struct.pack(">I", len(packet)) + packet, ">"),
        ]
    )
