"""`blockhfl rotate`. Each step is idempotent, so a second run resumes an interrupted one."""

from chain.ethereum.registry import fund_accounts
from chain.ethereum.rpc_client import EthereumClient
from chain.ethereum.transactions import transfer_balance
from chain.keys import SigningKey
from chain.records.roster import Roster, append_handover
from tools.fleet.inventory import FleetInventory
from tools.fleet.owner import FleetOwner
from tools.fleet.owner_directory import OwnerDirectory


def rotate_owner_key(
    owner_directory: OwnerDirectory, fleet: FleetInventory, rollback_round: int | None, should_fund: bool
) -> Roster:
    """Replace the owner key; return the new roster. `rollback_round` is the last trusted round after a compromise."""
    owner = FleetOwner(owner_directory, fleet, is_rotating=True)
    registry = owner.registry
    next_key_path = owner_directory.next_key_path
    successor = SigningKey.from_file(next_key_path) if next_key_path.exists() else SigningKey.generate_random()
    if rollback_round is None:
        rollback_round = owner_directory.read_rollback_round(successor.address)
    if rollback_round is None:
        owner.check_roster(fleet)
    release = owner.fetch_release(rollback_round)  # Fails before any change if the model is unavailable.

    if rollback_round is not None:  # Otherwise a resumed run would sign the attacker's model with the new key.
        owner_directory.write_rollback_round(successor.address, rollback_round)
    if owner.key.address != successor.address:
        succession = append_handover(registry.anchor, owner.succession, owner.key, successor.address)
        successor.write_file(next_key_path)  # After all validation, and before any transaction.
        transfer_balance(EthereumClient(fleet.chain), registry.anchor.chain_id, owner.key, successor.address)
        owner.key, owner.succession = successor, succession
    if should_fund:
        fund_accounts(fleet.chain, [successor.address])
    if (roster := registry.get_roster()).succession != owner.succession:
        roster = owner.start_epoch(fleet)
    if rollback_round is not None:
        owner.publish_release(lambda: release)
    elif registry.get_certificate().head.epoch < roster.epoch:
        owner.publish_release(owner.fetch_release)
    owner_directory.finish_rotation(successor, owner.succession)
    return roster
