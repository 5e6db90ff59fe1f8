import io
import subprocess

import numpy as np
import pytest

from edge_agent.sensor.extractor import read_capture
from tests.support.environment import require_program
from tools.traffic import (
    ATTACKER_ADDRESS,
    ATTACKS,
    DEFAULT_EPOCH_SECONDS,
    NORMAL_LABEL,
    SERVER_ADDRESS,
    Capture,
    attack,
    site,
)
from wire.messages.packets import format_address


def extract_packets(data):
    return np.concatenate([block.packets for block in read_capture(io.BytesIO(data))])


def test_captures_are_deterministic_for_a_seed():
    assert site(1, 20) == site(1, 20) != site(2, 20)
    assert attack("syn_scan", seed=1) == attack("syn_scan", seed=1) != attack("syn_scan", seed=2)


def test_site_frames_are_normal_and_within_the_duration():
    for seed in range(10):
        capture = site(seed, 20)
        assert set(capture.labels) == {NORMAL_LABEL}
        assert 0 <= capture.frames[0].time <= capture.frames[-1].time < 20


@pytest.mark.parametrize("name", ATTACKS)
def test_attack_frames_have_its_label_and_are_within_the_duration(name):
    capture = attack(name, start=100, seconds=10)
    assert set(capture.labels) | {NORMAL_LABEL} == {ATTACKS[name].label, NORMAL_LABEL}
    assert 100 <= capture.frames[0].time <= capture.frames[-1].time < 110


def test_only_attacker_frames_have_the_attack_label():
    capture = attack("mqtt_guessing", seconds=10)
    sources = [format_address(source.tobytes()) for source in extract_packets(capture.to_bytes())["source"]]
    assert set(zip(sources, capture.labels, strict=True)) == {
        (ATTACKER_ADDRESS, "BruteForce"),
        (SERVER_ADDRESS, NORMAL_LABEL),
    }


@pytest.mark.parametrize("cooked", [False, True])
def test_merged_captures_are_written_in_timestamp_order(cooked):
    benign, scan = site(0, 10, cooked), attack("syn_scan", seconds=5).shift_time(2)
    merged, stream = benign.merged(scan), io.BytesIO()
    merged.write(stream)
    times = extract_packets(stream.getvalue())["time"] / 1e9 - DEFAULT_EPOCH_SECONDS
    assert times == pytest.approx(sorted(frame.time for frame in benign.frames + scan.frames), abs=1e-5)


@pytest.mark.parametrize("hosts", [("nmap", ATTACKER_ADDRESS, SERVER_ADDRESS), ("syn_scan", "fd00::1", SERVER_ADDRESS)])
def test_invalid_attack_arguments_are_rejected(hosts):
    with pytest.raises(ValueError, match=r"Choose from|one IP version"):
        attack(*hosts)


def test_tshark_decodes_the_protocols_and_validates_the_checksums(tmp_path):
    captures = [site(seed, 5) for seed in range(12)] + [attack(name, seconds=5) for name in ATTACKS]
    Capture.from_frames(frame for capture in captures for frame in capture.frames[:600]).write(tmp_path / "all.pcap")
    layers = ("ip", "tcp", "udp")
    command = [
        require_program("tshark"),
        "-nr",
        tmp_path / "all.pcap",
        "-Tfields",
        "-Eoccurrence=f",
        "-eframe.protocols",
    ]
    command += [f"-o{layer}.check_checksum:TRUE" for layer in layers]
    command += [f"-e{layer}.checksum.status" for layer in (*layers, "icmp", "icmpv6")]
    lines = [line.split("\t") for line in subprocess.check_output(command, text=True).splitlines()]
    protocols = {protocol for line in lines for protocol in line[0].split(":")}
    assert {"arp", "ipv6", "icmp", "dns", "ntp", "http", "mqtt", "modbus"} <= protocols
    bad_checksum_status = "0"
    assert not [line for line in lines if bad_checksum_status in line[1:]]
