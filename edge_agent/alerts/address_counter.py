"""Counts the rows of each address at one end of an incident."""

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np

from edge_agent.alerts.address_ranges import AddressSet
from edge_agent.alerts.host_group import compute_host_keys
from models.arrays import AnyArray
from wire.messages.alerts import MAX_LISTED_ADDRESSES
from wire.messages.packets import format_address

_MAX_COUNTED_ADDRESSES = 64


class AddressCounter:
    """Counts the most frequent addresses in bounded memory. The counts are lower bounds after an eviction."""

    def __init__(self) -> None:
        self.counts: Counter[bytes] = Counter()
        self._address_set: AddressSet | None = None  # None while the top counts have every address

    def add_addresses(self, addresses: AnyArray) -> None:
        """Count `addresses`. Ties are ranked by first occurrence."""
        keys, key_indices, counts = np.unique(compute_host_keys(addresses), return_inverse=True, return_counts=True)
        first_indices = np.full(len(keys), len(addresses))
        np.minimum.at(first_indices, key_indices, np.arange(len(addresses)))
        top_indices = np.argsort(first_indices - counts * len(addresses))[:_MAX_COUNTED_ADDRESSES]
        top_indices = top_indices[keys[top_indices] != 0]
        top_addresses = addresses[first_indices[top_indices]].view("V16")[:, 0].tolist()
        self.counts.update(dict(zip(top_addresses, counts[top_indices].tolist(), strict=True)))
        if address_set := self._ensure_address_set():
            address_set.add_addresses(addresses[first_indices[keys != 0]])
        if len(self.counts) > 2 * _MAX_COUNTED_ADDRESSES:
            self.counts = Counter(dict(self.counts.most_common(_MAX_COUNTED_ADDRESSES)))

    @property
    def has_ranges(self) -> bool:
        return self._address_set is not None

    def extend_ranges(self, addresses: AnyArray) -> None:
        """Add `addresses`, which have no rows to count, to the ranges."""
        if self._address_set:
            self._address_set.add_addresses(addresses[np.unique(compute_host_keys(addresses), return_index=True)[1]])

    def restore_addresses(self, counts: Mapping[bytes, int], ranges: Iterable[str]) -> None:
        self.counts.update(counts)
        if address_set := self._ensure_address_set():
            address_set.add_ranges(ranges)

    def get_top_counts(self) -> dict[str, int]:
        return {format_address(address): count for address, count in self.counts.most_common(MAX_LISTED_ADDRESSES)}

    def format_ranges(self) -> tuple[str, ...]:
        return self._address_set.format_ranges() if self._address_set else ()

    def _ensure_address_set(self) -> AddressSet | None:
        if self._address_set is None and len(self.counts) > MAX_LISTED_ADDRESSES:
            self._address_set = AddressSet()
            self._address_set.add_addresses(np.frombuffer(b"".join(self.counts), np.uint8).reshape(-1, 16))
        return self._address_set
