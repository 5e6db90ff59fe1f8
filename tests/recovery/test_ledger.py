"""The chain follower and writer on anvil, whose development methods can revert and stall the chain."""

import contextlib
import itertools
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from chain.cid import compute_cid
from chain.errors import NotFoundError, RejectedError, UnreachableError
from chain.ethereum import rpc_client, transactions
from chain.ethereum.registry import Registry
from chain.http_client import BoundedHttpClient
from chain.records.roster import Anchor, Roster
from chain.stores.store import DirectoryStore
from fog_gateway.ledger import journal
from fog_gateway.ledger.block_store import BlockCache
from fog_gateway.ledger.chain_follower import ChainFollower
from fog_gateway.ledger.chain_writer import resubmit_records
from tests.support.environment import wait_until
from tests.support.services import call_rpc, run_anvil
from tests.support.signed_records import (
    ATTACKER_KEY,
    GATEWAY_ADDRESSES,
    NON_MEMBER_KEY,
    OWNER_KEY,
    SUCCESSOR_KEY,
    deploy_registry,
    make_certificate,
    make_forged_certificates,
    make_head,
    make_owner_certificate,
    make_rotated_roster,
)
from tests.support.stub_http_server import generate_slow_chunks, run_stub_server

pytestmark = pytest.mark.slow

ANCHOR = Anchor(1, "0x" + "c0" * 20, OWNER_KEY.address)


@pytest.fixture
def registry():
    with run_anvil() as url:
        yield deploy_registry(url)


@pytest.fixture
def start_follower(registry, tmp_path):
    """Return a function that starts or restarts a follower and syncs its journal."""

    def create_follower(**options):
        follower = ChainFollower(registry, BlockCache(DirectoryStore(tmp_path / "blocks"), ()), tmp_path, **options)
        follower.sync_journal()
        return follower

    return create_follower


def commit_heads(registry, *heads):
    for head in heads:
        registry.commit_certificate(make_certificate(registry.anchor, head), OWNER_KEY)


def start_epoch(registry):
    registry.set_roster(
        Roster.create_signed(registry.anchor, OWNER_KEY, registry.get_roster().epoch + 1, GATEWAY_ADDRESSES), OWNER_KEY
    )


def sync_head(follower):
    follower.sync_journal()
    return follower.journal.certificates[-1].head


def test_lost_rounds_and_rosters_are_restored_including_missed_ones(registry, start_follower):
    follower, snapshot = start_follower(), call_rpc(registry.url, "evm_snapshot")
    commit_heads(registry, make_head(1))
    start_epoch(registry)
    commit_heads(registry, make_head(2, epoch=2), make_head(3, epoch=2))
    start_epoch(registry)
    follower.sync_journal()
    expected_tip = registry.get_tip()
    call_rpc(registry.url, "evm_revert", snapshot)

    follower = start_follower()
    assert (registry.get_head_round(), sync_head(follower), len(follower.lost_records)) == (0, make_head(3, epoch=2), 5)
    for _ in range(2):  # The second pass finds the records already restored, as by another gateway.
        resubmit_records(registry, follower.lost_records, NON_MEMBER_KEY)
        assert registry.get_tip()[:2] == expected_tip[:2]
    assert (sync_head(follower), follower.lost_records) == (make_head(3, epoch=2), [])


def test_competing_round_committed_first_is_followed(registry, start_follower):
    follower, snapshot = start_follower(), call_rpc(registry.url, "evm_snapshot")
    commit_heads(registry, make_head(1), make_head(2))
    follower.sync_journal()
    call_rpc(registry.url, "evm_revert", snapshot)
    commit_heads(registry, sibling := make_head(1, manifest=compute_cid(b"sibling")))
    assert (sync_head(follower), follower.lost_records, len(follower.journal.certificates)) == (sibling, [], 2)


def test_rollback_deeper_than_journal_requires_new_roster(registry, start_follower, monkeypatch):
    monkeypatch.setattr(journal, "MAX_JOURNAL_ROUNDS", 2)
    follower, snapshot = start_follower(), call_rpc(registry.url, "evm_snapshot")
    commit_heads(registry, make_head(1), make_head(2), make_head(3))
    follower.sync_journal()
    call_rpc(registry.url, "evm_revert", snapshot)
    with pytest.raises(RejectedError, match="has seen round 3"):
        follower.sync_journal()
    start_epoch(registry)
    assert sync_head(follower) == make_head(0)


def test_forged_tip_is_rejected(registry, start_follower, monkeypatch):
    follower, tip = start_follower(), registry.get_tip()
    forged_tips = [tip._replace(certificate=forged) for forged, _ in make_forged_certificates(registry.anchor).values()]
    forged_tips.append(tip._replace(roster=Roster.create_signed(registry.anchor, NON_MEMBER_KEY, 2, GATEWAY_ADDRESSES)))
    for forged_tip in forged_tips:
        monkeypatch.setattr(registry, "get_tip", lambda forged_tip=forged_tip: forged_tip)
        with pytest.raises(RejectedError):
            follower.sync_journal()
    assert follower.journal.certificates == (tip.certificate,)


def test_revoked_roster_is_not_restored_by_malicious_node(registry, start_follower, monkeypatch):
    revoked_tip = registry.get_tip()._replace(certificate=make_certificate(registry.anchor, make_head(9)))
    start_epoch(registry)
    commit_heads(registry, make_head(1, epoch=2))
    follower, new_roster = start_follower(), registry.get_roster()
    monkeypatch.setattr(registry, "get_tip", lambda: revoked_tip)
    assert sync_head(follower) == make_head(1, epoch=2)
    monkeypatch.setattr(registry, "get_tip", lambda: revoked_tip._replace(roster=new_roster))
    with pytest.raises(RejectedError, match="has seen round 1 of epoch 2"):
        follower.sync_journal()


def rotate_owner_key(registry, round_number):
    registry.set_roster(make_rotated_roster(registry.anchor, 2), NON_MEMBER_KEY)
    registry.commit_certificate(make_owner_certificate(registry.anchor, SUCCESSOR_KEY, round_number, 2), NON_MEMBER_KEY)


def test_lost_rotation_is_restored(registry, start_follower):
    follower, snapshot = start_follower(), call_rpc(registry.url, "evm_snapshot")
    rotate_owner_key(registry, 1)
    follower.sync_journal()
    expected_tip = registry.get_tip()
    call_rpc(registry.url, "evm_revert", snapshot)
    resubmit_records(registry, start_follower().lost_records, NON_MEMBER_KEY)
    assert registry.get_tip()[:2] == expected_tip[:2]


def test_retired_key_cannot_publish_after_rotation_is_lost(registry, start_follower):
    follower, snapshot, anchor = start_follower(), call_rpc(registry.url, "evm_snapshot"), registry.anchor
    rotate_owner_key(registry, 1)
    expected_head = sync_head(follower)
    call_rpc(registry.url, "evm_revert", snapshot)
    registry.commit_certificate(
        make_owner_certificate(anchor, OWNER_KEY, 1, 1, model=compute_cid(b"stolen")), OWNER_KEY
    )
    assert sync_head(follower) == expected_head
    resubmit_records(registry, follower.lost_records, NON_MEMBER_KEY)
    assert registry.get_roster().get_owner(anchor) == SUCCESSOR_KEY.address
    with pytest.raises(RejectedError):
        follower.sync_journal()
    registry.commit_certificate(next_certificate := make_owner_certificate(anchor, SUCCESSOR_KEY, 2, 2), NON_MEMBER_KEY)
    assert sync_head(follower) == next_certificate.head
    assert compute_cid(b"stolen") not in [certificate.head.model for certificate in follower.journal.certificates]


def test_tip_signed_by_retired_key_is_rejected(registry, start_follower, monkeypatch):
    anchor, first_roster = registry.anchor, registry.get_roster()
    start_follower()
    registry.set_roster(rotated_roster := make_rotated_roster(anchor, 2), NON_MEMBER_KEY)
    start_follower()
    tip, follower = registry.get_tip(), start_follower()
    forged_roster = make_rotated_roster(anchor, 1, [OWNER_KEY], [ATTACKER_KEY.address])
    for certificate, rosters, reason in [
        (make_owner_certificate(anchor, OWNER_KEY, 1, 2), [make_rotated_roster(anchor, 2, [OWNER_KEY])], "retired key"),
        (
            make_owner_certificate(anchor, OWNER_KEY, 1, 99),
            [make_rotated_roster(anchor, 99, [OWNER_KEY])],
            "retired key",
        ),
        (
            make_owner_certificate(anchor, ATTACKER_KEY, 1, 99),
            [make_rotated_roster(anchor, 99, [OWNER_KEY, ATTACKER_KEY])],
            "forked",
        ),
        (
            make_owner_certificate(anchor, ATTACKER_KEY, 1, 2),
            [make_rotated_roster(anchor, 2, [OWNER_KEY, NON_MEMBER_KEY, ATTACKER_KEY])],
            "forked",
        ),
        (make_owner_certificate(anchor, OWNER_KEY, 1, 1), [first_roster, rotated_roster], "published by a retired key"),
        (
            make_certificate(anchor, make_head(1, leader=ATTACKER_KEY.address), [ATTACKER_KEY]),
            [forged_roster, rotated_roster],
            "retired key",
        ),
    ]:
        forged_tip = tip._replace(certificate=certificate, roster=rosters[-1])
        monkeypatch.setattr(registry, "get_tip", lambda forged_tip=forged_tip: forged_tip)
        monkeypatch.setattr(registry, "get_roster", lambda _, rosters=rosters: rosters[0])
        with pytest.raises(RejectedError, match=reason):
            follower.sync_journal()
    assert (follower.journal.certificates, follower.journal.rosters) == (
        (tip.certificate,),
        (first_roster, rotated_roster),
    )


def test_rotation_overrides_epoch_signed_by_stolen_key(registry, start_follower, monkeypatch):
    follower, anchor = start_follower(), registry.anchor
    forged_tip = registry.get_tip()._replace(
        certificate=make_owner_certificate(anchor, OWNER_KEY, 500, 99),
        roster=make_rotated_roster(anchor, 99, [OWNER_KEY]),
    )
    with monkeypatch.context() as patch:
        patch.setattr(registry, "get_tip", lambda: forged_tip)
        assert sync_head(follower).epoch == 99
    rotate_owner_key(registry, 1)
    assert (sync_head(follower), follower.journal.rosters[-1]) == (
        registry.get_certificate().head,
        registry.get_roster(),
    )


def test_head_is_accepted_after_finality_blocks(registry, start_follower):
    follower = start_follower(finality_blocks=2)
    with pytest.raises(NotFoundError, match="set `finality` to 0"):
        follower.load_parent_state()
    call_rpc(registry.url, "anvil_mine", 2)
    assert sync_head(follower) == make_head(0)
    commit_heads(registry, make_head(1))
    for expected in (make_head(0), make_head(1)):
        call_rpc(registry.url, "anvil_mine", 1)
        assert sync_head(follower) == expected


@pytest.mark.parametrize("corruption", ["truncated", "another federation's"])
def test_unusable_journal_is_replaced(registry, start_follower, tmp_path, corruption):
    start_follower()
    path = tmp_path / "journal.json"
    text = path.read_text()
    path.write_text(text[:40] if corruption == "truncated" else text.replace(OWNER_KEY.address, NON_MEMBER_KEY.address))
    start_follower()
    assert json.loads(path.read_text()) == json.loads(text)


def test_gas_price_is_stable_on_idle_chain(registry):
    initial_price = int(call_rpc(registry.url, "eth_gasPrice"), 16)
    commit_heads(registry, *map(make_head, range(1, 21)))
    assert int(call_rpc(registry.url, "eth_gasPrice"), 16) < 1.5 * initial_price


def list_pending_transactions(registry):
    return list(call_rpc(registry.url, "txpool_content")["pending"].get(OWNER_KEY.address, {}).values())


def test_dropped_transaction_is_resent(registry, monkeypatch):
    monkeypatch.setattr(transactions, "ATTEMPT_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(transactions, "MAX_ATTEMPTS", 30)
    call_rpc(registry.url, "evm_setAutomine", False)
    with ThreadPoolExecutor(1) as pool:
        commit_future = pool.submit(commit_heads, registry, make_head(1))
        wait_until(lambda: list_pending_transactions(registry))
        call_rpc(registry.url, "anvil_dropAllTransactions")
        wait_until(lambda: list_pending_transactions(registry))
        call_rpc(registry.url, "evm_mine")
        # A retry that finds the round already mined is rejected. Any other error is a failure.
        with contextlib.suppress(RejectedError):
            commit_future.result()
    assert registry.get_certificate().head == make_head(1)


def test_stuck_transaction_is_replaced(registry, monkeypatch):
    call_rpc(registry.url, "evm_setAutomine", False)
    with monkeypatch.context() as patch, pytest.raises(UnreachableError, match="did not mine"):
        patch.setattr(transactions, "ATTEMPT_TIMEOUT_SECONDS", 0)
        patch.setattr(transactions, "MAX_ATTEMPTS", 2)
        commit_heads(registry, make_head(1, model=compute_cid(b"stuck")))
    (stuck_transaction,) = list_pending_transactions(registry)
    with ThreadPoolExecutor(1) as pool:
        commit_future = pool.submit(commit_heads, registry, make_head(1))
        wait_until(lambda: list_pending_transactions(registry) not in ([], [stuck_transaction]))
        call_rpc(registry.url, "evm_mine")
        commit_future.result()
    assert registry.get_certificate().head == make_head(1)


@pytest.mark.parametrize(
    ("generate_chunks", "message"),
    [
        pytest.param(lambda: itertools.repeat(b" " * 4096), "is over", id="endless data"),
        pytest.param(generate_slow_chunks, "took more than", id="slow retrieval"),
    ],
)
def test_node_response_is_bounded(generate_chunks, message, monkeypatch):
    if generate_chunks is generate_slow_chunks:
        monkeypatch.setattr(rpc_client, "REQUEST_TIMEOUT_SECONDS", 0.3)
    with run_stub_server(generate_chunks) as url, pytest.raises(UnreachableError, match=message):
        Registry(url, ANCHOR).get_head_round()


def test_slow_response_headers_time_out():
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as pool:
        http_client = BoundedHttpClient(f"http://127.0.0.1:{server.getsockname()[1]}", 0.3)
        response_future = pool.submit(http_client.send_post, "", 100)
        with server.accept()[0] as client, contextlib.suppress(OSError):
            for chunk in itertools.chain([b"HTTP/1.1 200 OK\r\nSlow: "], itertools.islice(generate_slow_chunks(), 400)):
                client.sendall(chunk)
        assert "took more than" in str(response_future.exception())
