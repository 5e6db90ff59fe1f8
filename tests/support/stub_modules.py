"""Stub modules that shadow a runtime's package in a child process."""

import os

SIGILL_MODULE_SOURCE = """
import os, resource, signal
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
os.kill(os.getpid(), signal.SIGILL)
"""


def create_stub_environment(directory, **sources):
    """Return an environment with the modules in `sources` on PYTHONPATH, and its cache under `directory`."""
    stub_directory = directory / "stubs"
    stub_directory.mkdir(exist_ok=True)
    for name, source in sources.items():
        (stub_directory / f"{name}.py").write_text(source)
    return {**os.environ, "PYTHONPATH": str(stub_directory), "XDG_CACHE_HOME": str(directory / "cache")}
