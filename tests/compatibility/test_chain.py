"""The current owner commands read and extend a contract that release 0.1.0 deployed."""

import pytest

from chain.ethereum.registry import Registry
from chain.keys import SigningKey
from tests.compatibility.fixtures import copy_fixture, invoke_command, read_json, serve_release_chain, update_settings
from tools.fleet.owner_directory import OwnerDirectory

FIRST_OWNER = "0x050c80a07b8c1a324ffd1e8c63c6fb0bdec212d9"
SECOND_OWNER = "0x6b490b3c753dcc23699d77ed5883b5eb607b10bd"
THIRD_OWNER = "0xddb66d72db91277de827977454397f0de4af0429"
NORTH_ADDRESS = "0x229b64d1ecfdb020bd75daec4e0cac64b1427e0f"
SOUTH_ADDRESS = "0xc713f561b28d290d55fec791f4b48161955429d2"


@pytest.fixture
def store_directory(tmp_path):
    return copy_fixture("store", tmp_path)


def test_replayed_chain_deploys_release_artifact():
    bytecode = read_json("chain/Registry.json")["bytecode"].removeprefix("0x")
    assert sum(bytecode in str(request["params"]) for request in read_json("chain/transactions.json")) == 1


def test_registry_reads_rosters(owner_directory, chain_url):
    anchor = OwnerDirectory(owner_directory).read_inventory().anchor
    rosters = [Registry(chain_url, anchor).get_roster(epoch) for epoch in (1, 2, 3, 4)]
    assert [(roster.gateways, roster.quorum, roster.get_owner(anchor)) for roster in rosters] == [
        ((NORTH_ADDRESS,), 1, FIRST_OWNER),
        ((NORTH_ADDRESS, SOUTH_ADDRESS), 2, FIRST_OWNER),
        ((NORTH_ADDRESS,), 1, FIRST_OWNER),
        ((NORTH_ADDRESS,), 1, SECOND_OWNER),
    ]


def test_interrupted_rotation_files_load(owner_directory):
    owner = OwnerDirectory(owner_directory)
    assert [handover.owner for handover in owner.read_succession()] == [SECOND_OWNER]
    assert SigningKey.from_file(owner.owner_key_path).address == SECOND_OWNER
    assert SigningKey.from_file(owner.next_key_path).address == THIRD_OWNER
    assert owner.read_rollback_round(THIRD_OWNER) == 1


def test_owner_finishes_rotation_publishes_and_enrolls(owner_directory, store_directory):
    with serve_release_chain() as url:
        gateway_settings = owner_directory / "kits/north/gateway.toml"
        for path in (owner_directory / "fleet.toml", gateway_settings):
            update_settings(path, chain=url, store=str(store_directory))
        assert "Verified rounds 0 to 5" in invoke_command("verify", gateway_settings)

        assert THIRD_OWNER in invoke_command("rotate", "--fleet", owner_directory)
        invoke_command("publish", "--add-class", "Ransomware", "--fleet", owner_directory)
        invoke_command("enroll", "agent", "jetson", "--site", "north", "--offline", "--fleet", owner_directory)

        output = invoke_command("verify", gateway_settings)
    assert "Verified rounds 0 to 7" in output
    assert THIRD_OWNER in output
    assert (owner_directory / "kits/jetson/tls.pem").exists()
