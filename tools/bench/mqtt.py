"""Compares an agent behind Mosquitto with a plain paho loop (throughput) and with two bare hops (latency).

Throughput is the rate of draining a backlog. The subscriber is stopped while the broker queues the rows, so no
publisher limits it or competes for a core. All messages use QoS 1, over loopback and without TLS.
"""

import os
import signal
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass
from importlib.metadata import version
from itertools import islice
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from edge_agent.row_batch import RowBatch
from models import starter
from models.export import export_model
from tools.bench.harness import mqtt_client, mqtt_site, mqtt_traffic
from tools.bench.harness.measurement import BenchmarkComparison, compare_samples, sample_interleaved
from tools.bench.harness.mqtt_client import PROBES_PER_SECOND, LoadGenerator
from tools.bench.harness.mqtt_site import AGENT_NAME, SITE_NAME
from tools.errors import RunError
from tools.processes.supervisor import ProcessSupervisor
from wire.messages import events
from wire.service.shutdown import temporary_directory

SCENARIOS = {"benign rows": mqtt_traffic.generate_benign_rows, "attack rows": mqtt_traffic.generate_attack_rows}
BACKLOG_MESSAGES_BY_BATCH_ROWS = {64: 2000, 2048: 200}  # A loaded sensor sends the larger batches.
JSON_BACKLOG_MESSAGES = 5000
PROBE_DURATION_SECONDS = 2.5
TRAINING_ROWS = 150_000
REPEATS = 3

_PEER_SITE = "peer"
_START_DELAY_SECONDS = 0.3  # lets the publisher and the prober connect


@dataclass(frozen=True, eq=False)
class _LoadCase:
    case: str
    rows: RowBatch
    batch_rows: int
    max_rows_per_second: float


def run_benchmark(data_paths: Sequence[Path]) -> list[BenchmarkComparison]:
    """Ignore `data_paths`: alerts need host addresses, which tables lack."""
    probe_rows = mqtt_traffic.generate_probe_rows()
    with temporary_directory() as directory:
        throughput_comparisons, loads = _compare_throughput(Path(directory), probe_rows)
        return [*throughput_comparisons, *_compare_latency(loads, probe_rows)]


def _compare_throughput(directory: Path, probe_rows: RowBatch) -> tuple[list[BenchmarkComparison], list[_LoadCase]]:
    peer_name = f"paho {version('paho-mqtt')} and ONNX Runtime {version('onnxruntime')}, a JSON row a message"
    model_path = directory / "model.onnx"
    model_path.write_bytes(export_model(starter.load_model(), "onnx"))
    comparisons, loads = [], []
    with (
        mqtt_site.run_mosquitto() as port,
        mqtt_site.run_agent(port, mqtt_site.load_labeled_rows(0)) as supervisor,
        mqtt_site.run_peer(port, _PEER_SITE, model_path) as peer_pid,
        closing(LoadGenerator(port, SITE_NAME)) as agent_load,
        closing(LoadGenerator(port, _PEER_SITE)) as peer_load,
    ):
        agent = _BacklogSubscriber(agent_load, supervisor.get_pid(AGENT_NAME), probe_rows, scores_probes=True)
        peer = _BacklogSubscriber(peer_load, peer_pid, probe_rows, scores_probes=False)
        for scenario, generate_rows in SCENARIOS.items():
            rows = generate_rows()
            peer_samples, json_samples, *batch_samples = sample_interleaved(
                peer.create_sampler(mqtt_traffic.encode_json_rows(rows), JSON_BACKLOG_MESSAGES, 1),
                agent.create_sampler(mqtt_traffic.encode_json_rows(rows), JSON_BACKLOG_MESSAGES, 1),
                *(
                    agent.create_sampler(mqtt_traffic.encode_batches(rows, batch_rows), message_count, batch_rows)
                    for batch_rows, message_count in BACKLOG_MESSAGES_BY_BATCH_ROWS.items()
                ),
                repeats=REPEATS,
            )
            cases = {f"{scenario}, JSON": (JSON_BACKLOG_MESSAGES, json_samples)}
            for (batch_rows, message_count), samples in zip(
                BACKLOG_MESSAGES_BY_BATCH_ROWS.items(), batch_samples, strict=True
            ):
                loads.append(
                    _LoadCase(f"{scenario}, {batch_rows:,} a batch", rows, batch_rows, statistics.median(samples))
                )
                cases[loads[-1].case] = message_count, samples
            for case, (message_count, samples) in cases.items():
                method = f"The starter model on a backlog of {message_count:,} generated messages."
                comparisons.append(compare_samples(case, "rows/s", samples, peer_name, peer_samples, method))
    return comparisons, loads


@dataclass(eq=False)
class _BacklogSubscriber:
    load_generator: LoadGenerator
    pid: int
    probe_rows: RowBatch
    scores_probes: bool

    def create_sampler(self, payloads: Iterator[bytes], message_count: int, batch_rows: int) -> Callable[[], float]:
        """The time ends at the response to a probe that follows the backlog. Only scored rows count."""

        def take_sample() -> float:
            load_generator, initial_status = self.load_generator, self.load_generator.status
            os.kill(self.pid, signal.SIGSTOP)
            try:
                load_generator.publish_payloads(islice(payloads, message_count))
                probe_id = load_generator.send_probe(self.probe_rows)
                start = time.monotonic()
            finally:
                os.kill(self.pid, signal.SIGCONT)
            seconds = load_generator.wait_for_response(probe_id) - start
            expected_count = (
                initial_status.scored
                + initial_status.dropped
                + message_count * batch_rows
                + self.scores_probes * len(self.probe_rows)
            )
            load_generator.wait_until(
                lambda: load_generator.status.scored + load_generator.status.dropped == expected_count
            )
            return (load_generator.status.scored - initial_status.scored) / seconds

        return take_sample


def _compare_latency(loads: Sequence[_LoadCase], probe_rows: RowBatch) -> Iterator[BenchmarkComparison]:
    """Sample the agent and the peer alternately under the same load, while the agent trains and swaps models.

    One core models the device. Without pinning on two cores, Linux gives one to the trainer, and the publisher,
    the broker and the agent together need more than the other.
    """
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    device_cores, other_cores = cores[-1:], cores[:-1]
    pinning = "Agent, trainer and peer share one core, and all else has the rest" if other_cores else "Not pinned"
    with (
        mqtt_site.pin_to_cores(other_cores),
        mqtt_site.run_mosquitto() as port,
        mqtt_site.run_agent(port, mqtt_site.load_labeled_rows(TRAINING_ROWS), device_cores) as supervisor,
        mqtt_site.run_peer(port, _PEER_SITE, cores=device_cores),
        # The publisher and the prober share no GIL with each other or with the embedded chain.
        ProcessPoolExecutor(2, get_context("spawn")) as pool,
    ):
        # Start both workers, and finish their imports, before the first sample.
        wait([pool.submit(mqtt_client.measure_latencies, port, _PEER_SITE, probe_rows, 0, 0) for _ in range(2)])

        def create_sampler(site: str, load: _LoadCase, achieved_rates: list[float]) -> Callable[[], float]:
            def take_sample() -> float:
                start = time.monotonic() + _START_DELAY_SECONDS
                end, rate = start + PROBE_DURATION_SECONDS, load.max_rows_per_second / 2
                load_future = pool.submit(
                    mqtt_client.generate_load, port, site, load.rows, load.batch_rows, rate, start, end
                )
                latencies = pool.submit(mqtt_client.measure_latencies, port, site, probe_rows, start, end).result()
                achieved_rates.append(load_future.result())
                return 1000 * float(np.percentile(latencies, 99))

            return take_sample

        for load in loads:
            achieved_rates: list[float] = []
            start = time.monotonic()
            agent_samples, peer_samples = sample_interleaved(
                create_sampler(SITE_NAME, load, achieved_rates), create_sampler(_PEER_SITE, load, []), repeats=REPEATS
            )
            method = (
                f"{round(PROBE_DURATION_SECONDS * PROBES_PER_SECOND)} probes a sample, each a new incident, among "
                f"{statistics.median(achieved_rates):,.0f} rows/s "
                f"(half the rate above is {load.max_rows_per_second / 2:,.0f}). "
                f"The agent trained and swapped {_count_new_swaps(supervisor)} times in "
                f"{time.monotonic() - start:.0f} s. {pinning}."
            )
            peer_name = "two bare hops: paho takes the same rows, drops them unread, and echoes each probe"
            case = f"publish to alert, {load.case}"
            yield compare_samples(case, "p99 ms", agent_samples, peer_name, peer_samples, method)
        with closing(LoadGenerator(port, SITE_NAME)) as load_generator:
            load_generator.wait_until(lambda: load_generator.status.online)
            if load_generator.status.dropped or load_generator.status.lost:
                raise RunError("The agent dropped rows at half its rate. Measure on an idle machine.")


def _count_new_swaps(supervisor: ProcessSupervisor) -> int:
    """Return the number of models installed since the previous call."""
    return sum(isinstance(event, events.InstalledEvent) for event in iter(lambda: supervisor.poll_event(0), None))
