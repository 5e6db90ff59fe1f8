"""An in-memory Ethereum chain: py-evm behind the JSON-RPC methods that the registry client uses.

Each transaction is mined immediately, in a separate block. Memory grows with every transaction, and the chain is
discarded when the server stops.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from eth.exceptions import Revert
from eth.vm.spoof import SpoofTransaction
from eth_tester import PyEVMBackend

from chain.ethereum.eth_keys_backend import select_backend
from chain.ethereum.rpc_client import decode_hex
from tools.embedded.json_rpc_server import ExecutionRevertedError, JsonObject, serve_json_rpc

_CALL_CACHE_SIZE = 64
_CALL_GAS = 10_000_000
_GAS_PRICE = 10**9
_TRANSFER_GAS = 21_000

select_backend()


class _EvmChain:
    """Only the latest state can be read. Callers must hold a lock, because py-evm is not thread-safe."""

    def __init__(self) -> None:
        self._backend = PyEVMBackend(genesis_state=PyEVMBackend.generate_genesis_state(num_accounts=1))
        self._evm = self._backend.chain
        self._unlocked_key = self._backend.account_keys[0]
        # eth-tester decodes every block to find a receipt or log; these indexes make lookups O(1).
        self._receipts: dict[str, JsonObject] = {}
        self._block_logs: list[list[JsonObject]] = [[]]
        # Every node polls the same call, whose result is valid until the next block.
        self._execute_cached = functools.lru_cache(_CALL_CACHE_SIZE)(self._execute_call)
        self.methods: dict[str, Callable[..., object]] = {
            "eth_accounts": lambda: [self._unlocked_key.public_key.to_address()],
            "eth_blockNumber": lambda: hex(len(self._block_logs) - 1),
            "eth_call": lambda call, _block="latest": f"0x{self._simulate_call(call)[0].hex()}",
            "eth_chainId": lambda: hex(self._evm.chain_id),
            "eth_estimateGas": lambda call, _block="latest": hex(self._simulate_call(call)[1]),
            "eth_gasPrice": lambda: hex(_GAS_PRICE),
            "eth_getBalance": lambda account, _block: hex(self._get_state().get_balance(decode_hex(account))),
            "eth_getCode": lambda account, _block: f"0x{self._get_state().get_code(decode_hex(account)).hex()}",
            "eth_getLogs": self._get_logs,
            "eth_getTransactionCount": lambda account, _block: hex(self._get_state().get_nonce(decode_hex(account))),
            "eth_getTransactionReceipt": self._receipts.get,
            "eth_sendRawTransaction": self._send_raw_transaction,
            "eth_sendTransaction": self._send_transfer,
        }

    def _get_state(self) -> Any:
        return self._evm.get_vm().state

    def _simulate_call(self, call: JsonObject) -> tuple[bytes, int]:
        return self._execute_cached(call.get("from", "0x" + "00" * 20), call.get("to") or "", call.get("data", ""))

    def _execute_call(self, sender: str, recipient: str, data: str) -> tuple[bytes, int]:
        """Return the output and gas of one execution. eth-tester's estimate would run a binary search."""
        vm = self._evm.get_vm()
        # With no base fee, a sender without funds can call too.
        state = vm.build_state(self._evm.chaindb.db, vm.get_header().copy(base_fee_per_gas=0), vm.chain_context)
        nonce = state.get_nonce(decode_hex(sender))
        unsigned_transaction = vm.create_unsigned_transaction(
            nonce=nonce, gas_price=0, gas=_CALL_GAS, to=decode_hex(recipient), value=0, data=decode_hex(data)
        )
        computation = state.apply_transaction(SpoofTransaction(unsigned_transaction, from_=decode_hex(sender)))
        if computation.is_error and isinstance(computation.error, Revert):
            raise ExecutionRevertedError(computation.output)
        computation.raise_if_error()
        return computation.output, _CALL_GAS - computation.get_gas_remaining()

    def _send_transfer(self, call: JsonObject) -> str:
        account = self._unlocked_key.public_key.to_canonical_address()
        if decode_hex(call["from"]) != account or decode_hex(call.get("data", "")):
            raise ValueError("only plain transfers from the unlocked account are signed here")
        unsigned_transaction = self._evm.create_unsigned_transaction(
            nonce=self._get_state().get_nonce(account),
            gas_price=_GAS_PRICE,
            gas=_TRANSFER_GAS,
            to=decode_hex(call["to"]),
            value=int(call["value"], 16),
            data=b"",
        )
        return self._mine_transaction(unsigned_transaction.as_signed_transaction(self._unlocked_key))

    def _send_raw_transaction(self, raw_transaction: str) -> str:
        transaction = self._evm.get_transaction_builder().decode(decode_hex(raw_transaction))
        if transaction.chain_id not in (None, self._evm.chain_id):
            raise ValueError(f"the transaction is for chain {transaction.chain_id}, not {self._evm.chain_id}")
        return self._mine_transaction(transaction)

    def _mine_transaction(self, transaction: Any) -> str:
        _, receipt, computation = self._evm.apply_transaction(transaction)
        self._backend.mine_blocks()
        self._execute_cached.cache_clear()
        transaction_hash = f"0x{transaction.hash.hex()}"
        location = {"transactionHash": transaction_hash, "blockNumber": hex(len(self._block_logs))}
        logs = [
            {
                **location,
                "address": f"0x{log.address.hex()}",
                "topics": [f"0x{topic:064x}" for topic in log.topics],
                "data": f"0x{log.data.hex()}",
            }
            for log in receipt.logs
        ]
        self._block_logs.append(logs)
        self._receipts[transaction_hash] = {
            **location,
            "status": hex(computation.is_success),
            "gasUsed": hex(receipt.gas_used),
            "contractAddress": None if transaction.to else f"0x{computation.msg.storage_address.hex()}",
            "logs": logs,
        }
        return transaction_hash

    def _get_logs(self, query: JsonObject) -> list[JsonObject]:
        blocks = self._block_logs[int(query["fromBlock"], 16) : int(query["toBlock"], 16) + 1]
        address, topics = query["address"].lower(), query.get("topics", [])
        return [
            log
            for logs in blocks
            for log in logs
            if log["address"] == address and log["topics"][: len(topics)] == topics
        ]


def serve_chain(port: int = 0) -> AbstractContextManager[str]:
    """Serve a new chain in a thread and yield its URL. Port 0 selects a free port. Raises ChainError."""
    return serve_json_rpc(_EvmChain().methods, port)
