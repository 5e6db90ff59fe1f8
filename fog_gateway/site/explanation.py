"""Explains an incident: its timeline, its ATT&CK technique and what to check next."""

from collections.abc import Iterable

from fog_gateway.site.history.incident_fields import get_attacker_mac, has_inside_source
from fog_gateway.site.schemas.incidents import (
    SILENT_CLASS,
    AttackTechnique,
    Incident,
    Judgement,
    TimelineEvent,
    Verdict,
)
from fog_gateway.site.schemas.users import AuditEntry
from wire.messages import mitre

VERDICT_ACTION_PREFIX = "verdict."  # of audit entries

_VERDICT_PHRASES = {
    "confirm": "Confirmed",
    "correct": "Corrected to",
    "dismiss": "Dismissed",
    "false-alarm": "Reported as a false alarm",
    "withdraw": "Withdrew the verdict",
}
_OUTCOME_SENTENCES = {"pending": " The agent has not answered yet.", "refused": " The agent refused it: {detail}"}


def describe_verdict(verdict: Judgement | Verdict) -> str:
    sentence = " ".join(filter(None, [_VERDICT_PHRASES[verdict.kind], verdict.attack]))
    return f'{sentence}, with the note "{verdict.note}".' if verdict.note else f"{sentence}."


def list_techniques(incident: Incident) -> list[AttackTechnique]:
    if (technique := mitre.find_technique(incident.effective_class)) is None:
        return []
    name, tactic = (text.replace("_", " ") for text in (technique.name, technique.tactic_name))
    url = f"https://attack.mitre.org/techniques/{technique.id}/"
    return [AttackTechnique(id=technique.id, name=name, tactic=tactic, url=url)]


def build_timeline(
    incident: Incident, received_time: float | None, audit_entries: Iterable[AuditEntry]
) -> list[TimelineEvent]:
    """Packet times are by the sensor's clock, and the others by the gateway's."""
    has_ended, row_count = incident.state == "end", f"{incident.count:,}"
    if incident.attack == SILENT_CLASS:
        first_text = "The device's last status arrived."
        last_text = "The device reported again, or was removed." if has_ended else "The device was found to be silent."
    else:
        first_text = "The first row was flagged."
        last_text = f"The last of {row_count} rows was flagged. The incident has ended."
        if not has_ended:
            last_text = f"The latest of {row_count} rows so far was flagged."
    events = [
        TimelineEvent(time=incident.first, kind="first", text=first_text),
        TimelineEvent(time=incident.last, kind="last", text=last_text),
    ]
    if received_time is not None and incident.attack != SILENT_CLASS:
        events.append(TimelineEvent(time=received_time, kind="received", text="The gateway received the first alert."))
    verdict = incident.verdict
    events += [
        TimelineEvent(time=entry.time, kind="verdict", text=f"{entry.user}: {entry.detail}")
        for entry in audit_entries
        if entry.action.startswith(VERDICT_ACTION_PREFIX) and not (verdict and entry.time >= verdict.time)
    ]
    if verdict:
        outcome = _OUTCOME_SENTENCES.get(verdict.outcome, "").format(detail=verdict.detail)
        text = f"{verdict.user or 'An operator'}: {describe_verdict(verdict)}{outcome}"
        events.append(TimelineEvent(time=verdict.time, kind="verdict", text=text))
    return sorted(events, key=lambda event: event.time)


def list_next_steps(incident: Incident) -> list[str]:
    """Return what an operator should check, most urgent first."""
    source = incident.describe_host(incident.source_text) or "the source"
    target = incident.describe_host(incident.destination_text) or "the target"
    if not incident.source:
        containment = "Find the hosts that sent this traffic in the sensor's packets, since no single one dominates."
    elif has_inside_source(incident):
        containment = f"Find out who uses {source}, which is inside the site. If nobody expects this, isolate it."
    else:
        containment = f"Block {source} at the firewall, and check why it can reach {target}."
    if incident.attack == SILENT_CLASS:
        device = incident.sensor or incident.agent
        return [
            f"Check the power and the network of {device}, and whether its service is running.",
            f"Run `blockhfl doctor` on {device}. Its traffic is not checked while it is silent.",
        ]
    match mitre.find_technique(incident.effective_class):
        case mitre.SERVICE_DISCOVERY:
            return [
                containment,
                f"Look for later logins or commands from {source} among the related incidents.",
                "If this is a scanner or a monitor of your own, dismiss the incident.",
            ]
        case mitre.DENIAL_OF_SERVICE:
            return [f"Check whether {target} still responds.", *_list_flood_steps(incident, containment, target)]
        case mitre.BRUTE_FORCE:
            return [
                f"Look in the log of {target} for a successful login from {source}.",
                f"Change any default or weak password of {target}.",
                containment,
            ]
        case mitre.ADVERSARY_IN_THE_MIDDLE:
            return _list_spoofing_steps(incident)
        case mitre.APPLICATION_EXPLOIT:
            return [
                f"Look in the log of {target} for the requests in the evidence, and check whether they succeeded.",
                f"Check {target} for new files, accounts and connections, and update its software.",
                containment,
            ]
        case mitre.COMMAND_AND_CONTROL:
            return [
                containment,
                "Look up the domains and commands in the evidence, and block any hostile domain at the resolver.",
                f"Check which other devices talk to {target}.",
            ]
    return [
        f"Ask whoever runs {source} and {target} whether this traffic is intended, as after maintenance or an update.",
        "If it is, dismiss the incident, and the site accepts it from now on.",
        "If it is not, isolate the sender, and correct the incident to an attack class so that every site learns it.",
    ]


def _list_flood_steps(incident: Incident, containment: str, target: str) -> list[str]:
    if incident.source or not incident.sources:
        return [containment]
    steps = [
        "Do not block single sources: in a flood from many addresses they are often forged, or innocent reflectors."
    ]
    if incident.source_port:
        return [*steps, f"Filter traffic from port {incident.source_port} to {target} at the router or the provider."]
    return [*steps, f"Limit the rate of traffic to {target} at the router or the provider."]


def _list_spoofing_steps(incident: Incident) -> list[str]:
    names = " and ".join(filter(None, (incident.describe_host(address) for address in incident.impersonated[:2])))
    if mac := get_attacker_mac(incident):
        search = f"Find the switch port or the access point of {incident.describe_host(mac)}, and disconnect it."
    else:
        search = "Compare the MAC addresses of the conflicting packets, to find which of them is not the real server's."
    return [
        search,
        *([f"Do not block {names}: the attacker forged or relayed that traffic."] if names else []),
        "Flush the victims' ARP and DNS caches, and change the passwords that they sent without encryption.",
    ]
