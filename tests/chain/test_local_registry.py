from contextlib import closing

import pytest
from msgspec.structs import replace

from chain.cid import compute_cid
from chain.errors import NotFoundError, RejectedError
from chain.records.certificate import Head
from chain.records.roster import Roster
from chain.registry import open_registry
from tests.support.fixtures import ANCHOR, GATEWAY_KEYS, OWNER_KEY, make_certificate, make_roster

GENESIS = Head(1, 0, "", compute_cid(b"manifest 0"), compute_cid(b"model 0"), OWNER_KEY.address)
NEXT_HEAD = Head(1, 1, GENESIS.manifest, compute_cid(b"manifest 1"), compute_cid(b"model 1"), GATEWAY_KEYS[0].address)
QUORUM_KEYS = GATEWAY_KEYS[:2]


@pytest.fixture
def registry(tmp_path):
    with closing(open_registry(f"sqlite:{tmp_path}/registry.sqlite", ANCHOR)) as registry:
        registry.set_roster(make_roster(), OWNER_KEY)
        registry.commit_certificate(make_certificate(GENESIS, [OWNER_KEY]), OWNER_KEY)
        yield registry


def test_committed_round_is_read_by_another_connection(registry, tmp_path):
    state, certificate = registry.read_state(), make_certificate(NEXT_HEAD, QUORUM_KEYS)
    registry.commit_certificate(certificate, GATEWAY_KEYS[0])
    with closing(open_registry(f"sqlite:{tmp_path}/registry.sqlite", ANCHOR)) as reader:
        assert reader.read_state() != state
        assert reader.get_tip()[:2] == (certificate, make_roster())
        assert reader.get_certificate(0).head == GENESIS
        with pytest.raises(NotFoundError, match="no certificate 2"):
            reader.get_certificate(2)


@pytest.mark.parametrize(
    ("changes", "keys"),
    [
        ({}, GATEWAY_KEYS[:1]),
        ({}, [GATEWAY_KEYS[0], GATEWAY_KEYS[5]]),
        ({"leader": OWNER_KEY.address}, QUORUM_KEYS),
        ({"round": 2}, QUORUM_KEYS),
        ({"round": 0, "parent": "", "leader": OWNER_KEY.address}, [OWNER_KEY]),
        ({"parent": NEXT_HEAD.model}, QUORUM_KEYS),
        ({"epoch": 2}, QUORUM_KEYS),
    ],
)
def test_invalid_certificate_is_rejected(registry, changes, keys):
    with pytest.raises(RejectedError):
        registry.commit_certificate(make_certificate(replace(NEXT_HEAD, **changes), keys), OWNER_KEY)
    assert registry.get_head_round() == 0


def test_roster_needs_the_next_epoch_and_the_owners_signature(registry):
    forged_roster = Roster.create_signed(ANCHOR, GATEWAY_KEYS[0], 2, [GATEWAY_KEYS[0].address])
    for roster in (make_roster(epoch=1), make_roster(epoch=3), forged_roster):
        with pytest.raises(RejectedError):
            registry.set_roster(roster, OWNER_KEY)
    registry.set_roster(make_roster(epoch=2), OWNER_KEY)
    with pytest.raises(RejectedError, match="epoch"):
        registry.commit_certificate(make_certificate(NEXT_HEAD, QUORUM_KEYS), OWNER_KEY)
