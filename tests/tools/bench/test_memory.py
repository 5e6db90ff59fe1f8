import subprocess
import sys

import pytest

from tools.bench.memory import PROC_CHILDREN_PATH, read_peak_rss_megabytes

pytestmark = pytest.mark.slow

CHILD_SCRIPT = "block = b'x' * 200_000_000; del block; print(flush=True); input()"
PARENT_SCRIPT = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {CHILD_SCRIPT!r}])"


@pytest.mark.skipif(not PROC_CHILDREN_PATH.exists(), reason="The measure reads /proc.")
def test_peak_rss_includes_memory_freed_by_a_child():
    with subprocess.Popen(
        [sys.executable, "-c", PARENT_SCRIPT], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        peak_megabytes = read_peak_rss_megabytes(process.pid)
        process.communicate(b"\n")
    assert 210 < peak_megabytes < 260
