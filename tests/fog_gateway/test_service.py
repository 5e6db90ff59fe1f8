import re
import resource
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import grpc
import msgspec
import pytest

from chain.records.certificate import Certificate
from chain.records.roster import Roster
from fog_gateway.membership.certificate_authority import CertificateAuthority
from fog_gateway.rpc.authorization import MAX_CALLS_PER_CALLER
from tests.support import fixtures
from tests.support.command import read_until, run_failing_command, start_command
from tools.federation.bootstrap import ExternalServices, create_federation
from tools.federation.experiment import ExperimentPlan, prepare_experiment
from tools.federation.multiprocess import NO_TIMEOUTS
from tools.federation.provisioning import NodeProvisioner
from wire.errors import WireError
from wire.protocol import METADATA_KEY, PROTOCOL_VERSION
from wire.rpc import gateway_pb2 as pb
from wire.rpc.client import MAX_MESSAGE_BYTES, GatewayClient
from wire.rpc.gateway_pb2_grpc import GatewayStub
from wire.settings import loader
from wire.settings.sections import GatewayEndpoint
from wire.tls import NodeIdentity, load_client_credentials, load_server_credentials

AGENT = NodeIdentity("agent", "agent-1", "site-1")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A running gateway, site-1, whose agents are agent-1 and agent-3."""
    with ExitStack() as stack:
        federation = stack.enter_context(
            create_federation(
                prepare_experiment(fixtures.make_rows(300), ExperimentPlan(agents=3, gateways=2)), ExternalServices()
            )
        )
        provisioner = NodeProvisioner(federation, stack)
        path = tmp_path_factory.mktemp("site") / "gateway.toml"
        path.write_bytes(loader.encode_settings(provisioner.provision_gateway("site-1", NO_TIMEOUTS)))
        provisioner.process = stack.enter_context(start_command("gateway", path))
        read_until(provisioner.process, '"listening"')
        yield federation, provisioner


def create_client(site, identity, directory, authority=None):
    _, provisioner = site
    tls = provisioner.authority.issue_node_credentials(identity, directory)
    if authority:
        tls = msgspec.structs.replace(
            authority.issue_node_credentials(identity, directory / "other"), authority=tls.authority
        )
    return GatewayClient(provisioner.peers["site-1"], tls)


def test_agent_fetches_head_model_but_not_validation_set(site, tmp_path):
    federation, _ = site
    agent = create_client(site, NodeIdentity("agent", "agent-1", "site-1"), tmp_path)
    view = next(agent.watch_views())
    head = msgspec.json.decode(view.certificate, type=Certificate).head
    assert (head.round, view.accepting, view.open) == (0, True, False)
    assert agent.fetch_block(head.model, 1 << 20) == federation.experiment.genesis.to_bytes()
    with pytest.raises(WireError, match="not among"):
        agent.fetch_block(federation.store.put_block(federation.experiment.validation.to_bytes()), 1 << 20)
    with pytest.raises(WireError, match="not a Block-HFL update"):
        agent.submit_update(1, head.manifest, b"noise")


@pytest.mark.parametrize(
    "identity",
    [
        NodeIdentity("agent", "agent-2", "site-2"),
        NodeIdentity("agent", "agent-1", "site-2"),
        NodeIdentity.for_gateway("site-2"),
    ],
)
def test_only_site_agents_may_submit(site, tmp_path, identity):
    with pytest.raises(WireError, match="not among this gateway's agents"):
        create_client(site, identity, tmp_path).submit_update(1, "", b"")


def test_certificate_of_other_federation_cannot_connect(site, tmp_path):
    with pytest.raises(WireError, match="Cannot reach"):
        create_client(
            site, NodeIdentity("agent", "agent-1", "site-1"), tmp_path, CertificateAuthority.create_self_signed()
        ).submit_update(1, "", b"")


def open_raw_channel(site, identity, directory, protocol=str(PROTOCOL_VERSION)):
    """Open a separate connection that bypasses GatewayClient's limits."""
    _, provisioner = site
    options = {
        "grpc.default_authority": NodeIdentity.for_gateway("site-1").dns_name,
        "grpc.enable_http_proxy": 0,
        "grpc.use_local_subchannel_pool": 1,
    }
    version_credentials = grpc.metadata_call_credentials(lambda _, send: send([(METADATA_KEY, protocol)], None))
    credentials = grpc.composite_channel_credentials(
        load_client_credentials(provisioner.authority.issue_node_credentials(identity, directory)), version_credentials
    )
    return grpc.secure_channel(provisioner.peers["site-1"].dial, credentials, list(options.items()))


@pytest.mark.parametrize(
    ("identity", "methods"),
    [
        (AGENT, ["Deliver"]),
        (NodeIdentity("agent", "site-2", "site-2"), ["Deliver", "Fetch"]),
        (NodeIdentity("agent", "site-2", "gateway"), ["Deliver", "Fetch"]),
        (NodeIdentity("agent", "agent-2", "site-1"), ["Watch", "Submit", "Fetch"]),
        (NodeIdentity("agent", "agent-1", "site-2"), ["Watch", "Submit", "Fetch"]),
        (NodeIdentity("sensor", "agent-1", "site-1"), ["Watch", "Submit", "Fetch"]),
    ],
)
def test_certificate_is_limited_to_its_role_name_and_site(site, tmp_path, identity, methods):
    with open_raw_channel(site, identity, tmp_path) as connection:
        for method in methods:
            call = connection.unary_unary(f"/blockhfl.v1.Gateway/{method}").future(b"", timeout=60)
            assert call.code() == grpc.StatusCode.PERMISSION_DENIED


@pytest.mark.parametrize(
    ("server_identity", "expected_error"),
    [
        (NodeIdentity.for_gateway("site-1"), "does not support protocol 1"),
        (AGENT, "Cannot reach"),
        (NodeIdentity.for_gateway("site-2"), "Cannot reach"),
    ],
)
def test_client_accepts_only_expected_gateway_certificate(tmp_path, server_identity, expected_error):
    authority, server = CertificateAuthority.create_self_signed(), grpc.server(ThreadPoolExecutor(1))
    port = server.add_secure_port(
        "127.0.0.1:0", load_server_credentials(authority.issue_node_credentials(server_identity, tmp_path / "server"))
    )
    server.start()
    try:
        caller = GatewayClient(
            GatewayEndpoint(name="site-1", dial=f"127.0.0.1:{port}"), authority.issue_node_credentials(AGENT, tmp_path)
        )
        with pytest.raises(WireError, match=expected_error):
            caller.submit_update(1, "", b"")
    finally:
        server.stop(None)


@pytest.mark.parametrize(
    ("client_version", "expected_hint"),
    [("0", "Upgrade Block-HFL on agent-1"), ("2", "Upgrade Block-HFL on the gateway"), ("x", "states no")],
)
def test_protocol_version_mismatch_is_explained(site, tmp_path, client_version, expected_hint):
    with open_raw_channel(site, AGENT, tmp_path, client_version) as connection:
        assert expected_hint in GatewayStub(connection).Hello.future(pb.HelloRequest(), timeout=60).details()
    assert create_client(site, AGENT, tmp_path).get_gateway_time() == pytest.approx(time.time(), abs=60)


def test_agent_response_affects_only_its_own_view(site, tmp_path):
    sibling = create_client(site, NodeIdentity("agent", "agent-3", "site-1"), tmp_path / "sibling")
    views = sibling.watch_views()
    head = msgspec.json.decode(next(views).certificate, type=Certificate).head
    sibling.submit_update(1, head.manifest, b"")
    assert not next(views).accepting
    assert next(create_client(site, AGENT, tmp_path).watch_views()).accepting


def test_watch_ends_when_connection_closes(site, tmp_path):
    agent = create_client(site, AGENT, tmp_path)
    views = agent.watch_views()
    next(views)
    agent.close()
    with pytest.raises(WireError):
        list(views)


def test_concurrent_large_messages_use_bounded_memory(site, tmp_path):
    process = site[1].process

    def read_memory_bytes(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])

    with ExitStack() as stack:
        stubs = [GatewayStub(stack.enter_context(open_raw_channel(site, AGENT, tmp_path))) for _ in range(4)]
        view = next(stubs[0].Watch(pb.WatchRequest()))
        parent = msgspec.json.decode(view.certificate, type=Certificate).head.manifest
        initial_peak_bytes = read_memory_bytes("VmHWM")
        process.rlimit(resource.RLIMIT_DATA, (read_memory_bytes("VmData") + (512 << 20), resource.RLIM_INFINITY))
        large_update = pb.Update(round=1, parent=parent, data=bytes(12 << 20))
        calls = [
            stub.Submit.future(large_update, timeout=120) for stub in stubs for _ in range(MAX_CALLS_PER_CALLER // 3)
        ]
        rejection_codes = {grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED}
        assert {call.code() for call in calls} <= rejection_codes
        oversized_update = pb.Update(data=bytes(2 * MAX_MESSAGE_BYTES))
        assert stubs[0].Submit.future(oversized_update).code() in rejection_codes
        assert "disabled" in stubs[0].Submit.future(large_update, compression=grpc.Compression.Gzip).details()
        assert len(stubs[0].Submit.future(pb.Update(parent="x" * (1 << 20))).details()) <= 500
        print(f"{read_memory_bytes('VmHWM') - initial_peak_bytes:,} bytes more at the peak")
        assert read_memory_bytes("VmHWM") - initial_peak_bytes < 150e6
        assert next(stubs[0].Watch(pb.WatchRequest())).certificate == view.certificate


@pytest.mark.parametrize(
    ("identity", "method"), [(AGENT, "Submit"), (AGENT, "Fetch"), (NodeIdentity.for_gateway("site-2"), "Deliver")]
)
def test_malformed_request_is_rejected(site, tmp_path, identity, method):
    with open_raw_channel(site, identity, tmp_path) as connection:
        call = connection.unary_unary(f"/blockhfl.v1.Gateway/{method}").future(b"\xff" * 9, timeout=60)
        assert call.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_agents_receive_new_roster_before_its_first_round(site, tmp_path):
    federation, _ = site
    registry, views = federation.registry, create_client(site, AGENT, tmp_path).watch_views()
    first_view = next(views)
    newest_roster = Roster.create_signed(registry.anchor, federation.owner_key, 2, registry.get_roster().gateways)
    registry.set_roster(newest_roster, federation.owner_key)
    view = next(view for view in views if view.newest_roster)
    assert msgspec.json.decode(view.newest_roster, type=Roster) == newest_roster
    assert (view.certificate, view.roster, first_view.newest_roster) == (first_view.certificate, first_view.roster, b"")


def write_gateway_settings(site, directory, **changes):
    gateway = msgspec.structs.replace(site[1].provision_gateway("site-2", NO_TIMEOUTS), **changes)
    (directory / "gateway.toml").write_bytes(loader.encode_settings(gateway))
    return directory / "gateway.toml"


def test_port_in_use_is_reported(site, tmp_path):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as listener:
        listen = f"127.0.0.1:{listener.getsockname()[1]}"
        assert f"{listen}: the port is taken" in run_failing_command(
            "gateway", write_gateway_settings(site, tmp_path, listen=listen)
        )


def test_gateway_logs_unreachable_chain_and_keeps_running(site, tmp_path, closed_port):
    with start_command(
        "gateway", write_gateway_settings(site, tmp_path, chain=f"http://127.0.0.1:{closed_port}")
    ) as gateway:
        read_until(gateway, f"127.0.0.1:{closed_port}")
        gateway.terminate()
        assert (gateway.stdout.read(), gateway.wait()) == ("", 0)


def test_unknown_settings_key_is_rejected(site, tmp_path):
    path = write_gateway_settings(site, tmp_path)
    path.write_text("lisen = 1\n" + path.read_text())
    assert "unknown field `lisen`" in run_failing_command("gateway", path)
