"""The events that a service writes to standard output, one JSON object per line."""

import contextlib
import os
import time
from collections.abc import Callable

import msgspec


class _Event(msgspec.Struct, frozen=True, kw_only=True, tag_field="event"):
    """Each subclass declares its `tag`, which is part of the wire format and must not change."""

    node: str
    time: float = msgspec.field(default_factory=time.time)


class ListeningEvent(_Event, frozen=True, tag="listening"):
    """A gateway accepts calls, or an agent has subscribed to its rows topics."""


class TrainedEvent(_Event, frozen=True, tag="trained"):
    round: int
    rows: int
    seconds: float
    upload_bytes: int


class FailedEvent(_Event, frozen=True, tag="failed"):
    """A local error prevents the node from participating in a round."""

    round: int
    cause: str


class CommittedEvent(_Event, frozen=True, tag="committed"):
    round: int
    transaction: str
    gas: int
    seconds: float


class InstalledEvent(_Event, frozen=True, tag="installed"):
    round: int
    cid: str


class NewDeviceEvent(_Event, frozen=True, tag="new_device"):
    """An agent has seen a device that its site's first learning period lacked."""

    device: str
    mac: str | None
    addresses: tuple[str, ...]


ServiceEvent = ListeningEvent | TrainedEvent | FailedEvent | CommittedEvent | InstalledEvent | NewDeviceEvent


def _write_event(event: ServiceEvent) -> None:
    # A single write keeps threads' lines separate. A full disk or a closed pipe must not stop a service.
    with contextlib.suppress(OSError):
        os.write(1, msgspec.json.encode(event) + b"\n")


_event_handler: Callable[[ServiceEvent], None] = _write_event


def set_event_handler(handler: Callable[[ServiceEvent], None]) -> None:
    """Pass this process's events to `handler`, on the thread that emits each, instead of writing them."""
    global _event_handler
    _event_handler = handler


def emit_event(event: ServiceEvent) -> None:
    _event_handler(event)


def parse_event(line: bytes) -> ServiceEvent:
    event: ServiceEvent = msgspec.json.decode(line, type=ServiceEvent)
    return event
