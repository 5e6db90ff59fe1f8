"""The gateway's gRPC methods.

gRPC reads a complete unary request before it runs the handler. Every method is therefore served as a stream, which is
identical on the wire: a request is read only after its caller is authorized and has a message slot.

A rejected or cancelled call leaves its frames in a reference cycle until garbage collection, so no local variable of
a handler may reference a message.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import grpc
from google.protobuf.message import DecodeError, Message

from chain.errors import ChainError, RejectedError
from fog_gateway.rounds import messages
from fog_gateway.rounds.effects import Effect
from fog_gateway.rounds.state_machine import RoundStateMachine
from fog_gateway.rounds_driver import RoundDriver
from fog_gateway.rpc.authorization import (
    ALLOW_AGENTS,
    ALLOW_GATEWAYS_AND_OWNER,
    ALLOW_MEMBERS,
    ALLOW_PEERS,
    ALLOW_PEERS_AND_OWNER,
    CallAuthorizer,
    RpcContext,
    abort_call,
)
from models.errors import DataError
from wire.errors import WireError
from wire.protocol import MAX_CONTENT_BYTES, MAX_REASON_CHARACTERS
from wire.rpc import gateway_pb2 as pb
from wire.rpc.client import CALL_TIMEOUT_SECONDS

if TYPE_CHECKING:
    from fog_gateway.membership.directory_sync import DirectorySync


class StreamingServicer:
    def __init__(self, driver: RoundDriver, directory_sync: DirectorySync | None) -> None:
        self._driver, self._directory_sync = driver, directory_sync
        self._authorizer = CallAuthorizer(lambda: driver.members)

    def build_handler(self) -> grpc.GenericRpcHandler:
        service = pb.DESCRIPTOR.services_by_name["Gateway"]
        handlers: dict[str, Callable[..., Any]] = {
            "Watch": self.watch_views,
            "Submit": self.submit_update,
            "Deliver": self.deliver_message,
            "Fetch": self.fetch_block,
            "Hello": self.get_time,
            "Exchange": self.exchange_directory,
            "Summarize": self.summarize_site,
        }
        methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            name: (
                # A returned response is sent with the status. A large one is written within the message slot.
                grpc.stream_unary_rpc_method_handler
                if method.output_type == pb.Received.DESCRIPTOR
                else grpc.stream_stream_rpc_method_handler
            )(handlers[name])
            for name, method in service.methods_by_name.items()
        }
        return grpc.method_handlers_generic_handler(service.full_name, methods)

    async def watch_views(self, _: object, context: RpcContext) -> None:
        async with self._authorizer.authorize_call(context, ALLOW_AGENTS) as agent:
            last_view = b""
            async for view in self._driver.view_publisher.watch_views(agent.name):
                await self._authorizer.check_access(context, agent, ALLOW_AGENTS)
                if (data := view.SerializeToString()) != last_view:
                    await context.write(last_view := data)

    async def submit_update(self, _: object, context: RpcContext) -> bytes:
        async with self._authorizer.acquire_message_slot(context, ALLOW_AGENTS) as agent:

            def handle_update(update: pb.Update, machine: RoundStateMachine, now: float) -> list[Effect]:
                return machine.handle_update(agent.name, update.round, update.parent, update.data, now)

            return await self._apply_request(context, pb.Update, handle_update)

    async def deliver_message(self, _: object, context: RpcContext) -> bytes:
        async with self._authorizer.acquire_message_slot(context, ALLOW_PEERS) as peer:
            sender = self._driver.members.peers_by_identity[peer].address

            def handle_message(content: pb.Content, machine: RoundStateMachine, now: float) -> list[Effect]:
                return machine.handle_message(sender, messages.decode_message(content.data), now)

            return await self._apply_request(context, pb.Content, handle_message)

    async def fetch_block(self, _: object, context: RpcContext) -> None:
        async with self._authorizer.acquire_message_slot(context, ALLOW_MEMBERS) as caller:
            cid = (await _read_request(context, pb.FetchRequest)).cid[:MAX_REASON_CHARACTERS]
            # Devices may not fetch the validation set or other sites' inputs.
            if cid not in self._driver.recent_model_cids:
                await self._authorizer.check_access(context, caller, ALLOW_PEERS_AND_OWNER)
            try:
                await context.write(pb.Content(data=await self._read_block(cid)).SerializeToString())
            except ChainError as error:
                await abort_call(context, grpc.StatusCode.NOT_FOUND, error)

    async def _read_block(self, cid: str) -> bytes:
        block_cache = self._driver.chain_follower.block_cache
        # Every agent requests the head's model, which needs neither a thread nor a second hash.
        return block_cache.head_blocks.get(cid) or await _await_to_completion(
            asyncio.to_thread(block_cache.get_local_block, cid, MAX_CONTENT_BYTES)
        )

    async def get_time(self, _: object, context: RpcContext) -> None:
        async with self._authorizer.authorize_call(context, ALLOW_MEMBERS):
            await context.write(pb.Greeting(time=time.time()).SerializeToString())

    async def exchange_directory(self, _: object, context: RpcContext) -> None:
        async with self._authorizer.acquire_message_slot(context, ALLOW_GATEWAYS_AND_OWNER):
            if self._directory_sync is None:
                await abort_call(context, grpc.StatusCode.FAILED_PRECONDITION, "its settings name no `directory`")
            try:
                response = await _await_to_completion(
                    self._directory_sync.exchange_directory(await _read_request(context, pb.Listing))
                )
            except (WireError, OSError) as error:
                await abort_call(context, grpc.StatusCode.INVALID_ARGUMENT, error)
            await context.write(response.SerializeToString())

    async def summarize_site(self, _: object, context: RpcContext) -> None:
        async with self._authorizer.authorize_call(context, ALLOW_PEERS):
            summary = pb.SiteSummary()
            if self._driver.settings.share_summary:
                try:
                    summary = await _await_to_completion(asyncio.to_thread(self._driver.get_site_summary))
                except WireError:  # The history is unreadable. The error names a path, so it is not sent.
                    summary.detection = pb.SiteSummary.FAILED
            if parent_state := self._driver.parent_state:
                summary.round = parent_state.manifest.round
            await context.write(summary.SerializeToString())

    async def _apply_request[Request: Message](
        self,
        context: RpcContext,
        request_type: type[Request],
        handle_request: Callable[[Request, RoundStateMachine, float], list[Effect]],
    ) -> bytes:
        requests, errors = [await _read_request(context, request_type)], []

        def apply_request(machine: RoundStateMachine, now: float) -> list[Effect]:
            try:
                return handle_request(requests.pop(), machine, now)
            except (RejectedError, DataError) as error:
                errors.append(str(error)[:MAX_REASON_CHARACTERS])
                return []

        await _await_to_completion(self._driver.apply_transition(apply_request))
        if errors:
            await abort_call(context, grpc.StatusCode.INVALID_ARGUMENT, errors[0])
        return pb.Received().SerializeToString()


async def _await_to_completion[Result](awaitable: Awaitable[Result]) -> Result:
    """Defer cancellation until `awaitable` completes.

    A caller that disconnects must keep its message slot, or it could queue unbounded work.
    """
    task = asyncio.ensure_future(awaitable)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.gather(task, return_exceptions=True)
        raise
    finally:
        del task, awaitable


async def _read_request[Request: Message](context: RpcContext, request_type: type[Request]) -> Request:
    try:
        async with asyncio.timeout(CALL_TIMEOUT_SECONDS):
            return request_type.FromString(await context.read())
    except TimeoutError, DecodeError, TypeError:  # TypeError: the call ended without a request.
        await abort_call(context, grpc.StatusCode.INVALID_ARGUMENT, "the request is malformed or too slow")
