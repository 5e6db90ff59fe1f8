"""`blockhfl enroll`. Each function yields messages for the operator, and resumes an interrupted run."""

from collections.abc import Iterator

from chain.ethereum.registry import fund_accounts
from tools.fleet.directory_publisher import MEMBER_DIRECTORY_FILENAME, DirectoryPublisher
from tools.fleet.funds import get_low_balance_warnings
from tools.fleet.inventory import FleetInventory, InventoryDevice, InventorySite
from tools.fleet.kits import KitWriter, load_or_create_device_key
from tools.fleet.owner import FleetOwner, format_roster_summary
from tools.fleet.owner_directory import OwnerDirectory


def enroll_site(
    owner_directory: OwnerDirectory,
    previous_fleet: FleetInventory,
    site: InventorySite,
    should_fund: bool,
    offline: bool,
) -> Iterator[str]:
    fleet, owner = previous_fleet.with_site(site), FleetOwner(owner_directory, previous_fleet)
    fleet = owner_directory.provision_accounts(fleet)
    if should_fund:
        fund_accounts(fleet.chain, fleet.accounts.values())
    roster = owner.sync_roster(fleet)
    owner_directory.write_inventory(fleet)
    yield format_roster_summary(roster)
    yield from distribute_membership(owner_directory, fleet, offline)
    yield from get_fleet_warnings(fleet)


def enroll_device(
    owner_directory: OwnerDirectory, previous_fleet: FleetInventory, device: InventoryDevice, offline: bool
) -> Iterator[str]:
    fleet = previous_fleet.with_device(device, lambda: load_or_create_device_key(owner_directory, device.name))
    owner_directory.write_inventory(fleet)
    yield from distribute_membership(owner_directory, fleet, offline)
    if device.role != "reader" and not device.ip:
        yield (
            f"If a sensor can see {device.name}'s traffic with the broker, it needs {device.name}'s address: "
            "see `nodes` in docs/deploy.md."
        )


def distribute_membership(
    owner_directory: OwnerDirectory, fleet: FleetInventory, offline: bool, only_if_changed: bool = False
) -> Iterator[str]:
    """Write the kits and send the member directory to the gateways; with `only_if_changed`, only a changed one."""
    publisher = DirectoryPublisher(owner_directory, fleet)
    kit_messages = list(KitWriter(owner_directory, fleet, publisher).write_kits())
    yield from kit_messages or [f"The kits in {owner_directory.path} are up to date."]
    if only_if_changed and (not publisher.has_changed or publisher.signed_directory.member_directory.serial == 1):
        return
    errors_by_site = {} if offline else publisher.notify_gateways(fleet.sites)
    if offline or len(errors_by_site) == len(fleet.sites):
        yield from sorted(errors_by_site.values())[:1]
        directory_path = owner_directory.path / MEMBER_DIRECTORY_FILENAME
        yield (
            "No gateway was notified. Kits that you copy from now on include this change. If gateways are already "
            f"deployed, copy {directory_path} into one gateway's kit, or repeat an enroll when one is reachable."
        )
    else:
        pending_note = f" {', '.join(errors_by_site)} will receive it from its peers." if errors_by_site else ""
        yield f"Notified {len(fleet.sites) - len(errors_by_site)} of {len(fleet.sites)} gateways.{pending_note}"


def get_fleet_warnings(fleet: FleetInventory) -> Iterator[str]:
    yield from get_low_balance_warnings(fleet)
    if len(fleet.sites) == 2:
        yield (
            "With two gateways, rounds stop whenever either is down. "
            "Add a third that needs no devices: blockhfl enroll witness NAME=ADDRESS"
        )
