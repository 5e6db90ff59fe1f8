"""Generation of kits: the relocatable directory of keys and settings for each machine.

An existing kit retains its keys and settings. Only data derived from the member list is replaced.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from edge_agent.sensor.settings import SensorSettings
from edge_agent.settings import AgentSettings, TrainingSettings
from fog_gateway.membership import certificate_authority, mosquitto
from fog_gateway.membership.certificate_authority import (
    CertificateAuthority,
    CertificateSubject,
    encode_certificates,
    get_tls_paths,
)
from fog_gateway.settings import GatewaySettings, SiteHttpSettings
from tools.errors import RunError
from tools.fleet.addresses import HostPort, parse_ip_address
from tools.fleet.config_files import encode_commented_toml, render_mosquitto_config
from tools.fleet.directory_publisher import MEMBER_DIRECTORY_FILENAME, DirectoryPublisher
from tools.fleet.inventory import FleetInventory, InventoryDevice, InventorySite
from tools.fleet.kit_privacy import BUDGET_FILENAME
from tools.fleet.owner_directory import GATEWAY_KEY_FILENAME, OwnerDirectory
from wire.settings import loader
from wire.settings.sections import BrokerSettings, GatewayEndpoint, SettingsSection
from wire.storage.atomic_file import write_atomically
from wire.tls import NodeIdentity

SITE_AUTHORITY_FILENAME = "site-authority.key"


def load_or_create_device_key(owner_directory: OwnerDirectory, name: str) -> bytes:
    """Return the public key of device `name`, creating the private key in its kit if it is missing."""
    kit = owner_directory.get_kit_directory(name)
    kit.mkdir(0o700, exist_ok=True)
    private_key = certificate_authority.load_or_create_private_key(get_tls_paths(kit).key)
    return certificate_authority.encode_public_key(private_key.public_key())


class KitWriter:
    """Writes each kit's certificate last, so a kit without one is incomplete and was never deployed."""

    def __init__(self, owner_directory: OwnerDirectory, fleet: FleetInventory, publisher: DirectoryPublisher) -> None:
        assert fleet.anchor
        self._owner_directory, self._fleet, self._publisher = owner_directory, fleet, publisher
        self._anchor = fleet.anchor

    def write_kits(self) -> Iterator[str]:
        """Update every kit, and yield the operator's instructions for each new or changed one."""
        for site in self._fleet.sites:
            kit = self._owner_directory.get_kit_directory(site.name)
            is_issued = get_tls_paths(kit).certificate.exists()
            for name in (GATEWAY_KEY_FILENAME, SITE_AUTHORITY_FILENAME) if is_issued else (GATEWAY_KEY_FILENAME,):
                if not (path := kit / name).exists():
                    raise RunError(f"{path} is missing. Copy the kit back from its machine, or from a backup.")
            authority = CertificateAuthority.load_or_create(kit / SITE_AUTHORITY_FILENAME, site.name)
            self._write_gateway_kit(site, authority)
            if not is_issued:
                broker_instruction = ", and in broker/ mosquitto -c mosquitto.conf" if site.broker else ""
                yield f"Copy the directory {kit} to its machine, and in it run blockhfl gateway{broker_instruction}."
            for device in self._fleet.get_active_devices(site):
                if get_tls_paths(self._owner_directory.get_kit_directory(device.name)).key.exists():
                    yield from self._write_device_kit(device, site, authority)

    def _write_gateway_kit(self, site: InventorySite, authority: CertificateAuthority) -> None:
        kit_directory = self._owner_directory.get_kit_directory(site.name).absolute()
        fleet, owner_authority = self._fleet, self._publisher.authority
        tls, broker_directory = get_tls_paths(kit_directory), kit_directory / "broker"
        defaults = GatewaySettings(
            name=site.name,
            listen=site.listen,
            key=kit_directory / GATEWAY_KEY_FILENAME,
            chain=fleet.chain,
            store=fleet.store,
            directory=kit_directory / MEMBER_DIRECTORY_FILENAME,
            site_authority=kit_directory / SITE_AUTHORITY_FILENAME,
            mosquitto=broker_directory if site.broker else None,
            anchor=self._anchor,
            tls=tls,
            broker=_build_broker_settings(site, kit_directory) if site.broker else None,
            http=SiteHttpSettings(listen=site.http),
        )
        _write_settings(kit_directory / "gateway.toml", defaults)
        if fleet.privacy:
            _write_if_changed(kit_directory / BUDGET_FILENAME, msgspec.json.encode(fleet.privacy))
        public_key = certificate_authority.load_or_create_private_key(tls.key).public_key()
        subject = CertificateSubject.for_node(NodeIdentity.for_gateway(site.name), public_key)
        _write_if_changed(kit_directory / MEMBER_DIRECTORY_FILENAME, self._publisher.signed_directory.data)
        if site.broker:
            address = HostPort.from_string(site.broker)
            if not get_tls_paths(broker_directory).certificate.exists():
                write_atomically(broker_directory / "mosquitto.conf", render_mosquitto_config(address).encode())
                authority.issue_broker_credentials(site.name, address.host, broker_directory)
            member_directory = self._publisher.signed_directory.member_directory
            for name, data in mosquitto.build_access_files(member_directory, subject, authority).items():
                _write_if_changed(broker_directory / name, data)
        if not tls.certificate.exists():
            write_atomically(tls.authority, encode_certificates(owner_authority.certificate, authority.certificate))
            certificate_chain = authority.issue_certificate(subject), owner_authority.cross_sign(site.name, authority)
            write_atomically(tls.certificate, encode_certificates(*certificate_chain))

    def _write_device_kit(
        self, device: InventoryDevice, site: InventorySite, authority: CertificateAuthority
    ) -> Iterator[str]:
        kit = self._owner_directory.get_kit_directory(device.name)
        kit_directory, instruction, has_changed = kit.absolute(), f"in it run blockhfl {device.role}", False
        broker = _build_broker_settings(site, kit_directory)
        if device.role == "agent":
            agent = AgentSettings(
                name=device.name,
                state=kit_directory / "state",
                sensors=device.sensors,
                anchor=self._anchor,
                tls=get_tls_paths(kit_directory),
                gateway=GatewayEndpoint(name=site.name, dial=site.lan),
                broker=broker,
                training=TrainingSettings(privacy=self._fleet.privacy),
            )
            _write_settings(kit_directory / "agent.toml", agent)
        elif device.role == "sensor":
            sensor = SensorSettings(name=device.name, site=site.name, interface=device.interface, broker=broker)
            has_changed = _write_settings(
                kit_directory / "sensor.toml", sensor, nodes=self._list_node_addresses(site, broker)
            )
            instruction += "" if device.interface else " --interface NAME"
        else:
            instruction = f"give its three files to an MQTT client of {site.broker}"
        if not get_tls_paths(kit).certificate.exists():
            authority.issue_node_credentials(NodeIdentity(device.role, device.name, site.name), kit)
            yield f"Copy the directory {kit} to its machine, and {instruction}."
        elif has_changed:
            yield f"Copy {kit / 'sensor.toml'} over the one on {device.name}, and restart the sensor."

    def _list_node_addresses(self, site: InventorySite, broker: BrokerSettings) -> tuple[str, ...]:
        """Return IP addresses only, since a host name may resolve differently at the site."""
        hosts = {broker.host, HostPort.from_string(site.lan).host}
        hosts.update(ip for device in self._fleet.get_active_devices(site) for ip in device.ip)
        return tuple(sorted(filter(parse_ip_address, hosts)))


def _write_settings(path: Path, defaults: SettingsSection, **overrides: Any) -> bool:
    """Apply `overrides` to the settings in `path`, or to `defaults` if it is missing. Return whether it changed."""
    existing = loader.load_settings(path, type(defaults)) if path.exists() else None
    if has_changed := (updated := replace(existing or defaults, **overrides)) != existing:
        write_atomically(path, encode_commented_toml(updated, path.parent), 0o600)
    return has_changed


def _write_if_changed(path: Path, data: bytes) -> None:
    if not path.exists() or path.read_bytes() != data:
        write_atomically(path, data, 0o600)


def _build_broker_settings(site: InventorySite, kit: Path) -> BrokerSettings:
    assert site.broker
    address = HostPort.from_string(site.broker)
    return BrokerSettings(host=address.host, port=address.port, tls=get_tls_paths(kit))
