"""The set of an incident's addresses, in bounded memory, and its description as a few ranges."""

from collections.abc import Iterable
from ipaddress import IPv6Address

import numpy as np

from edge_agent.address_scope import PRIVATE, classify_addresses
from edge_agent.alerts.host_group import compute_host_keys
from models.arrays import AnyArray
from wire.messages.addresses import IpAddress, format_range, is_private_address, parse_range
from wire.messages.alerts import MAX_ADDRESS_RANGES, MAX_RANGE_BLOCKS
from wire.messages.packets import pack_address

_BLOCK_SIZE = 256
_MAX_PUBLIC_BLOCKS = 64  # Forged sources and sweeps of the Internet must leave space for the site's own hosts.


class AddressSet:
    """Stores a bitmap for each of up to MAX_RANGE_BLOCKS blocks of 256 private addresses, and a few public ones."""

    def __init__(self) -> None:
        self._block_starts: dict[int, int] = {}  # by the host key of the block's first address
        self._bitmaps: dict[int, int] = {}  # likewise
        self._free_counts = [_MAX_PUBLIC_BLOCKS, MAX_RANGE_BLOCKS]  # of public and of private blocks

    def add_addresses(self, addresses: AnyArray) -> None:
        """Add the 16-byte `addresses`, none of which is absent. The cost grows with their number, so pass each once."""
        blocks = addresses.copy()
        last_bytes, is_private = blocks[:, -1].copy(), classify_addresses(blocks) == PRIVATE
        blocks[:, -1] = 0
        block_keys = compute_host_keys(blocks)
        may_fit = np.where(is_private, self._free_counts[1], self._free_counts[0]) > 0
        if not may_fit.all():  # A spoofed flood then needs no loop over its sources.
            may_fit |= np.isin(block_keys, np.fromiter(self._bitmaps, np.uint64))
        (indices,) = may_fit.nonzero()
        rows = zip(*(array.tolist() for array in (indices, block_keys[indices], last_bytes[indices])), strict=True)
        for index, key, last_byte in rows:
            if key not in self._bitmaps:
                if not self._free_counts[scope := int(is_private[index])]:
                    continue
                self._free_counts[scope] -= 1
                self._block_starts[key], self._bitmaps[key] = int.from_bytes(blocks[index].tobytes()), 0
            self._bitmaps[key] |= 1 << last_byte

    def add_ranges(self, ranges: Iterable[str]) -> None:
        """Add the addresses of what `format_ranges` returned."""
        for text in ranges:
            first, last = (int.from_bytes(pack_address(str(address))) for address in parse_range(text))
            packed = b"".join(value.to_bytes(16) for value in range(first, last + 1))
            self.add_addresses(np.frombuffer(packed, np.uint8).reshape(-1, 16))

    def format_ranges(self) -> tuple[str, ...]:
        """Return at most MAX_ADDRESS_RANGES ranges, in ascending order.

        Single addresses are omitted among public ones that are too scattered to store. Above the limit, the closest
        ranges within one block are joined, and then the public and the smallest ones are omitted.
        """
        ranges = self._list_exact_ranges()
        if not self._free_counts[0]:
            ranges = [item for item in ranges if any(_rank_range(item))]
        if (excess_count := len(ranges) - MAX_ADDRESS_RANGES) > 0:
            gaps = sorted((ranges[index][0] - ranges[index - 1][1], index) for index in range(1, len(ranges)))
            joined_indices = {index for gap, index in gaps[:excess_count] if gap < _BLOCK_SIZE}
            starts = [index for index in range(len(ranges)) if index not in joined_indices]
            ends = [*starts[1:], len(ranges)]
            ranges = [(ranges[start][0], ranges[end - 1][1]) for start, end in zip(starts, ends, strict=True)]
        if len(ranges) > MAX_ADDRESS_RANGES:
            ranges = sorted(sorted(ranges, key=_rank_range)[-MAX_ADDRESS_RANGES:])
        return tuple(format_range(_to_address(first), _to_address(last)) for first, last in ranges)

    def _list_exact_ranges(self) -> list[tuple[int, int]]:
        ranges: list[tuple[int, int]] = []
        for key in sorted(self._bitmaps, key=self._block_starts.__getitem__):
            start, bitmap = self._block_starts[key], self._bitmaps[key]
            while bitmap:
                carried = bitmap + (lowest_bit := bitmap & -bitmap)  # The carry clears the lowest run of set bits.
                first, last = start + lowest_bit.bit_length() - 1, start + (carried & -carried).bit_length() - 2
                bitmap &= carried
                ranges.append((ranges.pop()[0] if ranges and ranges[-1][1] + 1 == first else first, last))
        return ranges


def _rank_range(bounds: tuple[int, int]) -> tuple[bool, int]:
    return is_private_address(_to_address(bounds[0])), bounds[1] - bounds[0]


def _to_address(value: int) -> IpAddress:
    return (address := IPv6Address(value)).ipv4_mapped or address
