"""An incident (flagged rows of one class with a common host), and the alert that summarizes it."""

import secrets
from dataclasses import dataclass
from functools import cached_property
from itertools import starmap

import msgspec
import numpy as np
from msgspec.structs import replace

from edge_agent.alerts.activity import ActivityHistogram
from edge_agent.alerts.address_counter import AddressCounter
from edge_agent.alerts.evidence import IncidentEvidence
from edge_agent.alerts.host_group import get_mac_keys
from edge_agent.alerts.incident_state import IncidentDetails
from edge_agent.alerts.new_conversations import ConversationList
from edge_agent.alerts.recent_probes import RecentProbes
from edge_agent.alerts.spoofing import ArpTable, attribute_spoofing
from edge_agent.alerts.summary import build_summary
from edge_agent.detection.detector import Detections, Detector
from edge_agent.row_batch import ReservoirSample, RowBatch
from edge_agent.sensor.codes import SenderRole
from models.arrays import AnyArray, FloatArray, IndexArray
from wire.messages import mitre
from wire.messages.alerts import (
    AddressCount,
    Alert,
    AlertDetails,
    AlertState,
    FeatureValue,
    build_signature,
    find_dominant_address,
    format_timestamp,
)
from wire.messages.packets import ETHER_TYPE_ARP, PACKET_DTYPE, PacketRecords, swap_endpoints

MAX_SAMPLE_ROWS = 256  # retained for labelling
_MAX_UNCOUNTED_BYTES = 2048 * PACKET_DTYPE.itemsize  # Counting has a fixed cost, so small batches are buffered.
_MAX_INPUT_BYTES = 4096
_MIN_LOOKBACK_ROWS = 16
_PROTOCOL_NAMES = {1: "ICMP", 6: "TCP", 17: "UDP", 58: "IPv6-ICMP"}


@dataclass(eq=False)
class _TopDetection:
    """The row with the highest confidence in an incident."""

    detector: Detector
    row: FloatArray
    class_index: int

    @cached_property
    def top_features(self) -> tuple[FeatureValue, ...]:
        return tuple(starmap(FeatureValue, self.detector.compute_top_features(self.row, self.class_index).items()))

    @cached_property
    def inputs(self) -> tuple[FeatureValue, ...]:
        """The non-zero features. Empty unless a round's model flagged the row, or if they exceed _MAX_INPUT_BYTES."""
        schema, values = self.detector.schema, np.nan_to_num(self.row)
        if self.detector.round is None or self.class_index >= len(schema.classes):
            return ()
        # `str` gives the shortest decimal that converts back to the same float32.
        names = schema.feature_names
        inputs = tuple(FeatureValue(names[index], float(str(values[index]))) for index in np.flatnonzero(values))
        return inputs if len(msgspec.json.encode(inputs)) <= _MAX_INPUT_BYTES else ()


@dataclass(frozen=True)
class AlertOrigin:
    """The host, site and input file that an alert reports as its origin."""

    host: str
    site: str | None = None
    file: str | None = None


class TrafficContext:
    """What incidents need to know of the rows that were not flagged."""

    def __init__(self) -> None:
        self.arp_table, self.recent_probes = ArpTable(), RecentProbes()

    def add_rows(self, row_batch: RowBatch) -> None:
        self.arp_table.add_rows(row_batch)
        self.recent_probes.add_rows(row_batch)


class DetectedIncident:
    def __init__(self, attack_class: str, sensor: str | None, incident_id: str | None = None) -> None:
        self.id = incident_id or secrets.token_hex(8)
        self.attack_class = attack_class
        self.sensor = sensor
        self.row_count = 0
        self.first_time_ns = self.last_time_ns = 0  # packet times
        self.sample = ReservoirSample(MAX_SAMPLE_ROWS)
        self.model_version: tuple[str, int | None] = ("", None)  # the CID and round that flagged its latest rows
        self.evidence, self.conversations = IncidentEvidence(), ConversationList()
        self._confidence = -1.0
        self._sources, self._destinations = AddressCounter(), AddressCounter()
        self._activity = ActivityHistogram()
        self.context: TrafficContext | None = None  # set by the tracker
        self._next_lookback_count = _MIN_LOOKBACK_ROWS
        self._uncounted_packets = bytearray()  # packet records
        self.last_alert: Alert | None = None  # set by the agent, for its checkpoint

    def export_details(self) -> IncidentDetails:
        assert self.last_alert
        self._count_addresses()
        return IncidentDetails(
            self.last_alert,
            self.evidence.export_state(),
            dict(self._sources.counts),
            dict(self._destinations.counts),
            self.conversations.list_descriptions(),
            self.conversations.count,
        )

    def restore_details(self, details: IncidentDetails) -> None:
        self.last_alert, self.model_version = details.alert, (details.alert.blockhfl.cid, details.alert.blockhfl.round)
        self.evidence.restore_state(details.evidence)
        alert_details = details.alert.blockhfl
        self._sources.restore_addresses(details.source_counts, alert_details.source_ranges)
        self._destinations.restore_addresses(details.destination_counts, alert_details.destination_ranges)
        if alert_details.activity:
            self._activity = ActivityHistogram.from_activity(alert_details.activity)
        self.conversations.restore_descriptions(details.conversations, details.conversation_count)

    def add_detections(
        self, detector: Detector, row_batch: RowBatch, detections: Detections, packets: PacketRecords
    ) -> None:
        """Add `detections`. `packets` has a record for each, with the attacker as its source."""
        times_ns = packets["time"]
        earliest_ns, latest_ns = int(times_ns[times_ns.argmin()]), int(times_ns[times_ns.argmax()])
        if self.row_count:
            earliest_ns, latest_ns = min(self.first_time_ns, earliest_ns), max(self.last_time_ns, latest_ns)
        self.first_time_ns, self.last_time_ns = earliest_ns, latest_ns
        self.row_count += len(packets)
        self.model_version = (detector.cid, detector.round)
        self.sample.add_rows(row_batch, detections.row_indices)
        self._uncounted_packets += packets.tobytes()
        if len(self._uncounted_packets) >= _MAX_UNCOUNTED_BYTES:
            self._count_addresses()
        if self.row_count >= self._next_lookback_count:  # A capture file's only alert comes too late to look back.
            self._next_lookback_count = 2 * self.row_count
            self._add_unflagged_targets()
        top_index = detections.confidences.argmax()
        if (confidence := float(detections.confidences[top_index])) > self._confidence:
            self._confidence = confidence
            values = row_batch.values[detections.row_indices[[top_index]]]
            (row,) = detector.column_mapper.select_features(row_batch.columns, values)
            self._top_detection = _TopDetection(detector, row, int(detections.class_indices[top_index]))

    def _count_addresses(self) -> None:
        if not self._uncounted_packets:
            return
        packets, self._uncounted_packets = np.frombuffer(self._uncounted_packets, PACKET_DTYPE), bytearray()
        self._sources.add_addresses(packets["source"])
        self._destinations.add_addresses(packets["destination"])
        self.evidence.add_packets(packets)
        self._activity.add_times(packets["time"])

    def _add_unflagged_targets(self) -> None:
        """If the incident is a sweep, add the hosts that it has probed without being flagged."""
        if self.context is None or mitre.find_technique(self.attack_class) != mitre.SERVICE_DISCOVERY:
            return
        self._count_addresses()
        if self._destinations.has_ranges and (sample := self.sample.get_rows()):
            flagged = orient_packets(sample, np.arange(len(sample)), self.attack_class)
            targets = self.context.recent_probes.find_targets(flagged, self.first_time_ns, self.last_time_ns)
            self._destinations.extend_ranges(targets)
            self.evidence.destinations.add_addresses(targets)

    def build_alert(self, state: AlertState, origin: AlertOrigin) -> Alert:
        self._add_unflagged_targets()
        self._count_addresses()
        sources, destinations = self._sources.get_top_counts(), self._destinations.get_top_counts()
        if (sample := self.sample.get_rows()) is None:
            return self._rebuild_last_alert(state)
        packets = orient_packets(sample, np.arange(len(sample)), self.attack_class)
        mac = _find_majority_value(get_mac_keys(packets))
        alert = Alert(
            timestamp=format_timestamp(self.last_time_ns),
            event_type="alert",
            host=origin.host,
            src_ip=find_dominant_address(sources, self.row_count),
            src_port=_find_majority_value(packets["source_port"]),
            dest_ip=find_dominant_address(destinations, self.row_count),
            dest_port=_find_majority_value(packets["destination_port"]),
            proto=_find_protocol_name(packets),
            alert=build_signature(self.attack_class),
            blockhfl=AlertDetails(
                attack=self.attack_class,
                confidence=round(self._confidence, 4),
                count=self.row_count,
                cid=self.model_version[0],
                round=self.model_version[1],
                incident=self.id,
                state=state,
                first=format_timestamp(self.first_time_ns),
                last=format_timestamp(self.last_time_ns),
                evidence=self.evidence.build_items(self.conversations.list_descriptions()),
                top_features=() if self.conversations.count else self._top_detection.top_features,
                inputs=() if self.conversations.count else self._top_detection.inputs,
                top_sources=tuple(starmap(AddressCount, sources.items())),
                top_destinations=tuple(starmap(AddressCount, destinations.items())),
                source_count=min(self.evidence.sources.count, self.row_count) or None,
                destination_count=self.evidence.destinations.count or None,
                source_ranges=self._sources.format_ranges(),
                destination_ranges=self._destinations.format_ranges(),
                activity=self._activity.build_activity(),
                source_mac=mac.to_bytes(8, "little")[:6].hex(":") if mac else None,
                site=origin.site,
                sensor=self.sensor,
                file=origin.file,
            ),
        )
        if mitre.find_technique(self.attack_class) == mitre.ADVERSARY_IN_THE_MIDDLE:
            alert = attribute_spoofing(alert, sample, self.context.arp_table if self.context else ArpTable())
        duration_seconds = (self.last_time_ns - self.first_time_ns) / 1e9
        summary = build_summary(alert, self.evidence, self.conversations, duration_seconds)
        return replace(alert, blockhfl=replace(alert.blockhfl, summary=summary))

    def _rebuild_last_alert(self, state: AlertState) -> Alert:
        """Return the alert of an incident that has had no row since it was restored."""
        assert self.last_alert
        last = format_timestamp(self.last_time_ns)
        details = replace(self.last_alert.blockhfl, state=state, count=self.row_count, last=last)
        return replace(self.last_alert, timestamp=last, blockhfl=details)


def orient_packets(row_batch: RowBatch, row_indices: IndexArray, attack_class: str) -> PacketRecords:
    """Return the packet records of `row_indices`, with a server's replies attributed to the client that caused them.

    The replies of a reflection or of spoofing are themselves the attack, so those keep their source.
    """
    packets = row_batch.packets.take(row_indices)
    if mitre.find_technique(attack_class) not in (mitre.DENIAL_OF_SERVICE, mitre.ADVERSARY_IN_THE_MIDDLE):
        is_reply = row_batch.get_column("flow.role")[row_indices] == SenderRole.SERVER
        if np.count_nonzero(is_reply):
            packets[is_reply] = swap_endpoints(packets[is_reply])
    return packets


def _find_majority_value(values: AnyArray) -> int | None:
    """Return the value of more than half of `values`, or None if there is none or it is zero."""
    median = np.sort(values)[len(values) // 2]
    return int(median) if median and 2 * np.count_nonzero(values == median) > len(values) else None


def _find_protocol_name(packets: PacketRecords) -> str | None:
    if _find_majority_value(packets["ether_type"]) == ETHER_TYPE_ARP:
        return "ARP"
    protocol_number = _find_majority_value(packets["protocol"])
    return None if protocol_number is None else _PROTOCOL_NAMES.get(protocol_number, f"{protocol_number:03}")
