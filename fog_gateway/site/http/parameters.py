"""The parameters and checks that several routes share."""

from collections.abc import Iterable
from typing import Annotated, Literal

from fastapi import Depends, HTTPException, Query
from pydantic import AfterValidator

from fog_gateway.site.history.host_keys import parse_host_filter
from fog_gateway.site.history.incident_queries import IncidentFilter
from fog_gateway.site.schemas.base import MAX_CURSOR
from fog_gateway.site.schemas.incidents import Severity
from models.schema import normalize_name
from wire.messages.verdicts import VerdictKind

MAX_PAGE_SIZE = 500

PageCursor = Annotated[int, Query(ge=0, le=MAX_CURSOR, description="The `next` of the previous page.")]
PageOffset = Annotated[int, Query(ge=0, le=1 << 32, description="The `next` of the previous page.")]
PageSize = Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE)]


def _validate_address(text: str | None) -> str | None:
    if text is not None:
        parse_host_filter(text)
    return text


async def _build_incident_filter(
    attack: Annotated[str | None, Query(alias="class", description="The alert's class, or the corrected one.")] = None,
    address: Annotated[
        str | None,
        AfterValidator(_validate_address),
        Query(description="At either end: an IP address, `ADDRESS:PORT`, a subnet or a MAC address."),
    ] = None,
    sensor: str | None = None,
    verdict: Literal[VerdictKind, "none"] | None = None,
    severity: Severity | None = None,
    active: bool | None = None,
    asset: Annotated[str | None, Query(description="An asset's id.")] = None,
) -> IncidentFilter:
    if address is not None and asset is not None:
        raise HTTPException(422, "Filter by `address` or by `asset`, not by both.")
    return IncidentFilter(attack, address, sensor, verdict, severity, active, asset)


IncidentFilterQuery = Annotated[IncidentFilter, Depends(_build_incident_filter)]


def resolve_class_name(name: str, class_names: Iterable[str]) -> str:
    """Return the one of `class_names` that `name` spells. Raises HTTPException if there is none."""
    names_by_key = {normalize_name(class_name): class_name for class_name in class_names}
    if (class_name := names_by_key.get(normalize_name(name))) is None:
        raise HTTPException(422, f"The model has no such class. Choose from: {', '.join(names_by_key.values())}.")
    return class_name
