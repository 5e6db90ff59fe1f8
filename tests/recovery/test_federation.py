"""Fault injection in one running federation on Kubo, anvil and Mosquitto. Each test leaves it healthy."""

import errno
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from signal import SIGKILL, SIGTERM

import numpy as np
import pytest

from tests.recovery.fleet import AGENT_NAME, RETENTION_ROUNDS, SITE_NAMES, RecoveryHarness
from tests.support import services
from tests.support.disks import fill_disk, mount_small_tmpfs
from tests.support.environment import require_faketime, wait_until
from tests.support.namespaces import create_namespaces
from tools.embedded.ports import reserve_port
from tools.federation.bootstrap import ExternalServices
from wire.settings.sections import BrokerSettings

pytestmark = pytest.mark.slow

MAX_MEDIAN_GROWTH_MIB = 0.05  # of resident memory per round


class RestartableServices:
    """Services that keep their port and files across restarts. By default they are stopped with SIGKILL."""

    def __init__(self, stack, directory):
        self.directory = directory
        self.ports = {name: stack.enter_context(reserve_port()) for name in ("anvil", "kubo", "mosquitto")}
        self._exit_stacks = {name: stack.enter_context(ExitStack()) for name in self.ports}

    def start_service(self, name, stop_signal=SIGKILL):
        port, state_path = self.ports[name], self.directory / name
        if name == "anvil":  # anvil saves its state only on a graceful shutdown.
            server = services.run_anvil(
                "--state", f"{state_path}.json", "-s", "86400", port=port, stop_signal=stop_signal
            )
        else:
            server = getattr(services, f"run_{name}")(state_path, port, stop_signal)
        return self._exit_stacks[name].enter_context(server)

    def stop_service(self, name):
        self._exit_stacks[name].close()


@pytest.fixture(scope="module")
def running_fleet(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fleet")
    with ExitStack() as stack:
        servers = RestartableServices(stack, directory)
        external_services = ExternalServices(servers.start_service("anvil", SIGTERM), servers.start_service("kubo"))
        fleet = RecoveryHarness(
            stack,
            directory,
            external_services,
            BrokerSettings(host="127.0.0.1", port=servers.start_service("mosquitto")),
        )
        fleet.servers = servers
        fleet.start_stopped_nodes()
        fleet.run_complete_round()
        yield fleet


@pytest.fixture
def fleet(running_fleet):
    """After each test, restarting the stopped nodes must be enough for the federation to recover."""
    yield running_fleet
    running_fleet.start_stopped_nodes()
    running_fleet.run_complete_round()
    assert not [name for name in running_fleet.settings if "Traceback" in running_fleet.read_log(name)]


@pytest.mark.parametrize("phase", ["collect", "elect", "propose", "attest", "commit"])
def test_next_rank_replaces_killed_leader(fleet, phase):
    # A round can complete before the peers have reconnected to a restarted gateway.
    wait_until(lambda: all(len(fleet.read_events(site, "peer_seen")) == len(SITE_NAMES) - 1 for site in SITE_NAMES))
    leader, second, third = fleet.predict_leader_order()
    fleet.set_breakpoint(leader, phase)
    with ThreadPoolExecutor(1) as pool:  # Calls to a suspended gateway block until it is killed.
        submission = pool.submit(fleet.submit_updates, [second, third, leader])
        fleet.kill_at_breakpoint(leader)
        round_number = submission.result()
    assert fleet.federation.get_site_name(fleet.wait_for_commit(round_number).leader) == second


def test_agent_killed_during_install_keeps_its_model_and_then_updates(fleet):
    state = fleet.settings[AGENT_NAME].state
    fleet.set_breakpoint(AGENT_NAME, "install")
    head = fleet.run_round()
    fleet.kill_at_breakpoint(AGENT_NAME)
    assert list(state.glob(".*.partial"))
    fleet.start_node(AGENT_NAME)
    fleet.wait_for_install(head)
    assert [event["round"] for event in fleet.read_events(AGENT_NAME, "installed")] == [head.round - 1, head.round]
    assert not list(state.glob(".*.partial"))


def test_restarted_gateways_resubmit_rounds_lost_by_chain(fleet):
    fleet.servers.stop_service("anvil")
    fleet.servers.start_service("anvil")
    saved_round = fleet.registry.get_head_round()
    lost_heads = [fleet.run_complete_round(), fleet.run_complete_round()]
    for site in SITE_NAMES:
        journal = fleet.settings[site].state_directory / "journal.json"
        wait_until(lambda journal=journal: lost_heads[-1].manifest in journal.read_text())
        fleet.kill_node(site)
    fleet.servers.stop_service("anvil")
    assert fleet.probe_detection_round() == lost_heads[-1].round
    fleet.servers.start_service("anvil", SIGTERM)
    assert fleet.registry.get_head_round() == saved_round
    fleet.start_stopped_nodes()
    assert [fleet.wait_for_commit(head.round) for head in lost_heads] == lost_heads


def test_running_gateways_resubmit_lost_round_before_next_round(fleet):
    fleet.servers.stop_service("anvil")
    fleet.servers.start_service("anvil")
    lost_head = fleet.run_complete_round()
    fleet.servers.stop_service("anvil")
    resubmit_counts = [fleet.read_log(site).count("Resubmitting") for site in SITE_NAMES]
    fleet.servers.start_service("anvil", SIGTERM)
    assert fleet.wait_for_commit(lost_head.round) == lost_head
    assert [fleet.read_log(site).count("Resubmitting") for site in SITE_NAMES] != resubmit_counts
    assert fleet.run_round().parent == lost_head.manifest


def test_rounds_and_installs_continue_while_kubo_is_down(fleet):
    fleet.servers.stop_service("kubo")
    head = fleet.run_round()
    fleet.wait_for_install(head)
    fleet.servers.start_service("kubo")
    list_pins_command = ("pin", "ls", "--type=recursive")
    wait_until(lambda: head.model in services.run_ipfs_command(fleet.directory / "kubo", *list_pins_command).decode())


def test_site_with_unresponsive_store_submits_input_and_serves_agent(fleet):
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        fleet.restart_node("site-1", store=f"http://127.0.0.1:{unresponsive_server.getsockname()[1]}")
        assert fleet.federation.get_site_name(fleet.run_complete_round().leader) != "site-1"
        fleet.kill_node("site-1")


def test_rounds_continue_without_broker_and_detection_resumes(fleet):
    fleet.servers.stop_service("mosquitto")
    head = fleet.run_round()
    fleet.wait_for_install(head)
    fleet.servers.start_service("mosquitto")
    assert fleet.probe_detection_round() == head.round


def test_clock_skew_of_one_hour_is_tolerated(fleet):
    offsets = {"site-1": 3600, "site-2": -3600, AGENT_NAME: -3600}
    for name, offset in offsets.items():
        fleet.restart_node(name, env={"LD_PRELOAD": require_faketime(), "FAKETIME": f"{offset:+}"})
    assert fleet.run_complete_round().round == fleet.probe_detection_round()
    for name, offset in offsets.items():
        modified_time = (fleet.directory / name / "events").stat().st_mtime
        assert round((fleet.read_events(name, "listening")[0]["time"] - modified_time) / 3600) * 3600 == offset
        fleet.kill_node(name)


def test_full_disk_stops_neither_detection_nor_other_sites(fleet, tmp_path):
    with mount_small_tmpfs(tmp_path / "disk") as disk:
        fleet.restart_node("site-1", store=str(disk / "blocks"), state=disk / "gateway")
        fleet.restart_node(AGENT_NAME, state=disk / "agent")
        previous_head = fleet.run_complete_round()
        wait_until((disk / "blocks" / previous_head.model).exists)
        fill_disk(disk)
        head = fleet.run_round()
        for name in ("site-1", AGENT_NAME):
            wait_until(lambda name=name: os.strerror(errno.ENOSPC) in fleet.read_log(name))
        assert fleet.probe_detection_round() == previous_head.round
        (disk / "filler").unlink()
        fleet.wait_for_install(head)
        wait_until((disk / "blocks" / head.model).exists)
        wait_until(lambda: head.manifest in (disk / "gateway" / "journal.json").read_text())
        fleet.kill_node("site-1")
        fleet.kill_node(AGENT_NAME)


def test_offline_device_detects_with_installed_model(fleet, tmp_path):
    head = fleet.get_head()
    with (
        create_namespaces(1) as (namespace,),
        namespace.enter_namespace(),
        services.run_mosquitto(tmp_path, fleet.broker.port),
    ):
        fleet.restart_node(AGENT_NAME)
        assert fleet.probe_detection_round() == head.round
        fleet.kill_node(AGENT_NAME)


@pytest.mark.timeout(3600)
def test_memory_and_disk_usage_are_bounded_over_many_rounds(fleet):
    """The first third of the rounds fills the caches. A leak raises the median growth; one allocation does not."""
    round_count = int(os.environ.get("SOAK_ROUNDS", 48))
    store, heads, rss_samples = Path(fleet.settings["site-2"].store), [], []
    for _ in range(round_count):
        heads.append(fleet.run_round())
        rss_samples.append([fleet.processes[name].memory_info().rss / 2**20 for name in fleet.settings])
    for name, rss_mib in zip(fleet.settings, np.transpose(rss_samples[round_count // 3 :]), strict=True):
        growth_per_round = np.median(np.diff(rss_mib))
        print(f"{name}: {rss_mib[0]:.1f} to {rss_mib[-1]:.1f} MiB; median {growth_per_round:.3f} MiB per round")
        assert rss_mib[-1] - rss_mib[0] < 12
        assert growth_per_round < MAX_MEDIAN_GROWTH_MIB
    assert len({head.model for head in heads}) > 2 * RETENTION_ROUNDS

    def list_pinned_cids():
        return set(
            services.run_ipfs_command(fleet.directory / "kubo", "pin", "ls", "-q", "-t", "recursive").decode().split()
        )

    def list_file_cids():
        return {path.name for path in store.iterdir()}

    recent_models = {head.model for head in heads[-RETENTION_ROUNDS:]}
    expired_models = {head.model for head in heads} - recent_models
    for list_cids in (list_pinned_cids, list_file_cids):
        wait_until(lambda list_cids=list_cids: recent_models <= (cids := list_cids()) and not expired_models & cids)
        assert {fleet.wait_for_manifest(heads[-1]).validation, heads[0].manifest} <= list_cids()
    manifests = {
        fleet.registry.get_certificate(round_number).head.manifest for round_number in range(heads[-1].round + 1)
    }
    # Each retained round has an input, a proposal and a model per site. Add the validation set.
    assert len(list_file_cids() - manifests) <= (RETENTION_ROUNDS + 1) * 3 * len(SITE_NAMES) + 1
    for category, paths in {
        "manifests": [store / cid for cid in list_file_cids() & manifests],
        "other blocks": [store / cid for cid in list_file_cids() - manifests],
        "state": list(fleet.settings["site-2"].state_directory.iterdir()),
    }.items():
        print(f"{category}: {len(paths)} files, {sum(path.stat().st_size for path in paths):,} bytes")
