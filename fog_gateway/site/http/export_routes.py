"""Streams a filtered list of incidents as CSV or JSON, one page at a time."""

import csv
import io
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from ipaddress import ip_address
from typing import Literal

from fastapi import APIRouter
from fastapi.responses import StreamingResponse

from fog_gateway.site.history.database import HistoryDatabase
from fog_gateway.site.http.parameters import IncidentFilterQuery
from fog_gateway.site.schemas import Incident
from fog_gateway.site.status import GatewayStatus
from wire.spreadsheet import escape_cell

EXPORT_PAGE_SIZE = 200  # Ingestion and other requests wait for at most one page.

_MEDIA_TYPES = {"csv": "text/csv; charset=utf-8", "json": "application/json"}
_CSV_COLUMNS = (
    *("id", "first", "last", "class", "effective_class", "severity", "state", "rows", "confidence", "protocol"),
    *("source", "source_name", "source_port", "source_mac", "source_count"),
    *("destination", "destination_name", "destination_port", "destination_count"),
    *("sensor", "agent", "techniques", "summary", "evidence", "verdict", "verdict_user", "verdict_note"),
)


def create_export_router(history: HistoryDatabase, gateway_status: GatewayStatus) -> APIRouter:
    router = APIRouter()

    @router.get(
        "/api/export/incidents",
        name="export_incidents",
        response_class=StreamingResponse,
        responses={200: {"content": {"text/csv": {}, "application/json": {}}}},
    )
    def export_incidents(
        incident_filter: IncidentFilterQuery, format: Literal["csv", "json"] = "csv"
    ) -> StreamingResponse:
        """Return every matching incident, newest first. A database error ends the response without its last chunk."""
        first_page = history.list_incidents(incident_filter, limit=EXPORT_PAGE_SIZE)

        def read_pages() -> Iterator[list[Incident]]:
            page = first_page
            while True:
                yield list(map(gateway_status.attach_label, page.items))
                if page.next is None:
                    return
                page = history.list_incidents(incident_filter, page.next, EXPORT_PAGE_SIZE)

        chunks = _encode_csv(read_pages()) if format == "csv" else _encode_json(read_pages())
        headers = {"Content-Disposition": f'attachment; filename="incidents.{format}"'}
        return StreamingResponse(chunks, media_type=_MEDIA_TYPES[format], headers=headers)

    return router


def _encode_json(pages: Iterable[list[Incident]]) -> Iterator[str]:
    yield "["
    for index, incidents in enumerate(filter(None, pages)):
        yield ("," if index else "") + ",".join(f"\n{incident.model_dump_json()}" for incident in incidents)
    yield "\n]\n"


def _encode_csv(pages: Iterable[list[Incident]]) -> Iterator[str]:
    yield f"\N{BYTE ORDER MARK}{','.join(_CSV_COLUMNS)}\r\n"  # Without the mark, Excel does not read UTF-8.
    for incidents in pages:
        # Every text is quoted, so that it stays one cell in an import that also splits at semicolons or tabs.
        csv.writer(buffer := io.StringIO(), quoting=csv.QUOTE_STRINGS).writerows(map(_list_cells, incidents))
        yield buffer.getvalue()


def _list_cells(incident: Incident) -> list[object]:
    """Return the cells of _CSV_COLUMNS. Only validated addresses and generated times are not escaped."""
    verdict = incident.verdict
    source_host, destination_host = (
        incident.hosts.get(item or "") for item in (incident.source_text, incident.destination)
    )
    evidence = "\n".join(f"{item.kind}: {item.value}" for item in incident.evidence)
    return [
        _escape_text(incident.id),
        *map(_format_time, (incident.first, incident.last)),
        *map(_escape_text, (incident.attack, incident.effective_class, incident.severity, incident.state)),
        incident.count,
        incident.confidence,
        _escape_text(incident.protocol),
        _format_address(incident.source),
        _escape_text(source_host.name if source_host else None),
        incident.source_port,
        _escape_text(incident.source_mac),
        incident.source_count,
        _format_address(incident.destination),
        _escape_text(destination_host.name if destination_host else None),
        incident.destination_port,
        incident.destination_count,
        *map(
            _escape_text, (incident.sensor, incident.agent, " ".join(incident.techniques), incident.summary, evidence)
        ),
        *map(_escape_text, (verdict.kind, verdict.user, verdict.note) if verdict else (None, None, None)),
    ]


def _escape_text(text: str | None) -> str | None:
    return escape_cell(text) if text else None


def _format_address(text: str | None) -> str | None:
    with suppress(ValueError):
        return str(ip_address(ip_address(text or "").packed))
    return _escape_text(text)


def _format_time(seconds: float) -> str | float:
    with suppress(ValueError, OverflowError, OSError):
        return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")
    return seconds
