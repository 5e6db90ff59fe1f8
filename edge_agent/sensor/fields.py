"""The sensor's columns. A field with tshark's name holds the first occurrence or else 0.

The packet fields include every column that an Edge-IIoTset model uses, with the same feature kind.
"""

from models import vocabularies
from models.schema import Feature

TSHARK_FEATURES: tuple[Feature, ...] = (
    Feature("frame.len"),
    Feature("eth.dst.ig"),
    Feature("arp.opcode"),
    Feature("arp.hw.size"),
    Feature("ip.proto"),
    Feature("ip.ttl"),
    Feature("ip.flags.mf"),
    Feature("ip.frag_offset"),
    Feature("ipv6.nxt"),
    Feature("ipv6.hlim"),
    Feature("icmp.type"),
    Feature("icmp.code"),
    Feature("icmp.checksum", "presence"),
    Feature("icmp.seq_le", "presence"),
    Feature("icmp.unused"),
    Feature("icmpv6.type"),
    Feature("tcp.flags"),
    Feature("tcp.flags.ack"),
    Feature("tcp.hdr_len"),
    Feature("tcp.len"),
    Feature("tcp.seq"),
    Feature("tcp.ack"),
    Feature("tcp.ack_raw", "presence"),
    Feature("tcp.checksum", "presence"),
    Feature("tcp.window_size_value"),
    Feature("tcp.connection.syn"),
    Feature("tcp.connection.synack"),
    Feature("tcp.connection.fin"),
    Feature("tcp.connection.rst"),
    Feature("udp.length"),
    Feature("udp.stream", "presence"),
    Feature("udp.time_delta"),
    Feature("dns.flags.response"),
    Feature("dns.flags.rcode"),
    Feature("dns.qry.name", "presence"),
    Feature("dns.qry.name.len", "text"),
    Feature("dns.qry.type"),
    Feature("dns.qry.qu"),
    Feature("dns.retransmission"),
    Feature("dns.retransmit_request"),
    Feature("dns.retransmit_request_in"),
    Feature("http.request.method", "text"),
    Feature("http.request.version", "text"),
    Feature("http.referer", "text"),
    Feature("http.content_length"),
    Feature("http.response"),
    Feature("http.response.code"),
    Feature("http.tls_port"),
    Feature("mqtt.hdrflags"),
    Feature("mqtt.msgtype"),
    Feature("mqtt.len"),
    Feature("mqtt.proto_len"),
    Feature("mqtt.protoname", "text"),
    Feature("mqtt.ver"),
    Feature("mqtt.conflags"),
    Feature("mqtt.conflag.cleansess"),
    Feature("mqtt.kalive"),
    Feature("mqtt.conack.flags", "text"),
    Feature("mqtt.conack.val"),
    Feature("mqtt.topic_len"),
    Feature("mqtt.topic", "text"),
    Feature("mqtt.msg_decoded_as"),
    Feature("mbtcp.trans_id", "presence"),
    Feature("mbtcp.len"),
    Feature("mbtcp.unit_id"),
    Feature("modbus.func_code"),
)

# Fields that the parsers derive from a packet's content. docs/sensor.md defines each one.
DERIVED_FEATURES: tuple[Feature, ...] = (
    Feature("app.protocol", "category"),
    Feature("app.login", "category"),
    Feature("telnet.shell_tokens"),
    Feature("ip.fragment", "category"),
    Feature("tcp.probe", "category"),
    Feature("arp.gratuitous"),
    Feature("nd.flags", "category"),
    Feature("nd.router_lifetime"),
    Feature("dns.label_len"),
    Feature("dns.entropy"),
    Feature("dns.subdomain_len"),
    Feature("dns.response_len"),
    Feature("dns.unsolicited"),
    Feature("dns.conflict"),
    Feature("http.sql_tokens"),
    Feature("http.script_tokens"),
    Feature("http.traversal_tokens"),
    Feature("http.shell_tokens"),
    Feature("http.code_tokens"),
    Feature("http.scanner_agent"),
    Feature("ics.operation", "category"),
    Feature("ics.function", "category"),
    Feature("ics.exception", "category"),
)

PACKET_FEATURES: tuple[Feature, ...] = (*TSHARK_FEATURES, *DERIVED_FEATURES)

COLUMN_INDEX_BY_NAME: dict[str, int] = {feature.name: column for column, feature in enumerate(PACKET_FEATURES)}

# Features of a packet's recent flows. docs/sensor.md defines each one.
COUNTER_FEATURES: tuple[Feature, ...] = tuple(
    Feature(name)
    for name in (
        "flow.opens",
        "flow.unanswered",
        "flow.rate",
        "source.stranger",
        "source.peers",
        "source.failures",
        "pair.ports",
        "service.connections",
        "service.rate",
        "service.held",
        "service.logins",
        "service.refused",
        "target.rate",
        "target.sources",
        "target.half_open",
        "address.moves",
        "mac.taken",
        "mac.claims",
        "mac.unicast_requests",
        "mac.unasked_replies",
    )
)

# The sender's part in its flow, on every row.
ROLE_FEATURES: tuple[Feature, ...] = (
    Feature("flow.role", "category"),
    Feature("flow.server_port", "category", vocabularies.SERVICE_PORTS),
    Feature("flow.answered"),
    Feature("flow.multicast"),
)

# The shape of a flow of any protocol, on its first payloads and on its first FIN or reset.
SHAPE_FEATURES: tuple[Feature, ...] = (
    Feature("payload.signature", "category", vocabularies.ONE_BYTE_CODES),
    Feature("payload.entropy"),
    Feature("payload.printable"),
    Feature("flow.client_size_1"),
    Feature("flow.client_size_2"),
    Feature("flow.server_size_1"),
    Feature("flow.server_size_2"),
    Feature("flow.client_bytes"),
    Feature("flow.server_bytes"),
    Feature("service.period"),
    Feature("service.regularity"),
)

# Counts that are specific to one kind of attack. None exceeds 65,535.
EVIDENCE_FEATURES: tuple[Feature, ...] = tuple(
    Feature(name)
    for name in (
        *("scan.ports", "scan.hosts", "scan.networks", "scan.probe_kinds"),
        *("service.paths", "service.errors", "service.units", "service.publishes"),
        *("target.reflectors", "target.reflected", "target.reflected_kb", "target.fragments", "target.pings"),
        *("login.attempts", "login.failures", "login.guesses", "login.sessions", "login.successes"),
        *("domain.new_bytes", "domain.hourly_bytes", "client.dns_conflicts", "client.dns_mismatches"),
        *("address.takeovers", "address.announcements", "address.repeats", "router.rivals"),
    )
)

CONTEXT_FEATURES: tuple[Feature, ...] = (*COUNTER_FEATURES, *ROLE_FEATURES, *SHAPE_FEATURES, *EVIDENCE_FEATURES)
