"""Label requests from the API to an agent's label store and back, without the broker between them."""

import threading
import time
from contextlib import ExitStack, closing

import pytest

from edge_agent.alerts.suppressor import AlertSuppressor
from edge_agent.labeling import label_monitor
from edge_agent.labeling.label_monitor import LabelMonitor
from edge_agent.labeling.label_store import LabelStore
from edge_agent.labeling.recent_rows import IncidentSample, RecentRowStore
from edge_agent.labeling.verdict_handler import VerdictHandler
from fog_gateway.site.history import label_request_store
from fog_gateway.site.history.database import HistoryDatabase
from fog_gateway.site.ingest.label_forwarder import LabelForwarder
from fog_gateway.site.schemas import Device
from fog_gateway.site.status import GatewayStatus
from models.model import Model
from tests.support.agent_harness import make_model_bytes
from tests.support.environment import wait_until
from tests.support.row_batches import make_row_batch
from tests.support.site_api import make_device_report, make_incident, serve_api, store_inventory
from wire.messages.status import StatusMessage

SCANNER, SERVER = "10.0.0.1", "10.0.0.2"
PERIOD = {"start": 1000, "end": 1001}


class Site:
    def __init__(self, directory, stack):
        self._directory, self._gateway_stack = directory, stack.enter_context(ExitStack())
        self.label_store, self.suppressor = LabelStore(directory), AlertSuppressor()
        self._monitor = LabelMonitor(self.label_store, self.suppressor)
        self._handler, stop_event = VerdictHandler(directory, self._monitor), threading.Event()
        (thread := threading.Thread(target=self._handler.run, args=[stop_event])).start()
        stack.callback(thread.join)
        stack.callback(stop_event.set)
        self.restart_gateway()

    def restart_gateway(self):
        self._gateway_stack.close()
        self.history = self._gateway_stack.enter_context(closing(HistoryDatabase(self._directory / "history.sqlite")))
        status = GatewayStatus("site", ("Normal", "Flood", "Scan"), ("Normal",))
        self._forwarder = LabelForwarder(
            self.history, status, lambda _, payload: self._handler.enqueue_request(payload)
        )
        self.api = self._gateway_stack.enter_context(serve_api(self.history, status))

    def exchange_messages(self, accepts_label_commands=True):
        """Send the agent's status until nothing is pending. Return the latest request's outcome and detail."""

        def is_settled():
            verdicts, labels = tuple(self._handler.drain_responses()), self._monitor.get_due_reports(time.monotonic())
            flags = {"accepts_labels": True, "accepts_label_commands": accepts_label_commands}
            self._forwarder.handle_status("pi", StatusMessage(True, verdicts=verdicts, labels=labels, **flags))
            return not (self.history.label_requests.list_pending("pi") or self.history.list_pending_verdicts("pi", 1))

        wait_until(is_settled)
        return next(((item["outcome"], item["detail"]) for item in self.get_json("label-requests")["items"]), None)

    def send_request(self, method, path, body=None):
        self.api.request(method, f"/api/{path}", json=body).raise_for_status()
        return self.exchange_messages()

    def get_json(self, path):
        return self.api.get(f"/api/{path}").json()


@pytest.fixture
def site(tmp_path, monkeypatch):
    model = Model.from_bytes(make_model_bytes(1))
    monkeypatch.setattr("edge_agent.labeling.labeler.load_installed_model", lambda _: model)
    scan, missed = make_row_batch("Scan", [(SCANNER, SERVER)] * 5), make_row_batch("Normal", [("10.0.0.3", SERVER)] * 7)
    with closing(RecentRowStore(tmp_path)) as store:
        store.store_rows([scan, missed], [IncidentSample("scan", "Scan", scan)], 1 << 20)
    with ExitStack() as stack:
        site = Site(tmp_path, stack)
        site.history.upsert_device(Device(name="pi", role="agent", state="offline", last_contact=1))
        yield site


def test_missed_attack_and_its_label_survive_an_offline_agent_and_gateway_restarts(site):
    body = PERIOD | {"class": "flood", "source": "10.0.0.3", "note": "From the firewall's log"}
    (request,) = site.api.post("/api/labels/missed", json=body).json()
    assert request["description"].startswith("Label the traffic from 10.0.0.3 between 1970-01-01 00:16:40 and")
    site.restart_gateway()
    assert site.exchange_messages() == ("applied", "Label 1: 7 rows of Flood")
    site.restart_gateway()
    assert [(label["kind"], label["outcome"]) for label in site.get_json("labels")] == [("attack", "pending")]
    assert site.api.put("/api/labels/pi/1/expiry", json={"expires_seconds": 1}).status_code == 409
    outcome, detail = site.send_request("POST", "labels/missed", body | {"port": 1})
    assert outcome == "refused" and detail.startswith("No rows match")
    assert site.send_request("POST", "labels/clean", PERIOD) == ("applied", "Label 2: 7 rows of Normal")


def test_exception_is_added_expired_renewed_and_removed(site):
    store_inventory(site.history, [make_device_report(SCANNER, names=("scanner",))])
    body = {"class": "Scan", "source": SCANNER, "port": 80, "expires_seconds": 3600}
    expected = ("applied", "Label 1: an exception for Scan from 10.0.0.1 on port 80")
    assert site.send_request("POST", "labels/exceptions", body) == expected
    assert site.get_json("labels")[0]["hosts"] == {SCANNER: {"asset": SCANNER, "name": "scanner"}}
    rows = make_row_batch("Scan", [(SCANNER, SERVER), (SERVER, SCANNER)])
    assert site.suppressor.exceptions[0].match_rows(rows, rows.packets).tolist() == [True, False]
    for seconds, outcome in [(0, "expired"), (None, "active")]:
        site.send_request("PUT", "labels/pi/1/expiry", {"expires_seconds": seconds})
        assert (site.get_json("labels")[0]["outcome"], len(site.suppressor.exceptions)) == (outcome, seconds is None)
    site.send_request("DELETE", "labels/pi/1")
    assert (site.get_json("labels"), site.api.delete("/api/labels/pi/1").status_code) == ([], 404)


def test_every_label_is_listed_when_they_exceed_one_status(site, monkeypatch):
    def has_labels(expected_ids):
        site.exchange_messages()
        return [label["id"] for label in site.get_json("labels")] == expected_ids

    monkeypatch.setattr(label_monitor, "MAX_REPORT_BYTES", 500)
    for number in range(1, 8):
        site.api.post("/api/labels/exceptions", json={"source": f"10.0.0.{number}"}).raise_for_status()
    wait_until(lambda: has_labels([7, 6, 5, 4, 3, 2, 1]))
    for number in (1, 4, 7):
        site.api.delete(f"/api/labels/pi/{number}").raise_for_status()
    wait_until(lambda: has_labels([6, 5, 3, 2]))


def test_removing_a_label_clears_its_verdict(site):
    site.history.upsert_incidents(make_incident("scan", attack="Scan"))
    site.send_request("POST", "incidents/scan/verdict", {"kind": "confirm"})
    site.send_request("DELETE", "labels/pi/1")
    assert (site.get_json("incidents/scan")["verdict"], site.label_store.list_labels()) == (None, [])


def test_incident_whose_rows_are_gone_can_be_dismissed(site):
    hosts = {"destination": SERVER, "destination_port": 80, "sources": {"10.0.0.8": 5, "10.0.0.9": 5}, "count": 10}
    incidents = [
        make_incident("flood", source_mac="02:00:00:00:00:01", **hosts),
        make_incident("mitm", attack="MITM", source_mac="02:00:00:00:00:66", source_count=2, **hosts),
        make_incident("new", attack="Unknown", **hosts),
        make_incident("no-hosts"),
    ]
    site.history.upsert_incidents(*incidents)
    site.send_request("POST", "verdicts", {"kind": "dismiss", "incidents": [item.id for item in incidents]})
    assert [site.get_json(f"incidents/{item.id}")["verdict"]["detail"] for item in incidents] == [
        "Label 1: an exception for Flood from 10.0.0.8, 10.0.0.9 to 10.0.0.2 on port 80",
        "Label 2: an exception for MITM from 02:00:00:00:00:66",
        "Label 3: a baseline entry",
        "The rows of incident no-hosts are gone, and it has no hosts to make an exception for.",
    ]


def test_requests_are_validated_bounded_and_cancelled(site, monkeypatch):
    def post_exception(**body):
        return site.api.post("/api/labels/exceptions", json=body).status_code

    for changes in (
        {},
        {"source": "x"},
        {"port": 1, "class": "Normal"},
        {"port": 1, "end": 0},
        {"port": 1, "agent": "x"},
    ):
        assert site.api.post("/api/labels/missed", json=PERIOD | {"class": "Scan"} | changes).status_code == 422
    assert [post_exception(port=80), post_exception(source="10.0.0.0/8")] == [422, 422]
    monkeypatch.setattr(label_request_store, "MAX_PENDING_REQUESTS", 2)
    assert [post_exception(source="02-00-00-00-00-66") for _ in range(3)] == [202, 202, 409]
    assert [site.api.delete(f"/api/label-requests/{number}").status_code for number in (1, 1, 3)] == [204, 409, 404]
    outcome, detail = site.exchange_messages(accepts_label_commands=False)
    assert (outcome, "Upgrade it" in detail, site.label_store.list_labels()) == ("refused", True, [])
