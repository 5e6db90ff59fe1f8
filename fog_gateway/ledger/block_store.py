"""A gateway's blocks: the head's are in memory, others are in its store, and missing ones come from peers."""

import queue
import threading
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence

from chain.cid import Cid, verify_content
from chain.errors import ChainError, NotFoundError
from chain.records.certificate import Certificate
from chain.stores.store import BlockSource, ContentStore, fetch_from_sources
from fog_gateway.ledger.retention import BlockRetention
from fog_gateway.rounds.parent_state import ParentState
from wire.errors import WireError

INITIAL_HEDGE_DELAY_SECONDS = 0.5  # doubles for each source, so few requests run concurrently
FETCH_TIMEOUT_SECONDS = 150
MAX_CALLS_PER_SOURCE = 4


class BlockCache:
    def __init__(self, store: ContentStore, peer_sources: Sequence[BlockSource]) -> None:
        """`peer_sources` is read at each fetch, so the caller may mutate it."""
        self._store, self._peer_sources = store, peer_sources
        self._call_slots: defaultdict[BlockSource, threading.Semaphore] = defaultdict(
            lambda: threading.Semaphore(MAX_CALLS_PER_SOURCE)
        )
        self.head_blocks: Mapping[Cid, bytes] = {}

    def get_local_block(self, cid: Cid, max_bytes: int) -> bytes:
        """Return the block `cid` from memory or the store, without querying peers."""
        data = self.head_blocks.get(cid)
        return self._store.get_block(cid, max_bytes) if data is None else verify_content(cid, data, max_bytes)

    def fetch_block(self, cid: Cid, max_bytes: int) -> bytes:
        """Return the block `cid` from the first source that has it.

        The next source is queried after `hedge_delay`. Raises NotFoundError if all fail, or after
        FETCH_TIMEOUT_SECONDS.
        """
        if cid in self.head_blocks:
            return self.get_local_block(cid, max_bytes)
        responses: queue.SimpleQueue[bytes | str] = queue.SimpleQueue()

        def query_source(source: BlockSource, call_slots: threading.Semaphore) -> None:
            try:
                responses.put(fetch_from_sources([source], cid, max_bytes, (WireError,)))
            except ChainError as error:
                responses.put(str(error))
            finally:
                call_slots.release()

        errors: list[str] = []
        pending_sources = [
            (source, self._call_slots[source]) for source in (self._store.get_block, *self._peer_sources)
        ]
        source_count, hedge_delay = len(pending_sources), INITIAL_HEDGE_DELAY_SECONDS
        deadline = time.monotonic() + FETCH_TIMEOUT_SECONDS
        while len(errors) < source_count and (remaining_seconds := deadline - time.monotonic()) > 0:
            if pending_sources:
                source, call_slots = pending_sources.pop(0)
                if call_slots.acquire(blocking=False):
                    threading.Thread(target=query_source, args=(source, call_slots), daemon=True).start()
                else:
                    responses.put(f"A source has {MAX_CALLS_PER_SOURCE} requests pending.")
            try:
                response = responses.get(timeout=min(hedge_delay, remaining_seconds))
            except queue.Empty:
                hedge_delay *= 2
                continue
            if isinstance(response, bytes):
                return response
            errors.append(response)
        raise NotFoundError(" ".join(sorted(errors)) or f"No source returned {cid} within {FETCH_TIMEOUT_SECONDS} s.")


class BlockWriter:
    """Writes and prunes the store. An instance is not thread-safe."""

    def __init__(self, store: ContentStore, retention: BlockRetention | None = None) -> None:
        self._store, self._retention = store, retention
        self._stored_head_cids: set[Cid] = set()

    def store_blocks(self, blocks: Sequence[bytes], parent_state: ParentState | None = None) -> None:
        """Store `blocks`, which belong to the round after `parent_state`."""
        if self._retention and parent_state:
            self._retention.track_blocks(blocks, parent_state.manifest.round + 1)
        for block in blocks:
            self._store.put_block(block)

    def reconcile_store(
        self, head_blocks: Mapping[Cid, bytes], parent_state: ParentState | None, certificates: Sequence[Certificate]
    ) -> None:
        """Remove expired blocks, which may free disk space, and then store `head_blocks`."""
        if self._retention and parent_state:
            self._retention.prune_blocks(parent_state.manifest, certificates)
        self._stored_head_cids &= head_blocks.keys()
        for cid in head_blocks.keys() - self._stored_head_cids:
            self._stored_head_cids.add(self._store.put_block(head_blocks[cid]))
