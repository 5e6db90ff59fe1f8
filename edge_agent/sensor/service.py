"""The sensor service: reads frames from an interface or a capture, and publishes batches of rows."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import BinaryIO

import numpy as np

from edge_agent.health.listener import serve_http
from edge_agent.health.status import MAX_UNACKNOWLEDGED_SECONDS, HealthStatus, Heartbeat
from edge_agent.sensor.canary import publish_canaries
from edge_agent.sensor.capture.frames import FrameBatch
from edge_agent.sensor.capture.interface import InterfaceCapture
from edge_agent.sensor.capture.pcap_reader import read_frames
from edge_agent.sensor.capture_server import CaptureServer
from edge_agent.sensor.extractor import FEATURE_NAMES, FeatureExtractor
from edge_agent.sensor.health import SensorHealth
from edge_agent.sensor.publisher import RowPublisher
from edge_agent.sensor.self_traffic_filter import SelfTrafficFilter
from edge_agent.sensor.settings import SensorSettings
from models.errors import DataError
from wire.mqtt import topics
from wire.service import shutdown


class SensorService:
    """`rows_per_second` throttles the replay of a capture. Live capture cannot be throttled, and passes None.

    A capture file waits for an agent that has responded before. With `expects_agent`, it waits from its first row.
    """

    def __init__(
        self, settings: SensorSettings, rows_per_second: float | None = None, expects_agent: bool = False
    ) -> None:
        self_traffic_filter = self._self_traffic_filter = SelfTrafficFilter(settings.broker.port, settings.nodes)
        self._extractor = FeatureExtractor(match_ignored=self_traffic_filter.match_packets)
        self._publisher = RowPublisher(
            settings, FEATURE_NAMES, self_traffic_filter.add_connection, rows_per_second, expects_agent
        )
        self._settings = settings
        self._capture_heartbeat = Heartbeat()  # Only live capture uses it: a pipe may be idle indefinitely.
        token_directories = [settings.http.token.parent] if settings.http and settings.http.token else []
        self._health = SensorHealth(settings.canary_seconds, self._capture_heartbeat, token_directories)
        self._publisher.get_health = self._health.build_report
        # If the broker does not authenticate its clients, anyone could request the site's packets.
        serves_packets = settings.packet_megabytes and (settings.broker.tls or settings.serve_packets)
        self._capture_server = CaptureServer(settings, self._publisher.connection) if serves_packets else None

    @property
    def packet_count(self) -> int:
        return self._publisher.counters.packets

    def serve_health(self) -> AbstractContextManager[None]:
        """Return a context manager that serves health and metrics if `settings.http` is set."""
        publisher, settings = self._publisher, self._settings
        heartbeats = [publisher.heartbeat, self._capture_heartbeat]
        health_status = HealthStatus("sensor", heartbeats, self._list_problems, lambda: asdict(publisher.counters))
        return serve_http(health_status, settings.http, Path(), settings.broker.tls)

    def _list_problems(self) -> list[str]:
        errors = [str(problem) for problem in self._health.list_problems() if problem.severity == "error"]
        if not self._publisher.connection.is_connected:
            errors.append(f"The sensor is not connected to its broker at {self._settings.broker}.")
        elif self._publisher.get_delivery_status().unacknowledged_seconds > MAX_UNACKNOWLEDGED_SECONDS:
            errors.append(
                "No agent acknowledges the sensor's rows. Check that one runs and lists this sensor, and that the "
                "broker's access rights allow it."
            )
        return errors

    def _publish_canaries(self, initial_delay: float = 0) -> AbstractContextManager[None]:
        settings = self._settings
        topic = topics.format_rows_topic(settings.site, settings.name)
        return publish_canaries(self._publisher.connection, topic, settings.canary_seconds, initial_delay)

    def report_end_of_input(self) -> None:
        """Report from now on that no packet will follow, so that the gateway does not blame a mirror port."""
        self._health.has_input_ended = True

    def load_kernels(self) -> None:
        """Load the extractor's kernels, compiling them if they are not cached."""
        self._extractor.extract_block(FrameBatch(np.zeros(1, np.uint8), *np.zeros((5, 0), np.int64)))

    @contextmanager
    def connect_publisher(self) -> Iterator[None]:
        """Publish during the block, retrying until the broker is reachable, and drain the queue at its end."""
        with self._publisher, self._publish_canaries():
            self._publisher.connection.connect_in_background()
            yield

    def capture_interface(self, interface_name: str, loopback_ports: Sequence[int] = ()) -> None:
        """Capture until shutdown is requested. On a loopback interface, the TCP ports `loopback_ports` are ignored."""
        # Report a capture error before compiling, and compile before the ring starts to fill.
        InterfaceCapture(interface_name).close()
        self.load_kernels()
        self._health.interface_name = interface_name
        # The exit is deferred so that the last frames are queued before the publisher drains its queue.
        with closing(InterfaceCapture(interface_name)) as interface, shutdown.defer_exit(), self.connect_publisher():
            self._self_traffic_filter.loopback_ports = loopback_ports if interface.is_loopback else ()
            while not shutdown.is_requested():
                self._capture_heartbeat.record_progress()
                if frames := interface.read_frames():
                    self._publish_frames(frames)
                self._publisher.counters.missed = interface.count_missed_packets()

    def process_capture(self, stream: BinaryIO, source_name: str) -> None:
        """Publish the rows of `stream`, and wait until the last one is acknowledged."""
        initial_delay = self._settings.canary_seconds if stream.seekable() else 0  # A short replay needs no canary.
        with shutdown.close_on_exit(self._publisher), self._publish_canaries(initial_delay):
            if stream.seekable():
                self._publisher.connection.connect_blocking()
            else:  # A pipe may carry a live capture, so retry until the broker is reachable.
                self._publisher.connection.connect_in_background()
            self.publish_capture(stream, source_name)

    def publish_capture(self, stream: BinaryIO, source_name: str) -> None:
        """Like `process_capture`, for a publisher that is already running."""
        self._publisher.can_pause = stream.seekable()
        try:
            for frames in read_frames(stream, source_name):
                if self._capture_server and stream.seekable():
                    self._capture_server.wait_for_space()
                self._publish_frames(frames)
                if shutdown.is_requested():
                    return
        except DataError:
            self._publisher.wait_until_acknowledged()  # Deliver the rows that precede the corrupt record.
            raise
        self._publisher.wait_until_acknowledged()

    def _publish_frames(self, frames: FrameBatch) -> None:
        block, counters = self._extractor.extract_block(frames), self._publisher.counters
        self._health.record_block(block)
        counters.packets += len(frames)
        counters.ignored += len(frames) - len(block)
        for reason, count in block.unparsed_counts.items():
            counters.unparsed[reason] += count
        if self._capture_server:
            self._capture_server.record_frames(frames, block)
        self._publisher.enqueue_rows(block.features, block.packets, block.annotations)
