"""The registry contract's client. The node is untrusted: callers must verify the records that they read."""

import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple, Self

import msgspec

from chain.errors import ChainError, NotFoundError, RejectedError
from chain.ethereum import abi
from chain.ethereum.deployment import check_evm_compatibility, list_contract_addresses
from chain.ethereum.event_search import EventPosition, EventSearch
from chain.ethereum.rpc_client import EthereumClient, EventLog, decode_hex
from chain.ethereum.transactions import ATTEMPT_TIMEOUT_SECONDS, MAX_ATTEMPTS, execute_transaction, make_not_mined_error
from chain.keys import SIGNATURE_BYTES, Address, SigningKey
from chain.records.certificate import Certificate
from chain.records.roster import Anchor, Roster, pack_succession, unpack_succession, validate_members
from chain.registry import ChainTip, RegistryReceipt

DEFAULT_BALANCE_WEI = 10**18

_STALE_STATE_RETRY_SECONDS = 0.5
_STATE_CALL = f"0x{abi.encode_call('state').hex()}"


class RegistryState(NamedTuple):
    first_owner: Address
    epoch: int
    rounds: int
    first_block: int
    roster_block: int
    head_block: int

    @property
    def head_position(self) -> EventPosition:
        return EventPosition(self.rounds - 1, self.head_block)

    @property
    def roster_position(self) -> EventPosition:
        return EventPosition(self.epoch, self.roster_block)


class Registry:
    """The client of one federation's contract. It implements `RoundRegistry`."""

    def __init__(self, url: str, anchor: Anchor) -> None:
        self.url = url
        self.anchor = anchor
        self._client = EthereumClient(url)
        self._round_search = EventSearch(
            self._client, anchor.contract, "RoundCommitted", lambda block: self.read_state(block).head_position
        )
        self._roster_search = EventSearch(
            self._client, anchor.contract, "RosterChanged", lambda block: self.read_state(block).roster_position
        )

    @classmethod
    def deploy_contract(
        cls,
        url: str,
        owner_key: SigningKey,
        gateways: Iterable[Address],
        quorum: int | None = None,
        should_resume: bool = False,
    ) -> Self:
        """Deploy a contract with a roster and no genesis, and return its client. `owner_key` pays.

        With `should_resume`, a contract of `owner_key` that has no genesis is reused.
        """
        gateways = tuple(gateways)
        validate_members(owner_key.address, gateways, quorum)  # Fail before any gas is spent.
        client = EthereumClient(url)
        chain_id = client.request_quantity("eth_chainId")
        check_evm_compatibility(client)
        nonce = (
            client.request_quantity("eth_getTransactionCount", owner_key.address, "latest") if should_resume else None
        )
        for address in list_contract_addresses(owner_key.address, nonce or 0):
            registry = cls(url, Anchor(chain_id, address, owner_key.address))
            with suppress(NotFoundError):
                if registry.get_head_round() < 0:
                    break
        else:
            receipt = execute_transaction(client, chain_id, owner_key, None, abi.BYTECODE, first_nonce=nonce)
            if receipt.contract_address is None:
                raise RejectedError(f"The chain node at {client.redacted_url} returned no contract address.")
            registry = cls(url, Anchor(chain_id, receipt.contract_address.lower(), owner_key.address))
        epoch = registry.read_state().epoch
        if epoch == 0 or registry.get_roster().gateways != gateways:
            roster = Roster.create_signed(registry.anchor, owner_key, epoch + 1, gateways, quorum)
            registry.set_roster(roster, owner_key)
        return registry

    def verify_anchor(self) -> None:
        """Raise ChainError unless the node's chain ID and the contract's first owner match the anchor."""
        if (chain_id := self._client.request_quantity("eth_chainId")) != self.anchor.chain_id:
            raise RejectedError(
                f"The node at {self._client.redacted_url} is on chain {chain_id}, "
                f"but the federation is on chain {self.anchor.chain_id}.",
                hint="Use a node of that chain.",
            )
        if (first_owner := self.read_state().first_owner) != self.anchor.owner:
            raise RejectedError(
                f"The contract {self.anchor.contract} belongs to the fleet of {first_owner}, not {self.anchor.owner}.",
                hint="Check the contract's address, and the first owner's.",
            )

    def get_head_round(self) -> int:
        """Return the head's round, or -1 before genesis."""
        return self.read_state().rounds - 1

    def get_tip(self) -> ChainTip:
        state = self.read_state()
        block_number = max(state.head_block, state.roster_block)
        return ChainTip(self._read_certificate(state, None), self._read_roster(state, None), block_number)

    def get_block_number(self) -> int:
        return self._client.request_quantity("eth_blockNumber")

    def get_certificate(self, round: int | None = None) -> Certificate:
        return self._read_certificate(self.read_state(), round)

    def get_roster(self, epoch: int | None = None) -> Roster:
        return self._read_roster(self.read_state(), epoch)

    def _read_certificate(self, state: RegistryState, round: int | None) -> Certificate:
        round, log = self._find_round_log(state, round)
        head = abi.decode_event_fields("RoundCommitted", decode_hex(log.data))
        packed_signatures = head.pop("signatures")
        signatures = [
            packed_signatures[offset : offset + SIGNATURE_BYTES]
            for offset in range(0, len(packed_signatures), SIGNATURE_BYTES)
        ]
        return self._convert_record(Certificate, {"head": {"round": round, **head}, "signatures": signatures})

    def _read_roster(self, state: RegistryState, epoch: int | None) -> Roster:
        epoch = state.epoch if epoch is None else epoch
        if not 1 <= epoch <= state.epoch:
            raise NotFoundError(f"The chain has no roster of epoch {epoch}; it is in epoch {state.epoch}.")
        log = self._roster_search.find_log(epoch, EventPosition(0, state.first_block), state.roster_position)
        fields = abi.decode_event_fields("RosterChanged", decode_hex(log.data))
        return self._convert_record(
            Roster, fields | {"epoch": epoch, "succession": unpack_succession(fields["succession"])}
        )

    def get_receipt(self, round: int) -> RegistryReceipt:
        """Return the receipt of the transaction that committed `round`, from any sender."""
        _, log = self._find_round_log(self.read_state(), round)
        if (receipt := self._client.get_receipt(log.transaction_hash)) is None:
            raise NotFoundError(f"The node at {self._client.redacted_url} no longer has the receipt of round {round}.")
        return RegistryReceipt(receipt.transaction_hash, int(receipt.gas_used, 16))

    def commit_certificate(self, certificate: Certificate, sender: SigningKey) -> RegistryReceipt:
        """Submit `certificate`, and return the receipt once it is mined. `sender` may be any funded key."""
        head = msgspec.structs.astuple(certificate.head)
        return self._send_transaction(sender, abi.encode_call("commit", head, b"".join(certificate.signatures)))

    def set_roster(self, roster: Roster, sender: SigningKey) -> RegistryReceipt:
        *fields, succession = msgspec.structs.astuple(roster)
        return self._send_transaction(sender, abi.encode_call("setRoster", *fields, pack_succession(succession)))

    def _send_transaction(self, sender: SigningKey, data: bytes) -> RegistryReceipt:
        start_time = time.perf_counter()
        self.read_state()  # A transaction to an address with no contract would succeed.
        receipt = execute_transaction(self._client, self.anchor.chain_id, sender, self.anchor.contract, data)
        return RegistryReceipt(receipt.transaction_hash, int(receipt.gas_used, 16), time.perf_counter() - start_time)

    def read_state(self, block_number: int | None = None) -> RegistryState:
        """Return the contract's state at `block_number` (default: the latest block), in one request."""
        data = self._client.call_contract({"to": self.anchor.contract, "data": _STATE_CALL}, block_number)
        if not data:
            raise NotFoundError(
                f"The chain at {self._client.redacted_url} has no contract at {self.anchor.contract}.",
                hint="Check the address, and whether the node was reset or is still syncing.",
            )
        return RegistryState(*abi.decode_return_values("state", data))

    def _find_round_log(self, state: RegistryState, round: int | None) -> tuple[int, EventLog]:
        if round == state.rounds:
            # A mining node may return a commit's receipt and then the state from before that commit.
            time.sleep(_STALE_STATE_RETRY_SECONDS)
            state = self.read_state()
        if state.rounds == 0:
            raise NotFoundError("The chain holds no round yet: the owner must publish the first model.")
        head_round = state.rounds - 1
        round = head_round if round is None else round
        if not 0 <= round <= head_round:
            raise NotFoundError(f"The chain has no round {round}; its head is round {head_round}.")
        return round, self._round_search.find_log(round, EventPosition(-1, state.first_block), state.head_position)

    def _convert_record[Record: (Certificate, Roster)](
        self, record_type: type[Record], fields: dict[str, Any]
    ) -> Record:
        try:
            return msgspec.convert(fields, record_type)
        except msgspec.ValidationError as error:
            raise RejectedError(
                f"The node at {self._client.redacted_url} returned a malformed {record_type.__name__}: {error}."
            ) from None


def fund_accounts(
    url: str,
    addresses: Iterable[Address],
    funder: SigningKey | None = None,
    target_balance_wei: int = DEFAULT_BALANCE_WEI,
) -> None:
    """Raise each balance to `target_balance_wei`. `funder` pays, or else the node's first unlocked account."""
    client = EthereumClient(url)
    for address in addresses:
        if (shortfall_wei := target_balance_wei - client.request_quantity("eth_getBalance", address, "latest")) <= 0:
            continue
        if funder is not None:
            execute_transaction(client, client.request_quantity("eth_chainId"), funder, address, b"", shortfall_wei)
        elif accounts := client.get_unlocked_accounts():
            transaction_hash = client.send_unlocked_transaction(
                {"from": accounts[0], "to": address, "value": hex(shortfall_wei)}
            )
            if not client.wait_for_receipt([transaction_hash], MAX_ATTEMPTS * ATTEMPT_TIMEOUT_SECONDS):
                raise make_not_mined_error(client)
        else:
            raise ChainError(
                f"The node at {client.redacted_url} has no unlocked account to pay from. "
                f"Pass the key of a funded account, or send funds to {address} yourself."
            )
