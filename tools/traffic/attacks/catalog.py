"""The table of attack kinds."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from edge_agent.sensor.protocols import TCP_ACK, TCP_SYN
from tools.traffic.attacks import brute_force, ddos, injection, malware, mitm, scanning, untrained
from tools.traffic.builder import TrafficBuilder
from tools.traffic.capture import NORMAL_LABEL
from tools.traffic.headers import Host
from tools.traffic.protocols import dns, logins


@dataclass(frozen=True)
class AttackDefinition:
    label: str
    add_traffic: Callable[[TrafficBuilder, Host, Host], None]
    variant: str = ""  # what differs in the held-out variant; empty if the kind has none
    seconds: float = 300  # a duration in which the slowest draw shows the attack
    held_out: bool = False  # excluded from the starter model's training rows, so that federated training can add it
    requires_ipv4: bool = False
    is_on_link: bool = False  # the attacker shares the target's link, and the evidence needs both directions


def _define_guessing(*services: tuple[logins.LoginDialogue, int, int]) -> AttackDefinition:
    return AttackDefinition("BruteForce", partial(brute_force.add_guessing, services=services), "port", 600)


def _define_tunnel(
    encodings: tuple[str, ...], record_types: tuple[int, ...], poll_lengths: tuple[int, int], is_slow: bool = False
) -> AttackDefinition:
    add_traffic = partial(
        malware.add_encoded_tunnel,
        encodings=encodings,
        record_types=record_types,
        poll_lengths=poll_lengths,
        period_range=(2, 20) if is_slow else (0.005, 1.5),
    )
    return AttackDefinition("Malware", add_traffic, "record type", 900 if is_slow else 300)


_TUNNEL_RECORD_TYPES = (dns.NULL, dns.TXT, dns.SRV, dns.MX, dns.CNAME, dns.A)

# Each key is a public name and part of the attack's random seed. Order matters: callers index by position.
BASIC_ATTACKS = {
    "syn_scan": AttackDefinition("Scanning", scanning.add_syn_scan),
    "connect_scan": AttackDefinition("Scanning", scanning.add_connect_scan),
    "stealth_scan": AttackDefinition("Scanning", scanning.add_stealth_scan),
    "udp_scan": AttackDefinition("Scanning", scanning.add_udp_scan),
    "ping_sweep": AttackDefinition("Scanning", scanning.add_ping_sweep),
    "arp_sweep": AttackDefinition("Scanning", scanning.add_arp_sweep, requires_ipv4=True, is_on_link=True),
    "service_sweep": AttackDefinition("Scanning", scanning.add_service_sweep),
    "syn_flood": AttackDefinition("DDoS", ddos.add_syn_flood),
    "spoofed_syn_flood": AttackDefinition("DDoS", ddos.add_spoofed_syn_flood),
    "ack_flood": AttackDefinition("DDoS", ddos.add_ack_flood),
    "udp_flood": AttackDefinition("DDoS", ddos.add_udp_flood),
    "dns_reflection": AttackDefinition("DDoS", ddos.add_dns_reflection),
    "ping_flood": AttackDefinition("DDoS", ddos.add_ping_flood),
    "http_flood": AttackDefinition("DDoS", ddos.add_http_flood),
    "slow_connections": AttackDefinition("DDoS", ddos.add_slow_connections),
    "mqtt_guessing": AttackDefinition("BruteForce", brute_force.add_mqtt_guessing),
    "http_guessing": AttackDefinition("BruteForce", brute_force.add_http_guessing),
    "login_guessing": AttackDefinition("BruteForce", brute_force.add_login_guessing),
    "arp_poisoning": AttackDefinition("MITM", mitm.add_arp_poisoning, requires_ipv4=True, is_on_link=True),
    "modbus_writes": AttackDefinition("Injection", injection.add_modbus_writes, held_out=True),
    "dns_tunnel": AttackDefinition("Malware", malware.add_dns_tunnel),
    "port_checks": AttackDefinition(NORMAL_LABEL, scanning.add_port_checks, held_out=True),
}


EXTENDED_ATTACKS = {
    "sql_injection": AttackDefinition("Injection", injection.add_sql_injection, "encoding and port"),
    "cross_site_scripting": AttackDefinition("Injection", injection.add_cross_site_scripting, "encoding and port"),
    "path_traversal": AttackDefinition("Injection", injection.add_path_traversal, "encoding and port"),
    "command_injection": AttackDefinition("Injection", injection.add_command_injection, "encoding and port"),
    "web_shell_upload": AttackDefinition("Injection", injection.add_web_shell_upload, "port"),
    "iodine_tunnel": _define_tunnel(
        ("base32", "base64", "base128", "base128"), (dns.NULL, *_TUNNEL_RECORD_TYPES), (6, 16)
    ),
    "dnscat_tunnel": _define_tunnel(("hex",), (dns.TXT, dns.CNAME, dns.MX, dns.A), (18, 34)),
    "dns2tcp_tunnel": _define_tunnel(("base64",), (dns.TXT, dns.TXT, dns.KEY), (10, 14)),
    "slow_dns_tunnel": _define_tunnel(("hex", "base32", "base64"), _TUNNEL_RECORD_TYPES, (18, 50), is_slow=True),
    "telnet_spreading": AttackDefinition("Malware", malware.add_telnet_spreading, "rate"),
    "slow_scan": AttackDefinition("Scanning", scanning.add_slow_scan, "port", 900),
    "burst_scan": AttackDefinition("Scanning", scanning.add_burst_scan, "port"),
    "ack_sweep": AttackDefinition("Scanning", partial(scanning.add_tcp_sweep, flags=TCP_ACK), "rate"),
    "syn_sweep": AttackDefinition("Scanning", partial(scanning.add_tcp_sweep, flags=TCP_SYN), "rate"),
    "icmp_sweep": AttackDefinition("Scanning", scanning.add_icmp_sweep, "rate"),
    "arp_scan": AttackDefinition("Scanning", scanning.add_arp_scan, "rate", requires_ipv4=True, is_on_link=True),
    "protocol_scan": AttackDefinition("Scanning", scanning.add_protocol_scan, "rate", requires_ipv4=True),
    "os_fingerprinting": AttackDefinition("Scanning", scanning.add_os_fingerprinting, "port"),
    "web_scan": AttackDefinition("Scanning", scanning.add_web_scan, "port"),
    "modbus_enumeration": AttackDefinition("Scanning", scanning.add_modbus_enumeration, "port"),
    "udp_reflection": AttackDefinition("DDoS", ddos.add_udp_reflection, "port"),
    "syn_ack_reflection": AttackDefinition("DDoS", ddos.add_syn_ack_reflection, "port"),
    "fragment_flood": AttackDefinition("DDoS", ddos.add_fragment_flood, "fragment size"),
    "mqtt_publish_flood": AttackDefinition("DDoS", ddos.add_mqtt_publish_flood, "port"),
    "ssh_guessing": _define_guessing((logins.add_ssh_login, 22, 3)),
    "telnet_guessing": _define_guessing((logins.add_telnet_login, 23, 3)),
    "ftp_guessing": _define_guessing((logins.add_ftp_login, 21, 3)),
    "http_basic_guessing": AttackDefinition("BruteForce", brute_force.add_http_basic_guessing, "port", 600),
    "http_form_guessing": AttackDefinition("BruteForce", brute_force.add_http_form_guessing, "port", 600),
    "mqtt_password_guessing": _define_guessing((logins.add_mqtt_login, 1883, 1)),
    "mail_guessing": _define_guessing(
        (logins.add_pop3_login, 110, 3), (logins.add_imap_login, 143, 3), (logins.add_smtp_login, 587, 3)
    ),
    "remote_desktop_guessing": _define_guessing((logins.add_vnc_login, 5900, 1), (logins.add_rdp_login, 3389, 1)),
    "broadcast_arp_poisoning": AttackDefinition(
        "MITM", mitm.add_broadcast_arp_poisoning, "rate", requires_ipv4=True, is_on_link=True
    ),
    "neighbor_spoofing": AttackDefinition("MITM", mitm.add_neighbor_spoofing, "rate", is_on_link=True),
    "router_spoofing": AttackDefinition("MITM", mitm.add_router_spoofing, "rate", is_on_link=True),
    "dns_spoofing": AttackDefinition("MITM", mitm.add_dns_spoofing, "record type", is_on_link=True),
}
_UNTRAINED_ATTACKS = {
    "https_beacon": AttackDefinition("Malware", untrained.add_https_beacon, held_out=True),
    "mining_pool": AttackDefinition("Other", untrained.add_mining_pool_session, held_out=True),
    "http_beacon": AttackDefinition("Malware", untrained.add_http_beacon, held_out=True),
    "irc_bot": AttackDefinition("Malware", untrained.add_irc_bot, held_out=True),
    "remote_access_trojan": AttackDefinition("Malware", untrained.add_remote_access_trojan, held_out=True),
    "reverse_shell": AttackDefinition("Malware", untrained.add_reverse_shell, held_out=True),
    "udp_exfiltration": AttackDefinition("Other", untrained.add_udp_exfiltration, held_out=True),
    "controller_stop": AttackDefinition("Other", untrained.add_controller_stop, held_out=True),
}
ATTACKS = BASIC_ATTACKS | EXTENDED_ATTACKS | _UNTRAINED_ATTACKS
