"""Groups flagged rows into incidents, and decides when each is reported. It has no clock and no I/O.

A row joins an incident of its sensor and class with which it shares a host, so a flood from any number of
sources is one incident, and so is a sweep of any number of targets. An incident is reported once it has
enough rows, again at growing intervals while it grows or when a new model flags it, and when it ends.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from edge_agent.alerts.evidence import RecentRequests
from edge_agent.alerts.host_group import HostGroup, HostPairs, compute_host_keys
from edge_agent.alerts.incident import DetectedIncident, TrafficContext, orient_packets
from edge_agent.alerts.incident_state import IncidentDetails, IncidentProgress
from edge_agent.alerts.new_conversations import NewConversation
from edge_agent.alerts.row_weights import MIN_INCIDENT_ROWS, compute_row_weights
from edge_agent.alerts.suppressor import AlertSuppressor
from edge_agent.detection.detector import UNKNOWN_CLASS, Detections, Detector
from edge_agent.row_batch import RowBatch
from models.anomaly import baseline
from wire.messages import mitre
from wire.messages.alerts import AlertState
from wire.messages.packets import pack_address

# The packets of a slow scan, of guessing or of a manual attack may be minutes apart.
INACTIVITY_TIMEOUT_SECONDS = 600
VOLUME_INACTIVITY_TIMEOUT_SECONDS = 60  # for a flood, and for rows that are statistically unlike the baseline
INITIAL_UPDATE_INTERVAL_SECONDS, MAX_UPDATE_INTERVAL_SECONDS = 2, 300
# For public and for private sources each. Above this count, further rows of a class share one overflow incident.
MAX_OPEN_INCIDENTS = 256

_NANOSECONDS_PER_SECOND = 10**9
_TIME_SLICE_NS = 10 * _NANOSECONDS_PER_SECOND
_TIME_SLICE_BITS = 31  # enough to index the time slices of any 64-bit timestamp
_MAX_UNFILTERED_INCIDENTS = 8  # Up to this many incidents, matching each is cheaper than listing a batch's hosts.


@dataclass(eq=False)
class _OpenIncident:
    incident: DetectedIncident
    host_group: HostGroup
    missing_weight: float  # of rows, still required before the first report
    timeout_seconds: int
    last_activity_time: float = 0.0
    reported_count: int = 0
    reported_model: object = None
    next_update_time: float = 0.0
    update_interval: float = INITIAL_UPDATE_INTERVAL_SECONDS

    @classmethod
    def from_progress(cls, progress: IncidentProgress, details: IncidentDetails | None, now: float) -> _OpenIncident:
        incident = DetectedIncident(progress.attack_class, progress.sensor, progress.id)
        incident.row_count = progress.row_count
        incident.first_time_ns, incident.last_time_ns = progress.first_time_ns, progress.last_time_ns
        if details:
            incident.restore_details(details)
        return cls(
            incident,
            HostGroup.from_state(progress.host_group),
            progress.missing_weight,
            progress.timeout_seconds,
            last_activity_time=now,
            reported_count=progress.reported_count,
            update_interval=progress.update_interval,
        )

    def export_progress(self) -> IncidentProgress:
        incident = self.incident
        return IncidentProgress(
            incident.id,
            incident.attack_class,
            incident.sensor,
            incident.row_count,
            incident.first_time_ns,
            incident.last_time_ns,
            self.host_group.export_state(),
            self.missing_weight,
            self.timeout_seconds,
            self.reported_count,
            self.update_interval,
        )


class IncidentTracker:
    def __init__(self, suppressor: AlertSuppressor | None = None) -> None:
        self._suppressor = suppressor or AlertSuppressor()
        self._open_incidents: list[_OpenIncident] = []
        self._ended_incidents: list[_OpenIncident] = []
        self._recent_requests, self._context = RecentRequests(), TrafficContext()
        self.change_count = 0  # increases when a row joins an incident, and when an incident ends

    def export_progress(self) -> list[IncidentProgress]:
        return [entry.export_progress() for entry in self._open_incidents]

    def resume_incident(self, progress: IncidentProgress, details: IncidentDetails | None, now: float) -> None:
        """Continue an incident of an earlier run. A reported one is omitted unless it has `details`."""
        if details or progress.missing_weight > 0:
            self._open_incidents.append(_OpenIncident.from_progress(progress, details, now))

    def add_detections(
        self,
        detector: Detector,
        sensor: str | None,
        row_batch: RowBatch,
        detections: Detections,
        now: float,
        derive_id: Callable[[int], str] | None = None,
    ) -> None:
        """`derive_id` returns the ID of the incident that a row opens, given its index. By default IDs are random."""
        self._recent_requests.add_requests(row_batch)
        self._context.add_rows(row_batch)
        detections = self._suppressor.filter_detections(detector, row_batch, detections)
        if not len(detections.row_indices):
            return
        # A block of a capture file may span hours, so incidents must be able to end within one.
        time_slices = row_batch.packets["time"][detections.row_indices] // _TIME_SLICE_NS
        group_keys = (detections.class_indices << _TIME_SLICE_BITS) + time_slices
        order = group_keys.argsort(kind="stable")
        detections, group_keys = detections.select_rows(order), group_keys[order]
        boundaries = (group_keys[1:] != group_keys[:-1]).nonzero()[0] + 1
        for start, stop in pairwise([0, *boundaries.tolist(), len(group_keys)]):
            group = detections.select_rows(np.arange(start, stop)) if len(boundaries) else detections
            self._assign_detections(detector, sensor, row_batch, group, now, derive_id)

    def add_conversation(
        self,
        detector: Detector,
        sensor: str | None,
        conversation: NewConversation,
        now: float,
        new_id: str | None = None,
    ) -> DetectedIncident | None:
        """Add `conversation` to an Unknown incident with a common host, and return it, or None if omitted."""
        rows = conversation.rows
        detections = self._suppressor.filter_detections(detector, rows, detector.flag_as_unknown(len(rows)))
        if not len(detections.row_indices):
            return None
        addresses = np.frombuffer(b"".join(map(pack_address, conversation.hosts)), np.uint8).reshape(-1, 16)
        hosts = set(compute_host_keys(addresses).tolist())
        start_ns = int(rows.packets["time"][0])
        entries = (
            entry
            for entry in self._open_incidents
            if entry.incident.attack_class == UNKNOWN_CLASS and not hosts.isdisjoint(entry.host_group.hosts)
        )
        entry = next((entry for entry in entries if not _is_stale(entry, start_ns)), None)
        if not conversation.is_reported:
            entry = entry or self._open_incident(UNKNOWN_CLASS, sensor, hosts, False, start_ns, new_id)
            entry.missing_weight, entry.timeout_seconds = 0, INACTIVITY_TIMEOUT_SECONDS
            entry.incident.conversations.add_conversation(conversation)
            entry.host_group.hosts = entry.host_group.hosts & hosts
        if entry is None:
            return None
        packets = orient_packets(rows, detections.row_indices, UNKNOWN_CLASS)
        entry.incident.add_detections(detector, rows, detections, packets)
        entry.incident.evidence.add_texts(rows, detections.row_indices, self._recent_requests)
        entry.last_activity_time = now
        self.change_count += 1
        return entry.incident

    def collect_due_reports(self, now: float) -> list[tuple[DetectedIncident, AlertState]]:
        """Return the reports that are due at the monotonic time `now`. Infinity ends every incident."""
        self._end_incidents(
            [entry for entry in self._open_incidents if entry.last_activity_time + entry.timeout_seconds <= now]
        )
        ended, self._ended_incidents = self._ended_incidents, []
        reports: list[tuple[DetectedIncident, AlertState]] = [(entry.incident, "end") for entry in ended]
        for entry in self._open_incidents:
            incident = entry.incident
            if entry.missing_weight > 0 or incident.row_count == entry.reported_count:
                continue
            if now >= entry.next_update_time or incident.model_version != entry.reported_model:
                reports.append((incident, "update" if entry.reported_count else "new"))
                entry.reported_count, entry.reported_model = incident.row_count, incident.model_version
                entry.next_update_time = now + entry.update_interval
                entry.update_interval = min(2 * entry.update_interval, MAX_UPDATE_INTERVAL_SECONDS)
        return reports

    def _end_incidents(self, entries: list[_OpenIncident]) -> None:
        if entries:
            self.change_count += 1
            self._ended_incidents += [entry for entry in entries if entry.missing_weight <= 0]
            self._open_incidents = [entry for entry in self._open_incidents if entry not in entries]

    def _assign_detections(
        self,
        detector: Detector,
        sensor: str | None,
        row_batch: RowBatch,
        detections: Detections,
        now: float,
        derive_id: Callable[[int], str] | None,
    ) -> None:
        """Assign `detections`, which are of one class and one time slice, to incidents."""
        attack_class = detector.classes[detections.class_indices[0]]
        packets = orient_packets(row_batch, detections.row_indices, attack_class)
        host_pairs, start_ns = HostPairs.from_packets(packets), int(packets["time"][0])
        # A row without a host is a sensor's summary, so it counts at any confidence.
        weights = np.maximum(compute_row_weights(row_batch, detections), host_pairs.sources == 0)
        can_open = weights > 0
        unassigned = np.ones(len(can_open), np.bool_)

        def assign_rows(entry: _OpenIncident) -> None:
            while np.count_nonzero(unassigned):
                assigned = entry.host_group.assign_rows(host_pairs, unassigned)
                if not (row_count := np.count_nonzero(assigned)):
                    break
                selected = detections if row_count == len(unassigned) else detections.select_rows(assigned)
                entry.incident.context = self._context
                entry.incident.add_detections(detector, row_batch, selected, packets.compress(assigned))
                entry.incident.evidence.add_texts(row_batch, selected.row_indices, self._recent_requests)
                entry.missing_weight -= float(weights[assigned].sum())
                entry.last_activity_time = now
                unassigned[assigned] = False
                self.change_count += 1

        for entry in self._find_candidates(attack_class, sensor, host_pairs):
            if not _is_stale(entry, start_ns):
                assign_rows(entry)
            elif (entry.host_group.match_rows(host_pairs) & unassigned).any():
                self._end_incidents([entry])
        # Low-confidence rows may join an incident, but do not open one.
        while np.count_nonzero(openers := unassigned & can_open):
            row_index = int(openers.argmax())
            hosts, is_external = host_pairs.get_row_hosts(row_index), bool(host_pairs.is_external[row_index])
            new_id = derive_id(int(detections.row_indices[row_index])) if derive_id else None
            assign_rows(self._open_incident(attack_class, sensor, hosts, is_external, start_ns, new_id))

    def _find_candidates(self, attack_class: str, sensor: str | None, host_pairs: HostPairs) -> list[_OpenIncident]:
        entries = [
            entry
            for entry in self._open_incidents
            if entry.incident.attack_class == attack_class
            and entry.incident.sensor == sensor
            and entry.host_group.hosts
        ]
        if len(entries) <= _MAX_UNFILTERED_INCIDENTS:
            return entries
        hosts = host_pairs.get_hosts()
        return [entry for entry in entries if not entry.host_group.hosts.isdisjoint(hosts)]

    def _open_incident(
        self,
        attack_class: str,
        sensor: str | None,
        hosts: set[int],
        is_external: bool,
        start_ns: int,
        new_id: str | None,
    ) -> _OpenIncident:
        min_rows = 1 if hosts == {0} else MIN_INCIDENT_ROWS
        if attack_class == UNKNOWN_CLASS:
            min_rows = baseline.MIN_UNKNOWN_ROWS
        if len(self._open_incidents) >= MAX_OPEN_INCIDENTS:
            same_sensor = (entry for entry in self._open_incidents if entry.incident.sensor in (sensor, None))
            self._end_incidents([entry for entry in same_sensor if _is_stale(entry, start_ns)])
        same_scope = [entry for entry in self._open_incidents if entry.host_group.is_external == is_external]
        if len(same_scope) >= MAX_OPEN_INCIDENTS:
            sensor, hosts = None, set()
            for entry in same_scope:
                if entry.incident.attack_class == attack_class and not entry.host_group.hosts:
                    return entry
        is_flood = mitre.find_technique(attack_class) == mitre.DENIAL_OF_SERVICE
        is_volume = is_flood or attack_class == UNKNOWN_CLASS
        timeout_seconds = VOLUME_INACTIVITY_TIMEOUT_SECONDS if is_volume else INACTIVITY_TIMEOUT_SECONDS
        incident, host_group = DetectedIncident(attack_class, sensor, new_id), HostGroup(hosts, is_external, is_flood)
        self._open_incidents.append(_OpenIncident(incident, host_group, min_rows, timeout_seconds))
        return self._open_incidents[-1]


def _is_stale(entry: _OpenIncident, time_ns: int) -> bool:
    """Return whether packet time `time_ns`, which may also jump back, is outside the inactivity timeout."""
    timeout_ns = entry.timeout_seconds * _NANOSECONDS_PER_SECOND
    return not entry.incident.first_time_ns - timeout_ns <= time_ns <= entry.incident.last_time_ns + timeout_ns
