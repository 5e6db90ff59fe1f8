"""Runs the history workers and the HTTP API on threads that never block a gateway's rounds."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from chain.keys import SigningKey
from chain.stores.store import open_store
from fog_gateway.ledger.block_store import BlockCache
from fog_gateway.rounds_driver import RoundDriver
from fog_gateway.settings import SiteHttpSettings
from fog_gateway.site.captures.collector import CaptureCollector
from fog_gateway.site.captures.store import CaptureStore
from fog_gateway.site.fleet.monitor import FleetMonitor
from fog_gateway.site.fleet.summary import build_summary
from fog_gateway.site.health.gateway_observer import GatewayObserver
from fog_gateway.site.health.monitor import HealthMonitor
from fog_gateway.site.history.database import HistoryDatabase, HistoryDatabaseError
from fog_gateway.site.history.provenance import ProvenanceTracer
from fog_gateway.site.history.retention_clock import RetentionClock
from fog_gateway.site.history.round_recorder import RoundRecorder
from fog_gateway.site.ingest.subscriber import SiteSubscriber
from fog_gateway.site.notifications.channel import NotificationChannel
from fog_gateway.site.schemas import Site
from fog_gateway.site.status import GatewayStatus, build_site_summary
from wire.http.token import ensure_token
from wire.service.error_log import RepeatedErrorLog
from wire.service.retry import repeat_until_stopped
from wire.service.workers import Workers

log = logging.getLogger(__name__)

TICK_INTERVAL_SECONDS = 0.25
PRUNE_INTERVAL_SECONDS = 10
_BATCH_PAUSE_SECONDS = 0.02  # between consecutive batches of a long job
_SECONDS_PER_DAY = 24 * 3600


class SiteService:
    def __init__(self, driver: RoundDriver, workers: Workers) -> None:
        self._workers = workers
        settings = self._settings = driver.settings
        self._driver, self._http_settings = driver, settings.http or SiteHttpSettings()
        self._history = HistoryDatabase(settings.state_directory / "history.sqlite")
        self._retention_clock = RetentionClock()
        self._health_monitor = HealthMonitor(
            self._http_settings.silent_seconds, settings.state_directory / "traffic.json"
        )
        self._gateway_status = GatewayStatus(settings.name, get_health=self._health_monitor.get_health)
        site_names = self._site_names = {peer.address: peer.name for peer in driver.members.peers}
        self._revoked_names: frozenset[str] = frozenset()
        site_names[address := SigningKey.from_file(settings.key).address] = settings.name
        self._observer = GatewayObserver(driver, address)
        # A separate cache, so that fetching an old manifest does not compete with fetching the head.
        self._block_cache = BlockCache(open_store(settings.store), driver.peer_sources)
        self._round_recorder = RoundRecorder(
            self._history, site_names, self._block_cache.fetch_block, driver.chain_follower.registry.get_receipt
        )
        tracer = ProvenanceTracer(self._history, self._block_cache.get_local_block)
        self._gateway_status.trace_incident = tracer.trace_incident
        client_id = f"blockhfl-{settings.anchor.contract[2:10]}-{settings.name}"
        self._subscriber = settings.broker and SiteSubscriber(
            settings.broker,
            client_id,
            self._history,
            self._gateway_status,
            self._http_settings.silent_seconds,
            settings.state_directory,
            self._health_monitor,
        )
        self._capture_store = CaptureStore(
            settings.state_directory / "captures.sqlite", int(self._http_settings.keep_packet_megabytes * 1e6)
        )
        self._channels = [
            NotificationChannel(
                channel, settings.name, self._history, settings.state_directory, self._gateway_status.get_health
            )
            for channel in settings.notifications
        ]
        driver.get_site_summary = lambda: build_summary(self._describe_site())

    @contextmanager
    def run_in_background(self) -> Iterator[None]:
        with suppress(HistoryDatabaseError):  # The stored states of the devices are stale.
            self._refresh_status()
        self._update_health()
        with ExitStack() as stack:
            stack.callback(lambda: self._health_monitor.save_traffic(self._history.list_devices()))
            if self._settings.http:
                self._start_http_server(stack)
            if self._subscriber:
                keep_seconds = self._http_settings.keep_days * _SECONDS_PER_DAY
                collector = CaptureCollector(
                    self._capture_store, self._history, self._settings.name, self._subscriber.connection, keep_seconds
                )
                self._start_worker(collector.run_step, _BATCH_PAUSE_SECONDS)
                self._subscriber.connection.connect_in_background()
                stack.callback(self._subscriber.connection.close)
            stack.callback(self._workers.stopping.set)
            self._start_worker(self._refresh_status, TICK_INTERVAL_SECONDS)
            self._start_worker(self._update_health, TICK_INTERVAL_SECONDS)
            self._start_worker(self._observer.probe_peers, self._health_monitor.timeout_seconds / 6)
            self._start_worker(self._record_round, TICK_INTERVAL_SECONDS)
            self._start_worker(self._prune_history, PRUNE_INTERVAL_SECONDS)
            for channel in self._channels:
                self._workers.start("notifications", partial(channel.run, self._workers.stopping))
            yield

    def _describe_site(self) -> Site:
        return build_site_summary(self._history, self._gateway_status, time.time())

    def _start_http_server(self, stack: ExitStack) -> None:
        from fog_gateway.site.captures.routes import create_capture_router
        from fog_gateway.site.fleet.routes import create_fleet_router
        from fog_gateway.site.http.routes import create_app
        from fog_gateway.site.http.server import serve_in_background
        from fog_gateway.site.notifications.routes import create_notification_router

        settings, http = self._settings, self._http_settings
        routers = [
            create_capture_router(self._capture_store, self._history),
            create_fleet_router(FleetMonitor(self._describe_site, lambda: self._driver.peer_clients.values())),
            create_notification_router(self._channels),
        ]
        app = create_app(self._history, ensure_token(settings.token_file), self._gateway_status, routers)
        stack.enter_context(serve_in_background(app, http, (settings.tls.certificate, settings.tls.key)))
        scheme = "https" if http.uses_tls else "http"
        log.info("The dashboard is at %s://%s, and its token in %s.", scheme, http.listen, settings.token_file)

    def _update_health(self) -> None:
        subscriber = self._subscriber
        subscribed_since = subscriber.subscribed_since if subscriber else None
        observation = self._observer.observe_gateway(
            str(self._settings.broker) if subscriber and subscribed_since is None else None,
            subscriber.history_error if subscriber else None,
            has_head=bool(self._gateway_status.classes),
        )
        self._health_monitor.update_health(
            observation, self._history.list_devices(), subscribed_since, time.monotonic()
        )

    def _refresh_status(self) -> None:
        if parent_state := self._driver.parent_state:
            schema = parent_state.model.schema
            self._gateway_status.normal_classes, self._gateway_status.classes = schema.normal, schema.classes
        members = self._driver.members
        self._site_names.update((peer.address, peer.name) for peer in members.peers)
        if self._subscriber:
            for name in members.revoked - self._revoked_names:
                self._subscriber.remove_revoked_device(name)
            self._revoked_names = members.revoked
            self._subscriber.check_device_timeouts()

    def _record_round(self) -> bool:
        self._block_cache.head_blocks = self._driver.chain_follower.block_cache.head_blocks
        return self._round_recorder.record_missing_round(self._driver.chain_follower.journal)

    def _prune_history(self) -> bool:
        retention_time = self._retention_clock.record_time(time.monotonic(), time.time())
        return self._history.prune_expired(
            retention_time - self._http_settings.keep_days * _SECONDS_PER_DAY, self._http_settings.keep_incidents
        )

    def _start_worker(self, step: Callable[[], bool | None], interval: float) -> None:
        """Call `step` on a worker thread every `interval` seconds, or sooner while it returns True."""
        error_log = RepeatedErrorLog("The history database is available again.", (HistoryDatabaseError,))
        stopping = self._workers.stopping

        def run_step() -> float | None:
            return _BATCH_PAUSE_SECONDS if step() else None

        self._workers.start(
            "history", lambda: repeat_until_stopped(run_step, stopping, interval, error_log, initial_delay=interval)
        )
