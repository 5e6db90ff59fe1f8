"""Runs a site's gateway, agent, sensor and broker on the threads of one process, which loads each library once."""

import logging
import math
import os
import queue
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO

from edge_agent.sensor.service import SensorService
from edge_agent.service import AgentService
from fog_gateway.service import run_gateway
from models.errors import DataError
from tools.embedded.broker import serve_broker
from tools.embedded.ports import LOOPBACK_HOST, reserve_port
from tools.fleet.addresses import HostPort
from tools.site import membership, memory, output
from tools.site.credentials import RENEWAL_INTERVAL_SECONDS, SiteCredentials
from tools.site.read_captures import ReadCaptureLog, compute_fingerprint
from tools.site.settings_files import AGENT_NAME, SENSOR_NAME, SiteSettings, SiteWiring, merge_settings
from tools.site.standalone import open_standalone_federation
from tools.site.state_directory import StateDirectory
from wire.errors import BlockHflError, WireError
from wire.http.token import ensure_token
from wire.messages import events
from wire.mqtt import topics
from wire.mqtt.connection import MqttConnection
from wire.service import shutdown
from wire.service.error_log import RepeatedErrorLog
from wire.service.retry import repeat_until_stopped

log = logging.getLogger(__name__)

# From a shutdown request until the agent, and then the gateway, stops even if the service before it has not.
AGENT_STOP_DELAY_SECONDS, GATEWAY_STOP_DELAY_SECONDS = 1.5, 2.5


@dataclass(frozen=True)
class CaptureInput:
    stream: BinaryIO
    name: str
    should_reread: bool = False


class SiteProcess:
    """`source` is an interface's name or a capture. The caller holds the lock of `state`."""

    def __init__(self, state: StateDirectory, source: str | CaptureInput, http_listen: str) -> None:
        self._state, self._source, self._http_listen = state, source, http_listen
        self._errors: queue.SimpleQueue[Exception] = queue.SimpleQueue()
        self._agent: Future[AgentService] = Future()

    def run(self) -> None:
        """Run until the process exits. An error in one service is logged, and stops the others with status 1."""
        stack = ExitStack()  # Never closed: the broker must outlive the services, which stop with the process.
        settings = self._provision_site(stack)
        event_log = output.SiteEventLog((settings.gateway.name, AGENT_NAME, SENSOR_NAME))
        events.set_event_handler(event_log.handle_event)
        self._subscribe_to_alerts(settings)
        sensor_stopped, agent_stopped = threading.Event(), threading.Event()

        def run_gateway_service() -> None:
            with shutdown.stop_after(agent_stopped, GATEWAY_STOP_DELAY_SECONDS):
                run_gateway(settings.gateway)

        def run_agent_service() -> None:
            self._agent.set_result(agent := AgentService(settings.agent))
            event_log.is_listening[settings.gateway.name].wait()
            with shutdown.stop_after(sensor_stopped, AGENT_STOP_DELAY_SECONDS):
                agent.run()
            logging.disable(logging.WARNING)  # Its abandoned threads would report the stop of the gateway.

        self._start_thread("gateway", run_gateway_service)
        self._start_thread("agent", run_agent_service, agent_stopped)
        self._start_thread("sensor", partial(self._run_sensor, settings, event_log), sensor_stopped)
        error = self._errors.get()
        shutdown.block_if_requested()
        is_expected = isinstance(error, BlockHflError | DataError | OSError)
        log.error("The site stops. %s", error, exc_info=None if is_expected else error)
        shutdown.set_failed()
        shutdown.request_exit()
        threading.Event().wait()

    def _provision_site(self, stack: ExitStack) -> SiteSettings:
        state = self._state
        if state.kit_path.exists():
            federation = membership.load_kit_settings(state.kit_path)
            log.info("This site is the fleet's %s. Its state is in %s.", federation.name, state.path)
        else:
            listen = f"{LOOPBACK_HOST}:{stack.enter_context(reserve_port())}"
            federation = open_standalone_federation(state.standalone_path, listen)
            log.info("The site's state is in %s.", state.path)
        credentials = SiteCredentials(federation, AGENT_NAME)
        credentials.renew_certificates()
        interface = self._source if isinstance(self._source, str) else None
        broker = stack.enter_context(serve_broker())
        wiring = SiteWiring(federation, credentials.agent_tls, broker, self._http_listen, interface)
        settings = merge_settings(state, wiring, os.environ)
        membership.adopt_anchor(state, federation.anchor)
        error_log = RepeatedErrorLog("The certificates are current again.", (OSError, WireError))
        self._start_periodic_thread("certificates", credentials.renew_certificates, RENEWAL_INTERVAL_SECONDS, error_log)
        return settings

    def _subscribe_to_alerts(self, settings: SiteSettings) -> None:
        subscriptions = [topics.format_alerts_topic(settings.gateway.name, AGENT_NAME)]
        client_id = f"blockhfl-console-{secrets.token_hex(8)}"
        # At QoS 0, the broker keeps nothing for a terminal that is not being read.
        MqttConnection(
            settings.sensor.broker, client_id, subscriptions, output.print_new_incident, get_qos=lambda _: 0
        ).connect_blocking()

    def _start_thread(self, name: str, target: Callable[[], object], stopped: threading.Event | None = None) -> None:
        def run_target() -> None:
            try:
                target()
            except Exception as error:
                self._errors.put(error)
            finally:
                if stopped:
                    stopped.set()

        threading.Thread(target=run_target, name=name, daemon=True).start()

    def _start_periodic_thread(
        self, name: str, job: Callable[[], None], interval: float, error_log: RepeatedErrorLog | None = None
    ) -> None:
        self._start_thread(name, lambda: repeat_until_stopped(job, threading.Event(), interval, error_log))

    def _run_sensor(self, settings: SiteSettings, event_log: output.SiteEventLog) -> None:
        source, stop_requested = self._source, threading.Event()
        is_live = isinstance(source, str)
        sensor = SensorService(settings.sensor, None if is_live else math.inf, expects_agent=True)
        sensor.load_kernels()
        event_log.is_listening[AGENT_NAME].wait()
        self._start_periodic_thread("memory", memory.release_free_memory, memory.RELEASE_INTERVAL_SECONDS)

        def announce_and_read() -> None:
            """The link follows the sensor's start, so that no packet that is sent after it is missed."""
            event_log.is_listening[SENSOR_NAME].wait()
            assert settings.gateway.http
            output.print_dashboard_link(settings.gateway.http, ensure_token(settings.gateway.token_file))
            if isinstance(source, str):
                log.info("Capturing on %s.", source)
            else:
                self._read_capture(sensor, source)

        self._start_thread("reader", announce_and_read)
        with sensor.serve_health():
            if isinstance(source, str):
                sensor.capture_interface(source, _list_listening_ports(settings))
                return
            # The sensor stays connected after the capture ends, to serve its packets.
            with shutdown.on_request(stop_requested.set), sensor.connect_publisher():
                stop_requested.wait()

    def _read_capture(self, sensor: SensorService, capture: CaptureInput) -> None:
        capture_log, fingerprint = ReadCaptureLog(self._state.read_captures_path), compute_fingerprint(capture.stream)
        if fingerprint in capture_log and not capture.should_reread:
            log.info("This site has read %s before, and has its incidents. --reread reads it again.", capture.name)
            self._end_input(sensor)
            return
        start_time = time.monotonic()
        try:
            sensor.publish_capture(capture.stream, capture.name)
        except DataError as error:
            if not sensor.packet_count:
                raise
            log.error("%s", error)
        shutdown.block_if_requested()
        self._end_input(sensor)
        if fingerprint:
            capture_log.add_fingerprint(fingerprint)
        message = "Read %s packets of %s in %.1f s. The dashboard stays up until Ctrl-C."
        log.info(message, f"{sensor.packet_count:,}", capture.name, time.monotonic() - start_time)

    def _end_input(self, sensor: SensorService) -> None:
        """The agent has acknowledged every row, so no incident can grow, and none may still show as active."""
        sensor.report_end_of_input()
        self._agent.result().end_incidents()


def _list_listening_ports(settings: SiteSettings) -> list[int]:
    listeners = filter(None, (settings.gateway.http, settings.agent.http, settings.sensor.http))
    grpc_port = HostPort.from_string(settings.gateway.listen).port
    return [settings.sensor.broker.port, grpc_port, *(listener.address[1] for listener in listeners)]
