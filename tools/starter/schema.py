"""The starter model's inputs and classes."""

from edge_agent.sensor.extractor import FEATURE_NAMES, FEATURES
from edge_agent.sensor.fields import CONTEXT_FEATURES, DERIVED_FEATURES
from models.schema import Schema
from tools.traffic import NORMAL_LABEL

STARTER_CLASSES = (NORMAL_LABEL, "DDoS", "Scanning", "MITM", "BruteForce", "Injection", "Malware", "Other")

# Excludes text, and fields that identify a host or its network stack: TTL, window, options, sequence numbers.
_PACKET_FIELD_NAMES = (
    *("eth.dst.ig", "arp.opcode", "icmp.type", "icmpv6.type", "tcp.flags", "tcp.len", "udp.length"),
    *("dns.flags.response", "dns.flags.rcode", "dns.qry.type", "http.content_length", "http.response.code"),
    *("mqtt.msgtype", "mqtt.len", "mqtt.conack.val", "mqtt.topic_len", "mbtcp.len", "modbus.func_code"),
)
STARTER_SCHEMA = Schema(
    (*(FEATURES[FEATURE_NAMES.index(name)] for name in _PACKET_FIELD_NAMES), *DERIVED_FEATURES, *CONTEXT_FEATURES),
    STARTER_CLASSES,
    (NORMAL_LABEL,),
)
