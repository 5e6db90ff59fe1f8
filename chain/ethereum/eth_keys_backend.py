"""An eth-keys backend on libsecp256k1, for the transactions that eth-account signs and py-evm verifies.

The only fast backend of eth-keys needs coincurve, which has no build for Python 3.14.
"""

import os

from btclib_secp256k1 import keys, recovery
from eth_keys.backends.native.main import NativeECCBackend
from eth_keys.datatypes import PrivateKey, PublicKey, Signature
from eth_keys.exceptions import BadSignature


class Libsecp256k1Backend(NativeECCBackend):
    """Overrides the three operations that a transaction needs."""

    def ecdsa_sign(self, msg_hash: bytes, private_key: PrivateKey) -> Signature:
        compact_signature, recovery_id = recovery.sign(msg_hash, private_key.to_bytes(), verify=False)
        return Signature(compact_signature + bytes([recovery_id]), backend=self)

    def ecdsa_recover(self, msg_hash: bytes, signature: Signature) -> PublicKey:
        try:
            public_key = recovery.recover(msg_hash, signature.to_bytes()[:64], signature.v, compressed=False)
        except ValueError as error:
            raise BadSignature(str(error)) from error
        return PublicKey(public_key[1:], backend=self)

    def private_key_to_public_key(self, private_key: PrivateKey) -> PublicKey:
        return PublicKey(keys.pubkey_from_prvkey(private_key.to_bytes(), compressed=False)[1:], backend=self)


def select_backend() -> None:
    """Make `Libsecp256k1Backend` the default of eth-keys, which reads ECC_BACKEND_CLASS at each operation."""
    os.environ["ECC_BACKEND_CLASS"] = f"{__name__}.{Libsecp256k1Backend.__name__}"
