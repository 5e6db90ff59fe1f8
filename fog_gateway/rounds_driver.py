"""Connects the round state machine to the clock, the peers, the chain and the store."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from chain.cid import Cid
from chain.errors import ChainError, RejectedError
from chain.keys import Address, SigningKey
from chain.records.certificate import Certificate
from chain.records.roster import Roster
from chain.registry import open_registry
from chain.stores.store import BlockSource, open_store
from fog_gateway.ledger.block_store import BlockCache, BlockWriter
from fog_gateway.ledger.chain_follower import ChainFollower
from fog_gateway.ledger.chain_writer import commit_round, resubmit_records
from fog_gateway.ledger.retention import BlockRetention
from fog_gateway.membership.members import GatewayMembers
from fog_gateway.membership.peers import connect_peers
from fog_gateway.rounds import messages
from fog_gateway.rounds.effects import CommitRound, Effect, ReadChain, RejectMessage, SendMessage, StoreBlocks
from fog_gateway.rounds.parent_state import ParentState
from fog_gateway.rounds.state_machine import RoundStateMachine
from fog_gateway.rpc.agent_views import AgentViewPublisher, RoundSnapshot
from fog_gateway.settings import GatewaySettings
from models.errors import DataError
from wire.errors import WireError
from wire.messages import events
from wire.rpc import gateway_pb2 as pb
from wire.rpc.client import GatewayClient
from wire.service.error_log import RepeatedErrorLog
from wire.service.retry import repeat_until_cancelled

log = logging.getLogger(__name__)

TICK_INTERVAL_SECONDS = 0.1
MAX_RECENT_MODELS = 8
MAX_PENDING_STORE_WRITES = 8  # further writes are dropped, and the protocol retries them

StateTransition = Callable[[RoundStateMachine, float], list[Effect]]


async def _run_in[Result](executor: ThreadPoolExecutor, function: Callable[..., Result], *arguments: object) -> Result:
    return await asyncio.get_running_loop().run_in_executor(executor, function, *arguments)


class RoundDriver:
    def __init__(self, settings: GatewaySettings, members: GatewayMembers) -> None:
        self.settings = settings
        self._key = SigningKey.from_file(settings.key)
        self.members = members
        self.peer_clients: dict[Address, GatewayClient] = {}
        self.peer_sources: list[BlockSource] = []
        self._connect_peers()
        self.parent_state: ParentState | None = None
        registry, store = open_registry(settings.chain, settings.anchor), open_store(settings.store)
        block_cache = BlockCache(store, self.peer_sources)
        self.chain_follower = ChainFollower(registry, block_cache, settings.state_directory, settings.finality)
        index_path = settings.state_directory / "blocks.json"
        retention = BlockRetention(store, settings.keep_rounds, index_path) if settings.keep_rounds else None
        self._block_writer = BlockWriter(store, retention)
        self._state_machine = RoundStateMachine(self._key, self.members.agents, settings.timing)
        # The state machine runs only on this thread, so merging never blocks the event loop.
        self._round_executor = ThreadPoolExecutor(1, "round")
        # Separate threads, so that a stuck transaction or a slow store blocks nothing else.
        self._read_executor = ThreadPoolExecutor(1, "read")
        self._send_executor = ThreadPoolExecutor(1, "send")
        self._store_executor = ThreadPoolExecutor(1, "store")
        self._store_queue: asyncio.Queue[tuple[StoreBlocks, list[Effect]]] = asyncio.Queue(MAX_PENDING_STORE_WRITES)
        self._send_requested = asyncio.Event()
        self.view_publisher = AgentViewPublisher()
        self._reconcile_requested = asyncio.Event()
        self._poll_requested = asyncio.Event()
        self._pending_certificate: Certificate | None = None
        self._store_error_log = RepeatedErrorLog("The store accepts writes again.")
        self.head_store_error_log = RepeatedErrorLog("The store has the head's blocks again.", (ChainError,))
        self.roster_error_log = RepeatedErrorLog("The settings agree with the roster.")
        self.chain_error_log = RepeatedErrorLog("The chain is reachable again.", (ChainError,))
        self.transaction_error_log = RepeatedErrorLog("The chain accepts transactions again.")
        self.rights_error_log = RepeatedErrorLog("The broker and certificates are up to date.", (WireError, OSError))
        self._rejection_log = RepeatedErrorLog("")
        self.recent_model_cids: deque[Cid] = deque(maxlen=MAX_RECENT_MODELS)
        self.get_site_summary: Callable[[], pb.SiteSummary] = pb.SiteSummary  # The site service replaces it.

    async def run(self) -> None:
        try:
            loops = self._follow_chain, self._send_transactions, self._write_blocks, self._reconcile_store
            await asyncio.gather(*(run_loop() for run_loop in loops), self._emit_ticks())
        finally:
            for peer in self.peer_clients.values():
                peer.close()

    async def set_members(self, members: GatewayMembers) -> None:
        self.members = members
        self._connect_peers()
        self.view_publisher.notify_all()  # Each Watch call rechecks its authorization.
        await self._apply_and_publish(lambda machine, now: machine.set_agents(members.agents, now))

    def _connect_peers(self) -> None:
        self.peer_clients = connect_peers(self.members.peers, self.settings.tls, self.peer_clients.values())
        self.peer_sources[:] = [client.fetch_block for client in self.peer_clients.values()]

    async def apply_transition(self, transition: StateTransition) -> None:
        """Run `transition`. Agents see the result at the next tick: a snapshot per call would cost O(agents^2)."""
        effects = await _run_in(self._round_executor, lambda: transition(self._state_machine, time.monotonic()))
        self._execute_effects(effects)

    async def _apply_and_publish(self, transition: StateTransition) -> None:
        def run_transition() -> tuple[list[Effect], RoundSnapshot | None]:
            effects = transition(self._state_machine, time.monotonic())
            if not (current_round := self._state_machine.current_round):
                return effects, None
            return effects, RoundSnapshot.from_round(current_round, self.chain_follower.journal, self.members.agents)

        effects, snapshot = await _run_in(self._round_executor, run_transition)
        self._execute_effects(effects)
        if snapshot:
            self.view_publisher.publish_snapshot(snapshot)

    def _execute_effects(self, effects: list[Effect]) -> None:
        """Execute `effects` in order. Those after a `StoreBlocks` are deferred until its blocks are stored."""
        for index, effect in enumerate(effects):
            if isinstance(effect, StoreBlocks):
                with contextlib.suppress(asyncio.QueueFull):
                    self._store_queue.put_nowait((effect, effects[index + 1 :]))
                return
            self._execute_effect(effect)

    async def _write_blocks(self) -> None:
        while True:
            store_effect, deferred_effects = await self._store_queue.get()
            parent_state = self.chain_follower.parent_state
            try:
                await _run_in(self._store_executor, self._block_writer.store_blocks, store_effect.blocks, parent_state)
            except ChainError as error:
                if self._store_error_log.log_failure(error) and self._state_machine.current_round:
                    round_number = self._state_machine.current_round.number
                    events.emit_event(events.FailedEvent(round_number, str(error), node=self.settings.name))
            else:
                self._store_error_log.log_recovery()
                self._execute_effects(deferred_effects)

    async def _reconcile_store(self) -> None:
        def reconcile_blocks() -> None:
            # Read in this order, `head_blocks` belongs to `parent_state` or to an earlier head.
            head_blocks, parent_state = self.chain_follower.block_cache.head_blocks, self.chain_follower.parent_state
            self._block_writer.reconcile_store(head_blocks, parent_state, self.chain_follower.journal.certificates)

        reconcile = partial(_run_in, self._store_executor, reconcile_blocks)
        interval = self.settings.timing.poll
        await repeat_until_cancelled(reconcile, self._reconcile_requested, interval, self.head_store_error_log)

    def _execute_effect(self, effect: Effect) -> None:
        match effect:
            case SendMessage(recipient, message) if recipient in self.peer_clients:
                self.peer_clients[recipient].send_message(messages.encode_message(message))
            case CommitRound(certificate):
                self._pending_certificate = certificate
                self._send_requested.set()
            case ReadChain():
                self._poll_requested.set()
            case RejectMessage(sender, reason):
                self._rejection_log.log_failure(f"Rejected a message from {sender}: {reason}")

    async def _emit_ticks(self) -> None:
        while True:
            await asyncio.sleep(TICK_INTERVAL_SECONDS)
            await self._apply_and_publish(RoundStateMachine.handle_tick)

    async def _follow_chain(self) -> None:
        head_error_log = RepeatedErrorLog("The gateway has loaded the head.", (ChainError, DataError))
        is_anchor_verified = False

        async def poll_chain() -> None:
            nonlocal is_anchor_verified
            with self.chain_error_log.catch_errors():
                if not is_anchor_verified:
                    await _run_in(self._read_executor, self.chain_follower.registry.verify_anchor)
                await _run_in(self._read_executor, self.chain_follower.poll_state)
                is_anchor_verified = True
            if self.chain_follower.lost_records:
                self._send_requested.set()
            # While the chain is unreachable, agents are served the journal's head.
            if is_anchor_verified or self.chain_follower.journal.certificates:
                await self._load_head()

        await repeat_until_cancelled(poll_chain, self._poll_requested, self.settings.timing.poll, head_error_log)

    async def _load_head(self) -> None:
        parent_state = await _run_in(self._read_executor, self.chain_follower.load_parent_state)
        if parent_state is not self.parent_state:
            self._reconcile_requested.set()
            self.transaction_error_log.log_recovery()  # The commit that failed is no longer needed.
        self.parent_state = parent_state
        if parent_state.manifest.model not in self.recent_model_cids:
            self.recent_model_cids.append(parent_state.manifest.model)
        self._check_roster(parent_state.current_roster)
        await self._apply_and_publish(lambda machine, now: machine.handle_head(parent_state, now))

    async def _send_transactions(self) -> None:
        error_log, follower = self.transaction_error_log, self.chain_follower
        while True:
            await self._send_requested.wait()
            self._send_requested.clear()
            certificate, self._pending_certificate = self._pending_certificate, None
            try:
                if lost_records := follower.lost_records:
                    await _run_in(self._send_executor, resubmit_records, follower.registry, lost_records, self._key)
                    # Rate-limit resubmission to a node that stays behind.
                    await asyncio.sleep(self.settings.timing.poll)
                elif certificate and certificate.head.parent == follower.journal.certificates[-1].head.manifest:
                    await self._commit_round(certificate)
                error_log.log_recovery()
            except ChainError as error:
                error_log.log_failure(error)
                await asyncio.sleep(min(self.settings.timing.poll, self.settings.timing.resend_interval))
            # Poll after a rejection too, since a new roster may have caused it.
            self._poll_requested.set()

    def _check_roster(self, roster: Roster) -> None:
        local_address = self._key.address
        if local_address not in roster.gateways:
            self.roster_error_log.log_failure(
                f"This gateway, {local_address}, is not on the roster, so it participates in no round."
            )
        elif unknown_gateways := sorted(set(roster.gateways) - {local_address, *self.peer_clients}):
            self.roster_error_log.log_failure(
                f"The roster has gateways that neither the directory nor `peers` lists: {', '.join(unknown_gateways)}"
            )
        else:
            self.roster_error_log.log_recovery()

    async def _commit_round(self, certificate: Certificate) -> None:
        round_number = certificate.head.round
        try:
            receipt = await _run_in(
                self._send_executor, commit_round, self.chain_follower.registry, certificate, self._key
            )
        except RejectedError as error:
            events.emit_event(events.FailedEvent(round_number, str(error), node=self.settings.name))
            raise
        if receipt:
            for peer in self.peer_clients:
                self._execute_effect(SendMessage(peer, messages.CommitNotification(round_number)))
            events.emit_event(
                events.CommittedEvent(
                    round_number, receipt.transaction, receipt.gas, receipt.seconds, node=self.settings.name
                )
            )
