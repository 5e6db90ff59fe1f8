"""Converts a site's status to the summary that leaves the site, and a summary to the API's model."""

from collections import Counter
from collections.abc import Collection, Mapping

from fog_gateway.site.fleet.schemas import Contact, FleetCounts, FleetSite
from fog_gateway.site.schemas import SILENT_CLASS, Site
from wire.rpc import gateway_pb2 as pb

OTHER_CLASS, UNKNOWN_CLASS = "Other", "Unknown"

_HEALTH_NAMES = {value: name.lower() for name, value in pb.SiteSummary.Health.items()}


def build_summary(site: Site) -> pb.SiteSummary:
    counts = site.counts
    return pb.SiteSummary(
        round=site.round,
        detection=site.health.detection.upper(),
        learning=site.health.learning.upper(),
        counts=pb.SiteSummary.Counts(
            devices=counts.devices,
            devices_online=counts.devices_online,
            unjudged=counts.unjudged,
            active=counts.active,
            by_class=_count_by_public_class(counts.by_class, site.classes),
        ),
    )


def convert_summary(
    summary: pb.SiteSummary, name: str, contact: Contact, received_time: float, model_classes: Collection[str]
) -> FleetSite:
    """Return `summary` for the API. A peer can add no text of its own, because unknown classes are merged."""
    counts = summary.counts
    return FleetSite(
        name=name,
        contact=contact,
        received=received_time,
        round=summary.round if summary.HasField("round") else None,
        detection=_HEALTH_NAMES.get(summary.detection, "unknown"),
        learning=_HEALTH_NAMES.get(summary.learning, "unknown"),
        counts=FleetCounts(
            devices=counts.devices,
            devices_online=counts.devices_online,
            unjudged=counts.unjudged,
            active=counts.active,
            by_class=_count_by_public_class(counts.by_class, model_classes),
        )
        if summary.HasField("counts")
        else None,
    )


def _count_by_public_class(counts: Mapping[str, int], model_classes: Collection[str]) -> Counter[str]:
    """An alert's class is free text from a device, so only the names that every site already has are kept."""
    public_classes, public_counts = {*model_classes, SILENT_CLASS, UNKNOWN_CLASS}, Counter[str]()
    for name, count in counts.items():
        public_counts[name if name in public_classes else OTHER_CLASS] += count
    return public_counts
