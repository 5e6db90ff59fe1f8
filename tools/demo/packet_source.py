"""The demo's default input: three sites with the starter model, whose sensors read generated packets."""

import contextlib
import time
from typing import IO

import numpy as np

from edge_agent.sensor.settings import SensorSettings
from edge_agent.settings import TrainingSettings
from models import starter
from tools.demo.session import DemoSession
from tools.federation.experiment import AgentShard, Experiment, ExperimentPlan
from tools.federation.provisioning import get_sensor_name
from tools.traffic import Capture
from wire.settings import loader
from wire.storage.atomic_file import write_atomically

SITE_COUNT = 3


def create_starter_experiment() -> Experiment:
    """Return an experiment on the starter model, in which no agent has labelled rows."""
    model, validation = starter.load_model(), starter.load_validation_set()
    empty_rows = validation.select_rows(np.arange(0))
    sites = tuple(f"site-{number}" for number in range(1, SITE_COUNT + 1))
    shards = tuple(AgentShard(site.replace("site", "agent"), site, 0, empty_rows, empty_rows) for site in sites)
    plan = ExperimentPlan(SITE_COUNT, SITE_COUNT, TrainingSettings().rounds, recipe=model.spec.recipe)
    return Experiment(plan, model, validation, empty_rows, sites, shards)


class SensorPipe:
    """Writes packets to a sensor's standard input in pcap format. Nothing is sent to a network."""

    def __init__(self, session: DemoSession, shard: AgentShard) -> None:
        self.shard, self.sensor_name = shard, get_sensor_name(shard)
        self.agent_state_directory = session.federation.directory / shard.agent
        settings_path = session.federation.directory / self.sensor_name / "sensor.toml"
        settings = SensorSettings(name=self.sensor_name, site=shard.site, broker=session.broker)
        write_atomically(settings_path, loader.encode_settings(settings), 0o600)
        session.supervisor.start_process(self.sensor_name, "sensor", settings_path)
        self._pipes = session.supervisor.stdin_pipes
        self._pending_packets = Capture(())
        self._pipe: IO[bytes] | None = None
        self._write_bytes(b"")

    def schedule_capture(self, capture: Capture, start_time: float) -> None:
        """Queue `capture`, with its time 0 at the Unix time `start_time`."""
        self._pending_packets = self._pending_packets.merged(capture.shift_time(start_time))

    def send_due_packets(self, now: float | None = None) -> None:
        now = now or time.time()
        due_packets, self._pending_packets = (
            self._pending_packets.slice_time(0, now),
            self._pending_packets.slice_time(now, np.inf),
        )
        self._write_bytes(due_packets.encode_records(epoch=0))

    def _write_bytes(self, data: bytes) -> None:
        if self._pipe is not (pipe := self._pipes[self.sensor_name]):  # The sensor has started, or restarted.
            self._pipe, data = pipe, self._pending_packets.encode_header() + data
        with contextlib.suppress(BrokenPipeError):  # The supervisor reports the sensor's exit and its cause.
            pipe.write(data)
            pipe.flush()


def start_sensor_pipes(session: DemoSession) -> list[SensorPipe]:
    sensor_pipes = [SensorPipe(session, shard) for shard in session.federation.experiment.shards]
    session.run_until(
        lambda: (
            session.is_round_installed(0) and all(pipe.sensor_name in session.listening_nodes for pipe in sensor_pipes)
        )
    )
    return sensor_pipes
