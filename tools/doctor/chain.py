"""Checks the chain, the block store and a gateway's account balance."""

from pathlib import Path

from chain.errors import UnreachableError, redact_url
from chain.ethereum.rpc_client import EthereumClient
from chain.keys import SigningKey
from chain.records.roster import Anchor
from chain.registry import is_local_registry, open_registry
from chain.stores.store import DirectoryStore, open_store
from tools.doctor.checks import CheckResult
from tools.fleet.funds import AccountFunds


def check_chain(url: str, anchor: Anchor, key_path: Path | None = None) -> CheckResult:
    """Check the contract and its head. With a gateway's `key_path`, also check that it is on the roster."""
    registry = open_registry(url, anchor)
    registry.verify_anchor()
    if key_path and (address := SigningKey.from_file(key_path).address) not in registry.get_roster().gateways:
        return CheckResult("fail", f"{address} is not on the roster.", "Have the owner enroll this gateway.")
    if (head_round := registry.get_head_round()) < 0:
        return CheckResult("fail", "The contract has no model yet.", "Have the owner finish `blockhfl init`.")
    certificate, roster, _ = registry.get_tip()
    if certificate.head.epoch < roster.epoch:
        registry.get_roster(certificate.head.epoch)  # Gateways need this older event to verify the head.
        return CheckResult(
            "warn",
            f"The owner opened epoch {roster.epoch}, but the head is signed under epoch {certificate.head.epoch}.",
            "Have the owner repeat the interrupted `enroll`, `revoke` or `rotate` command.",
        )
    if is_local_registry(url):
        return CheckResult("ok", f"The site's local registry is at round {head_round}.")
    return CheckResult("ok", f"{redact_url(url)} has the fleet's contract, at round {head_round}.")


def check_store(location: str) -> CheckResult:
    store = open_store(location)
    if not isinstance(store, DirectoryStore):
        store.check_available()
        return CheckResult("ok", f"Kubo responds at {redact_url(location)}.")
    if not store.path.exists():  # check_available() would create the directory, possibly as the wrong user.
        return CheckResult("warn", f"The directory {location} does not exist.", "Unless it is new, correct `store`.")
    store.check_available()
    return CheckResult("ok", f"The store is the directory {location}.")


def check_funds(url: str, key_path: Path) -> CheckResult:
    if is_local_registry(url):
        return CheckResult("skip", "A local registry needs no funds.")
    address = SigningKey.from_file(key_path).address
    try:
        funds = AccountFunds.from_chain(EthereumClient(url), address)
    except UnreachableError:
        return CheckResult("skip", "The chain is unreachable.")
    if not funds.round_cost_wei:
        return CheckResult("ok", "Gas is free on this chain.")
    round_count = funds.balance_wei // funds.round_cost_wei
    detail = f"{funds.balance_wei:,} wei pays for leading about {round_count:,} rounds."
    if (shortfall_wei := funds.required_wei - funds.balance_wei) > 0:
        return CheckResult(
            "warn" if round_count else "fail", detail, f"Send {shortfall_wei:,} wei or more to {address}."
        )
    return CheckResult("ok", detail)
