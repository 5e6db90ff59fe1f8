import pickle

import pytest
from eth_keys import KeyAPI
from eth_keys.backends import NativeECCBackend
from eth_keys.exceptions import BadSignature
from hypothesis import given
from hypothesis import strategies as st

from chain.errors import ChainError, RejectedError
from chain.ethereum.eth_keys_backend import Libsecp256k1Backend
from chain.keys import SigningKey, recover_signer
from tests.support.signed_records import CURVE_ORDER, NON_MEMBER_KEY, OWNER_KEY, malleate_signature

digests = st.binary(min_size=32, max_size=32)
secret_keys = st.integers(1, CURVE_ORDER - 1).map(lambda number: number.to_bytes(32))
# libsecp256k1 reduces a digest modulo the curve order before it derives the nonce, and eth-keys does not.
reduced_digests = digests.filter(lambda digest: int.from_bytes(digest) < CURVE_ORDER)
REFERENCE = KeyAPI(NativeECCBackend)


@given(secret_keys, reduced_digests)
def test_address_and_signature_equal_those_of_eth_keys(secret, digest):
    key, reference_key = SigningKey(secret), KeyAPI.PrivateKey(secret, backend=REFERENCE.backend)
    expected = REFERENCE.ecdsa_sign(digest, reference_key)
    assert key.address == reference_key.public_key.to_address() == recover_signer(digest, key.sign_digest(digest))
    assert key.sign_digest(digest) == expected.to_bytes()[:64] + bytes([expected.v + 27])


@given(secret_keys, reduced_digests)
def test_backend_equals_the_native_backend_of_eth_keys(secret, digest):
    backend, key = Libsecp256k1Backend(), KeyAPI.PrivateKey(secret, backend=REFERENCE.backend)
    signature = backend.ecdsa_sign(digest, key)
    assert signature == REFERENCE.ecdsa_sign(digest, key)
    assert backend.ecdsa_recover(digest, signature) == backend.private_key_to_public_key(key) == key.public_key


def test_backend_rejects_an_unrecoverable_signature():
    with pytest.raises(BadSignature):
        Libsecp256k1Backend().ecdsa_recover(bytes(32), KeyAPI.Signature(bytes(65)))


def test_transactions_use_the_libsecp256k1_backend():
    import chain.ethereum.transactions  # noqa: F401

    assert isinstance(KeyAPI().backend, Libsecp256k1Backend)


@given(digests)
def test_malleated_signature_is_rejected(digest):
    with pytest.raises(RejectedError, match="malleated"):
        recover_signer(digest, malleate_signature(OWNER_KEY.sign_digest(digest)))


@pytest.mark.parametrize("signature", [b"", bytes(65), bytes(64) + b"\x1b", b"\x01" * 64 + b"\x1d", bytes(66)])
def test_malformed_signature_is_rejected(signature):
    with pytest.raises(RejectedError, match="malformed"):
        recover_signer(bytes(32), signature)


@pytest.mark.parametrize("secret", [b"", b"\x01" * 31, bytes(32), b"\xff" * 32])
def test_invalid_secret_is_rejected(secret):
    with pytest.raises(RejectedError):
        SigningKey(secret)


def test_key_file_has_mode_0600_after_replacing_a_readable_file(tmp_path):
    key, path = SigningKey.generate_random(), tmp_path / "key"
    path.write_text("old")
    key.write_file(path)
    assert path.stat().st_mode & 0o777 == 0o600
    assert SigningKey.from_file(path).address == key.address == pickle.loads(pickle.dumps(key)).address
    assert repr(key) == f"Key({key.address})"


@pytest.mark.parametrize(
    ("old_text", "new_text"), [('"version":1', '"version":2'), ("}", ""), (OWNER_KEY.address, NON_MEMBER_KEY.address)]
)
def test_corrupt_key_file_is_rejected_without_quoting_it(tmp_path, old_text, new_text):
    path = tmp_path / "key"
    OWNER_KEY.write_file(path)
    path.write_text(path.read_text().replace(old_text, new_text))
    with pytest.raises(RejectedError, match="backup") as error_info:
        SigningKey.from_file(path)
    assert OWNER_KEY.secret.hex() not in str(error_info.value)


def test_missing_key_file_error_names_the_path(tmp_path):
    with pytest.raises(ChainError, match="absent: No such file"):
        SigningKey.from_file(tmp_path / "absent")
