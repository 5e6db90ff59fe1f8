"""The API's routes for an incident's packets."""

from fastapi import APIRouter, HTTPException, Response
from pydantic import Field

from fog_gateway.site.captures.collector import build_frame_filter
from fog_gateway.site.captures.store import CaptureStore
from fog_gateway.site.history.database import HistoryDatabase
from fog_gateway.site.http.access import OPERATOR_ONLY, Audit
from fog_gateway.site.schemas import Incident
from fog_gateway.site.schemas.base import ApiSchema

PCAP_MEDIA_TYPE = "application/vnd.tcpdump.pcap"


class CaptureSummary(ApiSchema):
    packets: int = Field(description="0 if the gateway has no capture of the incident.")
    bytes: int = Field(description="The size of the pcap file.")
    truncated: bool = Field(description="Whether later packets exceeded the limit of one capture.")
    detail: str = Field(description="What the capture holds, or why there is none.")


def create_capture_router(store: CaptureStore, history: HistoryDatabase) -> APIRouter:
    router = APIRouter()

    def require_incident(incident_id: str) -> Incident:
        if (incident := history.get_incident(incident_id)) is None:
            raise HTTPException(404, "There is no such incident. It may be past retention.")
        return incident

    def describe_absence(incident: Incident) -> str:
        if not store.max_bytes:
            return "This gateway keeps no packets, because `http.keep_packet_megabytes` is 0."
        if build_frame_filter(incident) is None:
            return "This incident names no sensor or no host, so it has no packets."
        return "No packets are stored. The sensor has not sent any, or newer captures have replaced them."

    @router.get("/api/incidents/{id}/capture", name="capture")
    def get_capture_summary(id: str) -> CaptureSummary:
        """Describe the incident's packet capture."""
        incident, progress = require_incident(id), store.get_progress(id)
        detail = f"{'The first' if progress.is_truncated else 'The'} packets of the incident's hosts, around its time."
        return CaptureSummary(
            packets=progress.frame_count,
            bytes=progress.file_bytes,
            truncated=progress.is_truncated,
            detail=detail if progress.frame_count else describe_absence(incident),
        )

    @router.get(
        "/api/incidents/{id}/capture.pcap",
        name="capture_file",
        dependencies=[OPERATOR_ONLY],
        response_class=Response,
        responses={200: {"content": {PCAP_MEDIA_TYPE: {}}}},
    )
    def download_capture(id: str, audit: Audit) -> Response:
        """Return the incident's packets as a pcap file. They may hold passwords, so only an operator may read them."""
        incident = require_incident(id)
        if (pcap := store.read_pcap(id)) is None:
            raise HTTPException(404, describe_absence(incident))
        audit.record("capture.download", target=incident.id)
        disposition = f'attachment; filename="incident-{incident.id}.pcap"'
        return Response(pcap, media_type=PCAP_MEDIA_TYPE, headers={"Content-Disposition": disposition})

    return router
