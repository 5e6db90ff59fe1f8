"""Counts evidence that a host claims another's address, or the role of router, by ARP or neighbour discovery."""

from edge_agent.sensor.flows import tables as flow_tables
from edge_agent.sensor.flows.endpoints import Endpoints
from edge_agent.sensor.flows.tables import (
    LONG_DECAY_SECONDS,
    MEDIUM_DECAY_SECONDS,
    VLAN_COUNT,
    CounterKind,
    FlowTables,
    add_count,
    clip_count,
    hash_pair,
    round_count,
)
from edge_agent.sensor.hash_table import StructuredRecord
from edge_agent.sensor.protocols import ARP_REPLY, ARP_REQUEST
from models.kernels.decorators import compile_inline

_ROUTER_SOLICITATION, _ROUTER_ADVERTISEMENT, _NEIGHBOUR_SOLICITATION, _NEIGHBOUR_ADVERTISEMENT = 133, 134, 135, 136
_OVERRIDE_FLAG, _SOLICITED_FLAG, _HIGH_PREFERENCE = 1, 2, 9  # nd.flags
# A host with two interfaces on one link sends ordinary ARP requests for an address from either.
_REQUEST_CLAIM_WEIGHT = 0.3
# A failover announces its address in a few bursts, right after the move.
_FAILOVER_SECONDS, _FAILOVER_ANNOUNCEMENT_WEIGHT = 11.0, 0.2
# Announcements are counted for this long after a move, and only if the previous owner was active this recently.
_MAX_MOVE_AGE_SECONDS = 120.0
_MAX_SOLICITATION_AGE_SECONDS = 1.0
_EQUAL_ROUTER_WEIGHT = 0.1  # a redundant router advertises no more than once in 3 seconds


@compile_inline
def track_mac(
    tables: FlowTables, packet: StructuredRecord, row: StructuredRecord, source: int, is_solicited: bool, now: float
) -> None:
    """Write the MAC features of an ARP packet, or of any frame whose source address recently changed its MAC."""
    host, address = flow_tables.lookup_host(tables, source, now), packet.source_mac[0]
    mac_changed = host.mac != 0 and host.mac != address
    host.mac = address
    host.mac_changes += mac_changed
    row.address_moves = round_count(host.mac_changes)
    if not (row.arp_opcode or row.address_moves):
        return
    mac = flow_tables.lookup_mac(tables, address, now)
    mac.address_takeovers += mac_changed
    if row.arp_opcode:
        claim = flow_tables.lookup_pair(tables, address, source, now)
        row.mac_claims = round_count(mac.claims - claim.recency)
        mac.claims += 1 - claim.recency
        claim.recency = 1
        if not row.eth_dst_ig:
            mac.unicast_requests += row.arp_opcode == ARP_REQUEST
            mac.unsolicited_replies += row.arp_opcode == ARP_REPLY and not is_solicited
    row.mac_taken = round_count(mac.address_takeovers)
    row.mac_unicast_requests = round_count(mac.unicast_requests)
    row.mac_unasked_replies = round_count(mac.unsolicited_replies)


@compile_inline
def track_address_owner(
    tables: FlowTables,
    packet: StructuredRecord,
    detail: StructuredRecord,
    row: StructuredRecord,
    endpoints: Endpoints,
    is_solicited: bool,
    now: float,
) -> None:
    """Record which MAC uses an address, and write the address columns on a claim: a message that overwrites caches.

    A failover or a new DHCP lease moves an address once. A spoofer must retake it, or keep announcing it.
    """
    address, mac, icmp_type = endpoints.source, packet.source_mac[0], int(row.icmpv6_type)
    claim_weight, is_announcement, is_irregular = 0.0, False, False
    if row.arp_opcode:
        is_announcement = row.arp_gratuitous != 0 or (row.arp_opcode == ARP_REPLY and not is_solicited)
        is_request_claim = row.arp_opcode == ARP_REQUEST and row.mac_claims > 0
        claim_weight = 1.0 if is_announcement else _REQUEST_CLAIM_WEIGHT if is_request_claim else 0.0
        if row.arp_opcode == ARP_REPLY and not (is_solicited or row.eth_dst_ig):
            # Every reply is unsolicited in a one-way view, but a host refreshes an entry only a few times a minute.
            kind, key = CounterKind.REPEATED_REPLIES.value, hash_pair(hash_pair(address, endpoints.destination), mac)
            row.address_repeats = clip_count(add_count(tables, kind, key, 1.0, MEDIUM_DECAY_SECONDS, now))
    elif icmp_type == _NEIGHBOUR_ADVERTISEMENT and int(row.nd_flags) & _OVERRIDE_FLAG:
        address, mac = hash_pair(detail.nd_target[0], detail.nd_target[1]), detail.link_mac
        claim_weight, is_announcement = 1.0, not int(row.nd_flags) & _SOLICITED_FLAG
        # RFC 4861 sends an unsolicited advertisement to all nodes, never to one.
        is_irregular = is_announcement and not row.flow_multicast
    elif icmp_type in (_ROUTER_SOLICITATION, _ROUTER_ADVERTISEMENT):
        _track_router(tables, detail, row, mac, now)
        if icmp_type == _ROUTER_ADVERTISEMENT:
            claim_weight, is_announcement = 1.0, not row.nd_router_lifetime

    host = flow_tables.lookup_host(tables, address, now)
    # A routed frame has the router's MAC, so only address resolution changes a known owner.
    is_resolution = row.arp_opcode != 0 or claim_weight > 0 or icmp_type == _NEIGHBOUR_SOLICITATION
    has_moved = is_resolution and host.owner_mac != 0 and host.owner_mac != mac
    if has_moved and now - host.owner_seen_at < _MAX_MOVE_AGE_SECONDS and now >= host.contested_until:
        host.contested_until = now + _MAX_MOVE_AGE_SECONDS
    if has_moved or host.owner_mac in (0, mac):
        host.owner_mac, host.owner_seen_at = mac, now
    if not claim_weight:
        return
    # Each MAC has its own counts, so that the owner's messages do not inherit the spoofer's.
    key, kind = hash_pair(address, mac), CounterKind.TAKEOVERS.value
    amount = claim_weight if has_moved else 0.0
    row.address_takeovers = clip_count(add_count(tables, kind, key, amount, LONG_DECAY_SECONDS, now))
    if is_announcement and (now < host.contested_until or is_irregular):
        is_failover = host.contested_until - now > _MAX_MOVE_AGE_SECONDS - _FAILOVER_SECONDS
        kind, amount = CounterKind.ANNOUNCEMENTS.value, _FAILOVER_ANNOUNCEMENT_WEIGHT if is_failover else 1.0
        row.address_announcements = clip_count(add_count(tables, kind, key, amount, LONG_DECAY_SECONDS, now))


@compile_inline
def _track_router(tables: FlowTables, detail: StructuredRecord, row: StructuredRecord, mac: int, now: float) -> None:
    """Count unsolicited advertisements that outrank the VLAN's first default router, while its lifetime lasts."""
    vlan_id = int(detail.vlan_id) % VLAN_COUNT
    router, is_preferred = tables.routers[vlan_id], row.nd_flags == _HIGH_PREFERENCE
    if row.icmpv6_type == _ROUTER_SOLICITATION:
        router.solicited_until = now + _MAX_SOLICITATION_AGE_SECONDS
    elif router.mac == mac or now >= router.expires_at:
        router.mac, router.expires_at, router.is_preferred = mac, now + row.nd_router_lifetime, is_preferred
    elif row.nd_router_lifetime and now >= router.solicited_until:
        amount = 1.0 if is_preferred and not router.is_preferred else _EQUAL_ROUTER_WEIGHT
        kind = CounterKind.RIVAL_ADVERTISEMENTS.value
        row.router_rivals = clip_count(add_count(tables, kind, vlan_id, amount, MEDIUM_DECAY_SECONDS, now))
