"""The side effects that the state machine requests from its driver.

A driver executes effects in order, and drops the rest of a list if a `StoreBlocks` fails. A signature therefore
implies that the signer has stored the blocks.
"""

from dataclasses import dataclass

from chain.keys import Address
from chain.records.certificate import Certificate
from fog_gateway.rounds.messages import RoundMessage


@dataclass(frozen=True)
class SendMessage:
    recipient: Address
    message: RoundMessage


@dataclass(frozen=True)
class StoreBlocks:
    blocks: tuple[bytes, ...]


@dataclass(frozen=True)
class CommitRound:
    certificate: Certificate


@dataclass(frozen=True)
class ReadChain:
    pass


@dataclass(frozen=True)
class RejectMessage:
    """A peer's message was rejected. The driver logs `reason`."""

    sender: Address
    reason: str


Effect = SendMessage | StoreBlocks | CommitRound | ReadChain | RejectMessage
