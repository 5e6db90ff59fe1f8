"""Checks for the external programs and data that tests require, and `wait_until`."""

import importlib.util
import os
import shutil
import time
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parents[2]


def skip_or_fail(reason):
    """Skip the test, or fail it in CI, where every dependency must be installed."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def require_shared_data(name):
    path = REPOSITORY_ROOT.parent / "shared" / "data" / name
    if not path.exists():
        skip_or_fail(f"needs the public data set {name} in ../shared/data")
    return path


def require_program(name):
    """Return the path of the program `name`, from .tools/bin or the PATH."""
    search_path = os.pathsep.join([str(REPOSITORY_ROOT / ".tools" / "bin"), os.environ["PATH"], "/usr/sbin"])
    return shutil.which(name, path=search_path) or skip_or_fail(f"needs {name}; .ci/install installs it")


def require_faketime():
    """Return the path of libfaketime, which overrides a process's clock."""
    library = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
    return str(library or skip_or_fail("needs libfaketime; .ci/install installs it"))


def require_benchmark_peers():
    if not (REPOSITORY_ROOT / ".tools" / "peers" / "bin" / "python").exists():
        skip_or_fail("needs the benchmarks' peers: make peers")


def require_extra(module_name, extra_name):
    if importlib.util.find_spec(module_name) is None:
        skip_or_fail(f'needs the {extra_name} extra: pip install ".[{extra_name}]"')


def wait_until(condition, timeout_seconds=60, interval_seconds=0.01):
    """Poll `condition` and return its first true value. Raises AssertionError after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout_seconds} s: {condition}"
        time.sleep(interval_seconds)
    return value
