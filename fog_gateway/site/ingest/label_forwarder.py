"""Forwards stored verdicts and label requests to their agents, and records the responses and the agents' labels."""

import time
from collections.abc import Callable

import msgspec

from fog_gateway.site.history.database import HistoryDatabase
from fog_gateway.site.history.incident_fields import get_attacker_mac
from fog_gateway.site.history.label_request_store import StoredRequest
from fog_gateway.site.schemas import Incident, SiteLabel
from fog_gateway.site.status import GatewayStatus
from wire.messages.alerts import MAX_LISTED_ADDRESSES
from wire.messages.labels import MAX_REPORTED_LABELS, LabelReport
from wire.messages.status import StatusMessage
from wire.messages.verdicts import MAX_PENDING_VERDICTS, IncidentEndpoints, VerdictRequest, VerdictResponse
from wire.mqtt import topics

RESEND_INTERVAL_SECONDS = 10
LABELS_DISABLED_MESSAGE = (
    "This agent takes no labels from its broker. Give it broker TLS or `accept_labels = true`, "
    "or run `blockhfl label` on its device."
)
OUTDATED_AGENT_MESSAGE = "This agent takes only verdicts. Upgrade it, or run `blockhfl label` on its device."

_COMMAND_ID_PREFIX = "request-"
_LABEL_FIELDS = SiteLabel.model_fields.keys() - {"agent", "hosts"}


class LabelForwarder:
    """It sends only in reply to a status, so the broker queues nothing for an offline agent."""

    def __init__(
        self, history: HistoryDatabase, gateway_status: GatewayStatus, publish: Callable[[str, bytes], object]
    ) -> None:
        self._history, self._gateway_status, self._publish = history, gateway_status, publish
        self._send_times: dict[str, dict[bytes, float]] = {}  # of the unanswered payloads, by agent
        gateway_status.labels_by_agent |= history.label_requests.load_reports()

    def handle_status(self, name: str, status: StatusMessage) -> None:
        for response in status.verdicts:
            self._record_response(name, response)
        if status.role == "agent" and status.online:
            if status.labels is not None:
                self._record_labels(name, status.labels)
            self._send_payloads(name, [*self._encode_verdicts(name, status), *self._encode_commands(name, status)])

    def remove_agent(self, name: str) -> None:
        self._gateway_status.labels_by_agent.pop(name, None)
        self._send_times.pop(name, None)

    def _record_labels(self, agent: str, reports: tuple[LabelReport, ...]) -> None:
        labels_by_agent = self._gateway_status.labels_by_agent
        labels = _merge_page(agent, previous_labels := labels_by_agent.get(agent, []), reports)
        if not _has_same_content(labels, previous_labels):
            self._history.label_requests.save_reports(agent, labels)
        labels_by_agent[agent] = labels

    def _record_response(self, agent: str, response: VerdictResponse) -> None:
        history, number_text = self._history, response.incident.removeprefix(_COMMAND_ID_PREFIX)
        history.resolve_verdict(response.incident, agent, response.time, response.applied, response.detail)
        if number_text == response.incident or not (number_text.isdecimal() and len(number_text) < 19):
            return
        with history.open_transaction():
            request = history.label_requests.get_request(int(number_text))
            if request is None or (request.agent, request.time) != (agent, response.time):
                return
            if request.outcome in ("pending", "cancelled"):
                outcome = "applied" if response.applied else "refused"
                history.label_requests.finish_request(request.number, outcome, response.detail)
                if response.applied and request.action == "remove" and request.incident:
                    history.clear_verdict(request.incident, agent, request.time)

    def _encode_verdicts(self, agent: str, status: StatusMessage) -> list[bytes]:
        requests = list(map(_build_verdict_request, self._history.list_pending_verdicts(agent, MAX_PENDING_VERDICTS)))
        if status.accepts_labels:
            return list(map(msgspec.json.encode, filter(None, requests)))
        for request in filter(None, requests):
            self._history.resolve_verdict(request.incident, agent, request.time, False, LABELS_DISABLED_MESSAGE)
        return []

    def _encode_commands(self, agent: str, status: StatusMessage) -> list[bytes]:
        pending = self._history.label_requests.list_pending(agent, MAX_PENDING_VERDICTS)
        if status.accepts_labels and status.accepts_label_commands:
            return list(map(_encode_command, pending))
        for stored in pending:
            detail = OUTDATED_AGENT_MESSAGE if status.accepts_labels else LABELS_DISABLED_MESSAGE
            self._history.label_requests.finish_request(stored.request.number, "refused", detail)
        return []

    def _send_payloads(self, agent: str, payloads: list[bytes]) -> None:
        now, previous_times, send_times = time.monotonic(), self._send_times.pop(agent, {}), {}
        for payload in payloads:
            if payload in previous_times and now < previous_times[payload] + RESEND_INTERVAL_SECONDS:
                send_times[payload] = previous_times[payload]
            else:
                send_times[payload] = now
                self._publish(topics.format_labels_topic(self._gateway_status.site_name, agent), payload)
        if send_times:
            self._send_times[agent] = send_times


def _merge_page(agent: str, labels: list[SiteLabel], page: tuple[LabelReport, ...]) -> list[SiteLabel]:
    """Return `labels` with `page` in place of those in its range of ids. A mute rule has no id, and precedes all."""
    follows = page[0].follows if page else None
    last_id = (page[-1].id or 0) if page and page[-1].continues else 0
    newer = [label for label in labels if follows is not None and (label.id is None or label.id >= follows)]
    older = [label for label in labels if label.id is not None and label.id < last_id]
    reported = [SiteLabel(agent=agent, **{name: getattr(item, name) for name in _LABEL_FIELDS}) for item in page]
    return [*newer, *reported, *older][: 2 * MAX_REPORTED_LABELS]  # with space for the mute rules


def _has_same_content(labels: list[SiteLabel], others: list[SiteLabel]) -> bool:
    """Compare without the match counts, which can change every second and so must not cause a write each."""
    return len(labels) == len(others) and all(
        label is other or dict(label, matches=0) == dict(other, matches=0)
        for label, other in zip(labels, others, strict=True)
    )


def _build_verdict_request(incident: Incident) -> VerdictRequest | None:
    if (verdict := incident.verdict) is None:  # Its record is damaged.
        return None
    endpoints = None
    if verdict.kind == "dismiss":
        sources = _list_addresses(incident.source, incident.sources, incident.source_count)
        destinations = _list_addresses(incident.destination, incident.destinations, incident.destination_count)
        mac, port = get_attacker_mac(incident), incident.destination_port
        port = port if port and 0 < port < 1 << 16 else None
        endpoints = IncidentEndpoints(incident.attack, sources, destinations, mac, port)
    return VerdictRequest(incident.id, verdict.time, verdict.kind, verdict.attack, verdict.expires_seconds, endpoints)


def _list_addresses(dominant: str | None, top_counts: dict[str, int], host_count: int | None) -> tuple[str, ...]:
    if dominant:
        return (dominant,)
    is_complete = host_count == len(top_counts) or len(top_counts) < MAX_LISTED_ADDRESSES
    return tuple(top_counts) if is_complete else ()


def _encode_command(stored: StoredRequest) -> bytes:
    """Return the JSON of a LabelCommand."""
    request = stored.request
    header = {"id": f"{_COMMAND_ID_PREFIX}{request.number}", "time": request.time, "action": request.action}
    return msgspec.json.encode(header | stored.arguments)
