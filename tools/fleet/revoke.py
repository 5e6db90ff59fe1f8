"""`blockhfl revoke`. The gateways are notified first, since that does not depend on the chain."""

from collections.abc import Iterator

from tools.errors import RunError
from tools.fleet.directory_publisher import MEMBER_DIRECTORY_FILENAME, DirectoryPublisher
from tools.fleet.inventory import FleetInventory
from tools.fleet.kits import KitWriter
from tools.fleet.owner import FleetOwner, format_roster_summary
from tools.fleet.owner_directory import OwnerDirectory


def revoke_member(owner_directory: OwnerDirectory, previous_fleet: FleetInventory, name: str) -> Iterator[str]:
    """Revoke `name`, yielding messages for the operator. Raises RunError if incomplete; a second run resumes."""
    fleet = previous_fleet.without_member(name)
    owner_directory.write_inventory(fleet)
    publisher = DirectoryPublisher(owner_directory, fleet)
    # Best effort: a revoked gateway that is not compromised then denies access to its own broker.
    revoked_sites = [site for site in previous_fleet.sites if site.name == name]
    errors_by_site = publisher.notify_gateways([*fleet.sites, *revoked_sites])
    errors_by_site.pop(name, None)
    if notified_count := len(fleet.sites) - len(errors_by_site):
        yield f"Revoked {name}: {notified_count} of {len(fleet.sites)} gateways refuse it now."
        for site, error in errors_by_site.items():
            yield f"{site} will receive it from its peers. {error}"
    # After the notification, so that a corrupt kit cannot delay the revocation.
    yield from KitWriter(owner_directory, fleet, publisher).write_kits()
    if not notified_count:
        raise RunError(
            f"No gateway has confirmed that {name} is revoked. {min(errors_by_site.values())} Then run this again, "
            f"or copy {owner_directory.path / MEMBER_DIRECTORY_FILENAME} into a gateway's kit."
        )
    device_site = next((device.site for device in fleet.devices if device.name == name), None)
    if device_site in errors_by_site:
        raise RunError(
            f"{name} may still connect at its own site, until gateway {device_site} has stored the revocation. "
            "Run this again to see whether it has."
        )
    if device_site in fleet.accounts:
        yield f"Gateway {device_site} now updates its broker. To confirm that, run blockhfl doctor in its kit."
    if name in fleet.former_accounts:
        yield _remove_from_roster(owner_directory, fleet, publisher, name)


def _remove_from_roster(
    owner_directory: OwnerDirectory, fleet: FleetInventory, publisher: DirectoryPublisher, name: str
) -> str:
    owner = FleetOwner(owner_directory, fleet)
    if not publisher.is_store_shared():
        raise RunError(
            f"{name} is still on the roster: no remaining gateway reads the store that the owner publishes "
            f"to. Set `store` in {owner_directory.inventory_path} to a running gateway's Kubo, and run this again."
        )
    return format_roster_summary(owner.sync_roster(fleet))
