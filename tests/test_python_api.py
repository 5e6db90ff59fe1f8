"""The module `blockhfl`, used as from a notebook."""

import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

import blockhfl
from tests.support import fixtures
from tests.support.command import filter_running_processes, write_csv
from tests.support.environment import wait_until
from tests.support.experiments import read_example
from tools.traffic.synthetic_rows import generate_rows

# Like a notebook's kernel, it runs the cell inside an event loop, with the working directory first on the path.
KERNEL_SOURCE = """
import asyncio, pathlib, signal, sys
import models, tools

async def run_cell():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    exec(pathlib.Path("cell.txt").read_text(), {"__name__": "cell"})
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    assert sys.modules["models"].IS_USERS and sys.modules["tools"].IS_USERS

asyncio.run(run_cell())
"""


@pytest.mark.slow
def test_documented_example_runs_beside_the_users_own_modules(tmp_path):
    write_csv(tmp_path / "rows.csv", generate_rows(1500, seed=0))
    (tmp_path / "cell.txt").write_text(read_example("From Python", "python"))
    (tmp_path / "tools").mkdir()
    for name in ("models.py", "tools/__init__.py"):
        (tmp_path / name).write_text("IS_USERS = True")
    result = subprocess.run([sys.executable, "-c", KERNEL_SOURCE], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    reported_accuracy, recomputed_accuracy = map(float, result.stdout.split())
    assert reported_accuracy == recomputed_accuracy > 0.8
    assert "Round 3:" in result.stderr


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (
            blockhfl.federate,
            {"without": ["decay", "nothing"], "defence": False},
            "^Invalid value.*'nothing' is not one",
        ),
        (blockhfl.attacks, {"epochz": 1}, "^No such option.*--epochz"),
        (blockhfl.sweep, {"vary": {"no_defence": [False, True], "batch_size": [None, 0]}}, "0 is not in the range"),
        (blockhfl.sweep, {"vary": {"without": ["decay,nothing"]}}, "^--vary without=decay,nothing: "),
        (blockhfl.sweep, {"vary": {"without": [None, ["decay", "nothing"]]}}, "^--vary without=decay,nothing: "),
        (blockhfl.sweep, {"vary": {"participation": np.linspace(1, 2, 2)}}, "^--vary participation=2.0: "),
    ],
)
def test_error_has_the_commands_message(tmp_path, capsys, function, options, message):
    with pytest.raises(blockhfl.ExperimentError, match=message):
        function(tmp_path / "rows.csv", out=tmp_path, quiet=True, **options)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_command_ends_with_an_interrupted_or_killed_caller(tmp_path, signal_number):
    write_csv(tmp_path / "rows.csv", fixtures.make_rows(60))
    (tmp_path / "slow.py").write_text("import time\nprint('started')\ntime.sleep(600)")
    source = (
        "import blockhfl, signal\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "blockhfl.federate('rows.csv', merge='slow.py', no_baselines=True)"
    )
    with psutil.Popen([sys.executable, "-c", source], cwd=tmp_path, stderr=subprocess.PIPE, text=True) as caller:
        assert caller.stderr.readline() == "started\n"
        (command,) = caller.children()
        caller.send_signal(signal_number)
        wait_until(lambda: not filter_running_processes([command]))
