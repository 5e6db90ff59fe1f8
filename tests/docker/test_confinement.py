"""Isolation properties that the validators do not check, and consistency of docker/ with the product's settings."""

import subprocess
import tarfile

import pytest

from edge_agent.settings import AgentSettings
from fog_gateway.settings import GatewaySettings
from tests.docker.definitions import (
    DOCKER_DIRECTORY,
    SITE_NAMES,
    load_compose_project,
    load_stateful_sets,
    parse_dockerfile_stage,
)
from wire.settings import environment


@pytest.fixture(scope="module")
def project():
    return load_compose_project()


def test_no_service_has_privileges(project):
    assert parse_dockerfile_stage("gateway")["USER"] == parse_dockerfile_stage("agent")["USER"] == "1000:1000"
    for service in project["services"].values():
        assert (service["user"], service["cap_drop"], service["read_only"]) == ("1000:1000", ["ALL"], True)
        assert service["security_opt"] == ["no-new-privileges:true"]
        assert not service.keys() & {"cap_add", "privileged"}


def test_only_dashboards_are_published_and_only_on_loopback(project):
    ports = [port for service in project["services"].values() for port in service.get("ports", [])]
    assert {(port["host_ip"], port["target"]) for port in ports} == {("127.0.0.1", 7480)}


def test_only_sites_share_the_chain_network(project):
    (network,) = project["services"]["chain"]["networks"]
    assert project["networks"][network]["internal"]
    members = {name for name, service in project["services"].items() if network in service.get("networks", {})}
    assert members == {"chain", "site-1", "site-2", "site-3"}


def test_each_service_mounts_only_its_kit(project):
    mounted = {
        (name, volume["volume"].get("subpath"))
        for name, service in project["services"].items()
        for volume in service.get("volumes", [])
        if volume["source"] == "owner"
    }
    kits = {"door": "door", "siem": "siem"}
    for index in (1, 2, 3):
        kits |= {
            f"gateway-{index}": f"site-{index}",
            f"broker-{index}": f"site-{index}/broker",
            f"agent-{index}": f"agent-{index}",
        }
    assert mounted == {("provision", None), *((name, f"fleet/kits/{kit}") for name, kit in kits.items())}


@pytest.mark.parametrize("site", SITE_NAMES)
def test_pods_are_confined_and_their_mounts_and_variables_exist(site, project):
    stateful_sets = load_stateful_sets(site)
    assert stateful_sets["gateway"]["template"]["spec"]["shareProcessNamespace"]
    for role, settings_type in (("gateway", GatewaySettings), ("agent", AgentSettings)):
        pod = stateful_sets[role]["template"]["spec"]
        assert pod["securityContext"]["runAsNonRoot"] and pod["enableServiceLinks"] is False
        claims = [claim["metadata"] for claim in stateful_sets[role]["volumeClaimTemplates"]]
        volumes = {volume["name"] for volume in pod["volumes"] + claims}
        for container in pod["initContainers"] + pod["containers"]:
            assert container["securityContext"] == {
                "allowPrivilegeEscalation": False,
                "readOnlyRootFilesystem": True,
                "capabilities": {"drop": ["ALL"]},
            }
            mounts = {mount["name"] for mount in container["volumeMounts"]}
            assert mounts <= volumes
            assert ("kits" in mounts) == (container["name"] == "unpack")
            if compose_service := container["name"] in ("broker", "kubo") and f"{container['name']}-1":
                assert container["image"] == project["services"][compose_service]["image"]
                probe = container["readinessProbe"]["exec"]["command"]
                assert ["CMD", *probe] == project["services"][compose_service]["healthcheck"]["test"]
        variables = {variable["name"]: variable["value"] for variable in pod["containers"][0]["env"]}
        assert len(environment.read_overrides(variables, settings_type)) == len(variables)


def test_pod_unpacks_its_kit_once(tmp_path):
    (kit := tmp_path / "site-1").mkdir()
    (kit / "tls.pem").write_text("first")
    (kit / "tls.key").touch(0o600)
    (data := tmp_path / "data").mkdir()
    archive = tmp_path / "kit.tgz"
    script = (DOCKER_DIRECTORY / "kubernetes" / "base" / "unpack.sh").read_text().replace("/kit.tgz", str(archive))

    def run_unpack_script():
        return subprocess.run(["sh", "-c", script], cwd=data).returncode == 0

    assert not run_unpack_script()
    with tarfile.open(archive, "w:gz") as tar_file:
        tar_file.add(kit, kit.name)
    assert run_unpack_script()
    assert (data / "kit" / "tls.key").stat().st_mode & 0o777 == 0o600
    (data / "kit" / "tls.pem").write_text("renewed")
    assert run_unpack_script()
    assert (data / "kit" / "tls.pem").read_text() == "renewed"


def test_every_container_has_an_init_process(project):
    assert [name for name, service in project["services"].items() if not service.get("init")] == []
    for site in SITE_NAMES:
        for stateful_set in load_stateful_sets(site).values():
            assert stateful_set["template"]["spec"]["shareProcessNamespace"]
