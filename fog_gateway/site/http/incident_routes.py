"""The routes of incidents and their verdicts."""

from fastapi import APIRouter, HTTPException

from fog_gateway.site import explanation
from fog_gateway.site.history.database import HistoryDatabase
from fog_gateway.site.http.access import Audit, RequestAudit
from fog_gateway.site.http.parameters import IncidentFilterQuery, PageCursor, PageSize, resolve_class_name
from fog_gateway.site.schemas import Incident, Incidents, Judgement, Provenance
from fog_gateway.site.schemas.base import MAX_CURSOR
from fog_gateway.site.schemas.incidents import BulkJudgement, BulkResult, Explanation, FilterChoices
from fog_gateway.site.status import GatewayStatus
from fog_gateway.site.users.audit_log import AuditLog

MAX_RELATED_INCIDENTS = 10
MAX_TIMELINE_VERDICTS = 20


def create_incident_router(history: HistoryDatabase, gateway_status: GatewayStatus, audit_log: AuditLog) -> APIRouter:
    router = APIRouter()

    def store_verdicts(incident_ids: list[str], judgement: Judgement, audit: RequestAudit) -> list[Incident]:
        """Return those of `incident_ids` that exist. All verdicts are stored, or none."""
        if judgement.attack:
            class_name = resolve_class_name(judgement.attack, gateway_status.classes)
            is_normal = class_name in gateway_status.normal_classes  # The agent applies that as a dismissal.
            changes = {"kind": "dismiss", "attack": None} if is_normal else {"attack": class_name}
            judgement = judgement.model_copy(update=changes)
        with history.open_transaction():
            incidents = [history.set_verdict(incident_id, judgement, audit.user.name) for incident_id in incident_ids]
        action, detail = explanation.VERDICT_ACTION_PREFIX + judgement.kind, explanation.describe_verdict(judgement)
        for incident in filter(None, incidents):
            audit.record(action, incident.id, detail)
        return list(filter(None, incidents))

    @router.get("/api/incidents", name="incidents")
    def list_incidents(
        incident_filter: IncidentFilterQuery, before: PageCursor = MAX_CURSOR, limit: PageSize = 50
    ) -> Incidents:
        """List incidents, newest first."""
        page = history.list_incidents(incident_filter, before, limit)
        return page.model_copy(update={"items": list(map(gateway_status.attach_label, page.items))})

    @router.get("/api/incident-filters", name="incident_filters")
    def list_filter_choices() -> FilterChoices:
        """List the classes and sensors that the stored incidents have, and the site's other sensors."""
        return history.list_filter_choices()

    @router.get("/api/incidents/{id}", name="incident")
    def get_incident(id: str) -> Incident:
        return gateway_status.attach_label(_require_incident(history.get_incident(id)))

    @router.get("/api/incidents/{id}/explanation", name="explanation")
    def explain_incident(id: str) -> Explanation:
        incident = _require_incident(history.get_incident(id))
        audit_entries = audit_log.list_entries(limit=MAX_TIMELINE_VERDICTS, target=id).items
        return Explanation(
            timeline=explanation.build_timeline(incident, history.get_received_time(id), audit_entries),
            next_steps=explanation.list_next_steps(incident),
            techniques=explanation.list_techniques(incident),
            related=history.list_related_incidents(incident, MAX_RELATED_INCIDENTS),
        )

    @router.get("/api/incidents/{id}/provenance", name="provenance")
    def get_provenance(id: str) -> Provenance:
        """Return the round that taught the model the incident's class, and the sites that contributed."""
        return gateway_status.trace_incident(_require_incident(history.get_incident(id)))

    @router.post("/api/incidents/{id}/verdict", name="judge", status_code=202)
    def set_verdict(id: str, judgement: Judgement, audit: Audit) -> Incident:
        """Store a verdict. The incident's `verdict.outcome` changes once its agent has processed it."""
        return _require_incident(next(iter(store_verdicts([id], judgement, audit)), None))

    @router.post("/api/verdicts", name="judge_many", status_code=202)
    def set_verdicts(judgement: BulkJudgement, audit: Audit) -> BulkResult:
        """Store one verdict on several incidents."""
        incident_ids = list(dict.fromkeys(judgement.incidents))
        updated_ids = [incident.id for incident in store_verdicts(incident_ids, judgement, audit)]
        if not updated_ids:
            raise HTTPException(404, "There is none of these incidents. They may be past retention.")
        return BulkResult(updated=updated_ids, missing=[item for item in incident_ids if item not in updated_ids])

    return router


def _require_incident(incident: Incident | None) -> Incident:
    if incident is None:
        raise HTTPException(404, "There is no such incident. It may be past retention.")
    return incident
