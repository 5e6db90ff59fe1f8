"""The owner's chain operations. Data from a chain node or a store is verified before the owner signs it."""

from collections.abc import Callable
from functools import partial

from chain.errors import NotFoundError, RejectedError
from chain.ethereum.registry import Registry
from chain.keys import SigningKey
from chain.records.manifest import MAX_MANIFEST_BYTES, Manifest
from chain.records.roster import Roster, Succession, extends_succession, list_owners
from chain.stores.store import DirectoryStore, fetch_from_sources, open_store
from fog_gateway.ledger.round_loader import load_round
from tools.errors import RunError
from tools.fleet.inventory import FleetInventory
from tools.fleet.owner_directory import OwnerDirectory
from tools.fleet.publish import publish_model
from tools.fleet.releases import ModelRelease

MAX_PUBLISH_ATTEMPTS = 5  # A concurrent round may commit first.


class FleetOwner:
    def __init__(self, owner_directory: OwnerDirectory, fleet: FleetInventory, is_rotating: bool = False) -> None:
        assert fleet.anchor
        self.key = SigningKey.from_file(owner_directory.owner_key_path)
        self.registry = Registry(fleet.chain, fleet.anchor)
        self._store = open_store(fleet.store)
        self._local_store = DirectoryStore(owner_directory.path / "blocks")
        self.registry.verify_anchor()
        self._store.check_available()
        self._is_rotating = is_rotating
        self.succession = self._resolve_succession(owner_directory)
        self._select_current_key(owner_directory)

    def _resolve_succession(self, owner_directory: OwnerDirectory) -> Succession:
        """Return the chain's succession, or the stored one if the chain has lost a rotation."""
        roster, stored_succession = self._fetch_verified_roster(), owner_directory.read_succession()
        if roster.succession == stored_succession or not extends_succession(stored_succession, roster.succession):
            roster.verify_extends(stored_succession)
            return roster.succession
        if not self._is_rotating:
            raise RunError(
                "The chain is missing the last rotation of the owner's key. Let the node catch up, or the "
                "gateways send it again. If it stays lost, run blockhfl rotate."
            )
        return stored_succession

    def _select_current_key(self, owner_directory: OwnerDirectory) -> None:
        *former_owners, current_owner = list_owners(self.registry.anchor, self.succession)
        if owner_directory.next_key_path.exists():
            if not self._is_rotating:
                raise RunError("A rotation of the owner's key is unfinished. Run blockhfl rotate again.")
            if (successor := SigningKey.from_file(owner_directory.next_key_path)).address == current_owner:
                self.key = successor
        if self.key.address == current_owner:
            return
        if self.key.address in former_owners:
            raise RunError(
                f"{owner_directory.owner_key_path} is retired: the owner's key was rotated to {current_owner}. "
                "Use the directory in which that was done, or a backup made since. "
                "If an attacker did it, create a new fleet."
            )
        raise RunError(f"{owner_directory.owner_key_path} is not this fleet's owner key. Restore it from a backup.")

    def _fetch_verified_roster(self) -> Roster:
        roster = self.registry.get_roster()
        roster.verify_signatures(self.registry.anchor)
        return roster

    def fetch_release(self, round: int | None = None) -> ModelRelease:
        """Return the model and validation set of `round` (default: the head). Raises RunError if a block is missing."""
        certificate = self.registry.get_certificate(round)
        head = certificate.head
        roster = self.registry.get_roster(head.epoch)
        certificate.verify_signatures(self.registry.anchor, roster)
        if round is None and not self._is_rotating:
            roster.verify_extends(self.succession)
        fetch_block = partial(fetch_from_sources, (self._local_store.get_block, self._store.get_block))
        try:
            state = load_round(self.registry.anchor, certificate, roster, fetch_block)
        except NotFoundError as error:
            raise RunError(
                f"Cannot get round {head.round}. Gateways keep the last `keep_rounds` rounds, and `store` in "
                f"fleet.toml must be a running gateway's. {error}"
            ) from None
        return ModelRelease(state.model, state.validation_set)

    def publish_release(self, build_release: Callable[[], ModelRelease]) -> Manifest:
        """Publish `build_release()` and return its manifest. It is rebuilt if another round commits first."""
        for _ in range(MAX_PUBLISH_ATTEMPTS):
            head_round = self.registry.get_head_round()
            release = build_release()
            if self.registry.get_head_round() != head_round:
                continue
            try:
                head = publish_model(self.registry, self._store, self.key, release.model, release.validation).head
            except RejectedError:
                if self.registry.get_head_round() == head_round:
                    raise
                continue
            manifest = self._store.get_block(head.manifest, MAX_MANIFEST_BYTES)
            for block in (manifest, release.model.to_bytes(), release.validation.to_bytes()):
                self._local_store.put_block(block)
            return Manifest.from_bytes(manifest)
        raise RunError(f"A round was committed first {MAX_PUBLISH_ATTEMPTS} times. Try again when the fleet is idle.")

    def sync_roster(self, fleet: FleetInventory) -> Roster:
        """Update the roster to match `fleet`, republish the head's model in the new epoch, and return the roster."""
        roster = self._fetch_verified_roster()
        if roster.gateways != tuple(fleet.accounts.values()):
            self.check_roster(fleet)
            self.fetch_release()  # Fails before the roster changes if the head is unavailable.
            roster = self.start_epoch(fleet)
        if self.registry.get_certificate().head.epoch < roster.epoch:
            self.publish_release(self.fetch_release)
        return roster

    def check_roster(self, fleet: FleetInventory) -> None:
        """Raise RunError if the roster has a gateway that is neither a current nor a former account of `fleet`."""
        known_accounts = {*fleet.accounts.values(), *fleet.former_accounts.values()}
        if unknown_accounts := set(self._fetch_verified_roster().gateways) - known_accounts:
            raise RunError(
                f"The roster names {min(unknown_accounts)}, which is not in fleet.toml. Repeat the enroll command that "
                "was interrupted, or restore the newest backup. If someone else added it, run "
                "blockhfl rotate --back-to ROUND."
            )

    def start_epoch(self, fleet: FleetInventory) -> Roster:
        anchor, epoch = self.registry.anchor, self._fetch_verified_roster().epoch + 1
        roster = Roster.create_signed(anchor, self.key, epoch, fleet.accounts.values(), succession=self.succession)
        self.registry.set_roster(roster, self.key)
        return roster


def format_roster_summary(roster: Roster) -> str:
    return f"In epoch {roster.epoch}, a round needs {roster.quorum} of {len(roster.gateways)} gateways."
