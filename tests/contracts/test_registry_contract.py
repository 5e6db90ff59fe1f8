"""The contract, through its client, on each of the three chains."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from chain.cid import compute_cid
from chain.errors import NotFoundError, RejectedError
from chain.ethereum.registry import Registry, fund_accounts
from chain.keys import SigningKey
from chain.records.roster import MAX_HANDOVERS, Roster
from tests.support.services import run_anvil, run_ganache
from tests.support.signed_records import (
    ATTACKER_KEY,
    GATEWAY_ADDRESSES,
    GATEWAY_KEYS,
    NON_MEMBER_KEY,
    OWNER_KEY,
    SUCCESSOR_KEY,
    deploy_registry,
    make_certificate,
    make_forged_certificates,
    make_forged_rosters,
    make_head,
    make_owner_certificate,
    make_rotated_roster,
)
from tools.embedded.chain import serve_chain


@pytest.fixture(scope="module", params=[serve_chain, run_anvil, run_ganache], ids=["embedded", "anvil", "ganache"])
def url(request):
    with request.param() as url:
        yield url


@pytest.fixture
def registry(url):
    return deploy_registry(url)


def commit_head(registry, head, keys=GATEWAY_KEYS[:2]):
    return registry.commit_certificate(make_certificate(registry.anchor, head, keys), NON_MEMBER_KEY)


def test_history_reads_back_and_verifies(registry):
    registry.verify_anchor()
    heads = [make_head(0), make_head(1), make_head(2, leader=OWNER_KEY.address), make_head(3)]
    receipts = [
        commit_head(registry, heads[1]),
        commit_head(registry, heads[2], [OWNER_KEY]),
        commit_head(registry, heads[3], GATEWAY_KEYS),
    ]
    assert registry.get_head_round() == 3
    assert registry.get_certificate() == make_certificate(registry.anchor, heads[3], GATEWAY_KEYS)
    for round_number, expected in enumerate(heads):
        certificate = registry.get_certificate(round_number)
        certificate.verify_signatures(registry.anchor, registry.get_roster())
        assert certificate.head == expected
    assert [registry.get_receipt(round_number) for round_number in (1, 2, 3)] == [
        replace(receipt, seconds=0.0) for receipt in receipts
    ]
    for read_missing_record in (
        lambda: registry.get_certificate(4),
        lambda: registry.get_receipt(-1),
        lambda: registry.get_roster(2),
    ):
        with pytest.raises(NotFoundError):
            read_missing_record()


def test_commit_at_two_of_three_costs_at_most_65000_gas(registry):
    """This includes the most expensive case: a leader that is not among the signers."""
    gas_costs = [
        commit_head(registry, make_head(round_number, leader=GATEWAY_ADDRESSES[-round_number])).gas
        for round_number in (1, 2, 3)
    ]
    assert 21_000 < min(gas_costs) <= max(gas_costs) <= 65_000


def test_forgeries_are_rejected(registry):
    for certificate, error in make_forged_certificates(registry.anchor).values():
        with pytest.raises(RejectedError, match=error):
            registry.commit_certificate(certificate, OWNER_KEY)
    assert registry.get_head_round() == 0


def test_only_the_next_round_on_the_current_parent_is_accepted(registry):
    commit_head(registry, make_head(1))
    for change, error in [
        ({"round": 3}, r"WrongRound\(expected=2, given=3\)"),
        ({"round": 1}, "WrongRound"),
        ({"parent": compute_cid(b"sibling")}, "WrongParent"),
        ({"parent": ""}, "WrongParent"),
        ({"manifest": ""}, "MalformedCid"),
    ]:
        for leader, keys in [(GATEWAY_ADDRESSES[0], GATEWAY_KEYS), (OWNER_KEY.address, [OWNER_KEY])]:
            with pytest.raises(RejectedError, match=error):
                commit_head(registry, make_head(2, leader=leader, **change), keys)


def test_only_the_owner_publishes_genesis(url):
    fund_accounts(url, [OWNER_KEY.address, NON_MEMBER_KEY.address])
    registry = Registry.deploy_contract(url, OWNER_KEY, GATEWAY_ADDRESSES)
    with pytest.raises(RejectedError, match="NoGenesis"):
        commit_head(registry, make_head(0, leader=GATEWAY_ADDRESSES[0]))
    assert registry.get_head_round() == -1
    with pytest.raises(NotFoundError, match="must publish"):
        registry.get_certificate()


def test_removed_gateway_and_old_epoch_are_rejected(registry):
    first_roster, member_keys = registry.get_roster(), [*GATEWAY_KEYS[:2], NON_MEMBER_KEY]
    second_roster = Roster.create_signed(registry.anchor, OWNER_KEY, 2, [key.address for key in member_keys], quorum=3)
    registry.set_roster(second_roster, NON_MEMBER_KEY)
    assert (registry.get_roster(1), registry.get_roster()) == (first_roster, second_roster)
    for epoch, keys, error in [
        (1, GATEWAY_KEYS, "WrongEpoch"),
        (2, GATEWAY_KEYS, "NotGateway"),
        (2, member_keys[:2], "TooFew"),
    ]:
        with pytest.raises(RejectedError, match=error):
            commit_head(registry, make_head(1, epoch=epoch), keys)
    with pytest.raises(RejectedError, match="WrongEpoch"):
        registry.set_roster(first_roster, OWNER_KEY)
    commit_head(registry, make_head(1, epoch=2), member_keys)
    registry.get_certificate().verify_signatures(registry.anchor, second_roster)


def test_invalid_rosters_are_rejected(registry):
    valid_roster = Roster.create_signed(registry.anchor, OWNER_KEY, 2, GATEWAY_ADDRESSES)
    for change, key, error in [
        ({}, NON_MEMBER_KEY, "NotOwner"),
        ({"epoch": 3}, OWNER_KEY, "WrongEpoch"),
        ({"quorum": 1}, OWNER_KEY, "InvalidQuorum"),
        ({"quorum": 4}, OWNER_KEY, "InvalidQuorum"),
        ({"gateways": (*GATEWAY_ADDRESSES, NON_MEMBER_KEY.address)}, OWNER_KEY, "InvalidQuorum"),
        ({"gateways": (), "quorum": 0}, OWNER_KEY, "InvalidQuorum"),
        ({"gateways": (GATEWAY_ADDRESSES[0],) * 2}, OWNER_KEY, "InvalidGateway"),
        ({"gateways": (GATEWAY_ADDRESSES[0], OWNER_KEY.address)}, OWNER_KEY, "InvalidGateway"),
    ]:
        roster = replace(valid_roster, **change)
        with pytest.raises(RejectedError, match=error):
            registry.set_roster(
                replace(roster, signature=key.sign_digest(roster.compute_digest(registry.anchor))), OWNER_KEY
            )


def test_retired_key_cannot_set_roster_publish_or_rotate(registry):
    anchor = registry.anchor
    registry.set_roster(second_roster := make_rotated_roster(anchor, 2), NON_MEMBER_KEY)
    registry.verify_anchor()
    assert registry.get_roster() == second_roster
    for roster, error in [
        (make_rotated_roster(anchor, 3, [OWNER_KEY]), "WrongSuccession"),
        (make_rotated_roster(anchor, 3, [OWNER_KEY, ATTACKER_KEY]), "WrongSuccession"),
        (make_rotated_roster(anchor, 3, [OWNER_KEY, ATTACKER_KEY, SUCCESSOR_KEY]), "WrongSuccession"),
        (
            Roster.create_signed(anchor, OWNER_KEY, 3, GATEWAY_ADDRESSES, succession=second_roster.succession),
            "NotOwner",
        ),
    ]:
        with pytest.raises(RejectedError, match=error):
            registry.set_roster(roster, OWNER_KEY)
    with pytest.raises(RejectedError, match="NotGateway"):
        registry.commit_certificate(make_owner_certificate(anchor, OWNER_KEY, 1, 2), OWNER_KEY)
    with pytest.raises(RejectedError, match="NotOwner"):
        commit_head(registry, make_head(1, epoch=2, leader=SUCCESSOR_KEY.address), [OWNER_KEY])
    registry.commit_certificate(make_owner_certificate(anchor, SUCCESSOR_KEY, 1, 2), NON_MEMBER_KEY)
    registry.get_certificate().verify_signatures(anchor, second_roster)
    assert commit_head(registry, make_head(2, epoch=2, leader=GATEWAY_ADDRESSES[2])).gas <= 65_000


def test_a_forged_succession_is_rejected(registry):
    for roster in make_forged_rosters(registry.anchor):
        with pytest.raises(RejectedError, match=r"NotOwner|ECDSAInvalidSignatureS"):
            registry.set_roster(roster, OWNER_KEY)


def test_oversized_succession_is_rejected(registry, monkeypatch):
    keys = [OWNER_KEY, *(SigningKey.generate_random() for _ in range(MAX_HANDOVERS + 1))]
    monkeypatch.setattr("chain.records.roster.MAX_HANDOVERS", MAX_HANDOVERS + 1)
    with pytest.raises(RejectedError, match="MalformedSuccession"):
        registry.set_roster(make_rotated_roster(registry.anchor, 2, keys), OWNER_KEY)


def test_one_of_three_racing_leaders_wins(url, registry):
    def try_commit(key):
        try:
            registry.commit_certificate(make_certificate(registry.anchor, make_head(1, leader=key.address)), key)
        except RejectedError as error:
            return str(error)
        return key.address

    fund_accounts(url, GATEWAY_ADDRESSES)
    with ThreadPoolExecutor(3) as pool:
        outcomes = list(pool.map(try_commit, GATEWAY_KEYS))
    outcomes.remove(registry.get_certificate().head.leader)
    assert outcomes == ["The contract refused the transaction: WrongRound(expected=2, given=1)."] * 2


def test_unfunded_sender_is_rejected_until_funded(url, registry):
    unfunded_key, certificate = SigningKey.generate_random(), make_certificate(registry.anchor, make_head(1))
    with pytest.raises(RejectedError, match=f"{unfunded_key.address} has 0 wei.*Send it funds"):
        registry.commit_certificate(certificate, unfunded_key)
    fund_accounts(url, [unfunded_key.address], funder=OWNER_KEY, target_balance_wei=10**16)
    registry.commit_certificate(certificate, unfunded_key)
    assert registry.get_head_round() == 1


def test_anchor_mismatch_is_reported(url, registry):
    for change, error, message in [
        ({"chain_id": 5}, RejectedError, "federation is on chain 5"),
        ({"contract": NON_MEMBER_KEY.address}, NotFoundError, "no contract"),
        ({"owner": NON_MEMBER_KEY.address}, RejectedError, "belongs to"),
    ]:
        with pytest.raises(error, match=message):
            Registry(url, replace(registry.anchor, **change)).verify_anchor()
    with pytest.raises(NotFoundError, match="no contract"):
        commit_head(Registry(url, replace(registry.anchor, contract=NON_MEMBER_KEY.address)), make_head(1))
