"""Transaction submission, with retries for a node that drops a transaction, delays it or restarts."""

import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from chain.errors import RejectedError, UnreachableError
from chain.ethereum.eth_keys_backend import select_backend
from chain.ethereum.rpc_client import EthereumClient, TransactionReceipt
from chain.keys import Address, SigningKey

select_backend()

MAX_ATTEMPTS = 6
ATTEMPT_TIMEOUT_SECONDS = 20.0
# Each step adds 25%, so the highest offer is about 15 times the node's quote.
MAX_PRICE_STEPS = 13

_TRANSFER_RESERVE_GAS = 4 * 21_000

_nonce_lock = threading.Lock()
# The (node URL, sender, nonce) of each transaction that this process has in flight.
_reserved_nonces: set[tuple[str, Address, int]] = set()


def execute_transaction(
    client: EthereumClient,
    chain_id: int,
    sender: SigningKey,
    recipient: Address | None,
    data: bytes,
    value_wei: int = 0,
    first_nonce: int | None = None,
) -> TransactionReceipt:
    """Sign a transaction locally, send it, and return its receipt. Each retry replaces it at a higher gas price.

    With `first_nonce`, the transaction fails if that nonce was mined since the caller read it.
    Raises RejectedError if it reverts or `sender` has too few funds, and UnreachableError after MAX_ATTEMPTS.
    """
    from web3 import Account, Web3  # The import takes a second, which read-only commands must not pay.

    call = {"from": sender.address, "data": f"0x{data.hex()}"} | ({"to": recipient} if recipient else {})
    fields: dict[str, Any] = {"chainId": chain_id, "data": data, "value": value_wei, "gasPrice": 0}
    if recipient:
        fields["to"] = Web3.to_checksum_address(recipient)
    transaction_hashes: list[str] = []
    attempt_count = 0
    with _reserve_nonce(client, sender.address, first_nonce) as nonce:
        for _ in range(MAX_PRICE_STEPS):
            # The estimate is a dry run, so most reverts cost no gas. On the pending block, a stuck commit
            # would make its replacement revert. The 25% margin covers state changes before mining.
            fields["gas"] = client.request_quantity("eth_estimateGas", call, "latest") * 5 // 4
            # The first price has no margin: nodes quote recently paid prices, so a margin would compound.
            fields["gasPrice"] = max(client.request_quantity("eth_gasPrice"), fields["gasPrice"] * 5 // 4)
            _check_funds(client, sender.address, fields["gas"] * fields["gasPrice"] + value_wei)
            signed_transaction = Account.sign_transaction(fields | {"nonce": nonce}, sender.secret)
            try:
                transaction_hashes.append(client.send_signed_transaction(bytes(signed_transaction.raw_transaction)))
            except RejectedError:
                if not transaction_hashes:
                    if not _is_nonce_pending(client, sender.address, nonce):
                        raise
                    continue  # An earlier call's transaction has a higher price. Outbidding it is not an attempt.
            except UnreachableError:  # The node may have accepted the transaction before the response was lost.
                transaction_hashes.append(signed_transaction.hash.to_0x_hex())
            if receipt := client.wait_for_receipt(transaction_hashes, ATTEMPT_TIMEOUT_SECONDS):
                if int(receipt.status, 16) != 1:
                    client.call_contract(call)  # A receipt has no revert reason, but the same call raises it.
                    raise RejectedError(f"The transaction {receipt.transaction_hash} was reverted.")
                return receipt
            if (attempt_count := attempt_count + 1) == MAX_ATTEMPTS:
                break
    raise make_not_mined_error(client)


def transfer_balance(client: EthereumClient, chain_id: int, sender: SigningKey, recipient: Address) -> None:
    """Transfer the balance of `sender` to `recipient`, less the maximum fee of the transfer's last attempt."""
    reserve_wei = _TRANSFER_RESERVE_GAS * client.request_quantity("eth_gasPrice")
    if (value_wei := client.request_quantity("eth_getBalance", sender.address, "latest") - reserve_wei) > 0:
        execute_transaction(client, chain_id, sender, recipient, b"", value_wei)


def make_not_mined_error(client: EthereumClient) -> UnreachableError:
    return UnreachableError(
        f"The chain at {client.redacted_url} did not mine a transaction. Check that it is producing blocks."
    )


@contextmanager
def _reserve_nonce(client: EthereumClient, sender: Address, first_nonce: int | None) -> Iterator[int]:
    """Yield the first unreserved nonce after the mined ones, so that a stuck transaction is replaced."""
    with _nonce_lock:
        if first_nonce is None:
            first_nonce = client.request_quantity("eth_getTransactionCount", sender, "latest")
        nonce = next(
            nonce
            for nonce in itertools.count(first_nonce)
            if (client.redacted_url, sender, nonce) not in _reserved_nonces
        )
        _reserved_nonces.add((client.redacted_url, sender, nonce))
    try:
        yield nonce
    finally:
        _reserved_nonces.remove((client.redacted_url, sender, nonce))


def _is_nonce_pending(client: EthereumClient, sender: Address, nonce: int) -> bool:
    """Return whether the node's pool has a transaction with `nonce`, whose gas price must be exceeded."""
    mined_count, pending_count = (
        client.request_quantity("eth_getTransactionCount", sender, block_tag) for block_tag in ("latest", "pending")
    )
    return mined_count <= nonce < pending_count


def _check_funds(client: EthereumClient, sender: Address, cost_wei: int) -> None:
    if (balance_wei := client.request_quantity("eth_getBalance", sender, "latest")) < cost_wei:
        raise RejectedError(
            f"{sender} has {balance_wei:,} wei on the chain at {client.redacted_url}, and this transaction "
            f"needs {cost_wei:,}. Send it funds."
        )
