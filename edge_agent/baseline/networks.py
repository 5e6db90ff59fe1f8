"""Decides which addresses belong to the site: private ones, configured networks, and public ones seen on the link."""

from collections.abc import Container, Sequence
from ipaddress import ip_network

import numpy as np

from edge_agent.address_scope import PRIVATE, PUBLIC, classify_addresses
from edge_agent.alerts.host_group import get_mac_keys
from edge_agent.packet_filter import RowMask, match_network
from edge_agent.row_batch import RowBatch
from models.arrays import AnyArray
from wire.messages.packets import ETHER_TYPE_ARP, PacketRecords, format_address, pack_address

MAX_LEARNT_NETWORKS = 256

# A sender sets one of these TTLs, and each router lowers it by one. Some embedded stacks start at 60.
_INITIAL_TTLS = (64, 128, 255)
_ROUTED_TTLS = sorted({ttl - hop_count for ttl in _INITIAL_TTLS for hop_count in range(1, 31)} - {60, 100})
_IS_INITIAL_TTL, _IS_ROUTED_TTL = (np.isin(np.arange(256), ttls) for ttls in (_INITIAL_TTLS, _ROUTED_TTLS))
_IPV4_PREFIX_MASK = np.uint64((1 << 56) - 1)  # clears the last byte of a little-endian word


def match_routed_rows(row_batch: RowBatch) -> RowMask:
    """Return whether each packet has passed a router, so that its source MAC address is the router's."""
    return _IS_ROUTED_TTL[_get_ttls(row_batch)]


def _get_ttls(row_batch: RowBatch) -> AnyArray:
    return row_batch.get_integers("ip.ttl", 255) | row_batch.get_integers("ipv6.hlim", 255)


def _compute_prefix_keys(addresses: AnyArray) -> AnyArray:
    """Return a uint64 for each address's /24 or /64 prefix."""
    halves = addresses.view("<u8")
    return np.where(halves[:, 0], halves[:, 0], halves[:, 1] & _IPV4_PREFIX_MASK)


class SiteNetworks:
    def __init__(self, configured_networks: Sequence[str] = ()) -> None:
        self._configured_networks = configured_networks
        self.mac_by_network: dict[str, int] = {}  # each learnt network, and the MAC address that revealed it
        self._prefix_keys: AnyArray = np.empty(0, np.uint64)

    def add_network(self, network: str, mac: int) -> None:
        self.mac_by_network[network] = mac
        if len(self.mac_by_network) > MAX_LEARNT_NETWORKS:
            del self.mac_by_network[next(iter(self.mac_by_network))]
        packed = b"".join(pack_address(name.partition("/")[0]) for name in self.mac_by_network)
        self._prefix_keys = _compute_prefix_keys(np.frombuffer(packed, np.uint8).reshape(-1, 16))

    def classify_addresses(self, packets: PacketRecords, address_field: str) -> AnyArray:
        """Return the scope of each packet's `address_field`. Every address of the site is PRIVATE."""
        scopes = classify_addresses(packets[address_field])
        is_public = scopes == PUBLIC
        if len(self._prefix_keys):
            scopes[is_public & np.isin(_compute_prefix_keys(packets[address_field]), self._prefix_keys)] = PRIVATE
        for network in self._configured_networks:
            scopes[is_public & match_network(packets, address_field, network)] = PRIVATE
        return scopes

    def learn_networks(self, row_batch: RowBatch, is_unflagged: RowMask, shared_macs: Container[int]) -> None:
        """Add the public networks that `row_batch` shows to be the site's."""
        packets = row_batch.packets
        is_public = is_unflagged & (self.classify_addresses(packets, "source") == PUBLIC)
        # A NAT or proxy may deliver external packets to a private address with an initial TTL.
        is_arp = packets["ether_type"] == ETHER_TYPE_ARP
        is_candidate = is_public & (is_arp | (classify_addresses(packets["destination"]) != PRIVATE))
        if not is_candidate.any():
            return
        macs = get_mac_keys(packets)
        router_macs = macs[is_public & match_routed_rows(row_batch) & (macs != 0)]
        is_on_link = is_arp | (_IS_INITIAL_TTL[_get_ttls(row_batch)] & ~np.isin(macs, router_macs))
        for index, network in _list_networks(packets, "source", is_candidate & is_on_link):
            mac = int(macs[index])
            # A host has one IPv4 network, whereas its IPv6 prefix may change daily.
            has_network = "." in network and mac in self.mac_by_network.values()
            if is_arp[index] or not (has_network or mac in shared_macs):
                self.add_network(network, mac)
        # An industrial request that a sensor sees between two unknown networks is internal traffic.
        is_request = is_candidate & (row_batch.get_column("ics.operation") > 0)
        if is_request.any():
            for address_field in ("source", "destination"):
                is_request &= self.classify_addresses(packets, address_field) == PUBLIC
            for address_field in ("source", "destination"):
                for _, network in _list_networks(packets, address_field, is_request):
                    self.add_network(network, -1)


def _list_networks(packets: PacketRecords, address_field: str, row_mask: RowMask) -> list[tuple[int, str]]:
    """Return (row index, network) for the first few distinct prefixes of the rows in `row_mask`."""
    row_indices = np.flatnonzero(row_mask)
    _, first_indices = np.unique(_compute_prefix_keys(packets[address_field][row_indices]), return_index=True)
    networks = []
    for index in np.sort(row_indices[first_indices])[:16].tolist():
        address = format_address(packets[address_field][index].tobytes())
        networks.append((index, str(ip_network((address, 64 if ":" in address else 24), strict=False))))
    return networks
