"""Signing of the member directory, and its distribution to the running gateways."""

import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from msgspec.structs import replace

from chain.stores.store import open_store
from fog_gateway.membership.certificate_authority import CertificateAuthority, encode_certificates
from fog_gateway.membership.directory import DeviceEntry, MemberDirectory, SignedDirectory
from fog_gateway.settings import PeerSettings
from tools.errors import RunError
from tools.fleet.inventory import FleetInventory, InventorySite
from tools.fleet.owner_directory import OwnerDirectory
from wire.errors import WireError
from wire.rpc.client import HELLO_TIMEOUT_SECONDS, GatewayClient
from wire.service import shutdown
from wire.settings.sections import GatewayEndpoint
from wire.storage.atomic_file import write_atomically
from wire.tls import OWNER_IDENTITY

AUTHORITY_FILENAME, MEMBER_DIRECTORY_FILENAME = "authority.key", "directory"


class DirectoryPublisher:
    def __init__(self, owner_directory: OwnerDirectory, fleet: FleetInventory) -> None:
        """Sign a new member directory if `fleet` differs from the stored one."""
        self._owner_directory, self._fleet = owner_directory, fleet
        self.authority = CertificateAuthority.from_file(owner_directory.path / AUTHORITY_FILENAME)
        expected, path = _build_member_directory(fleet), owner_directory.path / MEMBER_DIRECTORY_FILENAME
        try:
            previous = self._verify_directory(path.read_bytes()) if path.exists() else None
        except WireError as error:
            raise RunError(f"{path}: {error}. Copy it from a gateway's kit.") from None
        if previous and previous.member_directory == replace(expected, serial=previous.member_directory.serial):
            self.signed_directory, self.has_changed = previous, False
        else:
            serial = previous.member_directory.serial + 1 if previous else 1
            self.signed_directory, self.has_changed = (replace(expected, serial=serial).sign_with(self.authority), True)
            write_atomically(path, self.signed_directory.data, 0o600)

    def notify_gateways(self, sites: Sequence[InventorySite]) -> dict[str, str]:
        """Send the member directory to `sites`, and return an error message for each site that did not store it.

        Raises RunError, before sending, if a gateway has a newer or conflicting directory.
        """
        gateway_directories: dict[str, SignedDirectory] = {}

        def fetch_directory(gateway: GatewayClient) -> None:
            gateway_directories[gateway.endpoint.name] = self._verify_directory(
                gateway.exchange_member_directory(0).data
            )

        def push_directory(gateway: GatewayClient) -> None:
            serial = self.signed_directory.member_directory.serial
            if gateway.exchange_member_directory(serial, self.signed_directory.data).data:
                raise WireError(f"Gateway {gateway.endpoint.name} keeps another directory.")

        fetch_errors = self._call_gateways(sites, fetch_directory)
        self._merge_newer_directories(list(gateway_directories.values()))
        return fetch_errors | self._call_gateways(
            [site for site in sites if site.name in gateway_directories], push_directory
        )

    def _verify_directory(self, data: bytes) -> SignedDirectory:
        return SignedDirectory.verify_and_decode(data, encode_certificates(self.authority.certificate))

    def _merge_newer_directories(self, gateway_directories: Sequence[SignedDirectory]) -> None:
        """Update an owner directory that was restored from an older backup, and raise RunError if it was stale."""
        fleet = self._fleet
        for signed in gateway_directories:
            fleet = fleet.merge_member_directory(signed.member_directory)
        serial = self.signed_directory.member_directory.serial
        conflicting_serials = [
            signed.member_directory.serial
            for signed in gateway_directories
            if signed.data != self.signed_directory.data
        ]
        if fleet == self._fleet and max(conflicting_serials, default=0) < serial:
            return
        self._owner_directory.write_inventory(fleet)
        signed = replace(_build_member_directory(fleet), serial=max(serial, *conflicting_serials) + 1).sign_with(
            self.authority
        )
        write_atomically(self._owner_directory.path / MEMBER_DIRECTORY_FILENAME, signed.data, 0o600)
        raise RunError(
            f"{self._owner_directory.path} is older than the gateways' directory, so none was notified. fleet.toml now "
            "has the devices and revocations that were missing. Run this again, or in the newest backup."
        )

    def is_store_shared(self) -> bool:
        """Return whether any gateway can fetch a block from the owner's store, which a published round requires."""
        store, probe = open_store(self._fleet.store), secrets.token_bytes(32)
        cid, sites = store.put_block(probe), self._fleet.sites
        with shutdown.call_on_exit(lambda: store.remove_block(cid)):
            return len(self._call_gateways(sites, lambda gateway: gateway.fetch_block(cid, len(probe)))) < len(sites)

    def _call_gateways(self, sites: Sequence[InventorySite], call: Callable[[GatewayClient], object]) -> dict[str, str]:
        def call_gateway(site: InventorySite) -> str:
            endpoint = GatewayEndpoint(name=site.name, dial=site.dial)
            try:
                with closing(GatewayClient(endpoint, tls, fetch_timeout_seconds=HELLO_TIMEOUT_SECONDS)) as client:
                    call(client)
            except WireError as error:
                return str(error)
            return ""

        if not sites:
            return {}
        with (
            self.authority.issue_temporary_credentials(OWNER_IDENTITY, self._owner_directory.path) as tls,
            ThreadPoolExecutor(len(sites)) as pool,
        ):
            errors = list(pool.map(call_gateway, sites))
        return {site.name: error for site, error in zip(sites, errors, strict=True) if error}


def _build_member_directory(fleet: FleetInventory) -> MemberDirectory:
    return MemberDirectory(
        serial=0,
        gateways=tuple(
            PeerSettings(name=site.name, dial=site.dial, address=fleet.accounts[site.name]) for site in fleet.sites
        ),
        devices=tuple(
            DeviceEntry(device.name, device.role, device.site, fleet.keys[device.name], device.sensors)
            for device in fleet.devices
        ),
        revoked=fleet.revoked,
    )
