"""Synthetic rows for the demo, tests and benchmarks, with the tshark field names that Edge-IIoTset uses.

Each class is a mixture of protocol-based packet templates. Classes share some templates, such as the TCP handshake,
so no model can reach 100% accuracy.
"""

import numpy as np

from edge_agent.sensor.protocols import TCP_ACK, TCP_FIN, TCP_PSH, TCP_RST, TCP_SYN
from models.arrays import AnyArray
from models.rows import LabeledRows
from models.schema import Schema
from models.tables import known_formats

_FIELDS = """
    arp.opcode arp.hw.size icmp.checksum icmp.seq_le http.content_length http.response tcp.ack tcp.ack_raw
    tcp.checksum tcp.connection.fin tcp.connection.rst tcp.connection.syn tcp.connection.synack tcp.flags
    tcp.flags.ack tcp.len tcp.seq udp.stream udp.time_delta dns.qry.name dns.qry.qu dns.retransmission
    dns.retransmit_request dns.retransmit_request_in mqtt.conflag.cleansess mqtt.conflags mqtt.hdrflags
    mqtt.len mqtt.msgtype mqtt.proto_len mqtt.topic_len mbtcp.len mbtcp.trans_id mbtcp.unit_id
"""
SCHEMA = Schema(
    tuple(map(known_formats.get_known_feature, _FIELDS.split())), tuple(known_formats.ATTACK_FAMILIES), ("Normal",)
)

# A constant, or the bounds of a log-uniform distribution. Integer bounds give integer values.
FieldDistribution = int | tuple[int, int] | tuple[float, float]
PacketTemplate = dict[str, FieldDistribution]

_UINT16_RANGE = (256, 65535)


def _build_tcp(
    flags: int, seq: FieldDistribution = 0, ack: FieldDistribution = 0, length: FieldDistribution = 0
) -> PacketTemplate:
    return {
        "tcp.flags": flags,
        "tcp.seq": seq,
        "tcp.ack": ack,
        "tcp.len": length,
        "tcp.checksum": _UINT16_RANGE,
        "tcp.ack_raw": (1 << 26, 1 << 32) if flags & TCP_ACK else 0,
        "tcp.flags.ack": bool(flags & TCP_ACK),
        "tcp.connection.fin": bool(flags & TCP_FIN),
        "tcp.connection.rst": bool(flags & TCP_RST),
        "tcp.connection.syn": flags == TCP_SYN,
        "tcp.connection.synack": flags == TCP_SYN | TCP_ACK,
    }


def _build_tcp_data(seq: FieldDistribution, ack: FieldDistribution, length: FieldDistribution) -> PacketTemplate:
    return _build_tcp(TCP_PSH | TCP_ACK, seq, ack, length)


def _build_mqtt(message_type: int, length: FieldDistribution) -> PacketTemplate:
    return _build_tcp_data((1, 90), (1, 12), (4, 70)) | {
        "mqtt.msgtype": message_type,
        "mqtt.hdrflags": message_type << 4,
        "mqtt.len": length,
    }


_CONNECT = _build_mqtt(1, (12, 40)) | {"mqtt.conflag.cleansess": 1, "mqtt.conflags": 2, "mqtt.proto_len": 4}
_MODBUS: PacketTemplate = {"mbtcp.len": (6, 40), "mbtcp.trans_id": _UINT16_RANGE, "mbtcp.unit_id": (1, 8)}
_DNS: PacketTemplate = {"udp.stream": (1, 4000), "dns.qry.name": 1}
_DNS_RETRANSMISSION: PacketTemplate = {
    "dns.retransmission": 1,
    "dns.retransmit_request": 1,
    "dns.retransmit_request_in": (1, 9000),
}
_HTTP_RESPONSE: PacketTemplate = {"http.response": 1, "http.content_length": (200, 4000)}
_PING: PacketTemplate = {"icmp.checksum": _UINT16_RANGE, "icmp.seq_le": _UINT16_RANGE}

# Each item is a class name, a weight in thousandths of all rows, and a template.
_WEIGHTED_TEMPLATES: tuple[tuple[str, int, PacketTemplate], ...] = (
    ("Normal", 260, _build_tcp(TCP_ACK, (1, 90), (1, 90))),
    ("Normal", 130, _build_mqtt(3, (10, 60)) | {"mqtt.topic_len": (6, 30)}),
    ("Normal", 50, _CONNECT),
    ("Normal", 40, _build_mqtt(2, 2)),
    ("Normal", 70, _build_tcp(TCP_FIN | TCP_ACK, (8, 90), (4, 90))),
    ("Normal", 50, _build_tcp_data((100, 200_000), (100, 200_000), (12, 46)) | _MODBUS),
    ("Normal", 25, _build_tcp(TCP_SYN)),
    ("Normal", 20, _build_tcp(TCP_SYN | TCP_ACK, 0, 1)),
    ("Normal", 12, _DNS | {"udp.time_delta": (0.5, 60.0)}),
    ("Normal", 3, {"arp.opcode": 1, "arp.hw.size": 6}),
    ("DDoS", 55, {"udp.stream": (5000, 2_000_000)}),
    ("DDoS", 45, _PING),
    ("DDoS", 35, _build_tcp(TCP_SYN, 0, (1 << 20, 1 << 31), (100, 160))),
    ("DDoS", 15, _build_tcp_data(1, 1, (16, 260))),
    ("Injection", 35, _build_tcp_data((1, 900), 1, (280, 1100))),
    ("Injection", 15, _build_tcp_data(1, (300, 1100), (400, 1448)) | _HTTP_RESPONSE),
    ("Injection", 15, _build_tcp(TCP_ACK, (280, 1100), (400, 5000))),
    ("Injection", 3, _build_tcp(TCP_SYN)),
    ("Malware", 30, _build_tcp_data((2000, 900_000), (100, 4000), (900, 1448))),
    ("Malware", 15, _build_tcp_data(1, 1, (150, 320)) | {"http.content_length": (20, 60)}),
    ("Malware", 12, _build_tcp(TCP_ACK, (150, 400), (200, 900))),
    ("Malware", 3, _build_tcp(TCP_SYN | TCP_ACK, 0, 1)),
    ("MITM", 8, {"arp.opcode": 2, "arp.hw.size": 6}),
    ("MITM", 4, _DNS | _DNS_RETRANSMISSION | {"udp.time_delta": (0.0001, 0.05), "dns.qry.qu": 1}),
    ("Scanning", 28, _build_tcp(TCP_RST | TCP_ACK, 1, 1)),
    ("Scanning", 14, _build_tcp_data((3000, 60_000), (8000, 400_000), (120, 500))),
    ("Scanning", 5, _build_tcp(TCP_SYN)),
    ("Scanning", 3, _PING),
)


def _sample_field(distribution: FieldDistribution, sample_count: int, rng: np.random.Generator) -> AnyArray | int:
    if isinstance(distribution, int):
        return distribution
    samples: AnyArray = np.exp(rng.uniform(np.log(distribution[0]), np.log(distribution[1]), sample_count))
    return np.rint(samples) if isinstance(distribution[0], int) else samples


def generate_rows(row_count: int, seed: int) -> LabeledRows:
    """Return `row_count` labelled rows in random order. The result is deterministic for `seed`."""
    rng = np.random.default_rng(seed)
    weights = np.array([weight for _, weight, _ in _WEIGHTED_TEMPLATES])
    template_indices = rng.choice(len(_WEIGHTED_TEMPLATES), row_count, p=weights / weights.sum())
    features = np.zeros((row_count, len(SCHEMA.features)), np.float32)
    labels = np.empty(row_count, np.int32)
    for template_index, (class_name, _, template) in enumerate(_WEIGHTED_TEMPLATES):
        row_indices = np.flatnonzero(template_indices == template_index)
        labels[row_indices] = SCHEMA.classes.index(class_name)
        for field, distribution in template.items():
            features[row_indices, SCHEMA.feature_names.index(field)] = _sample_field(
                distribution, len(row_indices), rng
            )
    return LabeledRows(SCHEMA, features, labels)
