"""The sensor's columns as models and tables see them: those of release 0.1.0, and those that were added later."""

from collections.abc import Collection, Sequence

from models import vocabularies
from models.schema import Feature, normalize_name

ORIGINAL_COLUMNS = frozenset(
    """
    frame.len eth.dst.ig arp.opcode arp.hw.size ip.proto ip.ttl ip.flags.mf ip.frag_offset ipv6.nxt ipv6.hlim
    icmp.type icmp.code icmp.checksum icmp.seq_le icmp.unused icmpv6.type tcp.flags tcp.flags.ack tcp.hdr_len
    tcp.len tcp.seq tcp.ack tcp.ack_raw tcp.checksum tcp.window_size_value tcp.connection.syn tcp.connection.synack
    tcp.connection.fin tcp.connection.rst udp.length udp.stream udp.time_delta dns.flags.response dns.flags.rcode
    dns.qry.name dns.qry.name.len dns.qry.type dns.qry.qu dns.retransmission dns.retransmit_request
    dns.retransmit_request_in http.request.method http.request.version http.referer http.content_length
    http.response http.response.code http.tls_port mqtt.hdrflags mqtt.msgtype mqtt.len mqtt.proto_len mqtt.protoname
    mqtt.ver mqtt.conflags mqtt.conflag.cleansess mqtt.kalive mqtt.conack.flags mqtt.conack.val mqtt.topic_len
    mqtt.topic mqtt.msg_decoded_as mbtcp.trans_id mbtcp.len mbtcp.unit_id modbus.func_code flow.opens
    flow.unanswered flow.rate source.stranger source.peers source.failures pair.ports service.connections
    service.rate service.held service.logins service.refused target.rate target.sources target.half_open
    address.moves mac.taken mac.claims mac.unicast_requests mac.unasked_replies
    """.split()  # noqa: SIM905
)

# The later columns that are categories. A table does not store kinds, so these must equal the sensor's declarations.
CATEGORY_FEATURES = (
    *(
        Feature(name, "category")
        for name in (
            "app.protocol", "app.login", "ip.fragment", "tcp.probe", "nd.flags", "ics.operation", "ics.function",
            "ics.exception", "flow.role",
        )
    ),
    Feature("flow.server_port", "category", vocabularies.SERVICE_PORTS),
    Feature("payload.signature", "category", vocabularies.ONE_BYTE_CODES),
)  # fmt: skip

# tshark has neither. Every sensor has the first, and only sensors after 0.1.0 have the second.
_SENSOR_MARKER_COLUMN = "flow.opens"
_EXTENDED_MARKER_COLUMN = "app.protocol"


def has_context_columns(columns: Collection[str]) -> bool:
    """Return whether `columns` include a sensor's context fields, unlike those of tshark or of a public data set."""
    return _SENSOR_MARKER_COLUMN in columns


def has_extended_columns(columns: Collection[str]) -> bool:
    """Return whether the normalized names `columns` are those of a sensor after 0.1.0."""
    return _SENSOR_MARKER_COLUMN in columns and _EXTENDED_MARKER_COLUMN in columns


def find_extended_features(feature_names: Sequence[str]) -> list[str]:
    """Return the features that the 0.1.0 sensor lacks. Empty unless the model was trained on a later sensor's rows."""
    if not has_extended_columns(set(map(normalize_name, feature_names))):
        return []
    return [name for name in feature_names if normalize_name(name) not in ORIGINAL_COLUMNS]


def partition_missing_features(
    feature_names: Sequence[str], columns: Collection[str], allow_subset: bool = False
) -> tuple[list[str], list[str]]:
    """Return the features that are not among the normalized names `columns`: the required, and the optional ones.

    A feature is optional only in rows of the 0.1.0 sensor, and only if that sensor lacks it. It is read as absent.
    With `allow_subset`, such rows may also lack that sensor's own columns, if the model has later ones.
    """
    missing_names = [name for name in feature_names if normalize_name(name) not in columns]
    if _SENSOR_MARKER_COLUMN not in columns or _EXTENDED_MARKER_COLUMN in columns:
        return missing_names, []
    extended_names = set(find_extended_features(feature_names))
    if allow_subset and extended_names:
        return [], missing_names
    return (
        [name for name in missing_names if name not in extended_names],
        [name for name in missing_names if name in extended_names],
    )
