"""A round's manifest: its signed inputs, its validation results and the resulting model."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

import msgspec
from msgspec import Meta, Struct, structs

from chain.cid import Cid, CidField, ParentField, compute_cid
from chain.errors import RejectedError
from chain.keys import AddressField, SignatureField, SigningKey, recover_signer
from chain.records.certificate import Head, RoundField
from chain.records.roster import MAX_GATEWAYS, Anchor
from wire.errors import WireError
from wire.messages.decoding import decode_json

MANIFEST_VERSION = 1
MAX_MANIFEST_BYTES = 1024 * 1024
MAX_LISTED_EXCLUSIONS = 128  # per input

_Count = Annotated[int, Meta(ge=0, lt=1 << 32)]
_INPUT_TYPE = (
    "Input(address gateway,uint64 round,string parent,string update,uint32 agents,string excluded,uint32 unnamed)"
)


class MergeExclusion(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """An agent's update or a gateway's input that was excluded from a merge."""

    sender: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9-]{1,42}\Z")]
    reason: Literal["harms-parent", "harms-merge", "impossible-profile"]  # the last only from release 0.1.0

    def __str__(self) -> str:
        return f"{self.sender} {self.reason}"


class SignedInput(Struct, frozen=True, forbid_unknown_fields=True):
    """A gateway's merge of its agents' updates. `update` is None if it had none, or none passed the screen.

    `agents` counts the merged updates. `excluded` lists the first MAX_LISTED_EXCLUSIONS exclusions, and `unnamed`
    counts the rest.
    """

    gateway: AddressField
    round: RoundField
    parent: ParentField
    update: CidField | None
    agents: _Count
    signature: SignatureField
    excluded: Annotated[tuple[MergeExclusion, ...], Meta(max_length=MAX_LISTED_EXCLUSIONS)] = ()
    unnamed: _Count = 0

    @classmethod
    def create_signed(
        cls,
        anchor: Anchor,
        key: SigningKey,
        round: int,
        parent: Cid,
        update: Cid | None,
        agent_count: int,
        excluded: Sequence[MergeExclusion] = (),
    ) -> Self:
        listed_exclusions = tuple(excluded[:MAX_LISTED_EXCLUSIONS])
        unsigned_input = cls(
            key.address,
            round,
            parent,
            update,
            agent_count,
            b"",
            listed_exclusions,
            len(excluded) - len(listed_exclusions),
        )
        return structs.replace(unsigned_input, signature=key.sign_digest(unsigned_input.compute_digest(anchor)))

    def compute_digest(self, anchor: Anchor) -> bytes:
        excluded = ",".join(map(str, self.excluded))
        return anchor.compute_digest(
            _INPUT_TYPE, self.gateway, self.round, self.parent, self.update or "", self.agents, excluded, self.unnamed
        )

    def verify_signature(self, anchor: Anchor) -> None:
        """Raise RejectedError unless `gateway` signed this input. The caller checks roster membership."""
        if recover_signer(self.compute_digest(anchor), self.signature) != self.gateway:
            raise RejectedError(f"The input of {self.gateway} for round {self.round} is not signed by that gateway.")


class _ManifestVersion(Struct):
    version: int


class Manifest(Struct, frozen=True, forbid_unknown_fields=True):
    """Counts are of validation rows classified correctly, out of `rows`.

    `correct` is the candidate's count, `best` the best since the last publish, and `scores` has
    one count for each of `inputs`. `losses` are the screen's trials in order, and `excluded` the inputs
    that they rule out.
    """

    round: RoundField
    parent: ParentField
    kind: Literal["merged", "held", "published"]
    leader: AddressField
    model: CidField
    validation: CidField
    rows: _Count
    correct: _Count
    best: _Count
    inputs: Annotated[tuple[SignedInput, ...], Meta(max_length=MAX_GATEWAYS)] = ()
    scores: Annotated[tuple[_Count, ...], Meta(max_length=MAX_GATEWAYS)] = ()
    losses: Annotated[tuple[_Count, ...], Meta(max_length=2 * MAX_GATEWAYS + 1)] = ()
    excluded: Annotated[tuple[MergeExclusion, ...], Meta(max_length=MAX_GATEWAYS)] = ()
    version: int = MANIFEST_VERSION

    def to_bytes(self) -> bytes:
        """Return the canonical encoding: compact JSON with the fields in declaration order."""
        return msgspec.json.encode(self)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Return the manifest. Raises RejectedError if `data` is too large, malformed or not canonical."""
        try:
            if (version := decode_json(data, _ManifestVersion, MAX_MANIFEST_BYTES).version) != MANIFEST_VERSION:
                raise RejectedError(f"The manifest is of version {version}, not {MANIFEST_VERSION}. Update Block-HFL.")
            manifest = decode_json(data, cls, MAX_MANIFEST_BYTES)
        except WireError as error:
            raise RejectedError(f"Cannot decode the manifest: {error}.") from None
        # A manifest must have one encoding, or signers of equal content would sign different heads.
        if manifest.to_bytes() != data:
            raise RejectedError("The manifest is not in canonical form.")
        if len(manifest.scores) != len(manifest.inputs):
            raise RejectedError(
                f"The manifest does not have one score for each input: "
                f"{len(manifest.scores)} scores, {len(manifest.inputs)} inputs."
            )
        if max(manifest.correct, manifest.best, *manifest.scores) > manifest.rows:
            raise RejectedError(
                f"The manifest counts more correct rows than the validation set has ({manifest.rows:,})."
            )
        return manifest

    @property
    def cid(self) -> Cid:
        return compute_cid(self.to_bytes())

    def to_head(self, epoch: int) -> Head:
        return Head(epoch, self.round, self.parent, self.cid, self.model, self.leader)
