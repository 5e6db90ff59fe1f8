"""The distribution, installed from a wheel and from a git URL, and run outside the checkout."""

import json
import os
import shutil
import signal
import subprocess
import sys
import zipfile
from functools import partial

import pytest

from tests.support import command
from tests.support.command import read_until, run_command, start_command
from tests.support.environment import REPOSITORY_ROOT, require_program, require_shared_data

PACKAGES = ("chain", "contracts", "edge_agent", "fog_gateway", "models", "tools", "wire")
# Covers the download of the dependencies and the first compilation of the kernels.
INSTALLATION_TIMEOUT_SECONDS = 600

run_checked = partial(subprocess.run, check=True)


@pytest.fixture(scope="module")
def wheel_path(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("dist")
    run_checked(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", output_directory], cwd=REPOSITORY_ROOT
    )
    return next(output_directory.glob("*.whl"))


@pytest.fixture(scope="module")
def git_url(tmp_path_factory):
    """Return the URL of a repository whose only commit is the working tree, uncommitted changes included."""
    repository = tmp_path_factory.mktemp("repository")
    run_checked([require_program("git"), "init", "--quiet", repository])
    git = [require_program("git"), "--git-dir", repository / ".git", "--work-tree", REPOSITORY_ROOT]
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    run_checked([*git, "add", "--all"], cwd=REPOSITORY_ROOT)
    run_checked([*git, *settings, "commit", "--quiet", "--no-verify", "--message", "Snapshot"], cwd=REPOSITORY_ROOT)
    return f"git+{repository.as_uri()}"


def install_distribution(source, environment_directory):
    """Install every role, and return the executable. Dependencies resolve without constraints.txt."""
    # conftest.py redirects XDG_CACHE_HOME, which would hide the wheels that `make setup` downloaded.
    variables = {name: value for name, value in os.environ.items() if name != "XDG_CACHE_HOME"}
    uv = [sys.executable, "-m", "uv", "--quiet", "--system-certs"]
    run_checked([*uv, "venv", "--python", sys.executable, environment_directory], env=variables)
    run_checked([*uv, "pip", "install", "--python", environment_directory, f"blockhfl[all] @ {source}"], env=variables)
    return environment_directory / "bin" / "blockhfl"


def copy_kernel_cache(environment_directory):
    """Give an installation the checkout's compiled kernels. Numba also compares the time of decorators.py."""
    source_directory = REPOSITORY_ROOT / "models/kernels"
    (kernel_directory,) = environment_directory.glob("lib/*/site-packages/models/kernels")
    (kernel_directory / "__pycache__").mkdir(exist_ok=True)
    for path in source_directory.glob("__pycache__/*.nb[ic]"):
        shutil.copy(path, kernel_directory / "__pycache__")
    shutil.copystat(source_directory / "decorators.py", kernel_directory / "decorators.py")


def test_wheel_contains_every_package_file(wheel_path):
    with zipfile.ZipFile(wheel_path) as archive:
        actual = {name for name in archive.namelist() if ".dist-info/" not in name}
    files = (path for package in PACKAGES for path in (REPOSITORY_ROOT / package).rglob("*") if path.is_file())
    expected = {str(path.relative_to(REPOSITORY_ROOT)) for path in files if "__pycache__" not in path.parts}
    assert actual == expected | {"blockhfl.py"}


@pytest.mark.slow
@pytest.mark.timeout(INSTALLATION_TIMEOUT_SECONDS)
@pytest.mark.parametrize("source_fixture", ["wheel_path", "git_url"])
def test_installation_runs_beside_conflicting_module_names(source_fixture, request, tmp_path, monkeypatch):
    """One test runs all three commands, so that parallel workers do not repeat the installation."""
    capture_path, table_path = (
        require_shared_data("captures/synscan.pcapng"),
        require_shared_data("edge-iiotset/sample.csv"),
    )
    executable = install_distribution(request.getfixturevalue(source_fixture), tmp_path / "environment")
    if source_fixture == "git_url":  # The wheel's case covers the first compilation, which takes minutes.
        copy_kernel_cache(tmp_path / "environment")
    working_directory = tmp_path / "project"
    (working_directory / "tools").mkdir(parents=True)
    for name in ("models.py", "tools/__init__.py", "selectors.py"):
        (working_directory / name).write_text(f"raise SystemExit('imported {name} from the working directory')")
    monkeypatch.chdir(working_directory)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setattr(command, "COMMAND", [executable])

    alerts = [json.loads(line) for line in run_command("detect", capture_path).splitlines()]
    assert ("Scanning", "172.16.0.8") in {(alert["blockhfl"]["class"], alert["src_ip"]) for alert in alerts}

    run_command("federate", table_path, "--no-baselines")
    assert json.loads((working_directory / "run" / "report.json").read_text())["test"]["accuracy"] >= 0.955

    with start_command("demo") as demo:
        output = read_until(demo, "verified round 1")
        demo.send_signal(signal.SIGINT)
        assert "Traceback" not in demo.stdout.read()
        assert demo.wait() == 0
    assert "Scanning from" in output and "Round 1: leader" in output
