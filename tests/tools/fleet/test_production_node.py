"""The owner's commands on a node that limits log ranges and request rates, or that fails during a command."""

from contextlib import ExitStack

import pytest

from chain.errors import UnreachableError
from chain.ethereum import rpc_client
from chain.ethereum.registry import Registry
from chain.ethereum.rpc_client import EthereumClient
from chain.keys import SigningKey
from tests.support.fleet import invoke_cli, load_owner, raise_unreachable
from tests.support.rpc_proxy import run_rpc_proxy
from tests.support.services import call_rpc
from tools.doctor.chain import check_chain
from tools.embedded.ports import reserve_port
from tools.fleet.directory_publisher import DirectoryPublisher
from tools.fleet.owner_directory import OwnerDirectory

pytestmark = pytest.mark.slow


@pytest.fixture
def proxy(chain):
    with run_rpc_proxy(chain) as proxy:
        yield proxy


@pytest.fixture
def owner_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return OwnerDirectory(tmp_path / "fleet")


@pytest.fixture
def reserve_address():
    with ExitStack() as stack:
        yield lambda: f"127.0.0.1:{stack.enter_context(reserve_port())}"


@pytest.fixture
def init_command(proxy, reserve_address):
    return f"init --chain {proxy.url} --ipfs blocks --fund --site a={reserve_address()}"


def interrupt_command(command, monkeypatch, method_name):
    with monkeypatch.context() as patch:
        patch.setattr(Registry, method_name, raise_unreachable)
        with pytest.raises(UnreachableError, match="simulated outage"):
            invoke_cli(command)


@pytest.mark.parametrize("has_historical_state", [True, False])
def test_old_fleet_enrolls_revokes_rotates_rolls_back_and_verifies(
    chain, proxy, owner_directory, init_command, reserve_address, monkeypatch, has_historical_state
):
    monkeypatch.setattr(rpc_client, "RETRY_DELAYS_SECONDS", (0,) * len(rpc_client.RETRY_DELAYS_SECONDS))
    # No gateway runs, and `revoke` changes the roster only after one has confirmed.
    monkeypatch.setattr(DirectoryPublisher, "_call_gateways", lambda *_: {})
    proxy.max_block_range, proxy.rate_limit_probability, proxy.has_historical_state = 1_000, 0.2, has_historical_state
    invoke_cli(init_command)
    proxy.block_scale = 2_000
    call_rpc(chain, "anvil_mine", hex(50))
    for command, max_request_count in [
        (f"enroll gateway b={reserve_address()} --fund", 80),
        ("revoke b", 80),
        ("rotate", 80),
        ("rollback 0", 80),
        ("verify fleet/kits/a/gateway.toml --ipfs blocks", 80 if has_historical_state else 300),
    ]:
        proxy.methods.clear()
        output = invoke_cli(command)
        assert len(proxy.methods) <= max_request_count, command
    assert "Verified rounds 0 to 4" in output


@pytest.mark.parametrize("method_name", ["set_roster", "commit_certificate"])
def test_repeated_init_pays_for_one_contract(chain, owner_directory, init_command, monkeypatch, method_name):
    interrupt_command(init_command, monkeypatch, method_name)
    invoke_cli(init_command)
    owner_address = SigningKey.from_file(owner_directory.owner_key_path).address
    transaction_count = EthereumClient(chain).request_quantity("eth_getTransactionCount", owner_address, "latest")
    assert transaction_count == 3  # deployment, roster and genesis
    assert load_owner(owner_directory).registry.get_head_round() == 0


def test_interrupted_enrollment_is_diagnosed_and_resumed(
    proxy, owner_directory, init_command, reserve_address, monkeypatch
):
    invoke_cli(init_command)
    command, anchor = f"enroll witness w={reserve_address()} --offline", owner_directory.read_inventory().anchor
    interrupt_command(command, monkeypatch, "commit_certificate")
    assert "the head is signed under epoch 1" in check_chain(proxy.url, anchor).detail
    assert "In epoch 2" in invoke_cli(command)
    assert "at round 1" in check_chain(proxy.url, anchor).detail
