"""Authorization and concurrency limits for a gateway's callers."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple, NoReturn

import grpc

from fog_gateway.membership.members import GatewayMembers
from wire.protocol import MAX_REASON_CHARACTERS, METADATA_KEY, describe_version_mismatch
from wire.tls import OWNER_IDENTITY, NodeIdentity

RpcContext = grpc.aio.ServicerContext[bytes, bytes]

MAX_CALLS_PER_CONNECTION = 16
# The calls of a dead connection stay open until a keepalive ping times out.
MAX_CALLS_PER_CALLER = 2 * MAX_CALLS_PER_CONNECTION
MESSAGE_SLOTS_PER_AGENT, MESSAGE_SLOTS_PER_PEER = 1, 2  # calls whose messages are in memory


class AccessRule(NamedTuple):
    description: str
    is_allowed: Callable[[GatewayMembers, NodeIdentity], bool]


ALLOW_AGENTS = AccessRule("agents", GatewayMembers.has_agent)
ALLOW_PEERS = AccessRule("peers", lambda members, caller: caller in members.peers_by_identity)
ALLOW_PEERS_AND_OWNER = AccessRule(
    "peers, who alone may fetch more than recent models",
    lambda members, caller: caller == OWNER_IDENTITY or ALLOW_PEERS.is_allowed(members, caller),
)
ALLOW_MEMBERS = AccessRule(
    "peers or agents",
    lambda members, caller: members.has_agent(caller) or ALLOW_PEERS_AND_OWNER.is_allowed(members, caller),
)
# A new gateway is not a peer until it has delivered the member directory that lists it.
ALLOW_GATEWAYS_AND_OWNER = AccessRule(
    "fleet's gateways", lambda _, caller: caller == OWNER_IDENTITY or caller.role == "gateway"
)


class CallAuthorizer:
    def __init__(self, get_members: Callable[[], GatewayMembers]) -> None:
        self._get_members = get_members
        self._call_counts: Counter[NodeIdentity] = Counter()
        self._message_slots: dict[NodeIdentity, asyncio.Semaphore] = {}

    async def check_access(self, context: RpcContext, caller: NodeIdentity, rule: AccessRule) -> None:
        members = self._get_members()
        if caller.name in members.revoked:
            await abort_call(context, grpc.StatusCode.PERMISSION_DENIED, f"the owner has revoked {caller.name}")
        if not rule.is_allowed(members, caller):
            reason = f"the caller is not among this gateway's {rule.description}"
            await abort_call(context, grpc.StatusCode.PERMISSION_DENIED, reason)

    @contextlib.asynccontextmanager
    async def authorize_call(self, context: RpcContext, rule: AccessRule) -> AsyncIterator[NodeIdentity]:
        caller = _get_caller_identity(context)
        await self.check_access(context, caller, rule)
        if mismatch := describe_version_mismatch(caller.name, _get_protocol_version(context)):
            await abort_call(context, grpc.StatusCode.FAILED_PRECONDITION, mismatch)
        if self._call_counts[caller] >= MAX_CALLS_PER_CALLER:
            reason = f"the caller already has {MAX_CALLS_PER_CALLER} calls in progress"
            await abort_call(context, grpc.StatusCode.RESOURCE_EXHAUSTED, reason)
        self._call_counts[caller] += 1
        try:
            yield caller
        finally:
            self._call_counts[caller] -= 1

    @contextlib.asynccontextmanager
    async def acquire_message_slot(self, context: RpcContext, rule: AccessRule) -> AsyncIterator[NodeIdentity]:
        """Authorize the call, and wait for one of the caller's slots for a message in memory."""
        async with self.authorize_call(context, rule) as caller:
            message_slots = asyncio.Semaphore(
                MESSAGE_SLOTS_PER_AGENT if caller.role == "agent" else MESSAGE_SLOTS_PER_PEER
            )
            async with self._message_slots.setdefault(caller, message_slots):
                await self.check_access(context, caller, rule)  # It may have been revoked while it waited.
                yield caller


async def abort_call(context: RpcContext, code: grpc.StatusCode, reason: object) -> NoReturn:
    await context.abort(code, str(reason)[:MAX_REASON_CHARACTERS])


def _get_caller_identity(context: RpcContext) -> NodeIdentity:
    """Use only the DNS name, because a site authority's name constraints apply only to DNS names."""
    dns_names = list(context.auth_context().get("peer_dns", ()))
    return (len(dns_names) == 1 and NodeIdentity.from_dns_name(dns_names[0].decode())) or NodeIdentity("", "", "")


def _get_protocol_version(context: RpcContext) -> int | None:
    version_text = dict(context.invocation_metadata() or ()).get(METADATA_KEY, "")
    return int(version_text) if len(version_text) < 10 and version_text.isdigit() else None
