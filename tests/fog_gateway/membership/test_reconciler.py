import subprocess
from contextlib import ExitStack

import pytest

from fog_gateway.membership.certificate_authority import CertificateAuthority
from fog_gateway.membership.members import GatewayMembers
from fog_gateway.membership.reconciler import SiteReconciler
from fog_gateway.settings import GatewaySettings
from tests.support import services
from tests.support.environment import require_program
from tests.support.fleet import invoke_cli, run_kit_broker
from tools.embedded.ports import reserve_port
from wire.settings.loader import load_settings

ALERTS_TOPIC = "blockhfl/a/alerts/pi"


@pytest.mark.slow
def test_online_and_offline_readers_miss_no_alert_after_a_reload(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kits = tmp_path / "fleet" / "kits"

    def build_command(program, *options):
        tls_options = ["--cafile", "authority.pem", "--cert", "tls.pem", "--key", "tls.key"]
        return [require_program(program), *tls_options, "-h", "127.0.0.1", "-p", str(port), "-q", "1", *options]

    def run_reader(name, *options):
        command = build_command("mosquitto_sub", "-t", ALERTS_TOPIC, "-c", "-i", name, "-W", "60", *options)
        process = stack.enter_context(subprocess.Popen(command, cwd=kits / name, stdout=subprocess.PIPE, text=True))
        stack.callback(process.kill)
        return process

    def publish_alert(text):
        subprocess.run(build_command("mosquitto_pub", "-t", ALERTS_TOPIC, "-m", text), cwd=kits / "pi", check=True)

    with ExitStack() as stack:
        port = stack.enter_context(reserve_port())
        with services.run_anvil() as chain:
            invoke_cli(f"init --chain {chain} --ipfs blocks --fund --site a=127.0.0.1,broker=127.0.0.1:{port}")
        for role, name in (("agent", "pi"), ("reader", "online"), ("reader", "offline")):
            invoke_cli(f"enroll {role} {name} --site a --offline")
        stack.enter_context(run_kit_broker(kits / "a"))
        for name in ("online", "offline"):
            assert run_reader(name, "-E").wait() == 0
        online_reader = run_reader("online")
        publish_alert("before")
        assert online_reader.stdout.readline() == "before\n"

        settings = load_settings(kits / "a" / "gateway.toml", GatewaySettings)
        settings.state_directory.mkdir(exist_ok=True)
        reconciler = SiteReconciler(settings, CertificateAuthority.from_file(settings.site_authority))
        reconciler.reconcile_site(GatewayMembers.from_settings(settings).signed_directory.member_directory)
        publish_alert("after")
        assert "after\n" in iter(online_reader.stdout.readline, "")
        assert run_reader("offline", "-C", "2").stdout.read() == "before\nafter\n"
