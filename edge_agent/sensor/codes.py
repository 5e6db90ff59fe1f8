"""The values of the sensor's category columns. Models and stored rows hold these numbers, so none may change."""

from enum import IntEnum


class AppProtocol(IntEnum):
    """`app.protocol`: the application protocol of a packet's payload, identified by content."""

    UNKNOWN = 0
    HTTP = 1
    TLS = 2
    SSH = 3
    MQTT = 4
    DNS = 5
    TELNET = 6
    FTP = 7
    SMTP = 8
    POP3 = 9
    IMAP = 10
    RDP = 11
    VNC = 12
    MYSQL = 13
    POSTGRESQL = 14
    REDIS = 15
    SMB = 16
    RTSP = 17
    SIP = 18
    MODBUS = 19
    S7COMM = 20
    DNP3 = 21
    IEC104 = 22
    ETHERNET_IP = 23
    BACNET = 24
    MDNS = 25
    LLMNR = 26
    DHCP = 27
    NTP = 28
    SSDP = 29
    SNMP = 30
    CLDAP = 31
    MEMCACHED = 32
    NETBIOS = 33
    COAP = 34
    WS_DISCOVERY = 35
    RPC = 36
    STUN = 37
    IKE = 38
    QUIC = 39
    DTLS = 40
    BITTORRENT = 41
    JSON_RPC = 42


class LoginEvent(IntEnum):
    """`app.login`: a client's attempt, or the server's response to one."""

    NONE = 0
    ATTEMPT = 1
    FAILURE = 2
    SUCCESS = 3


class IcsOperation(IntEnum):
    """`ics.operation`: the effect of an industrial request. Of several in one packet, the highest is reported."""

    NONE = 0
    OTHER = 1  # session management, keep-alives and vendor-specific functions
    READ = 2
    ENUMERATE = 3
    WRITE = 4
    PROGRAM = 5
    STOP = 6


class TcpProbe(IntEnum):
    """`tcp.probe`: a TCP header that no ordinary stack sends."""

    NONE = 0
    NO_FLAGS = 1
    NO_ACK = 2  # FIN, PSH or URG without SYN, RST or ACK
    CONFLICTING_FLAGS = 3  # SYN with FIN or RST
    UNUSED_FIELD = 4  # a SYN with reserved bits, URG or an urgent pointer
    ODD_OPTIONS = 5  # a SYN with a timestamp of all ones, or an ACK with the options of a SYN


class FragmentPosition(IntEnum):
    """`ip.fragment`, for IPv4 and IPv6."""

    NONE = 0
    FIRST = 1
    MIDDLE = 2
    LAST = 3


class SenderRole(IntEnum):
    """The role of a packet's sender, where the payloads of its conversation show it."""

    UNKNOWN = 0
    CLIENT = 1
    SERVER = 2


class RejectReason(IntEnum):
    """Why a packet was not parsed to its transport header, or its application message was invalid."""

    NONE = 0
    TRUNCATED_LINK_HEADER = 1
    UNSUPPORTED_ETHER_TYPE = 2
    MALFORMED_ARP = 3
    MALFORMED_IP_HEADER = 4
    UNSUPPORTED_IP_PROTOCOL = 5
    MISSING_FIRST_FRAGMENT = 6
    MALFORMED_TCP_HEADER = 7
    MALFORMED_UDP_HEADER = 8
    TRUNCATED_ICMP_HEADER = 9
    MALFORMED_TUNNEL_HEADER = 10
    TUNNEL_DEPTH_EXCEEDED = 11
    MALFORMED_DNS = 12
