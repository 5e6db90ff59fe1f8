"""Issues and renews the TLS certificates with which a site's agent and gateway authenticate each other."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

from fog_gateway.membership import certificate_authority
from fog_gateway.membership.certificate_authority import (
    CertificateAuthority,
    CertificateSubject,
    encode_certificates,
    get_tls_paths,
)
from fog_gateway.settings import GatewaySettings
from wire.errors import WireError
from wire.storage import damage
from wire.tls import NodeIdentity

RENEWAL_INTERVAL_SECONDS = 60  # A device without a real-time clock may jump by years.

_AUTHORITY_MARGIN = timedelta(days=365)


class SiteCredentials:
    """In a fleet, the kit has the site's authority, and the gateway renews its own certificate."""

    def __init__(self, gateway: GatewaySettings, agent_name: str) -> None:
        self._gateway, self._agent_identity = gateway, NodeIdentity("agent", agent_name, gateway.name)
        self._agent_directory = gateway.key.parent / "agent-tls"
        self.agent_tls = get_tls_paths(self._agent_directory)

    def renew_certificates(self) -> None:
        """Write each certificate that is missing, damaged or from an earlier term. Raises OSError or WireError."""
        gateway = self._gateway
        if gateway.site_authority:
            authority = CertificateAuthority.from_file(gateway.site_authority)
        else:
            authority = _ensure_current_authority(gateway.key.parent / "authority.key", gateway.name)
            _ensure_certificate(authority, NodeIdentity.for_gateway(gateway.name), gateway.tls.key.parent)
        _ensure_certificate(authority, self._agent_identity, self._agent_directory)


def _ensure_current_authority(path: Path, site: str) -> CertificateAuthority:
    """Return the authority in `path`, replacing one that is not valid now. Only this process trusts it."""
    try:
        authority, now = CertificateAuthority.load_or_create(path, site), datetime.now(UTC)
    except WireError as error:
        damage.set_aside_file(path, error)
    else:
        certificate = authority.certificate
        if certificate.not_valid_before_utc < now < certificate.not_valid_after_utc - _AUTHORITY_MARGIN:
            return authority
        path.unlink()
    return CertificateAuthority.load_or_create(path, site)


def _ensure_certificate(authority: CertificateAuthority, identity: NodeIdentity, directory: Path) -> None:
    tls = get_tls_paths(directory)
    try:
        key = certificate_authority.load_or_create_private_key(tls.key)
    except WireError as error:
        damage.set_aside_file(tls.key, error)
        key = certificate_authority.load_or_create_private_key(tls.key)
    # Signing is deterministic, so a current certificate has exactly these bytes.
    certificate = authority.issue_certificate(CertificateSubject.for_node(identity, key.public_key()))
    expected_by_path = {tls.authority: authority.certificate, tls.certificate: certificate}
    if any(
        not path.exists() or path.read_bytes() != encode_certificates(item) for path, item in expected_by_path.items()
    ):
        authority.issue_node_credentials(identity, directory)
