"""Builds the text of notifications, in which no value from a packet or a device can act as markup."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from datetime import UTC, datetime
from urllib.parse import quote

import msgspec

from fog_gateway.settings import Severity
from fog_gateway.site.health.schemas import SiteHealth
from fog_gateway.site.schemas import SILENT_CLASS, Incident

HEALTH_CLASS = "Health"  # the class of the notifications that detection has failed or recovered
MAX_TEXT_CHARACTERS = 300  # of one value, before it is escaped
MAX_CLASS_CHARACTERS = 40
MAX_LISTED_ITEMS = 3

# An underscore inside a word starts no emphasis. The colon before `//` would start a link.
_UNSAFE_CHARACTER = re.compile(r"""[^\w .,:;/=?&%+'"()-]|(?<![^\W_])_|_(?![^\W_])|:(?=//)""")
_HOST_NAME_DOT = re.compile(r"(?<=\w)\.(?=[^\W\d_])")


class Notification(msgspec.Struct, frozen=True):
    """`title` and `lines` are already escaped. `attack` is the class that channels filter on."""

    attack: str
    severity: Severity
    title: str
    lines: tuple[str, ...]


def escape_text(text: str, max_characters: int = MAX_TEXT_CHARACTERS) -> str:
    """Return `text` with unsafe characters percent-encoded, and with the dots of host names in brackets.

    Apprise escapes for the format that it sends, but many chat servers find Markdown, mentions and links in plain text.
    """
    text = unicodedata.normalize("NFC", text[:max_characters])
    text = _UNSAFE_CHARACTER.sub(
        lambda match: "".join(f"%{byte:02X}" for byte in match[0].encode(errors="replace")), text
    )
    return _HOST_NAME_DOT.sub("[.]", text)


def build_incident_notification(incident: Incident, site: str, dashboard_url: str | None) -> Notification:
    severity, device = incident.severity, incident.sensor or incident.agent or "A device"
    if incident.attack == SILENT_CLASS:
        summary = f"{device} stopped reporting."
    else:
        summary = incident.summary or f"{device} saw {incident.attack} traffic."
    named_hosts = [f"{address} is {host.name}" for address, host in incident.hosts.items() if host.name]
    lines = [
        f"Summary: {escape_text(summary)}",
        *([f"Hosts: {escape_text(', '.join(named_hosts))}"] if named_hosts else []),
        *(
            f"Evidence ({escape_text(item.kind, MAX_CLASS_CHARACTERS)}): {escape_text(item.value)}"
            for item in incident.evidence[:MAX_LISTED_ITEMS]
        ),
        f"Device: {escape_text(device)}",
        f"First seen: {_format_time(incident.first)}",
        f"Incident: {dashboard_url.rstrip('/')}/#incidents/{quote(incident.id, safe='')}"
        if dashboard_url
        else f"Incident: {escape_text(incident.id)}",
    ]
    title = f"{escape_text(incident.attack, MAX_CLASS_CHARACTERS)} at {site} ({severity} severity)"
    return Notification(incident.attack, severity, title, tuple(lines))


def build_health_notification(health: SiteHealth, site: str, now: float) -> Notification:
    """Return the notification that detection has failed or has recovered."""
    errors = [item for item in health.problems if (item.area, item.severity) == ("detection", "error")]
    lines = [f"Cause: {escape_text(str(error))}" for error in errors[:MAX_LISTED_ITEMS]]
    title = f"Detection {'has failed' if health.detection == 'failed' else 'works again'} at {site}"
    return Notification(HEALTH_CLASS, "high", title, (*lines, f"Time: {_format_time(now)}"))


def build_digest_notification(
    class_counts: Mapping[str, int], severity: Severity, start_time: float, site: str, now: float
) -> Notification:
    counts = Counter(class_counts)
    lines = (
        f"The rate limit held these back from {_format_time(start_time)} to {_format_time(now)}.",
        *(f"Class {escape_text(name, MAX_CLASS_CHARACTERS)}: {count:,}" for name, count in counts.most_common()),
    )
    title = f"{counts.total():,} more notification{'' if counts.total() == 1 else 's'} at {site}"
    return Notification("", severity, title, lines)


def build_test_notification(site: str) -> Notification:
    return Notification("", "low", f"Test from {site}", ("An operator tested this channel. No action is needed.",))


def _format_time(seconds: float) -> str:
    try:
        return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
    except ValueError, OverflowError:  # An alert's time zone can move its time past the year 9999.
        return "an invalid time"
