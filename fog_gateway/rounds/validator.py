"""Computes and validates a round's manifest from its parent and inputs. It uses no clock, and no I/O but the log.

The leader calls `build_proposal`, and every signer repeats the computation in `validate_proposal`. Decisions use the
manifest's numbers, never local ones, because honest CPUs may disagree about a row on a class boundary.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from chain.cid import compute_cid
from chain.errors import RejectedError
from chain.keys import Address, SigningKey
from chain.records.manifest import Manifest, MergeExclusion, SignedInput
from fog_gateway.rounds.aggregator import RoundAggregator, ScreenResult
from fog_gateway.rounds.parent_state import ParentState

log = logging.getLogger(__name__)

ROWS_PER_TOLERATED_MISMATCH = 1000


@dataclass(frozen=True)
class InputWithUpdate:
    """A signed input with its update's bytes, which are empty if it has no update."""

    input: SignedInput
    update: bytes


@dataclass(frozen=True)
class RoundOutcome:
    manifest: Manifest
    inputs: tuple[InputWithUpdate, ...]
    model_bytes: bytes

    @property
    def blocks(self) -> tuple[bytes, ...]:
        """The blocks that an auditor needs to recompute the round."""
        updates = [gateway_input.update for gateway_input in self.inputs if gateway_input.update]
        return (*updates, self.model_bytes, self.manifest.to_bytes())


class RoundValidator:
    def __init__(self, parent_state: ParentState) -> None:
        self.parent_state = parent_state
        self.round_number = parent_state.manifest.round + 1
        self.parent_cid = parent_state.certificate.head.manifest
        gateway_count = len(parent_state.current_roster.gateways)
        self._aggregator = RoundAggregator(parent_state.model, parent_state.validation_set, gateway_count)
        self._verify_signature = lru_cache(2 * gateway_count)(SignedInput.verify_signature)
        self._logged_exclusions: set[MergeExclusion] = set()

    def build_input(self, key: SigningKey, updates: Mapping[str, bytes]) -> InputWithUpdate:
        """Return the gateway's signed input, merged from `updates`, which is keyed by agent name (equation 1)."""
        data, exclusions = self._aggregator.merge_site_updates(updates)
        if exclusions:
            log.warning("Round %d excludes agents' updates: %s", self.round_number, ", ".join(map(str, exclusions)))
        return self.sign_input(key, data, len(updates) - len(exclusions), exclusions)

    def sign_input(
        self, key: SigningKey, data: bytes, agent_count: int, exclusions: Sequence[MergeExclusion] = ()
    ) -> InputWithUpdate:
        cid = compute_cid(data) if data else None
        signed_input = SignedInput.create_signed(
            self.parent_state.anchor, key, self.round_number, self.parent_cid, cid, agent_count, exclusions
        )
        return InputWithUpdate(signed_input, data)

    def validate_input(self, input_with_update: InputWithUpdate) -> int:
        """Return the input's count of correct validation rows, or 0 if it has no update. Raises RejectedError."""
        signed_input = input_with_update.input
        self._check_parent(signed_input)
        if signed_input.gateway not in self.parent_state.current_roster.gateways:
            raise RejectedError(f"the input is from {signed_input.gateway}, which is not on the roster")
        if signed_input.update != (compute_cid(input_with_update.update) if input_with_update.update else None):
            raise RejectedError(f"the input's update does not match its CID, {signed_input.update}")
        self._verify_signature(signed_input, self.parent_state.anchor)
        return self._aggregator.score_updates((input_with_update.update,)) if input_with_update.update else 0

    def build_proposal(self, leader: Address, inputs: Iterable[InputWithUpdate]) -> RoundOutcome:
        sorted_inputs = tuple(sorted(inputs, key=lambda gateway_input: gateway_input.input.gateway))
        scores = tuple(self.validate_input(gateway_input) for gateway_input in sorted_inputs)
        screen_result = self._screen_inputs(sorted_inputs, None)
        correct_count = self._aggregator.score_updates(screen_result.accepted_updates)
        return self._build_outcome(leader, sorted_inputs, scores, screen_result, correct_count)

    def validate_proposal(self, manifest: Manifest, updates: Sequence[bytes]) -> RoundOutcome:
        """Return the recomputed outcome. Raises RejectedError unless `manifest` follows exactly from its inputs."""
        gateways = [signed_input.gateway for signed_input in manifest.inputs]
        if len(set(gateways)) < len(gateways):
            raise RejectedError("the manifest has two inputs from one gateway")
        if len(gateways) < self.parent_state.current_roster.quorum or manifest.leader not in gateways:
            raise RejectedError(
                f"the manifest does not have inputs from a quorum that includes its leader, {manifest.leader}"
            )
        if not len(gateways) == len(updates) == len(manifest.scores):
            raise RejectedError(
                "the manifest does not have an update and a score for each input: "
                f"{len(gateways)} inputs, {len(updates)} updates, {len(manifest.scores)} scores"
            )
        inputs = tuple(map(InputWithUpdate, manifest.inputs, updates, strict=True))
        measured_counts = [*map(self.validate_input, inputs)]
        screen_result = self._screen_inputs(inputs, manifest.losses)
        measured_counts.append(self._aggregator.score_updates(screen_result.accepted_updates))
        self._check_counts((*manifest.scores, manifest.correct), measured_counts)
        arguments = manifest.leader, inputs, manifest.scores, screen_result, manifest.correct
        outcome = self._build_outcome(*arguments)
        if outcome.manifest.model != manifest.model:
            # A 0.1.0 leader's model has the same weights, and also the sum of the profiles.
            outcome = self._build_outcome(*arguments, keep_profile=True)
        self._check_manifest(manifest, outcome.manifest)
        return outcome

    def _check_parent(self, signed_input: SignedInput) -> None:
        if (signed_input.round, signed_input.parent) != (self.round_number, self.parent_cid):
            raise RejectedError(f"the input is not for round {self.round_number} on parent {self.parent_cid}")

    def _check_counts(self, claimed_counts: Sequence[int], measured_counts: Sequence[int]) -> None:
        tolerance = 1 + len(self.parent_state.validation_set) // ROWS_PER_TOLERATED_MISMATCH
        for claimed, measured in zip(claimed_counts, measured_counts, strict=True):
            if abs(claimed - measured) > tolerance:
                raise RejectedError(f"the manifest claims {claimed} correct validation rows; {measured} were measured")

    def _check_manifest(self, manifest: Manifest, expected_manifest: Manifest) -> None:
        if manifest != expected_manifest:
            raise RejectedError("the manifest differs from the one recomputed from its parent and inputs")

    def _screen_inputs(self, inputs: Iterable[InputWithUpdate], claimed_losses: tuple[int, ...] | None) -> ScreenResult:
        updates = tuple((gateway_input.input.gateway, gateway_input.update) for gateway_input in inputs)
        return self._aggregator.screen_inputs(updates, claimed_losses)

    def _build_outcome(
        self,
        leader: Address,
        inputs: tuple[InputWithUpdate, ...],
        scores: tuple[int, ...],
        screen_result: ScreenResult,
        correct_count: int,
        keep_profile: bool = False,
    ) -> RoundOutcome:
        parent_manifest = self.parent_state.manifest
        candidate, best_count = self._aggregator.select_model(
            screen_result.accepted_updates, correct_count, parent_manifest.best
        )
        if candidate and not keep_profile:
            candidate = replace(candidate, weights=candidate.weights.drop_profile())
        model_bytes = (candidate or self.parent_state.model).to_bytes()
        manifest = Manifest(
            round=self.round_number,
            parent=self.parent_cid,
            kind="merged" if candidate else "held",
            leader=leader,
            model=compute_cid(model_bytes),
            validation=parent_manifest.validation,
            rows=parent_manifest.rows,
            correct=correct_count,
            best=best_count,
            inputs=tuple(gateway_input.input for gateway_input in inputs),
            scores=scores,
            losses=screen_result.losses,
            excluded=screen_result.exclusions,
        )
        for exclusion in sorted(set(screen_result.exclusions) - self._logged_exclusions, key=str):
            log.warning("Round %d excludes a gateway's input: %s", self.round_number, exclusion)
        self._logged_exclusions.update(screen_result.exclusions)
        return RoundOutcome(manifest, inputs, model_bytes)
