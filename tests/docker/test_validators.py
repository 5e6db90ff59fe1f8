"""Each validator accepts the files in docker/ and rejects a copy with one injected error."""

import shutil
from subprocess import CalledProcessError

import pytest

from tests.docker.definitions import DOCKER_DIRECTORY, SITE_NAMES, build_manifests, load_compose_project, run_program


def validate_dockerfile(directory):
    run_program("hadolint", "--failure-threshold", "style", directory / "Dockerfile")


def validate_kubernetes(directory, sites=SITE_NAMES[:1]):
    (manifest_path := directory / "built.yaml").write_text(
        "---\n".join(build_manifests(site, directory) for site in sites)
    )
    output = run_program("kubernetes-validate", "--strict", "--kubernetes-version", "1.30", manifest_path)
    # kubernetes-validate only warns about an unknown kind.
    if output.count(" passed ") != manifest_path.read_text().count("\nkind: "):
        raise CalledProcessError(0, "kubernetes-validate", output)


def validate_systemd_units(directory):
    """Verify the units with each command replaced by /bin/true, since systemd requires commands to exist."""
    paths = sorted((directory / "systemd").iterdir())
    for path in paths:
        text = path.read_text()
        for command in ("/opt/blockhfl/bin/blockhfl", "/usr/local/bin/ipfs"):
            text = text.replace(f"={command} ", "=/bin/true ")
        path.write_text(text)
    # systemd-analyze only warns about an unknown key.
    if output := run_program("systemd-analyze", "verify", "--recursive-errors=no", *paths):
        raise CalledProcessError(0, "systemd-analyze", output)


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(DOCKER_DIRECTORY, tmp_path / "docker")


@pytest.mark.parametrize("validate", [validate_dockerfile, load_compose_project, validate_systemd_units])
def test_files_are_valid(directory, validate):
    validate(directory)


def test_every_site_is_valid(directory):
    validate_kubernetes(directory, SITE_NAMES)


@pytest.mark.parametrize(
    ("validate", "file", "original", "replacement", "expected_message"),
    [
        (validate_dockerfile, "Dockerfile", "USER 1000:1000", "USER root", "DL3002"),
        (validate_dockerfile, "Dockerfile", "--from=agent-build", "--from=agent-built", "DL3022"),
        (load_compose_project, "compose.yaml", "read_only:", "readonly:", "readonly"),
        (load_compose_project, "compose.yaml", "pid: service:site-2", "pid: service:site-9", "site-9"),
        (validate_kubernetes, "kubernetes/base/gateway.yaml", "shareProcessNamespace", "sharePids", "sharePids"),
        (validate_kubernetes, "kubernetes/base/network.yaml", "kind: NetworkPolicy", "kind: NetPolicy", "NetPolicy"),
        (validate_kubernetes, "kubernetes/base/kustomization.yaml", "agent.yaml", "agents.yaml", "agents.yaml"),
        (
            validate_systemd_units,
            "systemd/blockhfl-agent@.service",
            "NoNewPrivileges",
            "NoNewPrivilege",
            "NoNewPrivilege",
        ),
        (validate_systemd_units, "systemd/blockhfl-gateway@.service", "/opt/blockhfl/bin", "/opt/bin", "/opt/bin"),
    ],
)
def test_injected_error_is_rejected(directory, validate, file, original, replacement, expected_message):
    (directory / file).write_text((directory / file).read_text().replace(original, replacement))
    with pytest.raises(CalledProcessError) as error_info:
        validate(directory)
    assert expected_message in error_info.value.output
