"""`detect` with a baseline alone, on real benign captures. The scan is merged into a file, never sent."""

import json
import subprocess

import numpy as np
import pytest

from edge_agent.sensor.extractor import read_capture
from tests.support.command import run_command
from tests.support.environment import require_program, require_shared_data

pytestmark = pytest.mark.slow


def read_timestamps(capture):
    return np.concatenate([block.packets["time"] for block in read_capture(capture)])


def run_program(name, *arguments):
    subprocess.run([require_program(name), *map(str, arguments)], check=True, capture_output=True)


@pytest.mark.parametrize("name", ["ModbusTCP.pcap", "mqttset_benign.pcap"])
def test_benign_second_half_alerts_only_when_merged_with_a_scan(name, tmp_path):
    capture, scan = require_shared_data(f"captures/{name}"), require_shared_data("captures/synscan.pcapng")
    first_half, second_half, shifted_scan, merged = (tmp_path / f"{index}.pcapng" for index in range(4))
    timestamps = read_timestamps(capture)
    midpoint = len(timestamps) // 2
    run_program("editcap", "-r", capture, first_half, f"1-{midpoint}")
    run_program("editcap", capture, second_half, f"1-{midpoint}")
    run_program("editcap", "-t", (timestamps[midpoint] - read_timestamps(scan)[0]) // 10**9 + 5, scan, shifted_scan)
    run_program("mergecap", "-w", merged, second_half, shifted_scan)

    # The second half is scored twice: with the sensor state from the first half, and with empty state.
    output = run_command("detect", capture, second_half, merged, "--baseline", first_half, "--no-classifier")
    (alert,) = map(json.loads, output.splitlines())
    assert (alert["blockhfl"]["file"], alert["blockhfl"]["class"]) == (str(merged), "Unknown")
    assert alert["src_ip"] == "172.16.0.8"
    assert alert["blockhfl"]["count"] > 1000
