"""The byte patterns that identify a payload's protocol, its sender's role and login events."""

from typing import NamedTuple

from edge_agent.sensor.codes import AppProtocol, LoginEvent, SenderRole


class LengthField(NamedTuple):
    """An integer at `offset` that equals the payload's length minus `excluded_bytes`."""

    offset: int = 0
    byte_count: int = 0
    excluded_bytes: int = 0
    is_little_endian: bool = False


class Signature(NamedTuple):
    """`pattern` matches the start of a payload. It is a regular expression of single-byte atoms with optional `{n}`
    counts and a final `$`, or several of those separated by `|`.

    With `port`, one of the packet's ports must equal it, and that endpoint is the server unless `role` is given.
    """

    protocol: AppProtocol
    pattern: bytes
    role: SenderRole = SenderRole.UNKNOWN
    login: LoginEvent = LoginEvent.NONE
    length: LengthField = LengthField()
    port: int = 0
    ignores_case: bool = False
    requires_attempt: bool = False  # the pattern is a login's outcome only if an attempt is pending


_CLIENT, _SERVER = SenderRole.CLIENT, SenderRole.SERVER
_ATTEMPT, _FAILURE, _SUCCESS = LoginEvent.ATTEMPT, LoginEvent.FAILURE, LoginEvent.SUCCESS

_MBAP_LENGTH, _TPKT_LENGTH, _MQTT_LENGTH = LengthField(4, 2, 6), LengthField(2, 2), LengthField(1, 1, 2)
_MYSQL_LENGTH = LengthField(0, 3, 4, is_little_endian=True)
_DNS_QUERY = rb"..[\x00\x01][\x00\x10\x20\x30]\x00\x01\x00{5}[\x00\x01][\x00-\x3f]"
_DNS_RESPONSE = rb"..[\x80-\x87].\x00\x01\x00.\x00.\x00.[\x00-\x3f]"


def _build_attempt(protocol: AppProtocol, pattern: bytes, port: int = 0) -> Signature:
    return Signature(protocol, pattern, _CLIENT, _ATTEMPT, port=port, ignores_case=True)


def _build_outcomes(protocol: AppProtocol, failure: bytes, success: bytes) -> tuple[Signature, ...]:
    return (
        Signature(protocol, failure, _SERVER, _FAILURE, requires_attempt=True),
        Signature(protocol, success, _SERVER, _SUCCESS, requires_attempt=True),
    )


def _prefix_imap_tag(pattern: bytes) -> bytes:
    return b"|".join(rb"[\w.]{%d} %b" % (tag_length, pattern) for tag_length in range(1, 7))


_TCP_AND_UDP_SIGNATURES = (
    Signature(AppProtocol.MODBUS, rb"..\x00\x00\x00[\x02-\xfe]", port=502),
    Signature(AppProtocol.MODBUS, rb"..\x00\x00\x00\x06.[\x03\x04]", _CLIENT, length=_MBAP_LENGTH),
    Signature(AppProtocol.MODBUS, rb"..\x00\x00\x00[\x08-\xfe].[\x0f\x10]", _CLIENT, length=_MBAP_LENGTH),
    Signature(AppProtocol.MODBUS, rb"..\x00\x00\x00..[\x03\x04]", _SERVER, length=_MBAP_LENGTH),
    Signature(AppProtocol.MODBUS, rb"..\x00\x00\x00\x03.[\x81-\xab][\x01-\x0b]$", _SERVER),
    Signature(AppProtocol.MODBUS, rb"..\x00\x00\x00\x06.[\x01\x02\x05\x06\x08\x0f\x10].{4}$"),
    Signature(AppProtocol.MODBUS, rb"..\x00\x00\x00\x02.[\x07\x0b\x0c\x11]$|..\x00\x00\x00\x05.\x2b\x0e..$", _CLIENT),
    Signature(AppProtocol.DNP3, rb"\x05\x64[\x05-\xff][\x00-\x0f\x40-\x8f\xc0-\xf9].{6}"),
    Signature(
        AppProtocol.ETHERNET_IP,
        rb"[\x04\x63-\x66\x6f\x70]\x00.{7}\x00{3}.{8}\x00{4}",
        length=LengthField(2, 2, 24, True),
    ),
    Signature(AppProtocol.SIP, rb"REGISTER sip:", _CLIENT, _ATTEMPT),
    Signature(AppProtocol.SIP, rb"SIP/2\.0 40[137]", _SERVER, _FAILURE),
    Signature(AppProtocol.SIP, rb"SIP/2\.0 |INVITE sip:|OPTIONS sip:|NOTIFY sip:|SUBSCRIBE sip:"),
)

# In each table, the first signature that matches applies. HTTP is identified by its parser.
TCP_SIGNATURES = (
    Signature(AppProtocol.TLS, rb"\x16\x03[\x00-\x04][\x00-\x40].\x01\x00", _CLIENT),
    Signature(AppProtocol.TLS, rb"\x16\x03[\x00-\x04][\x00-\x40].\x02\x00", _SERVER),
    Signature(AppProtocol.TLS, rb"[\x14-\x17]\x03[\x01-\x03][\x00-\x41]."),
    Signature(AppProtocol.SSH, rb"SSH-[12]\.", login=_ATTEMPT),
    Signature(AppProtocol.SSH, rb"\x00\x00[\x00-\x10].[\x04-\x20]\x14.{16}\x00\x00"),
    Signature(
        AppProtocol.MQTT,
        rb"\x10.\x00\x04MQTT|\x10..\x00\x04MQTT|\x10.\x00\x06MQIsdp|\x10..\x00\x06MQIsdp",
        _CLIENT,
        _ATTEMPT,
    ),
    Signature(AppProtocol.MQTT, rb"\x20\x02\x00[\x04\x05]$|\x20[\x03-\x7f]\x00[\x86\x87\x8c]", _SERVER, _FAILURE),
    Signature(AppProtocol.MQTT, rb"\x20\x02[\x00\x01][\x00-\x03]$", _SERVER),
    Signature(AppProtocol.MQTT, rb"[\x30-\x35][\x05-\x7f]\x00[\x03-\x7d][ -~]{3}", length=_MQTT_LENGTH),
    Signature(AppProtocol.MQTT, rb"[\x30-\x35][\x80-\xff][\x01-\x7f]\x00[\x05-\x7f][\w/$-]{5}"),
    *_TCP_AND_UDP_SIGNATURES,
    Signature(
        AppProtocol.S7COMM, rb"\x03\x00..\x02\xf0\x80\x32[\x01-\x07]\x00\x00|\x03\x00..\x02\xf0\x80\x72[\x01-\x03]"
    ),
    Signature(AppProtocol.IEC104, rb"\x68\x04[\x01\x07\x0b\x13\x23\x43\x83]\x00..$"),
    Signature(AppProtocol.IEC104, rb"\x68[\x04-\xfd].{4}", port=2404),
    Signature(AppProtocol.IEC104, rb"\x68[\x0d-\xfd].{4}[\x01-\x7f].[\x01-\x2f]\x00", length=LengthField(1, 1, 2)),
    Signature(
        AppProtocol.RDP,
        rb"\x03\x00...\xe0.{5}Cookie:|\x03\x00...\xe0.{5}\x01.\x08\x00",
        _CLIENT,
        _ATTEMPT,
        _TPKT_LENGTH,
    ),
    Signature(AppProtocol.RDP, rb"\x03\x00...\xd0.{5}[\x02\x03].\x08\x00", _SERVER),
    Signature(AppProtocol.VNC, rb"RFB 00\d\.\d{3}\n"),
    Signature(AppProtocol.TELNET, rb"\xff[\xfb-\xfe][\x00-\x31]\xff[\xfa-\xfe]|\xff[\xfb-\xfe][\x00-\x31]$"),
    Signature(AppProtocol.TELNET, rb"/bin/busybox ", _CLIENT),
    Signature(AppProtocol.SMTP, rb"EHLO |HELO ", _CLIENT, ignores_case=True),
    Signature(AppProtocol.SMTP, rb"535[ -][ -~]{4}", _SERVER, _FAILURE),
    *(Signature(AppProtocol.SMTP, rb"220[ -]", port=port) for port in (25, 587)),
    Signature(AppProtocol.POP3, rb"USER ", port=110, ignores_case=True),
    Signature(AppProtocol.POP3, rb"\+OK [ -~]", _SERVER),
    Signature(AppProtocol.FTP, rb"220[ -][ -~]{2}|331 [ -~]{2}", _SERVER),
    Signature(AppProtocol.FTP, rb"530 [ -~]{4}", _SERVER, _FAILURE),
    Signature(AppProtocol.FTP, rb"USER ", _CLIENT, ignores_case=True),
    Signature(AppProtocol.IMAP, rb"\* OK ", _SERVER),
    _build_attempt(AppProtocol.IMAP, _prefix_imap_tag(b"LOGIN "), port=143),
    Signature(AppProtocol.MYSQL, rb".\x00\x00\x00\x0a\d[\d.]{2}", _SERVER, length=_MYSQL_LENGTH),
    Signature(AppProtocol.MYSQL, rb"..\x00\x01.{9}\x00{16}", _CLIENT, _ATTEMPT, _MYSQL_LENGTH),
    Signature(
        AppProtocol.POSTGRESQL, rb"\x00\x00..\x00\x03\x00[\x00-\x02][a-z]|\x00{3}\x08\x04\xd2\x16[\x2f\x30]", _CLIENT
    ),
    Signature(AppProtocol.POSTGRESQL, rb"R\x00{3}.\x00{3}[\x03\x05\x0a]", _SERVER),
    _build_attempt(AppProtocol.REDIS, rb"\*[23]\r\n\$4\r\nAUTH\r"),
    Signature(AppProtocol.REDIS, rb"-WRONGPASS|-ERR invalid password\r", _SERVER, _FAILURE),
    Signature(AppProtocol.REDIS, rb"\*\d\r\n\$\d"),
    Signature(
        AppProtocol.SMB,
        rb"\x00...\xfeSMB\x40\x00..\x6d\x00\x00\xc0|\x00...\xffSMB\x73\x6d\x00\x00\xc0",
        _SERVER,
        _FAILURE,
    ),
    Signature(AppProtocol.SMB, rb"\x00...[\xfd-\xff]SMB"),
    Signature(AppProtocol.RTSP, rb"DESCRIBE rtsp:", _CLIENT, _ATTEMPT),
    Signature(AppProtocol.RTSP, rb"RTSP/1\.0 40[13]", _SERVER, _FAILURE),
    Signature(AppProtocol.RTSP, rb"RTSP/1\.0 |OPTIONS rtsp:|OPTIONS \* RTSP|SETUP rtsp:|PLAY rtsp:"),
    Signature(AppProtocol.DNS, b".." + _DNS_QUERY, _CLIENT, length=LengthField(0, 2, 2)),
    Signature(AppProtocol.DNS, b".." + _DNS_RESPONSE, _SERVER, length=LengthField(0, 2, 2)),
    Signature(AppProtocol.BITTORRENT, rb"\x13BitTorrent protocol"),
    Signature(AppProtocol.JSON_RPC, rb'\{"id":|\{"jsonrpc"|\{"method"|\{"params"|\{"result"|\{"error"'),
    *(Signature(AppProtocol.TELNET, rb"[\x00\r\n -~\xff]", port=port) for port in (23, 2323)),
)

UDP_SIGNATURES = (
    Signature(AppProtocol.NETBIOS, rb".{4}\x00[\x00\x01]\x00[\x00\x01]\x00{3}[\x00\x01]\x20[A-P]{16}"),
    Signature(AppProtocol.MDNS, rb".{12}", port=5353),
    Signature(AppProtocol.LLMNR, rb".{12}", port=5355),
    Signature(AppProtocol.DNS, _DNS_QUERY, _CLIENT),
    Signature(AppProtocol.DNS, _DNS_RESPONSE, _SERVER),
    Signature(AppProtocol.DHCP, rb"[\x01\x02]\x01\x06", port=67),
    Signature(AppProtocol.NTP, rb"[\x0b\x13\x1b\x23\xd3\xdb\xe3]|[\x17\x1f\x27]\x00", _CLIENT, port=123),
    Signature(
        AppProtocol.NTP, rb"[\x0c\x14\x1c\x24\xdc\xe4\x97\xd7\x9f\xdf]|[\x16\x1e\x26][\x80-\xff]", _SERVER, port=123
    ),
    Signature(AppProtocol.NTP, rb".{8}", port=123),
    Signature(AppProtocol.SSDP, rb"M-SEARCH |NOTIFY \* ", _CLIENT),
    Signature(AppProtocol.SSDP, rb"HTTP/1\.[01] ", _SERVER),
    *_TCP_AND_UDP_SIGNATURES,
    Signature(AppProtocol.CLDAP, rb"\x30", port=389),
    Signature(
        AppProtocol.SNMP,
        rb"\x30.\x02\x01[\x00\x01]\x04|\x30\x81.\x02\x01[\x00\x01]\x04|\x30\x82..\x02\x01[\x00\x01]\x04"
        rb"|\x30.\x02\x01\x03\x30|\x30\x81.\x02\x01\x03\x30|\x30\x82..\x02\x01\x03\x30",
    ),
    Signature(AppProtocol.MEMCACHED, rb".{6}\x00\x00STAT |.{6}\x00\x00VALUE ", _SERVER),
    Signature(AppProtocol.MEMCACHED, rb".{6}\x00\x00", port=11211),
    Signature(AppProtocol.BACNET, rb"\x81[\x00-\x0b]", length=LengthField(2, 2)),
    Signature(AppProtocol.COAP, rb"[\x40-\x78]...", port=5683),
    Signature(AppProtocol.WS_DISCOVERY, rb"<", port=3702),
    Signature(AppProtocol.RPC, rb".{4}\x00{7}\x02\x00\x01\x86", _CLIENT),
    Signature(AppProtocol.RPC, rb".{4}\x00{3}\x01\x00{4}", _SERVER, port=111),
    Signature(AppProtocol.STUN, rb"[\x00\x01]...\x21\x12\xa4\x42"),
    Signature(AppProtocol.IKE, rb".{17}[\x10\x20]", length=LengthField(24, 4)),
    Signature(AppProtocol.IKE, rb"\x00{4}.{17}[\x10\x20]", length=LengthField(28, 4, 4)),
    Signature(AppProtocol.QUIC, rb"[\xc0-\xff]\x00{3}\x01[\x00-\x14]|[\xc0-\xff]\x6b\x33\x43\xcf"),
    Signature(AppProtocol.DTLS, rb"[\x14-\x17]\xfe[\xfd\xff]\x00[\x00-\x03]\x00"),
    Signature(AppProtocol.BITTORRENT, rb"d1:[ar]d2:|d2:ip6:|\x00\x00\x04\x17\x27\x10\x19\x80|BT-SEARCH "),
    Signature(AppProtocol.BITTORRENT, rb"\x41\x00.{6}\x00{4}.{8}$|\x41\x02.{6}\x00{4}.{8}\x00\x08", _CLIENT),
)

# Patterns that apply only in a conversation of the given protocol. They precede its login signatures above.
SESSION_SIGNATURES: dict[AppProtocol, tuple[Signature, ...]] = {
    AppProtocol.FTP: (
        _build_attempt(AppProtocol.FTP, rb"PASS[ \r]"),
        Signature(AppProtocol.FTP, rb"230[ -]", _SERVER, _SUCCESS),
        Signature(AppProtocol.SMTP, rb"EHLO |HELO ", _CLIENT, ignores_case=True),  # both greet with code 220
    ),
    AppProtocol.SMTP: (
        _build_attempt(AppProtocol.SMTP, rb"AUTH [LPCXN]"),
        Signature(AppProtocol.SMTP, rb"235 ", _SERVER, _SUCCESS),
    ),
    AppProtocol.POP3: (
        _build_attempt(AppProtocol.POP3, rb"PASS |APOP |AUTH \w"),
        *_build_outcomes(AppProtocol.POP3, rb"-ERR", rb"\+OK"),
        Signature(AppProtocol.POP3, rb"-ERR \[AUTH\]|-ERR [Aa]uth", _SERVER, _FAILURE),
    ),
    AppProtocol.IMAP: (
        _build_attempt(AppProtocol.IMAP, _prefix_imap_tag(b"LOGIN ") + b"|" + _prefix_imap_tag(b"AUTHENTICATE ")),
        *_build_outcomes(AppProtocol.IMAP, _prefix_imap_tag(b"NO "), _prefix_imap_tag(b"OK ") + rb"|\* CAPABILITY"),
        Signature(AppProtocol.IMAP, _prefix_imap_tag(rb"NO \[AUTH"), _SERVER, _FAILURE),
    ),
    AppProtocol.MQTT: (Signature(AppProtocol.MQTT, rb"\x20[\x02-\x7f][\x00\x01]\x00", _SERVER, _SUCCESS),),
    AppProtocol.VNC: (
        # The 16-byte response to a challenge. Its first byte excludes the input events of an open session.
        Signature(AppProtocol.VNC, rb"[\x07-\xf7].{15}$", _CLIENT, _ATTEMPT),
        *_build_outcomes(AppProtocol.VNC, rb"\x00{3}[\x01\x02]", rb"\x00{4}$"),
    ),
    AppProtocol.MYSQL: (
        Signature(AppProtocol.MYSQL, rb"..\x00.\xff\x15\x04", _SERVER, _FAILURE),
        Signature(
            AppProtocol.MYSQL,
            rb".\x00\x00[\x02-\x06]\x00|\x02\x00\x00\x02\x01\x03",
            _SERVER,
            _SUCCESS,
            requires_attempt=True,
        ),
    ),
    AppProtocol.POSTGRESQL: (
        Signature(AppProtocol.POSTGRESQL, rb"p\x00\x00", _CLIENT, _ATTEMPT),
        *_build_outcomes(AppProtocol.POSTGRESQL, rb"E\x00\x00", rb"R\x00{3}.\x00{3}[\x00\x0c]"),
        Signature(AppProtocol.POSTGRESQL, rb"E\x00\x00..SFATAL\x00VFATAL\x00C28", _SERVER, _FAILURE),
    ),
    AppProtocol.REDIS: _build_outcomes(AppProtocol.REDIS, rb"-ERR", rb"\+OK"),
    AppProtocol.SMB: (
        Signature(AppProtocol.SMB, rb"\x00...\xfeSMB\x40\x00..\x00{4}\x01\x00..[\x01\x09\x11\x19]", _SERVER, _SUCCESS),
    ),
    AppProtocol.RTSP: (Signature(AppProtocol.RTSP, rb"RTSP/1\.0 2", _SERVER, _SUCCESS),),
    AppProtocol.SIP: (Signature(AppProtocol.SIP, rb"SIP/2\.0 2", _SERVER, _SUCCESS),),
}
