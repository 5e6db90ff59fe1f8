"""Tracks the updates of a gateway's agents across rounds."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from chain.cid import Cid, compute_cid
from chain.errors import RejectedError
from chain.keys import Address
from chain.records.manifest import Manifest, SignedInput
from fog_gateway.rounds.parent_state import ParentState
from fog_gateway.rounds.validator import InputWithUpdate
from models.aggregation import update_file

# How many rounds an update may be late. An agent that misses the default deadline is at least 5 late.
MAX_STALENESS_ROUNDS = 32


class _AgentUpdate(NamedTuple):
    round: int
    data: bytes


class UpdateTracker:
    """Retains the agents' updates, at most two per agent, until a committed round includes them.

    An update that misses its round, or whose input is omitted, goes into the next round. If the gateway cannot
    determine whether an update was committed, it requests a new one, so that none is merged twice.
    """

    def __init__(self, gateway: Address, agents: frozenset[str]) -> None:
        self._gateway = gateway
        self._agents = agents
        self._parent_state: ParentState | None = None
        # The collect deadline of each (round, parent) that an update may refer to.
        self._deadlines: dict[tuple[int, Cid], float] = {}
        self._last_responses: dict[str, tuple[int, Cid]] = {}  # the round and CID of each agent's last response
        self._responded: set[str] = set()
        self._unresponsive: set[str] = set()
        self._must_resubmit: set[str] = set()
        self._pending: dict[str, _AgentUpdate] = {}
        self._finalized: dict[str, _AgentUpdate] = {}
        self._input: SignedInput | None = None

    @property
    def needs_round(self) -> bool:
        return bool(self._pending or self._must_resubmit)

    @property
    def is_complete(self) -> bool:
        """Whether every responsive agent has responded. This runs after each update, so counts are compared first."""
        max_resolved_count = len(self._responded) + len(self._unresponsive)
        return max_resolved_count >= len(self._agents) and self._agents <= self._responded | self._unresponsive

    def set_agents(self, agents: frozenset[str]) -> None:
        """Drop the updates of removed agents. No round waits for a new agent before its first response."""
        self._unresponsive = (self._unresponsive | (agents - self._agents)) & agents
        self._must_resubmit &= agents
        for updates_by_agent in (self._pending, self._finalized, self._last_responses):
            for agent in updates_by_agent.keys() - agents:
                del updates_by_agent[agent]
        self._agents = agents

    def is_awaiting_update(self, agent: str) -> bool:
        return agent in self._agents and agent not in self._responded

    def is_responsive(self, agent: str) -> bool:
        return agent not in self._unresponsive

    def set_deadline(self, deadline: float) -> None:
        self._deadlines[max(self._deadlines)] = deadline

    def add_update(self, agent: str, round_number: int, parent: Cid, data: bytes, now: float) -> None:
        """Record a response. Raises RejectedError for a wrong round, parent or agent, and DataError for bad `data`."""
        assert self._parent_state
        next_round = self._parent_state.manifest.round + 1
        if (round_number, parent) not in self._deadlines:
            raise RejectedError(f"the update is for round {round_number} on {parent}, but round {next_round} is next")
        response, last_response = (round_number, compute_cid(data)), self._last_responses.get(agent, (0, ""))
        if response == last_response:
            return
        if agent not in self._agents or round_number <= last_response[0]:
            raise RejectedError(f"round {round_number} accepts no further update from {agent}")
        if data:
            update_file.decode_update(data, self._parent_state.model.spec)
            self._pending[agent] = _AgentUpdate(round_number, data)
        if data or round_number == next_round:
            self._responded.add(agent)
            self._must_resubmit.discard(agent)
        if now < self._deadlines[round_number, parent]:
            self._unresponsive.discard(agent)
        self._last_responses[agent] = response

    def finalize_input(self, build_input: Callable[[Mapping[str, bytes]], InputWithUpdate]) -> InputWithUpdate:
        gateway_input = build_input({agent: update.data for agent, update in self._pending.items()})
        self._input, self._finalized, self._pending = gateway_input.input, self._pending, {}
        self._unresponsive |= self._agents - self._responded
        self._must_resubmit.clear()
        return gateway_input

    def apply_head(self, parent_state: ParentState) -> None:
        previous_state, self._parent_state = self._parent_state, parent_state
        head = parent_state.certificate.head
        committed_inputs = self._find_committed_inputs(parent_state.manifest)
        if previous_state is None or head.manifest == previous_state.certificate.head.manifest:
            self._requeue_finalized_updates()
        elif head.parent != previous_state.certificate.head.manifest or parent_state.manifest.kind == "published":
            # Rounds were missed or rolled back, or the owner published a model in place of the parent.
            self._discard_updates(is_rollback=head.round <= previous_state.manifest.round)
        elif self._input not in committed_inputs:
            if any(
                signed_input.update for signed_input in committed_inputs
            ):  # signed before a restart, so its contents are unknown
                self._discard_updates(is_rollback=False)
            else:
                self._requeue_finalized_updates()
        self._input, self._finalized = None, {}
        self._deadlines[head.round + 1, head.manifest] = math.inf
        self._deadlines = dict(sorted(self._deadlines.items())[-1 - MAX_STALENESS_ROUNDS :])
        expired_round = head.round - MAX_STALENESS_ROUNDS
        self._request_new_updates([agent for agent, update in self._pending.items() if update.round <= expired_round])
        self._responded = {agent for agent, response in self._last_responses.items() if response[0] > head.round}
        self._responded.update(self._pending)

    def _find_committed_inputs(self, manifest: Manifest) -> list[SignedInput]:
        return [signed_input for signed_input in manifest.inputs if signed_input.gateway == self._gateway]

    def _requeue_finalized_updates(self) -> None:
        self._pending = self._finalized | self._pending

    def _discard_updates(self, is_rollback: bool) -> None:
        self._request_new_updates([*self._finalized, *self._pending, *(self._last_responses if is_rollback else ())])
        self._deadlines, self._last_responses = {}, {}

    def _request_new_updates(self, agents: list[str]) -> None:
        for agent in agents:
            self._pending.pop(agent, None)
            self._unresponsive.discard(agent)
            self._must_resubmit.add(agent)
