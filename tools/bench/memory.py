"""Compares an agent's peak memory with that of a Flower client that trains the paper's CNN on the same rows.

The metric is the peak resident set size (Linux's VmHWM), summed over the process tree. Shared libraries and
peaks that never coincide are counted for each process, so the agent's value is an upper bound.
"""

import statistics
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

from edge_agent.row_batch import RowBatch
from models.model import Model
from models.recipe import PRESETS
from models.rows import LabeledRows
from tools.bench import peers
from tools.bench.harness import command_timer, flower, mqtt_site, mqtt_traffic
from tools.bench.harness.measurement import BenchmarkComparison, compare_samples, sample_interleaved
from tools.bench.harness.mqtt_client import RESPONSE_TIMEOUT_SECONDS
from tools.bench.harness.mqtt_site import AGENT_NAME
from tools.errors import RunError
from wire.messages import events

LABELED_ROW_COUNTS = (8_192, 65_536)
ROUND_COUNT = 2
BATCH_COUNT, BATCH_ROWS, BATCHES_PER_SECOND = 50, 2048, 50
REPEATS = 2
PROC_CHILDREN_PATH = Path("/proc/thread-self/children")

_PEER_NAME = "a Flower client with Keras (jit_compile, steps_per_execution), which only trains"
_POLL_SECONDS = 0.05


def run_benchmark(data_paths: Sequence[Path]) -> list[BenchmarkComparison]:
    """Ignore `data_paths`: alerts need host addresses, which tables lack."""
    peers.find_peer_python()
    if not PROC_CHILDREN_PATH.exists():
        raise RunError("The memory benchmark reads /proc. Run it on Linux.")
    traffic_rows = mqtt_traffic.generate_attack_rows()
    empty_rows, *labeled_sets = map(mqtt_site.load_labeled_rows, (0, *LABELED_ROW_COUNTS))
    detection_samples, *samples = sample_interleaved(
        partial(_measure_agent_megabytes, empty_rows, traffic_rows),
        *(
            sampler
            for rows in labeled_sets
            for sampler in (
                partial(_measure_agent_megabytes, rows, traffic_rows),
                partial(_measure_flower_megabytes, rows),
            )
        ),
        repeats=REPEATS,
    )
    cases = [
        *zip((f"training on {len(rows):,} rows" for rows in labeled_sets), samples[::2], samples[1::2], strict=True),
        ("only detecting", detection_samples, samples[1]),
    ]
    comparisons = []
    for case, agent_samples, peer_samples in cases:
        method = (
            f"Peak resident sets (VmHWM), summed over all processes, with kernels compiled. The agent also "
            f"scores {BATCH_COUNT * BATCH_ROWS:,} generated attack rows, and takes "
            f"{statistics.median(agent_samples) / statistics.median(peer_samples):.0%} of the peer's memory."
        )
        comparisons.append(compare_samples(case, "MB", agent_samples, _PEER_NAME, peer_samples, method))
    return comparisons


def read_peak_rss_megabytes(pid: int) -> float:
    """Return the sum of the peak resident set sizes of `pid` and its running descendants."""
    child_pids: list[int] = []
    for children_path in Path(f"/proc/{pid}").glob(f"task/*/{PROC_CHILDREN_PATH.name}"):
        with suppress(FileNotFoundError, ProcessLookupError):  # The thread can exit before the read.
            child_pids += map(int, children_path.read_text().split())
    return command_timer.read_peak_rss_bytes(pid) / 1e6 + sum(map(read_peak_rss_megabytes, child_pids))


def _measure_agent_megabytes(labeled_rows: LabeledRows, traffic_rows: RowBatch) -> float:
    with mqtt_site.run_site(labeled_rows) as (supervisor, load_generator):
        load_generator.publish_payloads(
            islice(mqtt_traffic.encode_batches(traffic_rows, BATCH_ROWS), BATCH_COUNT), BATCHES_PER_SECOND
        )
        load_generator.wait_until(lambda: load_generator.status.scored == BATCH_COUNT * BATCH_ROWS)
        while len(labeled_rows):
            match supervisor.poll_event(RESPONSE_TIMEOUT_SECONDS):
                case None:
                    raise RunError("The agent stopped training.")
                case events.TrainedEvent(round=round, rows=rows) if round >= ROUND_COUNT and rows == len(labeled_rows):
                    break
        return read_peak_rss_megabytes(supervisor.get_pid(AGENT_NAME))


def _measure_flower_megabytes(labeled_rows: LabeledRows) -> float:
    genesis = Model.create_genesis(PRESETS["paper"], labeled_rows, seed=0)
    with flower.start_training_run(genesis, [labeled_rows], ROUND_COUNT) as run:
        (client,), peak_megabytes = run.clients, 0.0
        while client.poll() is None:
            peak_megabytes = max(peak_megabytes, read_peak_rss_megabytes(client.pid))
            time.sleep(_POLL_SECONDS)
        run.wait_for_training(len(labeled_rows), ROUND_COUNT)
    return peak_megabytes
