"""`blockhfl detect` on generated captures with clock faults, a damaged tail, many scanners and tunnels."""

import json
import struct
import subprocess
from functools import cache

import pytest
from click.testing import CliRunner

from tests.support.command import COMMAND
from tests.support.content_samples import TUNNEL_ENCAPSULATIONS
from tools import traffic
from tools.cli import blockhfl
from tools.traffic import ATTACKER_ADDRESS, ATTACKS, BASIC_ATTACKS, DEFAULT_EPOCH_SECONDS, Capture, LabeledFrame


@pytest.fixture
def detect(tmp_path):
    def run_detect(data):
        (path := tmp_path / "capture.pcap").write_bytes(data)
        result = CliRunner().invoke(blockhfl, ["detect", str(path)], catch_exceptions=False)
        return [json.loads(line) for line in result.stdout.splitlines()], result.stderr

    return run_detect


@cache
def generate_attack(name):
    return Capture(traffic.attack(name, seconds=30, seed=1).frames[:3000])


def encode_with_times(capture, get_time):
    """Return a pcap in which frame `index` has the Unix time `get_time(index, time)`, in its original position."""
    frames = (frame._replace(time=get_time(index, frame.time)) for index, frame in enumerate(capture.frames))
    return Capture(tuple(frames)).to_bytes(epoch=0)


def list_classes(alerts):
    return {alert["blockhfl"]["class"] for alert in alerts}


CLOCK_FAULTS = {
    "two clocks": lambda index, time: DEFAULT_EPOCH_SECONDS + time + 2 * (index % 2),
    "some zeroed": lambda index, time: (DEFAULT_EPOCH_SECONDS + time) * (index % 3 == 0),
    "all zeroed": lambda index, time: 0,
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", CLOCK_FAULTS)
def test_clock_fault_hides_no_basic_attack(detect, fault):
    missed_attacks = []
    for name in (name for name in BASIC_ATTACKS if not ATTACKS[name].held_out):
        capture = generate_attack(name)
        alerts, _ = detect(encode_with_times(capture, CLOCK_FAULTS[fault]))
        if list_classes(alerts).isdisjoint(capture.labels):
            missed_attacks.append(name)
    assert missed_attacks == []


@pytest.mark.parametrize("fault", CLOCK_FAULTS)
def test_only_zeroed_timestamps_give_a_warning(detect, fault, caplog):
    _, stderr = detect(encode_with_times(generate_attack("syn_scan"), CLOCK_FAULTS[fault]))
    assert (stderr + caplog.text).count("no timestamp") == ("zeroed" in fault)


def test_capture_that_starts_at_time_zero_gives_no_warning(detect, caplog):
    capture = generate_attack("syn_scan")
    _, stderr = detect(capture.shift_time(-capture.frames[0].time).to_bytes(epoch=0))
    assert "timestamp" not in stderr + caplog.text


@pytest.mark.slow
def test_damaged_tail_gives_the_alerts_and_then_the_error(detect, tmp_path):
    data = generate_attack("syn_scan").to_bytes()
    (expected,), _ = detect(data)
    (path := tmp_path / "damaged.pcap").write_bytes(data + b"\xff" * 64)
    result = subprocess.run([*COMMAND, "detect", path], capture_output=True, text=True)
    assert json.loads(result.stdout)["blockhfl"]["count"] == expected["blockhfl"]["count"]
    assert result.returncode == 1 and "is damaged after" in result.stderr


@pytest.mark.parametrize("name", TUNNEL_ENCAPSULATIONS)
def test_tunnelled_scan_is_detected(detect, name):
    frames = (
        frame._replace(data=TUNNEL_ENCAPSULATIONS[name](frame.data)) for frame in generate_attack("syn_scan").frames
    )
    (alert,), _ = detect(Capture(tuple(frames)).to_bytes())
    assert (alert["blockhfl"]["class"], alert["src_ip"]) == ("Scanning", ATTACKER_ADDRESS)


def test_inside_scanner_is_named_after_300_outside_ones(detect):
    def build_scan(index, source):
        """Return the start of the scan, from the packed address `source` to a target of its own."""
        target, frames = struct.pack("!BBH", 10, 9, index + 1), generate_attack("syn_scan").frames[:120]
        attacker, server = frames[0].data[26:30], frames[0].data[30:34]
        for time, data, label in frames:
            addresses = source + target if data[26:34] == attacker + server else target + source
            yield LabeledFrame(time - frames[0].time + index / 10, data[:26] + addresses + data[34:], label)

    sources = [*(struct.pack("!BBH", 45, 33, index + 1) for index in range(300)), bytes([10, 0, 0, 66])]
    capture = Capture.from_frames(frame for index, source in enumerate(sources) for frame in build_scan(index, source))
    alerts, _ = detect(capture.to_bytes())
    assert len(alerts) > 256
    assert [alert.get("src_ip") for alert in alerts].count("10.0.0.66") == 1
