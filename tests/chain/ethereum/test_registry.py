"""The registry client with a slow, unreachable or faulty node. tests/contracts covers working nodes."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from chain.errors import ChainError, RejectedError, UnreachableError
from chain.ethereum import rpc_client, transactions
from chain.ethereum.registry import Registry, fund_accounts
from chain.records.roster import Anchor
from tests.support.environment import wait_until
from tests.support.rpc_proxy import make_rpc_error, run_rpc_proxy
from tests.support.services import call_rpc, run_anvil
from tests.support.signed_records import (
    GATEWAY_ADDRESSES,
    NON_MEMBER_KEY,
    OWNER_KEY,
    deploy_registry,
    make_certificate,
    make_head,
)
from tests.support.stub_http_server import reserve_closed_port, run_stub_server

ANCHOR = Anchor(1, "0x" + "c0" * 20, OWNER_KEY.address)


def test_commit_reverted_within_a_block_reports_the_revert_reason():
    with run_anvil() as url, ThreadPoolExecutor(2) as pool:
        registry = deploy_registry(url)
        call_rpc(url, "evm_setAutomine", False)
        # One key sends both, so the two threads must also take different nonces.
        futures = [
            pool.submit(registry.commit_certificate, make_certificate(registry.anchor, make_head(1)), OWNER_KEY)
            for _ in range(2)
        ]
        wait_until(lambda: call_rpc(url, "txpool_status")["pending"] == "0x2")
        call_rpc(url, "evm_mine")
        (error,) = [future.exception() for future in futures if future.exception()]
    assert isinstance(error, RejectedError)
    assert "WrongRound(expected=2, given=1)" in str(error)


def test_reverted_chain_accepts_stored_certificate_from_any_sender():
    with run_anvil() as url:
        registry = deploy_registry(url)
        snapshot = call_rpc(url, "evm_snapshot")
        registry.commit_certificate(make_certificate(registry.anchor, make_head(1)), OWNER_KEY)
        stored_certificate = registry.get_certificate()
        call_rpc(url, "evm_revert", snapshot)
        assert registry.get_head_round() == 0
        registry.commit_certificate(stored_certificate, NON_MEMBER_KEY)
        assert registry.get_certificate() == stored_certificate


def test_reading_the_chain_imports_neither_web3_nor_py_evm():
    code = "import sys, chain.ethereum.registry; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"web3", "eth_account", "eth", "py_ecc"} & set(module_names)


def test_funding_fails_without_funder_or_unlocked_account():
    with run_anvil("--accounts", "0") as url, pytest.raises(ChainError, match="no unlocked account"):
        fund_accounts(url, [OWNER_KEY.address])


def test_unreachable_node_error_omits_credentials():
    with (
        reserve_closed_port() as port,
        pytest.raises(UnreachableError, match=f"127.0.0.1:{port} .*Start the node") as error_info,
    ):
        Registry(f"http://me:secret@127.0.0.1:{port}/v3/secret", ANCHOR).verify_anchor()
    assert "secret" not in str(error_info.value)


@pytest.mark.parametrize(
    "response_body",
    [b"", b"<html>", b"\xff", b"[]", b"{}", b'{"result": 5}', b'{"result": "0x12"}', b'{"error": {"data": "0xz"}}'],
)
def test_malformed_response_raises_chain_error(response_body):
    with run_stub_server(lambda: [response_body]) as url, pytest.raises(ChainError):
        Registry(url, ANCHOR).get_head_round()


def test_forbidden_host_error_names_the_allowlist():
    with (
        run_stub_server(lambda: [b"invalid host specified"], status=403) as url,
        pytest.raises(UnreachableError, match=r"invalid host specified.*--host-allowlist"),
    ):
        Registry(url, ANCHOR).get_head_round()


def test_persistent_rate_limit_is_reported(monkeypatch):
    monkeypatch.setattr(rpc_client, "RETRY_DELAYS_SECONDS", (0, 0))
    with run_stub_server(list, status=429) as url, pytest.raises(UnreachableError, match="limits the request rate"):
        Registry(url, ANCHOR).get_head_round()


@pytest.mark.parametrize(
    ("method", "response", "is_executed"),
    [
        ("eth_getTransactionReceipt", make_rpc_error("transaction indexing is in progress"), False),
        ("eth_sendRawTransaction", make_rpc_error("project ID request rate exceeded"), False),
        ("eth_sendRawTransaction", (429, ""), False),
        ("eth_sendRawTransaction", (504, ""), True),
    ],
)
def test_deployment_succeeds_despite_one_failed_request(method, response, is_executed):
    with run_anvil() as url, run_rpc_proxy(url) as proxy:
        fund_accounts(url, [OWNER_KEY.address])

        def fail_first_request(request):
            if request["method"] != method or proxy.methods.count(method) > 1:
                return None
            if is_executed:
                proxy.forward_request(request)
            return response

        proxy.intercept_request = fail_first_request
        assert Registry.deploy_contract(proxy.url, OWNER_KEY, GATEWAY_ADDRESSES).get_roster().epoch == 1
        assert call_rpc(url, "eth_getTransactionCount", OWNER_KEY.address, "latest") == "0x2"


def test_second_call_outbids_the_last_attempt_of_the_first(monkeypatch):
    monkeypatch.setattr(transactions, "ATTEMPT_TIMEOUT_SECONDS", 0)
    with run_anvil() as url:
        registry = deploy_registry(url)
        call_rpc(url, "evm_setAutomine", False)
        pending_prices = []
        for _ in range(2):
            with pytest.raises(UnreachableError, match="did not mine"):
                registry.commit_certificate(make_certificate(registry.anchor, make_head(1)), OWNER_KEY)
            (transactions_by_nonce,) = call_rpc(url, "txpool_content")["pending"].values()
            pending_prices += [int(transaction["gasPrice"], 16) for transaction in transactions_by_nonce.values()]
    first_price, second_price = pending_prices
    assert second_price > 2 * first_price


@pytest.mark.parametrize(("hardfork", "message"), [("london", "shanghaiTime"), ("shanghai", r"block\.number")])
def test_incompatible_chain_is_rejected_before_any_transaction(hardfork, message):
    with run_anvil("--hardfork", hardfork) as url, run_rpc_proxy(url) as proxy:
        fund_accounts(url, [OWNER_KEY.address])
        # As on Arbitrum, the node's block number is unrelated to the EVM's.
        proxy.intercept_request = lambda request: (
            request["method"] == "eth_blockNumber" and (200, {"result": "0xfffff"})
        )
        with pytest.raises(RejectedError, match=message):
            Registry.deploy_contract(proxy.url, OWNER_KEY, GATEWAY_ADDRESSES)
        assert "eth_sendRawTransaction" not in proxy.methods
