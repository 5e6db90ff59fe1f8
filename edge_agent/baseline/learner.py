"""Learns each device's conversations from a stream of rows, and finds new ones. It has no I/O and reads no clock."""

import contextlib
import logging
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from ipaddress import ip_address
from socket import IPPROTO_TCP

import msgspec
import numpy as np

from edge_agent.address_scope import MULTICAST, PRIVATE, PUBLIC, UNSPECIFIED
from edge_agent.alerts.evidence import sanitize_text
from edge_agent.alerts.new_conversations import NewConversation
from edge_agent.alerts.row_weights import compute_row_weights
from edge_agent.baseline import services
from edge_agent.baseline.clock import ObservationClock
from edge_agent.baseline.conversations import (
    BROADCAST_PEER,
    EXTERNAL_PEER,
    Conversation,
    ConversationKey,
    ConversationTable,
)
from edge_agent.baseline.descriptions import describe_conversation
from edge_agent.baseline.devices import DeviceRecord, DeviceTable
from edge_agent.baseline.flagged_traffic import ATTACK_TIMEOUT_SECONDS, AttackPatterns, FlaggedTraffic
from edge_agent.baseline.networks import SiteNetworks
from edge_agent.baseline.observations import Observation, ObservationBatch
from edge_agent.detection.detector import Detections, Detector
from edge_agent.row_batch import RowBatch
from edge_agent.sensor.codes import IcsOperation, SenderRole
from models.arrays import FloatArray, IndexArray
from wire.messages.annotations import Annotation, AnnotationKind
from wire.messages.packets import format_address, swap_endpoints

log = logging.getLogger(__name__)

# A new conversation is reported after this delay, unless the classifier has meanwhile flagged it as an attack.
REPORT_DELAY_SECONDS = 5
# A reported conversation that resumes after this long is reported again.
REPEAT_REPORT_IDLE_SECONDS = 7 * 86400
MAX_PENDING_CONVERSATIONS = 4096
# A learnt conversation that was seen for a shorter time may be an attack that fell in the learning period.
MIN_ESTABLISHED_SECONDS = 3600

_CHUNK_ROWS = 16_384
_ATTACK_OVERLAP_SECONDS = 60  # A new conversation this soon after a matching flagged row is part of that incident.
_INCIDENT_ROWS_SECONDS = 600  # A reported conversation adds rows to its incident for this long.
_MAX_CONVERSATIONS_WITH_ROWS = 64  # Further pending conversations keep only their first row.
_MAX_PENDING_ROWS = 1024  # per conversation
_MAX_NAME_CHARACTERS = 80
_MAINTENANCE_INTERVAL_SECONDS = 600
_IDENTITY_KINDS = frozenset({AnnotationKind.DHCP_HOST_NAME, AnnotationKind.DHCP_LEASE, AnnotationKind.MDNS_NAME})


@dataclass(frozen=True, eq=False)
class Finding:
    sensor: str | None
    conversation: NewConversation
    entry: Conversation


@dataclass(eq=False)
class _PendingConversation:
    sensor: str | None
    observation: Observation
    arrival_time: float  # monotonic
    batches: list[RowBatch] = field(default_factory=list)


class ConversationBaseline:
    """A conversation is learnt while all its devices are in their learning period. After that it is new."""

    def __init__(self, learning_seconds: float, networks: Sequence[str] = ()) -> None:
        self.learning_seconds = learning_seconds
        self.configured_networks = networks
        self.clock = ObservationClock()
        self.networks = SiteNetworks(networks)
        self.devices = DeviceTable()
        self.conversations = ConversationTable()
        self._flagged_traffic = FlaggedTraffic()
        self._pending: dict[ConversationKey, _PendingConversation] = {}
        self._findings: list[Finding] = []
        self._next_maintenance_clock = 0.0
        self._has_logged_overflow = False

    @property
    def has_pending_conversations(self) -> bool:
        return bool(self._pending)

    def is_learning(self, device: DeviceRecord, clock: float) -> bool:
        return not device.has_clean_traffic and clock - device.learning_start < self.learning_seconds

    def is_established(self, entry: Conversation) -> bool:
        """Return whether an operator accepted `entry`, or it recurred and its devices' learning period has ended."""
        if entry.status != "learnt":
            return entry.status != "reported"
        devices = filter(None, map(self.devices.devices.get, entry.key[:2]))
        is_learning = any(self.is_learning(device, self.clock.seconds) for device in devices)
        return not is_learning and entry.last_seen - entry.first_seen >= MIN_ESTABLISHED_SECONDS

    def add_rows(self, sensor: str | None, row_batch: RowBatch, weights: FloatArray, now: float = 0.0) -> None:
        """Learn or check `row_batch`. `weights` is from `compute_flag_weights`, and `now` is a monotonic time."""
        for start in range(0, len(row_batch), _CHUNK_ROWS):
            rows = slice(start, start + _CHUNK_ROWS)
            annotations = [
                Annotation(item.row - start, item.kind, item.text)
                for item in row_batch.annotations
                if rows.start <= item.row < rows.stop
            ]
            chunk = RowBatch(row_batch.columns, row_batch.values[rows], row_batch.packets[rows], annotations)
            self._add_chunk(sensor, chunk, weights[rows], now)

    def add_clean_rows(self, detector: Detector, row_batch: RowBatch) -> IndexArray:
        """Classify `row_batch` and add it. Return the indices of the rows that the classifier passed."""
        features = detector.column_mapper.select_features(row_batch.columns, row_batch.values)
        detections = detector.detect_deduplicated(features, has_addresses=True)
        detections = detections.select_rows(~detector.match_command_detections(row_batch, detections))
        weights = compute_flag_weights(row_batch, detections, detector.unknown_index)
        self.add_rows(None, row_batch, weights)
        return np.flatnonzero(np.isnan(weights))

    def collect_findings(self, now: float) -> list[Finding]:
        """Return the findings that are due at the monotonic time `now`. Infinity returns all of them."""
        self._release_pending(self.clock.seconds, now)
        findings, self._findings = self._findings, []
        return findings

    def drain_new_devices(self) -> list[DeviceRecord]:
        """Return the devices that have appeared since the last call, except in the site's first learning period."""
        devices, self.devices.new_devices = self.devices.new_devices, []
        if devices and any(device.has_clean_traffic for device in self.devices.devices.values()):
            return [device for device in devices if not device.has_clean_traffic]
        return [device for device in devices if device.learning_start >= self.learning_seconds]

    def set_clean_traffic(self, clean: ConversationBaseline) -> None:
        """Accept the conversations that `clean` has learnt in place of an earlier call's, and end their learning."""
        for entry in [entry for entry in self.conversations.entries.values() if entry.status == "labelled"]:
            self.conversations.remove_entry(entry.key)
        for network, mac in clean.networks.mac_by_network.items():
            self.networks.add_network(network, mac)
        device_ids = self.devices.set_clean_devices(clean.devices, self.clock.seconds)
        for entry in clean.conversations.entries.values():
            client, server = (device_ids.get(peer, peer) for peer in entry.key[:2])
            key = entry.key._replace(client=client, server=server)
            existing = self.conversations.entries.get(key)
            if existing.status == "reported" if existing else self.conversations.has_capacity(key):
                self.conversations.add_entry(msgspec.structs.replace(entry, key=key, status="labelled"))

    def _add_chunk(self, sensor: str | None, row_batch: RowBatch, weights: FloatArray, now: float) -> None:
        if self.clock.seconds >= self._next_maintenance_clock:
            self._run_maintenance()
        is_unflagged, devices = np.isnan(weights), self.devices
        clocks = self.clock.advance_clock(sensor, row_batch.packets["time"])
        self.networks.learn_networks(row_batch, is_unflagged, devices.shared_macs)
        observations = ObservationBatch(row_batch, weights, clocks, self.networks)
        annotations = deque(item for item in row_batch.annotations if item.kind in _IDENTITY_KINDS)
        for observation in observations:
            while annotations and annotations[0].row < observation.row_index:
                self._apply_annotation(annotations.popleft(), row_batch, weights)
            if self._pending:
                self._release_pending(observation.clock, now)
            devices.clock, devices.time = observation.clock, observation.time_ns / 1e9
            if observation.flagged_weight:
                # Too few flagged rows raise no incident of their own, and may still be a new conversation.
                if self._record_flagged(observation):
                    continue
            elif observation.source_scope == PRIVATE:
                mac = 0 if observation.is_routed else observation.mac
                devices.record_source(observation.source, mac, observation.is_arp)
            elif observation.source_scope == PUBLIC:
                devices.mark_shared(observation.mac)
            elif observation.source_scope == UNSPECIFIED and observation.mac:
                devices.record_mac(observation.mac)
            if observation.has_service and (PRIVATE in (observation.source_scope, observation.destination_scope)):
                self._check_conversation(sensor, observations, observation, now)
        for annotation in annotations:
            self._apply_annotation(annotation, row_batch, weights)

    def _run_maintenance(self) -> None:
        self._next_maintenance_clock = self.clock.seconds + _MAINTENANCE_INTERVAL_SECONDS
        self._flagged_traffic.reset_learnt(self.conversations.entries.values(), self.clock.seconds)
        self.conversations.evict_idle_entries(self.devices.time)

    def _apply_annotation(self, annotation: Annotation, row_batch: RowBatch, weights: FloatArray) -> None:
        devices = self.devices
        if not math.isnan(weights[annotation.row]):
            return
        if annotation.kind == AnnotationKind.MDNS_NAME:
            device = devices.find_by_address(format_address(row_batch.packets["source"][annotation.row].tobytes()))
            devices.add_name(device, sanitize_text(annotation.text, _MAX_NAME_CHARACTERS))
            return
        mac_text, _, value = annotation.text.partition(" ")
        with contextlib.suppress(ValueError):  # Any client of the broker can publish an annotation.
            if not (mac := int.from_bytes(bytes.fromhex(mac_text.replace(":", ""))[:6], "little")):
                return
            if annotation.kind == AnnotationKind.DHCP_HOST_NAME:
                devices.add_name(devices.record_mac(mac), sanitize_text(value, _MAX_NAME_CHARACTERS))
            elif not (address := ip_address(value.partition(" ")[0])).is_unspecified:
                devices.record_lease(str(ip_address(address.packed)), mac)

    def _build_key(self, observation: Observation) -> ConversationKey:
        client, client_scope, server, server_scope = observation.get_endpoints()
        return ConversationKey(
            self._get_peer_id(client, client_scope),
            self._get_peer_id(server, server_scope),
            observation.protocol,
            services.normalize_port(observation.server_port),
            observation.operation,
        )

    def _get_peer_id(self, address: str, scope: int) -> str:
        if scope != PRIVATE:
            return BROADCAST_PEER if scope == MULTICAST else EXTERNAL_PEER
        return device.id if (device := self.devices.find_by_address(address)) else address

    def _record_flagged(self, observation: Observation) -> bool:
        """Unlearn what belongs to the same attack as `observation`. Return whether there is such an attack."""
        if observation.is_arp:  # Its addresses may be those of the victims.
            return False
        client, _, server, _ = observation.get_endpoints()
        key = self._build_key(observation)
        command = self.conversations.entries.get(key) if key.operation >= IcsOperation.WRITE else None
        if command and command.status == "learnt" and not self.is_established(command):
            self.conversations.remove_entry(key)  # It would later be exempt from the rule that flags it.
        patterns = AttackPatterns.from_conversation(key, client, server)
        # A known device is no spoofed source, so its attack does not implicate the server's other clients.
        selected_patterns = patterns[:2] if key.client in self.devices.devices else patterns
        weight, clock = observation.flagged_weight, observation.clock
        for entry in self._flagged_traffic.record_flagged(selected_patterns, weight, clock):
            if self.conversations.entries.get(entry.key) is entry and entry.status == "learnt":
                self.conversations.remove_entry(entry.key)
        return self._flagged_traffic.matches_attack(patterns, clock - _ATTACK_OVERLAP_SECONDS)

    def _matches_attack(self, key: ConversationKey, observation: Observation, max_age_seconds: float) -> bool:
        client, _, server, _ = observation.get_endpoints()
        patterns = AttackPatterns.from_conversation(key, client, server)
        return self._flagged_traffic.matches_attack(patterns, observation.clock - max_age_seconds)

    def _check_conversation(
        self, sensor: str | None, observations: ObservationBatch, observation: Observation, now: float
    ) -> None:
        key, table, time = self._build_key(observation), self.conversations, self.devices.time
        entry = table.find_entry(key, observation.client_port)
        if entry and entry.status == "reported" and time - entry.last_seen > REPEAT_REPORT_IDLE_SECONDS:
            table.remove_entry(entry.key)
        elif entry:
            table.record_traffic(entry, time, observation.is_reply == (entry.key == key), observation.application)
            is_recent = entry.status == "reported" and observation.clock - entry.first_clock < _INCIDENT_ROWS_SECONDS
            if is_recent and not observation.is_reply and entry.key == key:
                rows = _select_client_rows(observations, observation, _CHUNK_ROWS)
                self._add_finding(sensor, observation, entry, rows, is_reported=True)
            return
        if pending := self._pending.get(key):
            has_space = sum(map(len, pending.batches)) < _MAX_PENDING_ROWS
            if not observation.is_reply and has_space and len(self._pending) <= _MAX_CONVERSATIONS_WITH_ROWS:
                pending.batches.append(_select_client_rows(observations, observation, _MAX_PENDING_ROWS))
        elif _starts_conversation(key, observation) and not self._is_known(key, observation):
            self._add_conversation(sensor, observations, observation, key, now)

    def _is_known(self, key: ConversationKey, observation: Observation) -> bool:
        """Return whether an entry with another key covers `key`."""
        table = self.conversations
        # A host that had sent nothing when the entry was made is in it by address.
        server = observation.get_endpoints()[2]
        if server not in self.devices.devices and key._replace(server=server) in table.entries:
            return True
        return table.is_implied(key, observation.client_port)

    def _add_conversation(
        self,
        sensor: str | None,
        observations: ObservationBatch,
        observation: Observation,
        key: ConversationKey,
        now: float,
    ) -> None:
        is_housekeeping = not key.operation and (
            key.server == BROADCAST_PEER or services.is_housekeeping(key.protocol, key.port)
        )
        devices = filter(None, map(self.devices.devices.get, key[:2]))
        if is_housekeeping or all(self.is_learning(device, observation.clock) for device in devices):
            if observation.flagged_weight or self._matches_attack(key, observation, ATTACK_TIMEOUT_SECONDS):
                return
            # Housekeeping is recorded only for the inventory, so it must leave space for other entries.
            if self.conversations.has_capacity(key, 0.5 if is_housekeeping else 1):
                self.conversations.add_entry(entry := _create_entry(key, observation, is_reported=False))
                self._flagged_traffic.record_learnt(entry)
            elif not (is_housekeeping or self._has_logged_overflow):
                self._has_logged_overflow = True
                log.warning("The baseline is full, so it cannot learn: %s.", describe_conversation(observation))
            return
        max_rows = _MAX_PENDING_ROWS if len(self._pending) < _MAX_CONVERSATIONS_WITH_ROWS else 1
        rows = _select_client_rows(observations, observation, max_rows)
        self._pending[key] = _PendingConversation(sensor, observation, now, [rows])

    def _release_pending(self, clock: float, now: float) -> None:
        while self._pending:
            pending = self._pending[key := next(iter(self._pending))]
            observation = pending.observation
            age_seconds = max(clock - observation.clock, now - pending.arrival_time)
            if age_seconds < REPORT_DELAY_SECONDS and len(self._pending) < MAX_PENDING_CONVERSATIONS:
                return
            del self._pending[key]
            key = self._build_key(observation)  # The server may have been identified since.
            if self.conversations.find_entry(key, observation.client_port) or self._is_known(key, observation):
                continue
            # A command that follows a scan is not part of the scan.
            is_command = key.operation >= IcsOperation.WRITE and not observation.flagged_weight
            if not is_command and self._matches_attack(key, observation, _ATTACK_OVERLAP_SECONDS):
                continue
            entry = _create_entry(key, observation, is_reported=True)
            if self.conversations.has_capacity(key):
                self.conversations.add_entry(entry)
            batches = [rows for rows in pending.batches if rows.columns == pending.batches[0].columns]
            self._add_finding(pending.sensor, observation, entry, RowBatch.from_batches(batches), is_reported=False)

    def _add_finding(
        self, sensor: str | None, observation: Observation, entry: Conversation, rows: RowBatch, is_reported: bool
    ) -> None:
        key = entry.key
        peers = ((key.client, entry.client_address), (key.server, entry.server_address))
        hosts = tuple(address for peer, address in peers if peer not in (EXTERNAL_PEER, BROADCAST_PEER))
        # Each client that performs a new operation has its own incident, even if they share the server.
        hosts = hosts[:1] if key.operation else hosts
        description = "" if is_reported else describe_conversation(observation)
        conversation = NewConversation(hosts, key[:4], key.operation, description, rows, is_reported)
        self._findings.append(Finding(sensor, conversation, entry))


def compute_flag_weights(row_batch: RowBatch, detections: Detections, unknown_index: int) -> FloatArray:
    """Return NaN for each row that the classifier passed, and the weight of each that it flagged."""
    weights = np.full(len(row_batch), np.nan, np.float32)
    if len(detections.row_indices):
        detections = detections.select_rows(detections.class_indices != unknown_index)
        weights[detections.row_indices] = compute_row_weights(row_batch, detections)
    return weights


def _starts_conversation(key: ConversationKey, observation: Observation) -> bool:
    """Return whether the observation is evidence of a conversation, unlike unanswered external packets."""
    if key.client != EXTERNAL_PEER:
        return not observation.is_reply
    if observation.operation:
        return observation.protocol == IPPROTO_TCP or observation.operation >= IcsOperation.WRITE
    return observation.is_reply


def _create_entry(key: ConversationKey, observation: Observation, is_reported: bool) -> Conversation:
    client, _, server, _ = observation.get_endpoints()
    time = observation.time_ns / 1e9
    return Conversation(
        key,
        "reported" if is_reported else "learnt",
        first_seen=time,
        last_seen=time,
        first_clock=observation.clock,
        client_address=client,
        server_address=server,
        client_port=services.normalize_port(observation.client_port),
        application=observation.application,
        is_answered=observation.is_reply,
    )


def _select_client_rows(observations: ObservationBatch, observation: Observation, max_rows: int) -> RowBatch:
    """Return the rows of `observation` with their annotations, each with the client as its source."""
    row_batch, row_indices = observations.row_batch, observations.get_row_indices(observation)[:max_rows]
    rows = row_batch.select_rows(row_indices)
    annotations = [
        Annotation(int(row_indices.searchsorted(item.row)), item.kind, item.text)
        for item in row_batch.find_annotations(row_indices, limit=4)
    ]
    # An incident swaps the endpoints of the rows that the sensor attributes to a server.
    needs_swap = (rows.get_column("flow.role") == SenderRole.SERVER) != observation.is_reply
    rows.packets[needs_swap] = swap_endpoints(rows.packets[needs_swap])
    return replace(rows, annotations=annotations)
