"""Bounds a gateway's store by removing the blocks that only old rounds need.

It removes only blocks that this gateway stored or that a head referenced, and never a validation set or the manifest
of a committed round. An instance is not thread-safe.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from chain.cid import Cid, CidField, compute_cid
from chain.errors import RejectedError
from chain.records.certificate import Certificate
from chain.records.manifest import Manifest
from chain.stores.store import ContentStore
from wire.storage.state_file import StateFile

MAX_REMOVALS_PER_PRUNE = 64


class _Index(msgspec.Struct, frozen=True):
    blocks: dict[CidField, int] = {}  # with the last round that needs each
    proposals: dict[CidField, int] = {}  # manifests of rounds that are not decided yet
    version: Literal[1] = 1


class BlockRetention:
    def __init__(self, store: ContentStore, retention_rounds: int, index_path: Path | None) -> None:
        self._store = store
        self._retention_rounds = retention_rounds
        self._index_file = StateFile(index_path, _Index)
        self._index = self._index_file.load_record() or _Index()

    def track_blocks(self, blocks: Sequence[bytes], round_number: int) -> None:
        """Index `blocks`. Call this before storing them, so that a crash in between leaks no block."""
        for block in blocks:
            try:
                proposal = {compute_cid(block): Manifest.from_bytes(block).round}
                self._index = replace(self._index, proposals=self._index.proposals | proposal)
            except RejectedError:
                self._retain_blocks([compute_cid(block)], round_number)
        self._index_file.save_record(self._index)

    def prune_blocks(self, head_manifest: Manifest, certificates: Sequence[Certificate]) -> None:
        update_cids = [signed_input.update for signed_input in head_manifest.inputs if signed_input.update]
        self._retain_blocks([head_manifest.model, *update_cids], head_manifest.round)
        self._resolve_proposals(head_manifest.round, certificates)
        blocks = dict(self._index.blocks)
        expired_cids = [
            cid for cid, round_number in blocks.items() if round_number <= head_manifest.round - self._retention_rounds
        ]
        try:
            for cid in expired_cids[:MAX_REMOVALS_PER_PRUNE]:
                if cid != head_manifest.validation:
                    self._store.remove_block(cid)
                del blocks[cid]
        finally:
            self._index = replace(self._index, blocks=blocks)
            self._index_file.save_record(self._index)

    def _retain_blocks(self, cids: Iterable[Cid], round_number: int) -> None:
        blocks = self._index.blocks
        self._index = replace(self._index, blocks=blocks | {cid: max(round_number, blocks.get(cid, 0)) for cid in cids})

    def _resolve_proposals(self, head_round: int, certificates: Sequence[Certificate]) -> None:
        """A proposal that is known to have lost expires like any block. Other decided ones are never removed."""
        committed_by_round = {certificate.head.round: certificate.head.manifest for certificate in certificates}
        proposals = self._index.proposals
        self._retain_blocks(
            [cid for cid, round_number in proposals.items() if committed_by_round.get(round_number, cid) != cid],
            head_round,
        )
        committed_cids = set(committed_by_round.values())
        self._index = _Index(
            {cid: round_number for cid, round_number in self._index.blocks.items() if cid not in committed_cids},
            {cid: round_number for cid, round_number in proposals.items() if round_number > head_round},
        )
