"""Checks the broker's TCP and TLS connectivity, and its ACL and CRL files.

No MQTT packet is sent: the broker allows one session per certificate, so it would disconnect the running service.
"""

import socket
import ssl
import time
from contextlib import suppress

from fog_gateway.membership import mosquitto
from fog_gateway.membership.certificate_authority import CertificateAuthority, CertificateSubject
from fog_gateway.membership.members import load_member_directory
from fog_gateway.settings import GatewaySettings
from tools.doctor import certificates
from tools.doctor.certificates import RECOPY_KIT_HINT
from tools.doctor.checks import CheckResult
from wire.settings.sections import BrokerSettings
from wire.tls import create_client_tls_context

CONNECT_TIMEOUT_SECONDS = 10
TLS_ALERT_TIMEOUT_SECONDS = 1.0
START_BROKER_HINT = "Start the broker, or correct `broker.host` and `broker.port`."
STALE_ACL_HINT = "Check that the gateway runs and can write its kit, and read its log."


def check_broker(broker_settings: BrokerSettings) -> CheckResult:
    context = create_client_tls_context(broker_settings.tls) if broker_settings.tls else None
    try:
        connection = socket.create_connection((broker_settings.host, broker_settings.port), CONNECT_TIMEOUT_SECONDS)
    except OSError as error:
        detail = f"Cannot reach the broker at {broker_settings} ({error.strerror or error})."
        return CheckResult("fail", detail, START_BROKER_HINT)
    with connection:
        if context is None:
            return CheckResult("ok", f"{broker_settings} accepts connections. Without TLS, nothing more is checked.")
        try:
            _perform_handshake(context, connection, broker_settings.host)
        except ssl.SSLCertVerificationError as error:
            detail = f"The broker at {broker_settings} is not trusted: {error.verify_message.rstrip('.')}."
            hint = "Set `broker.host` to the name in its certificate, use this site's kit, and check the date."
            return CheckResult("fail", detail, hint)
        except OSError as error:
            return _describe_handshake_failure(broker_settings, getattr(error, "reason", None) or type(error).__name__)
    return CheckResult("ok", f"{broker_settings} is trusted, and accepts this certificate.")


def _perform_handshake(context: ssl.SSLContext, connection: socket.socket, host: str) -> None:
    start_time = time.monotonic()
    with context.wrap_socket(connection, server_hostname=host) as tls_socket:
        # A TLS 1.3 server rejects a client certificate after the handshake, and sends nothing if it accepts it.
        tls_socket.settimeout(TLS_ALERT_TIMEOUT_SECONDS + time.monotonic() - start_time)
        with suppress(TimeoutError):
            if not tls_socket.recv(1):
                raise ConnectionResetError


def _describe_handshake_failure(broker_settings: BrokerSettings, reason: str) -> CheckResult:
    if "REVOKED" in reason:
        hint = "Enroll the node under a new name."
        return CheckResult("fail", f"The broker at {broker_settings} reports that this certificate is revoked.", hint)
    if "CERTIFICATE" in reason or "UNKNOWN_CA" in reason:
        return CheckResult(
            "fail", f"The broker at {broker_settings} refuses this certificate ({reason}).", RECOPY_KIT_HINT
        )
    hint = "Check that `broker.port` is its TLS port, and read its log."
    return CheckResult("fail", f"The TLS handshake with {broker_settings} failed ({reason}).", hint)


def check_broker_acl(gateway_settings: GatewaySettings) -> CheckResult:
    """Check that the ACL and CRL match the member directory; stale files would admit revoked devices."""
    signed_directory, broker_directory = load_member_directory(gateway_settings), gateway_settings.mosquitto
    assert signed_directory and broker_directory and gateway_settings.site_authority
    member_directory, serial = signed_directory.member_directory, signed_directory.member_directory.serial
    subject = CertificateSubject.from_certificate(certificates.read_certificates(gateway_settings.tls.certificate)[0])
    authority = CertificateAuthority.from_file(gateway_settings.site_authority)
    for name, expected_data in mosquitto.build_access_files(member_directory, subject, authority).items():
        if (path := broker_directory / name).read_bytes() != expected_data:
            return CheckResult("fail", f"{path} does not match member directory {serial}.", STALE_ACL_HINT)
    if not mosquitto.can_reload_broker(broker_directory):
        detail = f"No Mosquitto of this user runs in {broker_directory}, so revocations cannot be applied."
        return CheckResult("fail", detail, "Start it in that directory, as the gateway's user.")
    return CheckResult("ok", f"The broker's files match member directory {serial}, and it can be signalled.")
