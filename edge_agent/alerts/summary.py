"""Builds the one-sentence summary of an incident."""

from edge_agent.alerts.evidence import IncidentEvidence, sanitize_text
from edge_agent.alerts.new_conversations import ConversationList
from edge_agent.detection.detector import UNKNOWN_CLASS
from wire.messages import mitre
from wire.messages.alerts import Alert, format_host_count, identifies_spoofer

MAX_SUMMARY_CHARACTERS = 300


def build_summary(
    alert: Alert, evidence: IncidentEvidence, conversations: ConversationList, duration_seconds: float
) -> str:
    if conversations.count:
        sentence = f"{conversations.list_descriptions()[0]} for the first time"
        if conversations.count > 1:
            sentence += f", with {_format_count(conversations.count - 1, 'other new conversation')}"
    elif alert.blockhfl.top_sources and alert.blockhfl.top_destinations:
        sentence = _describe_attack(alert, evidence, _format_duration(duration_seconds))
    else:
        details = alert.blockhfl
        sentence = f"{_format_count(details.count, 'row')} had the class {details.attack}"
        if details.source_mac:
            sentence += f", sent by {details.source_mac}"
    return sanitize_text(f"{sentence}.", MAX_SUMMARY_CHARACTERS)


def _describe_attack(alert: Alert, evidence: IncidentEvidence, duration: str) -> str:
    details = alert.blockhfl
    source = alert.src_ip or format_host_count(details.source_count or 0, "source")
    target = alert.dest_ip or format_host_count(details.destination_count or 0, "host")
    endpoint = f"{target} on port {alert.dest_port}" if alert.dest_port else target
    protocol = f"{alert.proto} " if alert.proto else ""
    match mitre.find_technique(details.attack):
        case mitre.SERVICE_DISCOVERY if len(evidence.ports) > 1:
            return f"{source} scanned {_format_count(len(evidence.ports), 'port')} on {target}{duration}"
        case mitre.SERVICE_DISCOVERY:
            method = f" with {alert.proto}" if protocol and not alert.dest_port else ""
            return f"{source} scanned {endpoint}{method}{duration}"
        case mitre.DENIAL_OF_SERVICE:
            origin = f" from port {alert.src_port}" if alert.src_port and evidence.sources.count > 1 else ""
            packets = _format_count(details.count, f"{protocol}packet")
            return f"{source} flooded {endpoint} with {packets}{origin}{duration}"
        case mitre.BRUTE_FORCE:
            return f"{source} made repeated login attempts to {endpoint}{duration}"
        case mitre.ADVERSARY_IN_THE_MIDDLE:
            return _describe_spoofing(alert, target)
        case mitre.APPLICATION_EXPLOIT if requests := evidence.texts["request"]:
            return f"{source} sent {_format_count(details.count, 'malicious request')} to {endpoint}: {requests[0]}"
        case mitre.COMMAND_AND_CONTROL if domain := evidence.find_domain():
            return f"{source} sent suspicious DNS queries for {domain} to {target}"
    description = "traffic unlike the baseline" if details.attack == UNKNOWN_CLASS else f"{details.attack} traffic"
    detail = next((f": {texts[0]}" for texts in evidence.texts.values() if texts), "")
    return f"{source} sent {description} to {endpoint}{detail}"


def _describe_spoofing(alert: Alert, target: str) -> str:
    details = alert.blockhfl
    names = " and ".join(details.impersonated[:2])
    if not identifies_spoofer(alert.src_port):
        return f"Forged DNS responses in the name of {names} reached {target}"
    sender = f"{alert.src_ip} ({details.source_mac})" if alert.src_ip else details.source_mac or "A host"
    if not names:
        return f"{sender} sent packets with the addresses of other hosts"
    return f"{sender} sent forged {'ARP ' if alert.proto == 'ARP' else ''}packets as {names}"


def _format_duration(seconds: float) -> str:
    """Return text such as ` in 40 s`, or none for less than two seconds."""
    for unit, unit_seconds in (("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= 2 * unit_seconds:
            return f" in {seconds / unit_seconds:,.0f} {unit}"
    return ""


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
