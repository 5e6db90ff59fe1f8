"""The agent state, gateway state and settings of release 0.1.0 load without loss."""

import json
import tomllib

import msgspec
import pytest

from chain.keys import SigningKey
from edge_agent.labeling.label_store import LabelStore
from edge_agent.labeling.recent_rows import RecentRowStore
from edge_agent.sensor.settings import SensorSettings
from edge_agent.settings import AgentSettings
from edge_agent.training.scheduler import _PendingRounds
from edge_agent.updater.model_age import _AgeCheckpoint
from edge_agent.updater.updater import ModelUpdater, _StoredRoster, load_installed_model
from fog_gateway.ledger.journal import Journal
from fog_gateway.ledger.retention import _Index
from fog_gateway.membership.certificate_authority import CertificateAuthority
from fog_gateway.membership.members import load_member_directory
from fog_gateway.settings import GatewaySettings
from fog_gateway.site.history.database import HistoryDatabase
from tests.compatibility.fixtures import assert_values_preserved, invoke_command, read_bytes, read_json
from tests.support.stored_labels import load_training_rows
from tools.fleet.inventory import FleetInventory
from wire.messages.packets import format_address
from wire.settings import loader
from wire.storage.state_file import StateFile

MODEL_CID = "bafkreiafym3dttb6sbqhe3vh6vkgq6gdvgwbgcu6qfne5xl6qhq5kvzfd4"
CONTRACT_ADDRESS = "0x18a047c5a9feb1cf2de08cda195fa377e1c59132"
JSON_STATE_TYPES = {
    "pi/state/age.json": _AgeCheckpoint,
    "pi/state/rounds.json": _PendingRounds,
    "pi/state/roster.json": _StoredRoster,
    "north/north-state/blocks.json": _Index,
    "north/north-state/journal.json": Journal,
}
SETTINGS_TYPES = {
    "fleet.toml": FleetInventory,
    "kits/north/gateway.toml": GatewaySettings,
    "kits/south/gateway.toml": GatewaySettings,
    "kits/pi/agent.toml": AgentSettings,
    "kits/door/sensor.toml": SensorSettings,
}


@pytest.fixture
def agent_state(owner_directory):
    return owner_directory / "kits/pi/state"


@pytest.mark.parametrize("name", JSON_STATE_TYPES)
def test_json_state_file_round_trips(name):
    """The services ignore a state file that they cannot decode, so a renamed field would raise no error."""
    record = msgspec.json.decode(read_bytes(f"owner/kits/{name}"), type=JSON_STATE_TYPES[name])
    assert_values_preserved(read_json(f"owner/kits/{name}"), json.loads(msgspec.json.encode(record)))


@pytest.mark.parametrize("name", SETTINGS_TYPES)
def test_settings_file_round_trips(owner_directory, name):
    path = owner_directory / name
    encoded = loader.encode_settings(loader.load_settings(path, SETTINGS_TYPES[name])).decode()
    actual = tomllib.loads(encoded.replace(f"{path.parent}/", ""))
    assert_values_preserved(tomllib.loads(path.read_text()), actual)


def test_agent_settings_keep_mute_rule(owner_directory):
    agent_settings = loader.load_settings(owner_directory / "kits/pi/agent.toml", AgentSettings)
    rules = [(rule.address, rule.port, rule.attack, rule.direction) for rule in agent_settings.alerts.mute]
    assert rules == [("192.168.1.96/28", 8000, "Scanning", "from")]


def test_label_list_prints_stored_labels(owner_directory):
    output = invoke_command("label", "--settings", owner_directory / "kits/pi/agent.toml", "list")
    assert output.splitlines() == [
        "Label 1: 60 rows of Scanning, incident 46dad8f767ad190a. Pending.",
        "Label 2: 60 rows of Normal (dismissed), incident 3bb963d7d91e731c. Active at this site. "
        "Exception for Scanning from 192.168.1.67: 0 rows matched.",
        "Label 3: 300 rows of Normal (baseline), 2023-11-14T22:13:19.999998+0000 to 2023-11-14T22:14:30.000002+0000. "
        "Active at this site.",
        "Label 4: 150 rows of Scanning, scan.pcap. Pending.",
    ]


def test_labelled_rows_load_for_training_and_baseline(agent_state):
    labels, schema = LabelStore(agent_state), load_installed_model(agent_state).schema
    rows, incompatible_labels = load_training_rows(labels, schema)
    assert (rows.count_rows_by_class().tolist(), incompatible_labels) == ([300, 210], [])  # without the dismissal
    assert set(rows.x[rows.y == 1, schema.feature_names.index("tcp.flags")].tolist()) == {2}
    assert len(labels.load_baseline_rows(schema)) == 360


def test_dismissal_without_its_incident_migrates_to_an_exception_for_its_hosts(agent_state):
    (agent_state / "recent.sqlite").unlink()
    dismissal = LabelStore(agent_state).get_label(2)
    assert str(dismissal.exception).startswith("any class from 192.168.1.67 to 192.168.1.")
    assert [
        entry.label.id for entry in LabelStore(agent_state).load_fleet_labels(load_installed_model(agent_state).schema)
    ] == [1, 4]


def test_recent_rows_and_incidents_load(agent_state):
    recent = RecentRowStore(agent_state)
    assert [len(block) for block in recent.read_time_range(0, 1 << 62)] == [480, 60]
    incident = recent.find_incident("b2db9dd58580b16e")
    assert (incident.attack_class, len(incident.rows)) == ("Scanning", 60)
    assert {format_address(source.tobytes()) for source in incident.rows.packets["source"]} == {"192.168.1.70"}


def test_installed_model_roster_and_age_are_restored(agent_state, caplog):
    anchor = loader.load_settings(agent_state.parent / "agent.toml", AgentSettings).anchor
    updater = ModelUpdater(anchor, agent_state, [], lambda _installed: lambda: None)
    updater.restore_model()
    assert caplog.messages == []
    assert (updater.installed_model.head.round, updater.installed_model.head.model, updater.epoch) == (5, MODEL_CID, 4)
    assert updater.age_tracker.get_age_seconds() >= 50.3


def test_history_loads(owner_directory):
    history = HistoryDatabase(owner_directory / "kits/north/north-state/history.sqlite")
    incidents, rounds, devices = (history.list_incidents().items, history.list_rounds().items, history.list_devices())
    history.close()
    assert [(item.attack, item.source, item.verdict and item.verdict.kind) for item in incidents] == [
        ("Silent", None, None),
        ("Silent", None, None),
        ("Scanning", "192.168.1.70", None),
        ("Scanning", "192.168.1.68", None),
        ("Scanning", "192.168.1.67", "dismiss"),
        ("Scanning", "192.168.1.66", "confirm"),
    ]
    assert [(item.round, item.epoch) for item in rounds] == [(5, 4), (4, 3), (3, 2), (2, 1), (1, 1), (0, 1)]
    assert [(item.agent, item.reason) for item in rounds[3].exclusions] == [("pi", "harms-parent")]
    assert [(device.role, device.name) for device in devices] == [("agent", "pi"), ("sensor", "door")]


def test_journal_certificates_verify(owner_directory):
    journal = StateFile(owner_directory / "kits/north/north-state/journal.json", Journal).load_record()
    assert journal.anchor.contract == CONTRACT_ADDRESS
    assert [certificate.head.round for certificate in journal.certificates] == [0, 1, 2, 3, 4, 5]
    for certificate in journal.certificates:
        certificate.verify_signatures(journal.anchor, journal.get_roster(certificate.head.epoch))


def test_signed_directory_verifies_and_round_trips(owner_directory):
    signed = load_member_directory(loader.load_settings(owner_directory / "kits/north/gateway.toml", GatewaySettings))
    directory = signed.member_directory
    assert (directory.serial, directory.revoked) == (6, ("south",))
    assert [gateway.name for gateway in directory.gateways] == ["north"]
    assert [(device.name, device.role, device.site, device.sensors) for device in directory.devices] == [
        ("pi", "agent", "north", ("door",)),
        ("door", "sensor", "north", ()),
        ("siem", "reader", "north", ()),
    ]
    assert directory.sign_with(CertificateAuthority.from_file(owner_directory / "authority.key")).data == signed.data


def test_key_file_round_trips(owner_directory):
    key = SigningKey.from_file(owner_directory / "kits/north/gateway.key")
    assert key.address == "0x229b64d1ecfdb020bd75daec4e0cac64b1427e0f"
    key.write_file(owner_directory / "copy.key")
    assert (owner_directory / "copy.key").read_bytes() == read_bytes("owner/kits/north/gateway.key")
