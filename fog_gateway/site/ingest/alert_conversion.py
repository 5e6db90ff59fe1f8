"""Converts between MQTT alerts and incident records."""

from datetime import datetime
from ipaddress import ip_address

import msgspec

from fog_gateway.site.schemas import SILENT_CLASS, Device, Evidence, Incident
from fog_gateway.site.schemas.incidents import Activity
from wire.errors import WireError
from wire.messages.addresses import format_range, parse_range
from wire.messages.alerts import (
    MAX_ALERT_BYTES,
    MAX_LISTED_ADDRESSES,
    AddressCount,
    Alert,
    AlertActivity,
    AlertDetails,
    build_signature,
    format_timestamp,
)
from wire.messages.decoding import decode_json
from wire.messages.verdicts import IncidentId

MAX_NAME_CHARACTERS = 200


def parse_incident(agent: str, payload: bytes) -> Incident:
    """Return the incident in the alert `payload`. Raises WireError if it is invalid.

    `agent` comes from the topic, which the broker's ACL authenticates; the alert's `host` is ignored.
    """
    alert = decode_json(payload, Alert, MAX_ALERT_BYTES)
    details = alert.blockhfl
    if details.attack == SILENT_CLASS or max(len(details.attack), len(details.sensor or "")) > MAX_NAME_CHARACTERS:
        raise WireError(
            f"the alert's class is {SILENT_CLASS!r}, which is reserved, "
            f"or its class or sensor name exceeds {MAX_NAME_CHARACTERS} characters"
        )
    try:
        return Incident(
            id=msgspec.convert(details.incident, IncidentId),
            attack=details.attack,
            state=details.state or "new",
            agent=agent,
            sensor=details.sensor,
            first=_parse_timestamp(details.first or alert.timestamp),
            last=_parse_timestamp(details.last or alert.timestamp),
            count=details.count,
            confidence=details.confidence,
            source=alert.src_ip and str(ip_address(alert.src_ip)),
            source_port=alert.src_port,
            source_mac=details.source_mac,
            destination=alert.dest_ip and str(ip_address(alert.dest_ip)),
            destination_port=alert.dest_port,
            protocol=alert.proto,
            sources=_convert_address_counts(details.top_sources, details.sources),
            destinations=_convert_address_counts(details.top_destinations, details.destinations),
            source_count=details.source_count,
            destination_count=details.destination_count,
            source_ranges=[format_range(*parse_range(text)) for text in details.source_ranges],
            destination_ranges=[format_range(*parse_range(text)) for text in details.destination_ranges],
            impersonated=[str(ip_address(address)) for address in details.impersonated[:MAX_LISTED_ADDRESSES]],
            activity=_convert_activity(details.activity) if details.activity else None,
            summary=details.summary,
            evidence=[Evidence(kind=item.kind, value=item.value) for item in details.evidence],
            techniques=(alert.alert.metadata or {}).get("mitre_technique_id", []),
            features={item.name: item.value for item in details.top_features} or dict(details.features or {}),
            inputs={item.name: item.value for item in details.inputs if item.value is not None},
            round=details.round,
            cid=details.cid,
        )
    except (ValueError, OverflowError, msgspec.ValidationError) as error:
        raise WireError(str(error)) from None


def _parse_timestamp(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()


def _convert_address_counts(items: tuple[AddressCount, ...], release_counts: dict[str, int] | None) -> dict[str, int]:
    pairs = [(item.address, item.count) for item in items] or list((release_counts or {}).items())
    return {str(ip_address(address)): count for address, count in pairs[:MAX_LISTED_ADDRESSES]}


def _convert_activity(activity: AlertActivity) -> Activity:
    start = _parse_timestamp(activity.start)
    return Activity(start=start, interval_seconds=activity.interval_seconds, counts=list(activity.counts))


def build_silence_alert(incident: Incident, device: Device, site: str) -> Alert:
    """Return the Silent `incident` as an alert, for subscribers of the site's broker."""
    first, last = (format_timestamp(int(seconds * 1e9)) for seconds in (incident.first, incident.last))
    details = AlertDetails(
        attack=SILENT_CLASS,
        confidence=1.0,
        count=0,
        cid=device.cid or "",
        round=device.round,
        incident=incident.id,
        state=incident.state,
        first=first,
        last=last,
        site=site,
        sensor=incident.sensor,
        agent=incident.agent,
    )
    return Alert(timestamp=last, event_type="alert", host=site, alert=build_signature(SILENT_CLASS), blockhfl=details)


def is_silence_alert(payload: bytes) -> bool:
    return decode_json(payload, Alert, MAX_ALERT_BYTES).blockhfl.attack == SILENT_CLASS
