"""`blockhfl run` on generated captures."""

import os
import socket
import threading
from contextlib import closing

import pytest

from chain.keys import SigningKey
from chain.local_registry import LocalRegistry
from chain.stores.store import DirectoryStore
from edge_agent.baseline.store import BaselineStore
from fog_gateway.settings import GatewaySettings
from models import starter
from tests.support.command import filter_running_processes, run_command, run_failing_command
from tests.support.environment import wait_until
from tests.support.fleet import invoke_cli
from tests.support.site_process import start_site
from tools import traffic
from tools.fleet.publish import publish_model
from tools.fleet.releases import ModelRelease, ReleaseChange
from tools.traffic import ATTACKER_ADDRESS, PLC_ADDRESS, SERVER_ADDRESS, attack
from wire.settings.loader import load_settings

MAX_RESIDENT_BYTES = 400e6
WRITER_ADDRESS = "192.168.1.77"


def publish_other_starter(state_directory):
    """Leave the registry as a release with another starter model would have."""
    settings = load_settings(state_directory / "gateway.toml", GatewaySettings)
    directory, release = settings.key.parent, ReleaseChange(added_classes=["Old"]).apply_to(ModelRelease.from_starter())
    with closing(LocalRegistry(directory / "registry.sqlite", settings.anchor)) as registry:
        store, owner_key = DirectoryStore(settings.store), SigningKey.from_file(directory / "owner.key")
        return publish_model(registry, store, owner_key, release.model, release.validation).head.round


def list_baseline_keys(state_directory):
    return {entry.key for entry in BaselineStore(state_directory / "agent").list_entries()}


def wait_for_learnt_label(site, min_round):
    def find_label():
        labels = site.get_json("labels")
        return next((item for item in labels if item["outcome"] == "learnt" and item["round"] >= min_round), None)

    return site.wait_for(find_label)


@pytest.mark.slow
def test_site_detects_learns_and_keeps_its_state_through_a_crash_and_an_upgrade(tmp_path):
    state_directory, capture_path = tmp_path / "state", tmp_path / "site.pcap"
    scan = attack("syn_scan", ATTACKER_ADDRESS, SERVER_ADDRESS, 20, 2)
    capture = traffic.site(0, 150).merged(scan, attack("modbus_writes", WRITER_ADDRESS, PLC_ADDRESS, 120, 20))
    capture.write(capture_path)
    state_directory.mkdir()
    (state_directory / "agent.toml").write_text("[baseline]\nlearning_hours = 0.025  # 90 s\n")
    with start_site(state_directory, "--read", capture_path) as site:
        site.wait_for_output(f"Read {len(capture):,} packets")
        site.wait_for_output(f"Scanning: {ATTACKER_ADDRESS} .* ports")
        assert "<title>Block-HFL" in site.api.get("/").text
        incident = site.wait_for_incident("class=Scanning")
        assert SERVER_ADDRESS in incident["summary"] and incident["evidence"] and incident["techniques"] == ["T1046"]
        packets = site.download_packets(incident, tmp_path, min(len(scan), 1000))
        assert {frozenset(packet[:2]) for packet in packets} == {frozenset((ATTACKER_ADDRESS, SERVER_ADDRESS))}
        assert [int(packet[2]) for packet in packets] == [len(frame.data) for frame in scan.frames[:1000]]
        site.wait_for(lambda: [device["rows"] for device in site.get_json("devices")] == [len(capture)] * 2)
        processes = [site.process, *site.process.children(recursive=True)]
        assert sum(process.memory_info().rss for process in processes) < MAX_RESIDENT_BYTES
        assert "not compiled" not in site.output
        site.wait_for(
            lambda: [item["code"] for item in site.get_json("site")["health"]["problems"]] == ["capture_ended"]
        )
        site.wait_for(lambda: not site.get_json("site")["counts"]["active"])
        for role in ("gateway", "agent"):
            invoke_cli(["doctor", str(state_directory / f"{role}.toml")])

        message = run_failing_command("run", "--read", capture_path, "--state", state_directory)
        assert f"Another blockhfl run (process {site.process.pid}) uses {state_directory}" in message

        unknown_incident = site.wait_for_incident(f"class=Unknown&address={WRITER_ADDRESS}")
        verdict = {"kind": "correct", "class": "Injection"}
        site.api.post(f"/api/incidents/{unknown_incident['id']}/verdict", json=verdict).raise_for_status()
        label = wait_for_learnt_label(site, 1)
        site.wait_for_output(f"verified model of round {label['round']}")
        assert f"Verified rounds 0 to {label['round']}" in invoke_cli(["verify", str(state_directory / "gateway.toml")])
        incident_ids, baseline_keys = (
            {item["id"] for item in site.list_incidents()},
            list_baseline_keys(state_directory),
        )
        children = site.process.children(recursive=True)
        assert children, "the training process is still running"
        site.process.kill()
        site.process.wait()
        wait_until(lambda: not filter_running_processes(children))

    last_round = publish_other_starter(state_directory)
    with start_site(state_directory, "--read", capture_path) as site:
        site.wait_for_output("has read .* before")
        assert "another starter model" in site.output
        assert wait_for_learnt_label(site, last_round + 2)["id"] == label["id"]
        assert site.get_json("site")["classes"] == list(starter.load_model().schema.classes)
        assert {item["id"] for item in site.list_incidents() if item["class"] != "Silent"} == incident_ids
        assert site.get_json(f"incidents/{unknown_incident['id']}")["verdict"]["class"] == "Injection"
        assert site.download_packets(incident, tmp_path) == packets
        site.stop_cleanly()
    assert list_baseline_keys(state_directory) >= baseline_keys != set()
    assert "learning_hours = 0.025  # 90 s" in (state_directory / "agent.toml").read_text()


@pytest.mark.slow
def test_backup_under_load_restores_whole_in_another_directory(tmp_path):
    state_directory, restored_directory, backup_path = tmp_path / "state", tmp_path / "restored", tmp_path / "site.zip"
    stop_requested = threading.Event()

    def send_scans(site):
        for index in range(2000):
            site.send_capture(
                attack(
                    "syn_scan", f"10.{index // 250}.{index % 250}.9", f"10.99.{index // 250}.{index % 250 + 1}", 0, 0.5
                ),
                index,
            )
            if stop_requested.wait(0.1):
                return

    with start_site(state_directory, "--read", "-") as site:
        site.send_capture(traffic.site(0, 10), -10)
        (sender := threading.Thread(target=send_scans, args=(site,))).start()
        try:
            incident = site.wait_for_incident("class=Scanning")
            site.api.post(f"/api/incidents/{incident['id']}/verdict", json={"kind": "dismiss"}).raise_for_status()
            (label,) = site.wait_for(lambda: site.get_json("labels"))
            packets = site.download_packets(incident, tmp_path)
            baseline_keys = wait_until(lambda: list_baseline_keys(state_directory))
            incident_ids = {item["id"] for item in site.list_incidents()}
            run_command("backup", state_directory, "-o", backup_path)
            site.wait_for(lambda: site.get_json("site")["counts"]["incidents"] > len(incident_ids))
        finally:
            stop_requested.set()
            sender.join()
        invoke_cli(["restore", str(backup_path), str(restored_directory)])
        assert list_baseline_keys(restored_directory) >= baseline_keys
        with start_site(restored_directory, "--read", "-") as restored_site:
            assert restored_site.api.headers["Authorization"] == site.api.headers["Authorization"]
            assert {item["id"] for item in restored_site.list_incidents()} >= incident_ids
            assert restored_site.download_packets(incident, tmp_path)[: len(packets)] == packets
            assert restored_site.get_json("site")["cid"] == site.get_json("site")["cid"]
            restored_site.send_capture(attack("syn_flood", WRITER_ADDRESS, PLC_ADDRESS, 0, 2), 5000)
            restored_site.wait_for_incident("class=DDoS")
            assert [item["rule"] for item in restored_site.wait_for(lambda: restored_site.get_json("labels"))] == [
                label["rule"]
            ]
            restored_site.stop_cleanly()
        assert not site.list_incidents("class=DDoS")
        assert not list(restored_directory.rglob("*.damaged-*"))
        site.stop_cleanly()


@pytest.mark.slow
def test_compilation_is_announced(tmp_path):
    with start_site(tmp_path, "--read", "-", env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "empty")}) as site:
        site.wait_for_output("kernels are not compiled .* blockhfl compile")


@pytest.mark.slow
def test_input_that_is_not_a_capture_stops_the_site_with_an_error(tmp_path):
    with start_site(tmp_path, "--read", "-") as site:
        site.process.stdin.write(b"time,source\n1,10.0.0.1\n")
        site.process.stdin.flush()
        assert site.process.wait(120) == 1
        assert "is not a capture" in site.output and "Traceback" not in site.output


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ([], "Give one packet source"),
        (["--interface", "missing0"], "There is no interface 'missing0'. Choose from: "),
        (["--read", "notes.txt"], "notes.txt is not a capture"),
        (["--read", "-", "--listen", "7480"], "--listen takes an IP address and a port"),
        (["--read", "-", "--listen", "127.0.0.1:{port}"], "the port is taken"),
        (["--read", "-", "--state", "kit"], "kit belongs to a fleet"),
    ],
)
def test_invalid_arguments_are_reported(tmp_path, arguments, expected_message):
    (tmp_path / "notes.txt").write_text("not packets")
    (tmp_path / "kit").mkdir()
    (tmp_path / "kit" / "tls.key").touch()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        arguments = [argument.format(port=listener.getsockname()[1]) for argument in arguments]
        assert expected_message in run_failing_command("run", "--state", "state", *arguments, cwd=tmp_path)
    assert not (tmp_path / "state" / "standalone").exists()
