"""One gateway's state in one round. Events and time go in and effects come out; there is no I/O.

Collect   The round opens on an agent's update or a peer's message. When every responsive agent has responded, or
          after `timing.collect`, the gateway merges the updates into a signed input and offers it to its peers.
Elect     It scores every input locally, and waits for the inputs of all peers that still send messages.
Propose   Rank k proposes after k timeouts, and again whenever it receives another input. An update's bytes are sent
          only to a peer that requests them.
Attest    It signs every valid proposal that includes its own input, from any leader: one vote per round could
          deadlock, and the chain accepts only the first commit. A proposal that omits a received input is signed
          only after every rank's timeout, so an early leader cannot exclude a site.
Commit    With a quorum of signatures it commits, and retries until a new head ends the round.

Time is the driver's monotonic clock. The gateways' clocks need not be synchronized.
"""

import math
from collections import Counter
from dataclasses import dataclass
from functools import partial

from chain.cid import Cid, compute_cid
from chain.errors import RejectedError
from chain.keys import Address, SigningKey, recover_signer
from chain.records.certificate import Certificate
from chain.records.manifest import Manifest
from fog_gateway.rounds.effects import CommitRound, Effect, SendMessage, StoreBlocks
from fog_gateway.rounds.election import rank_gateways
from fog_gateway.rounds.messages import (
    Attestation,
    InputOffer,
    MissingUpdatesRequest,
    Proposal,
    RoundMessage,
    RoundStatus,
)
from fog_gateway.rounds.parent_state import ParentState
from fog_gateway.rounds.timing import RoundTiming
from fog_gateway.rounds.update_tracker import UpdateTracker
from fog_gateway.rounds.validator import InputWithUpdate, RoundOutcome, RoundValidator

# Distinct manifests of one leader that a gateway stores in a round, beyond one per gateway.
MAX_EXTRA_PROPOSALS = 16


@dataclass
class _LocalProposal:
    """A proposal that this gateway leads, with the signatures collected so far."""

    outcome: RoundOutcome
    signatures: dict[Address, bytes]


class GatewayRound:
    def __init__(
        self,
        key: SigningKey,
        update_tracker: UpdateTracker,
        timing: RoundTiming,
        parent_state: ParentState,
        earliest_open_time: float,
    ) -> None:
        self.parent_state = parent_state
        self._roster = parent_state.current_roster
        self._key = key
        self._update_tracker = update_tracker
        self._timing = timing
        self._earliest_open_time = earliest_open_time
        self.validator = RoundValidator(parent_state)
        self._peers = [gateway for gateway in self._roster.gateways if gateway != key.address]
        self.number = self.validator.round_number

        self._is_requested_by_peer = False
        self._is_requested_by_agent = False
        self._open_time: float | None = None
        self._inputs: dict[Address, InputWithUpdate] = {}
        self._scores: dict[Address, int] = {}
        self._last_seen: dict[Address, float] = {}
        self._election_time: float | None = None
        self._proposal_delay = 0.0  # seconds from the election to this gateway's proposal
        self._proposals: dict[Cid, _LocalProposal] = {}
        self._attested_leaders: dict[Cid, Address] = {}
        self._last_action_times: dict[object, float] = {}
        self.certified_proposal: _LocalProposal | None = None

    @property
    def is_open(self) -> bool:
        return self._open_time is not None

    def is_accepting_update(self, agent: str) -> bool:
        """Return whether to request an update from `agent`.

        A round that only merges late updates skips unresponsive agents, or each such round would cause another.
        """
        return self._update_tracker.is_awaiting_update(agent) and (
            self._is_requested_by_agent or not self.is_open or self._update_tracker.is_responsive(agent)
        )

    def handle_update(self, agent: str, round_number: int, parent: Cid, data: bytes, now: float) -> list[Effect]:
        """Record an agent's update. `data` is empty if the agent has no training rows."""
        self._update_tracker.add_update(agent, round_number, parent, data, now)
        if data and round_number == self.number and not self.is_open:
            self._is_requested_by_agent = True
        return self.handle_tick(now)

    def handle_message(self, sender: Address, message: RoundMessage, now: float) -> list[Effect]:
        if sender not in self._peers:
            raise RejectedError(f"the sender {sender} is not on the roster")
        self._last_seen[sender] = now
        self._is_requested_by_peer = True
        effects: list[Effect] = []
        self._end_election(now)
        match message:
            case RoundStatus():
                self._is_requested_by_agent |= message.fresh
                if self._key.address not in message.holds:
                    effects = self._offer_input(sender, now)
            case InputOffer():
                self._handle_offer(sender, message)
            case Proposal():
                effects = self._handle_proposal(sender, message, now)
            case MissingUpdatesRequest():
                effects = self._handle_missing_updates(sender, message, now)
            case Attestation():
                self._handle_attestation(sender, message)
        return effects + self.handle_tick(now)

    def handle_tick(self, now: float) -> list[Effect]:
        if self._open_time is None:
            is_requested = self._is_requested_by_peer or self._update_tracker.needs_round
            if not is_requested or now < self._earliest_open_time or self._key.address not in self._roster.gateways:
                return []
            self._open_time = now
            self._update_tracker.set_deadline(now + self._timing.collect)
        effects: list[Effect] = []
        is_past_deadline = now >= self._open_time + self._timing.collect
        if not self._has_local_input and (self._update_tracker.is_complete or is_past_deadline):
            self._add_input(self._update_tracker.finalize_input(partial(self.validator.build_input, self._key)))
            effects += [effect for peer in self._peers for effect in self._offer_input(peer, now)]
        if self._check_rate_limit("status", self._timing.resend_interval, now):
            status = RoundStatus(self.number, tuple(self._inputs), self._is_requested_by_agent)
            effects += [SendMessage(peer, status) for peer in self._peers]
        self._end_election(now)
        is_delay_over = self._election_time is not None and now >= self._election_time + self._proposal_delay
        if not self.certified_proposal and (self._proposals or is_delay_over):
            effects += self._send_proposal(now)
        if self.certified_proposal and self._check_rate_limit("commit", self._timing.resend_interval, now):
            outcome, signatures = self.certified_proposal.outcome, self.certified_proposal.signatures
            certificate = Certificate.from_signatures(outcome.manifest.to_head(self._roster.epoch), signatures)
            effects += [StoreBlocks(outcome.blocks), CommitRound(certificate)]
        return effects

    @property
    def _has_local_input(self) -> bool:
        return self._key.address in self._inputs

    def _check_rate_limit(self, action: object, interval: float, now: float) -> bool:
        """Return True at most once per `interval` for each `action`."""
        if now < self._last_action_times.get(action, -math.inf) + interval:
            return False
        self._last_action_times[action] = now
        return True

    def _compute_digest(self, manifest: Manifest) -> bytes:
        return manifest.to_head(self._roster.epoch).compute_digest(self.parent_state.anchor)

    def _add_input(self, gateway_input: InputWithUpdate) -> None:
        self._scores[gateway_input.input.gateway] = self.validator.validate_input(gateway_input)
        self._inputs[gateway_input.input.gateway] = gateway_input
        if self._has_local_input:
            self._proposal_delay = self._compute_proposal_delay()

    def _compute_proposal_delay(self) -> float:
        return rank_gateways(self._scores, self.validator.parent_cid).index(self._key.address) * self._timing.timeout

    def _offer_input(self, peer: Address, now: float) -> list[Effect]:
        local_input = self._inputs.get(self._key.address)
        if local_input is None or not self._check_rate_limit(("offer", peer), self._timing.resend_interval, now):
            return []
        return [SendMessage(peer, InputOffer(self.number, local_input.input, local_input.update))]

    def _handle_offer(self, sender: Address, offer: InputOffer) -> None:
        if offer.input.gateway != sender:
            raise RejectedError(f"the offered input is from {offer.input.gateway}, not from its sender")
        if sender not in self._inputs:
            self._add_input(InputWithUpdate(offer.input, offer.update))

    def _end_election(self, now: float) -> None:
        if (
            self._election_time is None
            and self._open_time is not None
            and self._has_expected_inputs(self._open_time, now)
        ):
            self._election_time = now

    def _has_expected_inputs(self, open_time: float, now: float) -> bool:
        """Wait one timeout after a missing peer's last message, counted from the collect deadline at the latest."""
        if not self._has_local_input or len(self._inputs) < self._roster.quorum:
            return False
        last_seen_times = [self._last_seen.get(peer, open_time) for peer in self._peers if peer not in self._inputs]
        timeout_start = min(max(last_seen_times, default=-math.inf), open_time + self._timing.collect)
        return now >= timeout_start + self._timing.timeout

    def _send_proposal(self, now: float) -> list[Effect]:
        local_proposal = next(reversed(self._proposals.values()), None)
        if local_proposal is None or len(local_proposal.outcome.inputs) < len(self._inputs):
            outcome = self.validator.build_proposal(self._key.address, self._inputs.values())
            local_proposal = self._proposals[outcome.manifest.cid] = _LocalProposal(outcome, {})
            self._add_signature(
                local_proposal, self._key.address, self._key.sign_digest(self._compute_digest(outcome.manifest))
            )
        if not self._check_rate_limit(local_proposal.outcome.manifest, self._timing.resend_interval, now):
            return []
        proposal = Proposal(self.number, local_proposal.outcome.manifest.to_bytes())
        return [SendMessage(peer, proposal) for peer in self._peers if peer not in local_proposal.signatures]

    def _handle_missing_updates(self, peer: Address, request: MissingUpdatesRequest, now: float) -> list[Effect]:
        local_proposal = self._proposals.get(request.manifest)
        # Half the interval, so that the request that follows each resent proposal gets a response.
        if local_proposal is None or not self._check_rate_limit(
            (request.manifest, peer), self._timing.resend_interval / 2, now
        ):
            return []
        updates = tuple(
            merged.update for merged in local_proposal.outcome.inputs if merged.input.update in request.updates
        )
        return [SendMessage(peer, Proposal(self.number, local_proposal.outcome.manifest.to_bytes(), updates))]

    def _handle_proposal(self, sender: Address, proposal: Proposal, now: float) -> list[Effect]:
        manifest = Manifest.from_bytes(proposal.manifest)
        if manifest.leader != sender:
            raise RejectedError(f"the manifest's leader is {manifest.leader}, not its sender")
        included_gateways = {signed_input.gateway for signed_input in manifest.inputs}
        if self._key.address not in included_gateways:
            return self._offer_input(sender, now)
        if not self._may_omit(set(self._peers) - included_gateways, now):
            return []
        cid = manifest.cid
        attested_count = Counter(self._attested_leaders.values())[sender]
        if cid not in self._attested_leaders and attested_count > len(self._peers) + MAX_EXTRA_PROPOSALS:
            raise RejectedError(f"too many proposals in one round: {attested_count} are already attested")
        updates_by_cid = {received.input.update: received.update for received in self._inputs.values()}
        updates_by_cid |= {None: b""} | {compute_cid(data): data for data in proposal.updates}
        update_cids = [signed_input.update for signed_input in manifest.inputs]
        if missing_cids := [
            update_cid for update_cid in update_cids if update_cid and update_cid not in updates_by_cid
        ]:
            return [SendMessage(sender, MissingUpdatesRequest(self.number, cid, tuple(missing_cids)))]
        outcome = self.validator.validate_proposal(manifest, tuple(map(updates_by_cid.__getitem__, update_cids)))
        self._attested_leaders[cid] = sender
        signature = self._key.sign_digest(self._compute_digest(manifest))
        return [StoreBlocks(outcome.blocks), SendMessage(sender, Attestation(self.number, cid, signature))]

    def _may_omit(self, gateways: set[Address], now: float) -> bool:
        """Inputs that timed out may be omitted at once; received inputs only after every rank's timeout."""
        if self._election_time is None:
            return not gateways
        omission_delay = len(self._inputs) * self._timing.timeout
        return gateways.isdisjoint(self._inputs) or now >= self._election_time + omission_delay

    def _handle_attestation(self, sender: Address, attestation: Attestation) -> None:
        local_proposal = self._proposals.get(attestation.manifest)
        if local_proposal is None or self.certified_proposal:
            return
        if recover_signer(self._compute_digest(local_proposal.outcome.manifest), attestation.signature) != sender:
            raise RejectedError(f"the attestation is not signed by its sender, {sender}")
        self._add_signature(local_proposal, sender, attestation.signature)

    def _add_signature(self, local_proposal: _LocalProposal, gateway: Address, signature: bytes) -> None:
        local_proposal.signatures[gateway] = signature
        if self._has_quorum(local_proposal):
            self.certified_proposal = local_proposal

    def _has_quorum(self, local_proposal: _LocalProposal) -> bool:
        return len(local_proposal.signatures) >= self._roster.quorum
