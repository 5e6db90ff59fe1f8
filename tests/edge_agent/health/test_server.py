import json
import os
import socket
import ssl
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
import urllib3
from prometheus_client.parser import text_string_to_metric_families

from edge_agent.health import server, status
from edge_agent.health.listener import serve_http
from edge_agent.health.status import HealthStatus, Heartbeat
from edge_agent.sensor.publisher import RowPublisher
from edge_agent.sensor.settings import SensorSettings
from fog_gateway.membership.certificate_authority import CertificateAuthority
from tests.support import services
from tests.support.agent_harness import open_agent_harness
from tests.support.command import read_until, start_command
from tests.support.environment import require_shared_data, wait_until
from tests.support.sensor_subscriber import subscribe_to_sensor
from wire.errors import WireError
from wire.protocol import PROTOCOL_VERSION
from wire.settings.sections import BrokerSettings, ListenerSettings

pytestmark = pytest.mark.slow


def send_get(port, path, token_file=None):
    headers = {"Authorization": f"Bearer {token_file.read_text().strip()}"} if token_file else {}
    with urllib3.HTTPConnectionPool("127.0.0.1", port, timeout=30, retries=False) as pool:
        return pool.request("GET", path, headers=headers)


def fetch_metrics(port, token_file):
    families = text_string_to_metric_families(send_get(port, "/metrics", token_file).data.decode())
    return {sample.name: sample.value for family in families for sample in family.samples}


def make_health_status(*heartbeats):
    return HealthStatus("agent", heartbeats, list, dict)


def test_agent_is_ready_with_a_model_and_a_broker_and_exports_row_counts(tmp_path, closed_port):
    port, token = closed_port, tmp_path / "state" / "api.token"
    environment = os.environ | {"BLOCKHFL_HTTP__LISTEN": f"127.0.0.1:{port}"}
    with open_agent_harness(tmp_path) as harness, harness.run_agent(environment) as process:
        assert token.stat().st_mode & 0o777 == 0o600
        assert [send_get(port, path).status for path in ("/healthz", "/readyz", "/metrics")] == [200, 401, 401]
        assert (response := send_get(port, "/readyz", token)).status == 503 and b"no model" in response.data
        harness.gateway.publish_round(3)
        wait_until(lambda: send_get(port, "/readyz", token).status == 200)
        harness.publish_rows(json.dumps({"size": 1}).encode())
        harness.wait_until_scored(1)
        metrics = fetch_metrics(port, token)
        assert (metrics["blockhfl_agent_round"], metrics["blockhfl_agent_scored_total"]) == (3, 1)
        assert harness.status["protocol"] == PROTOCOL_VERSION
        assert "pydantic" not in Path(f"/proc/{process.pid}/maps").read_text()
        harness.broker_stack.close()
        wait_until(lambda: b"not connected to its broker" in send_get(port, "/readyz", token).data)
        assert send_get(port, "/healthz").status == 200
        process.terminate()
        assert token.read_text().strip() not in harness.startup_output + process.stdout.read()


def test_sensor_exports_packet_counts_and_stores_its_token_next_to_its_settings(tmp_path, closed_port):
    with services.run_mosquitto(tmp_path) as port, subscribe_to_sensor(port) as subscriber:
        (path := tmp_path / "sensor.toml").write_text(
            f'site = "site"\nbroker = {{host = "127.0.0.1", port = {port}}}\nhttp.listen = "127.0.0.1:{closed_port}"'
        )
        with start_command("sensor", path, "--read", "-", stdin=subprocess.PIPE) as process:
            read_until(process, '"listening"')
            process.stdin.buffer.write(require_shared_data("captures/icmp_echo.pcapng").read_bytes())
            process.stdin.flush()
            wait_until(lambda: subscriber.status.get("published") == 8)
            metrics = fetch_metrics(closed_port, tmp_path / "api.token")
    assert (metrics["blockhfl_ready"], metrics["blockhfl_sensor_packets_total"]) == (1, 8)
    assert subscriber.status["protocol"] == PROTOCOL_VERSION


def test_stalled_loop_fails_the_health_check_until_it_resumes(tmp_path, closed_port, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(status, "time", clock)
    heartbeat, listener = Heartbeat(), ListenerSettings(listen=f"127.0.0.1:{closed_port}")
    heartbeat.record_progress()
    with serve_http(make_health_status(heartbeat), listener, tmp_path, None):
        assert send_get(closed_port, "/healthz").status == 200
        clock.monotonic = lambda: status.HEARTBEAT_TIMEOUT_SECONDS + 1
        assert send_get(closed_port, "/healthz").status == 503
        heartbeat.record_progress()
        assert send_get(closed_port, "/healthz").status == 200


def test_sensor_publisher_records_progress_while_its_thread_runs(tmp_path):
    with services.run_mosquitto(tmp_path) as port:
        settings = SensorSettings(site="site", broker=BrokerSettings(host="127.0.0.1", port=port))
        with RowPublisher(settings, ["size"], lambda _: None, None) as publisher:
            publisher.connection.connect_blocking()
            assert not publisher.heartbeat.is_stalled
    assert publisher.heartbeat.is_stalled


def test_ended_loop_thread_fails_the_health_check_immediately(tmp_path, closed_port):
    heartbeat = Heartbeat()
    with serve_http(make_health_status(heartbeat), ListenerSettings(listen=f"127.0.0.1:{closed_port}"), tmp_path, None):
        assert send_get(closed_port, "/healthz").status == 200
        (thread := threading.Thread(target=heartbeat.record_progress)).start()
        thread.join()
        assert send_get(closed_port, "/healthz").status == 503
        assert send_get(closed_port, "/readyz", tmp_path / "api.token").status == 503


def test_oldest_idle_connection_is_closed_and_a_wrong_token_is_rejected(tmp_path, closed_port):
    (wrong_token_file := tmp_path / "wrong").write_text("x" * 43)
    with ExitStack() as stack:
        stack.enter_context(
            serve_http(make_health_status(), ListenerSettings(listen=f"127.0.0.1:{closed_port}"), tmp_path, None)
        )
        idle_connections = [
            stack.enter_context(socket.create_connection(("127.0.0.1", closed_port), server.IDLE_TIMEOUT_SECONDS / 2))
            for _ in range(server.MAX_CONNECTIONS)
        ]
        assert send_get(closed_port, "/metrics", wrong_token_file).status == 401
        assert idle_connections[0].recv(1) == b""
        assert send_get(closed_port, "/other", tmp_path / "api.token").status == 404


def test_non_loopback_address_requires_tls(tmp_path, closed_port):
    http = ListenerSettings(listen=f"0.0.0.0:{closed_port}")
    with pytest.raises(WireError, match="needs TLS"), serve_http(make_health_status(), http, tmp_path, None):
        pass
    node_tls = CertificateAuthority.create_self_signed().issue_broker_credentials("site", "127.0.0.1", tmp_path)
    with serve_http(make_health_status(), http, tmp_path, node_tls):
        with pytest.raises(urllib3.exceptions.ProtocolError):
            send_get(closed_port, "/healthz")
        tls_context = ssl.create_default_context(cafile=node_tls.authority)
        with urllib3.HTTPSConnectionPool("127.0.0.1", closed_port, ssl_context=tls_context, timeout=30) as pool:
            assert pool.request("GET", "/healthz").data == b"ok\n"


def test_http_server_is_not_imported_without_a_listener():
    code = "import sys, edge_agent.service, edge_agent.sensor.service; print(*sys.modules)"
    module_names = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"http.server", "prometheus_client", "fastapi", "uvicorn", "pydantic"} & set(module_names.split())
