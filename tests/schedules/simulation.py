"""One schedule: a federation, a phase of injected faults, and a recovery phase. The seed determines all of it."""

import hashlib
import heapq
import itertools
import random
from collections import Counter
from functools import cache, partial

from msgspec.structs import replace

from chain.records.manifest import Manifest
from fog_gateway.rounds.parent_state import ParentState
from tests.schedules import primitives
from tests.schedules.byzantine import ByzantineCoalition
from tests.schedules.contract import SimulatedRegistry
from tests.schedules.nodes import SimulatedAgent, SimulatedGateway
from tests.schedules.oracle import SafetyOracle, UpdateOrigin
from tests.schedules.primitives import TIMING, check_invariant, compute_cid_cached
from tests.support import fixtures

FAULT_PHASE_SECONDS = 30
MAX_DELAY_SECONDS = 8
SLOW_TRAINING_RANGE_SECONDS = (TIMING.collect + 2, 20)
QUIESCENCE_SECONDS = 5  # longer than the interval and a poll together
MAX_ROUNDS_TO_QUIESCENCE = 20

_get_genesis = cache(fixtures.make_parent_state)
_get_roster = cache(fixtures.make_roster)
_GENESIS_MODEL = fixtures.GENESIS_MODEL.to_bytes()


def compute_commit_timeout(gateway_count):
    """Seconds from the opening of a round, or the end of faults, to a commit. Clocks may be 10% slow."""
    return (TIMING.poll + TIMING.interval + TIMING.collect + (gateway_count + 2) * TIMING.timeout) / 0.9


class ScheduleSimulation:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.now, self._queue, self._sequence_numbers = 0.0, [], itertools.count()
        self.event_counts = Counter()  # what the schedule exercised
        self.trace_hash = hashlib.sha256()
        self.max_wait_ratio = 0.0  # as a fraction of the commit timeout
        self._markers = iter(primitives.MARKER_BUCKETS[:-1])
        self._validators = {}
        self._blocked_links = set()
        self._last_commit_time = 0.0
        self._fault_probabilities = {
            "loss": rng.choice((0, 0.05, 0.3)),
            "duplicate": rng.choice((0, 0.2)),
            "delay": rng.choice((0, 0.05, 0.4)),
            "crash between effects": rng.choice((0, 0, 0.003)),
        }

        self.gateway_count = gateway_count = rng.randint(1, 7)
        keys = rng.sample(fixtures.GATEWAY_KEYS[:gateway_count], gateway_count)
        self._max_faulty_count = (gateway_count - 1) // 2
        byzantine_count = rng.choice((0, self._max_faulty_count, rng.randint(0, self._max_faulty_count)))
        self.byzantine_coalition = ByzantineCoalition(self, keys[:byzantine_count])
        self.gateways = [SimulatedGateway(self, key) for key in keys[byzantine_count:]]
        self._receivers = {gateway.address: gateway.receive_message for gateway in self.gateways}
        self._receivers |= {
            address: partial(self.byzantine_coalition.receive_message, address)
            for address in self.byzantine_coalition.keys
        }

        self.parent_state = genesis = _get_genesis(gateway_count)
        self.registry = SimulatedRegistry(genesis.current_roster, genesis.certificate)
        self.oracle = SafetyOracle(
            genesis.current_roster, {gateway.address: gateway.store for gateway in self.gateways}
        )
        self._store_on_all_gateways(genesis.manifest.to_bytes(), _GENESIS_MODEL)
        self.oracle.record_commit(genesis.certificate)

        self.agents = []
        for index in range(rng.randint(1, 4)):
            gateway = rng.choice(self.gateways) if index else self.gateways[0]
            seconds = (
                rng.uniform(*SLOW_TRAINING_RANGE_SECONDS) if index and rng.random() < 0.3 else rng.uniform(0.05, 3)
            )
            self.agents.append(SimulatedAgent(self, f"agent-{index}", gateway, seconds, rng.random() < 0.8))
            self.agents[-1].update_scale = -3 if index and rng.random() < 0.1 else 1
            gateway.agents.append(self.agents[-1])

    def run(self):
        rng = self.rng
        with primitives.patch_with_caches(self.get_validator):
            for node in (*self.gateways, *self.agents):
                node.start_node()
                self.call_later(rng.random(), self._repeat_every_second, node.handle_tick)
            for delay in (0, *(rng.uniform(0, FAULT_PHASE_SECONDS) for _ in range(rng.randint(0, 2)))):
                self.call_later(delay, rng.choice(self.agents).add_labels)
            for _ in range(rng.randint(0, 8)):
                self.call_later(rng.uniform(0, FAULT_PHASE_SECONDS), self._inject_random_fault)
            self._advance_clock(FAULT_PHASE_SECONDS)
            self._stop_faults()
            self._run_until_quiescent()
            self._check_liveness()
        return self

    # Time and the network

    def call_later(self, delay_seconds, callback, *arguments):
        heapq.heappush(self._queue, (self.now + delay_seconds, next(self._sequence_numbers), callback, arguments))

    def _repeat_every_second(self, action):
        action()
        self.call_later(1, self._repeat_every_second, action)

    def _advance_clock(self, seconds):
        end_time, queue = self.now + seconds, self._queue
        while queue[0][0] < end_time:
            self.now, _, action, arguments = heapq.heappop(queue)
            action(*arguments)
        self.now = end_time

    def should_inject_fault(self, fault):
        if (probability := self._fault_probabilities.get(fault)) and self.rng.random() < probability:
            self.event_counts[fault] += 1
            return True
        return False

    def is_connected(self, sender, receiver):
        return (sender, receiver) not in self._blocked_links

    def call_over_network(self, callback, *arguments):
        if not self.should_inject_fault("loss"):
            for _ in range(1 + self.should_inject_fault("duplicate")):
                self.call_later(
                    self.rng.random() * (MAX_DELAY_SECONDS if self.should_inject_fault("delay") else 0.1),
                    callback,
                    *arguments,
                )

    def send_message(self, sender, receiver, message):
        if self.is_connected(sender, receiver):
            self.call_over_network(self._receivers[receiver], sender, primitives.round_trip_message(message))

    # The chain

    def get_validator(self, parent_state):
        key = parent_state.certificate.head, parent_state.current_roster
        if key not in self._validators:
            self._validators[key] = primitives.CachingRoundValidator(parent_state)
        return self._validators[key]

    def create_update(self, agent, round_number):
        marker = next(self._markers)
        self.oracle.origins[marker] = UpdateOrigin(agent.name, agent.gateway.address, round_number)
        return marker, primitives.make_marked_update(
            self.rng.randrange(primitives.BASE_UPDATE_COUNT), marker, agent.update_scale
        )

    def commit_round(self, certificate):
        if self.registry.commit_round(certificate):
            self.oracle.record_commit(certificate)
            self.trace_hash.update(f"{self.now} {certificate.head.manifest}".encode())
            self._last_commit_time = self.now
            self._read_head()
            self.event_counts["rounds"] += 1
            self.event_counts[self.parent_state.manifest.kind] += 1
            self.event_counts["screened out"] += len(self.parent_state.manifest.excluded)
            self.event_counts["Byzantine leader"] += certificate.head.leader in self.byzantine_coalition.keys

    def _read_head(self):
        certificate = self.registry.rounds[-1]
        head = certificate.head
        manifest, model = (
            next(gateway.store[cid] for gateway in self.gateways if cid in gateway.store)
            for cid in (head.manifest, head.model)
        )
        rosters = _get_roster(self.gateway_count, head.epoch), self.registry.roster
        parsed = Manifest.from_bytes(manifest), primitives.decode_model_cached(model)
        self.parent_state = ParentState(fixtures.ANCHOR, certificate, *rosters, *parsed, fixtures.VALIDATION_SET)

    def _store_on_all_gateways(self, *blocks):
        for gateway in self.gateways:
            gateway.store.update((compute_cid_cached(block), block) for block in blocks)

    # Faults

    def crash_and_restart(self, node):
        node.crash_node()
        self._schedule_recovery(node.start_node)

    def _schedule_recovery(self, recover, *arguments):
        self.call_later(min(self.rng.expovariate(1 / 6), FAULT_PHASE_SECONDS - self.now - 1e-6), recover, *arguments)

    def _inject_random_fault(self):
        rng, gateway = self.rng, self.rng.choice(self.gateways)
        frequent_faults = ("crash", "partition", "is_store_available", "is_chain_reachable")
        fault = rng.choice((*frequent_faults, *frequent_faults, "agent crash", "lost tail", "new roster", "publish"))
        self.event_counts[fault] += 1
        match fault:
            case "crash":
                self.crash_and_restart(gateway)
            case "agent crash":
                self.crash_and_restart(rng.choice(self.agents))
            case "partition":
                partition = [address for address in self._receivers if rng.random() < 0.4]
                blocked_links = {
                    (sender, receiver)
                    for sender in partition
                    for receiver in self._receivers
                    if receiver not in partition
                }
                if rng.random() < 0.7:
                    blocked_links |= {(receiver, sender) for sender, receiver in blocked_links}
                self._blocked_links |= blocked_links
                self._schedule_recovery(self._blocked_links.difference_update, blocked_links)
            case "is_store_available" | "is_chain_reachable":
                setattr(gateway, fault, False)
                self._schedule_recovery(setattr, gateway, fault, True)
            case "lost tail":
                reverted_certificates = self.registry.revert_rounds(rng.randint(1, 2))
                self.oracle.record_revert(len(reverted_certificates))
                self._read_head()
                if rng.random() < 0.5:
                    self._schedule_recovery(
                        lambda: [self.commit_round(certificate) for certificate in reverted_certificates]
                    )
            case "new roster":
                self.registry.roster = _get_roster(self.gateway_count, self.registry.roster.epoch + 1)
                self._read_head()
            case "publish":
                head, genesis_manifest = self.parent_state.certificate.head, _get_genesis(self.gateway_count).manifest
                manifest = replace(genesis_manifest, round=head.round + 1, parent=head.manifest)
                self._store_on_all_gateways(manifest.to_bytes())
                self.commit_round(
                    fixtures.make_certificate(manifest.to_head(self.registry.roster.epoch), [fixtures.OWNER_KEY])
                )

    def _stop_faults(self):
        """Stop injecting faults. Byzantine gateways continue, and a minority may crash permanently."""
        self._fault_probabilities = {}
        for gateway in self.gateways[1:][
            : self.rng.randint(0, self._max_faulty_count - len(self.byzantine_coalition.keys))
        ]:
            gateway.crash_node()
            self.event_counts["permanent crash"] += 1

    # Liveness

    def _run_until_quiescent(self):
        """Run until the federation is idle, checking that each open round commits within its timeout."""
        last_idle_time = last_active_time = self.now
        max_round_count = self.event_counts["rounds"] + MAX_ROUNDS_TO_QUIESCENCE
        while self.now < last_active_time + QUIESCENCE_SECONDS:
            self._advance_clock(1)
            if not any(gateway.is_busy for gateway in self.gateways):
                last_idle_time = self.now
            if last_idle_time < self.now or any(agent.is_busy for agent in self.agents):
                last_active_time = self.now
            last_active_time = max(last_active_time, self._last_commit_time)
            wait_ratio = (self.now - max(last_idle_time, self._last_commit_time)) / compute_commit_timeout(
                self.gateway_count
            )
            self.max_wait_ratio = max(self.max_wait_ratio, wait_ratio)
            check_invariant(wait_ratio <= 1, "progress: an open round did not commit in time")
            check_invariant(
                self.event_counts["rounds"] <= max_round_count, "quiescence: rounds continue without new updates"
            )
        for agent in self.agents:
            if agent.acknowledged_marker is not None:
                self.oracle.check_update_merged(agent.name, agent.acknowledged_marker)
                self.event_counts["acknowledged"] += 1

    def _check_liveness(self):
        """A new device's labels must reach the chain, and it must install the result."""
        agent = self.agents[0]
        agent.reset_state()
        agent.crash_node()
        agent.start_node()
        agent.add_labels()
        self._run_until_quiescent()
        check_invariant(agent.acknowledged_marker is not None, "progress: new labels were not acknowledged")
        check_invariant(
            agent.verifier.head == self.parent_state.certificate.head, "progress: the head was not installed"
        )
        self.event_counts["late updates"] = self.oracle.late_update_count
