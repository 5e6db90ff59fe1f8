"""Publishes the gateway's round state to its agents. A change notifies only the agents that it affects."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Set
from dataclasses import dataclass

import msgspec

from fog_gateway.ledger.journal import Journal
from fog_gateway.rounds.round import GatewayRound
from wire.rpc import gateway_pb2 as pb

# An agent that has responded need not act, so its notification waits this long or for the next head.
DEFERRED_NOTIFY_SECONDS = 1.0


@dataclass(frozen=True)
class RoundSnapshot:
    """The data of the agents' views, copied from the state machine's thread."""

    certificate: bytes
    roster: bytes
    newest_roster: bytes
    is_open: bool
    accepting_agents: frozenset[str]

    @classmethod
    def from_round(cls, current_round: GatewayRound, journal: Journal, agents: frozenset[str]) -> RoundSnapshot:
        certificate, newest_roster = current_round.parent_state.certificate, journal.rosters[-1]
        # Sent only with the old roster's last head, which an agent might reject once it has the new roster.
        has_newer_roster = newest_roster.epoch > certificate.head.epoch and certificate == journal.certificates[-1]
        return cls(
            msgspec.json.encode(certificate),
            msgspec.json.encode(current_round.parent_state.head_roster),
            msgspec.json.encode(newest_roster) if has_newer_roster else b"",
            current_round.is_open,
            frozenset(filter(current_round.is_accepting_update, agents)),
        )

    @property
    def records(self) -> tuple[bytes, ...]:
        return self.certificate, self.roster, self.newest_roster

    def build_view(self, agent: str) -> pb.View:
        return pb.View(
            certificate=self.certificate,
            roster=self.roster,
            newest_roster=self.newest_roster,
            accepting=agent in self.accepting_agents,
            open=self.is_open,
        )


class AgentViewPublisher:
    def __init__(self) -> None:
        self._snapshot: RoundSnapshot | None = None
        self._change_events: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)  # by agent
        self._deferred_notification: asyncio.TimerHandle | None = None

    def publish_snapshot(self, snapshot: RoundSnapshot) -> None:
        previous, self._snapshot = self._snapshot, snapshot
        if previous is None or previous.records != snapshot.records:
            self.notify_all()
        elif previous != snapshot:
            unaffected_agents = previous.accepting_agents if previous.is_open == snapshot.is_open else frozenset()
            self._notify_agents(snapshot.accepting_agents - unaffected_agents)
            if not self._deferred_notification:
                self._deferred_notification = asyncio.get_running_loop().call_later(
                    DEFERRED_NOTIFY_SECONDS, self.notify_all
                )

    def notify_all(self) -> None:
        if self._deferred_notification:
            self._deferred_notification.cancel()
        self._deferred_notification = None
        self._notify_agents(self._change_events.keys())

    def _notify_agents(self, agents: Set[str]) -> None:
        for agent in self._change_events.keys() & agents:
            self._change_events.pop(agent).set()

    async def watch_views(self, agent: str) -> AsyncIterator[pb.View]:
        """Yield the current view, and again at each notification. A slow reader skips to the latest view."""
        while True:
            change_event = self._change_events[agent]
            if self._snapshot:
                yield self._snapshot.build_view(agent)
            await change_event.wait()
