"""`blockhfl init`. Each step is idempotent, so a second run resumes an interrupted one."""

from collections.abc import Sequence

from msgspec.structs import replace

from chain.ethereum.registry import Registry, fund_accounts
from chain.ethereum.rpc_client import EthereumClient
from chain.records.roster import validate_members
from chain.stores.store import open_store
from fog_gateway.membership.certificate_authority import CertificateAuthority
from models.privacy.budget import PrivacyBudget
from tools.errors import RunError
from tools.fleet.directory_publisher import AUTHORITY_FILENAME
from tools.fleet.funds import get_low_balance_warnings
from tools.fleet.inventory import FleetInventory, InventorySite
from tools.fleet.owner import FleetOwner
from tools.fleet.owner_directory import OwnerDirectory, load_or_create_key
from tools.fleet.releases import ModelRelease


def initialize_fleet(
    owner_directory: OwnerDirectory,
    chain_url: str,
    store_location: str,
    sites: Sequence[InventorySite],
    genesis: ModelRelease,
    should_fund: bool,
    privacy: PrivacyBudget | None = None,
) -> tuple[FleetInventory, bool]:
    """Return the fleet, and whether this call published its genesis model. Raises RunError for conflicting settings."""
    requested_fleet = FleetInventory(version=1, chain=chain_url, store=store_location, privacy=privacy)
    for site in sites:
        requested_fleet = requested_fleet.with_site(site)
    if owner_directory.inventory_path.exists() and (fleet := owner_directory.read_inventory()).anchor:
        is_same_fleet = (chain_url, store_location) == (fleet.chain, fleet.store) and set(sites) <= set(fleet.sites)
        if not is_same_fleet or privacy not in (None, fleet.privacy):
            raise RunError(
                f"{owner_directory.path} already holds a fleet with other settings, and is unchanged. Add a site with "
                "blockhfl enroll gateway, or name a new directory with --fleet."
            )
    else:
        fleet = _deploy_fleet(owner_directory, requested_fleet, should_fund)
    owner = FleetOwner(owner_directory, fleet)
    if is_new := owner.registry.get_head_round() < 0:
        owner.publish_release(lambda: genesis)
    if should_fund:
        fund_accounts(chain_url, fleet.accounts.values())
    return fleet, is_new


def _deploy_fleet(owner_directory: OwnerDirectory, fleet: FleetInventory, should_fund: bool) -> FleetInventory:
    if any(owner_directory.path.glob("kits/*/gateway.toml")):
        raise RunError(f"{owner_directory.path} has a fleet's kits, but not its fleet.toml. Restore it from a backup.")
    client = EthereumClient(fleet.chain)
    gas_price = client.request_quantity("eth_gasPrice")
    open_store(fleet.store).check_available()
    owner_key = load_or_create_key(owner_directory.owner_key_path)
    CertificateAuthority.load_or_create(owner_directory.path / AUTHORITY_FILENAME)
    fleet = owner_directory.provision_accounts(fleet)
    validate_members(owner_key.address, tuple(fleet.accounts.values()), None)
    owner_directory.write_inventory(fleet)
    if should_fund:
        fund_accounts(fleet.chain, [owner_key.address])
    elif gas_price and not client.request_quantity("eth_getBalance", owner_key.address, "latest"):
        message = (
            f"The owner needs funds to deploy the contract. Send some to {owner_key.address} and run this "
            "command again. On a development chain, add --fund."
        )
        raise RunError("\n".join([message, *get_low_balance_warnings(fleet)]))
    registry = Registry.deploy_contract(fleet.chain, owner_key, fleet.accounts.values(), should_resume=True)
    fleet = replace(fleet, anchor=registry.anchor)
    owner_directory.write_inventory(fleet)
    return fleet
