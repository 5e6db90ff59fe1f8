"""Runs processes, and measures their wall time, CPU time and peak memory."""

import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from tools.bench import peers
from tools.errors import RunError

COMMAND_TIMEOUT_SECONDS = 3600

# A process inherits its parent's ru_maxrss, so this small script is the command's parent.
_WRAPPER_SCRIPT = """
import json, resource, signal, subprocess, sys, time
with open(sys.argv[1], "wb") as output:
    start = time.perf_counter()
    child = subprocess.Popen(sys.argv[3:], stdout=output)
    # A wait with a timeout would poll, and round every time up by as much as 50 ms.
    signal.signal(signal.SIGALRM, lambda *_: child.kill())
    signal.alarm(int(sys.argv[2]))
    status = child.wait()
    seconds = time.perf_counter() - start
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(json.dumps([seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss]))
sys.exit(status)
"""


class ResourceUsage(msgspec.Struct, frozen=True, array_like=True):
    wall_seconds: float
    cpu_seconds: float
    peak_rss_kib: int  # ru_maxrss, in Linux's unit
    error_output: str = ""


@contextmanager
def run_process(command: Sequence[str], **popen_options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Yield a running process, and kill it when the block ends."""
    with subprocess.Popen(command, **popen_options) as process:
        try:
            yield process
        finally:
            process.kill()


def read_peak_rss_bytes(pid: int) -> int:
    """Return the peak resident set size of `pid` on Linux, or 0 for a zombie."""
    match = re.search(r"^VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text(), re.M)
    return int(match[1]) * 1024 if match else 0


def measure_command(command: Sequence[str], output_path: Path) -> ResourceUsage:
    """Run `command` with its standard output in `output_path`. Raises RunError if it fails."""
    result = subprocess.run(
        [sys.executable, "-I", "-c", _WRAPPER_SCRIPT, output_path, str(COMMAND_TIMEOUT_SECONDS), *command],
        capture_output=True,
        env=peers.build_peer_environment(),
    )
    if result.returncode:
        raise RunError(f"`{' '.join(command)}` failed: {result.stderr.decode(errors='replace')[-500:]}")
    usage = msgspec.json.decode(result.stdout, type=ResourceUsage)
    return msgspec.structs.replace(usage, error_output=result.stderr.decode(errors="replace"))


def count_lines(path: Path) -> int:
    with path.open("rb") as file:
        return sum(1 for _ in file)
