"""The root of trust: the pinned anchor, the succession of owners, and the roster of gateways that they sign."""

import re
from collections.abc import Iterable
from typing import Annotated, Self

from msgspec import Meta, Struct, structs

from chain.errors import RejectedError
from chain.keys import (
    ADDRESS_PATTERN,
    SIGNATURE_BYTES,
    Address,
    AddressField,
    SignatureField,
    SigningKey,
    recover_signer,
)
from chain.records.eip712 import StructMember, compute_typed_digest

MAX_GATEWAYS = 64
MAX_HANDOVERS = 32  # so that the largest roster is under 8 KiB of JSON

EpochField = Annotated[int, Meta(ge=1, lt=1 << 32)]

_ROSTER_TYPE = "Roster(uint32 epoch,uint8 quorum,address[] gateways,bytes succession)"
_HANDOVER_TYPE = "Handover(uint8 position,address owner)"
_ADDRESS_BYTES = 20


def compute_majority(gateway_count: int) -> int:
    """Return the smallest quorum size for which any two quorums intersect."""
    return gateway_count // 2 + 1


class Anchor(Struct, frozen=True, forbid_unknown_fields=True):
    """The trust anchor against which a node verifies every record. `owner` is the first owner."""

    chain_id: Annotated[int, Meta(ge=1, le=(1 << 63) - 1)]
    contract: AddressField
    owner: AddressField

    def compute_digest(self, struct_type: str, *members: StructMember) -> bytes:
        """Return the EIP-712 digest, which binds a signature to this chain and contract."""
        return compute_typed_digest(self.chain_id, self.contract, struct_type, *members)


class Handover(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """A transfer of ownership to `owner`, signed by the previous owner."""

    owner: AddressField
    signature: SignatureField


Succession = Annotated[tuple[Handover, ...], Meta(max_length=MAX_HANDOVERS)]


def append_handover(anchor: Anchor, succession: Succession, owner_key: SigningKey, successor: Address) -> Succession:
    if len(succession) >= MAX_HANDOVERS:
        raise RejectedError(f"The owner's key was rotated {MAX_HANDOVERS} times, the limit. Create a new fleet.")
    signature = owner_key.sign_digest(anchor.compute_digest(_HANDOVER_TYPE, len(succession) + 1, successor))
    return (*succession, Handover(successor, signature))


def list_owners(anchor: Anchor, succession: Succession) -> list[Address]:
    """Return the owners' addresses, from the first to the current one."""
    return [anchor.owner, *(handover.owner for handover in succession)]


def extends_succession(succession: Succession, prefix: Succession) -> bool:
    return succession[: len(prefix)] == prefix


def pack_succession(succession: Succession) -> bytes:
    """Return `succession` in the contract's encoding: each address followed by its signature."""
    return b"".join(bytes.fromhex(handover.owner[2:]) + handover.signature for handover in succession)


def unpack_succession(data: bytes) -> list[tuple[Address, bytes]]:
    handover_bytes = _ADDRESS_BYTES + SIGNATURE_BYTES
    entries = (data[offset : offset + handover_bytes] for offset in range(0, len(data), handover_bytes))
    return [(f"0x{entry[:_ADDRESS_BYTES].hex()}", entry[_ADDRESS_BYTES:]) for entry in entries]


class Roster(Struct, frozen=True, forbid_unknown_fields=True):
    """The gateways that may sign in an epoch, and the quorum.

    `succession` has every handover since the first owner, so verification needs only the anchor.
    """

    epoch: EpochField
    quorum: Annotated[int, Meta(ge=1, le=MAX_GATEWAYS)]
    gateways: Annotated[tuple[AddressField, ...], Meta(min_length=1, max_length=MAX_GATEWAYS)]
    signature: SignatureField
    succession: Succession = ()

    @classmethod
    def create_signed(
        cls,
        anchor: Anchor,
        owner_key: SigningKey,
        epoch: int,
        gateways: Iterable[Address],
        quorum: int | None = None,
        succession: Succession = (),
    ) -> Self:
        members = tuple(gateways)
        validate_members(list_owners(anchor, succession)[-1], members, quorum)
        roster = cls(epoch, compute_majority(len(members)) if quorum is None else quorum, members, b"", succession)
        return structs.replace(roster, signature=owner_key.sign_digest(roster.compute_digest(anchor)))

    @property
    def rank(self) -> tuple[int, int]:
        """The sort key. Handovers precede the epoch, so a rotation supersedes any epoch that a stolen key signed."""
        return len(self.succession), self.epoch

    def get_owner(self, anchor: Anchor) -> Address:
        return list_owners(anchor, self.succession)[-1]

    def compute_digest(self, anchor: Anchor) -> bytes:
        return anchor.compute_digest(
            _ROSTER_TYPE, self.epoch, self.quorum, self.gateways, pack_succession(self.succession)
        )

    def verify_signatures(self, anchor: Anchor) -> None:
        """Raise RejectedError unless the handovers and members are valid and the last owner signed the roster."""
        owner = anchor.owner
        for position, handover in enumerate(self.succession, 1):
            if (
                recover_signer(anchor.compute_digest(_HANDOVER_TYPE, position, handover.owner), handover.signature)
                != owner
            ):
                raise RejectedError(f"The handover to {handover.owner} is not signed by the owner before, {owner}.")
            owner = handover.owner
        validate_members(owner, self.gateways, self.quorum)
        if recover_signer(self.compute_digest(anchor), self.signature) != owner:
            raise RejectedError(f"The roster of epoch {self.epoch} is not signed by the owner, {owner}.")

    def verify_extends(self, known_succession: Succession) -> None:
        """Raise RejectedError unless the roster's succession starts with `known_succession`."""
        if not extends_succession(self.succession, known_succession):
            cause = "a retired key" if extends_succession(known_succession, self.succession) else "a forked succession"
            raise RejectedError(
                f"The roster of epoch {self.epoch} is from {cause}: the owner is now {known_succession[-1].owner}."
            )


def validate_members(owner: Address, gateways: tuple[Address, ...], quorum: int | None) -> None:
    """Raise RejectedError for a roster that the contract would reject. A `quorum` of None means a majority."""
    gateway_count = len(gateways)
    if not 1 <= gateway_count <= MAX_GATEWAYS:
        raise RejectedError(f"A roster has 1 to {MAX_GATEWAYS} gateways, not {gateway_count}.")
    for gateway in gateways:
        if not re.fullmatch(ADDRESS_PATTERN, gateway):
            raise RejectedError(f"{gateway[:60]!r} is not an address: 0x and 40 lower-case hexadecimal digits.")
    if len(set(gateways)) != gateway_count:
        raise RejectedError("The roster names a gateway twice. Give each gateway a separate key.")
    # A head whose leader is the owner counts as published, so the owner cannot be a gateway.
    if owner in gateways:
        raise RejectedError(f"The roster names the owner as a gateway ({owner}). Give the gateway a separate key.")
    majority = compute_majority(gateway_count)
    if quorum is not None and not majority <= quorum <= gateway_count:
        raise RejectedError(
            f"The quorum of {gateway_count} gateways must be {majority} to {gateway_count}, not {quorum}."
        )
