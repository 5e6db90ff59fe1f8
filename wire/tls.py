"""Node identities and mutual TLS credentials.

A certificate's one DNS name identifies its subject: `NAME.ROLE.SITE.blockhfl`, or `NAME.gateway.blockhfl` for a
gateway, whose name is its site's. Clients check that name, not the address that they connect to, so a
certificate is valid for any host name or IP address.
"""

import ssl
from dataclasses import dataclass
from typing import TYPE_CHECKING

from wire.errors import WireError
from wire.settings.sections import TlsSettings

if TYPE_CHECKING:
    import grpc


@dataclass(frozen=True)
class NodeIdentity:
    role: str
    name: str
    site: str

    @classmethod
    def for_gateway(cls, name: str) -> NodeIdentity:
        return cls("gateway", name, name)

    @classmethod
    def from_dns_name(cls, dns_name: str) -> NodeIdentity | None:
        match dns_name.split("."):
            case [name, "gateway", "blockhfl"]:
                return cls.for_gateway(name)
            case [name, role, site, "blockhfl"] if role != "gateway":
                return cls(role, name, site)
        return None

    @property
    def dns_name(self) -> str:
        site = "" if self.role == "gateway" else f".{self.site}"
        return f"{self.name}.{self.role}{site}.blockhfl"


OWNER_IDENTITY = NodeIdentity("owner", "owner", "owner")


def get_certificate_mtime_ns(tls: TlsSettings) -> int:
    """Return the certificate file's modification time, which changes on renewal."""
    return tls.certificate.stat().st_mtime_ns


def create_client_tls_context(tls: TlsSettings) -> ssl.SSLContext:
    """Return a client context. Raises WireError for an invalid file, which gRPC would report as a failed connection."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        context.load_verify_locations(tls.authority)
    except OSError as error:
        raise WireError(f"{tls.authority} must be the authority's PEM certificate: {error.strerror}") from None
    try:
        context.load_cert_chain(tls.certificate, tls.key)
    except OSError as error:
        raise WireError(
            f"{tls.certificate} and {tls.key} must be a PEM certificate and its key: {error.strerror}"
        ) from None
    return context


def load_client_credentials(tls: TlsSettings) -> grpc.ChannelCredentials:
    import grpc  # A sensor uses this module, but does not install gRPC.

    create_client_tls_context(tls)
    return grpc.ssl_channel_credentials(tls.authority.read_bytes(), tls.key.read_bytes(), tls.certificate.read_bytes())


def load_server_credentials(tls: TlsSettings) -> grpc.ServerCredentials:
    """Return credentials that reload the files before a handshake, so that a renewal needs no restart."""
    import grpc

    loaded_mtime_ns = None

    def reload_if_changed() -> grpc.ServerCertificateConfiguration | None:
        nonlocal loaded_mtime_ns
        if loaded_mtime_ns is not None and loaded_mtime_ns == get_certificate_mtime_ns(tls):
            return None
        create_client_tls_context(tls)
        loaded_mtime_ns, key_pair = get_certificate_mtime_ns(tls), (tls.key.read_bytes(), tls.certificate.read_bytes())
        return grpc.ssl_server_certificate_configuration([key_pair], tls.authority.read_bytes())

    initial_configuration = reload_if_changed()
    assert initial_configuration
    return grpc.dynamic_ssl_server_credentials(initial_configuration, reload_if_changed, True)  # type: ignore[arg-type]
