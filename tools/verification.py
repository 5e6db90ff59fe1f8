"""Verifies a federation's history from genesis, trusting only its anchor.

A round is verified if its signatures are valid, it links to the previous round, every block matches its CID, and
recomputing the merge gives the same model.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Protocol

from click import UsageError

from chain.cid import Cid, compute_cid, verify_content
from chain.errors import ChainError, NotFoundError, RejectedError, UnreachableError
from chain.ethereum.rpc_client import EthereumClient
from chain.records.certificate import Certificate, Head
from chain.records.manifest import Manifest
from chain.records.roster import Anchor, Roster
from chain.registry import RoundRegistry, open_registry
from chain.stores.store import BlockSource, fetch_from_sources, open_store
from fog_gateway.ledger.round_loader import load_round
from fog_gateway.membership.members import GatewayMembers
from fog_gateway.rounds.parent_state import ParentState
from fog_gateway.rounds.validator import RoundValidator
from fog_gateway.settings import GatewaySettings
from models.errors import DataError
from models.model import MAX_MODEL_BYTES
from tools.errors import RunError
from tools.experiments.run_directory import FederationRecord
from wire.errors import WireError
from wire.messages.decoding import decode_json
from wire.rpc.client import GatewayClient
from wire.settings import loader, sections

MAX_RECORD_BYTES = 1 << 20


class RoundSource(Protocol):
    """An untrusted source of certificates, rosters and blocks."""

    anchor: Anchor
    last_round: int

    def get_certificate(self, round_number: int) -> Certificate: ...

    def get_roster(self, epoch: int) -> Roster: ...

    def fetch_block(self, cid: Cid, max_bytes: int) -> bytes:
        """Return the block, verified against `cid`."""

    def verify_model_files(self, head: Head) -> None:
        """Raise RejectedError if a file copy of the round's model differs from `head.model`."""


class RunDirectorySource:
    """The output directory of `blockhfl federate`."""

    def __init__(self, path: Path, expected_owner: str | None = None) -> None:
        self._path = path
        if not (path / "federation.json").exists():
            raise RunError(f"{path} has no federation.json. Give the --out directory of `blockhfl federate`.")
        self._federation_record = self._read_record("federation.json", FederationRecord)
        self.anchor = self._federation_record.anchor
        if expected_owner and expected_owner != self.anchor.owner:
            raise RunError(f"Round 0 fails: {path} is of owner {self.anchor.owner}, not of {expected_owner}.")
        matches = (re.fullmatch(r"([0-9]+)\.(json|safetensors)", file.name) for file in path.glob("rounds/*"))
        self.last_round = max((int(match[1]) for match in matches if match), default=0)

    def get_certificate(self, round_number: int) -> Certificate:
        return self._read_record(f"rounds/{round_number}.json", Certificate)

    def get_roster(self, epoch: int) -> Roster:
        for roster in self._federation_record.rosters:
            if roster.epoch == epoch:
                return roster
        raise RejectedError(f"federation.json has no roster of epoch {epoch}.")

    def fetch_block(self, cid: Cid, max_bytes: int) -> bytes:
        return verify_content(cid, self._read_file(f"blocks/{cid}", max_bytes), max_bytes)

    def verify_model_files(self, head: Head) -> None:
        final_model_names = ["model.safetensors"] if head.round == self.last_round else []
        for name in (f"rounds/{head.round}.safetensors", *final_model_names):
            if compute_cid(self._read_file(name, MAX_MODEL_BYTES)) != head.model:
                raise RejectedError(f"{name} is not the certified model, {head.model}.")

    def _read_record[Record: (Certificate, FederationRecord)](self, name: str, record_type: type[Record]) -> Record:
        try:
            return decode_json(self._read_file(name, MAX_RECORD_BYTES), record_type, MAX_RECORD_BYTES)
        except WireError as error:
            raise RejectedError(f"Cannot read {name}: {error}") from None

    def _read_file(self, name: str, max_bytes: int) -> bytes:
        path = self._path / name
        if not path.is_file():  # Reading a pipe or a device in an untrusted directory could block forever.
            raise NotFoundError(f"{name} is missing.")
        if path.stat().st_size > max_bytes:
            raise RejectedError(f"{name} exceeds the limit of {max_bytes:,} bytes.")
        return path.read_bytes()


class ChainSource:
    """A live chain, with blocks from any of `sources`."""

    def __init__(self, registry: RoundRegistry, sources: Sequence[BlockSource]) -> None:
        registry.verify_anchor()
        self._sources = sources
        self.anchor = registry.anchor
        # Cached, so that a node cannot return one record for verification and another for the report.
        self._get_certificate, self._get_roster = lru_cache(1)(registry.get_certificate), cache(registry.get_roster)
        self.last_round = max(registry.get_head_round(), 0)

    def get_certificate(self, round_number: int) -> Certificate:
        return self._get_certificate(round_number)

    def get_roster(self, epoch: int) -> Roster:
        return self._get_roster(epoch)

    def fetch_block(self, cid: Cid, max_bytes: int) -> bytes:
        try:
            return fetch_from_sources(self._sources, cid, max_bytes, (WireError,))
        except NotFoundError as error:
            raise NotFoundError(
                f"{error} Gateways prune old rounds: give a store that has them, or use --from."
            ) from None

    def verify_model_files(self, head: Head) -> None:
        """A store has only blocks, so there is no file to verify."""


class _NodeSettings(sections.SettingsSection, frozen=True, forbid_unknown_fields=False):
    """The settings that verification needs from a gateway's or an agent's file."""

    anchor: Anchor
    tls: sections.TlsSettings
    chain: str | None = None
    store: str | None = None
    key: Path | None = None  # Only a gateway has one.


def open_chain_source(
    settings_path: Path | None, chain: str | None, ipfs: str | None, contract: str | None, owner: str | None
) -> ChainSource:
    """Connect to a running fleet. The options override the settings file; raises UsageError if one is in neither."""
    node = loader.load_settings(settings_path, _NodeSettings) if settings_path else None
    if node:
        chain, ipfs = chain or node.chain, ipfs or node.store
        contract, owner = contract or node.anchor.contract, owner or node.anchor.owner
    if not (chain and ipfs and contract and owner):
        options = {"--chain": chain, "--ipfs": ipfs, "--contract": contract, "--owner": owner}
        missing_options = ", ".join(name for name, value in options.items() if not value)
        raise UsageError(f"To check a running fleet, also give {missing_options}.")
    sources: list[BlockSource] = [open_store(ipfs).get_block]
    if settings_path and node and node.key:
        peers = GatewayMembers.from_settings(loader.load_settings(settings_path, GatewaySettings)).peers
        sources += [GatewayClient(peer, node.tls).fetch_block for peer in peers]
    chain_id = node.anchor.chain_id if node else EthereumClient(chain).request_quantity("eth_chainId")
    return ChainSource(open_registry(chain, Anchor(chain_id, contract, owner)), sources)


def verify_rounds(round_source: RoundSource, first_round: int = 0) -> Iterator[Manifest]:
    """Yield the manifest of each verified round. Raises RunError at the first round that fails.

    Rounds before `first_round` have only their signatures and links checked, and are not yielded.
    """
    if first_round > round_source.last_round:
        raise RunError(f"--from {first_round} is past the last round, {round_source.last_round}.")
    anchor, fetch_block = round_source.anchor, round_source.fetch_block
    parent: Certificate | None = None
    state: ParentState | None = None
    for round_number in range(round_source.last_round + 1):
        with _attribute_errors(round_number):
            certificate = round_source.get_certificate(round_number)
            head = certificate.head
            roster = round_source.get_roster(head.epoch)
            certificate.verify_signatures(anchor, roster)
            _verify_parent_link(head, round_number, parent.head if parent else None)
            if parent:
                roster.verify_extends(round_source.get_roster(parent.head.epoch).succession)
            if round_number >= first_round:
                if parent and not state and not head.is_published(anchor, roster):
                    state = load_round(anchor, parent, round_source.get_roster(parent.head.epoch), fetch_block)
                parent_state, state = state, load_round(anchor, certificate, roster, fetch_block, state)
                _verify_outcome(round_source, state, parent_state)
                round_source.verify_model_files(head)
                yield state.manifest
        parent = certificate


@contextmanager
def _attribute_errors(round_number: int) -> Iterator[None]:
    try:
        yield
    except (NotFoundError, UnreachableError, OSError) as error:
        raise RunError(f"Round {round_number} cannot be verified: {error}") from error
    except (ChainError, DataError) as error:
        raise RunError(f"Round {round_number} fails: {error}") from error


def _verify_parent_link(head: Head, round_number: int, parent: Head | None) -> None:
    if head.round != round_number:
        raise RejectedError(f"its certificate is that of round {head.round}.")
    if head.parent != (parent.manifest if parent else ""):
        raise RejectedError(f"its parent is not the round before it: the head names {head.parent!r}.")
    if parent and head.epoch < parent.epoch:
        raise RejectedError(f"it is signed under the roster of epoch {head.epoch}, which had been replaced.")


def _verify_outcome(round_source: RoundSource, state: ParentState, parent_state: ParentState | None) -> None:
    manifest = state.manifest
    if state.certificate.head.is_published(round_source.anchor, state.head_roster):
        if manifest.kind != "published" or manifest.inputs:
            raise RejectedError("the owner signed it, but its manifest claims a merge.")
        return
    assert parent_state  # Only the owner signs round 0.
    update_cids = [signed_input.update for signed_input in manifest.inputs]
    updates = [round_source.fetch_block(cid, MAX_MODEL_BYTES) if cid else b"" for cid in update_cids]
    RoundValidator(replace(parent_state, current_roster=state.current_roster)).validate_proposal(manifest, updates)
