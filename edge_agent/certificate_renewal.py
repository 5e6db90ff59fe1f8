"""Installs the renewed certificate that the site's gateway publishes on the broker. The key does not change."""

import logging

from wire.service.error_log import RepeatedErrorLog
from wire.settings.sections import TlsSettings
from wire.storage.atomic_file import write_atomically

log = logging.getLogger(__name__)

MAX_CERTIFICATE_BYTES = 16 << 10


class CertificateRenewer:
    def __init__(self, tls: TlsSettings | None) -> None:
        self._tls = tls
        self._error_log = RepeatedErrorLog("Certificate renewal works again.")

    def install_certificate(self, certificate_pem: bytes) -> None:
        if self._tls is None:
            return
        try:
            if certificate_pem != self._tls.certificate.read_bytes() and _is_renewal(certificate_pem, self._tls):
                write_atomically(self._tls.certificate, certificate_pem)
                self._error_log.log_recovery()
                log.info("Renewed %s.", self._tls.certificate)
        except (OSError, ValueError) as error:
            self._error_log.log_failure(f"The certificate is not renewed: {error}")


def _is_renewal(certificate_pem: bytes, tls: TlsSettings) -> bool:
    """Return whether `certificate_pem` expires after the installed one. Raises ValueError if it differs otherwise."""
    # Imported here, since a device needs them only three times a year.
    from cryptography import x509
    from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm

    if len(certificate_pem) > MAX_CERTIFICATE_BYTES or certificate_pem.count(b"-----BEGIN") != 1:
        raise ValueError(f"the payload is not one PEM certificate of at most {MAX_CERTIFICATE_BYTES:,} bytes.")
    renewed = x509.load_pem_x509_certificate(certificate_pem)
    current = x509.load_pem_x509_certificate(tls.certificate.read_bytes())
    authority = x509.load_pem_x509_certificate(tls.authority.read_bytes())
    try:
        renewed.verify_directly_issued_by(authority)
    except InvalidSignature, UnsupportedAlgorithm, TypeError, ValueError:
        raise ValueError("the site's authority did not sign the received certificate.") from None
    if (renewed.subject, renewed.public_key(), [*renewed.extensions]) != (
        current.subject,
        current.public_key(),
        [*current.extensions],
    ):
        raise ValueError("the received certificate has another key, subject or extensions.")
    return renewed.not_valid_after_utc > current.not_valid_after_utc
