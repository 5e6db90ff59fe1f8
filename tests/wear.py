"""`make wear`: measures the disk writes of a real agent and sensor under generated traffic.

The kernel counts the pages that a process dirties, which excludes the file system's journal.
"""

import io
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path

import numpy as np

from edge_agent.alerts.incident_tracker import MAX_OPEN_INCIDENTS
from edge_agent.labeling.recent_rows import RecentRowStore
from edge_agent.row_batch import RowBatch
from edge_agent.sensor.extractor import FEATURE_NAMES, read_capture
from edge_agent.settings import AlertSettings, MuteRule
from models import starter
from tests.support import fixtures
from tests.support.agent_harness import make_head, open_agent_harness
from tests.support.command import read_until, start_command
from tests.support.environment import REPOSITORY_ROOT, wait_until
from tools.traffic import ATTACKER_ADDRESS, PLC_ADDRESS, Capture, attack, site
from wire.messages import batch

SECONDS_PER_DAY = 86_400
RECENT_ROWS_MEGABYTES = 8
ROUND_COUNT = 20
BENIGN_FRAMES = [frame for seed in range(20) for frame in site(seed).frames]
FLOOD_CAPTURE = attack("syn_flood", ATTACKER_ADDRESS, PLC_ADDRESS, seconds=20)
# Replayed at another packet rate, the generated sites would raise false alarms.
MUTE_ALL_CLASSES = AlertSettings(mute=tuple(MuteRule(attack=name) for name in starter.load_model().schema.classes))


def install_model(harness, agent, round_number):
    head = make_head(round_number, model_bytes := starter.MODEL_PATH.read_bytes())
    harness.gateway.blocks[head.model] = model_bytes
    harness.gateway.set_view(fixtures.make_certificate(head, fixtures.GATEWAY_KEYS[:2]), fixtures.make_roster())
    read_until(agent, '"installed"')


@contextmanager
def run_agent(**settings):
    """Yield a harness and an agent with state in the checkout, since writes to a tmpfs /tmp are not counted."""
    (REPOSITORY_ROOT / ".tools").mkdir(exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=REPOSITORY_ROOT / ".tools") as directory,
        open_agent_harness(Path(directory)) as harness,
    ):
        harness.update_settings(**{"recent_megabytes": RECENT_ROWS_MEGABYTES} | settings)
        # Fill the store, as after a day or two, so that each new row evicts an old one.
        noise = RowBatch.from_values(("noise",), np.random.default_rng(0).random((5000, 1), np.float32), 0)
        RecentRowStore(Path(directory) / "state").store_rows([noise] * 500, [], RECENT_ROWS_MEGABYTES * 10**6)
        with harness.run_agent() as agent:
            install_model(harness, agent, 1)
            yield harness, agent


def get_written_bytes(process):
    return process.io_counters().write_bytes


def measure_write_rate(seconds, send_traffic, harness, **processes):
    """Return a summary of the write rates, measured until the processes exit so that deferred writes count."""
    initial_bytes, start_time = (
        {name: get_written_bytes(process) for name, process in processes.items()},
        time.monotonic(),
    )
    for second in range(seconds):
        send_traffic(second)
        time.sleep(max(0, start_time + second + 1 - time.monotonic()))
    elapsed_seconds, summaries = time.monotonic() - start_time, []
    for name, process in processes.items():
        process.terminate()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        byte_rate = (get_written_bytes(process) - initial_bytes[name]) / elapsed_seconds
        summaries.append(f"{name} {byte_rate * SECONDS_PER_DAY / 1e6:,.0f}")
    wait_until(lambda: "scored" in harness.status and not harness.status["online"])
    row_rate, alert_rate = harness.status["scored"] / elapsed_seconds, harness.status["alerts"] / elapsed_seconds
    return f"{', '.join(summaries)} MB a day, at {row_rate:,.0f} rows and {alert_rate:.2f} alerts a second"


def measure_sensor_traffic(seconds, rate, frames, **settings):
    """Measure with `frames` written to the sensor's pipe. Nothing is sent on a network."""
    frame_cycle, rng = cycle(frames), random.Random(0)
    with run_agent(**settings) as (harness, agent):
        options = ["--read", "-", "--site", "site", "--broker", f"mqtt://127.0.0.1:{harness.broker.port}"]
        with start_command("sensor", *options, stdin=subprocess.PIPE) as sensor:

            def send_traffic(second):
                times = sorted(second + rng.random() for _ in range(rate))
                capture = Capture(tuple(next(frame_cycle)._replace(time=timestamp) for timestamp in times))
                sensor.stdin.buffer.write(capture.encode_records() if second else capture.to_bytes())
                sensor.stdin.flush()

            send_traffic(0)
            read_until(sensor, '"listening"')
            return measure_write_rate(
                seconds, lambda second: send_traffic(second + 1), harness, sensor=sensor, agent=agent
            )


def measure_open_incidents(seconds, block):
    """Measure with MAX_OPEN_INCIDENTS growing incidents, each between a different pair of hosts."""
    features, packets = (
        np.repeat(array[-1:], 10 * MAX_OPEN_INCIDENTS, axis=0) for array in (block.features, block.packets)
    )
    for address_field in ("source", "destination"):
        packets[address_field][:, -2] = np.arange(len(features)) % MAX_OPEN_INCIDENTS
    with run_agent() as (harness, agent):

        def send_traffic(second):
            packets["time"] = time.time_ns()
            harness.publish_rows(batch.encode_batch(1, second * len(features), FEATURE_NAMES, features, packets))

        return measure_write_rate(seconds, send_traffic, harness, agent=agent)


def measure_model_installs():
    with run_agent() as (harness, agent):
        initial_bytes = get_written_bytes(agent)
        for round in range(ROUND_COUNT):
            install_model(harness, agent, round + 2)
        return f"agent {(get_written_bytes(agent) - initial_bytes) / ROUND_COUNT / 1e6:.2f} MB each"


def main(seconds=300):
    seconds = int(seconds)
    # This also compiles the sensor's kernels, which are written once and must not be counted.
    block = next(read_capture(io.BytesIO(FLOOD_CAPTURE.filter_by_label("DDoS").to_bytes())))
    with ThreadPoolExecutor(8) as pool:
        submit = pool.submit
        loads = {
            "Idle": submit(measure_sensor_traffic, seconds, 0, BENIGN_FRAMES),
            "10 rows": submit(measure_sensor_traffic, seconds, 10, BENIGN_FRAMES, alerts=MUTE_ALL_CLASSES),
            "100 rows": submit(measure_sensor_traffic, seconds, 100, BENIGN_FRAMES, alerts=MUTE_ALL_CLASSES),
            "10,000 rows": submit(measure_sensor_traffic, seconds, 10_000, BENIGN_FRAMES, alerts=MUTE_ALL_CLASSES),
            "None kept": submit(
                measure_sensor_traffic, seconds, 100, BENIGN_FRAMES, alerts=MUTE_ALL_CLASSES, recent_megabytes=0
            ),
            "One flood": submit(measure_sensor_traffic, seconds, 1000, FLOOD_CAPTURE.frames),
            "Many attackers": submit(measure_open_incidents, seconds, block),
            "Rounds": submit(measure_model_installs),
        }
        for name, result in loads.items():
            print(f"{name}: {result.result()}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
