"""Every public name of release 0.1.0 still exists. test_services.py covers metrics, status and OpenAPI."""

import hashlib
import importlib
import json
from operator import methodcaller

import click
import msgspec
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from edge_agent.sensor.settings import SensorSettings
from edge_agent.settings import AgentSettings
from fog_gateway.settings import GatewaySettings
from tests.compatibility.fixtures import (
    RELEASE_DIRECTORY,
    assert_values_preserved,
    copy_fixture,
    invoke_command,
    read_bytes,
    read_json,
    update_settings,
)
from tools.cli import blockhfl
from tools.fleet.inventory import FleetInventory
from tools.report.attack_report import AttackStudyReport
from tools.report.run_report import RunReport
from tools.report.sweep_report import SweepReport
from tools.traffic import ATTACKS, attack
from wire.rpc.gateway_pb2 import DESCRIPTOR

SETTINGS_TYPES = {"agent": AgentSettings, "gateway": GatewaySettings, "sensor": SensorSettings, "fleet": FleetInventory}
RELEASE_ATTACKS = read_json("names/attacks.json")
REPORT_TYPES = {"report": RunReport, "sweep": SweepReport, "attacks": AttackStudyReport}


def list_command_names(info, path="blockhfl"):
    """Yield each command, flag and flag value in Click's description `info`."""
    yield path
    for parameter in info["params"]:
        # The name of a positional argument is a Python identifier, and is not public.
        for flag in parameter["opts"] if parameter["param_type_name"] == "option" else ["ARGUMENT"]:
            yield f"{path} {flag}"
            yield from (f"{path} {flag} {choice}" for choice in parameter["type"].get("choices", ()))
    for name, child in info.get("commands", {}).items():
        yield from list_command_names(child, f"{path} {name}")


def list_schema_keys(schema, definitions, path=""):
    """Yield each dotted key and enumerated value in the JSON schema `schema`."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    yield path
    yield from (f"{path}={value}" for value in schema.get("enum", ()))
    for key, child in schema.get("properties", {}).items():
        yield from list_schema_keys(child, definitions, f"{path}.{key}")
    for child in filter(None, [*schema.get("anyOf", ()), schema.get("items"), schema.get("additionalProperties")]):
        yield from list_schema_keys(child, definitions, path)


def assert_schema_keys_preserved(expected, struct_type):
    actual = msgspec.json.schema(struct_type, schema_hook=lambda _: {"type": "string"})
    expected_keys, actual_keys = (set(list_schema_keys(root, root["$defs"])) for root in (expected, actual))
    assert expected_keys - actual_keys == set()


def list_descriptor_entries(serialized):
    descriptor = FileDescriptorProto.FromString(serialized)
    for message in descriptor.message_type:
        yield descriptor.package, message.name
        for field in message.field:
            yield message.name, field.name, field.number, field.type, field.label
    for service in descriptor.service:
        for method in service.method:
            streaming = method.client_streaming, method.server_streaming
            yield service.name, method.name, method.input_type, method.output_type, streaming


def test_commands_flags_and_flag_values_exist():
    actual = list_command_names(click.Context(blockhfl).to_info_dict()["command"])
    assert set(list_command_names(read_json("names/commands.json"))) - set(actual) == set()


@pytest.mark.parametrize("role", SETTINGS_TYPES)
def test_settings_keys_exist(role):
    assert_schema_keys_preserved(read_json("names/settings.json")[role], SETTINGS_TYPES[role])


def test_grpc_methods_and_fields_exist():
    expected = set(list_descriptor_entries(read_bytes("names/gateway.descriptor")))
    assert expected - set(list_descriptor_entries(DESCRIPTOR.serialized_pb)) == set()


def test_sensor_columns_exist(tmp_path):
    invoke_command("extract", RELEASE_DIRECTORY / "traffic/scan.pcap", "-o", tmp_path / "scan.csv")
    expected = read_bytes("names/columns.csv").decode().strip().split(",")
    actual = (tmp_path / "scan.csv").read_text().splitlines()[0].split(",")
    assert set(expected) - set(actual) == set()


@pytest.mark.parametrize("role", ["gateway", "agent", "sensor"])
def test_doctor_keys_and_check_names_exist(role, tmp_path, closed_port):
    kit_name = {"gateway": "north", "agent": "pi", "sensor": "door"}[role]
    overrides = {
        "gateway": {"chain": f"http://127.0.0.1:{closed_port}", "store": str(tmp_path / "store")},
        "agent": {"gateway": {"dial": f"127.0.0.1:{closed_port}"}},
        "sensor": {},
    }[role]
    path = copy_fixture(f"owner/kits/{kit_name}", tmp_path) / f"{role}.toml"
    update_settings(path, broker={"port": closed_port}, **overrides)
    actual = json.loads(invoke_command("doctor", path, "--json", "--seconds", 1, exit_code=1))
    expected = read_json(f"names/doctor_{role}.json")
    assert (actual["role"], actual["ok"]) == (role, False)
    assert {check["check"] for check in expected["checks"]} <= {check["check"] for check in actual["checks"]}
    assert all(check.keys() >= {"check", "state", "detail", "remedy"} for check in actual["checks"])


@pytest.mark.parametrize("name", REPORT_TYPES)
def test_report_schema_keys_exist(name):
    assert_schema_keys_preserved(read_json("names/reports.json")[name], REPORT_TYPES[name])


@pytest.mark.parametrize(
    ("name", "path"),
    [("report", "run/report.json"), ("sweep", "experiments/sweep.json"), ("attacks", "experiments/attacks.json")],
)
def test_stored_report_round_trips(name, path):
    report = msgspec.json.decode(read_bytes(path), type=REPORT_TYPES[name])
    assert_values_preserved(read_json(path), json.loads(msgspec.json.encode(report)))


@pytest.mark.parametrize("name", RELEASE_ATTACKS)
def test_attack_generates_identical_capture(name):
    digest = hashlib.sha256(attack(name, seconds=5, seed=1).to_bytes()).hexdigest()
    assert [ATTACKS[name].label, digest] == RELEASE_ATTACKS[name]


def test_documented_traffic_example_generates_identical_capture(tmp_path):
    # The names are strings, so that a refactoring tool cannot rename them together with their definitions.
    traffic = importlib.import_module("tools.traffic")
    arguments = {"attacker": "192.168.1.66", "target": "192.168.1.3", "start": 10, "seed": 1, "seconds": 60}
    scan = methodcaller("attack", "syn_scan", **arguments)(traffic)
    background = methodcaller("site", seed=1, seconds=60)(traffic)
    methodcaller("write", tmp_path / "scan.pcap")(methodcaller("merged", scan)(background))
    digest = hashlib.sha256((tmp_path / "scan.pcap").read_bytes()).hexdigest()
    assert digest == "d5a0d53623d8c0242d034fb0b36c21c70c4f059f3e32787ec237a7927518fb1e"
