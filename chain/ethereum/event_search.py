"""Finds a registry event by its round or epoch, on nodes that limit the block range of `eth_getLogs`."""

import threading
from collections.abc import Callable
from typing import NamedTuple

from chain.errors import NotFoundError, RejectedError
from chain.ethereum import abi
from chain.ethereum.rpc_client import EthereumClient, EventLog

# Common limits, in descending order. Nodes share no error code for the limit, so any rejection selects the next one.
BLOCK_RANGE_LIMITS = (100_000, 10_000, 5_000, 2_000, 1_000, 500, 100, 50, 10, 5, 1)
MAX_SEARCH_STEPS = 100_000
MAX_CACHED_POSITIONS = 64


class EventPosition(NamedTuple):
    """`number` is the event's round or epoch. Both fields are monotonic over the events of one type."""

    number: int
    block_number: int


class EventSearch:
    """Searches the logs of one event type. Instances are thread-safe."""

    def __init__(
        self, client: EthereumClient, contract: str, event: str, read_position: Callable[[int], EventPosition]
    ) -> None:
        """`read_position(block_number)` returns the latest event as of that block, or raises RejectedError."""
        self._client, self._contract, self._event, self._read_position = client, contract, event, read_position
        self._max_block_range = BLOCK_RANGE_LIMITS[0]
        self._cache_lock = threading.Lock()
        self._cached_blocks: dict[int, int] = {}  # by event number, least recently used first

    def find_log(self, number: int, origin: EventPosition, latest: EventPosition) -> EventLog:
        """Return the log of event `number`, where `origin` is the deployment. Raises NotFoundError if it is absent."""
        if number == latest.number:
            origin = latest
        with self._cache_lock:
            cached_positions = [
                EventPosition(*entry)
                for entry in self._cached_blocks.items()
                if origin.block_number <= entry[1] <= latest.block_number and number != latest.number
            ]
        lower = max([origin, *(position for position in cached_positions if position.number <= number)])
        upper = min([latest, *(position for position in cached_positions if position.number >= number)])
        log = self._search_between(number, lower, upper)
        if log is None and (lower, upper) != (origin, latest):  # A reorganization invalidates cached positions.
            with self._cache_lock:
                self._cached_blocks.clear()
            log = self._search_between(number, origin, latest)
        if log is None:
            raise NotFoundError(
                f"The node at {self._client.redacted_url} has no event {self._event} {number}.",
                hint="Use a node that retains logs.",
            )
        with self._cache_lock:
            self._cached_blocks.pop(number, None)
            self._cached_blocks[number] = int(log.block_number, 16)
            if len(self._cached_blocks) > MAX_CACHED_POSITIONS:
                del self._cached_blocks[next(iter(self._cached_blocks))]
        return log

    def _search_between(self, number: int, lower: EventPosition, upper: EventPosition) -> EventLog | None:
        """Scan from the bound whose number is nearer to `number`, and bisect if the node has historical state."""
        from_block, to_block = lower.block_number, upper.block_number
        is_ascending = number - lower.number <= upper.number - number
        topics, max_range = abi.encode_event_topics(self._event, number), self._max_block_range
        should_bisect = True
        for _ in range(MAX_SEARCH_STEPS):
            if (block_count := min(max_range, to_block - from_block + 1)) <= 0:
                break
            start_block = from_block if is_ascending else to_block - block_count + 1
            try:
                logs = self._client.get_logs(self._contract, topics, start_block, start_block + block_count - 1)
            except RejectedError:
                if block_count == 1:
                    raise
                max_range = next(limit for limit in BLOCK_RANGE_LIMITS if limit < block_count)
                continue
            self._max_block_range = max_range  # Stored only on success: a rejection may have another cause.
            if logs:
                return logs[-1]
            if is_ascending:
                from_block += block_count
            else:
                to_block -= block_count
            if should_bisect:
                from_block, to_block = self._bisect_state(number, from_block, to_block)
                should_bisect = False
        return None

    def _bisect_state(self, number: int, from_block: int, to_block: int) -> tuple[int, int]:
        """Return a subrange that contains event `number`. Stops at the first block whose state is pruned."""
        while to_block - from_block >= self._max_block_range:
            middle_block = (from_block + to_block) // 2
            try:
                position = self._read_position(middle_block)
            except RejectedError, NotFoundError:
                break
            if position.number == number:
                return position.block_number, position.block_number
            if position.number < number:
                from_block = middle_block + 1
            else:
                to_block = min(middle_block, position.block_number)
        return from_block, to_block
