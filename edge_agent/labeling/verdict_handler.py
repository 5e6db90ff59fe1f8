"""Applies the gateway's verdicts and label commands on a separate thread, so scoring never waits for the disk."""

import contextlib
import logging
import queue
import threading
import time
from collections import OrderedDict, deque
from pathlib import Path

import msgspec

from edge_agent.labeling.label import Label
from edge_agent.labeling.label_commands import apply_command, dismiss_endpoints
from edge_agent.labeling.label_monitor import LabelMonitor
from edge_agent.labeling.label_store import LabelStore
from edge_agent.labeling.labeler import Labeler, MissingIncidentError
from models.errors import DataError
from wire.errors import WireError
from wire.messages.decoding import decode_json
from wire.messages.label_commands import LabelCommand
from wire.messages.verdicts import (
    MAX_DETAIL_CHARACTERS,
    MAX_PENDING_VERDICTS,
    MAX_VERDICT_BYTES,
    VerdictRequest,
    VerdictResponse,
)

log = logging.getLogger(__name__)

MAX_QUEUED_VERDICTS = 2 * MAX_PENDING_VERDICTS
MAX_CACHED_RESPONSES = 1024
REFRESH_INTERVAL_SECONDS = 1.0  # between reads of the label store, which the `label` command also writes
_POLL_INTERVAL_SECONDS = 0.2

_Request = VerdictRequest | LabelCommand


class _RequestHeader(msgspec.Struct):
    action: str | None = None  # Only a LabelCommand has one.


class VerdictHandler:
    """The gateway resends a request until it receives the response, so either may be dropped."""

    def __init__(self, state_directory: Path, label_monitor: LabelMonitor) -> None:
        self._label_monitor = label_monitor
        self._state_directory = state_directory
        self._requests: queue.Queue[_Request] = queue.Queue(MAX_QUEUED_VERDICTS)
        self._responses: deque[VerdictResponse] = deque(maxlen=MAX_QUEUED_VERDICTS)
        # Applying a request twice would create a new label, which opens more rounds.
        self._response_cache: OrderedDict[_Request, VerdictResponse] = OrderedDict()

    def enqueue_request(self, payload: bytes) -> None:
        request: _Request
        if decode_json(payload, _RequestHeader, MAX_VERDICT_BYTES).action:
            request = decode_json(payload, LabelCommand, MAX_VERDICT_BYTES)
        else:
            request = decode_json(payload, VerdictRequest, MAX_VERDICT_BYTES)
        with contextlib.suppress(queue.Full):
            self._requests.put_nowait(request)

    def drain_responses(self) -> list[VerdictResponse]:
        return [self._responses.popleft() for _ in range(len(self._responses))]

    def run(self, stop_event: threading.Event) -> None:
        next_refresh_time = 0.0
        while not stop_event.is_set():
            if (now := time.monotonic()) >= next_refresh_time:
                next_refresh_time = now + REFRESH_INTERVAL_SECONDS
                self._label_monitor.refresh_labels()
            with contextlib.suppress(queue.Empty):
                request = self._requests.get(timeout=_POLL_INTERVAL_SECONDS)
                if request not in self._response_cache:
                    self._response_cache[request] = self._handle_request(request)
                    self._label_monitor.refresh_labels()  # An exception is in effect before its response is sent.
                self._responses.append(self._response_cache[request])
                if len(self._response_cache) > MAX_CACHED_RESPONSES:
                    self._response_cache.popitem(last=False)

    def _handle_request(self, request: _Request) -> VerdictResponse:
        try:
            labeler = Labeler(self._state_directory)
            if isinstance(request, LabelCommand):
                labels = apply_command(request, labeler, LabelStore(self._state_directory))
            else:
                labels = self._apply_verdict(request, labeler)
            applied, detail = True, ", ".join(map(_describe_label, labels))
        except (DataError, WireError, OSError, ValueError) as error:
            applied, detail = False, str(error)
        if isinstance(request, LabelCommand):
            log.info("Label command %s. %s", request.action, detail)
            return VerdictResponse(request.id, request.time, applied, detail[:MAX_DETAIL_CHARACTERS])
        log.info("Verdict %s on incident %s. %s", request.kind, request.incident, detail)
        return VerdictResponse(request.incident, request.time, applied, detail[:MAX_DETAIL_CHARACTERS])

    def _apply_verdict(self, request: VerdictRequest, labeler: Labeler) -> list[Label]:
        match request.kind:
            case "confirm":
                return labeler.confirm_incident(request.incident)
            case "correct":
                return labeler.correct_incident(request.incident, request.attack or "")
            case "dismiss":
                expiry_time = time.time() + request.expires_seconds if request.expires_seconds else None
                try:
                    return labeler.dismiss_incident(request.incident, expiry_time)
                except MissingIncidentError:
                    if request.endpoints is None:
                        raise
                    return dismiss_endpoints(labeler, request.incident, request.endpoints, expiry_time)
            case "false-alarm":
                return labeler.report_false_alarm(request.incident)
            case "withdraw":
                return labeler.withdraw_verdict(request.incident)


def _describe_label(label: Label) -> str:
    if label.row_count:
        return f"Label {label.id}: {label.row_count:,} rows of {label.class_name}"
    return f"Label {label.id}: {f'an exception for {label.exception}' if label.exception else 'a baseline entry'}"
