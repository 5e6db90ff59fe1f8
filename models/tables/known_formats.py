"""Columns and classes of Edge-IIoTset (Ferrag, Friha, Hamouda, Maglaras and Janicke, 2022) and `blockhfl extract`."""

from collections.abc import Iterable

from models.schema import Feature, normalize_name
from models.sensor_columns import CATEGORY_FEATURES

# In published order, which matters because the CNN convolves adjacent columns.
EDGE_IIOTSET_COLUMNS = tuple(
    """
    frame.time ip.src_host ip.dst_host arp.dst.proto_ipv4 arp.opcode arp.hw.size arp.src.proto_ipv4
    icmp.checksum icmp.seq_le icmp.transmit_timestamp icmp.unused http.file_data http.content_length
    http.request.uri.query http.request.method http.referer http.request.full_uri http.request.version
    http.response http.tls_port tcp.ack tcp.ack_raw tcp.checksum tcp.connection.fin tcp.connection.rst
    tcp.connection.syn tcp.connection.synack tcp.dstport tcp.flags tcp.flags.ack tcp.len tcp.options
    tcp.payload tcp.seq tcp.srcport udp.port udp.stream udp.time_delta dns.qry.name dns.qry.name.len
    dns.qry.qu dns.qry.type dns.retransmission dns.retransmit_request dns.retransmit_request_in
    mqtt.conack.flags mqtt.conflag.cleansess mqtt.conflags mqtt.hdrflags mqtt.len mqtt.msg_decoded_as
    mqtt.msg mqtt.msgtype mqtt.proto_len mqtt.protoname mqtt.topic mqtt.topic_len mqtt.ver
    mbtcp.len mbtcp.trans_id mbtcp.unit_id
    """.split()  # noqa: SIM905
)
EDGE_IIOTSET_DROPPED_COLUMNS = frozenset(
    """
    frame.time ip.src_host ip.dst_host arp.src.proto_ipv4 arp.dst.proto_ipv4 http.file_data
    http.request.full_uri icmp.transmit_timestamp http.request.uri.query tcp.options tcp.payload
    tcp.srcport tcp.dstport udp.port mqtt.msg
    """.split()  # noqa: SIM905
)
# Their values identify a capture, not an attack.
PRESENCE_COLUMNS = frozenset(
    """
    icmp.checksum icmp.seq_le tcp.ack_raw tcp.checksum udp.stream dns.qry.name mbtcp.trans_id
    """.split()  # noqa: SIM905
)
# The authors one-hot encode these.
TEXT_COLUMNS = frozenset(
    """
    http.request.method http.referer http.request.version dns.qry.name.len mqtt.conack.flags
    mqtt.protoname mqtt.topic
    """.split()  # noqa: SIM905
)
# The sensor's columns whose text a site chooses. A model would confirm a guess of it.
FREE_TEXT_COLUMNS = frozenset(("http.referer", "mqtt.topic"))

ATTACK_FAMILIES = {
    "Normal": ("Normal",),
    "DDoS": ("DDoS_HTTP", "DDoS_ICMP", "DDoS_TCP", "DDoS_UDP"),
    "Injection": ("SQL_injection", "Uploading", "XSS"),
    "Malware": ("Backdoor", "Password", "Ransomware"),
    "MITM": ("MITM",),
    "Scanning": ("Fingerprinting", "Port_Scanning", "Vulnerability_scanner"),
}
_TYPE_AND_FAMILY_BY_LABEL = {
    normalize_name(attack_type): (attack_type, family)
    for family, attack_types in ATTACK_FAMILIES.items()
    for attack_type in attack_types
}
_TYPE_AND_FAMILY_BY_LABEL["os_fingerprinting"] = _TYPE_AND_FAMILY_BY_LABEL["fingerprinting"]

# Other tshark tables share a few of the names; the smallest Edge-IIoTset variants in use have over 30.
_MIN_MATCHING_COLUMNS = 24


def is_edge_iiotset_table(columns: Iterable[str]) -> bool:
    return len(set(columns) & set(EDGE_IIOTSET_COLUMNS)) >= _MIN_MATCHING_COLUMNS


def get_known_feature(column: str) -> Feature:
    if category := next((feature for feature in CATEGORY_FEATURES if feature.name == column), None):
        return category
    return Feature(column, "presence" if column in PRESENCE_COLUMNS else "text" if column in TEXT_COLUMNS else "number")


def get_attack_type_and_family(label: str) -> tuple[str, str] | None:
    """Return the 15-class and the 6-class name of `label`, or None if it is not an Edge-IIoTset type."""
    return _TYPE_AND_FAMILY_BY_LABEL.get(normalize_name(label))


EXTRACTED_LABEL_COLUMN = "Attack_type"  # as in Edge-IIoTset, so that the two can be trained on together

# Timestamps and addresses. A model trained on these would learn the site, not the attack.
PACKET_METADATA_COLUMNS = (
    "packet.time",
    "packet.source",
    "packet.source_port",
    "packet.destination",
    "packet.destination_port",
    "packet.source_mac",
)


def is_extracted_table(columns: Iterable[str]) -> bool:
    """Detect the sensor's tables by `flow.opens`, which tshark does not have, so address columns are optional."""
    return {"frame.len", "tcp.connection.syn", "flow.opens"} <= set(columns)
