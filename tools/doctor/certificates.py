"""Checks a node's certificate chain, its expiry date and the permissions of its key files."""

import time
from collections.abc import Iterable
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature

from tools.doctor.checks import CheckResult
from wire.errors import WireError
from wire.settings.sections import TlsSettings
from wire.tls import NodeIdentity, create_client_tls_context

EXPIRY_WARNING_DAYS = 90  # Renewal is due long before this threshold, so reaching it means that renewal is failing.
RECOPY_KIT_HINT = "Copy the node's kit from the owner directory again."
_SECONDS_PER_DAY = 24 * 3600


def read_certificates(path: Path) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(path.read_bytes())
    except ValueError:
        raise WireError(f"{path} holds no PEM certificate.", hint=RECOPY_KIT_HINT) from None


def check_certificate(tls: TlsSettings, identity: NodeIdentity | None) -> CheckResult:
    """Check the chain, name and expiry. `identity=None` skips the name check, for an operator-managed broker."""
    chain, trusted = read_certificates(tls.certificate), read_certificates(tls.authority)
    create_client_tls_context(tls)
    for index, certificate in enumerate(chain):
        if not any(_is_issued_by(certificate, issuer) for issuer in (*chain[index + 1 :], *trusted)):
            return CheckResult("fail", f"{tls.certificate} was not issued under {tls.authority}.", RECOPY_KIT_HINT)
    if identity and identity.dns_name not in _get_dns_names(chain[0]):
        hint = "Correct the names in the settings, or use this node's own kit."
        return CheckResult("fail", f"{tls.certificate} is not for {identity.dns_name}.", hint)
    issuers = [certificate for certificate in trusted if any(_is_issued_by(issued, certificate) for issued in chain)]
    expiry = min(certificate.not_valid_after_utc for certificate in (*chain, *issuers))
    remaining_days = (expiry.timestamp() - time.time()) / _SECONDS_PER_DAY
    if remaining_days < 0:
        hint = "Check this machine's date. If it is right, the node needs a new certificate (docs/operations.md)."
        return CheckResult("fail", f"It expired on {expiry:%Y-%m-%d}.", hint)
    if remaining_days < EXPIRY_WARNING_DAYS:
        hint = "It is not being renewed: check that this node and its site's gateway run, and read their logs."
        return CheckResult("warn", f"Only {remaining_days:.0f} days are left.", hint)
    return CheckResult("ok", f"It chains to its authority, and has {remaining_days:.0f} days left.")


def check_secret_permissions(paths: Iterable[Path]) -> CheckResult:
    """Fail on access by other users. Group access only warns, since containers often receive secrets that way."""
    modes = {str(path): path.stat().st_mode for path in paths}
    if world_accessible := " ".join(path for path, mode in modes.items() if mode & 0o007):
        return CheckResult("fail", "Other users can access a key file.", f"Run: chmod 600 {world_accessible}")
    if group_accessible := " ".join(path for path, mode in modes.items() if mode & 0o070):
        return CheckResult(
            "warn", "A group can access a key file.", f"Unless that is intended, run: chmod 600 {group_accessible}"
        )
    return CheckResult("ok", f"No other user can read {', '.join(Path(path).name for path in modes)}.")


def _is_issued_by(certificate: x509.Certificate, issuer: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(issuer)
    except ValueError, TypeError, InvalidSignature:
        return False
    return True


def _get_dns_names(certificate: x509.Certificate) -> list[str]:
    return [
        name
        for extension in certificate.extensions
        if isinstance(extension.value, x509.SubjectAlternativeName)
        for name in extension.value.get_values_for_type(x509.DNSName)
    ]
