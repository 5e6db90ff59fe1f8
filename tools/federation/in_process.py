"""Runs a federation in one process, with the real state machine, updater and trainer, and no gRPC."""

import logging
import os
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from chain.keys import Address
from edge_agent.updater.updater import InstalledModel, ModelUpdater
from fog_gateway.ledger.block_store import BlockCache, BlockWriter
from fog_gateway.ledger.chain_follower import ChainFollower
from fog_gateway.ledger.chain_writer import commit_round
from fog_gateway.rounds.effects import CommitRound, Effect, RejectMessage, SendMessage, StoreBlocks
from fog_gateway.rounds.state_machine import RoundStateMachine
from fog_gateway.rounds.validator import RoundValidator
from tools.errors import RunError
from tools.federation import poisoning
from tools.federation.bootstrap import Federation
from tools.federation.byzantine_gateway import ByzantineValidator
from tools.federation.experiment import AgentShard
from tools.federation.multiprocess import NO_TIMEOUTS
from wire.messages import events

# No message is lost and no node fails, so no timeout is needed and the clock is constant.
_NOW = 0.0


class _InMemoryNetwork:
    def __init__(self, federation: Federation) -> None:
        self._federation = federation
        self.chain_follower = ChainFollower(federation.registry, BlockCache(federation.store, ()))
        self._block_writer = BlockWriter(federation.store)
        self.state_machines = {
            key.address: RoundStateMachine(key, frozenset(federation.experiment.get_site_agents(site)), NO_TIMEOUTS)
            for site, key in federation.gateway_keys.items()
        }

    def inject_poisoned_input(self, site: str, poisoned_update: bytes) -> None:
        current_round = self.state_machines[self._federation.gateway_keys[site].address].current_round
        assert current_round
        current_round.validator = ByzantineValidator(current_round.parent_state, poisoned_update)

    def execute_effects(self, gateway: Address, effects: list[Effect]) -> Iterator[events.CommittedEvent]:
        """Execute a gateway's `effects` and all that they cause. Yields an event for each commit."""
        pending_effects = deque((gateway, effect) for effect in effects)
        while pending_effects:
            gateway, effect = pending_effects.popleft()
            match effect:
                case SendMessage(recipient, message):
                    pending_effects.extend(
                        (recipient, reply)
                        for reply in self.state_machines[recipient].handle_message(gateway, message, _NOW)
                    )
                case StoreBlocks(blocks):
                    self._block_writer.store_blocks(blocks)
                case CommitRound(certificate):
                    site = self._federation.get_site_name(gateway)
                    key = self._federation.gateway_keys[site]
                    if receipt := commit_round(self._federation.registry, certificate, key):
                        round_number = certificate.head.round
                        yield events.CommittedEvent(
                            round_number, receipt.transaction, receipt.gas, receipt.seconds, node=site
                        )
                case RejectMessage(sender, reason):
                    sender_site = self._federation.get_site_name(sender)
                    is_plugin = self._federation.experiment.plan.recipe.merge == "plugin"
                    hint = ". Every gateway repeats the merge, so a plug-in must be deterministic." if is_plugin else ""
                    raise RunError(f"A gateway rejected a message from {sender_site}: {reason}{hint}")


def run_in_process(federation: Federation) -> Generator[events.ServiceEvent]:
    experiment = federation.experiment
    network = _InMemoryNetwork(federation)
    # Every agent would verify and install the same bytes, so they share one updater.
    updater = ModelUpdater(
        federation.registry.anchor, federation.directory, [federation.store.get_block], _prepare_noop_swap
    )
    pool = ThreadPoolExecutor(os.cpu_count() if experiment.plan.trainer == "numba" else 1)
    # The run reports each exclusion once, where every gateway's log would repeat it.
    validator_log = logging.getLogger(RoundValidator.__module__)
    validator_log.disabled = True
    try:
        for round_number in range(1, experiment.plan.rounds + 2):
            parent_state = network.chain_follower.refresh_parent_state()
            updater.install_head(parent_state.certificate, parent_state.head_roster)
            head = parent_state.certificate.head
            yield from (events.InstalledEvent(head.round, head.model, node=shard.agent) for shard in experiment.shards)
            if round_number > experiment.plan.rounds:
                return
            for gateway, machine in network.state_machines.items():
                yield from network.execute_effects(gateway, machine.handle_head(parent_state, _NOW))
            installed_model = updater.installed_model
            assert installed_model
            train_shard = partial(
                _train_shard, federation, installed_model, experiment.select_participants(round_number)
            )
            results = list(pool.map(train_shard, experiment.shards))
            honest_updates = {shard.agent: data for shard, (data, _) in zip(experiment.shards, results, strict=True)}
            uploads, poisoned_inputs = poisoning.poison_updates(
                experiment, installed_model.model, round_number, honest_updates
            )
            for site, poisoned_update in poisoned_inputs.items():
                network.inject_poisoned_input(site, poisoned_update)
            for shard, (_, seconds) in zip(experiment.shards, results, strict=True):
                data, updates_directory = uploads[shard.agent], federation.get_updates_directory(shard)
                updates_directory.mkdir(parents=True, exist_ok=True)
                (updates_directory / str(round_number)).write_bytes(data)
                yield events.TrainedEvent(round_number, len(shard.train), seconds, len(data), node=shard.agent)
                gateway = federation.gateway_keys[shard.site].address
                machine = network.state_machines[gateway]
                effects = machine.handle_update(shard.agent, round_number, head.manifest, data, _NOW)
                yield from network.execute_effects(gateway, effects)
    finally:
        validator_log.disabled = False
        pool.shutdown(cancel_futures=True)


def _prepare_noop_swap(installed: InstalledModel) -> Callable[[], None]:
    return lambda: None


def _train_shard(
    federation: Federation, parent: InstalledModel, participants: frozenset[str], shard: AgentShard
) -> tuple[bytes, float]:
    if shard.agent not in participants:
        return b"", 0.0
    return shard.train_update(parent.model, parent.head.round + 1, federation.experiment.plan.trainer)
