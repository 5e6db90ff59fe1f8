"""Selects packets by address and port, for muting and labelling."""

from dataclasses import dataclass
from ipaddress import ip_network

import numpy as np
from numpy.typing import NDArray

from edge_agent.row_batch import RowBatch
from edge_agent.sensor.codes import SenderRole
from wire.messages.packets import PacketRecords, pack_address

RowMask = NDArray[np.bool_]


def match_network(packets: PacketRecords, address_field: str, network: str) -> RowMask:
    """Return whether each packet's `address_field` ("source" or "destination") is in the address or CIDR `network`."""
    parsed_network = ip_network(network, strict=False)
    prefix_mask = np.packbits(np.arange(128) < 128 - parsed_network.max_prefixlen + parsed_network.prefixlen)
    expected_prefix = np.frombuffer(pack_address(str(parsed_network.network_address)), np.uint8)
    matches: RowMask = (packets[address_field] & prefix_mask == expected_prefix).all(axis=1)
    return matches


def match_endpoint(packets: PacketRecords, address: str | None, port: int | None) -> RowMask:
    """Return whether each packet has `address` and `port` as its source or destination. None matches any."""
    matches = np.ones(len(packets), np.bool_)
    if address is not None:
        matches &= match_network(packets, "source", address) | match_network(packets, "destination", address)
    if port is not None:
        matches &= (packets["source_port"] == port) | (packets["destination_port"] == port)
    return matches


def match_first_replies(batch: RowBatch) -> RowMask:
    """Return a mask of the servers' first payloads. No other row of a short flow has the sizes of both directions."""
    matches: RowMask = (batch.get_column("flow.role") == SenderRole.SERVER) & (
        batch.get_column("payload.signature") > 0
    )
    return matches


@dataclass(frozen=True)
class PacketFilter:
    """Selects packets by address and port, and the first replies to them. A field that is None matches all packets."""

    source: str | None = None
    destination: str | None = None
    port: int | None = None

    def select_rows(self, batch: RowBatch) -> RowBatch:
        is_match = self._match_addresses(batch.packets, "source", "destination")
        is_match |= self._match_addresses(batch.packets, "destination", "source") & match_first_replies(batch)
        return batch.select_rows(is_match & match_endpoint(batch.packets, None, self.port))

    def _match_addresses(self, packets: PacketRecords, source_field: str, destination_field: str) -> RowMask:
        matches = np.ones(len(packets), np.bool_)
        for address_field, network in ((source_field, self.source), (destination_field, self.destination)):
            if network:
                matches &= match_network(packets, address_field, network)
        return matches

    def __str__(self) -> str:
        return "".join(f", {name} {value}" for name, value in vars(self).items() if value)
