"""The balance that a gateway's account needs to pay for the rounds that it leads."""

from collections.abc import Iterator
from dataclasses import dataclass

from chain.ethereum.rpc_client import EthereumClient
from chain.keys import Address
from tools.fleet.inventory import FleetInventory

COMMIT_GAS = 70_000  # with three signatures
FUNDED_ROUNDS = 100


@dataclass(frozen=True)
class AccountFunds:
    balance_wei: int
    round_cost_wei: int

    @classmethod
    def from_chain(cls, client: EthereumClient, account: Address) -> AccountFunds:
        return cls(
            client.request_quantity("eth_getBalance", account, "latest"),
            COMMIT_GAS * client.request_quantity("eth_gasPrice"),
        )

    @property
    def required_wei(self) -> int:
        return FUNDED_ROUNDS * self.round_cost_wei


def get_low_balance_warnings(fleet: FleetInventory) -> Iterator[str]:
    client = EthereumClient(fleet.chain)
    for name, account in fleet.accounts.items():
        if (funds := AccountFunds.from_chain(client, account)).balance_wei < funds.required_wei:
            yield (
                f"Gateway {name} needs funds: {account} has {funds.balance_wei:,} wei, and leading "
                f"{FUNDED_ROUNDS} rounds costs about {funds.required_wei:,}."
            )
