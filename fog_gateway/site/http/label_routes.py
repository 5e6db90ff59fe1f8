"""The routes of labels and exceptions. A change is stored as a request, which the gateway forwards to its agent."""

import re
import time
from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Path

from fog_gateway.site.history.database import HistoryDatabase
from fog_gateway.site.history.label_request_store import PendingLimitError, StoredRequest
from fog_gateway.site.http.access import Audit, RequestAudit
from fog_gateway.site.http.parameters import PageCursor, PageSize, resolve_class_name
from fog_gateway.site.schemas.base import MAX_CURSOR, Host
from fog_gateway.site.schemas.labels import (
    CleanPeriod,
    LabeledPeriod,
    LabelExpiry,
    LabelRequest,
    LabelRequests,
    MissedAttack,
    NewException,
    NewLabel,
    SiteLabel,
)
from fog_gateway.site.status import GatewayStatus
from wire.messages.label_commands import LabelAction

_UNKNOWN_CLASS = "Unknown"
_ADDRESS_PATTERN = re.compile(r"[0-9a-f:][0-9a-f:.]+[0-9a-f:]")

_Number = Annotated[int, Path(ge=0, le=MAX_CURSOR)]


def create_label_router(history: HistoryDatabase, gateway_status: GatewayStatus) -> APIRouter:
    router, store = APIRouter(), history.label_requests

    def find_hosts(texts: list[str]) -> list[dict[str, Host]]:
        """Return the assets of the addresses in each of `texts`."""
        address_lists = list(map(_ADDRESS_PATTERN.findall, texts))
        hosts = history.assets.find_hosts(address for addresses in address_lists for address in addresses)
        return [{address: hosts[address] for address in addresses if address in hosts} for addresses in address_lists]

    def attach_hosts(requests: list[LabelRequest]) -> list[LabelRequest]:
        pairs = zip(requests, find_hosts([request.description for request in requests]), strict=True)
        return [request.model_copy(update={"hosts": hosts}) for request, hosts in pairs]

    def store_requests(
        agents: list[str], audit: RequestAudit, arguments: dict[str, Any], **fields: Any
    ) -> list[LabelRequest]:
        requests = [LabelRequest(time=time.time(), user=audit.user.name, agent=agent, **fields) for agent in agents]
        try:
            with history.open_transaction():
                requests = [store.add_request(StoredRequest(request=item, arguments=arguments)) for item in requests]
        except PendingLimitError as error:
            raise HTTPException(409, str(error)) from None
        for request in requests:
            audit.record(f"label.{request.action}", request.agent, f"{request.description} {request.note}".strip())
        return attach_hosts(requests)

    def add_label(action: LabelAction, body: NewLabel, description: str, audit: RequestAudit) -> list[LabelRequest]:
        agents = [device.name for device in history.list_devices() if device.role == "agent"]
        if not agents or body.agent not in (None, *agents):
            raise HTTPException(422, f"The site has no such agent. Its agents are: {', '.join(agents) or 'none'}.")
        arguments = body.model_dump(exclude={"agent", "note"}, exclude_defaults=True)
        agents = [body.agent] if body.agent else agents
        return store_requests(agents, audit, arguments, action=action, description=description, note=body.note)

    def change_label(
        action: LabelAction, label: SiteLabel, description: str, audit: RequestAudit, **arguments: Any
    ) -> list[LabelRequest]:
        arguments |= {"label": label.id, "subject": label.subject}
        fields = {"action": action, "label": label.id, "incident": label.incident, "description": description}
        return store_requests([label.agent], audit, arguments, **fields)

    def require_label(agent: str, number: int) -> SiteLabel:
        for label in gateway_status.labels_by_agent.get(agent, []):
            if label.id == number:
                return label
        raise HTTPException(404, "There is no such label. It may have been removed.")

    def list_attack_classes() -> list[str]:
        return [name for name in gateway_status.classes if name not in gateway_status.normal_classes]

    @router.get("/api/labels", name="labels")
    def list_labels() -> list[SiteLabel]:
        """List each agent's mute rules, then its labels and exceptions, newest first."""
        labels = gateway_status.list_labels()
        pairs = zip(labels, find_hosts([f"{label.subject} {label.rule or ''}" for label in labels]), strict=True)
        return [label.model_copy(update={"hosts": hosts}) for label, hosts in pairs]

    @router.post("/api/labels/missed", name="label_missed", status_code=202)
    def label_missed_attack(body: MissedAttack, audit: Audit) -> list[LabelRequest]:
        """Label packets of a recent period as an attack that raised no alert."""
        body = body.model_copy(update={"attack": resolve_class_name(body.attack, list_attack_classes())})
        return add_label("missed", body, f"Label {_describe_period(body)} as {body.attack}.", audit)

    @router.post("/api/labels/clean", name="label_clean", status_code=202)
    def label_clean_period(body: CleanPeriod, audit: Audit) -> list[LabelRequest]:
        """Label a recent period as normal traffic, except what was flagged in it."""
        description = f"Label {_describe_period(body)} as {'the baseline' if body.baseline else 'clean'}."
        return add_label("clean", body, description, audit)

    @router.post("/api/labels/exceptions", name="add_exception", status_code=202)
    def add_exception(body: NewException, audit: Audit) -> list[LabelRequest]:
        """Allow traffic at this site. Nothing is trained."""
        if body.attack:
            class_name = resolve_class_name(body.attack, [*list_attack_classes(), _UNKNOWN_CLASS])
            body = body.model_copy(update={"attack": class_name})
        lifetime = f", for {_format_duration(body.expires_seconds)}" if body.expires_seconds else ""
        description = f"Allow {body.attack or 'any class'}{_describe_selection(body)}{lifetime}."
        return add_label("exception", body, description, audit)

    @router.put("/api/labels/{agent}/{number}/expiry", name="expire_label", status_code=202)
    def set_label_expiry(agent: str, number: _Number, body: LabelExpiry, audit: Audit) -> list[LabelRequest]:
        """Set when an exception expires, counted from when its agent receives this."""
        if (label := require_label(agent, number)).kind not in ("exception", "baseline-entry"):
            raise HTTPException(409, f"Only an exception can expire, and this label is of kind {label.kind}.")
        seconds = body.expires_seconds
        expiry = "never" if seconds is None else f"in {_format_duration(seconds)}" if seconds else "now"
        description = f"Let {_describe_label(label)} expire {expiry}."
        return change_label("expire", label, description, audit, expires_seconds=seconds)

    @router.delete("/api/labels/{agent}/{number}", name="remove_label", status_code=202)
    def remove_label(agent: str, number: _Number, audit: Audit) -> list[LabelRequest]:
        """Remove a label or an exception, its effect, and the verdict that made it."""
        label = require_label(agent, number)
        return change_label("remove", label, f"Remove {_describe_label(label)}.", audit)

    @router.get("/api/label-requests", name="label_requests")
    def list_requests(before: PageCursor = MAX_CURSOR, limit: PageSize = 50) -> LabelRequests:
        """List the requested changes of labels with their outcomes, newest first."""
        page = store.list_requests(before, limit)
        return LabelRequests(items=attach_hosts(page.items), next=page.next)

    @router.delete("/api/label-requests/{number}", name="cancel_label_request", status_code=204)
    def cancel_request(number: _Number, audit: Audit) -> None:
        """Stop sending a pending request. If the agent has already received it, its outcome still arrives."""
        with history.open_transaction():
            if (request := store.get_request(number)) is None:
                raise HTTPException(404, "There is no such request.")
            if request.outcome != "pending":
                raise HTTPException(409, f"The request is already {request.outcome}.")
            store.finish_request(number, "cancelled", f"Cancelled by {audit.user.name}.")
        audit.record("label.cancel", request.agent, request.description)

    return router


def _describe_label(label: SiteLabel) -> str:
    return f"label {label.id} ({label.rule or f'{label.attack}, {label.subject}'})"


def _describe_selection(body: LabeledPeriod | NewException) -> str:
    parts = (("from", body.source), ("to", body.destination), ("on port", body.port))
    return "".join(f" {preposition} {value}" for preposition, value in parts if value)


def _describe_period(body: LabeledPeriod) -> str:
    start, end = (f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S}" for seconds in (body.start, body.end))
    return f"the traffic{_describe_selection(body)} between {start} and {end} UTC"


def _format_duration(seconds: int) -> str:
    unit, unit_seconds = next(
        item for item in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)) if not seconds % item[1]
    )
    return f"{seconds // unit_seconds:,} {unit}"
