"""Synchronizes a gateway's member directory with the owner, its peers and the file in its kit."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor

from chain.records.roster import MAX_GATEWAYS
from fog_gateway.membership.certificate_authority import CertificateAuthority
from fog_gateway.membership.directory import SignedDirectory
from fog_gateway.membership.directory_backup import get_backup_path
from fog_gateway.membership.members import GatewayMembers
from fog_gateway.membership.reconciler import SiteReconciler
from fog_gateway.rounds_driver import RoundDriver
from wire.errors import WireError
from wire.rpc import gateway_pb2 as pb
from wire.rpc.client import GatewayClient
from wire.service.error_log import RepeatedErrorLog
from wire.service.retry import repeat_until_cancelled
from wire.storage.atomic_file import write_atomically
from wire.storage.damage import set_aside_file

log = logging.getLogger(__name__)

RECONCILE_INTERVAL_SECONDS = 2
GOSSIP_INTERVAL_SECONDS = 10


class DirectorySync:
    def __init__(self, driver: RoundDriver) -> None:
        settings = driver.settings
        signed_directory = driver.members.signed_directory
        assert signed_directory and settings.directory
        self._driver, self._current, self._path = driver, signed_directory, settings.directory
        self._is_stored = True
        self._authorities_pem = settings.tls.authority.read_bytes()
        self._reconciler = settings.site_authority and SiteReconciler(
            settings, CertificateAuthority.from_file(settings.site_authority)
        )
        self._update_lock = asyncio.Lock()
        self._wakeups: list[asyncio.Event] = []  # one per loop; set when the directory changes
        self._gossip_executor = ThreadPoolExecutor(MAX_GATEWAYS, "gossip")
        self._gossip_tasks: dict[GatewayClient, asyncio.Task[None]] = {}

    async def run(self) -> None:
        file_error_log = RepeatedErrorLog("The directory file is synchronized again.", (WireError, OSError))
        await asyncio.gather(
            self._run_loop(self._sync_file, RECONCILE_INTERVAL_SECONDS, file_error_log),
            self._run_loop(self._reconcile_site, RECONCILE_INTERVAL_SECONDS, self._driver.rights_error_log),
            self._run_loop(self._start_gossip, GOSSIP_INTERVAL_SECONDS, RepeatedErrorLog("", (WireError, OSError))),
        )

    async def exchange_directory(self, remote_listing: pb.Listing) -> pb.Listing:
        if remote_listing.data:
            await self._apply_directory(remote_listing.data)
        serial = self._current.member_directory.serial
        must_send = serial > remote_listing.serial or (
            remote_listing.data and remote_listing.data != self._current.data
        )
        return pb.Listing(serial=serial, data=self._current.data if must_send else b"")

    async def _apply_directory(self, data: bytes) -> None:
        """Apply the signed directory `data` if it is newer, then persist it.

        It takes effect even if the write fails; every call then raises OSError until a write succeeds.
        """
        async with self._update_lock:
            candidate = await asyncio.to_thread(SignedDirectory.verify_and_decode, data, self._authorities_pem)
            if candidate.is_successor_of(self._current):
                self._current, self._is_stored = candidate, False
                for wakeup in self._wakeups:
                    wakeup.set()
                await self._driver.set_members(GatewayMembers.from_settings(self._driver.settings, candidate))
                log.info("The gateway has directory %d.", candidate.member_directory.serial)
            if not self._is_stored:
                await self._write_file()

    async def _write_file(self) -> None:
        # The copy is written first, so that restoring it never undoes a revocation that was acknowledged.
        for path in (get_backup_path(self._driver.settings), self._path):
            await asyncio.to_thread(write_atomically, path, self._current.data, 0o600)
        self._is_stored = True

    async def _sync_file(self) -> None:
        """Apply the file if it is newer, otherwise overwrite it, so that a restart cannot undo a revocation."""
        with contextlib.suppress(FileNotFoundError):
            if (file_data := self._path.read_bytes()) == self._current.data:
                return
            try:
                await self._apply_directory(file_data)
            except WireError as error:
                log.warning("%s is invalid and will be restored: %s.", self._path, error)
                set_aside_file(self._path, error)
        async with self._update_lock:
            await self._write_file()

    async def _reconcile_site(self) -> None:
        if self._reconciler:
            await asyncio.to_thread(self._reconciler.reconcile_site, self._current.member_directory)

    async def _start_gossip(self) -> None:
        """Start one exchange task per peer, so that an unresponsive peer blocks no other."""
        self._gossip_tasks = {peer: task for peer, task in self._gossip_tasks.items() if not task.done()}
        for peer in self._driver.peer_clients.values():
            if peer not in self._gossip_tasks:
                self._gossip_tasks[peer] = asyncio.create_task(self._sync_with_peer(peer))

    async def _sync_with_peer(self, peer: GatewayClient) -> None:
        # RoundDriver already logs an unreachable peer, and `_sync_file` logs a failed write.
        with contextlib.suppress(WireError, OSError):
            peer_listing = await self._call_peer(peer, b"")
            if peer_listing.data:
                await self._apply_directory(peer_listing.data)
            elif peer_listing.serial < self._current.member_directory.serial:
                await self._call_peer(peer, self._current.data)

    async def _call_peer(self, peer: GatewayClient, data: bytes) -> pb.Listing:
        future = self._gossip_executor.submit(
            peer.exchange_member_directory, self._current.member_directory.serial, data
        )
        return await asyncio.wrap_future(future)

    async def _run_loop(
        self, step: Callable[[], Awaitable[None]], interval: float, error_log: RepeatedErrorLog
    ) -> None:
        self._wakeups.append(wakeup := asyncio.Event())
        await repeat_until_cancelled(step, wakeup, interval, error_log)
