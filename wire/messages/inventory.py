"""The messages that replicate an agent's devices and conversations to its site's gateway.

A snapshot is a sequence of updates: first every record, and then the changes. The agent sends an update again until
the gateway acknowledges it. A gateway that lacks the preceding update rejects it, and a new snapshot begins.
"""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

MAX_INVENTORY_BYTES = 1 << 20
MAX_ACK_BYTES = 256
MAX_UPDATE_DEVICES, MAX_UPDATE_CONVERSATIONS = 128, 500  # of each list in one update
MAX_DEVICES, MAX_CONVERSATIONS = 4096, 50_000  # of one agent
MAX_ADDRESSES, MAX_NAMES = 8, 4  # of one device
MAX_NAME_CHARACTERS = 80

# `reported`: it raised an incident, and is not normal. `labelled`: it is in an operator's clean traffic.
ConversationStatus = Literal["learnt", "labelled", "added", "reported", "dismissed"]

_Identifier = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9:#_-][A-Za-z0-9.:#_-]{0,63}\Z")]
_Text = Annotated[str, Meta(max_length=MAX_NAME_CHARACTERS)]
_Time = Annotated[float, Meta(ge=-1e11, le=1e11)]  # Unix seconds by the sensor's clock
_Number = Annotated[int, Meta(ge=0, le=65535)]
_Sequence = Annotated[int, Meta(ge=0, le=1 << 62)]

# The client, the server, the IP protocol, the port and the operation. A peer is a device's id, the address of a host
# that has sent nothing, `external` or `broadcast`.
ConversationId = tuple[_Identifier, _Identifier, _Number, _Number, _Number]


class DeviceReport(msgspec.Struct, frozen=True, omit_defaults=True):
    id: _Identifier
    first_seen: _Time
    last_seen: _Time
    addresses: Annotated[tuple[_Identifier, ...], Meta(max_length=MAX_ADDRESSES)] = ()  # the latest first
    mac: Annotated[str, Meta(pattern=r"\A[0-9a-f]{2}(:[0-9a-f]{2}){5}\Z")] | None = None
    names: Annotated[tuple[_Text, ...], Meta(max_length=MAX_NAMES)] = ()  # the latest last
    learning: bool = False


class ConversationReport(msgspec.Struct, frozen=True, omit_defaults=True):
    id: ConversationId
    service: _Text
    first_seen: _Time
    last_seen: _Time
    status: ConversationStatus = "learnt"
    operation: _Text | None = None
    answered: bool = False
    incident: _Identifier | None = None


class InventoryUpdate(msgspec.Struct, frozen=True, omit_defaults=True):
    snapshot: _Identifier
    sequence: _Sequence  # from 0 in each snapshot
    devices: Annotated[tuple[DeviceReport, ...], Meta(max_length=MAX_UPDATE_DEVICES)] = ()
    conversations: Annotated[tuple[ConversationReport, ...], Meta(max_length=MAX_UPDATE_CONVERSATIONS)] = ()
    removed_devices: Annotated[tuple[_Identifier, ...], Meta(max_length=MAX_UPDATE_DEVICES)] = ()
    removed_conversations: Annotated[tuple[ConversationId, ...], Meta(max_length=MAX_UPDATE_CONVERSATIONS)] = ()
    complete: bool = False  # Every record has been sent, so those of earlier snapshots are obsolete.


class InventoryAck(msgspec.Struct, frozen=True):
    snapshot: _Identifier
    sequence: _Sequence
    accepted: bool
