"""Formats a site's summary, devices and incidents as plain text."""

from collections.abc import Sequence

from fog_gateway.site.schemas import Device, Incident, Site
from fog_gateway.site.schemas.losses import DeviceLosses

_DURATION_UNITS = (("d", 86400), ("h", 3600), ("m", 60))
_SEVERITY_LABELS = {"error": "Not ready", "warning": "Warning"}


def format_site_overview(site: Site, devices: Sequence[Device], incidents: Sequence[Incident]) -> str:
    head = "no round yet" if site.round is None else f"round {site.round}, {site.cid}"
    counts, health = site.counts, site.health
    causes = {problem.cause for problem in health.problems}
    device_rows = [
        (
            device.name,
            device.role,
            "stopped" if device.stopped else device.state,
            device.round,
            _format_duration(device.model_age_seconds),
            f"{device.rate:,.0f}",
            f"{device.dropped:,}",
            device.last_contact and f"{_format_duration(site.time - device.last_contact)} ago",
        )
        for device in devices
    ]
    incident_rows = [
        (
            incident.id,
            f"{_format_duration(site.time - incident.last)} ago",
            incident.effective_class,
            incident.describe_host(incident.source_text),
            incident.describe_host(incident.destination_text),
            incident.sensor or incident.agent,
            f"{incident.count:,}",
            incident.verdict and f"{incident.verdict.kind} ({incident.verdict.outcome})",
        )
        for incident in incidents
    ]
    return "\n".join(
        [
            f"{site.name}: {head}",
            f"Detection: {health.detection}. Learning: {health.learning}. {health.summary}".rstrip(),
            *(f"{_SEVERITY_LABELS[problem.severity]}: {problem} ({problem.code})" for problem in health.problems),
            f"\nDevices: {counts.devices_online} of {counts.devices} online",
            *_format_table("NAME,ROLE,STATE,ROUND,MODEL AGE,ROWS/S,DROPPED,LAST CONTACT", device_rows),
            *(device.problem for device in devices if device.problem and device.problem not in causes),
            *(_format_losses(losses, site.time) for losses in site.losses),
            f"\nIncidents: {counts.incidents:,}, of which {counts.unjudged:,} have no verdict",
            *_format_table("ID,LAST,CLASS,SOURCE,DESTINATION,DEVICE,ROWS,VERDICT", incident_rows),
        ]
    )


def _format_losses(losses: DeviceLosses, now: float) -> str:
    counts = ", ".join(f"{count:,} {kind.replace('_', ' ')}" for kind, count in losses.get_counts().items() if count)
    return f"Losses of {losses.name}, the last {_format_duration(now - losses.time)} ago: {counts}"


def _format_duration(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    return next(
        (f"{seconds // unit_seconds:.0f}{unit}" for unit, unit_seconds in _DURATION_UNITS if seconds >= unit_seconds),
        f"{max(seconds, 0):.0f}s",
    )


def _format_table(header: str, rows: Sequence[Sequence[object]]) -> list[str]:
    # Cells contain text from devices, so repr() escapes terminal control characters.
    cells = [header.split(","), *(["-" if cell is None else repr(str(cell))[1:-1] for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells] if rows else []
