"""A round's head, and the certificate that authorizes its installation.

`Certificate.verify_signatures` accepts the same signatures as the contract, so a device need not trust a node.
"""

from collections.abc import Mapping
from typing import Annotated, Self

from msgspec import Meta, Struct

from chain.cid import CidField, ParentField
from chain.errors import RejectedError
from chain.keys import Address, AddressField, SignatureField, recover_signer
from chain.records.roster import MAX_GATEWAYS, Anchor, EpochField, Roster

RoundField = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]

_COMMIT_TYPE = "Commit(uint32 epoch,uint64 round,string parent,string manifest,string model,address leader)"


class Head(Struct, frozen=True, forbid_unknown_fields=True):
    """`parent` is the CID of the previous round's manifest. It is empty for genesis, which is round 0."""

    epoch: EpochField
    round: RoundField
    parent: ParentField
    manifest: CidField
    model: CidField
    leader: AddressField

    def is_published(self, anchor: Anchor, roster: Roster) -> bool:
        """Return whether the leader is the owner. `roster` must be the roster of the head's epoch."""
        return self.leader == roster.get_owner(anchor)

    def compute_digest(self, anchor: Anchor) -> bytes:
        return anchor.compute_digest(
            _COMMIT_TYPE, self.epoch, self.round, self.parent, self.manifest, self.model, self.leader
        )


class Certificate(Struct, frozen=True, forbid_unknown_fields=True):
    """A head with its signatures, in ascending order of their signers' addresses."""

    head: Head
    signatures: Annotated[tuple[SignatureField, ...], Meta(max_length=MAX_GATEWAYS)]

    @classmethod
    def from_signatures(cls, head: Head, signatures: Mapping[Address, bytes]) -> Self:
        return cls(head, tuple(signatures[address] for address in sorted(signatures)))

    def recover_signers(self, anchor: Anchor) -> list[Address]:
        digest = self.head.compute_digest(anchor)
        return [recover_signer(digest, signature) for signature in self.signatures]

    def verify_signatures(self, anchor: Anchor, roster: Roster) -> None:
        """Raise RejectedError unless `roster` is valid, and its owner or a quorum of its gateways signed the head."""
        head = self.head
        roster.verify_signatures(anchor)
        if head.epoch != roster.epoch:
            raise RejectedError(f"Round {head.round} is of epoch {head.epoch}, but the roster is of {roster.epoch}.")
        if head.is_published(anchor, roster):
            if self.recover_signers(anchor) != [head.leader]:
                raise RejectedError(f"Round {head.round} claims to be published, but the owner did not sign it.")
        else:
            self._verify_quorum(anchor, roster)

    def _verify_quorum(self, anchor: Anchor, roster: Roster) -> None:
        head = self.head
        if head.round == 0:
            raise RejectedError("Round 0 is not the owner's: only the owner publishes genesis.")
        if head.leader not in roster.gateways:
            raise RejectedError(f"The leader of round {head.round}, {head.leader}, is not on the roster.")
        if len(self.signatures) < roster.quorum:
            raise RejectedError(
                f"Round {head.round} has too few signatures: {len(self.signatures)}, and the quorum is {roster.quorum}."
            )
        signers = self.recover_signers(anchor)
        if unknown_signers := [address for address in signers if address not in roster.gateways]:
            raise RejectedError(
                f"Round {head.round} has a signature of {unknown_signers[0]}, who is not on the roster."
            )
        if signers != sorted(set(signers)):
            raise RejectedError(f"The signatures of round {head.round} are repeated or out of order.")
