import subprocess
import sys

import msgspec
import pytest
from eth_account.messages import encode_typed_data
from eth_hash.auto import keccak
from msgspec.structs import asdict, replace

from chain.errors import RejectedError
from chain.keys import SigningKey
from chain.records.certificate import Certificate
from chain.records.manifest import MergeExclusion, SignedInput
from chain.records.roster import MAX_GATEWAYS, MAX_HANDOVERS, Anchor, Roster, pack_succession
from tests.support.signed_records import (
    GATEWAY_ADDRESSES,
    GATEWAY_KEYS,
    NON_MEMBER_KEY,
    OWNER_KEY,
    make_certificate,
    make_forged_certificates,
    make_forged_rosters,
    make_head,
    make_rotated_roster,
)

ANCHOR = Anchor(31337, "0x" + "c0" * 20, OWNER_KEY.address)
ROSTER = Roster.create_signed(ANCHOR, OWNER_KEY, 1, GATEWAY_ADDRESSES)
ROTATED_ROSTER = make_rotated_roster(ANCHOR, 2)
HEAD_MEMBERS = "uint32 epoch,uint64 round,string parent,string manifest,string model,address leader"
INPUT_MEMBERS = "address gateway,uint64 round,string parent,string update,uint32 agents,string excluded,uint32 unnamed"
EXCLUDED = [MergeExclusion("a", "harms-merge"), MergeExclusion("b", "harms-parent")]


@pytest.mark.parametrize(
    ("name", "members", "record"),
    [
        ("Commit", HEAD_MEMBERS, make_head(7)),
        ("Roster", "uint32 epoch,uint8 quorum,address[] gateways,bytes succession", ROTATED_ROSTER),
        (
            "Input",
            INPUT_MEMBERS,
            SignedInput.create_signed(ANCHOR, GATEWAY_KEYS[0], 3, make_head(3).parent, make_head(3).model, 2, EXCLUDED),
        ),
    ],
)
def test_digest_equals_eth_accounts(name, members, record):
    domain = {"name": "Block-HFL", "version": "1", "chainId": 31337, "verifyingContract": ANCHOR.contract}
    fields = [dict(zip(("type", "name"), member.split(), strict=True)) for member in members.split(",")]
    values = msgspec.json.decode(msgspec.json.encode(asdict(record)))
    values["excluded"] = "a harms-merge,b harms-parent"
    values["succession"] = pack_succession(ROTATED_ROSTER.succession)
    message = encode_typed_data(domain, {name: fields}, values)
    assert record.compute_digest(ANCHOR) == keccak(b"\x19" + message.version + message.header + message.body)


@pytest.mark.parametrize("codec", [msgspec.json, msgspec.msgpack])
@pytest.mark.parametrize(("round_number", "keys"), [(0, [OWNER_KEY]), (1, GATEWAY_KEYS[1:]), (1, GATEWAY_KEYS)])
def test_valid_certificate_verifies_after_a_round_trip(codec, round_number, keys):
    records = (ANCHOR, ROSTER, make_certificate(ANCHOR, make_head(round_number), keys))
    anchor, roster, certificate = codec.decode(codec.encode(records), type=tuple[Anchor, Roster, Certificate])
    certificate.verify_signatures(anchor, roster)
    assert certificate.recover_signers(anchor) == sorted(key.address for key in keys)


@pytest.mark.parametrize("name", make_forged_certificates(ANCHOR))
def test_forged_certificate_is_rejected(name):
    with pytest.raises(RejectedError):
        make_forged_certificates(ANCHOR)[name][0].verify_signatures(ANCHOR, ROSTER)


def test_genesis_by_a_quorum_is_rejected():
    with pytest.raises(RejectedError, match="only the owner"):
        make_certificate(ANCHOR, make_head(0, leader=GATEWAY_ADDRESSES[0])).verify_signatures(ANCHOR, ROSTER)


@pytest.mark.parametrize(
    "roster",
    [
        Roster.create_signed(ANCHOR, NON_MEMBER_KEY, 1, GATEWAY_ADDRESSES),
        Roster.create_signed(replace(ANCHOR, chain_id=1), OWNER_KEY, 1, GATEWAY_ADDRESSES),
        replace(ROSTER, gateways=(*GATEWAY_ADDRESSES[:2], NON_MEMBER_KEY.address)),
        replace(Roster.create_signed(ANCHOR, OWNER_KEY, 1, GATEWAY_ADDRESSES, 3), quorum=2),
    ],
)
def test_roster_that_the_owner_did_not_sign_is_rejected(roster):
    with pytest.raises(RejectedError, match="not signed by the owner"):
        make_certificate(ANCHOR, make_head(1)).verify_signatures(ANCHOR, roster)


def test_default_quorum_is_a_majority():
    gateways = [f"0x{index:040x}" for index in range(1, 6)]
    assert [Roster.create_signed(ANCHOR, OWNER_KEY, 1, gateways[:index]).quorum for index in range(1, 6)] == [
        1,
        2,
        2,
        3,
        3,
    ]


@pytest.mark.parametrize(
    ("gateways", "quorum", "message"),
    [
        (GATEWAY_ADDRESSES, 1, "must be 2 to 3"),
        (GATEWAY_ADDRESSES, 4, "must be 2 to 3"),
        ([], None, "1 to 64"),
        (GATEWAY_ADDRESSES * 2, None, "twice"),
        ([OWNER_KEY.address], None, "owner as a gateway"),
        (["site-a"], None, "not an address"),
    ],
)
def test_invalid_roster_is_not_signed(gateways, quorum, message):
    with pytest.raises(RejectedError, match=message):
        Roster.create_signed(ANCHOR, OWNER_KEY, 1, gateways, quorum)


@pytest.mark.parametrize(
    "change", [{"round": -1}, {"epoch": 1 << 32}, {"model": "../key"}, {"leader": OWNER_KEY.address + "\n"}]
)
def test_fields_out_of_bounds_do_not_decode(change):
    with pytest.raises(msgspec.ValidationError):
        msgspec.json.decode(msgspec.json.encode(Certificate(make_head(1, **change), ())), type=Certificate)


def test_verification_imports_no_ethereum_or_http_client():
    code = "import sys, chain.records.manifest, chain.stores.store; print(*sys.modules)"
    module_names = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"web3", "eth_account", "eth_utils", "aiohttp"} & set(module_names.split())


def test_a_forged_succession_is_rejected():
    ROTATED_ROSTER.verify_signatures(ANCHOR)
    for roster in make_forged_rosters(ANCHOR):
        with pytest.raises(RejectedError, match=r"not signed by the owner|malleated"):
            roster.verify_signatures(ANCHOR)


def test_largest_roster_fits_the_minimum_record_limit():
    keys = [OWNER_KEY, *(SigningKey.generate_random() for _ in range(MAX_HANDOVERS))]
    roster = make_rotated_roster(
        ANCHOR, 2**32 - 1, keys, [SigningKey.generate_random().address for _ in range(MAX_GATEWAYS)]
    )
    roster.verify_signatures(ANCHOR)
    assert len(msgspec.json.encode(roster)) < 1 << 13
    with pytest.raises(RejectedError, match="the limit"):
        make_rotated_roster(ANCHOR, 2, [*keys, NON_MEMBER_KEY])
