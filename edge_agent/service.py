"""The agent: detection, model updates and training, each on separate threads.

Detection depends on the broker alone. The installed model keeps running if any other service is unreachable.
"""

import contextlib
import logging
import os
import shutil
import time
from collections.abc import Callable

from chain.stores.store import BlockSource, open_store
from edge_agent.detection.baseline_cache import BaselineCache
from edge_agent.detection.detector import Detector
from edge_agent.detection.pipeline import DetectionPipeline
from edge_agent.health.listener import serve_http
from edge_agent.health.status import MAX_UNACKNOWLEDGED_SECONDS, HealthStatus
from edge_agent.labeling.label_store import LabelStore
from edge_agent.settings import AgentSettings
from edge_agent.training.process import TrainingProcess
from edge_agent.training.scheduler import TrainingRequest, TrainingScheduler
from edge_agent.updater.follower import create_gateway_error_log, follow_chain, follow_gateway
from edge_agent.updater.model_age import SAVE_INTERVAL_SECONDS
from edge_agent.updater.updater import InstalledModel, ModelUpdater
from models.errors import DataError
from models.runtimes import selection
from models.runtimes.scorer import InferenceRuntime
from wire.messages import events
from wire.messages.health import MAX_REPORTED_SENSORS, DeviceHealth, NodeProblem
from wire.rpc.client import GatewayClient
from wire.rpc.gateway_pb2 import View
from wire.service import shutdown
from wire.service.retry import repeat_until_stopped
from wire.service.workers import Workers
from wire.storage.damage_report import DamageScanner

log = logging.getLogger(__name__)

BASELINE_REFRESH_INTERVAL_SECONDS = 2.0
MAX_UPDATE_FAILURE_SECONDS = 30
MIN_FREE_BYTES = 1 << 20


class AgentService:
    def __init__(self, settings: AgentSettings, training_process: TrainingProcess | None = None) -> None:
        self._settings = settings
        # multiprocessing starts the trainer with `python -c`, which would otherwise import from the working directory.
        os.environ["PYTHONSAFEPATH"] = "1"
        settings.state.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not os.access(settings.state, os.W_OK):
            raise DataError(f"Cannot write to {settings.state}. Grant this user write permission, or change `state`.")
        limits = settings.limits
        self._gateway = GatewayClient(settings.gateway, settings.tls, limits.model_bytes, limits.fetch_seconds)
        sources: list[BlockSource] = [self._gateway.fetch_block]
        if settings.store:
            sources.insert(0, open_store(settings.store).get_block)
        self._runtime = _load_runtime(settings) if settings.broker else None
        self._updater = ModelUpdater(settings.anchor, settings.state, sources, self._prepare_model, limits)
        self._workers = Workers("agent")
        self._pipeline = (
            DetectionPipeline(settings, settings.broker, self._updater, self._workers) if settings.broker else None
        )
        self._gateway_error_log = create_gateway_error_log()
        self._damage_scanner = DamageScanner([settings.state])
        if pipeline := self._pipeline:
            pipeline.get_health = lambda: self._build_health_report(pipeline)
        self._baseline_cache = BaselineCache(LabelStore(settings.state))
        self._scheduler = TrainingScheduler(settings, self._gateway, training_process)

    def run(self) -> None:
        """Run until shutdown is requested. Raises WorkerError if a worker thread fails."""
        settings = self._settings
        heartbeats = [self._pipeline.heartbeat] if self._pipeline else []
        health = HealthStatus("agent", heartbeats, self._get_readiness_errors, self._get_metrics)
        with serve_http(health, settings.http, settings.state, settings.tls):
            self._run_workers()

    def end_incidents(self) -> None:
        """End the open incidents without waiting for their timeouts, because no row will follow. Thread-safe."""
        if self._pipeline:
            self._pipeline.end_incidents()

    def _get_readiness_errors(self) -> list[str]:
        errors = [] if self._updater.installed_model else ["The agent has no model yet. Check its gateway."]
        if self._pipeline and not self._pipeline.is_connected:
            errors.append(f"The agent is not connected to its broker at {self._settings.broker}.")
        elif self._pipeline and self._is_unacknowledged(self._pipeline):
            errors.append(
                "The gateway does not acknowledge the agent's alerts. Check that it runs, and that the broker's "
                "access rights allow this agent."
            )
        return errors + (self._pipeline.label_monitor.list_mute_errors() if self._pipeline else [])

    def _is_unacknowledged(self, pipeline: DetectionPipeline) -> bool:
        """Only a kit's broker, which uses TLS, is certain to have a gateway that subscribes to it."""
        is_kit = bool(self._settings.broker and self._settings.broker.tls)
        return is_kit and pipeline.get_delivery_status().unacknowledged_seconds > MAX_UNACKNOWLEDGED_SECONDS

    def _build_health_report(self, pipeline: DetectionPipeline) -> DeviceHealth:
        mute_errors = pipeline.label_monitor.list_mute_errors()[:1]
        problems = [NodeProblem.create("settings", "mute_rejected", error, "", "warning") for error in mute_errors]
        with contextlib.suppress(OSError):
            if shutil.disk_usage(self._settings.state).free < MIN_FREE_BYTES:
                cause = "The disk is full. Detection continues, but no model, label or queued alert can be stored."
                problems.append(NodeProblem("storage", "disk_full", cause, "Free some space.", "warning"))
        failure = self._gateway_error_log.failure
        if failure and time.monotonic() - failure.start_time > MAX_UPDATE_FAILURE_SECONDS:
            cause, remedy = f"It cannot receive new models. {failure.cause}", "Run `blockhfl doctor` on it."
            problems.append(NodeProblem.create("training", "update_failed", cause, remedy, "warning"))
        if error := self._scheduler.training_error:
            problems.append(NodeProblem.create("training", "training_failed", error, "", "warning"))
        sensors = self._settings.sensors
        return DeviceHealth(
            (*problems, *self._damage_scanner.list_problems()),
            sensors=sensors if len(sensors) <= MAX_REPORTED_SENSORS else (),
            canaries=pipeline.drain_canary_results(),
        )

    def _get_metrics(self) -> dict[str, object]:
        installed = self._updater.installed_model
        return {
            "round": installed and installed.head.round,
            "model_age_seconds": self._updater.age_tracker.get_age_seconds(),
            "epoch": self._updater.epoch,
            **(self._pipeline.get_counters() if self._pipeline else {}),
        }

    def _run_workers(self) -> None:
        self._updater.restore_model()
        settings, updater, workers, stopping = self._settings, self._updater, self._workers, self._workers.stopping
        with shutdown.on_request(stopping.set), workers:
            gateway, limits, error_log = self._gateway, settings.limits, self._gateway_error_log
            workers.start(
                "gateway", lambda: follow_gateway(gateway, updater, limits, self._handle_view, stopping, error_log)
            )
            workers.start("training", lambda: self._scheduler.run(stopping))
            self._start_periodic_worker("age", updater.age_tracker.save_checkpoint, SAVE_INTERVAL_SECONDS)
            if self._pipeline:
                self._start_periodic_worker("baseline", self._refresh_baseline, BASELINE_REFRESH_INTERVAL_SECONDS)
            if url := settings.chain:
                workers.start("chain", lambda: follow_chain(url, settings.anchor, updater, stopping))
            try:
                with self._pipeline.run_in_background() if self._pipeline else contextlib.nullcontext():
                    stopping.wait()
            finally:
                self._scheduler.stop_training_process()
                updater.age_tracker.save_checkpoint()

    def _start_periodic_worker(self, name: str, job: Callable[[], None], interval: float) -> None:
        stopping = self._workers.stopping
        self._workers.start(name, lambda: repeat_until_stopped(job, stopping, interval, initial_delay=interval))

    def _prepare_model(self, installed: InstalledModel) -> Callable[[], None]:
        head = installed.head
        detector = Detector(installed.model, self._runtime, head.model, head.round) if self._runtime else None
        if detector:
            detector.baseline = self._baseline_cache.get_baseline(detector.schema)

        def swap_model() -> None:
            if self._pipeline and detector:
                self._pipeline.detector = detector
                self._pipeline.label_monitor.validate_mute_rules(detector.classes)
            events.emit_event(events.InstalledEvent(head.round, head.model, node=self._settings.name))

        return swap_model

    def _handle_view(self, view: View | None) -> None:
        parent = self._updater.installed_model
        self._scheduler.set_request(TrainingRequest(parent, view.open) if parent and view and view.accepting else None)

    def _refresh_baseline(self) -> None:
        if self._pipeline and (detector := self._pipeline.detector):
            detector.baseline = self._baseline_cache.get_baseline(detector.schema)


def _load_runtime(settings: AgentSettings) -> InferenceRuntime:
    inference = settings.inference
    runtime = selection.load_runtime_with_fallback(inference.runtime, inference.providers, settings.state)
    log.info("The agent scores with %s.", runtime.display_name)
    return runtime
