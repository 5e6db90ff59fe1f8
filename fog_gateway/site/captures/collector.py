"""Requests each incident's frames from its sensor, and stores the responses."""

import contextlib
import queue
import time
from dataclasses import dataclass

import msgspec

from fog_gateway.site.captures.store import CaptureStore
from fog_gateway.site.history.database import HistoryDatabase, HistoryDatabaseError
from fog_gateway.site.history.incident_queries import IncidentFilter
from fog_gateway.site.history.retention_clock import RetentionClock
from fog_gateway.site.schemas import Incident
from wire.errors import WireError
from wire.messages import mitre
from wire.messages.alerts import MAX_LISTED_ADDRESSES
from wire.messages.captures import (
    MAX_CAPTURE_BYTES,
    MAX_CAPTURE_FRAMES,
    MAX_RESPONSE_BYTES,
    CaptureRequest,
    CaptureResponse,
    FrameFilter,
)
from wire.messages.decoding import decode_msgpack
from wire.messages.packets import pack_address
from wire.mqtt import topics
from wire.mqtt.connection import MqttConnection
from wire.service.error_log import RepeatedErrorLog
from wire.settings.sections import NAME_PATTERN

MARGIN_SECONDS = 10  # of traffic before an incident's first flagged packet, and after its last
# Between checks of an incident, by the number of requests since it last grew. The last value repeats.
CHECK_INTERVALS_SECONDS = (3, MARGIN_SECONDS, 30)
MAX_TRACKED_INCIDENTS = 1024
MAX_QUEUED_RESPONSES = 32
MAX_REQUESTS_PER_STEP = 16
PRUNE_INTERVAL_SECONDS = 60

_STEP_SECONDS = 0.1
_MAX_NEW_INCIDENTS_PER_STEP = 64
_MAX_TIME_NS = (1 << 63) - 1


@dataclass
class _TrackedIncident:
    due_time: float = 0.0  # monotonic
    row_count: int = 0
    # Since the incident last grew. The later requests fetch the margin, and make up for a lost message.
    request_count: int = 0


class CaptureCollector:
    """The MQTT thread only queues responses. One worker thread calls `run_step`."""

    def __init__(
        self, store: CaptureStore, history: HistoryDatabase, site: str, connection: MqttConnection, keep_seconds: float
    ) -> None:
        self._store, self._history, self._site, self._connection = store, history, site, connection
        self._keep_seconds = keep_seconds
        self._tracked: dict[str, _TrackedIncident] = {}  # oldest first
        # An incident that was active before a restart continues from its stored cursor.
        with contextlib.suppress(HistoryDatabaseError):  # A damaged history must not prevent the gateway's start.
            active_incidents = history.list_incidents(IncidentFilter(active=True), limit=MAX_TRACKED_INCIDENTS).items
            self._tracked = {incident.id: _TrackedIncident() for incident in reversed(active_incidents)}
        self._last_number = history.get_last_incident_number()
        self._responses: queue.Queue[tuple[str, bytes]] = queue.Queue(MAX_QUEUED_RESPONSES)
        self._retention_clock = RetentionClock()
        self._cutoff_time = self._next_prune_time = 0.0
        self._error_log = RepeatedErrorLog("")
        if store.max_bytes:
            connection.add_handler(topics.format_captures_topic(site, "+"), self._enqueue_response)

    def run_step(self) -> None:
        """Send the due requests, and store a response if one arrives in time. Raises HistoryDatabaseError."""
        if (now := time.monotonic()) >= self._next_prune_time:
            self._next_prune_time = now + PRUNE_INTERVAL_SECONDS
            self._cutoff_time = self._retention_clock.record_time(now, time.time()) - self._keep_seconds
            self._prune_captures()
        if self._store.max_bytes and self._connection.is_connected and self._responses.empty():
            self._track_new_incidents()
            self._send_due_requests(now)
        with contextlib.suppress(queue.Empty):
            self._store_response(*self._responses.get(timeout=_STEP_SECONDS))

    def _track_new_incidents(self) -> None:
        # A history that was repaired reuses the numbers of the incidents that it lost.
        self._last_number = min(self._last_number, self._history.get_last_incident_number())
        for incident in self._history.list_incidents_after(self._last_number, _MAX_NEW_INCIDENTS_PER_STEP):
            self._last_number = incident.number
            self._tracked[incident.id] = _TrackedIncident()
            if len(self._tracked) > MAX_TRACKED_INCIDENTS:
                del self._tracked[next(iter(self._tracked))]

    def _enqueue_response(self, topic: str, payload: bytes) -> None:
        with contextlib.suppress(queue.Full):
            self._responses.put_nowait((topics.parse_device_name(topic), payload[: MAX_RESPONSE_BYTES + 1]))

    def _send_due_requests(self, now: float) -> None:
        # New incidents come first, since the sensor is overwriting their frames.
        due_items = [item for item in self._tracked.items() if item[1].due_time <= now]
        for incident_id, tracked in sorted(due_items, key=lambda item: item[1].due_time)[:MAX_REQUESTS_PER_STEP]:
            incident, progress = self._history.get_incident(incident_id), self._store.get_progress(incident_id)
            frame_filter = incident and build_frame_filter(incident)
            if not (incident and incident.sensor and frame_filter) or progress.is_truncated:
                del self._tracked[incident_id]
                continue
            if incident.count != tracked.row_count:
                tracked.row_count, tracked.request_count = incident.count, 0
            if tracked.request_count < len(CHECK_INTERVALS_SECONDS):
                limits = MAX_CAPTURE_FRAMES - progress.frame_count, MAX_CAPTURE_BYTES - progress.frame_bytes
                request = CaptureRequest(incident_id, frame_filter, progress.cursor, *limits)
                topic = topics.format_capture_requests_topic(self._site, incident.sensor)
                self._connection.publish_message(topic, msgspec.msgpack.encode(request), qos=0)
                tracked.request_count += 1
            elif incident.state == "end":
                del self._tracked[incident_id]
            tracked.due_time = now + CHECK_INTERVALS_SECONDS[tracked.request_count - 1]

    def _store_response(self, sensor: str, payload: bytes) -> None:
        try:
            response = decode_msgpack(payload, CaptureResponse, MAX_RESPONSE_BYTES)
        except WireError as error:
            self._error_log.log_failure(f"The packets from sensor {sensor[:40]!r} are ignored. {str(error)[:200]!r}")
            return
        # The broker authenticates the topic, so a sensor cannot supply the packets of another's incident.
        incident = self._history.get_incident(response.incident)
        if incident and incident.sensor == sensor and self._store.append_frames(response, time.time()):
            self._prune_captures()

    def _prune_captures(self) -> None:
        def is_confirmed(incident_id: str) -> bool:
            incident = self._history.get_incident(incident_id)
            return bool(incident and incident.verdict and incident.verdict.kind in ("confirm", "correct"))

        self._store.prune_captures(self._cutoff_time, is_confirmed)


def build_frame_filter(incident: Incident) -> FrameFilter | None:
    """Return the filter for the frames of `incident`, or None if it names no sensor or no host.

    An alert lists only the most frequent addresses of each end, so an end with a full list matches any host.
    """
    if not NAME_PATTERN.match(incident.sensor or ""):  # The name becomes part of a topic.
        return None
    ends = [tuple(map(pack_address, addresses)) for addresses in (incident.sources, incident.destinations)]
    match [addresses for addresses in ends if 0 < len(addresses) < MAX_LISTED_ADDRESSES]:
        case [hosts, peers]:
            pass
        case [hosts]:
            peers = ()
        case _:
            hosts, peers = ends[0] + ends[1], ()
    source_mac = None
    # A spoofer's frames carry the addresses of other hosts.
    if not hosts or mitre.find_technique(incident.attack) == mitre.ADVERSARY_IN_THE_MIDDLE:
        with contextlib.suppress(ValueError):
            source_mac = bytes.fromhex((incident.source_mac or "").replace(":", ""))
    source_mac = source_mac if source_mac and len(source_mac) == 6 else None
    start_ns, end_ns = (
        max(-_MAX_TIME_NS, min(int(seconds * 1e9), _MAX_TIME_NS))
        for seconds in (incident.first - MARGIN_SECONDS, incident.last + MARGIN_SECONDS)
    )
    return FrameFilter(start_ns, end_ns, hosts, peers, source_mac) if hosts or source_mac else None
