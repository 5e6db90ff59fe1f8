"""Compares the time from process start to first alert with importing TensorFlow and loading the same model.

The times are wall times, after a warm-up run has filled the bytecode and kernel caches.
"""

import subprocess
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from models import starter
from models.export import export_model
from tools import traffic
from tools.bench import peers
from tools.bench.harness import datasets, mqtt_site, mqtt_traffic
from tools.bench.harness.measurement import BenchmarkComparison, compare_samples, sample_interleaved
from tools.bench.harness.mqtt_client import LoadGenerator
from tools.bench.harness.mqtt_site import AGENT_NAME
from tools.errors import RunError
from tools.processes.supervisor import ProcessSupervisor, build_blockhfl_command
from wire.service import shutdown
from wire.service.shutdown import temporary_directory

REPEATS = 5
TABLE_ROWS = 1000

DETECT_COMMAND = build_blockhfl_command("detect")
ALERT_MARKER = b'"event_type":"alert"'


def run_benchmark(data_paths: Sequence[Path]) -> list[BenchmarkComparison]:
    """Ignore `data_paths`: with the starter model and small generated inputs, start-up dominates the time."""
    peers.find_peer_python()
    empty_rows = mqtt_site.load_labeled_rows(0)
    with temporary_directory() as directory, mqtt_site.run_site(empty_rows) as (supervisor, load_generator):
        model_path, capture_path, table_path = (
            Path(directory, name) for name in ("model.keras", "scan.pcap", "rows.csv")
        )
        model_path.write_bytes(export_model(starter.load_model(), "keras"))
        traffic.attack("syn_scan").write(capture_path)
        datasets.write_csv_table(starter.load_validation_set(), TABLE_ROWS, table_path)
        cases: dict[str, Callable[[], float]] = {
            "an agent": create_restart_sampler(supervisor, load_generator),
            "detect, a capture": partial(measure_time_to_output, [*DETECT_COMMAND, str(capture_path)], ALERT_MARKER),
            "detect, a table": partial(measure_time_to_output, [*DETECT_COMMAND, str(table_path)], ALERT_MARKER),
        }
        peer_sampler = partial(measure_time_to_output, peers.build_peer_command("keras_start", model_path), b"loaded")
        peer_samples, *samples = sample_interleaved(peer_sampler, *cases.values(), repeats=REPEATS)
    peer_name = "importing Keras on TensorFlow and loading the exported model"
    method = "From a new process to its first alert, with the starter model and generated rows."
    return [
        compare_samples(case, "s", seconds, peer_name, peer_samples, method)
        for case, seconds in zip(cases, samples, strict=True)
    ]


def measure_time_to_output(command: Sequence[str], expected_output: bytes) -> float:
    """Return the seconds until `command` prints `expected_output`. Raises RunError if it fails or never does."""
    start = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=peers.build_peer_environment()
    ) as process:
        assert process.stdout
        output = b""
        while expected_output not in output and (line := process.stdout.readline()):
            output += line
        seconds = time.perf_counter() - start
        process.communicate()
    if process.returncode or expected_output not in output:
        raise RunError(
            f"{' '.join(command)} failed or did not print {expected_output!r}:\n{output.decode(errors='replace')}"
        )
    return seconds


def create_restart_sampler(supervisor: ProcessSupervisor, load_generator: LoadGenerator) -> Callable[[], float]:
    """Return a sampler of the seconds from an agent's restart to its alert on rows that the broker queued."""
    probe_rows = mqtt_traffic.generate_probe_rows()

    def take_sample() -> float:
        agent_process = supervisor.processes[AGENT_NAME]
        assert isinstance(agent_process, subprocess.Popen) and isinstance(agent_process.args, list)
        agent_process.terminate()
        agent_process.wait(2 * shutdown.EXIT_TIMEOUT_SECONDS)
        supervisor.stdin_pipes[AGENT_NAME].close()
        probe_id = load_generator.send_probe(probe_rows)
        start = time.perf_counter()
        supervisor.start_process(AGENT_NAME, "agent", Path(agent_process.args[-1]))
        return load_generator.wait_for_response(probe_id) - start

    return take_sample
