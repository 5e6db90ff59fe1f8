"""The messages of the round protocol. Any message may be lost, delayed or duplicated."""

from typing import Annotated

import msgspec

from chain.cid import Cid
from chain.errors import RejectedError
from chain.keys import Address
from chain.records.manifest import SignedInput
from chain.records.roster import MAX_GATEWAYS

# An empty item takes one byte on the wire and many in memory, so lengths are bounded.
_ONE_PER_GATEWAY = msgspec.Meta(max_length=MAX_GATEWAYS)


class _Message(msgspec.Struct, frozen=True):
    """Each subclass declares its `tag`, which is part of the wire format and must not change."""

    round: int


class RoundStatus(_Message, frozen=True, tag="status"):
    """A heartbeat for an open round. `holds` lists the gateways whose inputs the sender has.

    `fresh` is true if an agent requested the round, and false if the round only merges late updates.
    """

    holds: Annotated[tuple[Address, ...], _ONE_PER_GATEWAY]
    fresh: bool = False


class InputOffer(_Message, frozen=True, tag="offer"):
    """The sender's input, with the bytes of its merged update."""

    input: SignedInput
    update: bytes


class Proposal(_Message, frozen=True, tag="proposal"):
    """A manifest, with the updates that the peer has requested by `MissingUpdatesRequest`."""

    manifest: bytes
    updates: Annotated[tuple[bytes, ...], _ONE_PER_GATEWAY] = ()


class MissingUpdatesRequest(_Message, frozen=True, tag="lack"):
    """The updates that the sender needs to validate `manifest`: it received none, or different ones."""

    manifest: Cid
    updates: Annotated[tuple[Cid, ...], _ONE_PER_GATEWAY]


class Attestation(_Message, frozen=True, tag="attestation"):
    manifest: Cid
    signature: bytes


class CommitNotification(_Message, frozen=True, tag="landed"):
    """A hint to read the chain before the next poll."""


RoundMessage = RoundStatus | InputOffer | Proposal | MissingUpdatesRequest | Attestation | CommitNotification

_decoder = msgspec.msgpack.Decoder(RoundMessage)


def encode_message(message: RoundMessage) -> bytes:
    return msgspec.msgpack.encode(message)


def decode_message(data: bytes) -> RoundMessage:
    try:
        message: RoundMessage = _decoder.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RejectedError(f"not a message of the round protocol: {error}") from error
    return message
