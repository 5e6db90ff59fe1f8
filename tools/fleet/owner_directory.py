"""The owner directory.

fleet.toml                       the chain, the store, the anchor and the members
owner.key                        signs rosters and published models
owner.next.key                   its successor, while a rotation is unfinished
back-to.json                     the round that this unfinished rotation republishes
succession.json                  the handovers that lead from the first owner to owner.key
authority.key                    the certificate authority: its certificate and key
directory                        the members, as last signed for the gateways
blocks/CID                       each published model and validation set, which gateways may prune
kits/NAME/                       the files to deploy to each machine
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from chain.keys import Address, SigningKey
from chain.records.roster import Succession
from tools.errors import RunError
from tools.fleet.inventory import FleetInventory
from wire.settings import loader
from wire.storage import state_file
from wire.storage.atomic_file import write_atomically

GATEWAY_KEY_FILENAME = "gateway.key"


class _SuccessionRecord(msgspec.Struct, frozen=True):
    version: Literal[1]
    succession: Succession


class _RollbackRecord(msgspec.Struct, frozen=True):
    version: Literal[1]
    successor: Address  # so that a stale file does not apply to a later rotation
    round: int


@dataclass(frozen=True)
class OwnerDirectory:
    path: Path

    @property
    def inventory_path(self) -> Path:
        return self.path / "fleet.toml"

    @property
    def owner_key_path(self) -> Path:
        return self.path / "owner.key"

    @property
    def next_key_path(self) -> Path:
        return self.path / "owner.next.key"

    @property
    def _succession_path(self) -> Path:
        return self.path / "succession.json"

    @property
    def _rollback_path(self) -> Path:
        return self.path / "back-to.json"

    def read_succession(self) -> Succession:
        hint = "Restore it from a backup, or remove it: the chain has a copy."
        record = _read_record(self._succession_path, _SuccessionRecord, hint)
        return record.succession if record else ()

    def read_rollback_round(self, successor: Address) -> int | None:
        """Return the --back-to round of an interrupted rotation to `successor`, or None."""
        record = _read_record(self._rollback_path, _RollbackRecord, "Give --back-to again.")
        return record.round if record and record.successor == successor else None

    def write_rollback_round(self, successor: Address, round: int) -> None:
        state_file.write_record(self._rollback_path, _RollbackRecord(1, successor, round))

    def finish_rotation(self, key: SigningKey, succession: Succession) -> None:
        """Store `succession` before replacing the old key, since the chain may still lose the handover."""
        state_file.write_record(self._succession_path, _SuccessionRecord(1, succession))
        key.write_file(self.owner_key_path)
        self.next_key_path.unlink()
        self._rollback_path.unlink(missing_ok=True)

    def get_kit_directory(self, name: str) -> Path:
        return self.path / "kits" / name

    def read_inventory(self) -> FleetInventory:
        return loader.load_settings(self.inventory_path, FleetInventory)

    def write_inventory(self, fleet: FleetInventory) -> None:
        # Mode 0600, because the chain URL may contain a password.
        write_atomically(self.inventory_path, loader.encode_settings(fleet), 0o600)

    def provision_accounts(self, fleet: FleetInventory) -> FleetInventory:
        """Return `fleet` with an account for each new site, reusing a key that an interrupted run created."""
        accounts = dict(fleet.accounts)
        for site in fleet.sites:
            if site.name not in accounts:
                kit = self.get_kit_directory(site.name)
                kit.mkdir(0o700, parents=True, exist_ok=True)
                accounts[site.name] = load_or_create_key(kit / GATEWAY_KEY_FILENAME).address
        return replace(fleet, accounts=accounts)


def _read_record[Record: msgspec.Struct](path: Path, record_type: type[Record], hint: str) -> Record | None:
    """Raises RunError for a corrupt file. Unlike a service's state, these records must never be ignored."""
    try:
        return state_file.read_record(path, record_type)
    except ValueError:
        raise RunError(f"{path} is corrupt. {hint}") from None


def load_or_create_key(path: Path) -> SigningKey:
    if not path.exists():
        SigningKey.generate_random().write_file(path)
    return SigningKey.from_file(path)


@contextmanager
def lock_owner_directory(path: Path) -> Iterator[OwnerDirectory]:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RunError(f"Another command is changing {path}. Wait for it to end.") from None
        yield OwnerDirectory(path)
    finally:
        os.close(descriptor)


@contextmanager
def open_fleet(path: Path) -> Iterator[tuple[OwnerDirectory, FleetInventory]]:
    if not OwnerDirectory(path).inventory_path.exists():
        raise RunError(f"{path} holds no fleet. Name the owner directory with --fleet, or run blockhfl init.")
    with lock_owner_directory(path) as owner_directory:
        if (fleet := owner_directory.read_inventory()).anchor is None:
            raise RunError(f"The fleet in {path} has no contract yet. Run blockhfl init again.")
        yield owner_directory, fleet
