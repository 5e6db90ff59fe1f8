"""An Ethereum JSON-RPC client with typed results. Its methods raise UnreachableError or RejectedError.

No method reads a block header, so proof-of-authority chains need no middleware.
"""

import random
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import Annotated, Any

import msgspec

from chain.errors import ChainError, RejectedError, UnreachableError, redact_url
from chain.ethereum import abi
from chain.http_client import BoundedHttpClient

REQUEST_TIMEOUT_SECONDS = 10
MAX_RESPONSE_BYTES = 1 << 20
# The maximum delay before each retry of a rate-limited request.
RETRY_DELAYS_SECONDS = (0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 5.0, 5.0)

# Some providers report a rate limit as a JSON-RPC error with HTTP status 200.
_RATE_LIMIT_PATTERN = re.compile(r"rate.?limit|request rate|too many requests", re.IGNORECASE)
# Providers send the JSON-RPC error for an invalid or oversized query with any of these.
_JSON_RPC_ERROR_STATUSES = (HTTPStatus.OK, HTTPStatus.BAD_REQUEST, HTTPStatus.CONTENT_TOO_LARGE)
_RATE_LIMIT_HINT = "The node limits the request rate. Try again later, or use a node with a higher quota."
_HINTS_BY_STATUS: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: "Check the credentials in the URL.",
    HTTPStatus.PAYMENT_REQUIRED: "The provider's quota is exhausted. Raise the quota, or `timing.poll`.",
    HTTPStatus.FORBIDDEN: (
        "Add the URL's host name to Besu's --host-allowlist or geth's --http.vhosts, or check the provider's API key."
    ),
}
_DEFAULT_HINT = "Start the node, and check that this is its JSON-RPC URL."

_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.005, 1.0

_HexQuantity = Annotated[str, msgspec.Meta(pattern=r"\A0x[0-9a-fA-F]{1,64}\Z")]
_HexData = Annotated[str, msgspec.Meta(pattern=r"\A0x(?:[0-9a-fA-F]{2})*\Z", max_length=1 << 16)]


class EventLog(msgspec.Struct, frozen=True, rename="camel"):
    data: _HexData
    block_number: _HexQuantity
    transaction_hash: _HexData


class TransactionReceipt(msgspec.Struct, frozen=True, rename="camel"):
    transaction_hash: _HexData
    status: _HexQuantity
    gas_used: _HexQuantity
    contract_address: _HexData | None = None


class _JsonRpcError(msgspec.Struct):
    message: str = ""
    data: Any = None


class _JsonRpcResponse(msgspec.Struct):
    result: Any = None
    error: _JsonRpcError | None = None


class _RateLimitError(UnreachableError):
    """The node did not execute the request, so a retry is safe for every method."""


def decode_hex(data: str) -> bytes:
    return bytes.fromhex(data.removeprefix("0x"))


class EthereumClient:
    def __init__(self, url: str) -> None:
        self._http_client = BoundedHttpClient(url, REQUEST_TIMEOUT_SECONDS)
        self.redacted_url = redact_url(url)

    def request_quantity(self, method: str, *params: object) -> int:
        return int(self._send_request(_HexQuantity, method, *params), 16)

    def call_contract(self, call: Mapping[str, str], block_number: int | None = None) -> bytes:
        block_tag = "latest" if block_number is None else hex(block_number)
        return decode_hex(self._send_request(_HexData, "eth_call", call, block_tag))

    def get_logs(self, address: str, topics: list[str], from_block: int, to_block: int) -> list[EventLog]:
        query = {"address": address, "topics": topics, "fromBlock": hex(from_block), "toBlock": hex(to_block)}
        logs: list[EventLog] = self._send_request(list[EventLog], "eth_getLogs", query)
        return logs

    def get_unlocked_accounts(self) -> list[str]:
        try:
            accounts: list[str] = self._send_request(list[_HexData], "eth_accounts")
        except RejectedError:  # Production nodes do not offer the method.
            return []
        return accounts

    def get_receipt(self, transaction_hash: str) -> TransactionReceipt | None:
        receipt: TransactionReceipt | None = self._send_request(
            TransactionReceipt | None, "eth_getTransactionReceipt", transaction_hash
        )
        return receipt

    def send_signed_transaction(self, transaction: bytes) -> str:
        return str(self._send_request(_HexData, "eth_sendRawTransaction", f"0x{transaction.hex()}"))

    def send_unlocked_transaction(self, transaction: Mapping[str, str]) -> str:
        return str(self._send_request(_HexData, "eth_sendTransaction", transaction))

    def wait_for_receipt(self, transaction_hashes: Sequence[str], timeout_seconds: float) -> TransactionReceipt | None:
        """Return the receipt of the first of `transaction_hashes` to be mined, or None after `timeout_seconds`.

        A failed poll, such as geth's "transaction indexing is in progress", does not mean that the transaction failed.
        """
        deadline, poll_interval = time.monotonic() + timeout_seconds, _MIN_POLL_SECONDS
        while True:
            for transaction_hash in transaction_hashes:
                with suppress(ChainError):
                    if receipt := self.get_receipt(transaction_hash):
                        return receipt
            if time.monotonic() > deadline:
                return None
            time.sleep(poll_interval)
            poll_interval = min(2 * poll_interval, _MAX_POLL_SECONDS)

    def _send_request(self, result_type: Any, method: str, *params: object) -> Any:
        """Return the result as a `result_type`. A rate-limited request is retried with backoff and jitter."""
        for delay_seconds in RETRY_DELAYS_SECONDS:
            with suppress(_RateLimitError):
                return self._send_request_once(result_type, method, params)
            time.sleep(random.uniform(delay_seconds / 2, delay_seconds))
        return self._send_request_once(result_type, method, params)

    def _send_request_once(self, result_type: Any, method: str, params: Sequence[object]) -> Any:
        """web3's HTTP provider would limit neither the response size nor the total time."""
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        try:
            status, body = self._http_client.send_post("", MAX_RESPONSE_BYTES + 1, json=request)
        except OSError as error:
            raise self._make_unreachable_error(str(error)) from None
        if len(body) > MAX_RESPONSE_BYTES:
            raise self._make_unreachable_error(f"the response is over {MAX_RESPONSE_BYTES:,} bytes")
        if status in _JSON_RPC_ERROR_STATUSES:
            with suppress(ValueError, msgspec.DecodeError, RecursionError):
                response = msgspec.json.decode(body, type=_JsonRpcResponse)
                if response.error is not None:
                    if _RATE_LIMIT_PATTERN.search(response.error.message):
                        raise self._make_rate_limit_error(repr(response.error.message[:200]))
                    raise self._make_rejected_error(method, response.error)
                if status == HTTPStatus.OK:
                    return msgspec.convert(response.result, result_type)
        if status == HTTPStatus.OK:
            raise self._make_unreachable_error(f"the response to {method} is malformed")
        if status == HTTPStatus.TOO_MANY_REQUESTS:
            raise self._make_rate_limit_error(f"HTTP status {status}")
        reason = f"HTTP status {status}"
        # Other error pages, such as 404, may echo the URL's path, which contains a provider's API key.
        if status in _HINTS_BY_STATUS:
            reason += f": {body[:200].decode(errors='replace').strip()!r}"
        raise self._make_unreachable_error(reason, _HINTS_BY_STATUS.get(status, _DEFAULT_HINT))

    def _make_rejected_error(self, method: str, rpc_error: _JsonRpcError) -> RejectedError:
        # ganache nests the revert data of an estimate.
        data = rpc_error.data.get("result") if isinstance(rpc_error.data, dict) else rpc_error.data
        if isinstance(data, str) and data.startswith("0x") and (reason := abi.decode_revert_reason(decode_hex(data))):
            return RejectedError(f"The contract refused the transaction: {reason}.")
        return RejectedError(f"The chain node at {self.redacted_url} refused {method}: {rpc_error.message[:200]!r}.")

    def _make_rate_limit_error(self, reason: str) -> _RateLimitError:
        return _RateLimitError(f"Cannot use the chain at {self.redacted_url} ({reason}).", hint=_RATE_LIMIT_HINT)

    def _make_unreachable_error(self, reason: str, hint: str = _DEFAULT_HINT) -> UnreachableError:
        return UnreachableError(f"Cannot reach the chain at {self.redacted_url} ({reason}).", hint=hint)
