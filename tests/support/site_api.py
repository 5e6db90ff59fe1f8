"""Builders for site records, and an API server and client backed by a test's history database."""

import json
import secrets
import ssl
from contextlib import contextmanager

import httpx

from fog_gateway.settings import SiteHttpSettings
from fog_gateway.site.health.schemas import HealthProblem, SiteHealth
from fog_gateway.site.http.routes import create_app
from fog_gateway.site.http.server import serve_in_background
from fog_gateway.site.schemas import Incident, Round, Verdict
from fog_gateway.site.status import GatewayStatus
from tools.embedded.ports import reserve_port
from wire.messages.inventory import ConversationReport, DeviceReport, InventoryUpdate

API_TOKEN = "a-token-for-the-tests"


def make_incident(incident_id, **fields):
    return Incident(
        **{"id": incident_id, "attack": "Flood", "state": "new", "agent": "pi", "first": 1, "last": 2} | fields
    )


def make_problem(cause, **fields):
    default_fields = {"area": "detection", "link": "broker", "code": "broker_unreachable", "severity": "error"}
    return HealthProblem(**default_fields | {"cause": cause, "remedy": ""} | fields)


def make_health(*problems):
    return SiteHealth.from_problems(problems)


def make_round_record(round_number):
    default_fields = {"epoch": 1, "time": 1, "kind": "merged", "leader": "site", "signers": ["site"]}
    return Round(
        round=round_number, cid=f"model-{round_number}", manifest="", validation_accuracy=0.5, **default_fields
    )


def make_alert_payload(finding_fields=None, **fields):
    details = {"class": "Flood", "confidence": 0.9, "count": 3, "cid": "c", "incident": "a1", "state": "new"}
    return json.dumps(
        {
            "timestamp": "2027-01-02T03:04:05.000000+0000",
            "event_type": "alert",
            "host": "pi",
            "alert": {"signature_id": 1, "signature": "Flood", "category": "Flood"},
            "blockhfl": details | (finding_fields or {}),
        }
        | fields
    ).encode()


def make_device_report(address, **fields):
    return DeviceReport(**{"id": address, "addresses": (address,), "first_seen": 1, "last_seen": 2} | fields)


def make_conversation_report(client, server, port=502, **fields):
    defaults = {"service": f"TCP port {port}", "first_seen": 1, "last_seen": 2, "answered": True}
    return ConversationReport((client, server, 6, port, 0), **defaults | fields)


def store_inventory(history, devices=(), conversations=(), agent="pi"):
    """Replace the inventory of `agent`."""
    update = InventoryUpdate(secrets.token_hex(4), 0, tuple(devices), tuple(conversations), complete=True)
    assert history.assets.apply_update(agent, update)


def create_api_client(listen_address, token=API_TOKEN):
    headers = {"Authorization": f"Bearer {token}"}
    tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Skips loading the system CA store, which is slow.
    return httpx.Client(
        base_url=f"http://{listen_address}", headers=headers, trust_env=False, timeout=60, verify=tls_context
    )


@contextmanager
def serve_api(history, gateway_status=None, routers=()):
    gateway_status = gateway_status or GatewayStatus("site", ("Normal", "Flood", "Scan"), ("Normal",))
    app = create_app(history, API_TOKEN, gateway_status, routers)
    with reserve_port() as port:
        http_settings = SiteHttpSettings(listen=f"127.0.0.1:{port}")
        with serve_in_background(app, http_settings), create_api_client(http_settings.listen) as api_client:
            yield api_client


def make_mixed_incidents(indexes):
    """Class Scan and address 10.0.0.0 are both frequent but disjoint: the worst case for one index per filter."""
    return [
        make_incident(
            str(index),
            attack=("Flood", "Scan")[index % 2],
            source=f"10.0.0.{index % 2}",
            destinations={"10.9.9.9": 1},
            destination_ranges=["10.8.0.1-10.8.0.99", "10.8.0.101-10.8.0.200"],
            sensor=f"door-{index % 3}",
            verdict=None if index % 5 else Verdict(kind="dismiss", time=1, outcome="applied"),
        )
        for index in indexes
    ]


def count_sqlite_steps(history, query):
    """Return the number of SQLite VM instructions that `query()` executes."""
    steps = []
    history.connection.set_progress_handler(lambda: steps.append(1), 1)
    query()
    history.connection.set_progress_handler(None, 1)
    return len(steps)
