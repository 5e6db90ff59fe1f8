"""The in-memory gateway status that the API reports in addition to the history database."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from fog_gateway.site.health.schemas import SiteHealth
from fog_gateway.site.history.database import HistoryDatabase
from fog_gateway.site.history.incident_queries import NO_VERDICT
from fog_gateway.site.schemas import Counts, Incident, Provenance, Site, SiteLabel
from fog_gateway.site.schemas.losses import DeviceLosses


@dataclass
class GatewayStatus:
    site_name: str
    classes: tuple[str, ...] = ()
    normal_classes: tuple[str, ...] = ()
    get_health: Callable[[], SiteHealth] = SiteHealth
    list_losses: Callable[[], list[DeviceLosses]] = list
    bad_message_counts: Counter[str] = field(default_factory=lambda: Counter(alerts=0, status=0))
    labels_by_agent: dict[str, list[SiteLabel]] = field(default_factory=dict)  # Agents repeat their reports.
    trace_incident: Callable[[Incident], Provenance] = lambda _: Provenance(detail="The gateway has no store.")

    def list_labels(self) -> list[SiteLabel]:
        return [label for _, labels in sorted(self.labels_by_agent.copy().items()) for label in labels]

    def attach_label(self, incident: Incident) -> Incident:
        labels = self.labels_by_agent.get(incident.agent or "", [])
        return incident.model_copy(
            update={"label": next((item for item in labels if item.incident == incident.id), None)}
        )


def build_site_summary(history: HistoryDatabase, gateway_status: GatewayStatus, now: float) -> Site:
    group_counts, devices = history.count_incidents(), history.list_devices()
    head = next(iter(history.list_rounds(limit=1).items), None)
    health = gateway_status.get_health()
    counts_by_class: Counter[str] = Counter()
    for attack, _, count in group_counts:
        counts_by_class[attack] += count
    return Site(
        name=gateway_status.site_name,
        time=now,
        round=head.round if head else None,
        cid=head.cid if head else None,
        classes=list(gateway_status.classes),
        normal=list(gateway_status.normal_classes),
        problems=health.list_errors(),
        health=health,
        losses=gateway_status.list_losses(),
        counts=Counts(
            incidents=counts_by_class.total(),
            unjudged=sum(count for _, verdict, count in group_counts if verdict == NO_VERDICT),
            active=history.count_active_attacks(),
            assets=history.assets.count_assets(),
            by_class=counts_by_class,
            devices=len(devices),
            devices_online=sum(device.state == "online" for device in devices),
            bad_messages=gateway_status.bad_message_counts.total(),
        ),
    )
