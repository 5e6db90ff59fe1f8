import os

import pytest

from tests.support.command import run_command
from tools.traffic import site


@pytest.mark.slow
def test_detect_compiles_nothing_after_the_compile_command(tmp_path):
    run_command("compile")
    site(seed=1, seconds=5).write(tmp_path / "site.pcap")
    cache_log = run_command("detect", tmp_path / "site.pcap", env=os.environ | {"NUMBA_DEBUG_CACHE": "1"})
    assert "data loaded from" in cache_log
    assert "data saved to" not in cache_log
