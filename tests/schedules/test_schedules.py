from collections import Counter
from functools import partialmethod

import pytest

from chain.records.certificate import Certificate
from fog_gateway.rounds.effects import StoreBlocks
from fog_gateway.rounds.round import GatewayRound
from fog_gateway.rounds.update_tracker import UpdateTracker
from fog_gateway.rounds.validator import RoundValidator
from tests.schedules.primitives import InvariantViolationError
from tests.schedules.simulation import ScheduleSimulation

BATCH_SIZE = 100
FAULTS = {"crash", "agent crash", "partition", "loss", "delay", "duplicate", "is_store_available", "lost tail"}


@pytest.mark.parametrize("first_seed", range(0, 3 * BATCH_SIZE, BATCH_SIZE))
def test_schedules_are_safe_and_make_progress(first_seed):
    event_counts, gateway_counts = Counter(), set()
    for seed in range(first_seed, first_seed + BATCH_SIZE):
        try:
            simulation = ScheduleSimulation(seed).run()
        except Exception as error:
            error.add_note(f'Replay: make schedules ARGS="--first {seed} --count 1"')
            raise
        event_counts += simulation.event_counts
        gateway_counts.add(simulation.gateway_count)
    assert gateway_counts == set(range(1, 8))
    assert event_counts.keys() >= FAULTS | {"Byzantine leader", "late updates", "acknowledged", "held", "screened out"}


def test_schedule_is_deterministic_for_its_seed():
    digests, replayed = ([ScheduleSimulation(seed).run().trace_hash.digest() for seed in range(8)] for _ in range(2))
    assert digests == replayed
    assert len(set(digests)) == 8


# A mutant replaces one method. It receives the instance, the original method, and the call's arguments.


def skip_call(*_):
    pass


def accept_too_few_signatures(certificate, verify, anchor, roster):
    if len(certificate.signatures) >= roster.quorum:
        verify(certificate, anchor, roster)


def accept_duplicate_signatures(certificate, verify, anchor, roster):
    if len(set(certificate.signatures)) == len(certificate.signatures):
        verify(certificate, anchor, roster)


def attest_without_storing(gateway_round, handle_proposal, *arguments):
    return [effect for effect in handle_proposal(gateway_round, *arguments) if not isinstance(effect, StoreBlocks)]


def discard_without_requesting(tracker, request_new_updates, agents):
    request_new_updates(tracker, agents)
    tracker._must_resubmit.clear()


def disable_failover(gateway_round, compute_delay):
    return compute_delay(gateway_round) * 1e9


# The class, the method, its replacement, and the invariants of which one must be violated.
MUTANTS = {
    "agent quorum check": (Certificate, "verify_signatures", accept_too_few_signatures, "quorum: an agent"),
    "duplicate signer check": (Certificate, "verify_signatures", accept_duplicate_signatures, "quorum: an agent"),
    "leader quorum check": (GatewayRound, "_has_quorum", lambda *_: True, "quorum: a gateway"),
    "parent check": (RoundValidator, "_check_parent", skip_call, "parent"),
    "manifest recomputation": (RoundValidator, "_check_manifest", skip_call, "bytes|merge|parent"),
    "score check": (RoundValidator, "_check_counts", skip_call, "scores"),
    "storing before signing": (GatewayRound, "_handle_proposal", attest_without_storing, "bytes"),
    "requeuing of updates": (UpdateTracker, "_requeue_finalized_updates", skip_call, "lost"),
    "resubmission request": (UpdateTracker, "_request_new_updates", discard_without_requesting, "lost"),
    "committed input lookup": (UpdateTracker, "_find_committed_inputs", lambda *_: [], "twice"),
    "skipping of unresponsive agents": (UpdateTracker, "is_responsive", lambda *_: True, "quiescence"),
    "leader failover": (GatewayRound, "_compute_proposal_delay", disable_failover, "progress"),
}


@pytest.mark.parametrize("safeguard", MUTANTS)
def test_schedules_detect_removed_safeguard(safeguard, monkeypatch):
    target_class, method_name, mutant, invariant_pattern = MUTANTS[safeguard]
    monkeypatch.setattr(target_class, method_name, partialmethod(mutant, getattr(target_class, method_name)))
    with pytest.raises(InvariantViolationError, match=f"^({invariant_pattern})"):
        for seed in range(3 * BATCH_SIZE):
            ScheduleSimulation(seed).run()
