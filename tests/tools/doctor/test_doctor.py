"""`blockhfl doctor` on real kits, with a real chain, broker and gateway."""

import itertools
import json
import os
import shutil
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, chdir
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from chain.ethereum.rpc_client import EthereumClient
from chain.keys import SigningKey
from fog_gateway.membership.certificate_authority import CertificateAuthority, get_tls_paths
from tests.support import services
from tests.support.command import COMMAND, read_until, start_command
from tests.support.environment import require_program, wait_until
from tests.support.fleet import invoke_cli, run_kit_broker
from tests.support.namespaces import create_namespaces, create_veth_pair
from tools.cli import blockhfl
from tools.doctor import capture, certificates, gateways
from tools.doctor.checks import CheckResult, DiagnosticCheck, build_failure_result, run_checks
from tools.embedded.ports import reserve_port
from wire.errors import WireError
from wire.mqtt import topics
from wire.mqtt.connection import MqttConnection
from wire.rpc import client
from wire.settings.sections import BrokerSettings
from wire.tls import NodeIdentity

pytestmark = pytest.mark.slow

SECONDS_PER_DAY = 24 * 3600
MIRROR_READ_COUNT = 20


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """A fleet in which site a is running and site b is not."""
    base_directory = tmp_path_factory.mktemp("doctor")
    with ExitStack() as stack:
        chain_url, kubo_url = (
            stack.enter_context(services.run_anvil()),
            stack.enter_context(services.run_kubo(base_directory / "ipfs")),
        )
        port_a, port_b, broker_port, other_broker_port, http_port = (
            stack.enter_context(reserve_port()) for _ in range(5)
        )
        sites = (
            f"--site a=127.0.0.1:{port_a},broker=127.0.0.1:{broker_port},http=127.0.0.1:{http_port} "
            f"--site b=127.0.0.1:{port_b},broker=127.0.0.1:{other_broker_port}"
        )
        with chdir(base_directory):
            invoke_cli(f"init --chain {chain_url} --ipfs {kubo_url} {sites} --fund")
            for device in ("agent pi", "agent gone", "sensor door"):
                invoke_cli(f"enroll {device} --site a --offline")
            kits = {path.parent.name: path.parent for path in base_directory.rglob("tls.key")}
            kits["gone"] = shutil.copytree(kits["gone"], base_directory / "gone")
        stack.enter_context(run_kit_broker(kits["a"]))
        read_until(stack.enter_context(start_command("gateway", cwd=kits["a"])), '"listening"')
        with chdir(base_directory):
            invoke_cli("revoke gone")
        yield SimpleNamespace(kits=kits, chain=chain_url, mqtt=broker_port)


def run_doctor(kit, *options, **variables):
    """Run doctor in `kit` and return "state: detail remedy" by check name."""
    env = {f"BLOCKHFL_{name}": str(value) for name, value in variables.items()}
    with chdir(kit):
        result = CliRunner().invoke(blockhfl, ["doctor", "--json", *options], env=env, catch_exceptions=False)
    report = json.loads(result.stdout)
    assert result.exit_code == (not report["ok"]) == any(check["state"] == "fail" for check in report["checks"])
    assert all(check["remedy"] for check in report["checks"] if check["state"] in ("warn", "fail"))
    return {check["check"]: f"{check['state']}: {check['detail']} {check['remedy']}" for check in report["checks"]}


def get_states(results):
    return {name: text.partition(":")[0] for name, text in results.items()}


def assert_result(text, state, expected_text):
    assert text.startswith(state) and expected_text in text, text


def test_healthy_agent_passes_without_losing_its_broker_session(fleet):
    kit, sessions, received_rows = fleet.kits["pi"], [], []
    broker = BrokerSettings(host="127.0.0.1", port=fleet.mqtt, tls=get_tls_paths(kit))
    sensor_broker = BrokerSettings(host="127.0.0.1", port=fleet.mqtt, tls=get_tls_paths(fleet.kits["door"]))
    rows_topic = topics.format_rows_topic("a", "door")
    with MqttConnection(
        broker, "pi", [rows_topic], lambda _, row: received_rows.append(row), lambda: sessions.append(1)
    ):
        results = run_doctor(kit)
        with MqttConnection(sensor_broker, "door") as sensor:
            sensor.publish_message(rows_topic, b"{}")
            wait_until(lambda: received_rows, 10)
    assert get_states(results) == dict.fromkeys(
        ["certificate", "keys", "clock", "broker", "gateway", "state", "runtime"], "ok"
    )
    assert sessions == [1]


def test_unreachable_peer_is_reported(fleet):
    results = run_doctor(fleet.kits["a"])
    assert_result(results.pop("peer b"), "fail", "Cannot reach gateway b")
    del results["detection"], results["learning"]  # They depend on how long the gateway has run.
    passing_checks = ["certificate", "keys", "clock", "broker", "rights", "chain", "ipfs", "funds"]
    assert get_states(results) == dict.fromkeys(passing_checks, "ok")


def test_unreachable_services_are_reported_with_hints(fleet, closed_port):
    unreachable_url = f"http://127.0.0.1:{closed_port}"
    results = run_doctor(fleet.kits["b"], CHAIN=f"{unreachable_url}/secret", STORE=unreachable_url)
    assert_result(results["broker"], "fail", "Start the broker")
    assert_result(results["rights"], "fail", "No Mosquitto of this user")
    assert_result(results["chain"], "fail", "Start the node")
    assert_result(results["ipfs"], "fail", "ipfs daemon")
    assert (get_states(results)["funds"], get_states(results)["peer a"]) == ("skip", "ok")
    assert_result(results["detection"], "skip", "not running")
    assert "secret" not in str(results)


def test_stale_broker_acl_fails(fleet, tmp_path):
    broker_directory = shutil.copytree(fleet.kits["a"] / "broker", tmp_path / "broker")
    with (broker_directory / "rights.acl").open("a") as acl_file:
        acl_file.write("user gone\n")
    assert_result(
        run_doctor(fleet.kits["a"], MOSQUITTO=broker_directory)["rights"], "fail", "does not match member directory"
    )


def test_missing_roster_entry_and_low_balance_are_reported(fleet, tmp_path):
    (key := SigningKey.generate_random()).write_file(path := tmp_path / "gateway.key")
    results = run_doctor(fleet.kits["b"], KEY=path)
    assert_result(results["chain"], "fail", "not on the roster")
    assert_result(results["funds"], "fail", f"or more to {key.address}")
    node = EthereumClient(fleet.chain)
    node._send_request(None, "anvil_setBalance", key.address, hex(10**6 * node.request_quantity("eth_gasPrice")))
    results = run_doctor(fleet.kits["b"], KEY=path, ANCHOR__CHAIN_ID=5)
    assert_result(results["funds"], "warn", "about 14 rounds")
    assert_result(results["chain"], "fail", "the federation is on chain 5")


def test_revocation_is_reported_by_broker_and_gateway_checks(fleet):
    results = run_doctor(fleet.kits["gone"])
    assert_result(results["broker"], "fail", "revoked")
    assert_result(results["gateway"], "fail", "revoked")


def test_wrong_clock_name_provider_and_protocol_are_reported(fleet, monkeypatch):
    monkeypatch.setattr(gateways, "time", SimpleNamespace(time=lambda: time.time() + 3600))
    results = run_doctor(fleet.kits["pi"], NAME="other", INFERENCE__PROVIDERS='["None"]', BROKER__HOST="localhost")
    assert_result(results["clock"], "fail", "s ahead of a")
    assert_result(results["certificate"], "fail", "not for other.agent.a.blockhfl")
    assert_result(results["runtime"], "warn", "would use ONNX Runtime")
    assert_result(results["broker"], "fail", "not trusted")
    monkeypatch.setattr(client, "METADATA", ((client.METADATA_KEY, "99"),))
    assert_result(run_doctor(fleet.kits["pi"], BROKER__HOST="localhost")["gateway"], "fail", "uses protocol 99")


def test_untrusted_certificate_and_readable_key_fail(fleet, tmp_path):
    kit = shutil.copytree(fleet.kits["door"], tmp_path / "door")
    CertificateAuthority.create_self_signed().issue_node_credentials(NodeIdentity("sensor", "door", "a"), kit)
    shutil.copy(fleet.kits["door"] / "authority.pem", kit)
    (kit / "tls.key").chmod(0o644)
    results = run_doctor(kit)
    assert_result(results["certificate"], "fail", "was not issued under")
    assert_result(results["keys"], "fail", "chmod 600")
    assert_result(results["broker"], "fail", "refuses this certificate")
    shutil.copy(fleet.kits["door"].with_name("pi") / "tls.pem", kit)
    assert_result(run_doctor(kit)["certificate"], "fail", "and its key")
    (kit / "tls.pem").write_text("noise")
    assert_result(run_doctor(kit)["certificate"], "fail", "no PEM certificate")


def test_agent_without_loadable_runtime_fails(fleet, tmp_path):
    for module in ("onnxruntime", "ai_edge_litert"):
        (tmp_path / f"{module}.py").write_text("raise ImportError('built for another CPU')")
    options = {"cwd": fleet.kits["pi"], "env": os.environ | {"PYTHONPATH": str(tmp_path)}}
    process = subprocess.run([*COMMAND, "doctor"], capture_output=True, text=True, **options)
    (failure_line,) = (line for line in process.stdout.splitlines() if not line.startswith("ok"))
    assert_result(failure_line, "fail  runtime", "Install a release of onnxruntime")
    assert (process.returncode, process.stderr) == (1, "")


def test_broker_without_tls_fails_handshake(fleet, tmp_path):
    with services.run_mosquitto(tmp_path) as port:
        assert_result(run_doctor(fleet.kits["door"], BROKER__PORT=port)["broker"], "fail", "its TLS port")


@pytest.mark.parametrize(
    ("days", "check", "state", "expected_text"),
    [
        (-10, "certificate", "warn", "Only 10 days"),
        (1, "certificate", "fail", "expired"),
        (-999, "clock", "fail", "before"),
    ],
)
def test_certificate_validity_period_is_checked(fleet, closed_port, monkeypatch, days, check, state, expected_text):
    expiry_time = certificates.read_certificates(fleet.kits["door"] / "tls.pem")[0].not_valid_after_utc.timestamp()
    for module in (certificates, gateways):
        monkeypatch.setattr(module, "time", SimpleNamespace(time=lambda: expiry_time + days * SECONDS_PER_DAY))
    assert_result(run_doctor(fleet.kits["door"], BROKER__PORT=closed_port)[check], state, expected_text)


def test_invalid_settings_fail_and_missing_settings_are_usage_error(tmp_path):
    with chdir(tmp_path):
        assert "Name a settings file" in CliRunner().invoke(blockhfl, "doctor").output
    (tmp_path / "mine.toml").write_text("gateway = 1")
    assert_result(run_doctor(tmp_path, "mine.toml")["settings"], "fail", "mine.toml: Expected")


def test_blocked_check_times_out():
    release = threading.Event()
    results = run_checks([DiagnosticCheck("blocked", release.wait, "Retry.")], 0.1)
    release.set()
    assert results == {"blocked": CheckResult("fail", "Timed out after 0.1 s.", "Retry.")}


def test_checks_run_concurrently():
    barrier = threading.Barrier(2)

    def wait_for_other_check():
        barrier.wait(60)
        return CheckResult("ok", "")

    results = run_checks([DiagnosticCheck(name, wait_for_other_check, "") for name in "ab"], 60)
    assert results == dict.fromkeys("ab", CheckResult("ok", ""))


def test_missing_capture_permission_fails_capture_and_skips_mirror(tmp_path):
    (tmp_path / "sensor.toml").write_text('site = "a"\ninterface = "lo"\nbroker.host = "127.0.0.1"')
    drop_capability = [require_program("setpriv"), "--inh-caps=-net_raw", "--bounding-set=-net_raw"]
    with create_namespaces(1) as (namespace,), namespace.enter_namespace():
        process = subprocess.run([*drop_capability, *COMMAND, "doctor"], cwd=tmp_path, capture_output=True, text=True)
    lines = process.stdout.splitlines()
    assert [line.split()[:2] for line in lines] == [["fail", "broker"], ["fail", "capture"], ["skip", "mirror"]]
    assert (process.returncode, process.stderr, "CAP_NET_RAW" in lines[1]) == (1, "", True)


def run_mirror_check(namespace, interface, *flows):
    """Run the mirror check while each (namespace, address) in `flows` sends datagrams.

    The check's clock advances per read, not with wall time, so the result does not depend on machine load.
    """
    read_counts = itertools.count()

    def send_datagrams_and_tick():
        for sender, address in flows:
            with sender.enter_namespace(), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp_socket:
                udp_socket.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
                udp_socket.sendto(b"hello", (address, 9))
        return next(read_counts)

    with namespace.enter_namespace(), pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(capture, "time", SimpleNamespace(monotonic=send_datagrams_and_tick))
        result = capture.check_port_mirroring(interface, MIRROR_READ_COUNT)
    return f"{result.state}: {result.detail} {result.remedy}"


def test_mirror_check_passes_only_when_switch_copies_both_directions():
    with create_namespaces(4) as (switch, sensor, first_host, second_host):
        switch.run_ip("link", "add", "switch", "up", "type", "bridge")
        for number, host in enumerate((sensor, first_host, second_host), 1):
            create_veth_pair(host, f"10.9.0.{number}/24", switch, f"10.8.{number}.1/32", f"port{number}")
            switch.run_ip("link", "set", f"port{number}", "master", "switch")
        flows = [
            (first_host, "10.9.0.3"),
            (second_host, "10.9.0.2"),
            (first_host, "10.9.0.1"),
            (sensor, "10.9.0.2"),
            (second_host, "10.9.0.255"),
        ]
        assert_result(run_mirror_check(sensor, "port1", *flows), "fail", "only this host's traffic and broadcasts")
        # With address learning off on a port, the bridge floods that port's frames to every port.
        for port, state, expected_text in (
            ("port2", "warn", "no replies"),
            ("port3", "ok", "traffic between other hosts"),
        ):
            switch.run_ip("link", "set", port, "type", "bridge_slave", "learning", "off", "fdb_flush")
            assert_result(run_mirror_check(sensor, "port1", *flows), state, expected_text)
        sensor.run_ip("link", "set", "port1", "down")
        assert_result(run_mirror_check(sensor, "port1"), "fail", "no packet")


def test_mirror_check_passes_on_router():
    with create_namespaces(3) as (router, first_host, second_host):
        for number, host in enumerate((first_host, second_host), 1):
            create_veth_pair(host, f"10.9.{number}.2/24", router, f"10.9.{number}.1/24", f"port{number}")
            host.run_ip("route", "add", "default", "via", f"10.9.{number}.1")
        with router.enter_namespace():
            Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
        assert_result(run_mirror_check(router, "port1", (first_host, "10.9.2.2")), "ok", "10.9.2.2")


def test_failure_uses_error_hint_and_does_not_split_cause():
    cause = "Cannot read /srv/St. Mary/tls.pem."
    error = WireError(cause, hint="Copy the kit.")
    assert str(error) == f"{cause} Copy the kit."
    assert build_failure_result(error, "Retry.") == CheckResult("fail", cause, "Copy the kit.")
    assert build_failure_result(WireError(cause), "Retry.") == CheckResult("fail", cause, "Retry.")
