"""Synchronization of the member directory between the owner and running gateways."""

import shutil
from contextlib import ExitStack, closing, suppress

import pytest
from msgspec.structs import replace

from fog_gateway.membership.certificate_authority import CertificateAuthority, get_tls_paths
from tests.support import services
from tests.support.command import read_until, start_command
from tests.support.environment import wait_until
from tests.support.fleet import invoke_cli
from tools.embedded.ports import reserve_port
from tools.errors import RunError
from tools.fleet.directory_publisher import DirectoryPublisher
from tools.fleet.owner_directory import OwnerDirectory
from wire.errors import WireError
from wire.rpc.client import GatewayClient
from wire.settings.sections import GatewayEndpoint

pytestmark = pytest.mark.slow


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    """Run gateways a and b from copies of their kits, with agents one, two and three enrolled at b."""
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:
        sites = []
        for name in "ab":
            rpc, http, broker = (f"127.0.0.1:{stack.enter_context(reserve_port())}" for _ in range(3))
            sites.append(f"--site {name}={rpc},http={http},broker={broker}")
        invoke_cli(f"init --chain {stack.enter_context(services.run_anvil())} --ipfs blocks --fund {' '.join(sites)}")
        for agent in ("one", "two", "three"):
            invoke_cli(f"enroll agent {agent} --site b --offline")
        gateways = []
        for name in "ab":
            shutil.copytree(f"fleet/kits/{name}", name)
            gateways.append(stack.enter_context(start_command("gateway", f"{name}/gateway.toml")))
        for gateway in gateways:
            read_until(gateway, '"listening"')
        yield OwnerDirectory(tmp_path / "fleet")


def connect_to_gateway(owner_directory, kit_name, site="b"):
    endpoint = GatewayEndpoint(name=site, dial=owner_directory.read_inventory().get_site(site).dial)
    return closing(GatewayClient(endpoint, get_tls_paths(owner_directory.get_kit_directory(kit_name))))


def is_revoked(owner_directory, agent):
    with connect_to_gateway(owner_directory, agent) as gateway:
        try:
            gateway.get_gateway_time()
        except WireError as error:
            assert f"the owner has revoked {agent}" in str(error)
            return True
    return False


def test_revocation_propagates_and_is_permanent(fleet, tmp_path):
    shutil.copytree("fleet", "backup")
    original_data = (tmp_path / "b" / "directory").read_bytes()
    with connect_to_gateway(fleet, "one") as agent:
        views = agent.watch_views()
        next(views)
        assert "2 of 2 gateways" in invoke_cli("revoke one")
        with pytest.raises(WireError, match="revoked one"):
            list(views)
    assert not is_revoked(fleet, "two")

    # Copy the directory into the other site's kit manually.
    updated_directory = DirectoryPublisher(fleet, fleet.read_inventory().without_member("two")).signed_directory
    (tmp_path / "a" / "directory").write_bytes(updated_directory.data)
    wait_until(lambda: is_revoked(fleet, "two"))

    acl_path = tmp_path / "b" / "broker" / "rights.acl"
    wait_until(lambda: "user two" not in acl_path.read_text())
    shutil.copy("backup/kits/b/broker/rights.acl", acl_path)
    wait_until(lambda: "user one" not in acl_path.read_text())

    def is_directory_restored():
        with suppress(FileNotFoundError):  # A damaged file is set aside before it is replaced.
            return (tmp_path / "b" / "directory").read_bytes() == updated_directory.data

    for stale_data in (original_data, b"noise"):
        (tmp_path / "b" / "directory").write_bytes(stale_data)
        wait_until(is_directory_restored)
    assert b"noise" in [path.read_bytes() for path in (tmp_path / "b").glob("directory.damaged-*")]

    incomplete_directory = replace(updated_directory.member_directory, serial=99, revoked=("two",))
    with connect_to_gateway(fleet, "a") as peer:
        with pytest.raises(WireError, match="not signed by this fleet's owner"):
            peer.exchange_member_directory(
                99,
                incomplete_directory.sign_with(
                    CertificateAuthority.from_file(tmp_path / "a" / "site-authority.key")
                ).data,
            )
        with pytest.raises(WireError, match="omits the revocation of one"):
            peer.exchange_member_directory(
                99, incomplete_directory.sign_with(CertificateAuthority.from_file(fleet.path / "authority.key")).data
            )
    with connect_to_gateway(fleet, "three") as agent, pytest.raises(WireError, match="not among"):
        agent.exchange_member_directory(0)
    with pytest.raises(RunError, match="never used again"):
        invoke_cli("enroll agent one --site b")
    assert [is_revoked(fleet, agent) for agent in ("one", "two", "three")] == [True, True, False]

    fleet.write_inventory(
        replace(fleet.read_inventory().without_member("two"), store=str(tmp_path / "only-b-reads-this"))
    )
    (tmp_path / "only-b-reads-this").mkdir()
    with pytest.raises(RunError, match="b is still on the roster"):
        invoke_cli("revoke b")
    fleet.write_inventory(replace(fleet.read_inventory(), store=str(tmp_path / "blocks")))
    assert "needs 1 of 1" in invoke_cli("revoke b")
    with connect_to_gateway(fleet, "b", "a") as peer, pytest.raises(WireError, match="revoked b"):
        peer.get_gateway_time()
    with pytest.raises(RunError, match="last gateway"):
        invoke_cli("revoke a")


def test_revoke_reports_partial_failure_and_works_from_stale_backup(fleet, tmp_path):
    shutil.copytree("fleet", "backup")
    for agent in ("late", "lost"):
        invoke_cli(f"enroll agent {agent} --site b --offline")
    (fleet.get_kit_directory("a") / "gateway.key").unlink()
    with pytest.raises(RunError, match="is missing"):
        invoke_cli("revoke lost")
    assert is_revoked(fleet, "lost")

    for agent in ("x", "y", "z"):  # Raise the backup's serial above the gateways'.
        invoke_cli(f"enroll agent {agent} --site b --offline --fleet backup")
    with pytest.raises(RunError, match="older than the gateways' directory"):
        invoke_cli("revoke one --fleet backup")
    assert "2 of 2" in invoke_cli("revoke one --fleet backup")
    assert [is_revoked(fleet, agent) for agent in ("one", "lost", "late")] == [True, True, False]

    directory_path = tmp_path / "b" / "directory"
    while not directory_path.is_dir():  # Make writes fail. Retry, because the gateway recreates a missing file.
        directory_path.unlink()
        with suppress(FileExistsError):
            directory_path.mkdir()
    for _ in range(2):
        with pytest.raises(RunError, match="late may still connect"):
            invoke_cli("revoke late --fleet backup")
    directory_path.rmdir()
    assert "2 of 2" in invoke_cli("revoke late --fleet backup")
