"""The acknowledgements of rows and alerts, which a node sends after storage. docs/protocol.md explains them."""

import hashlib
from typing import Annotated

import msgspec
from msgspec import Meta

MAX_ACKNOWLEDGED_ALERTS = 1000
MAX_ACK_BYTES = 32 << 10

RowIndex = Annotated[int, Meta(ge=0, le=1 << 62)]


class RowAck(msgspec.Struct, frozen=True, omit_defaults=True):
    """An agent's progress in a sensor's stream. Each index covers all the rows before it."""

    stream: int
    scored: RowIndex
    stored: RowIndex  # The alerts and incidents of these rows are on disk, so the sensor may release them.
    resend: RowIndex | None = None  # the first row of a gap
    busy: bool = False  # The baseline is behind, so a sensor that reads a file should pause.


class AlertAck(msgspec.Struct, frozen=True):
    """The digests of the messages that the gateway has committed, or rejected as invalid."""

    digests: Annotated[tuple[str, ...], Meta(max_length=MAX_ACKNOWLEDGED_ALERTS)]


def compute_alert_digest(payload: bytes) -> str:
    return hashlib.blake2b(payload, digest_size=8).hexdigest()


# An agent sends this in place of an alert, to learn whether a gateway is listening.
PROBE_PAYLOAD = b""
