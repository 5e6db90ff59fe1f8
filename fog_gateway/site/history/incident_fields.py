"""The fields of an incident that are derived when it is read, and so also exist in what earlier releases stored."""

from contextlib import suppress
from ipaddress import ip_address
from typing import Any

from fog_gateway.site.schemas.incidents import SILENT_CLASS, Incident, Severity
from wire.messages import mitre
from wire.messages.addresses import is_private_address
from wire.messages.alerts import MAX_LISTED_ADDRESSES, find_dominant_address, format_host_count, identifies_spoofer

DERIVED_FIELDS = {"number", "effective_class", "severity", "active", "source_text", "destination_text", "hosts"}
BENIGN_VERDICTS = ("dismiss", "false-alarm")

# (from outside the site, from inside it). An inside source implies a compromised device or an intruder.
_SEVERITIES: dict[mitre.Technique | None, tuple[Severity, Severity]] = {
    mitre.SERVICE_DISCOVERY: ("low", "medium"),
    mitre.BRUTE_FORCE: ("medium", "high"),
    mitre.APPLICATION_EXPLOIT: ("medium", "high"),
    mitre.DENIAL_OF_SERVICE: ("high", "high"),
    mitre.ADVERSARY_IN_THE_MIDDLE: ("high", "high"),
    mitre.COMMAND_AND_CONTROL: ("high", "high"),
}


def derive_fields(incident: Incident, number: int) -> Incident:
    """Return `incident` with `number` and the other DERIVED_FIELDS, except `hosts`."""
    if corrections := _correct_release_fields(incident):
        incident = incident.model_copy(update=corrections)
    verdict = incident.verdict
    effective_class = verdict.attack if verdict and verdict.attack else incident.attack
    is_attack = incident.attack != SILENT_CLASS and not (verdict and verdict.kind in BENIGN_VERDICTS)
    fields = {
        "number": number,
        "effective_class": effective_class,
        "severity": _compute_severity(incident, effective_class),
        "active": is_attack and incident.state != "end",
        "source_text": _describe_source(incident),
        "destination_text": incident.destination
        or _describe_hosts(incident.destinations, incident.destination_count, "host"),
    }
    return incident.model_copy(update=fields)


def is_spoofing(incident: Incident) -> bool:
    return mitre.find_technique(incident.attack) == mitre.ADVERSARY_IN_THE_MIDDLE


def get_attacker_mac(incident: Incident) -> str | None:
    """Return `source_mac` if it is what identifies the attacker. Otherwise it may be that of a router."""
    if is_spoofing(incident):
        return incident.source_mac if identifies_spoofer(incident.source_port) else None
    return None if incident.source or incident.sources else incident.source_mac


def has_inside_source(incident: Incident) -> bool:
    with suppress(ValueError):
        return is_private_address(ip_address(incident.source or next(iter(incident.sources), "")))
    return False


def _correct_release_fields(incident: Incident) -> dict[str, Any]:
    """Release 0.1.0 sent no host counts, and named the most frequent address even if it was arbitrary or forged."""
    fields: dict[str, Any] = {}
    if incident.source_count is None and incident.source in incident.sources:
        if is_spoofing(incident):
            fields |= {"source": None, "impersonated": list(incident.sources)}
        elif not find_dominant_address(incident.sources, incident.count):
            fields["source"] = None
    is_release_destination = incident.destination_count is None and incident.destination in incident.destinations
    if is_release_destination and not find_dominant_address(incident.destinations, incident.count):
        fields["destination"] = None
    return fields


def _compute_severity(incident: Incident, class_name: str) -> Severity:
    if (severities := _SEVERITIES.get(mitre.find_technique(class_name))) is None:
        return "high" if any(item.kind == "operation" for item in incident.evidence) else "medium"
    return severities[has_inside_source(incident)]


def _describe_source(incident: Incident) -> str | None:
    if text := incident.source or get_attacker_mac(incident):
        return text
    if is_spoofing(incident):
        return "Unknown sender" if incident.impersonated else None
    return _describe_hosts(incident.sources, incident.source_count, "source")


def _describe_hosts(top_counts: dict[str, int], host_count: int | None, noun: str) -> str | None:
    if host_count is None and len(top_counts) == MAX_LISTED_ADDRESSES:
        return f"{MAX_LISTED_ADDRESSES} or more {noun}s"
    return format_host_count(count, noun) if (count := host_count or len(top_counts)) else None
