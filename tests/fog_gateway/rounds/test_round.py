from collections import deque
from dataclasses import replace

import msgspec
import pytest

from chain.errors import RejectedError
from chain.records.manifest import Manifest
from fog_gateway.rounds import messages
from fog_gateway.rounds.effects import CommitRound, ReadChain, RejectMessage, SendMessage, StoreBlocks
from fog_gateway.rounds.messages import Attestation, InputOffer, MissingUpdatesRequest, Proposal, RoundStatus
from fog_gateway.rounds.state_machine import RoundStateMachine
from fog_gateway.rounds.timing import RoundTiming
from fog_gateway.rounds.update_tracker import MAX_STALENESS_ROUNDS
from fog_gateway.rounds.validator import InputWithUpdate, RoundValidator
from models.errors import DataError
from models.model import Model
from tests.support import fixtures
from tests.support.fixtures import ANCHOR, GATEWAY_KEYS

TIMING = RoundTiming(collect=100, timeout=10, interval=0)
A, B, C = (key.address for key in GATEWAY_KEYS[:3])


class InMemoryGatewayCluster:
    """Three state machines connected in memory. A's agent has 150 rows, B's has 1, and C is a witness."""

    def __init__(self):
        self.parent_state = fixtures.make_parent_state()
        agents = {A: {"a"}, B: {"b"}, C: set()}
        self.machines = {
            key.address: RoundStateMachine(key, frozenset(agents[key.address]), TIMING) for key in GATEWAY_KEYS[:3]
        }
        self.now, self.commits, self.effect_log = 0.0, [], []
        self.should_drop = lambda sender, send: False
        for machine in self.machines.values():
            machine.handle_head(self.parent_state, self.now)

    def submit_update(self, gateway):
        agent, data = {A: ("a", fixtures.make_rows(150)), B: ("b", fixtures.make_rows(1))}[gateway]
        parent = self.parent_state.certificate.head.manifest
        self.execute_effects(
            gateway,
            self.machines[gateway].handle_update(agent, 1, parent, fixtures.train_update(training_rows=data), self.now),
        )

    def execute_effects(self, gateway, effects):
        pending = deque((gateway, effect) for effect in effects)
        while pending:
            gateway, effect = pending.popleft()
            self.effect_log.append((gateway, effect))
            if (
                isinstance(effect, SendMessage)
                and effect.recipient in self.machines
                and not self.should_drop(gateway, effect)
            ):
                message = messages.decode_message(messages.encode_message(effect.message))
                pending += (
                    (effect.recipient, reply)
                    for reply in self.machines[effect.recipient].handle_message(gateway, message, self.now)
                )
            elif isinstance(effect, CommitRound):
                effect.certificate.verify_signatures(ANCHOR, self.parent_state.current_roster)
                self.commits.append(effect.certificate)

    def run_until_commit(self, seconds=500):
        while not self.commits and self.now < seconds:
            self.now += 0.5
            for gateway, machine in self.machines.items():
                self.execute_effects(gateway, machine.handle_tick(self.now))
        return self.commits[0].head if self.commits else None

    def list_sent_messages(self, message_type):
        return [
            (gateway, effect)
            for gateway, effect in self.effect_log
            if isinstance(effect, SendMessage) and isinstance(effect.message, message_type)
        ]


def test_revoked_agent_update_is_dropped_and_new_agent_is_not_awaited():
    cluster = InMemoryGatewayCluster()
    machine = cluster.machines[A] = RoundStateMachine(GATEWAY_KEYS[0], frozenset({"a", "late"}), TIMING)
    machine.handle_head(cluster.parent_state, 0)
    cluster.submit_update(A)
    cluster.execute_effects(A, machine.set_agents(frozenset({"new"}), 0))
    cluster.submit_update(B)
    assert cluster.run_until_commit(TIMING.collect / 2)
    assert {send.message.input.agents for gateway, send in cluster.list_sent_messages(InputOffer) if gateway == A} == {
        0
    }


def test_idle_federation_sends_no_messages():
    cluster = InMemoryGatewayCluster()
    assert cluster.run_until_commit() is None
    assert cluster.effect_log == []


def test_best_input_leads_without_delay():
    cluster = InMemoryGatewayCluster()
    cluster.submit_update(B)
    cluster.submit_update(A)
    assert (cluster.run_until_commit().leader, cluster.now) == (A, 0)
    assert {gateway for gateway, _ in cluster.list_sent_messages(Proposal)} == {A}


def test_proposal_carries_only_missing_updates():
    cluster = InMemoryGatewayCluster()
    cluster.should_drop = lambda sender, send: (
        isinstance(send.message, InputOffer) and (sender, send.recipient) == (B, C)
    )
    cluster.submit_update(B)
    cluster.submit_update(A)
    attached_updates = [
        (send.recipient, send.message.updates)
        for _, send in cluster.list_sent_messages(Proposal)
        if send.message.updates
    ]
    dropped_update = next(
        send.message.update for gateway, send in cluster.list_sent_messages(InputOffer) if gateway == B
    )
    assert attached_updates == [(C, (dropped_update,))]
    assert {gateway for gateway, _ in cluster.list_sent_messages(Attestation)} == {B, C}
    assert (
        cluster.machines[A].handle_message(C, cluster.list_sent_messages(MissingUpdatesRequest)[0][1].message, 0) == []
    )


def test_gateway_stores_blocks_before_signing():
    cluster = InMemoryGatewayCluster()
    cluster.submit_update(B)
    cluster.submit_update(A)
    for attestation in cluster.list_sent_messages(Attestation):
        gateway, previous_effect = cluster.effect_log[cluster.effect_log.index(attestation) - 1]
        assert gateway == attestation[0] and isinstance(previous_effect, StoreBlocks)
    assert cluster.list_sent_messages(Attestation)


def test_leader_crash_after_offer_costs_one_timeout():
    cluster = InMemoryGatewayCluster()
    cluster.submit_update(A)
    del cluster.machines[A]
    cluster.submit_update(B)
    assert (cluster.run_until_commit().leader, cluster.now) == (B, TIMING.timeout)


def test_offline_gateway_costs_one_timeout():
    cluster = InMemoryGatewayCluster()
    del cluster.machines[A]
    cluster.submit_update(B)
    assert (cluster.run_until_commit().leader, cluster.now) == (B, TIMING.timeout)


def test_unresponsive_agent_is_awaited_until_deadline():
    cluster = InMemoryGatewayCluster()
    cluster.submit_update(A)
    assert (cluster.run_until_commit().leader, cluster.now) == (A, TIMING.collect)


def test_minority_never_commits():
    cluster = InMemoryGatewayCluster()
    del cluster.machines[B], cluster.machines[C]
    cluster.submit_update(A)
    assert cluster.run_until_commit() is None


@pytest.mark.parametrize("message_type", [RoundStatus, InputOffer, Proposal, Attestation])
def test_lost_messages_are_resent(message_type):
    cluster = InMemoryGatewayCluster()
    cluster.should_drop = lambda sender, send: isinstance(send.message, message_type) and cluster.now < 5
    cluster.submit_update(B)
    cluster.submit_update(A)
    assert cluster.run_until_commit().leader == A
    assert cluster.now < TIMING.timeout


def test_peer_does_not_sign_proposal_without_its_input():
    cluster = InMemoryGatewayCluster()
    del cluster.machines[C]
    cluster.submit_update(A)
    cluster.submit_update(B)
    cluster.run_until_commit()
    witness = RoundStateMachine(GATEWAY_KEYS[2], frozenset(), TIMING)
    witness.handle_head(cluster.parent_state, 0)
    witness.handle_message(A, RoundStatus(1, ()), 0)
    replies = witness.handle_message(A, cluster.list_sent_messages(Proposal)[0][1].message, 5)
    message_types = [type(effect.message) for effect in replies if effect.recipient == A]
    assert InputOffer in message_types and Attestation not in message_types


def test_updates_are_validated_on_receipt():
    cluster = InMemoryGatewayCluster()
    machine, parent = cluster.machines[A], cluster.parent_state.certificate.head.manifest
    with pytest.raises(RejectedError, match="round 1 is next"):
        machine.handle_update("a", 2, parent, fixtures.train_update(), 0)
    with pytest.raises(DataError):
        machine.handle_update("a", 1, parent, b"noise", 0)
    cluster.submit_update(A)
    with pytest.raises(RejectedError, match="no further update"):
        machine.handle_update("a", 1, parent, fixtures.train_update(seed=5), 0)


def test_non_member_is_rejected_and_future_round_triggers_chain_read():
    machine = InMemoryGatewayCluster().machines[A]
    assert [type(effect) for effect in machine.handle_message(GATEWAY_KEYS[6].address, RoundStatus(1, ()), 0)] == [
        RejectMessage
    ]
    assert machine.handle_message(B, RoundStatus(2, ()), 0) == [ReadChain()]


def test_early_leader_cannot_omit_received_input():
    cluster = InMemoryGatewayCluster()
    cluster.should_drop = lambda sender, send: isinstance(send.message, Proposal)
    cluster.submit_update(A)
    cluster.submit_update(B)
    offers = {gateway: send.message for gateway, send in cluster.list_sent_messages(InputOffer) if gateway != A}
    outcome = RoundValidator(cluster.parent_state).build_proposal(
        C, [InputWithUpdate(offer.input, offer.update) for offer in offers.values()]
    )
    proposal = Proposal(1, outcome.manifest.to_bytes(), tuple(entry.update for entry in outcome.inputs))

    def is_attested(now):
        replies = cluster.machines[B].handle_message(C, proposal, now)
        return any(isinstance(effect, SendMessage) and isinstance(effect.message, Attestation) for effect in replies)

    assert [is_attested(timeout_count * TIMING.timeout) for timeout_count in range(4)] == [False, False, False, True]


class SingleSiteHarness:
    """One gateway with a quick agent and a slow one, on a chain that commits immediately."""

    def __init__(self):
        self.machine = RoundStateMachine(GATEWAY_KEYS[0], frozenset({"quick", "slow"}), TIMING)
        self.now, self.heads = 0.0, []
        self.apply_head(fixtures.make_parent_state(1))

    def apply_head(self, parent_state):
        self.parent_state = parent_state
        self.heads.append(parent_state.certificate.head)
        self.machine.handle_head(parent_state, self.now)

    def submit_update(self, agent, parent=-1):
        """Return the count of merged updates if this commits a round, and otherwise None."""
        head = self.heads[parent]
        data = fixtures.train_update(seed=head.round, training_rows=fixtures.make_rows(9, len(agent)))
        return self.apply_commit(self.machine.handle_update(agent, head.round + 1, head.manifest, data, self.now))

    def advance_clock(self, seconds):
        self.now += seconds
        return self.apply_commit(self.machine.handle_tick(self.now))

    def apply_commit(self, effects):
        if not effects:
            return None
        store_effect, commit = effects
        model, manifest = Model.from_bytes(store_effect.blocks[-2]), Manifest.from_bytes(store_effect.blocks[-1])
        self.apply_head(replace(self.parent_state, certificate=commit.certificate, manifest=manifest, model=model))
        return manifest.inputs[0].agents


@pytest.fixture
def site():
    """The slow agent has missed round 1."""
    site = SingleSiteHarness()
    assert (site.submit_update("quick"), site.advance_clock(TIMING.collect)) == (None, 1)
    return site


def test_agent_that_missed_deadline_is_not_awaited_until_it_responds_in_time(site):
    assert site.submit_update("quick") == 1
    site.submit_update("slow", parent=-2)
    assert site.submit_update("quick") == 2
    assert site.submit_update("quick") is None


def test_late_update_opens_round_and_is_merged_once(site):
    assert (site.submit_update("slow", parent=0), site.submit_update("quick")) == (None, 2)
    assert site.submit_update("slow", parent=0) is None
    assert site.advance_clock(10 * TIMING.collect) is None
    assert site.submit_update("quick") == 1


def test_update_staleness_is_bounded(site):
    for _ in range(MAX_STALENESS_ROUNDS):
        site.submit_update("quick")
    with pytest.raises(RejectedError, match="is next"):
        site.submit_update("slow", parent=0)
    assert (site.submit_update("slow", parent=1), site.submit_update("quick")) == (None, 2)


def test_update_from_before_owner_publish_is_rejected(site):
    manifest = msgspec.structs.replace(fixtures.make_parent_state(1).manifest, round=2, parent=site.heads[-1].manifest)
    certificate = fixtures.make_certificate(manifest.to_head(1), [fixtures.OWNER_KEY])
    site.apply_head(
        replace(site.parent_state, certificate=certificate, manifest=manifest, model=fixtures.GENESIS_MODEL)
    )
    with pytest.raises(RejectedError, match="round 3 is next"):
        site.submit_update("slow", parent=-2)


def test_update_committed_before_restart_is_not_merged_again():
    original, restarted = SingleSiteHarness(), SingleSiteHarness()
    original.submit_update("quick")
    original.submit_update("slow")
    restarted.submit_update("quick")
    restarted.apply_head(original.parent_state)
    with pytest.raises(RejectedError, match="round 2 is next"):
        restarted.submit_update("slow", parent=0)
    assert restarted.advance_clock(0) is None
    assert restarted.machine.current_round.is_open and restarted.machine.current_round.is_accepting_update("quick")
    assert restarted.advance_clock(TIMING.collect) == 0
