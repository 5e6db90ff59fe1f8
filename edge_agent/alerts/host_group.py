"""Assigns rows to an incident by their source and destination hosts."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from edge_agent.address_scope import PUBLIC, classify_addresses
from edge_agent.alerts.incident_state import HostGroupState
from edge_agent.packet_filter import RowMask
from models.arrays import AnyArray
from wire.messages.packets import PacketRecords

# If one source sent SINGLE_ATTACKER_MIN_ROWS of an incident's initial rows, the incident narrows to that source.
INITIAL_ROW_COUNT, SINGLE_ATTACKER_MIN_ROWS = 10, 8
_MAX_TARGETS, _MAX_SAVED_TARGETS = 4096, 16
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def compute_host_keys(addresses: AnyArray) -> AnyArray:
    """Return a uint64 hash of each 16-byte address, 0 for an absent one, which NumPy compares quickly."""
    halves = addresses.view(np.uint64)
    return halves[:, 0] * _HASH_MULTIPLIER ^ halves[:, 1]


def get_mac_keys(packets: PacketRecords) -> AnyArray:
    return packets["source_mac"].view("<u8")[:, 0]


@dataclass(frozen=True, eq=False)
class HostPairs:
    sources: AnyArray  # the MAC address if the frame has no IP address; 0 for a row without a packet
    destinations: AnyArray
    is_external: RowMask  # whether the source address is public

    @classmethod
    def from_packets(cls, packets: PacketRecords) -> HostPairs:
        sources = compute_host_keys(packets["source"])
        return cls(
            np.where(sources, sources, get_mac_keys(packets)),
            compute_host_keys(packets["destination"]),
            classify_addresses(packets["source"]) == PUBLIC,
        )

    def get_hosts(self) -> set[int]:
        return {*self.sources.tolist(), *self.destinations.tolist()}

    def get_row_hosts(self, row_index: int) -> set[int]:
        return {int(self.sources[row_index]), int(self.destinations[row_index])} - {0} or {0}

    def match_host(self, host: int) -> RowMask:
        is_source, is_destination = self.sources == host, self.destinations == host
        mask: RowMask = is_source | is_destination if host else is_source & is_destination
        return mask


class HostGroup:
    """An incident's hosts: a pair that narrows to the host common to its rows. An empty group matches any host.

    Rows from public and from private sources form separate groups, so that external scanners cannot hide an internal
    attacker. A flood is the exception, since its spoofed sources are of both kinds.
    """

    def __init__(self, hosts: set[int], is_external: bool, is_flood: bool = False) -> None:
        self.hosts = hosts
        self.is_external = is_external
        self._is_flood = is_flood
        self._initial_hosts = hosts
        self._initial_sources: list[int] = []
        self._targets: AnyArray | None = None  # sorted; set when the group narrows to one attacker

    @classmethod
    def from_state(cls, state: HostGroupState) -> HostGroup:
        group = cls(state.hosts, state.is_external, state.is_flood)
        group._initial_hosts, group._initial_sources = state.initial_hosts, state.initial_sources
        group._targets = None if state.targets is None else np.array(state.targets, np.uint64)
        return group

    def export_state(self) -> HostGroupState:
        targets = None if self._targets is None else self._targets[:_MAX_SAVED_TARGETS].tolist()
        return HostGroupState(
            self.hosts, self.is_external, self._is_flood, self._initial_hosts, list(self._initial_sources), targets
        )

    def match_rows(self, host_pairs: HostPairs) -> RowMask:
        if not self.hosts:
            return host_pairs.is_external if self.is_external else ~host_pairs.is_external
        mask: RowMask
        if self._targets is None:
            mask = reduce(np.logical_or, map(host_pairs.match_host, self.hosts))
            if not self._is_flood:
                is_initial_pair = reduce(np.logical_and, map(host_pairs.match_host, self._initial_hosts))
                mask &= (host_pairs.is_external == self.is_external) | is_initial_pair
            return mask
        (attacker,) = self.hosts
        mask = np.equal(host_pairs.sources, attacker)
        (reply_indices,) = (host_pairs.destinations == attacker).nonzero()
        if len(reply_indices):
            mask[reply_indices] |= _match_sorted_keys(host_pairs.sources[reply_indices], self._targets)
        return mask

    def assign_rows(self, host_pairs: HostPairs, unassigned: RowMask) -> RowMask:
        """Return a mask of the next `unassigned` rows that join the group. Call it until the mask is all false."""
        mask = self.match_rows(host_pairs) & unassigned
        if self.hosts <= {0} or not np.count_nonzero(mask):
            return mask
        if (remaining_initial_count := INITIAL_ROW_COUNT - len(self._initial_sources)) > 0:
            mask[np.flatnonzero(mask)[remaining_initial_count:]] = False
        if len(self.hosts) > 1:
            masks_by_host = {host: mask & host_pairs.match_host(host) for host in sorted(self.hosts)}
            mask = max(masks_by_host.values(), key=np.count_nonzero)
            self.hosts = {host for host, host_mask in masks_by_host.items() if not np.count_nonzero(host_mask != mask)}
        if remaining_initial_count > 0:
            self._initial_sources += host_pairs.sources[mask].tolist()
            top_source = max(self._initial_sources, key=self._initial_sources.count)
            if (
                len(self._initial_sources) == INITIAL_ROW_COUNT
                and self._initial_sources.count(top_source) >= SINGLE_ATTACKER_MIN_ROWS
                and not (self._is_flood and self.is_external)  # One reflector may send many fragments in a row.
            ):
                self.hosts, self._targets = {top_source}, np.unique(host_pairs.destinations[mask])
        if self._targets is not None and len(self._targets) < _MAX_TARGETS:
            destinations = host_pairs.destinations[mask]
            if len(new_targets := destinations[~_match_sorted_keys(destinations, self._targets)]):
                self._targets = np.union1d(self._targets, new_targets)
        return mask


def _match_sorted_keys(keys: AnyArray, sorted_keys: AnyArray) -> RowMask:
    """Return `np.isin(keys, sorted_keys)`, without sorting for each batch."""
    matches: RowMask = sorted_keys.take(sorted_keys.searchsorted(keys), mode="clip") == keys
    return matches
