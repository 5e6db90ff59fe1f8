"""secp256k1 keys, and signatures in the canonical form that the contract accepts."""

import secrets
from pathlib import Path
from typing import Annotated, Literal, Self

import msgspec
from btclib_secp256k1 import keys, recovery
from eth_hash.auto import keccak

from chain.errors import ChainError, RejectedError
from wire.storage.atomic_file import write_atomically

Address = str

ADDRESS_PATTERN = "0x[0-9a-f]{40}"
SIGNATURE_BYTES = 65

# Field types for records. msgspec validates the constraints when it decodes.
AddressField = Annotated[str, msgspec.Meta(pattern=rf"\A{ADDRESS_PATTERN}\Z")]
SignatureField = Annotated[bytes, msgspec.Meta(min_length=SIGNATURE_BYTES, max_length=SIGNATURE_BYTES)]

_CURVE_ORDER = 0xFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFEBAAEDCE6AF48A03BBFD25E8CD0364141
_V_OFFSET = 27
_MAX_FILE_BYTES = 1024


class _KeyFile(msgspec.Struct, frozen=True):
    version: Literal[1]
    address: str
    secret: str


class SigningKey:
    """The private key of the owner or of a gateway."""

    def __init__(self, secret: bytes) -> None:
        if len(secret) != 32 or not 0 < int.from_bytes(secret) < _CURVE_ORDER:
            raise RejectedError("A secret key is 32 bytes: a number above zero and below the order of secp256k1.")
        self.secret = secret
        self.address = _derive_address(keys.pubkey_from_prvkey(secret, compressed=False))

    @classmethod
    def generate_random(cls) -> Self:
        return cls((1 + secrets.randbelow(_CURVE_ORDER - 1)).to_bytes(32))

    @classmethod
    def from_file(cls, path: Path) -> Self:
        try:
            with path.open("rb") as file:
                key_file = msgspec.json.decode(file.read(_MAX_FILE_BYTES), type=_KeyFile)
            key = cls(bytes.fromhex(key_file.secret))
        except OSError as error:
            raise ChainError(f"Cannot read the key {path}: {error.strerror}.", hint="Check the path.") from None
        except msgspec.DecodeError, ValueError, RejectedError:
            # The parser's own message might quote the secret.
            raise RejectedError(f"{path} is not a key file of version 1.", hint="Restore it from a backup.") from None
        if key.address != key_file.address:
            raise RejectedError(f"The secret in {path} does not match its address.", hint="Restore it from a backup.")
        return key

    def write_file(self, path: Path) -> None:
        key_file = _KeyFile(1, self.address, self.secret.hex())
        try:
            write_atomically(path, msgspec.json.encode(key_file) + b"\n", mode=0o600)
        except OSError as error:
            raise ChainError(f"Cannot write the key {path}: {error.strerror}. Check its directory.") from None

    def sign_digest(self, digest: bytes) -> bytes:
        """Return r, s and v. Signing is deterministic (RFC 6979), so equal runs produce equal manifests."""
        compact_signature, recovery_id = recovery.sign(digest, self.secret, verify=False)
        return compact_signature + bytes([recovery_id + _V_OFFSET])

    def __repr__(self) -> str:
        return f"Key({self.address})"

    def __reduce__(self) -> tuple[type[Self], tuple[bytes]]:
        return type(self), (self.secret,)


def recover_signer(digest: bytes, signature: bytes) -> Address:
    """Return the address that signed `digest`. Raises RejectedError if `signature` is malformed or has a high s."""
    if len(signature) != SIGNATURE_BYTES or signature[64] - _V_OFFSET not in (0, 1):
        raise RejectedError(
            f"A signature of {len(signature)} bytes is malformed: it must be 65 bytes that end in 27 or 28."
        )
    if int.from_bytes(signature[32:64]) > _CURVE_ORDER // 2:
        raise RejectedError("A signature is malleated: its s is in the upper half of the curve's order.")
    try:
        return _derive_address(recovery.recover(digest, signature[:64], signature[64] - _V_OFFSET, compressed=False))
    except ValueError:
        raise RejectedError("A signature is malformed: no public key can be recovered from it.") from None


def _derive_address(uncompressed_public_key: bytes) -> Address:
    return "0x" + keccak(uncompressed_public_key[1:])[-20:].hex()
