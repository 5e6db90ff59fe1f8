"""Runs a gateway: the gRPC server, the round driver and the site service."""

import asyncio
import contextlib
import resource

import grpc

from chain.registry import is_local_registry
from fog_gateway.membership.members import GatewayMembers
from fog_gateway.rounds_driver import RoundDriver
from fog_gateway.rpc.authorization import MAX_CALLS_PER_CONNECTION
from fog_gateway.rpc.servicer import StreamingServicer
from fog_gateway.settings import GatewaySettings
from wire.errors import WireError
from wire.messages import events
from wire.rpc.client import MAX_MESSAGE_BYTES, NO_COMPRESSION_OPTIONS, PING_INTERVAL_MS
from wire.service import shutdown
from wire.service.workers import Workers
from wire.tls import load_server_credentials


async def _serve_gateway(settings: GatewaySettings) -> None:
    signed_directory = None
    if settings.directory:  # These imports are slow, and needed only in a fleet.
        from fog_gateway.membership.directory_backup import repair_member_directory
        from fog_gateway.membership.directory_sync import DirectorySync

        signed_directory = repair_member_directory(settings)
    driver = RoundDriver(settings, GatewayMembers.from_settings(settings, signed_directory))
    directory_sync = DirectorySync(driver) if settings.directory else None
    options = {
        **NO_COMPRESSION_OPTIONS,
        # BDP probing enlarges the flow-control window, and so the unread data that a caller may send.
        "grpc.http2.bdp_probe": 0,
        # gRPC would otherwise silently share a port that is in use.
        "grpc.so_reuseport": 0,
        "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
        "grpc.max_concurrent_streams": MAX_CALLS_PER_CONNECTION,
        "grpc.keepalive_time_ms": 3 * PING_INTERVAL_MS,
        "grpc.http2.min_ping_interval_without_data_ms": PING_INTERVAL_MS // 2,
    }
    server = grpc.aio.server(
        handlers=[StreamingServicer(driver, directory_sync).build_handler()], options=list(options.items())
    )
    try:
        server.add_secure_port(settings.listen, load_server_credentials(settings.tls))
    except RuntimeError:
        raise WireError(
            f"Cannot listen on {settings.listen}: the port is taken, or the address is not this machine's. "
            "Stop what uses it, or change `listen`."
        ) from None
    await server.start()
    workers = Workers("gateway")
    async with contextlib.AsyncExitStack() as stack:
        # The exit is deferred until `stack` is closed, but not during the site's slow imports.
        deferral = stack.enter_context(contextlib.ExitStack())
        stack.push_async_callback(server.stop, None)
        stack.enter_context(workers)
        stack.enter_context(_start_site_service(driver, workers))
        deferral.enter_context(shutdown.on_request(workers.stopping.set))
        events.emit_event(events.ListeningEvent(node=settings.name))
        tasks = asyncio.gather(driver.run(), *([directory_sync.run()] if directory_sync else []))
        tasks.add_done_callback(lambda _: workers.stopping.set())
        await asyncio.to_thread(workers.stopping.wait)
        tasks.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await tasks
    shutdown.block_if_requested()  # Closing the event loop would make gRPC print a traceback for each open call.


def _start_site_service(driver: RoundDriver, workers: Workers) -> contextlib.AbstractContextManager[None]:
    if not (driver.settings.http or driver.settings.broker):
        return contextlib.nullcontext()
    from fog_gateway.site.service import SiteService  # Slow import, not needed for rounds.

    return SiteService(driver, workers).run_in_background()


def run_gateway(settings: GatewaySettings) -> None:
    """Run until shutdown is requested. Raises WorkerError if a worker thread fails."""
    if not is_local_registry(settings.chain):
        import web3  # noqa: F401 (imported at startup, so that the first commit does not wait for it)
    # Each agent holds a connection, and systemd's default soft limit is 1,024 file descriptors.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    asyncio.run(_serve_gateway(settings))
