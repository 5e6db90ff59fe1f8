"""Reconciles a site's broker ACL, CRL and certificates with the member directory and the current term."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cryptography import x509
from msgspec.structs import replace

from fog_gateway.membership import mosquitto
from fog_gateway.membership.certificate_authority import (
    CertificateAuthority,
    CertificateSubject,
    compute_term,
    encode_certificates,
    get_tls_paths,
)
from fog_gateway.membership.directory import DeviceEntry, MemberDirectory
from fog_gateway.settings import GatewaySettings
from wire.errors import WireError
from wire.mqtt import topics
from wire.mqtt.connection import CONNECT_TIMEOUT_SECONDS, MqttConnection
from wire.settings.sections import BrokerSettings
from wire.storage.atomic_file import write_atomically
from wire.tls import NodeIdentity

log = logging.getLogger(__name__)

REPUBLISH_INTERVAL_SECONDS = 3600  # A broker loses retained certificates if it crashes.


class SiteReconciler:
    def __init__(self, settings: GatewaySettings, authority: CertificateAuthority) -> None:
        self._settings, self._authority = settings, authority
        self._must_reload = True  # The previous process may have exited between a write and the SIGHUP.
        self._serial: int | None = None  # of the directory from which `_access_files` was built
        self._access_files: dict[str, bytes] = {}
        self._disconnected_names: set[str] = set()
        self._restored_readers: set[str] = set()  # since the last reload
        self._published_version: object = None

    def reconcile_site(self, member_directory: MemberDirectory) -> None:
        """Renew certificates, update the broker and disconnect revoked clients. A failed call can be retried."""
        settings = self._settings
        is_member = settings.name not in member_directory.revoked
        if is_member:
            self._renew_certificate(settings.tls.certificate)
        if settings.broker is None or settings.mosquitto is None:
            return
        self._update_broker_files(settings.mosquitto, member_directory)
        devices, revoked = member_directory.get_site_devices(settings.name)
        for name in [device.name for device in revoked] + ([] if is_member else [settings.name]):
            if name not in self._disconnected_names:
                # The broker allows one connection and session per name, so connecting as `name` ends both.
                with self._connect_as(name, settings.broker):
                    self._disconnected_names.add(name)
        if is_member:
            self._restore_reader_sessions(devices, settings.broker)
        version = (member_directory.serial, compute_term(time.time()), time.monotonic() // REPUBLISH_INTERVAL_SECONDS)
        if is_member and version != self._published_version:
            self._publish_certificates(devices, settings.broker)
            self._published_version = version

    def _update_broker_files(self, broker_directory: Path, member_directory: MemberDirectory) -> None:
        self._must_reload |= self._renew_certificate(get_tls_paths(broker_directory).certificate)
        if is_new_serial := member_directory.serial != self._serial:
            gateway_subject = CertificateSubject.from_certificate(
                _read_certificate_chain(self._settings.tls.certificate)[0]
            )
            self._access_files = mosquitto.build_access_files(member_directory, gateway_subject, self._authority)
            self._serial = member_directory.serial
            self._must_reload = True
        for name, data in self._access_files.items():
            if not (path := broker_directory / name).exists() or path.read_bytes() != data:
                self._must_reload = True
                if not is_new_serial:  # A stale file was restored, so revoked clients may have reconnected.
                    self._disconnected_names.clear()
                write_atomically(path, data, 0o600)
        if self._must_reload and not mosquitto.reload_broker(broker_directory):
            raise WireError(
                f"No Mosquitto of this user runs in {broker_directory}, so the broker may not know who is enrolled "
                "or revoked. Start it there."
            )
        if self._must_reload:
            self._restored_readers.clear()
        self._must_reload = False

    def _restore_reader_sessions(self, devices: list[DeviceEntry], broker: BrokerSettings) -> None:
        """After a reload, Mosquitto queues nothing for an offline session until that session has connected again.

        A reader that is online is disconnected, and reconnects. Agents need no queue, since sensors retain their rows.
        """
        for device in devices:
            if device.role == "reader" and device.name not in self._restored_readers:
                with self._connect_as(device.name, broker, persistent_session=True):
                    self._restored_readers.add(device.name)

    def _renew_certificate(self, path: Path) -> bool:
        current, *issuers = _read_certificate_chain(path)
        renewed = self._authority.issue_certificate(CertificateSubject.from_certificate(current))
        if expires_later := renewed.not_valid_after_utc > current.not_valid_after_utc:
            write_atomically(path, encode_certificates(renewed, *issuers))
            log.info("Renewed %s until %s.", path, renewed.not_valid_after_utc.date())
        return expires_later

    def _publish_certificates(self, devices: list[DeviceEntry], broker: BrokerSettings) -> None:
        with self._connect_as(mosquitto.RENEWAL_CLIENT_NAME, broker) as connection:
            for device in devices:
                certificate = encode_certificates(self._authority.issue_certificate(device.certificate_subject))
                topic = topics.format_certificate_topic(device.site, device.name)
                message_info = connection.publish_message(topic, certificate, retain=True)
                with suppress(RuntimeError):
                    message_info.wait_for_publish(CONNECT_TIMEOUT_SECONDS)
                    if message_info.is_published():
                        continue
                raise WireError(f"The broker at {broker} did not acknowledge the certificate of {device.name}.")

    @contextmanager
    def _connect_as(
        self, name: str, broker: BrokerSettings, persistent_session: bool = False
    ) -> Iterator[MqttConnection]:
        identity = NodeIdentity("warden", name, self._settings.name)
        with self._authority.issue_temporary_credentials(identity, self._settings.state_directory) as tls:
            connection = MqttConnection(replace(broker, tls=tls), name, persistent_session=persistent_session)
            connection.stop_receiving()  # The session's queued messages stay queued.
            with connection:
                yield connection


def _read_certificate_chain(path: Path) -> list[x509.Certificate]:
    try:
        chain = x509.load_pem_x509_certificates(path.read_bytes())
        CertificateSubject.from_certificate(chain[0])
    except ValueError, x509.ExtensionNotFound:
        raise WireError(f"Cannot renew {path}, which is not a kit's certificate. Copy it from the kit.") from None
    return chain
