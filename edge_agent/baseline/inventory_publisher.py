"""Replicates the baseline's devices and conversations to the site's gateway. wire/messages/inventory.py has the rules.

It holds only the keys of changed records, and reads each record when it is sent, so a gateway that stays away costs no
more memory than the baseline's own tables.
"""

import math
import secrets
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice

import msgspec

from edge_agent.baseline import services
from edge_agent.baseline.conversations import Conversation, ConversationKey
from edge_agent.baseline.devices import DeviceRecord, format_mac
from edge_agent.baseline.learner import ConversationBaseline
from edge_agent.sensor.codes import IcsOperation
from wire.errors import WireError
from wire.messages.decoding import decode_json
from wire.messages.inventory import (
    MAX_ACK_BYTES,
    MAX_CONVERSATIONS,
    MAX_DEVICES,
    MAX_UPDATE_CONVERSATIONS,
    MAX_UPDATE_DEVICES,
    ConversationReport,
    DeviceReport,
    InventoryAck,
    InventoryUpdate,
)

INITIAL_RESEND_DELAY_SECONDS, MAX_RESEND_DELAY_SECONDS = 2, 30
IDLE_CHECK_INTERVAL_SECONDS = 30  # An empty update finds out whether the gateway has lost its copy.

_OPERATION_NAMES = {operation.value: operation.name.lower() for operation in IcsOperation if operation}


class InventoryPublisher:
    """Any thread may call `handle_ack`. The other methods belong to the thread that owns the baseline."""

    def __init__(self, publish: Callable[[bytes], object]) -> None:
        self._publish = publish
        self._latest_ack: InventoryAck | None = None
        self._update: InventoryUpdate | None = None  # the latest; None before a snapshot
        self._is_acknowledged = self._is_complete = False
        self._device_ids: dict[str, None] = {}  # ordered sets of what is not yet sent
        self._conversation_keys: dict[ConversationKey, None] = {}
        self._learning_ids: set[str] = set()
        self._send_time, self._resend_delay = -math.inf, 0.0

    def handle_ack(self, payload: bytes) -> None:
        with suppress(WireError):  # The update then counts as unacknowledged, and is sent again.
            self._latest_ack = decode_json(payload, InventoryAck, MAX_ACK_BYTES)

    def restart_snapshot(self) -> None:
        self._update = None

    def record_changes(self, baseline: ConversationBaseline) -> None:
        """Queue the records that `baseline` has marked as changed, and the devices that have finished learning."""
        devices, clock = baseline.devices, baseline.clock.seconds
        learning_ids = {device.id for device in devices.devices.values() if baseline.is_learning(device, clock)}
        self._device_ids |= dict.fromkeys(devices.changed_ids | (learning_ids ^ self._learning_ids))
        self._conversation_keys |= dict.fromkeys(baseline.conversations.changed_keys)
        self._learning_ids = learning_ids
        if len(self._device_ids) > 2 * MAX_DEVICES or len(self._conversation_keys) > 2 * MAX_CONVERSATIONS:
            self.restart_snapshot()  # It needs no keys of removed records.

    def publish_due_update(self, baseline: ConversationBaseline, now: float) -> None:
        """Send the next update, or the unacknowledged one again, if that is due at the monotonic time `now`."""
        ack, self._latest_ack = self._latest_ack, None
        if ack and self._update and (ack.snapshot, ack.sequence) == (self._update.snapshot, self._update.sequence):
            self._is_acknowledged = True
            if not ack.accepted:
                self.restart_snapshot()
        if (update := self._update) is None:
            self._device_ids = dict.fromkeys(baseline.devices.devices)
            self._conversation_keys = dict.fromkeys(baseline.conversations.entries)
            self._is_complete = False
            self._send_update(self._build_update(baseline, secrets.token_hex(8), 0), now)
        elif not self._is_acknowledged:
            if now >= self._send_time + self._resend_delay:
                self._send_update(update, now, min(2 * self._resend_delay, MAX_RESEND_DELAY_SECONDS))
        elif self._device_ids or self._conversation_keys:
            self._send_update(self._build_update(baseline, update.snapshot, update.sequence + 1), now)
        elif now >= self._send_time + IDLE_CHECK_INTERVAL_SECONDS:
            # An empty update is repeated, since a duplicate causes no write at the gateway.
            is_empty = update.sequence > 0 and update == InventoryUpdate(update.snapshot, update.sequence)
            self._send_update(InventoryUpdate(update.snapshot, update.sequence + (not is_empty)), now)

    def _send_update(
        self, update: InventoryUpdate, now: float, resend_delay: float = INITIAL_RESEND_DELAY_SECONDS
    ) -> None:
        self._update, self._is_acknowledged = update, False
        self._send_time, self._resend_delay = now, resend_delay
        self._publish(msgspec.json.encode(update))

    def _build_update(self, baseline: ConversationBaseline, snapshot: str, sequence: int) -> InventoryUpdate:
        devices, entries = baseline.devices.devices, baseline.conversations.entries
        device_ids = _take_keys(self._device_ids, MAX_UPDATE_DEVICES)
        keys = _take_keys(self._conversation_keys, MAX_UPDATE_CONVERSATIONS)
        completes_snapshot = not (self._is_complete or self._device_ids or self._conversation_keys)
        self._is_complete |= completes_snapshot
        return InventoryUpdate(
            snapshot,
            sequence,
            devices=_select_valid(
                _build_device_report(baseline, devices[item]) for item in device_ids if item in devices
            ),
            conversations=_select_valid(_build_conversation_report(entries[key]) for key in keys if key in entries),
            removed_devices=tuple(device_id for device_id in device_ids if device_id not in devices),
            removed_conversations=tuple(key for key in keys if key not in entries),
            complete=completes_snapshot,
        )


def _take_keys[Key](keys: dict[Key, None], limit: int) -> list[Key]:
    taken_keys = list(islice(keys, limit))
    for key in taken_keys:
        del keys[key]
    return taken_keys


def _select_valid[Report](reports: Iterable[Report]) -> tuple[Report, ...]:
    """Omit a report that the gateway would reject, as from a damaged record: it would block every later update."""
    valid_reports = []
    for report in reports:
        try:
            valid_reports.append(msgspec.json.decode(msgspec.json.encode(report), type=type(report)))
        except msgspec.ValidationError:
            continue
    return tuple(valid_reports)


def _build_device_report(baseline: ConversationBaseline, device: DeviceRecord) -> DeviceReport:
    return DeviceReport(
        id=device.id,
        first_seen=device.first_seen,
        last_seen=device.last_seen,
        addresses=tuple(reversed(device.addresses)),
        mac=format_mac(device.mac) if device.mac else None,
        names=tuple(device.names),
        learning=baseline.is_learning(device, baseline.clock.seconds),
    )


def _build_conversation_report(entry: Conversation) -> ConversationReport:
    key = entry.key
    return ConversationReport(
        id=key,
        service=services.format_service(key.protocol, key.port, entry.application),
        first_seen=entry.first_seen,
        last_seen=entry.last_seen,
        status=entry.status,
        operation=_OPERATION_NAMES.get(key.operation),
        answered=entry.is_answered,
        incident=entry.incident,
    )
