"""Certificate authorities (CAs): the owner's root CA, and one per site that renews that site's certificates.

A site CA has two certificates for one key. The site's devices and broker trust the self-signed one, so they
reject certificates from other sites. Other gateways trust the one cross-signed by the owner, whose name
constraints permit only that site's names.

Time is divided into terms of TERM_SECONDS. A certificate is determined by its subject, public key and term, so
renewal and revocation need no record of issued certificates.
"""

import contextlib
import hashlib
import shutil
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address, ip_network
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
    load_pem_private_key,
)
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from wire.errors import WireError
from wire.service import shutdown
from wire.settings.sections import TlsSettings
from wire.storage.atomic_file import write_atomically
from wire.tls import NodeIdentity

PrivateKey = ec.EllipticCurvePrivateKey
PublicKey = ec.EllipticCurvePublicKey


def generate_private_key() -> PrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def load_or_create_private_key(path: Path) -> PrivateKey:
    """Return the P-256 key in `path`, generating the file if it is missing. Raises WireError if it is invalid."""
    if not path.exists():
        write_atomically(path, encode_private_key(generate_private_key()), 0o600)
    with contextlib.suppress(ValueError, TypeError):
        if isinstance(key := load_pem_private_key(path.read_bytes(), None), PrivateKey):
            return key
    raise WireError(f"The key in {path} is corrupt.", hint="Restore it from a backup.")


def encode_private_key(key: PrivateKey) -> bytes:
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())


def encode_public_key(key: PublicKey) -> bytes:
    return key.public_bytes(Encoding.X962, PublicFormat.CompressedPoint)


def decode_public_key(data: bytes) -> PublicKey:
    return PublicKey.from_encoded_point(ec.SECP256R1(), data)


# A Raspberry Pi has no real-time clock, so its time at boot may be days in the past.
BACKDATE_PERIOD = timedelta(days=30)
AUTHORITY_LIFETIME = timedelta(days=20 * 365)
TERM_SECONDS = 120 * 24 * 3600
VALIDITY_TERM_COUNT = 3  # includes the term of issuance
TEMPORARY_CREDENTIALS_DIRECTORY = ".lent"  # a fixed name, so the next use removes files left by a killed process

_CLIENT_AUTH, _SERVER_AUTH = ExtendedKeyUsageOID.CLIENT_AUTH, ExtendedKeyUsageOID.SERVER_AUTH
# Strict TLS clients (Python 3.13 and later) require this extension and the key identifiers.
_CA_KEY_USAGE = x509.KeyUsage(
    digital_signature=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    key_cert_sign=True,
    crl_sign=True,
    encipher_only=False,
    decipher_only=False,
)


def compute_term(timestamp: float) -> int:
    return int(timestamp // TERM_SECONDS)


def get_tls_paths(directory: Path) -> TlsSettings:
    return TlsSettings(
        authority=directory / "authority.pem", certificate=directory / "tls.pem", key=directory / "tls.key"
    )


def encode_certificates(*certificates: x509.Certificate) -> bytes:
    return b"".join(certificate.public_bytes(Encoding.PEM) for certificate in certificates)


@dataclass(frozen=True)
class CertificateSubject:
    common_name: str  # The broker uses it as the client's username.
    alternative_name: x509.GeneralName
    extended_key_usages: tuple[x509.ObjectIdentifier, ...]
    public_key: PublicKey

    @classmethod
    def for_node(cls, identity: NodeIdentity, public_key: PublicKey) -> CertificateSubject:
        """Return the subject for `identity`. Only the gateway role gets the server authentication usage."""
        key_usages = (_CLIENT_AUTH, _SERVER_AUTH) if identity.role == "gateway" else (_CLIENT_AUTH,)
        return cls(identity.name, x509.DNSName(identity.dns_name), key_usages, public_key)

    @classmethod
    def for_broker(cls, site: str, host: str, public_key: PublicKey) -> CertificateSubject:
        """Return a server-only subject for `host`, the name that MQTT clients verify."""
        try:
            name: x509.GeneralName = x509.IPAddress(ip_address(host))
        except ValueError:
            name = x509.DNSName(host)
        return cls(f"broker of {site}", name, (_SERVER_AUTH,), public_key)

    @classmethod
    def from_certificate(cls, certificate: x509.Certificate) -> CertificateSubject:
        key, get_extension = certificate.public_key(), certificate.extensions.get_extension_for_class
        if not isinstance(key, PublicKey):
            raise ValueError("the certificate's key is not an elliptic-curve key")
        return cls(
            str(certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)[0].value),
            get_extension(x509.SubjectAlternativeName).value[0],
            tuple(get_extension(x509.ExtendedKeyUsage).value),
            key,
        )

    def compute_serial_number(self, term: int) -> int:
        prefix = f"{self.common_name} {self.alternative_name.value} {term} ".encode()
        return int.from_bytes(hashlib.sha256(prefix + encode_public_key(self.public_key)).digest()[:16])


@dataclass(frozen=True)
class CertificateAuthority:
    key: PrivateKey
    certificate: x509.Certificate

    @classmethod
    def create_self_signed(cls, site: str | None = None) -> CertificateAuthority:
        key, name = generate_private_key(), _build_name(f"Block-HFL {site}" if site else "Block-HFL")
        builder = _create_ca_builder(name, name, key.public_key(), path_length=0 if site else 1)
        return cls(key, builder.sign(key, SHA256()))

    @classmethod
    def from_file(cls, path: Path) -> CertificateAuthority:
        pem_data = path.read_bytes()
        with contextlib.suppress(ValueError, TypeError):
            key, certificate = load_pem_private_key(pem_data, None), x509.load_pem_x509_certificate(pem_data)
            if isinstance(key, PrivateKey) and key.public_key() == certificate.public_key():
                return cls(key, certificate)
        raise WireError(f"The certificate authority in {path} is corrupt.", hint="Restore it from a backup.")

    @classmethod
    def load_or_create(cls, path: Path, site: str | None = None) -> CertificateAuthority:
        if not path.exists():
            authority = cls.create_self_signed(site)
            write_atomically(
                path, encode_certificates(authority.certificate) + encode_private_key(authority.key), 0o600
            )
        return cls.from_file(path)

    def cross_sign(self, site: str, site_authority: CertificateAuthority) -> x509.Certificate:
        """Return a certificate for `site_authority` that is valid only for the names of `site`."""
        # gRPC matches a hostname against every type of alternative name, so the other types are constrained too.
        name_constraints = x509.NameConstraints(
            [
                x509.DNSName(NodeIdentity.for_gateway(site).dns_name),
                x509.DNSName(f"{site}.blockhfl"),
                x509.RFC822Name("none.invalid"),
                x509.UniformResourceIdentifier("none.invalid"),
            ],
            [x509.IPAddress(ip_network(network)) for network in ("0.0.0.0/0", "::/0")],
        )
        site_name, site_key = site_authority.certificate.subject, site_authority.key.public_key()
        builder = _create_ca_builder(self.certificate.subject, site_name, site_key, path_length=0)
        return self._sign_certificate(builder.add_extension(name_constraints, critical=True))

    def issue_certificate(self, subject: CertificateSubject, term: int | None = None) -> x509.Certificate:
        """Return the certificate of `subject` for `term` (default: the current term).

        Its validity starts with the CA's, so peers accept it even if the issuer's clock is ahead.
        """
        terms = self._valid_terms
        term = min(max(compute_term(time.time()) if term is None else term, terms[0]), terms[-1])
        builder = x509.CertificateBuilder(
            self.certificate.subject,
            _build_name(subject.common_name),
            subject.public_key,
            subject.compute_serial_number(term),
            self.certificate.not_valid_before_utc,
            datetime.fromtimestamp((term + VALIDITY_TERM_COUNT) * TERM_SECONDS, UTC),
        )
        builder = builder.add_extension(x509.SubjectAlternativeName([subject.alternative_name]), critical=False)
        return self._sign_certificate(
            builder.add_extension(x509.ExtendedKeyUsage(subject.extended_key_usages), critical=False)
        )

    def build_revocation_list(self, subjects: Iterable[CertificateSubject]) -> bytes:
        """Return a PEM CRL with the serial number of each of `subjects` for every term."""
        start, end = self.certificate.not_valid_before_utc, self.certificate.not_valid_after_utc
        entries = [
            x509.RevokedCertificateBuilder(subject.compute_serial_number(term), start).build()
            for subject in subjects
            for term in self._valid_terms
        ]
        builder = x509.CertificateRevocationListBuilder(self.certificate.subject, start, end, [], entries)
        return builder.sign(self.key, SHA256(), ecdsa_deterministic=True).public_bytes(Encoding.PEM)

    def issue_node_credentials(self, identity: NodeIdentity, output_directory: Path) -> TlsSettings:
        """Write a node's TLS files to `output_directory` and return their paths. An existing key is reused."""
        key = load_or_create_private_key(get_tls_paths(output_directory).key)
        return self._write_certificates(CertificateSubject.for_node(identity, key.public_key()), output_directory)

    def issue_broker_credentials(self, site: str, host: str, output_directory: Path) -> TlsSettings:
        key = load_or_create_private_key(get_tls_paths(output_directory).key)
        return self._write_certificates(CertificateSubject.for_broker(site, host, key.public_key()), output_directory)

    @contextlib.contextmanager
    def issue_temporary_credentials(self, identity: NodeIdentity, parent_directory: Path) -> Iterator[TlsSettings]:
        """Yield TLS files that are deleted on exit. `parent_directory` supports one such context at a time."""
        shutil.rmtree(directory := parent_directory / TEMPORARY_CREDENTIALS_DIRECTORY, ignore_errors=True)
        with shutdown.call_on_exit(lambda: shutil.rmtree(directory, ignore_errors=True)):
            yield self.issue_node_credentials(identity, directory)

    def _write_certificates(self, subject: CertificateSubject, directory: Path) -> TlsSettings:
        tls = get_tls_paths(directory)
        write_atomically(tls.authority, encode_certificates(self.certificate))
        write_atomically(tls.certificate, encode_certificates(self.issue_certificate(subject)))
        return tls

    @property
    def _valid_terms(self) -> range:
        start, end = self.certificate.not_valid_before_utc, self.certificate.not_valid_after_utc
        return range(compute_term(start.timestamp()), compute_term(end.timestamp()) + 1)

    def _sign_certificate(self, builder: x509.CertificateBuilder) -> x509.Certificate:
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())
        return builder.add_extension(issuer, critical=False).sign(self.key, SHA256(), ecdsa_deterministic=True)


def _build_name(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _create_ca_builder(
    issuer: x509.Name, subject: x509.Name, key: PublicKey, path_length: int
) -> x509.CertificateBuilder:
    now, serial = datetime.now(UTC), x509.random_serial_number()
    return (
        x509.CertificateBuilder(issuer, subject, key, serial, now - BACKDATE_PERIOD, now + AUTHORITY_LIFETIME)
        .add_extension(x509.BasicConstraints(ca=True, path_length=path_length), critical=True)
        .add_extension(_CA_KEY_USAGE, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )
