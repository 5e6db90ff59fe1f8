"""A gateway's state across rounds. `RoundDriver` drives it in production, and simulations drive it in memory."""

import math
from operator import attrgetter

from chain.cid import Cid
from chain.errors import RejectedError
from chain.keys import Address, SigningKey
from fog_gateway.rounds.effects import Effect, ReadChain, RejectMessage
from fog_gateway.rounds.messages import CommitNotification, RoundMessage
from fog_gateway.rounds.parent_state import ParentState
from fog_gateway.rounds.round import GatewayRound
from fog_gateway.rounds.timing import RoundTiming
from fog_gateway.rounds.update_tracker import UpdateTracker


class RoundStateMachine:
    def __init__(self, key: SigningKey, agents: frozenset[str], timing: RoundTiming) -> None:
        self._key = key
        self._update_tracker = UpdateTracker(key.address, agents)
        self._timing = timing
        self.current_round: GatewayRound | None = None
        # Messages from peers that saw the next head first: the latest per sender and message type.
        self._future_messages: dict[tuple[Address, type], RoundMessage] = {}

    def handle_head(self, parent_state: ParentState, now: float) -> list[Effect]:
        """Start a new round if the head or roster differs: after a commit, a roster change or a chain rollback."""
        previous_round = self.current_round
        get_identity = attrgetter("certificate.head", "current_roster")
        if previous_round and get_identity(previous_round.parent_state) == get_identity(parent_state):
            return []
        earliest_open_time = now + self._timing.interval if previous_round else -math.inf
        self._update_tracker.apply_head(parent_state)
        self.current_round = GatewayRound(
            self._key, self._update_tracker, self._timing, parent_state, earliest_open_time
        )
        effects: list[Effect] = []
        buffered_messages, self._future_messages = self._future_messages, {}
        for (sender, _), message in buffered_messages.items():
            if message.round == self.current_round.number:
                effects += self.handle_message(sender, message, now)
        return effects

    def set_agents(self, agents: frozenset[str], now: float) -> list[Effect]:
        self._update_tracker.set_agents(agents)
        return self.handle_tick(now)

    def handle_update(self, agent: str, round_number: int, parent: Cid, data: bytes, now: float) -> list[Effect]:
        if self.current_round is None:
            raise RejectedError("the gateway has not read the chain yet")
        return self.current_round.handle_update(agent, round_number, parent, data, now)

    def handle_message(self, sender: Address, message: RoundMessage, now: float) -> list[Effect]:
        if self.current_round and message.round < self.current_round.number:
            return []
        if isinstance(message, CommitNotification):
            return [ReadChain()]
        if self.current_round is None or message.round > self.current_round.number:
            self._future_messages[sender, type(message)] = message
            return [ReadChain()]
        try:
            return self.current_round.handle_message(sender, message, now)
        except RejectedError as error:
            return [RejectMessage(sender, str(error))]

    def handle_tick(self, now: float) -> list[Effect]:
        return self.current_round.handle_tick(now) if self.current_round else []
