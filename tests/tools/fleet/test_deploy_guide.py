"""The commands of docs/deploy.md create a fleet, and those of docs/operations.md change it while it runs."""

import json
import re
import shutil
from contextlib import ExitStack

import pytest
from cryptography import x509
from msgspec.structs import replace

from chain.errors import RejectedError
from chain.ethereum.registry import Registry
from chain.keys import SigningKey
from edge_agent.labeling.label_store import LabelStore
from edge_agent.updater.updater import load_installed_model
from fog_gateway.membership.certificate_authority import TERM_SECONDS
from fog_gateway.site.history.database import HistoryDatabase
from models import starter
from tests.support.environment import wait_until
from tests.support.signed_records import make_certificate
from tests.tools.fleet.deploy_guide_runner import CHAIN_HOST, DeployGuideRunner
from tools.fleet.owner_directory import OwnerDirectory
from tools.traffic import ATTACKER_ADDRESS, PLC_ADDRESS, attack

pytestmark = pytest.mark.slow

SITES = ("site-1", "site-2", "site-3")


def check_topic_rights(runner):
    """Requires that no agent or gateway is running, since the broker allows one connection per kit."""

    def build_kit_command(kit, substring, topic):
        command = re.sub(r" -t .*", f" -t '{topic}'", runner.find_command(substring))
        return re.sub(r"^cd \S+", f"cd {kit}", command)

    def publish_message(kit, topic):
        return runner.run_checked(
            build_kit_command(kit, "mosquitto_pub", f"blockhfl/site-1/{topic}") + " -V 5 -q 1 -m x 2>&1"
        )

    for kit, topic in [
        ("door", "alerts/pi-1"),
        ("door", "alerts/door"),
        ("door", "labels/pi-1"),
        ("door", "rows/other"),
        ("door", "status/pi-1"),
        ("pi-1", "labels/pi-1"),
        ("door", "certificates/pi-1"),
        ("siem", "alerts/pi-1"),
    ]:
        assert "Not authorized" in publish_message(kit, topic), (kit, topic)

    def receive_topics(kit, *messages):
        """Publish `messages`, and return the topics that a persistent subscription to `#` receives."""
        subscribe_command = build_kit_command(kit, "alerts/+", "#") + f" -c -i {kit} -q 1 -F %t"
        runner.run_checked(f"{subscribe_command} -E")
        assert [publish_message(*message) for message in messages] == [""] * len(messages)
        # The broker delivers queued messages before the SUBACK.
        return runner.run_checked(f"{subscribe_command} -E").replace("blockhfl/site-1/", "").split()

    from_gateway = [("site-1", "labels/pi-1"), ("site-1", "labels/other")]
    from_agent = [("pi-1", "alerts/pi-1"), ("pi-1", "status/pi-1")]
    assert receive_topics("door", *from_gateway, *from_agent) == []
    assert receive_topics("pi-1", *from_gateway, ("door", "rows/door")) == ["labels/pi-1", "rows/door"]
    assert receive_topics("site-1", *from_agent, ("door", "rows/door")) == ["alerts/pi-1", "status/pi-1"]
    for kit in ("door", "pi-1", "site-1"):  # A clean session discards the persistent one.
        runner.run_checked(build_kit_command(kit, "alerts/+", "#") + " -E")


def deploy_kits(runner, *kits):
    for kit in kits:
        shutil.copytree(runner.directory / "fleet" / "kits" / kit, runner.directory / kit)


def get_certificate_expiry(directory):
    return x509.load_pem_x509_certificate((directory / "tls.pem").read_bytes()).not_valid_after_utc.timestamp()


def can_connect(runner, kit, site):
    """Return whether the broker of `site` accepts the certificate of `kit`."""
    command = runner.find_command("alerts/+").replace("cd siem", f"cd {kit}").replace("-C 1", "-E")
    command = command.replace("authority.pem", f"../{site}/broker/authority.pem")
    return runner.run_unchecked(command.replace("192.0.2.1", f"192.0.2.{site[-1]}")).returncode == 0


def check_certificate_renewal(runner):
    kits = [*SITES, *(f"{site}/broker" for site in SITES), "pi-1", "pi-2", "pi-3"]
    latest_expiry = max(get_certificate_expiry(runner.directory / kit) for kit in kits)
    runner.set_clocks(latest_expiry - TERM_SECONDS + 60)
    wait_until(lambda: all(get_certificate_expiry(runner.directory / kit) > latest_expiry for kit in kits))
    runner.run_checked(runner.find_command("new.pem").replace("door", "siem"))
    assert can_connect(runner, "door", "site-1")
    runner.set_clocks(latest_expiry + 60)
    wait_until(lambda: not can_connect(runner, "door", "site-1"))  # It was offline and did not renew.
    assert can_connect(runner, "siem", "site-1")


def check_contract_rejects_gateway(runner, site):
    fleet = OwnerDirectory(runner.directory / "fleet").read_inventory()
    revoked_key, active_key = (SigningKey.from_file(runner.directory / kit / "gateway.key") for kit in (site, "site-1"))
    with runner.host_namespaces["site-1"].enter_namespace():
        registry = Registry(runner.chain_url, fleet.anchor)
        head = registry.get_certificate().head
        head = replace(head, round=head.round + 1, parent=head.manifest, leader=active_key.address)
        with pytest.raises(RejectedError, match="NotGateway"):
            registry.commit_certificate(make_certificate(fleet.anchor, head, [revoked_key, active_key]), revoked_key)


@pytest.mark.timeout(900)
def test_documented_commands_deploy_and_modify_a_fleet(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", CHAIN_HOST)
    with ExitStack() as stack:
        runner = DeployGuideRunner(tmp_path, stack)
        for site in SITES:
            runner.start_store(site)
        runner.run_documented_command("blockhfl init")
        for device in ("agent pi-1", "agent pi-2", "agent pi-3", "sensor", "reader"):
            runner.run_documented_command(f"enroll {device}")
        deploy_kits(runner, *SITES, "pi-1", "pi-2", "pi-3", "door", "siem")
        runner.run_documented_command("backup fleet")
        shutil.rmtree(tmp_path / "fleet")

        brokers = {site: runner.start_broker(site) for site in SITES}
        check_topic_rights(runner)
        assert not can_connect(runner, "pi-2", "site-1")
        assert not can_connect(runner, "site-2", "site-1")
        gateways = {site: runner.start_gateway(site) for site in SITES}
        agents = {name: runner.start_agent(name) for name in ("pi-1", "pi-2", "pi-3")}
        first_processes = list(runner.processes)

        def wait_for_install(round):
            installed_pattern = re.compile(rf'"installed".*"round":{round},"cid":"(\w+)"')
            wait_until(lambda: all(installed_pattern.search(agent()) for agent in agents.values()), 150)
            (cid,) = {installed_pattern.search(agent())[1] for agent in agents.values()}
            return cid

        def wait_for_label_round(agent_name, round_number):
            label_store = LabelStore(tmp_path / agent_name / "state")
            wait_until(lambda: [label.outcome.round for label in label_store.list_labels()] == [round_number])

        genesis_cid = wait_for_install(0)
        alerts = runner.start_process(runner.find_command("alerts/+") + " -d")
        wait_until(lambda: "Subscribed" in alerts() and '"listening"' in agents["pi-1"]())
        runner.run_documented_command("mosquitto_pub")
        alert = json.loads(wait_until(lambda: re.search(r"^(\{.*\})\n", alerts(), re.M))[1])
        assert (alert["blockhfl"]["class"], alert["blockhfl"]["sensor"]) == ("DDoS", "door")
        wait_until(lambda: "DDoS" in runner.run_documented_command("blockhfl status"))

        attack("modbus_writes", ATTACKER_ADDRESS, PLC_ADDRESS, seconds=20).write(tmp_path / "pi-1" / "attack.pcap")
        runner.run_checked(runner.find_command("&& blockhfl sensor") + " --read ../pi-1/attack.pcap")
        runner.run_documented_command("label import")
        assert wait_for_install(1) != genesis_cid
        wait_for_label_round("pi-1", 1)

        # After this step, a connection succeeds only if both ends present renewed certificates.
        check_certificate_renewal(runner)
        runner.run_documented_command("restore fleet.zip")
        output = runner.run_documented_command("enroll gateway")
        assert "needs 3 of 4" in output
        assert "Notified 3 of 4" in output
        deploy_kits(runner, "site-4")
        runner.start_store("site-4")
        runner.start_broker("site-4")
        gateways["site-4"] = runner.start_gateway("site-4")
        wait_until(lambda: '"listening"' in gateways["site-4"]())
        assert "Notified 4 of 4" in runner.run_documented_command("enroll agent pi-4")
        deploy_kits(runner, "pi-4")
        agents["pi-4"] = runner.start_agent("pi-4")
        assert wait_for_install(2) != genesis_cid

        assert "4 of 4 gateways refuse" in runner.run_documented_command("revoke pi-2")
        read_revoked_log = agents.pop("pi-2")
        wait_until(
            lambda: "the owner has revoked pi-2" in read_revoked_log() and "revoked certificate" in read_revoked_log()
        )
        assert "certificate verify failed" in wait_until(lambda: "verify" in (log := brokers["site-2"]()) and log)
        assert not can_connect(runner, "pi-2", "site-2")

        assert "needs 2 of 3" in runner.run_documented_command("revoke site-3")
        read_revoked_log = agents.pop("pi-3")
        wait_until(
            lambda: "the owner has revoked pi-3" in read_revoked_log() and "revoked certificate" in read_revoked_log()
        )
        assert not can_connect(runner, "site-3", "site-3")
        assert "the owner has revoked site-3" in runner.run_unchecked("cd site-3 && blockhfl doctor").stdout
        check_contract_rejects_gateway(runner, "site-3")

        runner.run_documented_command("blockhfl rollback")
        assert wait_for_install(4) == genesis_cid
        assert wait_for_install(5) != genesis_cid
        wait_for_label_round("pi-1", 5)
        runner.run_documented_command("--add-class")
        wait_for_install(6)
        classes = load_installed_model(tmp_path / "pi-4" / "state").schema.classes
        assert classes == (*starter.load_model().schema.classes, "Ransomware")
        attack("mining_pool", ATTACKER_ADDRESS, "203.0.113.9", seconds=600).write(tmp_path / "pi-4" / "attack.pcap")
        runner.run_checked(
            runner.find_command("label import").replace("pi-1", "pi-4").replace("Injection", "Ransomware")
        )
        assert wait_for_install(7) != wait_for_install(6)
        wait_for_label_round("pi-4", 7)
        assert "Verified rounds 0 to 7" in runner.run_documented_command("&& blockhfl verify")
        assert [process.poll() for process in first_processes] == [None] * len(first_processes)

        backup, restore = runner.find_command("&& blockhfl backup"), runner.find_command("restore pi-1.zip")
        for kit in ("pi-1", "site-1"):
            runner.run_checked(backup.replace("pi-1", kit))
        for process in first_processes[3:]:
            process.kill()
            process.wait()
        labels = LabelStore(tmp_path / "pi-1" / "state").list_labels()
        for kit in ("pi-1", "site-1"):
            (tmp_path / kit).rename(tmp_path / f"old-{kit}")
            runner.run_checked(restore.replace("pi-1", kit))
        assert LabelStore(tmp_path / "pi-1" / "state").list_labels() == labels != []
        assert len(HistoryDatabase(tmp_path / "site-1/site-1-state/history.sqlite").list_rounds(limit=20).items) >= 7
