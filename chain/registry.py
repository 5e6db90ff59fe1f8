"""The interface of a registry, which orders a federation's rounds: a contract, or a lone site's local file."""

from pathlib import Path
from typing import NamedTuple, Protocol

import msgspec

from chain.keys import SigningKey
from chain.records.certificate import Certificate
from chain.records.roster import Anchor, Roster

LOCAL_REGISTRY_PREFIX = "sqlite:"


class RegistryReceipt(msgspec.Struct, frozen=True):
    """`seconds` is the sender's commit latency, or 0 from `get_receipt`. A local registry has no `transaction`."""

    transaction: str
    gas: int
    seconds: float = 0.0


class ChainTip(NamedTuple):
    """A consistent snapshot of the head and the roster. `block_number` is that of the later of their events."""

    certificate: Certificate
    roster: Roster
    block_number: int


class RoundRegistry(Protocol):
    """Thread-safe. Methods raise ChainError, and callers must verify the records that they read."""

    anchor: Anchor

    def verify_anchor(self) -> None:
        """Raise ChainError unless the registry belongs to `anchor`."""

    def read_state(self) -> object:
        """Return a value that changes with every commit and roster."""

    def get_head_round(self) -> int:
        """Return the head's round, or -1 before genesis."""

    def get_tip(self) -> ChainTip: ...

    def get_block_number(self) -> int: ...

    def get_certificate(self, round: int | None = None) -> Certificate: ...

    def get_roster(self, epoch: int | None = None) -> Roster: ...

    def get_receipt(self, round: int) -> RegistryReceipt: ...

    def commit_certificate(self, certificate: Certificate, sender: SigningKey) -> RegistryReceipt:
        """Append `certificate`. Raises RejectedError unless it is signed and follows the head."""

    def set_roster(self, roster: Roster, sender: SigningKey) -> RegistryReceipt:
        """Open the next epoch. Raises RejectedError unless the owner signed `roster`."""


def is_local_registry(location: str) -> bool:
    return location.startswith(LOCAL_REGISTRY_PREFIX)


def open_registry(location: str, anchor: Anchor) -> RoundRegistry:
    """Return the registry at `location`, which is `sqlite:PATH` or the URL of an Ethereum node."""
    if is_local_registry(location):
        from chain.local_registry import LocalRegistry

        return LocalRegistry(Path(location.removeprefix(LOCAL_REGISTRY_PREFIX)), anchor)
    from chain.ethereum.registry import Registry  # A slow import, which a local registry does not need.

    return Registry(location, anchor)
