"""A running federation on loopback, which prints its rounds, model swaps and alerts, and serves its dashboards."""

import contextlib
import math
import queue
import secrets
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path

import msgspec
from rich.console import Console

from chain.records.manifest import MAX_MANIFEST_BYTES, Manifest
from fog_gateway.rounds.timing import RoundTiming
from fog_gateway.settings import SiteHttpSettings
from tools.embedded.ports import LOOPBACK_HOST, reserve_port
from tools.experiments.runner import format_round_summary
from tools.federation.bootstrap import Federation
from tools.federation.multiprocess import check_services, launch_nodes
from tools.processes.supervisor import NodeExitError, ProcessSupervisor
from wire.http.token import TOKEN_FILE_NAME
from wire.messages import events
from wire.messages.alerts import Alert, format_host_count
from wire.mqtt import topics
from wire.mqtt.connection import MqttConnection
from wire.service import shutdown
from wire.settings.sections import BrokerSettings
from wire.storage.atomic_file import write_atomically

TICK_INTERVAL_SECONDS = 0.2
RESTART_DELAY_SECONDS = 15  # for which a stopped node shows as offline
_SERVICE_CHECK_INTERVAL_SECONDS = 2
_MAX_RECENT_ALERTS = 1000

stdout_console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


class SessionExpiredError(Exception):
    """The session has reached its `end_time`."""


class DemoSession:
    def __init__(
        self,
        federation: Federation,
        broker: BrokerSettings,
        timing: RoundTiming,
        output_directory: Path,
        stack: ExitStack,
        http_settings: Mapping[str, SiteHttpSettings] | None = None,
        use_forkserver: bool = False,
    ) -> None:
        self.federation, self.broker = federation, broker
        self.alerts: deque[Alert] = deque(maxlen=_MAX_RECENT_ALERTS)
        self.incident_count = self.stop_count = 0
        self.installed_rounds: dict[str, int] = {}  # by agent name
        self.listening_nodes: set[str] = set()
        self.tick_callbacks: list[Callable[[], None]] = []
        self.end_time = math.inf
        self._restart_times: dict[str, float] = {}  # of the nodes that the user has stopped, by name
        self._next_tick_time = self._next_check_time = 0.0
        self._alert_payloads: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._alerts_file = stack.enter_context((output_directory / "alerts.jsonl").open("ab", buffering=0))
        subscriptions = [topics.format_alerts_topic(site, "+") for site in federation.experiment.sites]
        self.connection = stack.enter_context(
            MqttConnection(
                broker,
                f"blockhfl-demo-{secrets.token_hex(4)}",
                subscriptions,
                lambda _, payload: self._alert_payloads.put(payload),
            )
        )
        self.supervisor: ProcessSupervisor = stack.enter_context(
            launch_nodes(federation, output_directory / "logs", timing, broker, http_settings, use_forkserver)
        )

    def run_until(self, condition: Callable[[], object], timeout_seconds: float = math.inf) -> bool:
        """Handle events until `condition` is true, and return False if `timeout_seconds` elapse first.

        Raises SessionExpiredError at `end_time`, and RunError if a node fails. A node that a signal has stopped
        is restarted after RESTART_DELAY_SECONDS.
        """
        deadline = time.monotonic() + timeout_seconds
        while not condition():
            shutdown.block_if_requested()
            now = time.monotonic()
            if now >= self.end_time:
                raise SessionExpiredError
            if now >= deadline:
                return False
            self._poll_nodes(now)
            while not self._alert_payloads.empty():
                self._handle_alert(self._alert_payloads.get())
            if now >= self._next_tick_time:
                self._next_tick_time = now + TICK_INTERVAL_SECONDS
                for callback in self.tick_callbacks:
                    callback()
            if now >= self._next_check_time:
                self._next_check_time = now + _SERVICE_CHECK_INTERVAL_SECONDS
                check_services(self.federation)
        return True

    def run_for(self, seconds: float) -> None:
        self.run_until(lambda: False, seconds)

    def is_round_installed(self, round: int) -> bool:
        shards = self.federation.experiment.shards
        return all(
            self.installed_rounds.get(shard.agent, -1) >= round and shard.agent in self.listening_nodes
            for shard in shards
        )

    def _poll_nodes(self, now: float) -> None:
        try:
            self._handle_event(self.supervisor.poll_event(TICK_INTERVAL_SECONDS / 4))
        except NodeExitError as error:
            if error.status > 0:
                raise
            self.stop_count += 1
            self.listening_nodes.discard(error.name)
            self._restart_times[error.name] = now + RESTART_DELAY_SECONDS
            message = f"  stop   {error.name} is offline; the demo starts it again in {RESTART_DELAY_SECONDS} s"
            stdout_console.print(message, style="yellow")
        for name in [name for name, restart_time in self._restart_times.items() if restart_time <= now]:
            del self._restart_times[name]
            self.supervisor.restart_process(name)
            stdout_console.print(f"  start  {name} is starting again", style="yellow")

    def _handle_event(self, event: events.ServiceEvent | None) -> None:
        match event:
            case events.ListeningEvent():
                self.listening_nodes.add(event.node)
            case events.CommittedEvent():
                head = self.federation.registry.get_certificate(event.round).head
                manifest = Manifest.from_bytes(self.federation.store.get_block(head.manifest, MAX_MANIFEST_BYTES))
                stdout_console.print(format_round_summary(self.federation, manifest, event), style="bold")
            case events.InstalledEvent():
                self.installed_rounds[event.node] = event.round
                stdout_console.print(f"  swap   {event.node} verified round {event.round}, {event.cid}", style="green")

    def _handle_alert(self, payload: bytes) -> None:
        # Other clients can publish arbitrary payloads on an external broker.
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
            alert = msgspec.json.decode(payload, type=Alert)
            self._alerts_file.write(payload + b"\n")
            self.alerts.append(alert)
            details = alert.blockhfl
            self.incident_count += details.state == "new"
            if details.state == "new" or not details.top_sources:
                source = alert.src_ip or format_host_count(details.source_count or 0, "source")
                target = alert.dest_ip or format_host_count(details.destination_count or 0, "host")
                if details.impersonated and not alert.src_ip:
                    source = f"a host that poses as {details.impersonated[0]}"
                hosts = f" from {source} to {target}" if details.top_sources else f", {details.count:,} rows"
                stdout_console.print(
                    f"  alert  {details.site}, {alert.host}: {details.attack}{hosts}; round {details.round} model, "
                    f"{details.confidence:.0%} sure, on {', '.join(item.name for item in details.top_features)}",
                    style="red",
                )


class DemoDashboards:
    """Each site's dashboard settings, with a new token. The loopback ports stay reserved until `stack` closes."""

    def __init__(self, federation: Federation, stack: ExitStack) -> None:
        self._token = secrets.token_urlsafe()
        token_path = federation.directory / TOKEN_FILE_NAME
        write_atomically(token_path, self._token.encode(), 0o600)
        self.http_settings = {
            site: SiteHttpSettings(listen=f"{LOOPBACK_HOST}:{stack.enter_context(reserve_port())}", token=token_path)
            for site in federation.experiment.sites
        }

    def print_urls(self, session: DemoSession) -> None:
        """Wait until every gateway listens, then print its dashboard's URL."""
        session.run_until(lambda: session.listening_nodes.issuperset(self.http_settings))
        for site, settings in self.http_settings.items():
            stdout_console.print(f"Dashboard of {site}: http://{settings.listen}/#token={self._token}", style="bold")
