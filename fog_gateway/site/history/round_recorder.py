"""Copies the journal's rounds into the history database, with data from their manifests and receipts."""

import time
from collections.abc import Callable, Mapping

from chain.cid import Cid
from chain.errors import ChainError
from chain.keys import Address
from chain.records.certificate import Certificate
from chain.records.manifest import MAX_MANIFEST_BYTES, Manifest
from chain.records.roster import list_owners
from chain.registry import RegistryReceipt
from fog_gateway.ledger.journal import MAX_JOURNAL_ROUNDS, Journal
from fog_gateway.site.history.database import HistoryDatabase
from fog_gateway.site.schemas import Exclusion, Round, Score
from wire.service.error_log import RepeatedErrorLog

INITIAL_RETRY_DELAY_SECONDS = 2
MAX_RETRY_DELAY_SECONDS = 3600


class RoundRecorder:
    def __init__(
        self,
        history: HistoryDatabase,
        site_names: Mapping[Address, str],
        fetch_block: Callable[[Cid, int], bytes],
        fetch_receipt: Callable[[int], RegistryReceipt],
    ) -> None:
        self._history, self._site_names = history, site_names
        self._fetch_block, self._fetch_receipt = fetch_block, fetch_receipt
        stored_rounds = history.list_rounds(limit=MAX_JOURNAL_ROUNDS).items
        self._recorded_cids = {round_record.manifest for round_record in stored_rounds if round_record.transaction}
        self._retries: dict[Cid, tuple[float, float]] = {}  # (next attempt time, backoff delay)
        self._error_log = RepeatedErrorLog("The round history is complete again.")

    def record_missing_round(self, journal: Journal) -> bool:
        """Try to record the newest missing round that is not in backoff. Return whether there was one."""
        certificates_by_cid = {certificate.head.manifest: certificate for certificate in reversed(journal.certificates)}
        self._recorded_cids &= certificates_by_cid.keys()
        self._retries = {cid: retry for cid, retry in self._retries.items() if cid in certificates_by_cid}
        for cid, certificate in certificates_by_cid.items():
            retry_time, retry_delay = self._retries.get(cid, (0, INITIAL_RETRY_DELAY_SECONDS / 2))
            if cid in self._recorded_cids or time.monotonic() < retry_time:
                continue
            try:
                self._record_round(certificate, journal)
            except ChainError as error:
                if cid not in self._retries:
                    self._error_log.log_failure(f"Cannot record round {certificate.head.round}. {error}")
                retry_delay = min(2 * retry_delay, MAX_RETRY_DELAY_SECONDS)
                self._retries[cid] = time.monotonic() + retry_delay, retry_delay
            else:
                self._recorded_cids.add(cid)
                if self._recorded_cids == certificates_by_cid.keys():
                    self._error_log.log_recovery()
            return True
        return False

    def _record_round(self, certificate: Certificate, journal: Journal) -> None:
        head = certificate.head
        self._history.delete_rounds_after(journal.certificates[-1].head.round)
        round_record = next(iter(self._history.list_rounds(head.round + 1, 1).items), None)
        if round_record is None or round_record.manifest != head.manifest:
            manifest = Manifest.from_bytes(self._fetch_block(head.manifest, MAX_MANIFEST_BYTES))
            round_record = self._build_round(certificate, manifest, journal)
            self._history.upsert_round(round_record)  # Stored first, in case the chain is unreachable.
        receipt = self._fetch_receipt(head.round)
        self._history.upsert_round(
            round_record.model_copy(update={"transaction": receipt.transaction or None, "gas": receipt.gas})
        )

    def _build_round(self, certificate: Certificate, manifest: Manifest, journal: Journal) -> Round:
        owner_addresses = list_owners(journal.anchor, journal.succession)

        def get_name(address: Address) -> str:
            return "owner" if address in owner_addresses else self._site_names.get(address, address)

        row_count = max(manifest.rows, 1)
        return Round(
            round=certificate.head.round,
            epoch=certificate.head.epoch,
            time=time.time(),
            kind=manifest.kind,
            leader=get_name(manifest.leader),
            signers=sorted(map(get_name, certificate.recover_signers(journal.anchor))),
            scores=[
                Score(
                    site=get_name(signed_input.gateway),
                    accuracy=score / row_count if signed_input.update else None,
                    agents=signed_input.agents,
                )
                for signed_input, score in zip(manifest.inputs, manifest.scores, strict=True)
            ],
            exclusions=[
                Exclusion(site=get_name(exclusion.sender), reason=exclusion.reason) for exclusion in manifest.excluded
            ]
            + [
                Exclusion(site=get_name(signed_input.gateway), agent=exclusion.sender, reason=exclusion.reason)
                for signed_input in manifest.inputs
                for exclusion in signed_input.excluded
            ],
            cid=manifest.model,
            manifest=certificate.head.manifest,
            validation_accuracy=manifest.correct / row_count,
        )
