"""What is known about network services by port: their names, and which of them need special treatment."""

from socket import IPPROTO_TCP, IPPROTO_UDP

from edge_agent.sensor.codes import AppProtocol

MIN_UNPRIVILEGED_PORT, MIN_EPHEMERAL_PORT = 1024, 32768
EPHEMERAL_PORT = 0  # represents every unlisted port from MIN_EPHEMERAL_PORT on
FTP_DATA_PORT = 20

SERVICE_NAMES = {
    21: "FTP", 22: "SSH", 23: "Telnet", 25: "SMTP", 53: "DNS", 67: "DHCP", 69: "TFTP", 80: "HTTP", 102: "ISO-TSAP",
    111: "RPC", 123: "NTP", 135: "MSRPC", 137: "NetBIOS", 138: "NetBIOS", 139: "SMB", 161: "SNMP", 162: "SNMP trap",
    443: "HTTPS", 445: "SMB", 502: "Modbus", 514: "syslog", 547: "DHCPv6", 554: "RTSP", 853: "DNS over TLS",
    1433: "SQL Server", 1720: "H.323", 1883: "MQTT", 1900: "SSDP", 2222: "", 2323: "Telnet", 2404: "IEC 104",
    3306: "MySQL", 3389: "RDP", 3478: "STUN", 3702: "WS-Discovery", 4840: "OPC UA", 5060: "SIP", 5061: "SIP",
    5222: "XMPP", 5351: "NAT-PMP", 5353: "mDNS", 5355: "LLMNR", 5432: "PostgreSQL", 5683: "CoAP", 5684: "CoAP",
    5900: "VNC", 5985: "WinRM", 6379: "Redis", 8080: "HTTP", 8443: "HTTPS", 8554: "RTSP", 8883: "MQTT",
    19302: "STUN", 20000: "DNP3", 34964: "PROFINET", 44818: "EtherNet/IP", 47808: "BACnet", 48898: "ADS",
}  # fmt: skip

# Address assignment, name resolution, time and discovery. A device may use these rarely, and with any peer.
_HOUSEKEEPING_PORTS = {
    IPPROTO_TCP: {53, 853, 5355},
    IPPROTO_UDP: {53, 67, 68, 123, 137, 138, 319, 320, 546, 547, 1900, 3702, 5350, 5351, 5353, 5355},
}

# A control protocol negotiates the ports of further flows between its hosts: (their protocols, their lowest port).
_MEDIA_PORTS = ((IPPROTO_UDP,), MIN_UNPRIVILEGED_PORT)
_NEGOTIATED_PORTS = {
    "FTP": ((IPPROTO_TCP,), MIN_UNPRIVILEGED_PORT),
    "H.323": ((IPPROTO_TCP, IPPROTO_UDP), MIN_UNPRIVILEGED_PORT),
    "MSRPC": ((IPPROTO_TCP,), MIN_EPHEMERAL_PORT),
    "RPC": ((IPPROTO_TCP, IPPROTO_UDP), MIN_EPHEMERAL_PORT),
    **dict.fromkeys(("RTSP", "SIP", "STUN", "TFTP"), _MEDIA_PORTS),
}

_APPLICATION_NAMES = {protocol.value: protocol.name for protocol in AppProtocol if protocol} | {
    AppProtocol.TELNET: "Telnet",
    AppProtocol.MODBUS: "Modbus",
    AppProtocol.S7COMM: "S7comm",
    AppProtocol.IEC104: "IEC 104",
    AppProtocol.ETHERNET_IP: "EtherNet/IP",
    AppProtocol.BACNET: "BACnet",
    AppProtocol.MDNS: "mDNS",
    AppProtocol.NETBIOS: "NetBIOS",
    AppProtocol.COAP: "CoAP",
    AppProtocol.WS_DISCOVERY: "WS-Discovery",
    AppProtocol.JSON_RPC: "JSON-RPC",
}


def normalize_port(port: int) -> int:
    return port if port < MIN_EPHEMERAL_PORT or port in SERVICE_NAMES else EPHEMERAL_PORT


def get_service_name(port: int, application: int) -> str:
    """Return the name of the AppProtocol `application`, or else of `port`, or else an empty string."""
    if application == AppProtocol.TLS and port in SERVICE_NAMES:
        return SERVICE_NAMES[port]
    return _APPLICATION_NAMES.get(application) or SERVICE_NAMES.get(port, "")


def is_housekeeping(protocol: int, port: int) -> bool:
    return port in _HOUSEKEEPING_PORTS.get(protocol, ())


def is_dynamic_port(port: int) -> bool:
    """Return whether the normalized `port` may have been chosen for a single flow."""
    return port == EPHEMERAL_PORT or (port >= MIN_UNPRIVILEGED_PORT and port not in SERVICE_NAMES)


def is_negotiated_port(control_service: str, protocol: int, port: int) -> bool:
    """Return whether the service named `control_service` may have negotiated the normalized `port`."""
    protocols, min_port = _NEGOTIATED_PORTS.get(control_service, ((), 0))
    if protocol not in protocols:
        return False
    if port == EPHEMERAL_PORT or (control_service, port) == ("FTP", FTP_DATA_PORT):
        return True
    return port >= min_port and (protocol == IPPROTO_UDP or is_dynamic_port(port))


def format_service(protocol: int, port: int, application: int) -> str:
    """Return text such as `TCP port 502 (Modbus)`."""
    if protocol not in (IPPROTO_TCP, IPPROTO_UDP):
        return f"IP protocol {protocol}"
    transport = "TCP" if protocol == IPPROTO_TCP else "UDP"
    text = f"ephemeral {transport} ports" if port == EPHEMERAL_PORT else f"{transport} port {port}"
    return f"{text} ({name})" if (name := get_service_name(port, application)) else text
