"""The current services start from the kits and state of release 0.1.0, and keep its public output.

No TLS handshake takes place, so the expiry dates of the stored certificates have no effect.
"""

import json
import sqlite3
import subprocess
from contextlib import ExitStack, closing, suppress
from types import SimpleNamespace

import pytest
import requests
from paho.mqtt.client import CallbackAPIVersion, Client
from prometheus_client.parser import text_string_to_metric_families

from tests.compatibility.fixtures import (
    assert_types_preserved,
    assert_values_preserved,
    copy_fixture,
    flatten_json,
    read_bytes,
    read_json,
    update_settings,
)
from tests.support.command import read_until, start_command
from tests.support.environment import wait_until
from tools.embedded import broker as embedded_broker
from tools.embedded.ports import reserve_port

KIT_NAMES = {"gateway": "north", "agent": "pi", "sensor": "door"}
TOKEN_FILES = {"gateway": "north/north-state/api.token", "agent": "pi/state/api.token", "sensor": "door/api.token"}


def subscribe_to_site(stack, broker):
    """Return an MQTT client, and the list to which it appends each message of the site."""
    received, subscriptions = [], []
    client = Client(CallbackAPIVersion.VERSION2)
    client.username_pw_set(broker.username, broker.password)
    client.on_message = lambda _client, _data, message: received.append(message)
    client.on_connect = lambda *_: client.subscribe("blockhfl/north/#", 1)
    client.on_subscribe = lambda *arguments: subscriptions.append(arguments)
    client.connect(broker.host, broker.port)
    client.loop_start()
    stack.callback(client.loop_stop)
    stack.callback(client.disconnect)
    wait_until(lambda: subscriptions)
    return client, received


@pytest.fixture(scope="module")
def services(tmp_path_factory, chain_url):
    """A gateway, an agent and a sensor. The agent cannot reach the gateway, so it runs its stored model."""
    directory = tmp_path_factory.mktemp("services")
    paths = {role: copy_fixture(f"owner/kits/{name}", directory) / f"{role}.toml" for role, name in KIT_NAMES.items()}
    with closing(sqlite3.connect(directory / "pi/state/outbox.sqlite")) as database:
        pending_alerts = [payload for (payload,) in database.execute("SELECT payload FROM alerts ORDER BY id")]
    with ExitStack() as stack:
        addresses = {
            name: f"127.0.0.1:{stack.enter_context(reserve_port())}" for name in (*KIT_NAMES, "grpc", "closed")
        }
        broker = stack.enter_context(embedded_broker.serve_broker())
        client, received = subscribe_to_site(stack, broker)
        broker_table = {"port": broker.port, "username": broker.username, "password": broker.password, "tls": None}
        update_settings(
            paths["gateway"],
            listen=addresses["grpc"],
            chain=chain_url,
            store=str(copy_fixture("store", directory)),
            broker=None,
            mosquitto=None,
            http={"listen": addresses["gateway"], "keep_days": 36_500},
        )
        update_settings(
            paths["agent"],
            accept_labels=True,
            gateway={"dial": addresses["closed"]},
            broker=broker_table,
            http={"listen": addresses["agent"]},
        )
        update_settings(paths["sensor"], broker=broker_table, http={"listen": addresses["sensor"]})
        gateway = stack.enter_context(start_command("gateway", paths["gateway"]))
        agent = stack.enter_context(start_command("agent", paths["agent"]))
        sensor = stack.enter_context(start_command("sensor", paths["sensor"], "--read", "-", stdin=subprocess.PIPE))
        read_until(gateway, '"listening"')
        agent_output = read_until(agent, '"listening"')
        sensor.stdin.buffer.write(read_bytes("traffic/scan.pcap"))
        sensor.stdin.buffer.flush()
        yield SimpleNamespace(
            addresses=addresses,
            agent_output=agent_output,
            client=client,
            pending_alerts=pending_alerts,
            received=received,
        )


def get_http(services, role, path):
    """Return the response to a GET request that is authorized with the token of release 0.1.0."""
    headers = {"Authorization": f"Bearer {read_bytes(f'owner/kits/{TOKEN_FILES[role]}').decode().strip()}"}

    def send_request():
        with suppress(requests.ConnectionError):
            return [requests.get(f"http://{services.addresses[role]}{path}", headers=headers, timeout=60)]

    (response,) = wait_until(send_request)
    response.raise_for_status()
    return response


def wait_for_message(services, topic, predicate):
    def find_messages():
        payloads = [message.payload for message in services.received if message.topic == topic]
        return list(filter(predicate, map(json.loads, payloads)))

    return wait_until(find_messages)[0]


def list_metric_names(text):
    families = text_string_to_metric_families(text)
    return {(sample.name, family.type, *sorted(sample.labels)) for family in families for sample in family.samples}


def test_agent_restores_installed_model(services):
    assert '"round":5,"cid":"bafkreiafym3dttb6sbqhe3vh6vkgq6gdvgwbgcu6qfne5xl6qhq5kvzfd4"' in services.agent_output


def test_agent_delivers_stored_outbox(services):
    assert len(services.pending_alerts) == 4
    for payload in services.pending_alerts:
        wait_for_message(services, "blockhfl/north/alerts/pi", json.loads(payload).__eq__)


def test_agent_scores_rows_and_publishes_release_alert_fields(services):
    def is_new_scan(alert):
        return alert["blockhfl"]["state"] == "new" and alert.get("src_ip") == "192.168.1.66"

    actual, expected = (
        wait_for_message(services, "blockhfl/north/alerts/pi", is_new_scan),
        read_json("mqtt/alert.json"),
    )
    assert (actual["blockhfl"]["class"], actual["blockhfl"]["round"]) == ("Scanning", 5)
    assert_values_preserved(expected["alert"], actual["alert"])
    # The changelog gives the upgrade step: these objects, whose keys were data, have become lists.
    for name in ("sources", "destinations"):
        assert [item["address"] for item in actual["blockhfl"][f"top_{name}"]] == list(expected["blockhfl"].pop(name))
    assert len(actual["blockhfl"]["top_features"]) == len(expected["blockhfl"].pop("features"))
    assert_types_preserved(expected, actual)


def test_agent_applies_verdict_to_stored_incident_and_publishes_release_status_fields(services):
    request = read_json("mqtt/verdict_request.json") | {"incident": "e35d2751ef12fd49"}
    services.client.publish("blockhfl/north/labels/pi", json.dumps(request), 1)
    status = wait_for_message(services, "blockhfl/north/status/pi", lambda status: status.get("verdicts"))
    assert [verdict["detail"] for verdict in status["verdicts"]] == ["Label 5: 60 rows of Scanning"]
    assert status["epoch"] == 4
    assert_types_preserved(read_json("mqtt/agent_status.json"), status)


def test_sensor_publishes_release_status_fields(services):
    status = wait_for_message(services, "blockhfl/north/status/door", lambda status: status["published"] == 150)
    assert_types_preserved(read_json("mqtt/sensor_status.json"), status)


@pytest.mark.parametrize("resource", ["incidents", "rounds", "devices"])
def test_gateway_serves_stored_history(services, resource):
    actual = get_http(services, "gateway", f"/api/{resource}").json()
    assert_values_preserved(read_json(f"api/{resource}.json"), actual)


@pytest.mark.parametrize("role", KIT_NAMES)
def test_metric_names_exist(services, role):
    expected = list_metric_names(read_bytes(f"names/{role}.metrics").decode())
    assert expected - list_metric_names(get_http(services, role, "/metrics").text) == set()


def list_openapi_names(document):
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            yield path, method, operation["operationId"]
            yield from ((path, method, item["in"], item["name"]) for item in operation.get("parameters", ()))
    for name, schema in document["components"]["schemas"].items():
        for field, definition in schema["properties"].items():
            yield name, field
            yield from ((name, field, value) for path, value in flatten_json(definition).items() if "enum" in path)


def test_openapi_paths_operations_and_schemas_exist(services):
    actual = set(list_openapi_names(get_http(services, "gateway", "/openapi.json").json()))
    assert set(list_openapi_names(read_json("names/openapi.json"))) - actual == set()
