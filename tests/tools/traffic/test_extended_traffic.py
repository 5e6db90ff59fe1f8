import subprocess
from collections import defaultdict

import pytest

from tests.support.environment import require_program
from tools.traffic import (
    ACTIVITIES,
    EXTENDED_ATTACKS,
    NORMAL_LABEL,
    Capture,
    LabeledFrame,
    activity,
    attack,
    headers,
    link,
    sample_endpoints,
    site,
)
from tools.traffic.headers import Host

# The basic activities come first. They fill the payloads of known ports with zeros, and their bytes are pinned.
EXTENDED_ACTIVITIES = list(ACTIVITIES)[list(ACTIVITIES).index("traceroute") + 1 :]
CLIENT, SERVER = Host.from_address("192.168.1.7"), Host.from_address("192.168.1.8")


def generate_attack(name, seed, held_out_variant=False, seconds=30):
    return attack(name, *sample_endpoints(name, seed), seconds=seconds, seed=seed, held_out_variant=held_out_variant)


def dissect_fields(capture, directory, *fields):
    capture.write(directory / "sample.pcap")
    command = [
        require_program("tshark"),
        "-nr",
        directory / "sample.pcap",
        "-Tfields",
        *(f"-e{name}" for name in fields),
    ]
    # The heuristic of this dissector matches Modbus on a non-standard port.
    command += ["--disable-protocol", "rpcap"]
    return [line.split("\t") for line in subprocess.check_output(command, text=True).splitlines()]


@pytest.mark.parametrize("name", EXTENDED_ATTACKS)
def test_attack_depends_only_on_its_seed_and_variant(name):
    capture, held_out = generate_attack(name, 1), generate_attack(name, 1, held_out_variant=True)
    assert capture == generate_attack(name, 1)
    assert capture not in (generate_attack(name, 2), held_out)
    assert EXTENDED_ATTACKS[name].label in held_out.labels


@pytest.mark.parametrize("name", ACTIVITIES)
def test_activity_is_deterministic_and_normal(name):
    capture = activity(name, seed=1)
    assert capture == activity(name, seed=1) != activity(name, seed=2)
    assert set(capture.labels) == {NORMAL_LABEL}


def test_extended_site_is_deterministic():
    assert site(1, 20, extended=True) == site(1, 20, extended=True) != site(1, 20)


def test_unknown_activity_is_rejected():
    with pytest.raises(ValueError, match='no activity "chess"'):
        activity("chess")


def test_basic_attack_has_no_held_out_variant():
    with pytest.raises(ValueError, match="no held-out variant"):
        attack("syn_scan", held_out_variant=True)


def test_held_out_record_types_are_absent_from_training_draws(tmp_path):
    record_types = []
    for held_out_variant in (False, True):
        names = [name for name in EXTENDED_ATTACKS if name.endswith("tunnel")]
        captures = [generate_attack(name, seed, held_out_variant, 1) for name in names for seed in range(10)]
        record_types.append(
            {row[0] for row in dissect_fields(captures[0].merged(*captures[1:]), tmp_path, "dns.qry.type")}
        )
    assert record_types == [{"1", "5", "10", "15", "16", "25", "33"}, {"28", "65399"}]


@pytest.mark.parametrize("addresses", [("192.168.1.7", "192.168.1.8"), ("fd00::7", "fd00::8")])
def test_tshark_reassembles_fragments(addresses, tmp_path):
    payload = bytes(range(250)) * 16
    frame = headers.build_udp_frame(*map(Host.from_address, addresses), (40001, 40002), payload)
    capture = Capture.from_frames(LabeledFrame(0, data, NORMAL_LABEL) for data in headers.fragment_frame(frame, 7))
    assert dissect_fields(capture, tmp_path, "udp.payload") == [[""], [""], [payload.hex()]]


@pytest.mark.parametrize("keeps_initiator", [True, False])
def test_one_way_mirror_keeps_one_direction(keeps_initiator):
    request, response = (
        LabeledFrame(0, headers.build_udp_frame(*hosts, (9, 9), b""), NORMAL_LABEL)
        for hosts in ((CLIENT, SERVER), (SERVER, CLIENT))
    )
    mirrored = link.keep_one_direction(Capture((request, response) * 2), keeps_initiator)
    assert mirrored.frames == (request if keeps_initiator else response,) * 2


def test_tshark_dissects_every_kind_without_malformed_packets(tmp_path):
    # A protocol scan sends IP packets without the header that their protocol number announces.
    samples = [(name, generate_attack(name, 3)) for name in EXTENDED_ATTACKS if name != "protocol_scan"]
    samples += [(name, activity(name, seed=3)) for name in EXTENDED_ACTIVITIES]
    frames = [(name, frame) for name, capture in samples for frame in capture.frames[:200]]
    rows = dissect_fields(Capture(tuple(frame for _, frame in frames)), tmp_path, "frame.protocols", "_ws.malformed")
    protocols = defaultdict(set)
    for (name, _), (layers, malformed) in zip(frames, rows, strict=True):
        assert not malformed, f"{name}: {layers}"
        protocols[name].update(layers.split(":"))
    expected = {
        "sql_injection": "http",
        "iodine_tunnel": "dns",
        "telnet_spreading": "telnet",
        "neighbor_spoofing": "icmpv6",
        "lease_changes": "dhcp",
        "vrrp_failover": "vrrp",
        "call_setup": "stun",
        "hub_setup": "ssdp",
    }
    assert not {name: protocol for name, protocol in expected.items() if protocol not in protocols[name]}
