"""The site service end to end, with a real gateway, agent and Mosquitto."""

import json
from contextlib import ExitStack

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from edge_agent.labeling.label_store import LabelStore
from edge_agent.labeling.recent_rows import RecentRowStore
from fog_gateway.settings import SiteHttpSettings
from tests.support import fixtures, services
from tests.support.command import read_until, start_command
from tests.support.conversations import HMI, PLC, join_packets, make_poll
from tests.support.environment import wait_until
from tests.support.read_only import assert_read_only_changes_nothing
from tests.support.site_api import create_api_client, make_alert_payload
from tools.commands.diagnostics import status
from tools.federation.bootstrap import ExternalServices, create_federation
from tools.federation.experiment import ExperimentPlan, prepare_experiment
from tools.federation.multiprocess import NO_TIMEOUTS
from tools.federation.provisioning import NodeProvisioner
from wire.messages import batch
from wire.mqtt import topics
from wire.mqtt.connection import MqttConnection
from wire.settings import loader
from wire.settings.sections import BrokerSettings


@pytest.mark.slow
def test_alert_reaches_api_and_dismissal_creates_label(tmp_path, closed_port):
    with ExitStack() as stack:
        experiment = prepare_experiment(fixtures.make_rows(600), ExperimentPlan(agents=1, gateways=1, rounds=1))
        federation = stack.enter_context(create_federation(experiment, ExternalServices()))
        broker = BrokerSettings(host="127.0.0.1", port=stack.enter_context(services.run_mosquitto(tmp_path / "broker")))
        mqtt = stack.enter_context(MqttConnection(broker, "test"))
        provisioner, http = NodeProvisioner(federation, stack), SiteHttpSettings(listen=f"127.0.0.1:{closed_port}")
        gateway = replace(provisioner.provision_gateway("site-1", NO_TIMEOUTS), broker=broker, http=http)
        agent = replace(provisioner.provision_agent(experiment.shards[0], broker), accept_labels=True)

        def start_node(role, settings):
            (tmp_path / f"{role}.toml").write_bytes(loader.encode_settings(settings))
            return stack.enter_context(start_command(role, cwd=tmp_path))

        def fetch_items(path):
            return api.get(f"/api/{path}").json()["items"]

        def submit_verdict(incident_id, kind):
            api.post(f"/api/incidents/{incident_id}/verdict", json={"kind": kind}).raise_for_status()
            wait_until(lambda: api.get(f"/api/incidents/{incident_id}").json()["verdict"]["outcome"] != "pending")
            return api.get(f"/api/incidents/{incident_id}").json()["verdict"]

        gateway_process, agent_process = start_node("gateway", gateway), start_node("agent", agent)
        log = read_until(gateway_process, '"listening"')
        token = gateway.token_file.read_text().strip()
        api = stack.enter_context(create_api_client(http.listen, token))
        wait_until(lambda: api.get("/readyz").is_success)
        read_until(agent_process, '"event":"trained"')
        wait_until(lambda: [item["round"] for item in api.get("/api/devices").json()] == [1])
        (merged_round,) = wait_until(
            lambda: [item for item in fetch_items("rounds") if item["round"] == 1 and item["gas"]]
        )
        assert (merged_round["leader"], merged_round["signers"]) == ("site-1", ["site-1"])
        assert merged_round["transaction"] == federation.registry.get_receipt(1).transaction
        assert merged_round["scores"] == [
            {"site": "site-1", "accuracy": merged_round["validation_accuracy"], "agents": 1, "status": "merged"}
        ]

        rows_topic = topics.format_rows_topic("site-1", "door")
        mqtt.publish_message(rows_topic, json.dumps({"size": 1, "flags": 100, "rate": 1}).encode())
        (incident,) = wait_until(lambda: fetch_items("incidents"))
        assert (incident["class"], incident["agent"], incident["sensor"]) == ("Flood", "agent-1", "door")
        wait_until(lambda: RecentRowStore(agent.state).find_incident(incident["id"]))
        mqtt.publish_message(topics.format_labels_topic("site-1", "agent-1"), b"noise")
        assert submit_verdict(incident["id"], "dismiss")["outcome"] == "applied"
        (label,) = LabelStore(agent.state).list_labels()
        assert (label.class_name, label.purpose, label.subject) == ("Normal", "dismissed", f"incident {incident['id']}")
        wait_until(lambda: api.get("/api/devices").json()[0]["malformed"] == 1)

        rows = join_packets(make_poll(), 1000)
        mqtt.publish_message(rows_topic, batch.encode_batch(1, 0, rows.columns, rows.values, rows.packets))
        assets = wait_until(lambda: fetch_items("assets"))
        assert {asset["addresses"][0]: asset["services_offered"] for asset in assets} == {
            PLC: ["TCP port 502 (Modbus)"],
            HMI: [],
        }
        api.post("/api/labels/exceptions", json={"source": HMI}).raise_for_status()
        wait_until(lambda: [label["rule"] for label in api.get("/api/labels").json()][:1] == [f"any class from {HMI}"])
        wait_until(lambda: fetch_items("label-requests")[0]["outcome"] == "applied")
        # This gateway has the routes of every feature. The skipped tables are those that its agent keeps changing.
        skipped_tables = {"devices", "incidents", "incident_groups", "label_reports", "inventory_snapshots", "rounds"}
        assert_read_only_changes_nothing(api, gateway.state_directory, skipped_tables=skipped_tables)

        # The broker queues alerts while the gateway is offline.
        gateway_process.terminate()
        assert token not in log + gateway_process.stdout.read()
        assert gateway_process.wait() == 0
        mqtt.publish_message(topics.format_alerts_topic("site-1", "agent-1"), make_alert_payload()).wait_for_publish(30)
        read_until(start_node("gateway", gateway), '"listening"')
        wait_until(lambda: api.get("/api/incidents/a1").is_success)
        assert "has no incident" in submit_verdict("a1", "confirm")["detail"]

        agent_process.kill()
        wait_until(lambda: fetch_items("incidents?class=Silent"))
        output = CliRunner().invoke(status, [str(tmp_path / "gateway.toml")], catch_exceptions=False).output
        assert all(text in output for text in ("site-1: round", "offline", "Silent", "dismiss (applied)"))
