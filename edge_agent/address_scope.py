"""Classifies IP addresses by their first 16 bits."""

from ipaddress import ip_network

import numpy as np

from models.arrays import AnyArray
from wire.messages.addresses import PRIVATE_NETWORKS

PUBLIC, PRIVATE, MULTICAST, UNSPECIFIED = range(4)

_NETWORKS_BY_SCOPE = {
    PRIVATE: " ".join(map(str, PRIVATE_NETWORKS)),
    MULTICAST: "224.0.0.0/4 255.255.0.0/16 ff00::/8",
    UNSPECIFIED: "0.0.0.0/16",
}


def _build_scope_table(ip_version: int) -> AnyArray:
    table = np.full(1 << 16, PUBLIC, np.uint8)
    for scope, networks in _NETWORKS_BY_SCOPE.items():
        for network in map(ip_network, networks.split()):
            if network.version == ip_version:
                first = int.from_bytes(network.network_address.packed[:2])
                table[first : first + (1 << 16 - network.prefixlen)] = scope
    return table


_IPV4_SCOPES, _IPV6_SCOPES = _build_scope_table(4), _build_scope_table(6)


def classify_addresses(addresses: AnyArray) -> AnyArray:
    """Return the scope of each 16-byte address. An absent address is UNSPECIFIED."""
    words = addresses.view(">u2")
    return np.where(words[:, 0], _IPV6_SCOPES.take(words[:, 0]), _IPV4_SCOPES.take(words[:, 6]))
