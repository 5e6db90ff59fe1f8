"""Sample traffic for each content parser, and extraction of its rows."""

import io
import struct
from ipaddress import ip_address

import numpy as np

from edge_agent.sensor.codes import AppProtocol, IcsOperation
from edge_agent.sensor.extractor import FEATURE_NAMES, read_capture
from tests.support import packet_builders
from tests.support.packet_builders import (
    CLIENT_IPV4,
    CLIENT_IPV6,
    SERVER_IPV4,
    SERVER_IPV6,
    SOURCE_MAC,
    build_dns_message,
    build_ethernet_frame,
    build_ip_packet,
    build_udp_datagram,
)

CLIENT_PORT, UNREGISTERED_PORT = 40000, 7001


class ExtractedRows:
    """The rows of Ethernet frames. Indexing by a column name returns the column's nonzero values."""

    def __init__(self, frames):
        (self.block,) = read_capture(io.BytesIO(packet_builders.build_pcap(frames)))
        self.texts = [annotation.text for annotation in self.block.annotations]

    def get_column(self, name):
        return self.block.features[:, FEATURE_NAMES.index(name)].astype(np.int64).tolist()

    def __getitem__(self, name):
        return [value for value in self.get_column(name) if value]


def build_tcp_frames(*payloads, port=UNREGISTERED_PORT, client_port=CLIENT_PORT):
    return list(map(build_ethernet_frame, packet_builders.build_tcp_session(client_port, port, *payloads)))


def build_udp_frame(payload, port=53, is_response=False, client_port=CLIENT_PORT):
    step = -1 if is_response else 1
    datagram = build_udp_datagram(*(client_port, port)[::step], payload)
    return build_ethernet_frame(build_ip_packet(17, datagram, *(CLIENT_IPV4, SERVER_IPV4)[::step]))


def build_request(target="/", body=b"", content_type="application/x-www-form-urlencoded", header="Accept: */*"):
    body = body.encode() if isinstance(body, str) else body
    entity_headers = f"Content-Type: {content_type}\r\nContent-Length: {len(body)}\r\n" if body else ""
    head = f"{'POST' if body else 'GET'} {target} HTTP/1.1\r\nHost: device\r\n{header}\r\n{entity_headers}\r\n"
    return head.encode() + body


def build_upload(content, disposition='name="file"; filename="upload.bin"'):
    body = f"--x\r\nContent-Disposition: form-data; {disposition}\r\n\r\n".encode() + content + b"\r\n--x--\r\n"
    return build_request("/upload", body, "multipart/form-data; boundary=x")


def build_dns_response(transaction_id, name, *addresses, flags=0x8180):
    message = build_dns_message(transaction_id, name, flags)
    records = (b"\xc0\x0c" + struct.pack(">HHIH", 1, 1, 60, 4) + ip_address(address).packed for address in addresses)
    return message[:6] + struct.pack(">H", len(addresses)) + message[8:] + b"".join(records)


def build_dhcp_message(opcode, options):
    addresses = bytes(4) + ip_address(CLIENT_IPV4).packed + bytes(8)
    return (bytes([opcode, 1, 6]).ljust(12, b"\0") + addresses + SOURCE_MAC).ljust(236, b"\0") + b"c\x82Sc" + options


def build_modbus_message(pdu):
    return struct.pack(">HHHB", 9, 0, len(pdu) + 1, 1) + pdu


def _build_s7_message(message_type, parameters, data=b""):
    body = (
        b"\x02\xf0\x80"
        + struct.pack(">BBHHHH", 0x32, message_type, 0, 1, len(parameters), len(data))
        + parameters
        + data
    )
    return struct.pack(">HH", 0x0300, len(body) + 4) + body


def _append_dnp3_crc(data):
    crc = 0
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0xA6BC * (crc & 1)
    return data + struct.pack("<H", crc ^ 0xFFFF)


def _build_dnp3_message(function, objects=b""):
    data = bytes([0xC0, 0xC0, function]) + objects
    return _append_dnp3_crc(b"\x05\x64" + struct.pack("<BBHH", 5 + len(data), 0xC4, 4, 3)) + _append_dnp3_crc(data)


def _build_iec104_message(type_id, cause=6):
    return b"\x68\x0e" + bytes(4) + struct.pack("<BBHH", type_id, 1, cause, 1) + b"\x07\0\0\x01"


def _build_cip_message(service):
    data = struct.pack("<IHHIHH", 0, 0, 2, 0, 0xB2, len(service)) + service
    return struct.pack("<HHI16x", 0x6F, len(data), 1) + data


_CIP_READ, _CIP_WRITE = b"\x4c\x02\x91\x01t\0\1\0", b"\x4d\x02\x91\x01t\0\xc3\0\1\0\5\0"
# The registered port and tshark's field for the function code, and (request, operation, function code) samples.
ICS_REQUESTS = {
    (AppProtocol.MODBUS, 502, "modbus.func_code"): [
        (build_modbus_message(b"\3\0\0\0\2"), IcsOperation.READ, 3),
        (build_modbus_message(b"\6\0\x64\0\2"), IcsOperation.WRITE, 6),
        (build_modbus_message(b"\x10\0\1\0\1\2\0\7"), IcsOperation.WRITE, 16),
        (build_modbus_message(b"\x2b\x0e\1\0"), IcsOperation.ENUMERATE, 43),
        (build_modbus_message(b"\x08\0\4\0\0"), IcsOperation.STOP, 8),
    ],
    (AppProtocol.S7COMM, 102, "s7comm.param.func"): [
        (_build_s7_message(1, b"\4\0"), IcsOperation.READ, 4),
        (_build_s7_message(1, b"\5\0"), IcsOperation.WRITE, 5),
        (_build_s7_message(1, b"\x1a" + bytes(17)), IcsOperation.PROGRAM, 0x1A),
        (_build_s7_message(1, b"\x29" + bytes(5) + b"\x09P_PROGRAM"), IcsOperation.STOP, 0x29),
        (_build_s7_message(7, b"\0\1\x12\4\x11\x44\1\0", b"\xff\x09\0\4\0\x11\0\1"), IcsOperation.ENUMERATE, 0x104),
    ],
    (AppProtocol.DNP3, 20000, "dnp3.al.func"): [
        (_build_dnp3_message(1, b"\x3c\1\6"), IcsOperation.READ, 1),
        (_build_dnp3_message(1, b"\0\xfe\6"), IcsOperation.ENUMERATE, 1),
        (_build_dnp3_message(5), IcsOperation.WRITE, 5),
        (_build_dnp3_message(13), IcsOperation.STOP, 13),
    ],
    (AppProtocol.IEC104, 2404, "iec60870_asdu.typeid"): [
        (_build_iec104_message(100), IcsOperation.READ, 100),
        (_build_iec104_message(45), IcsOperation.WRITE, 45),
        (_build_iec104_message(105), IcsOperation.STOP, 105),
    ],
    (AppProtocol.ETHERNET_IP, 44818, "cip.sc"): [
        (_build_cip_message(_CIP_READ), IcsOperation.READ, 0x4C),
        (_build_cip_message(b"\1\2\x20\1\x24\1"), IcsOperation.ENUMERATE, 1),
        (_build_cip_message(b"\7\2\x20\1\x24\1"), IcsOperation.STOP, 7),
        (_build_cip_message(b"\x52\2\x20\6\x24\1\7\xe9\x0c\0" + _CIP_WRITE + b"\1\0\1\0"), IcsOperation.WRITE, 0x4D),
        (_build_cip_message(b"\x0a\2\x20\2\x24\1\2\0\6\0\x0e\0" + _CIP_READ + _CIP_WRITE), IcsOperation.WRITE, 0x4D),
    ],
}

_MQTT_CONNECT = packet_builders.build_mqtt_packet(0x10, b"\0\4MQTT\4\xc2\0\x3c\0\1c\0\1u\0\2pw")
# The payloads up to a login attempt, client first, and the server's responses that refuse and accept it.
LOGIN_DIALOGUES = {
    AppProtocol.FTP: (
        ([], b"220 ready\r\n", b"USER a\r\n", b"331 ok\r\n", b"PASS b\r\n"),
        b"530 Login incorrect\r\n",
        b"230 ok\r\n",
    ),
    AppProtocol.POP3: (([], b"+OK ready\r\n", b"USER a\r\n", b"+OK\r\n", b"PASS b\r\n"), b"-ERR no\r\n", b"+OK\r\n"),
    AppProtocol.IMAP: (([], b"* OK ready\r\n", b"a001 login a b\r\n"), b"a001 NO failed\r\n", b"a001 OK done\r\n"),
    AppProtocol.SMTP: (
        ([], b"220 mail\r\n", b"EHLO a\r\n", b"250 ok\r\n", b"AUTH PLAIN AGFiYwBkZWY=\r\n"),
        b"535 5.7.8 no\r\n",
        b"235 ok\r\n",
    ),
    AppProtocol.TELNET: (
        ([], b"cam login: ", b"root\r\n", b"Password: ", b"xc3511\r\n"),
        b"\r\nLogin incorrect\r\n",
        b"\r\n~ # ",
    ),
    AppProtocol.MQTT: ((_MQTT_CONNECT,), b"\x20\2\0\5", b"\x20\2\0\0"),
    AppProtocol.HTTP: (
        (build_request(header="Authorization: Basic YTpi"),),
        b"HTTP/1.1 401 No\r\n\r\n",
        b"HTTP/1.1 200 OK\r\n\r\n",
    ),
    AppProtocol.VNC: (
        ([], b"RFB 003.003\n", b"RFB 003.003\n", b"\0\0\0\2" + b"c" * 16, b"r" * 16),
        b"\0\0\0\1",
        bytes(4),
    ),
    AppProtocol.MYSQL: (
        ([], b"\7\0\0\0\x0a8.0.1\0", b"\x22\0\0\1" + bytes(32) + b"u\0"),
        b"\3\0\0\2\xff\x15\4",
        b"\7\0\0\2" + bytes(7),
    ),
    AppProtocol.POSTGRESQL: (
        (b"\0\0\0\x10\0\3\0\0user\0a\0\0", b"R\0\0\0\x08\0\0\0\3", b"p\0\0\0\6b\0"),
        b"E\0\0\0\5\0",
        b"R\0\0\0\x08\0\0\0\0",
    ),
    AppProtocol.REDIS: ((b"*2\r\n$4\r\nAUTH\r\n$1\r\nb\r\n",), b"-WRONGPASS no\r\n", b"+OK\r\n"),
    AppProtocol.RTSP: (
        (b"DESCRIBE rtsp://cam/ RTSP/1.0\r\n\r\n",),
        b"RTSP/1.0 401 No\r\n\r\n",
        b"RTSP/1.0 200 OK\r\n\r\n",
    ),
}
MIRAI_COMMANDS = [b"enable\0\r\n", b"system\0\r\n", b"shell\0\r\n", b"sh\0\r\n", b"/bin/busybox ECCHI\0\r\n"]

_ETHERNET_ADDRESSES = build_ethernet_frame(b"\x45")[:12]


def _encapsulate_in_gre(header, payload):
    return build_ethernet_frame(build_ip_packet(47, header + payload, "198.51.100.1", "198.51.100.2"))


# Each function encapsulates an Ethernet frame that holds IPv4.
TUNNEL_ENCAPSULATIONS = {
    "mpls": lambda frame: _ETHERNET_ADDRESSES + b"\x88\x47\0\1\0\x40\0\2\1\x40" + frame[14:],
    "pppoe": lambda frame: (
        _ETHERNET_ADDRESSES + b"\x88\x64\x11\0\0\1" + struct.pack(">HH", len(frame) - 12, 0x21) + frame[14:]
    ),
    "vxlan": lambda frame: build_udp_frame(b"\x08\0\0\0\0\0\5\0" + frame, 4789),
    "gre": lambda frame: _encapsulate_in_gre(b"\x20\0\x08\0\0\0\0\7", frame[14:]),
    "gretap": lambda frame: _encapsulate_in_gre(b"\0\0\x65\x58", frame),
    "erspan1": lambda frame: _encapsulate_in_gre(b"\0\0\x88\xbe", frame),
    "erspan2": lambda frame: _encapsulate_in_gre(b"\x10\0\x88\xbe\0\0\0\1\x10" + bytes(7), frame),
    "erspan3": lambda frame: _encapsulate_in_gre(b"\x10\0\x22\xeb\0\0\0\1\x20" + bytes(10) + b"\1" + bytes(8), frame),
}

NEIGHBOR_FRAMES = [
    build_ethernet_frame(build_ip_packet(58, message, CLIENT_IPV6, SERVER_IPV6))
    for message in (
        b"\x88\0\0\0\xa0\0\0\0" + ip_address(SERVER_IPV6).packed + b"\2\1" + bytes(range(2, 8)),
        b"\x86\0\0\0\x40\x08\x07\x08" + bytes(8) + b"\1\1" + SOURCE_MAC,
        b"\x87" + bytes(7) + ip_address(SERVER_IPV6).packed,
    )
]
DHCP_FRAMES = [
    build_udp_frame(build_dhcp_message(1, b"\x35\1\3\0\x0c\6camera\xff"), 67, client_port=68),
    build_udp_frame(build_dhcp_message(2, b"\x35\1\5\x33\4\0\0\x0e\x10\xff"), 67, is_response=True, client_port=68),
]
MDNS_FRAME = build_udp_frame(build_dns_response(0, b"lamp.local", CLIENT_IPV4, flags=0x8400), 5353, client_port=5353)


def build_probe_frame(flags, options=b""):
    segment = packet_builders.build_tcp_segment(CLIENT_PORT, 22, 5, 0, flags, options)
    return build_ethernet_frame(
        build_ip_packet(6, segment[:12] + bytes([0x50 + 4 * len(options) | flags >> 8]) + segment[13:])
    )
