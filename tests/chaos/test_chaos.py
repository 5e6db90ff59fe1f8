import subprocess
import sys

import pytest

from tests.support.environment import REPOSITORY_ROOT, require_faketime, require_program


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_fixed_cases_and_ten_random_faults_lose_and_repeat_no_attack():
    require_faketime()
    for program in ("anvil", "mosquitto"):
        require_program(program)
    command = [sys.executable, "-m", "tests.chaos", "--faults", "10"]
    result = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "10 random faults: passed" in result.stdout
