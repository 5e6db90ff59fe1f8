"""Truncates and corrupts each state file in turn. tests/docker/test_broker_script.py covers mosquitto.db."""

import random
import shutil
import sqlite3
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from chain.cid import compute_cid
from chain.stores.store import DirectoryStore
from edge_agent.alerts.eve_file import EveFile
from edge_agent.alerts.exception_rule import ExceptionRule
from edge_agent.alerts.outbox_store import OutboxStore
from edge_agent.alerts.suppressor import AlertSuppressor
from edge_agent.baseline.learner import ConversationBaseline
from edge_agent.baseline.store import BaselineStore, SiteRecord
from edge_agent.detection.checkpoint import Checkpoint, load_checkpoint
from edge_agent.labeling.label import PURPOSE_DISMISSED
from edge_agent.labeling.label_monitor import LabelMonitor
from edge_agent.labeling.label_store import LabelStore
from edge_agent.labeling.recent_rows import IncidentSample, RecentRowStore
from edge_agent.training.scheduler import TrainingScheduler
from edge_agent.training.worker import _load_rule_secret
from edge_agent.updater.updater import ModelUpdater
from edge_agent.updater.verifier import RollbackError
from fog_gateway.ledger.chain_follower import ChainFollower
from fog_gateway.ledger.journal import Journal
from fog_gateway.ledger.retention import BlockRetention
from fog_gateway.membership.directory_backup import repair_member_directory
from fog_gateway.membership.members import GatewayMembers
from fog_gateway.settings import GatewaySettings
from fog_gateway.site.captures.store import CaptureStore
from fog_gateway.site.health.monitor import HealthMonitor
from fog_gateway.site.history.database import HistoryDatabase
from fog_gateway.site.ingest.loss_ledger import LossLedger
from fog_gateway.site.schemas import Device
from fog_gateway.site.users.accounts import UserAccounts
from fog_gateway.site.users.database import UserDatabase
from tests.compatibility.fixtures import RELEASE_DIRECTORY
from tests.support import fixtures
from tests.support.agent_harness import make_head
from tests.support.conversations import HMI, PLC, BaselineDriver, make_connection
from tests.support.row_batches import make_addresses, make_row_batch
from tests.support.site_api import make_incident, make_round_record
from wire.http.token import ensure_token
from wire.messages.captures import CapturedFrame, CaptureResponse, FrameCursor
from wire.messages.status import StatusMessage
from wire.settings import loader
from wire.storage.damage_report import list_damage_problems
from wire.storage.state_file import write_record

RECORD_COUNT = 60
PAGE_BYTES = 4096
MODEL_BYTES = fixtures.GENESIS_MODEL.to_bytes()
RELEASE_KIT = RELEASE_DIRECTORY / "owner" / "kits" / "north"


def make_rows(index):
    return make_row_batch("Scan", [(address, "10.0.0.1") for address in make_addresses(20)], start_seconds=index + 1)


def create_labels(directory):
    for index in range(RECORD_COUNT):
        rows = make_rows(index)
        rule = ExceptionRule.from_incident("Scan", rows) if index % 2 else None
        class_name, purpose = ("Normal", PURPOSE_DISMISSED) if rule else ("Scan", "")
        LabelStore(directory).add_labels(f"incident {index}", {class_name: [rows]}, purpose, exception=rule)


def use_labels(directory):
    store = LabelStore(directory)
    LabelMonitor(store, AlertSuppressor()).refresh_labels()
    store.load_fleet_labels(fixtures.SCHEMA)
    count = sum(bool([*store.load_batches(label)]) for label in store.list_labels())
    assert store.add_labels("new", {"Scan": [make_rows(0)]})
    return count


def create_recent_rows(directory):
    with closing(RecentRowStore(directory)) as store:
        blocks = [*map(make_rows, range(RECORD_COUNT))]
        store.store_rows(blocks, [IncidentSample("a", "Scan", blocks[0])], 1 << 20)


def use_recent_rows(directory):
    with closing(RecentRowStore(directory)) as store:
        count = len([*store.read_time_range(0, 1 << 62)])
        store.find_incident("a")
        store.store_rows([make_rows(0)], [IncidentSample("new", "Scan", make_rows(0))], 1 << 20)
        assert store.find_incident("new")
    return count


def create_baseline(directory):
    driver = BaselineDriver()
    driver.learn_packets(*(packet for port in range(RECORD_COUNT) for packet in make_connection(HMI, PLC, port + 1)))
    BaselineStore(directory).save_changes(driver.baseline, SiteRecord.from_baseline(driver.baseline, []))


def use_baseline(directory):
    driver, store = BaselineDriver(), BaselineStore(directory)
    site = store.load_baseline(driver.baseline)
    count = len(driver.baseline.conversations.entries)
    driver.send_packets(*make_connection(HMI, PLC, 9999))
    store.save_changes(driver.baseline, site)
    store.load_baseline(ConversationBaseline(0))
    return count


def create_outbox(directory):
    with closing(OutboxStore(directory)) as store:
        store.commit_changes(dict.fromkeys(range(1, RECORD_COUNT + 1), b"x" * 900), [], {"checkpoint": Checkpoint()})


def use_outbox(directory):
    with closing(OutboxStore(directory)) as store:
        load_checkpoint(store)
        count = len(store.read_alerts(0, RECORD_COUNT, ()))
        store.commit_changes({1000: b"new"}, [], {})
    return count


def create_history(directory):
    with closing(HistoryDatabase(directory / "history.sqlite")) as history:
        history.upsert_incidents(*(make_incident(str(index), summary="x" * 900) for index in range(RECORD_COUNT)))
        history.upsert_device(Device(name="pi", role="agent", state="online", last_contact=1))
        history.upsert_round(make_round_record(1))


def use_history(directory):
    with closing(HistoryDatabase(directory / "history.sqlite")) as history:
        count = len(history.list_incidents(limit=RECORD_COUNT).items)
        history.list_rounds()
        history.end_open_incidents("pi")
        history.upsert_incidents(make_incident("new"))
        assert history.get_incident("new")
    return count


def append_capture(directory, incident_id):
    response = CaptureResponse(incident_id, FrameCursor(), FrameCursor(), 1, (CapturedFrame(1, 900, bytes(900)),))
    with closing(CaptureStore(directory / "captures.sqlite", 1 << 20)) as store:
        assert store.append_frames(response, 1)


def use_captures(directory):
    append_capture(directory, "new")
    with closing(CaptureStore(directory / "captures.sqlite", 1 << 20)) as store:
        store.prune_captures(0, bool)
        return sum(bool(store.read_pcap(str(index))) for index in range(RECORD_COUNT))


def add_users(directory, names):
    with closing(UserDatabase(directory)) as database:
        store = UserAccounts(database)
        for name in names:
            store.add_user(name, "operator", "test")
        return len(store.list_users()) - len(names)


def make_certificate(round_number):
    return fixtures.make_certificate(make_head(round_number, MODEL_BYTES), fixtures.GATEWAY_KEYS[:2])


def start_updater(directory):
    updater = ModelUpdater(fixtures.ANCHOR, directory, [lambda *_: MODEL_BYTES], lambda _: lambda: None)
    updater.restore_model()
    return updater


def create_model_files(directory):
    (updater := start_updater(directory)).install_head(make_certificate(5), fixtures.make_roster())
    updater.age_tracker.save_checkpoint()


def use_model_files(directory):
    updater = start_updater(directory)
    with pytest.raises(RollbackError):
        updater.install_head(make_certificate(4), fixtures.make_roster())
    updater.install_head(make_certificate(5), fixtures.make_roster())
    assert start_updater(directory).installed_model.head.round == 5


def create_journal(directory):
    write_record(
        directory / "journal.json", Journal(fixtures.ANCHOR, (make_certificate(5),), (fixtures.make_roster(),))
    )


def use_journal(directory):
    follower = ChainFollower(SimpleNamespace(anchor=fixtures.ANCHOR), None, directory)
    assert follower.journal.certificates in ((), (make_certificate(5),))


def track_block(directory):
    BlockRetention(DirectoryStore(directory), 1, directory / "blocks.json").track_blocks([b"block"], 1)


def store_block(directory):
    store = DirectoryStore(directory)
    assert store.get_block(store.put_block(MODEL_BYTES), len(MODEL_BYTES)) == MODEL_BYTES


def load_members(directory):
    if not (directory / "gateway.toml").exists():
        shutil.copytree(RELEASE_KIT, directory, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*-state", "broker"))
    settings = loader.load_settings(directory / "gateway.toml", GatewaySettings, {})
    repair_member_directory(settings := msgspec.structs.replace(settings, state=directory))
    assert GatewayMembers.from_settings(settings).agents == {"pi"}


def record_losses(directory):
    LossLedger(directory).record_status("pi", StatusMessage(True, protocol=1, dropped=5))


def record_traffic(directory):
    (monitor := HealthMonitor(60, directory / "traffic.json")).record_status("pi", StatusMessage(True, scored=1), 0)
    monitor.save_traffic([])


@dataclass(frozen=True)
class StateComponent:
    """`use` opens the file as its service does, writes to it, and returns a database's number of intact records."""

    create: Callable[[Path], object]
    use: Callable[[Path], int | None]


COMPONENTS = {
    "labels.sqlite": StateComponent(create_labels, use_labels),
    "recent.sqlite": StateComponent(create_recent_rows, use_recent_rows),
    "baseline.sqlite": StateComponent(create_baseline, use_baseline),
    "outbox.sqlite": StateComponent(create_outbox, use_outbox),
    "history.sqlite": StateComponent(create_history, use_history),
    "captures.sqlite": StateComponent(
        lambda directory: [append_capture(directory, str(index)) for index in range(RECORD_COUNT)], use_captures
    ),
    "users.sqlite": StateComponent(
        lambda directory: add_users(directory, [f"user-{index}" for index in range(RECORD_COUNT)]),
        lambda directory: add_users(directory, ["new"]),
    ),
    **dict.fromkeys(
        ["installed.msgpack", "roster.json", "age.json"], StateComponent(create_model_files, use_model_files)
    ),
    "rounds.json": StateComponent(
        lambda directory: (directory / "rounds.json").write_text('{"labels": [1, 1], "until": 3, "version": 1}'),
        lambda directory: TrainingScheduler(SimpleNamespace(state=directory), None),
    ),
    "journal.json": StateComponent(create_journal, use_journal),
    **{
        name: StateComponent(use, use)
        for name, use in {
            "rules.key": _load_rule_secret,
            "api.token": lambda directory: ensure_token(directory / "api.token"),
            "blocks.json": track_block,
            compute_cid(MODEL_BYTES): store_block,
            "directory": load_members,
            "directory.copy": load_members,
            "losses.json": record_losses,
            "traffic.json": record_traffic,
        }.items()
    },
}
DATABASE_NAMES = [name for name in COMPONENTS if name.endswith(".sqlite")]


def overwrite_bytes(data, offset, count):
    return data[:offset] + b"\xff" * len(data[offset : offset + count]) + data[offset + count :]


DAMAGES = {
    "emptied": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 3],
    "start overwritten": lambda data: overwrite_bytes(data, 0, 100),
    "end overwritten": lambda data: overwrite_bytes(data, max(len(data) // 2, len(data) - PAGE_BYTES), PAGE_BYTES),
}
# Any bytes of the right length are a valid key.
UNDETECTABLE = {("rules.key", "start overwritten"), ("rules.key", "end overwritten")}


@pytest.fixture(scope="module")
def copy_state(tmp_path_factory):
    """Return a function that returns the path of the file `name` in a new copy of its intact state directory."""
    originals = {}

    def copy_directory(name):
        if name not in originals:
            COMPONENTS[name].create(originals.setdefault(name, tmp_path_factory.mktemp("intact")))
        return shutil.copytree(originals[name], tmp_path_factory.mktemp("state"), dirs_exist_ok=True) / name

    return copy_directory


def read_damaged_copies(path):
    return [copy.read_bytes() for copy in path.parent.glob(f"{path.name}.damaged-*Z")]


@pytest.mark.parametrize("name", COMPONENTS)
def test_intact_file_is_not_reported(copy_state, name):
    path = copy_state(name)
    result = COMPONENTS[name].use(path.parent)
    assert list_damage_problems([path.parent]) == []
    assert name not in DATABASE_NAMES or result == RECORD_COUNT


@pytest.mark.parametrize(
    ("name", "damage"), [(name, kind) for name in COMPONENTS for kind in DAMAGES if (name, kind) not in UNDETECTABLE]
)
def test_damaged_file_is_kept_and_reported_and_its_component_works(copy_state, name, damage):
    path = copy_state(name)
    path.write_bytes(damaged_data := DAMAGES[damage](path.read_bytes()))
    result = COMPONENTS[name].use(path.parent)
    assert read_damaged_copies(path) == [damaged_data]
    assert any(problem.cause.startswith(f"{name} was damaged") for problem in list_damage_problems([path.parent]))
    if name in DATABASE_NAMES and damage == "end overwritten":
        assert result > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", COMPONENTS)
def test_one_changed_byte_raises_nothing(copy_state, name):
    rng = random.Random(name)
    for _ in range(5):
        path = copy_state(name)
        data = bytearray(path.read_bytes())
        offset = rng.choice([offset for offset in rng.choices(range(len(data)), k=2000) if data[offset]])
        data[offset] ^= 1 << rng.randrange(8)
        path.write_bytes(data)
        COMPONENTS[name].use(path.parent)


@pytest.mark.parametrize(
    ("name", "statement", "lost_count"),
    [
        ("labels.sqlite", "UPDATE blocks SET data = substr(data, 1, 20) WHERE rowid = 1", 1),
        ("labels.sqlite", "UPDATE labels SET exception = replace(exception, '10.', '1x.') WHERE id = 2", 1),
        ("recent.sqlite", "UPDATE blocks SET data = x'00' WHERE offset = (SELECT min(offset) FROM blocks)", 1),
        (
            "baseline.sqlite",
            "UPDATE conversations SET record = '[' WHERE key = (SELECT min(key) FROM conversations)",
            1,
        ),
        ("outbox.sqlite", "UPDATE records SET data = x'00'", 0),
        ("history.sqlite", "UPDATE incidents SET record = replace(record, '{', '[') WHERE number = 1", 1),
        ("history.sqlite", "UPDATE devices SET record = replace(record, 'online', 'onlinf')", 0),
    ],
)
def test_damaged_record_is_set_aside_once_and_the_others_remain(copy_state, name, statement, lost_count):
    path = copy_state(name)
    with closing(sqlite3.connect(path)) as connection, connection:
        assert connection.execute(statement).rowcount == 1
    assert COMPONENTS[name].use(path.parent) == RECORD_COUNT - lost_count
    assert len(Path(f"{path}.damaged-records").read_text().splitlines()) == 1
    assert [problem.cause.partition(" was")[0] for problem in list_damage_problems([path.parent])] == [
        f"A record in {name}"
    ]


def test_truncated_alert_log_does_not_spoil_the_next_alert(tmp_path):
    (path := tmp_path / "eve.json").write_text('{"first": 1}\n{"sec')
    for _ in range(2):
        with closing(EveFile(path, 1 << 20)) as eve_file:
            eve_file.write_alert(b"{}")
    assert path.read_text().splitlines() == ['{"first": 1}', '{"sec', "{}", "{}"]


@pytest.mark.parametrize("wrong_field", [{"chain_id": 99}, {"owner": fixtures.GATEWAY_KEYS[0].address}])
def test_start_with_a_wrong_anchor_sets_no_file_aside(tmp_path, wrong_field):
    create_model_files(tmp_path)
    create_journal(tmp_path)
    contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    anchor = msgspec.structs.replace(fixtures.ANCHOR, **wrong_field)
    (updater := ModelUpdater(anchor, tmp_path, [], lambda _: lambda: None)).restore_model()
    follower = ChainFollower(SimpleNamespace(anchor=anchor), None, tmp_path)
    assert (updater.installed_model, follower.journal) == (None, Journal(anchor))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == contents
