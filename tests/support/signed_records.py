"""Keys of an owner and three gateways, and builders of valid and forged records."""

import itertools

from msgspec.structs import replace

from chain.cid import compute_cid
from chain.ethereum.registry import Registry, fund_accounts
from chain.keys import SigningKey
from chain.records.certificate import Certificate, Head
from chain.records.roster import Roster, append_handover

OWNER_KEY, NON_MEMBER_KEY, *GATEWAY_KEYS = (SigningKey(bytes([index]) * 32) for index in range(1, 6))
SUCCESSOR_KEY, ATTACKER_KEY = SigningKey(b"\x70" * 32), SigningKey(b"\x71" * 32)
GATEWAY_ADDRESSES = [key.address for key in GATEWAY_KEYS]
CURVE_ORDER = 0xFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFEBAAEDCE6AF48A03BBFD25E8CD0364141


def make_head(round_number, **changes):
    """Return the head of `round_number` in a history whose genesis the owner published."""
    parent = compute_cid(b"manifest %d" % (round_number - 1)) if round_number else ""
    leader = GATEWAY_KEYS[0] if round_number else OWNER_KEY
    manifest, model = compute_cid(b"manifest %d" % round_number), compute_cid(b"model %d" % round_number)
    return replace(Head(1, round_number, parent, manifest, model, leader.address), **changes)


def make_certificate(anchor, head, keys=GATEWAY_KEYS[:2]):
    return Certificate.from_signatures(
        head, {key.address: key.sign_digest(head.compute_digest(anchor)) for key in keys}
    )


def make_rotated_roster(anchor, epoch, keys=(OWNER_KEY, SUCCESSOR_KEY), gateways=GATEWAY_ADDRESSES):
    """Return a roster signed by the last of `keys`, with a handover from each key to the next."""
    succession = ()
    for key, successor in itertools.pairwise(keys):
        succession = append_handover(anchor, succession, key, successor.address)
    return Roster.create_signed(anchor, keys[-1], epoch, gateways, succession=succession)


def make_owner_certificate(anchor, key, round_number, epoch, **changes):
    return make_certificate(anchor, make_head(round_number, epoch=epoch, leader=key.address, **changes), [key])


def make_forged_rosters(anchor):
    """Return rosters of epoch 2 that must be rejected."""
    valid_record = make_rotated_roster(anchor, 2)

    def sign_roster(key, *succession):
        return Roster.create_signed(anchor, key, 2, GATEWAY_ADDRESSES, succession=succession)

    other_anchors = [replace(anchor, chain_id=anchor.chain_id + 1), replace(anchor, contract=ATTACKER_KEY.address)]
    return [
        make_rotated_roster(anchor, 2, (ATTACKER_KEY, SUCCESSOR_KEY)),
        make_rotated_roster(anchor, 2, (GATEWAY_KEYS[0], SUCCESSOR_KEY)),
        sign_roster(OWNER_KEY, *valid_record.succession),
        sign_roster(ATTACKER_KEY, replace(valid_record.succession[0], owner=ATTACKER_KEY.address)),
        sign_roster(
            SUCCESSOR_KEY,
            replace(valid_record.succession[0], signature=malleate_signature(valid_record.succession[0].signature)),
        ),
        sign_roster(
            SUCCESSOR_KEY, make_rotated_roster(anchor, 2, (ATTACKER_KEY, OWNER_KEY, SUCCESSOR_KEY)).succession[1]
        ),  # for another position
        *(
            sign_roster(SUCCESSOR_KEY, *make_rotated_roster(other_anchor, 2).succession)
            for other_anchor in other_anchors
        ),
        replace(sign_roster(SUCCESSOR_KEY), succession=valid_record.succession),
    ]


def malleate_signature(signature):
    """Return the high-s form of `signature`, which needs no key and which plain ecrecover accepts."""
    high_s = CURVE_ORDER - int.from_bytes(signature[32:64])
    return signature[:32] + high_s.to_bytes(32) + bytes([55 - signature[64]])


def deploy_registry(url):
    """Deploy a registry, commit genesis, and return its client."""
    fund_accounts(url, [OWNER_KEY.address, NON_MEMBER_KEY.address])
    registry = Registry.deploy_contract(url, OWNER_KEY, GATEWAY_ADDRESSES)
    registry.commit_certificate(make_certificate(registry.anchor, make_head(0), [OWNER_KEY]), OWNER_KEY)
    return registry


def make_forged_certificates(anchor):
    """Return certificates for round 1 that must be rejected, each with the contract's error name."""
    head = make_head(1)
    valid_record = make_certificate(anchor, head)
    first_signature, second_signature = valid_record.signatures
    published_head = make_head(1, leader=OWNER_KEY.address)
    other_epoch = make_certificate(anchor, make_head(1, epoch=2))
    return {
        "no signature": (Certificate(head, ()), "TooFewSignatures"),
        "too few signatures": (Certificate(head, (first_signature,)), "TooFewSignatures"),
        "non-member": (make_certificate(anchor, head, [GATEWAY_KEYS[0], NON_MEMBER_KEY]), "NotGateway"),
        "non-member with a quorum": (make_certificate(anchor, head, [*GATEWAY_KEYS, NON_MEMBER_KEY]), "NotGateway"),
        "non-member as leader": (make_certificate(anchor, make_head(1, leader=NON_MEMBER_KEY.address)), "NotGateway"),
        "owner as gateway": (make_certificate(anchor, head, [GATEWAY_KEYS[0], OWNER_KEY]), "NotGateway"),
        "repeated signature": (Certificate(head, (first_signature, first_signature)), "RepeatedOrUnordered"),
        "unordered signatures": (Certificate(head, (second_signature, first_signature)), "RepeatedOrUnordered"),
        "malleated signature": (
            Certificate(head, (first_signature, malleate_signature(second_signature))),
            "ECDSAInvalidSignatureS",
        ),
        "zero signature": (Certificate(head, (first_signature, bytes(65))), "ECDSAInvalidSignature"),
        "truncated signature": (Certificate(head, (first_signature, second_signature[:64])), "MalformedSignatures"),
        "other chain": (make_certificate(replace(anchor, chain_id=anchor.chain_id + 1), head), "NotGateway"),
        "other contract": (make_certificate(replace(anchor, contract=NON_MEMBER_KEY.address), head), "NotGateway"),
        "other epoch": (other_epoch, "WrongEpoch"),
        "other epoch, relabelled": (replace(other_epoch, head=head), "NotGateway"),
        "changed model": (replace(valid_record, head=make_head(1, model=compute_cid(b"other"))), "NotGateway"),
        "changed manifest": (replace(valid_record, head=make_head(1, manifest=compute_cid(b"other"))), "NotGateway"),
        "changed leader": (replace(valid_record, head=make_head(1, leader=GATEWAY_ADDRESSES[1])), "NotGateway"),
        "gateway publishes": (make_certificate(anchor, published_head, GATEWAY_KEYS[:1]), "NotOwner"),
        "quorum publishes": (make_certificate(anchor, published_head), "ECDSAInvalidSignatureLength"),
    }
