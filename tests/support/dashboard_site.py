"""A site behind the real API, with sample records, for the dashboard's browser tests."""

import threading
import time
from contextlib import ExitStack, closing
from types import SimpleNamespace

from fog_gateway.settings import NotificationSettings
from fog_gateway.site.captures.routes import create_capture_router
from fog_gateway.site.captures.store import CaptureStore
from fog_gateway.site.fleet.routes import create_fleet_router
from fog_gateway.site.fleet.schemas import FleetSite
from fog_gateway.site.history.database import HistoryDatabase
from fog_gateway.site.http.routes import create_app
from fog_gateway.site.notifications.channel import NotificationChannel
from fog_gateway.site.notifications.routes import create_notification_router
from fog_gateway.site.schemas import Device, Exclusion, Incident, Round, Score, SiteLabel
from fog_gateway.site.schemas.losses import DeviceLosses
from fog_gateway.site.status import GatewayStatus
from tests.support.site_api import API_TOKEN
from wire.messages.captures import CapturedFrame, CaptureResponse, FrameCursor
from wire.messages.inventory import ConversationReport, DeviceReport, InventoryUpdate

CLASSES = ("Normal", "Scanning", "DDoS", "MITM", "Injection", "Malware")
SCANNER, PLC, ATTACKER = "10.0.0.6", "10.0.0.7", "10.0.0.66"
SCANNER_MAC, PLC_MAC, ATTACKER_MAC = "02:00:00:00:00:06", "00:1b:1b:00:00:07", "02:00:00:00:00:66"
LONG_SOURCE, LONG_DESTINATION = "2001:db8:85a3:8d3a:1319:8a2e:3707:7348", "2001:db8:ffff:aaaa:bbbb:cccc:dddd:eeee"
FRAME = bytes(range(60))


def build_incident(incident_id, **fields):
    default_fields = {
        "attack": "Scanning",
        "state": "end",
        "agent": "agent-1",
        "sensor": "door",
        "first": time.time() - 100,
        "last": time.time() - 60,
        "count": 212,
        "confidence": 0.99,
        "source": SCANNER,
        "destination": PLC,
        "summary": f"{SCANNER} scanned 212 ports on {PLC}.",
    }
    return Incident(id=incident_id, **default_fields | fields)


def build_device(name, **fields):
    return Device(name=name, **{"role": "agent", "state": "online", "last_contact": time.time()} | fields)


def build_round(number, **fields):
    default_fields = {"kind": "merged", "leader": "site-1", "signers": ["site-1", "site-3"], "cid": f"model{number}"}
    default_fields |= {"manifest": f"manifest{number}", "validation_accuracy": 0.9 + number / 1000}
    return Round(round=number, epoch=1, time=time.time(), **default_fields | fields)


def build_label(number, **fields):
    default_fields = {"kind": "attack", "attack": "Scanning", "subject": "incident scan", "rows": 60}
    return SiteLabel(agent="agent-1", id=number, **default_fields | fields)


class DashboardSite(ExitStack):
    def __init__(self, directory):
        super().__init__()
        self._directory = directory
        self.history = self.enter_context(closing(HistoryDatabase(directory / "history.sqlite")))
        self.captures = self.enter_context(closing(CaptureStore(directory / "captures.sqlite", 1 << 20)))
        self.status = GatewayStatus("site-1", CLASSES, ("Normal",))
        self.fleet_sites = [FleetSite(name="site-1", contact="local")]
        self.history.upsert_device(build_device("agent-1", round=4, rate=250, rows=91_000))
        self.history.upsert_device(build_device("door", role="sensor", rate=250, rows=91_000, canary="detected"))
        self._channels = []
        self._app = None

    def get_app(self):
        """Return the ASGI app, which is created at the first request so that a test can first add channels."""
        if self._app is None:
            routers = [
                create_capture_router(self.captures, self.history),
                create_fleet_router(SimpleNamespace(list_sites=lambda: self.fleet_sites)),
                create_notification_router(self._channels),
            ]
            self._app = create_app(self.history, API_TOKEN, self.status, routers)
        return self._app

    def start_channel(self, name, url):
        settings, stopping = NotificationSettings(name=name, url=url), threading.Event()
        channel = NotificationChannel(settings, "site-1", self.history, self._directory, self.status.get_health)
        self._channels.append(channel)
        thread = threading.Thread(target=channel.run, args=(stopping,))
        thread.start()
        self.callback(thread.join)
        self.callback(stopping.set)

    def add_scans(self, count):
        """Add the incidents `n0` (the oldest) and up, each from its own address in 10.1.0.0/16."""
        self.history.upsert_incidents(
            *(build_incident(f"n{index}", source=f"10.1.{index // 256}.{index % 256}") for index in range(count))
        )

    def add_inventory(self, announced_name="laptop-7"):
        times = {"first_seen": time.time() - 86_400, "last_seen": time.time()}
        devices = (
            DeviceReport(SCANNER_MAC, addresses=(SCANNER,), mac=SCANNER_MAC, names=(announced_name,), **times),
            DeviceReport(PLC_MAC, addresses=(PLC,), mac=PLC_MAC, **times),
            DeviceReport(ATTACKER_MAC, addresses=(ATTACKER,), mac=ATTACKER_MAC, learning=True, **times),
        )
        conversations = (
            ConversationReport(
                (SCANNER_MAC, PLC_MAC, 6, 502, 2),
                "TCP port 502 (Modbus)",
                operation="write",
                status="reported",
                answered=True,
                **times,
            ),
            ConversationReport((PLC_MAC, "external", 17, 123, 0), "UDP port 123 (NTP)", answered=True, **times),
        )
        self.history.assets.apply_update(
            "agent-1", InventoryUpdate("snapshot", 0, devices, conversations, complete=True)
        )

    def add_attacks(self):
        """Add one incident of each shape, oldest first."""
        self.history.upsert_incidents(
            build_incident(
                "ipv6",
                attack="Injection",
                source=LONG_SOURCE,
                destination=LONG_DESTINATION,
                destination_port=50_443,
                sensor="attic",
                summary=f"{LONG_SOURCE} sent 3 malicious requests to {LONG_DESTINATION}.",
            ),
            build_incident(
                "mitm",
                attack="MITM",
                source=ATTACKER,
                source_mac=ATTACKER_MAC,
                source_count=1,
                destination="10.0.0.9",
                impersonated=["10.0.0.1"],
                summary=f"{ATTACKER_MAC} sent forged ARP packets as 10.0.0.1.",
            ),
            build_incident(
                "sweep",
                source="192.168.5.5",
                destination=None,
                destination_count=254,
                destination_port=23,
                destinations={f"10.2.0.{index}": 1 for index in range(1, 6)},
                destination_ranges=["10.2.0.1-10.2.0.254"],
                summary="192.168.5.5 scanned 254 hosts on port 23.",
            ),
            build_incident(
                "flood",
                attack="DDoS",
                state="update",
                count=1656,
                source=None,
                source_count=1650,
                destination_port=80,
                sources={f"198.51.100.{index}": 1 for index in range(1, 6)},
                summary=f"1,650 sources flooded {PLC} on port 80 with 1,656 TCP packets.",
            ),
            build_incident(
                "scan",
                protocol="TCP",
                round=4,
                inputs={"tcp.flags": 2},
                features={"flow.opens": 1},
                evidence=[{"kind": "ports", "value": "21-23, 80, 443, 502"}],
                activity={"start": time.time() - 100, "interval_seconds": 5, "counts": [4, 30, 52, 48, 0, 41, 30, 7]},
            ),
        )
        response = CaptureResponse("scan", FrameCursor(), FrameCursor(1, 2), 1, (CapturedFrame(1, 60, FRAME),) * 2)
        self.captures.append_frames(response, time.time())

    def add_rounds(self):
        """Round 3 excludes one of two updates, and round 4 its only update."""
        exclusions = [Exclusion(site="site-2", agent="agent-9", reason="harms-parent")]
        scores = [Score(site="site-2", accuracy=0.875, agents=2), Score(site="site-3", accuracy=None, agents=0)]
        empty_scores = [Score(site=site, accuracy=None, agents=0) for site in ("site-2", "site-3")]
        for round_record in (
            *map(build_round, range(3)),
            build_round(3, leader="site-2", scores=scores, exclusions=exclusions, transaction="0xfeed", gas=61_234),
            build_round(4, kind="held", validation_accuracy=0.88, scores=empty_scores, exclusions=exclusions),
        ):
            self.history.upsert_round(round_record)

    def add_labels(self):
        rule = f"Scanning from {SCANNER}"
        self.status.labels_by_agent["agent-1"] = [
            build_label(None, kind="mute", outcome="active", subject="agent.toml", rule="Any class from 10.9.0.0/16"),
            build_label(3, kind="exception", outcome="active", incident="scan", rule=rule, matches=1200),
            build_label(2, outcome="rejected", detail="Label more rows."),
            build_label(1, outcome="learnt", round=3, recall=0.45),
        ]

    def add_losses(self):
        losses = DeviceLosses(name="door", role="sensor", time=time.time(), packets_missed=1234, interruptions=1)
        self.status.list_losses = lambda: [losses]

    def add_peers(self):
        counts = {"devices": 4, "devices_online": 3, "unjudged": 7, "active": 1, "by_class": {"DDoS": 2, "MITM": 1200}}
        fields = {"received": time.time() - 300, "round": 4, "detection": "ok", "learning": "ok", "counts": counts}
        self.fleet_sites = [
            FleetSite(name="site-1", contact="local", **fields),
            FleetSite(name="site-2", contact="reachable", **fields | {"detection": "failed", "round": 3}),
            FleetSite(name="site-3", contact="outdated"),
            FleetSite(name="site-4", contact="unreachable", **fields),
        ]

    def add_everything(self):
        self.add_inventory()
        self.add_attacks()
        self.add_rounds()
        self.add_labels()
        self.add_losses()
        self.add_peers()
