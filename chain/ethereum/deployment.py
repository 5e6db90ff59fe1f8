"""Checks that prevent paying for a contract that is unusable, or that is already deployed."""

from chain.errors import RejectedError
from chain.ethereum.rpc_client import EthereumClient
from chain.keys import Address

MAX_SEARCHED_NONCES = 16
# The block numbers of a load-balanced provider's backends differ by less than this.
MAX_BLOCK_NUMBER_SKEW = 1_000

# Init code that returns `block.number`: NUMBER PUSH0 MSTORE PUSH1 32 PUSH0 RETURN. Shanghai introduced PUSH0.
_BLOCK_NUMBER_CODE = "0x435f5260205ff3"


def check_evm_compatibility(client: EthereumClient) -> None:
    """Raise RejectedError if the EVM predates Shanghai, or if `block.number` differs from the node's block number."""
    try:
        evm_block_number = int.from_bytes(client.call_contract({"data": _BLOCK_NUMBER_CODE}))
    except RejectedError as error:
        raise RejectedError(
            f"{error} The call tests the PUSH0 opcode, which the contract requires.",
            hint="Activate the Shanghai fork: for Besu or geth, set `shanghaiTime` in the genesis file.",
        ) from None
    node_block_number = client.request_quantity("eth_blockNumber")
    if abs(evm_block_number - node_block_number) > MAX_BLOCK_NUMBER_SKEW:
        raise RejectedError(
            f"The chain at {client.redacted_url} is at block {node_block_number:,}, but its contracts read "
            f"block.number as {evm_block_number:,}, so the registry could not locate its logs.",
            hint="Arbitrum chains behave this way. Use another chain.",
        )


def list_contract_addresses(sender: Address, transaction_count: int) -> list[Address]:
    """Return the addresses at which the last MAX_SEARCHED_NONCES transactions of `sender` could have deployed."""
    from web3 import Web3  # The import takes a second, which read-only commands must not pay.
    from web3.types import Nonce
    from web3.utils.address import get_create_address

    nonces = reversed(range(transaction_count)[-MAX_SEARCHED_NONCES:])
    return [get_create_address(Web3.to_checksum_address(sender), Nonce(nonce)).lower() for nonce in nonces]
