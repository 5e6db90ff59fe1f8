"""Follows the chain's head. One thread calls the methods; other threads may read the public attributes."""

import logging
import time
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from chain.cid import Cid
from chain.errors import NotFoundError, RejectedError
from chain.records.certificate import Certificate
from chain.records.roster import Roster
from chain.registry import RoundRegistry
from fog_gateway.ledger.block_store import BlockCache
from fog_gateway.ledger.journal import MAX_JOURNAL_ROUNDS, Journal
from fog_gateway.ledger.round_loader import load_round
from fog_gateway.rounds.parent_state import ParentState
from wire.storage.state_file import StateFile

log = logging.getLogger(__name__)

# A reorganization can replace the head without changing the contract's state, so the logs are still read this often.
MAX_SYNC_INTERVAL_SECONDS = 60


class ChainFollower:
    def __init__(
        self,
        registry: RoundRegistry,
        block_cache: BlockCache,
        state_directory: Path | None = None,
        finality_blocks: int = 0,
    ) -> None:
        self.registry, self.block_cache = registry, block_cache
        self._finality_blocks = finality_blocks
        self._journal_file = StateFile(state_directory and state_directory / "journal.json", Journal)
        journal = self._journal_file.load_record(Journal.verify_records)
        # The file of another anchor stays until this anchor's chain is read, since the settings may be wrong.
        self.journal = journal if journal and journal.anchor == registry.anchor else Journal(registry.anchor)
        # Cached because `sync_journal` and `load_parent_state` verify the same certificate.
        self._verify_signatures = lru_cache(1)(Certificate.verify_signatures)
        self.parent_state: ParentState | None = None
        self.lost_records: list[Roster | Certificate] = []  # missing from the chain when it was last read
        self._is_journal_current = False
        self._polled_state: object = None
        self._next_sync_time = 0.0

    def refresh_parent_state(self) -> ParentState:
        self.sync_journal()
        return self.load_parent_state()

    def poll_state(self) -> None:
        """Call `sync_journal` unless the contract's state is unchanged, so that an idle poll is one request."""
        state, now = self.registry.read_state(), time.monotonic()
        if not self._is_journal_current or state != self._polled_state or now >= self._next_sync_time:
            self.sync_journal()
            self._polled_state, self._next_sync_time = state, now + MAX_SYNC_INTERVAL_SECONDS

    def sync_journal(self) -> None:
        """Add the chain's head to the journal if it is signed, final, and not behind the journal's head."""
        self._is_journal_current = False
        certificate, roster, block_number = self.registry.get_tip()
        journal = self.journal
        lost_records: list[Roster | Certificate] = []
        if not self._is_journal_head(certificate, roster):
            roster.verify_signatures(journal.anchor)
            journal.check_roster(roster)
            rosters = {roster.epoch: roster}
            self._verify_certificate(certificate, rosters)
            lost_records = journal.find_lost_records(certificate.head, roster)
            if lost_records and not self.lost_records:
                message = "The chain has reverted to round %d of epoch %d. Resubmitting the lost records."
                log.warning(message, certificate.head.round, roster.epoch)
            if not lost_records and (
                not self._finality_blocks or self.registry.get_block_number() >= block_number + self._finality_blocks
            ):
                # Checked last: a lost rotation must be resubmitted, whatever was published since.
                journal.check_head(certificate, rosters[certificate.head.epoch])
                self.journal = journal.with_certificates(
                    self._fetch_missed_certificates(certificate, rosters), rosters.values()
                )
        self.lost_records = lost_records
        self._journal_file.save_record(self.journal)
        self._is_journal_current = self._is_journal_head(certificate, roster)

    def _is_journal_head(self, certificate: Certificate, roster: Roster) -> bool:
        return (self.journal.certificates[-1:], self.journal.rosters[-1:]) == ((certificate,), (roster,))

    def load_parent_state(self) -> ParentState:
        """Return the journal's head with its blocks, without reading the chain. Raises ChainError or DataError."""
        journal, previous_state = self.journal, self.parent_state
        if not journal.certificates:
            raise NotFoundError(
                f"No round has {self._finality_blocks} blocks on top of it yet. "
                "On a chain that makes blocks only on demand, set `finality` to 0."
            )
        certificate, roster = journal.certificates[-1], journal.rosters[-1]
        if previous_state and (previous_state.certificate, previous_state.current_roster) == (certificate, roster):
            return previous_state
        head = certificate.head
        if (head_roster := journal.get_roster(head.epoch)) is None:
            raise RejectedError(
                f"{self._journal_file.path} has no roster {head.epoch}. Remove it, and restart the gateway."
            )
        self._verify_signatures(certificate, journal.anchor, head_roster)
        head_blocks: dict[Cid, bytes] = {}

        def fetch_block(cid: Cid, max_bytes: int) -> bytes:
            return head_blocks.setdefault(cid, self.block_cache.fetch_block(cid, max_bytes))

        state = load_round(journal.anchor, certificate, head_roster, fetch_block, previous_state)
        if (validation_cid := state.manifest.validation) not in head_blocks:  # reused from `previous_state`
            head_blocks[validation_cid] = self.block_cache.head_blocks[validation_cid]
        self.parent_state = replace(state, current_roster=roster)
        self.block_cache.head_blocks = head_blocks
        return self.parent_state

    def _verify_certificate(self, certificate: Certificate, rosters: dict[int, Roster]) -> None:
        """Verify `certificate`, and add the verified rosters from its epoch onward to `rosters`."""
        anchor, head = self.registry.anchor, certificate.head
        if head.epoch > max(rosters):
            raise RejectedError(f"The chain node returned round {head.round} without a roster of epoch {head.epoch}.")
        for epoch in range(min(rosters) - 1, head.epoch - 1, -1):
            roster = self.registry.get_roster(epoch)
            self.journal.check_roster(roster)
            roster.verify_signatures(anchor)
            rosters[epoch + 1].verify_extends(roster.succession)
            rosters[epoch] = roster
        self._verify_signatures(certificate, anchor, rosters[head.epoch])

    def _fetch_missed_certificates(
        self, latest_certificate: Certificate, rosters: dict[int, Roster]
    ) -> list[Certificate]:
        """Return `latest_certificate`, preceded by as many missed certificates as the node provides."""
        certificates = [latest_certificate]
        while self.journal.certificates and len(certificates) < MAX_JOURNAL_ROUNDS:
            head = certificates[0].head
            if head.round <= self.journal.certificates[0].head.round or self.journal.contains_parent(head):
                break
            try:
                parent_certificate = self.registry.get_certificate(head.round - 1)
                self._verify_certificate(parent_certificate, rosters)
                self.journal.check_head(parent_certificate, rosters[parent_certificate.head.epoch])
            except NotFoundError, RejectedError:
                break
            if parent_certificate.head.manifest != head.parent:
                break
            certificates.insert(0, parent_certificate)
        return certificates
