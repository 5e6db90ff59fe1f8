"""The member directory: the fleet's members, signed by the owner's CA and gossiped between gateways.

It is not stored on the chain, so revocation works during a chain outage and names and addresses stay private.
"""

from dataclasses import dataclass
from typing import Literal

import msgspec
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ec import ECDSA
from cryptography.hazmat.primitives.hashes import SHA256

from fog_gateway.membership import certificate_authority
from fog_gateway.membership.certificate_authority import CertificateAuthority, CertificateSubject
from fog_gateway.settings import PeerSettings
from wire.errors import WireError
from wire.settings.sections import NodeName
from wire.tls import NodeIdentity

DeviceRole = Literal["agent", "sensor", "reader"]

_SIGNATURE_PREFIX = b"Block-HFL directory\n"  # domain separation: the signature is invalid for any other message


class DeviceEntry(msgspec.Struct, frozen=True, array_like=True):
    name: NodeName
    role: DeviceRole
    site: NodeName
    key: bytes
    sensors: tuple[NodeName, ...] = ()  # the sensors that an agent may read; empty means all

    @property
    def certificate_subject(self) -> CertificateSubject:
        return CertificateSubject.for_node(
            NodeIdentity(self.role, self.name, self.site), certificate_authority.decode_public_key(self.key)
        )


class MemberDirectory(msgspec.Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    serial: int
    gateways: tuple[PeerSettings, ...]
    devices: tuple[DeviceEntry, ...]  # includes revoked devices, whose certificates the broker's CRL must list
    revoked: tuple[NodeName, ...]

    def get_site_devices(self, site: str) -> tuple[list[DeviceEntry], list[DeviceEntry]]:
        """Return the active devices and the revoked devices of `site`."""
        revoked_names, devices = set(self.revoked), [device for device in self.devices if device.site == site]
        active_devices = [device for device in devices if device.name not in revoked_names]
        return active_devices, [device for device in devices if device.name in revoked_names]

    def sign_with(self, authority: CertificateAuthority) -> SignedDirectory:
        body = msgspec.msgpack.encode(self)
        signature = authority.key.sign(_SIGNATURE_PREFIX + body, ECDSA(SHA256(), deterministic_signing=True))
        return SignedDirectory(self, msgspec.msgpack.encode((body, signature)))


@dataclass(frozen=True)
class SignedDirectory:
    member_directory: MemberDirectory
    data: bytes

    @classmethod
    def verify_and_decode(cls, data: bytes, authorities_pem: bytes) -> SignedDirectory:
        """Verify `data` with the first certificate in `authorities_pem`, the owner's. Raises WireError if invalid."""
        try:
            owner_key = x509.load_pem_x509_certificates(authorities_pem)[0].public_key()
            if not isinstance(owner_key, certificate_authority.PublicKey):
                raise InvalidSignature
            body, signature = msgspec.msgpack.decode(data, type=tuple[bytes, bytes])
            owner_key.verify(signature, _SIGNATURE_PREFIX + body, ECDSA(SHA256()))
        except InvalidSignature, ValueError, msgspec.DecodeError:
            raise WireError("the directory is corrupt, or not signed by this fleet's owner") from None
        try:
            return cls(msgspec.msgpack.decode(body, type=MemberDirectory), data)
        except msgspec.DecodeError as error:
            raise WireError(f"the directory is of a later release ({error}). Upgrade Block-HFL") from None

    def is_successor_of(self, current: SignedDirectory) -> bool:
        """Return whether this serial exceeds that of `current`.

        Raises WireError if a revocation is missing: revocations are permanent, even if the owner restores a backup.
        """
        if self.member_directory.serial <= current.member_directory.serial:
            return False
        if missing_revocations := set(current.member_directory.revoked) - set(self.member_directory.revoked):
            raise WireError(f"the directory omits the revocation of {min(missing_revocations)}. Revoke it again")
        return True
