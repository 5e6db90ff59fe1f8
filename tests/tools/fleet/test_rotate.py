"""`blockhfl rotate` on anvil. Forged handovers are tested with the contract, the ledger and the updater."""

import shutil
import stat
from contextlib import ExitStack

import pytest
from web3 import HTTPProvider

from chain.errors import RejectedError, UnreachableError
from chain.ethereum.registry import DEFAULT_BALANCE_WEI, Registry
from chain.ethereum.rpc_client import EthereumClient
from chain.keys import SigningKey
from chain.records import roster
from chain.records.roster import Roster
from tests.support import fixtures
from tests.support.command import read_until, start_command
from tests.support.fleet import invoke_cli, load_owner, raise_unreachable, snapshot_files
from tests.support.signed_records import ATTACKER_KEY
from tools.embedded.ports import reserve_port
from tools.errors import RunError
from tools.fleet.owner_directory import OwnerDirectory
from tools.fleet.releases import ModelRelease

pytestmark = pytest.mark.slow


@pytest.fixture
def owner_directory(chain, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:
        dial, http, broker = (f"127.0.0.1:{stack.enter_context(reserve_port())}" for _ in range(3))
        invoke_cli(f"init --chain {chain} --ipfs blocks --fund --site a={dial},http={http},broker={broker}")
        yield OwnerDirectory(tmp_path / "fleet")


def get_chain_owner(owner_directory):
    fleet = owner_directory.read_inventory()
    return Registry(fleet.chain, fleet.anchor).get_roster().get_owner(fleet.anchor)


def test_running_nodes_accept_the_new_key_with_unchanged_kits(owner_directory, tmp_path):
    invoke_cli("enroll agent pi --site a --offline")
    kits = shutil.copytree(owner_directory.path / "kits", tmp_path / "kits")
    with (
        start_command("gateway", kits / "a" / "gateway.toml"),
        start_command("agent", kits / "pi" / "agent.toml") as agent,
    ):
        read_until(agent, '"round":0,"cid"')
        before = snapshot_files(OwnerDirectory(owner_directory.path / "kits"))
        invoke_cli("rotate")
        assert snapshot_files(OwnerDirectory(owner_directory.path / "kits")) == before
        read_until(agent, '"round":1,"cid"')
        invoke_cli("publish --add-class Ransomware")
        read_until(agent, '"round":2,"cid"')
        invoke_cli("rotate")
        invoke_cli("rollback 0")
        read_until(agent, f'"round":4,"cid":"{load_owner(owner_directory).registry.get_certificate(0).head.model}"')
    output = invoke_cli(["verify", str(kits / "a" / "gateway.toml")])
    assert "Verified rounds 0 to 4" in output
    assert output.endswith(f"rotated to {SigningKey.from_file(owner_directory.owner_key_path).address}.\n")


def test_backup_with_a_retired_key_is_rejected(chain, owner_directory, tmp_path):
    shutil.copytree(owner_directory.path, tmp_path / "backup")
    old_key = SigningKey.from_file(owner_directory.owner_key_path)
    invoke_cli("rotate")
    assert "In epoch 3" in invoke_cli("enroll witness w=192.0.2.9 --offline")
    assert (
        EthereumClient(chain).request_quantity("eth_getBalance", old_key.address, "latest") < DEFAULT_BALANCE_WEI / 1000
    )
    assert not any(old_key.secret.hex().encode() in data for data in snapshot_files(owner_directory).values())
    for command in ("rollback 0", "rotate", "enroll witness x=192.0.2.8 --offline"):
        with pytest.raises(RunError, match=f"is retired: .* rotated to {get_chain_owner(owner_directory)}"):
            invoke_cli(f"{command} --fleet backup")


@pytest.mark.parametrize(
    "failing_function",
    [
        "tools.fleet.rotate.transfer_balance",
        "chain.ethereum.registry.Registry.set_roster",
        "chain.ethereum.registry.Registry.commit_certificate",
        "wire.storage.state_file.write_record",
        "pathlib.Path.unlink",
    ],
)
def test_second_run_resumes_an_interrupted_rotation(owner_directory, monkeypatch, failing_function):
    with monkeypatch.context() as patch, pytest.raises(UnreachableError):
        patch.setattr(failing_function, raise_unreachable)
        invoke_cli("rotate")
    successor = SigningKey.from_file(owner_directory.next_key_path)
    assert stat.S_IMODE(owner_directory.next_key_path.stat().st_mode) == 0o600
    with pytest.raises(RunError, match="unfinished"):
        invoke_cli("rollback 0")
    assert f"From epoch 2 the owner is {successor.address}" in invoke_cli("rotate")
    assert (
        SigningKey.from_file(owner_directory.owner_key_path).address
        == get_chain_owner(owner_directory)
        == successor.address
    )
    assert "round 2" in invoke_cli("rollback 0")


def test_rotation_lost_by_the_chain_is_resubmitted(chain, owner_directory):
    provider = HTTPProvider(chain)
    snapshot_id = provider.make_request("evm_snapshot", [])["result"]
    invoke_cli("rotate")
    assert provider.make_request("evm_revert", [snapshot_id])["result"]
    with pytest.raises(RunError, match="chain is missing the last rotation"):
        invoke_cli("rollback 0")
    with pytest.raises(RejectedError, match="Send it funds"):
        invoke_cli("rotate")
    invoke_cli("rotate --fund")
    assert get_chain_owner(owner_directory) == SigningKey.from_file(owner_directory.owner_key_path).address
    assert "round 2" in invoke_cli("rollback 0")


def test_back_to_removes_an_attackers_gateway_and_model(owner_directory):
    attacker = load_owner(owner_directory)
    registry, original_gateways = attacker.registry, attacker.registry.get_roster().gateways
    registry.set_roster(Roster.create_signed(registry.anchor, attacker.key, 2, [ATTACKER_KEY.address]), attacker.key)
    attacker.publish_release(lambda: ModelRelease(fixtures.GENESIS_MODEL, fixtures.VALIDATION_SET))
    with pytest.raises(RunError, match=f"names {ATTACKER_KEY.address}.*--back-to"):
        invoke_cli("rotate")
    invoke_cli("rotate --back-to 0")
    assert registry.get_roster().gateways == original_gateways
    assert registry.get_certificate().head.model == registry.get_certificate(0).head.model


def test_resumed_rotation_retains_its_rollback_round(owner_directory, monkeypatch):
    attacker = load_owner(owner_directory)
    attacker.publish_release(lambda: ModelRelease(fixtures.GENESIS_MODEL, fixtures.VALIDATION_SET))
    with monkeypatch.context() as patch, pytest.raises(UnreachableError):
        patch.setattr(Registry, "commit_certificate", raise_unreachable)
        invoke_cli("rotate --back-to 0")
    invoke_cli("rotate")
    registry = attacker.registry
    assert registry.get_certificate().head.model == registry.get_certificate(0).head.model

    invoke_cli("publish --add-class Ransomware")
    published = registry.get_certificate().head.model
    invoke_cli("rotate")
    assert registry.get_certificate().head.model == published


def test_rotation_over_the_handover_limit_leaves_the_owner_directory_usable(owner_directory, monkeypatch):
    monkeypatch.setattr(roster, "MAX_HANDOVERS", 0)
    with pytest.raises(RejectedError, match="the limit"):
        invoke_cli("rotate")
    assert "round 1" in invoke_cli("rollback 0")
