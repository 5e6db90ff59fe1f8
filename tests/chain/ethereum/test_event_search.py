"""Reads of old records from a node that limits log ranges."""

import pytest

from chain.ethereum.registry import Registry
from chain.stores.store import DirectoryStore
from fog_gateway.ledger import chain_follower
from fog_gateway.ledger.block_store import BlockCache
from fog_gateway.ledger.chain_follower import ChainFollower
from tests.support.rpc_proxy import run_rpc_proxy
from tests.support.services import call_rpc, run_anvil
from tests.support.signed_records import OWNER_KEY, deploy_registry, make_certificate, make_head


@pytest.fixture(scope="module")
def node_url():
    with run_anvil() as url:
        yield url


@pytest.fixture
def proxy(node_url):
    with run_rpc_proxy(node_url) as proxy:
        proxy.block_scale, proxy.max_block_range = 10_000, 1_000
        yield proxy


@pytest.fixture
def writer(node_url):
    return deploy_registry(node_url)


def commit_rounds(registry, rounds):
    for round_number in rounds:
        registry.commit_certificate(make_certificate(registry.anchor, make_head(round_number)), OWNER_KEY)


@pytest.mark.parametrize("range_error_status", [200, 400, 413])
def test_request_count_is_logarithmic_with_historical_state(proxy, writer, range_error_status):
    commit_rounds(writer, range(1, 5))
    proxy.block_scale, proxy.range_error_status = 10_000_000, range_error_status
    assert Registry(proxy.url, writer.anchor).get_certificate(2).head == make_head(2)
    assert len(proxy.methods) < 25


@pytest.mark.parametrize("rounds", [range(9), range(8, -1, -1)], ids=["ascending", "descending"])
def test_consecutive_rounds_are_read_in_one_pass_without_historical_state(proxy, writer, rounds):
    commit_rounds(writer, range(1, 9))
    proxy.has_historical_state = False
    reader = Registry(proxy.url, writer.anchor)
    assert [reader.get_certificate(number).head for number in rounds] == [make_head(number) for number in rounds]
    assert proxy.methods.count("eth_getLogs") <= 100 + len(rounds) + 4  # ranges, rounds and rejections


def test_cached_position_is_discarded_after_a_reorganization(node_url, proxy, writer):
    reader, snapshot = Registry(proxy.url, writer.anchor), call_rpc(node_url, "evm_snapshot")
    commit_rounds(writer, [1])
    reader.get_certificate(1)
    call_rpc(node_url, "evm_revert", snapshot)
    call_rpc(node_url, "evm_mine")
    commit_rounds(writer, [1, 2])
    assert reader.get_certificate(1).head == make_head(1)


@pytest.fixture
def follower(proxy, writer, tmp_path):
    return ChainFollower(Registry(proxy.url, writer.anchor), BlockCache(DirectoryStore(tmp_path), ()))


def test_gateway_that_missed_rounds_keeps_its_journal(writer, follower):
    follower.sync_journal()
    commit_rounds(writer, [1, 2, 3])
    follower.sync_journal()
    assert [certificate.head.round for certificate in follower.journal.certificates] == [0, 1, 2, 3]


def test_idle_poll_is_one_request(proxy, writer, follower):
    follower.poll_state()
    proxy.methods.clear()
    follower.poll_state()
    assert proxy.methods == ["eth_call"]
    commit_rounds(writer, [1])
    follower.poll_state()
    assert follower.journal.certificates[-1].head == make_head(1)


def test_logs_are_read_again_after_the_sync_interval(proxy, follower, monkeypatch):
    monkeypatch.setattr(chain_follower, "MAX_SYNC_INTERVAL_SECONDS", 0)
    follower.poll_state()
    proxy.methods.clear()
    follower.poll_state()
    assert "eth_getLogs" in proxy.methods
