"""The fleet view and the notifications of real gateways. Site 3 has the gRPC methods of 0.1.0, and site 4 is down."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from queue import SimpleQueue
from types import SimpleNamespace

import grpc
import pytest
from google.protobuf.descriptor import FieldDescriptor
from msgspec.structs import replace

from fog_gateway.settings import NotificationSettings, SiteHttpSettings
from fog_gateway.site.fleet.summary import convert_summary
from fog_gateway.site.history.database import HistoryDatabase
from fog_gateway.site.schemas import Device
from tests.support import fixtures
from tests.support.command import read_until, start_command
from tests.support.environment import wait_until
from tests.support.notification_servers import run_webhook_server
from tests.support.site_api import create_api_client, make_incident
from tools.embedded.ports import reserve_port
from tools.federation.bootstrap import ExternalServices, create_federation
from tools.federation.experiment import ExperimentPlan, prepare_experiment
from tools.federation.multiprocess import NO_TIMEOUTS
from tools.federation.provisioning import NodeProvisioner
from wire.rpc import gateway_pb2 as pb
from wire.rpc.client import GatewayClient
from wire.settings import loader
from wire.tls import NodeIdentity, load_server_credentials


def store_private_records(state_directory):
    fields = {"agent": "private-agent", "sensor": "private-door", "source": "10.66.0.6", "summary": "A private text."}
    with closing(HistoryDatabase(state_directory / "history.sqlite")) as history:
        history.upsert_device(Device(name="private-door", role="sensor", state="offline", last_contact=None))
        history.upsert_incidents(
            make_incident("private-1", **fields),
            make_incident("private-2", state="end", **fields),
            make_incident("private-3", attack="private 10.66.0.7", state="end", **fields),
        )


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fleet")
    with ExitStack() as stack:
        experiment = prepare_experiment(fixtures.make_rows(400), ExperimentPlan(agents=4, gateways=4))
        provisioner = NodeProvisioner(stack.enter_context(create_federation(experiment, ExternalServices())), stack)
        first, second, third = (provisioner.provision_gateway(f"site-{number}", NO_TIMEOUTS) for number in (1, 2, 3))
        first_port, second_port, webhook_port = (stack.enter_context(reserve_port()) for _ in range(3))
        channel = NotificationSettings(name="ops", url=f"json://127.0.0.1:{webhook_port}/s3cr3t")
        first = replace(
            first,
            http=SiteHttpSettings(listen=f"127.0.0.1:{first_port}"),
            notifications=(channel,),
            share_summary=False,
        )
        second = replace(second, http=SiteHttpSettings(listen=f"127.0.0.1:{second_port}"))
        store_private_records(second.state_directory)

        old_server = grpc.server(ThreadPoolExecutor(1))
        old_server.add_secure_port(third.listen, load_server_credentials(third.tls))
        old_server.start()
        stack.callback(old_server.stop, None)
        processes = []
        for settings in (first, second):
            (directory / f"{settings.name}.toml").write_bytes(loader.encode_settings(settings))
            processes.append(stack.enter_context(start_command("gateway", directory / f"{settings.name}.toml")))
        for process in processes:
            read_until(process, '"listening"')
        api = stack.enter_context(create_api_client(first.http.listen, first.token_file.read_text().strip()))
        wait_until(lambda: api.get("/api/site").json()["classes"])
        yield SimpleNamespace(api=api, provisioner=provisioner, second_process=processes[1], webhook_port=webhook_port)


def request_summary(fleet, site, caller, directory):
    tls, responses = fleet.provisioner.authority.issue_node_credentials(caller, directory), SimpleQueue()
    with closing(GatewayClient(fleet.provisioner.peers[site], tls)) as client:
        client.request_summary(responses.put)
        return responses.get(timeout=60)


def list_text_fields(descriptor):
    for field in descriptor.fields:
        if field.message_type:
            yield from list_text_fields(field.message_type)
        elif field.type in (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES):
            yield field.full_name


def test_class_names_are_only_text_of_summary():
    assert list(list_text_fields(pb.SiteSummary.DESCRIPTOR)) == ["blockhfl.v1.SiteSummary.Counts.ByClassEntry.key"]


def test_peer_cannot_add_text_to_fleet_view():
    counts = pb.SiteSummary.Counts(by_class={"Flood": 1, "<b>": 2, "x" * 999: 3})
    site = convert_summary(pb.SiteSummary(detection=99, counts=counts), "site-2", "reachable", 0, ["Flood"])
    assert (site.counts.by_class, site.detection, site.round) == ({"Flood": 1, "Other": 5}, "unknown", None)


@pytest.mark.slow
def test_no_address_name_or_text_leaves_site(fleet, tmp_path):
    def get_summary_with_head():
        summary = request_summary(fleet, "site-2", NodeIdentity.for_gateway("site-4"), tmp_path)
        return "Flood" in summary.counts.by_class and summary

    summary = wait_until(get_summary_with_head)
    assert dict(summary.counts.by_class) == {"Flood": 2, "Other": 1}
    assert sorted(re.findall(rb"[\w.-]{3,}", summary.SerializeToString())) == [b"Flood", b"Other"]


@pytest.mark.slow
@pytest.mark.parametrize("caller", [NodeIdentity("agent", "agent-2", "site-2"), NodeIdentity.for_gateway("site-9")])
def test_only_peers_may_request_summary(fleet, tmp_path, caller):
    assert request_summary(fleet, "site-2", caller, tmp_path) == grpc.StatusCode.PERMISSION_DENIED


@pytest.mark.slow
def test_site_that_does_not_share_sends_only_its_round(fleet, tmp_path):
    assert request_summary(fleet, "site-1", NodeIdentity.for_gateway("site-4"), tmp_path) == pb.SiteSummary(round=0)


@pytest.mark.slow
def test_gateway_sends_test_notification_and_audits_it(fleet):
    with run_webhook_server(fleet.webhook_port) as messages:
        assert fleet.api.post("/api/notifications/ops/test").status_code == 202
        wait_until(lambda: fleet.api.get("/api/notifications").json()[0]["test"] == "sent")
    assert [message["title"] for message in messages] == ["Test from site-1"]
    assert fleet.api.post("/api/notifications/missing/test").status_code == 404
    assert [(item["action"], item["target"]) for item in fleet.api.get("/api/audit").json()["items"]] == [
        ("notification.test", "ops")
    ]
    assert "s3cr3t" not in fleet.api.get("/api/notifications").text


@pytest.mark.slow
def test_view_shows_reachable_outdated_and_unreachable_peers(fleet):
    def wait_for_contacts(*expected_contacts):
        def get_matching_sites():
            sites = fleet.api.get("/api/fleet").json()
            return tuple(site["contact"] for site in sites) == expected_contacts and sites

        return wait_until(get_matching_sites)

    _, peer, outdated_peer, _ = wait_for_contacts("local", "reachable", "outdated", "unreachable")
    assert (peer["name"], peer["round"], peer["detection"]) == ("site-2", 0, "off")  # It has no broker.
    by_class = {"Flood": 2, "Other": 1}
    assert peer["counts"] == {"devices": 1, "devices_online": 0, "unjudged": 3, "active": 1, "by_class": by_class}
    assert (outdated_peer["round"], outdated_peer["counts"]) == (None, None)

    fleet.second_process.terminate()
    assert wait_for_contacts("local", "unreachable", "outdated", "unreachable")[1]["counts"] == peer["counts"]
