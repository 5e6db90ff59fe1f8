import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from chain.cid import compute_cid
from chain.errors import RejectedError
from chain.records.certificate import Head
from chain.records.manifest import MAX_LISTED_EXCLUSIONS, MAX_MANIFEST_BYTES, Manifest, MergeExclusion, SignedInput
from chain.records.roster import MAX_GATEWAYS, Anchor
from tests.support.signed_records import GATEWAY_ADDRESSES, GATEWAY_KEYS, OWNER_KEY

ANCHOR = Anchor(1, "0x" + "c0" * 20, OWNER_KEY.address)
PARENT, MODEL, UPDATE = (compute_cid(bytes([index])) for index in range(3))
INPUTS = (
    SignedInput.create_signed(ANCHOR, GATEWAY_KEYS[0], 1, PARENT, UPDATE, 2),
    SignedInput.create_signed(ANCHOR, GATEWAY_KEYS[1], 1, PARENT, None, 0),
)
MANIFEST = Manifest(
    1, PARENT, "merged", GATEWAY_ADDRESSES[0], MODEL, compute_cid(b"rows"), 100, 90, 91, INPUTS, (88, 0)
)
MANIFEST_BYTES = MANIFEST.to_bytes()


def test_round_trip_keeps_the_signed_inputs():
    manifest = Manifest.from_bytes(MANIFEST_BYTES)
    for signed_input in manifest.inputs:
        signed_input.verify_signature(ANCHOR)
    assert manifest == MANIFEST
    assert manifest.to_head(4) == Head(4, 1, PARENT, compute_cid(MANIFEST_BYTES), MODEL, GATEWAY_ADDRESSES[0])


def test_manifest_of_the_largest_roster_is_within_the_limit():
    excluded = [MergeExclusion("a" * 42, "impossible-profile")] * 1000
    signed_input = SignedInput.create_signed(ANCHOR, GATEWAY_KEYS[0], 1, PARENT, UPDATE, 2, excluded)
    assert (len(signed_input.excluded), signed_input.unnamed) == (MAX_LISTED_EXCLUSIONS, 1000 - MAX_LISTED_EXCLUSIONS)
    largest_manifest = replace(MANIFEST, inputs=(signed_input,) * MAX_GATEWAYS, scores=(1,) * MAX_GATEWAYS)
    assert Manifest.from_bytes(largest_manifest.to_bytes()) == largest_manifest


@pytest.mark.parametrize(
    "change",
    [
        {"gateway": GATEWAY_ADDRESSES[1]},
        {"round": 2},
        {"parent": MODEL},
        {"update": None},
        {"agents": 3},
        {"excluded": (MergeExclusion("a", "harms-merge"),)},
        {"unnamed": 1},
    ],
)
def test_changed_input_is_rejected(change):
    with pytest.raises(RejectedError, match="not signed by"):
        replace(INPUTS[0], **change).verify_signature(ANCHOR)


INVALID_ENCODINGS = {
    "space": (MANIFEST_BYTES + b" ", "canonical"),
    "repeated key": (b'{"round":9,' + MANIFEST_BYTES[1:], "canonical"),
    "unknown key": (b'{"extra":9,' + MANIFEST_BYTES[1:], "malformed"),
    "too large": (bytes(MAX_MANIFEST_BYTES + 1), "limit"),
    "deep": (b'{"a":' + b"[" * 60_000, "malformed"),
    "newer": (b'{"version":2}', "Update Block-HFL"),
    "scores": (replace(MANIFEST, scores=(1,)).to_bytes(), "one score"),
    "count": (replace(MANIFEST, correct=101).to_bytes(), "more correct rows"),
}


@pytest.mark.parametrize("name", INVALID_ENCODINGS)
def test_invalid_encoding_is_rejected(name):
    data, message = INVALID_ENCODINGS[name]
    with pytest.raises(RejectedError, match=message):
        Manifest.from_bytes(data)


@settings(max_examples=500)
@given(st.integers(0, len(MANIFEST_BYTES)), st.integers(0, 4), st.binary(max_size=4))
def test_mutated_bytes_are_rejected_or_canonical(offset, deleted_count, inserted):
    data = MANIFEST_BYTES[:offset] + inserted + MANIFEST_BYTES[offset + deleted_count :]
    try:
        manifest = Manifest.from_bytes(data)
    except RejectedError:
        return
    assert manifest.to_head(1).manifest == compute_cid(data)
