"""The asset inventory, which is derived from the baseline's devices and conversations."""

from collections import defaultdict

import msgspec

from edge_agent.baseline import services
from edge_agent.baseline.devices import format_mac
from edge_agent.baseline.learner import ConversationBaseline
from wire.messages.addresses import find_vendor
from wire.messages.alerts import format_timestamp


class Asset(msgspec.Struct, frozen=True):
    id: str
    addresses: list[str]  # the latest first
    mac: str | None
    vendor: str | None
    names: list[str]
    services_offered: list[str]
    services_used: list[str]
    first_seen: str
    last_seen: str
    learning: bool


def list_assets(baseline: ConversationBaseline) -> list[Asset]:
    """Return the devices in order of appearance. A service is offered only if the device has answered on it."""
    offered: defaultdict[str, dict[tuple[int, int], int]] = defaultdict(dict)
    used: defaultdict[str, dict[tuple[int, int], int]] = defaultdict(dict)
    for key, entry in baseline.conversations.entries.items():
        for applications in (used[key.client], offered[key.server]) if entry.is_answered else (used[key.client],):
            applications[key.protocol, key.port] = applications.get((key.protocol, key.port)) or entry.application

    def format_services(applications: dict[tuple[int, int], int]) -> list[str]:
        return [services.format_service(*service, application) for service, application in sorted(applications.items())]

    return [
        Asset(
            id=device.id,
            addresses=device.addresses[::-1],
            mac=format_mac(device.mac) if device.mac else None,
            vendor=find_vendor(format_mac(device.mac)) if device.mac else None,
            names=device.names,
            services_offered=format_services(offered[device.id]),
            services_used=format_services(used[device.id]),
            first_seen=format_timestamp(int(device.first_seen * 1e9)),
            last_seen=format_timestamp(int(device.last_seen * 1e9)),
            learning=baseline.is_learning(device, baseline.clock.seconds),
        )
        for device in sorted(baseline.devices.devices.values(), key=lambda device: device.first_seen)
    ]
