"""`blockhfl backup` and `blockhfl restore` on an agent's kit. tests/tools/site has the backup of a running site."""

import json
import random
import shutil
import sqlite3
import subprocess
import threading
import zipfile
from contextlib import closing, suppress

import pytest

from edge_agent.settings import AgentSettings
from fog_gateway.membership.certificate_authority import get_tls_paths
from tests.support.command import COMMAND, run_command
from tests.support.fixtures import ANCHOR
from tests.support.fleet import invoke_cli
from tests.support.role_environment import create_role_environment
from tools.backup.archive import MANIFEST_NAME
from tools.backup.create import create_backup
from tools.backup.restore import restore_backup
from tools.errors import RunError
from tools.fleet.config_files import encode_commented_toml
from wire.settings.loader import load_settings
from wire.settings.sections import GatewayEndpoint
from wire.storage.sqlite import open_connection

SCHEMA_SQL = "CREATE TABLE items (value)"


def write_kit(kit_directory, state_directory):
    gateway, tls = GatewayEndpoint(name="site", dial="127.0.0.1:1"), get_tls_paths(kit_directory)
    settings = AgentSettings(name="pi", state=state_directory, anchor=ANCHOR, tls=tls, gateway=gateway)
    for directory in (kit_directory, state_directory / "empty"):
        directory.mkdir(parents=True, exist_ok=True)
    (kit_directory / "agent.toml").write_bytes(encode_commented_toml(settings, kit_directory))
    tls.key.write_text("secret")
    with closing(open_connection(state_directory / "labels.sqlite", SCHEMA_SQL)) as database, database:
        database.execute("INSERT INTO items VALUES ('label')")
    return kit_directory


def read_values(path):
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return [value for (value,) in database.execute("SELECT value FROM items")]


def read_tree(directory):
    return {path.relative_to(directory): path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.fixture
def kit(tmp_path):
    return write_kit(tmp_path / "pi", tmp_path / "pi" / "state")


@pytest.fixture
def backup_path(kit, tmp_path):
    create_backup(kit, tmp_path / "pi.zip", {})
    return tmp_path / "pi.zip"


def test_kit_is_restored_with_private_files_and_without_transient_ones(kit, tmp_path, monkeypatch):
    (kit / "cache").mkdir()
    (kit / "state" / "loop").symlink_to(kit)
    monkeypatch.chdir(kit)
    for name in ("first.zip", "second.zip", "second.zip"):
        invoke_cli(["backup", "-o", name])
    invoke_cli(["restore", "second.zip", str(restored := tmp_path / "new" / "pi")])
    assert sorted(map(str, read_tree(restored))) == [
        "agent.toml",
        "state",
        "state/empty",
        "state/labels.sqlite",
        "tls.key",
    ]
    assert (restored / "agent.toml").read_bytes() == (kit / "agent.toml").read_bytes()
    assert read_values(restored / "state" / "labels.sqlite") == ["label"]
    assert not any(path.stat().st_mode & 0o077 for path in (kit / "second.zip", restored, *restored.rglob("*")))


def test_kit_that_is_named_like_a_side_file_is_included(tmp_path):
    write_kit(kit := tmp_path / "fleet" / "kits" / "plant-shm", kit / "state")
    (tmp_path / "fleet" / "fleet.toml").touch()
    create_backup(tmp_path / "fleet", tmp_path / "fleet.zip", {})
    restore_backup(tmp_path / "fleet.zip", tmp_path / "restored")
    assert (tmp_path / "restored" / "kits" / "plant-shm" / "tls.key").read_text() == "secret"


def test_restored_site_names_its_own_registry_and_keeps_a_remote_store(tmp_path):
    (registry_path := tmp_path / "site" / "standalone" / "registry.sqlite").parent.mkdir(parents=True)
    registry_path.touch()
    (tmp_path / "site" / "site.json").touch()
    settings_text = f'chain = "sqlite:{registry_path}"\nstore = "http://127.0.0.1:5001"  # ours\n'
    (tmp_path / "site" / "gateway.toml").write_text(settings_text)
    create_backup(tmp_path / "site", tmp_path / "site.zip", {})
    restore_backup(tmp_path / "site.zip", restored := tmp_path / "restored")
    assert (restored / "gateway.toml").read_text() == settings_text.replace(str(tmp_path / "site"), str(restored))


@pytest.mark.parametrize("is_from_variable", [False, True])
def test_external_state_is_included_and_not_shared_with_the_original(tmp_path, is_from_variable):
    kit = write_kit(tmp_path / "pi", tmp_path / "usb")
    if is_from_variable:
        write_kit(kit, kit / "state")
    (tmp_path / "usb" / "rules.key").write_text("key")
    create_backup(kit, tmp_path / "pi.zip", {"BLOCKHFL_STATE": str(tmp_path / "usb")} if is_from_variable else {})
    restore_backup(tmp_path / "pi.zip", tmp_path / "restored")
    state = load_settings(tmp_path / "restored" / "agent.toml", AgentSettings).state
    assert state.is_relative_to(tmp_path / "restored") and (state / "rules.key").read_text() == "key"


def test_databases_are_consistent_while_another_process_writes(kit, tmp_path):
    stop_requested, has_written = threading.Event(), threading.Event()

    def append_values():
        with closing(open_connection(kit / "state" / "unknown-store", SCHEMA_SQL)) as database:
            for value in range(0, 1_000_000, 2):
                with database:
                    database.executemany("INSERT INTO items VALUES (?)", [[value], [value + 1]])
                has_written.set()
                if stop_requested.wait(0.001):
                    return

    (writer := threading.Thread(target=append_values)).start()
    try:
        has_written.wait()
        run_command("backup", kit, "-o", tmp_path / "pi.zip")
    finally:
        stop_requested.set()
        writer.join()
    restore_backup(tmp_path / "pi.zip", tmp_path / "restored")
    values = read_values(tmp_path / "restored" / "state" / "unknown-store")
    assert values and values == list(range(len(values) // 2 * 2))


def test_damaged_database_is_copied_as_it_is(kit, tmp_path, caplog):
    path = kit / "state" / "labels.sqlite"
    path.write_bytes(content := path.read_bytes()[:100] + bytes(range(256)) * 20)
    create_backup(kit, tmp_path / "pi.zip", {})
    restore_backup(tmp_path / "pi.zip", tmp_path / "restored")
    assert (tmp_path / "restored" / "state" / "labels.sqlite").read_bytes() == content
    assert "labels.sqlite is damaged" in caplog.text


@pytest.mark.parametrize("name", ["labels.sqlite", "labels.sqlite.damaged-1"])
def test_damaged_database_keeps_its_write_ahead_log(kit, tmp_path, name):
    with closing(open_connection(tmp_path / "source", SCHEMA_SQL)) as database:
        with database:
            database.execute("INSERT INTO items VALUES ('only in the log')")
        shutil.copy(tmp_path / "source-wal", kit / "state" / f"{name}-wal")
    (kit / "state" / name).write_bytes(bytes(4096))
    create_backup(kit, tmp_path / "pi.zip", {})
    restore_backup(tmp_path / "pi.zip", tmp_path / "restored")
    assert b"only in the log" in (tmp_path / "restored" / "state" / f"{name}-wal").read_bytes()


def test_restore_warns_of_an_older_privacy_ledger(kit, backup_path, tmp_path):
    assert "privacy" not in invoke_cli(["restore", str(backup_path), str(tmp_path / "first")]).replace(
        str(tmp_path), ""
    )
    (kit / "state" / "privacy.json").write_text("{}")
    create_backup(kit, backup_path, {})
    assert "spent privacy budget" in invoke_cli(["restore", str(backup_path), str(tmp_path / "second")])


def test_backup_replaces_no_other_file_and_needs_a_node(kit, tmp_path):
    files = read_tree(tmp_path)
    with pytest.raises(RunError, match="is not a backup"):
        create_backup(kit, kit / "state" / "labels.sqlite", {})
    with pytest.raises(RunError, match=r"has none of gateway\.toml"):
        create_backup(kit / "state", tmp_path / "pi.zip", {})
    assert read_tree(tmp_path) == files


def test_restore_changes_nothing_in_existing_state_or_without_its_backup(kit, backup_path, tmp_path):
    files = read_tree(tmp_path)
    with pytest.raises(RunError, match="is not empty"):
        restore_backup(backup_path, kit)
    assert "does not exist" in invoke_cli(["restore", str(tmp_path / "missing.zip"), str(kit)], exit_code=2)
    assert read_tree(tmp_path) == files


def test_damaged_backup_is_restored_whole_or_not_at_all(backup_path, tmp_path):
    restore_backup(backup_path, tmp_path / "expected")
    content, rng, failure_count = backup_path.read_bytes(), random.Random(0), 0
    for index in range(200):
        offset, directory = rng.randrange(len(content)) if index else 0, tmp_path / "restored"
        suffix = bytes([content[offset] ^ 1 << rng.randrange(8)]) + content[offset + 1 :] if index % 4 else b""
        backup_path.write_bytes(content[:offset] + suffix)
        with suppress(RunError):
            restore_backup(backup_path, directory)
            assert read_tree(directory) == read_tree(tmp_path / "expected")
            shutil.rmtree(directory)
            continue
        failure_count += 1
        assert not directory.exists()
    assert failure_count > 100


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"files": ["../outside"]}, "unsafe path"),
        ({"files": ["{directory}/outside"]}, "unsafe path"),
        ({"directories": ["state/../../outside"]}, "unsafe path"),
        ({"files": ["absent"]}, "damaged"),
        ({"version": 2}, "later release"),
    ],
)
def test_invalid_manifest_is_rejected(tmp_path, changes, expected_message):
    manifest = json.dumps({"version": 1, "time": 0, "directories": [], "files": []} | changes)
    with zipfile.ZipFile(tmp_path / "pi.zip", "w") as archive:
        archive.writestr(MANIFEST_NAME, manifest.replace("{directory}", str(tmp_path)))
        for name in ("../outside", f"{tmp_path}/outside"):
            archive.writestr(f"files/{name}", "content")
    with pytest.raises(RunError, match=expected_message):
        restore_backup(tmp_path / "pi.zip", tmp_path / "restored")
    assert [path.name for path in tmp_path.iterdir()] == ["pi.zip"]


@pytest.mark.slow
def test_commands_need_no_extra(kit, tmp_path):
    python = create_role_environment(tmp_path / "environment")
    for arguments in (["backup", kit, "-o", "pi.zip"], ["restore", "pi.zip", "restored"]):
        subprocess.run([python, *COMMAND[1:], *arguments], cwd=tmp_path, check=True)
    assert read_values(tmp_path / "restored" / "state" / "labels.sqlite") == ["label"]
