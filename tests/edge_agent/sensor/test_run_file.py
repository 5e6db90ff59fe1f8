from contextlib import closing

import pytest

from edge_agent.sensor import run_file
from edge_agent.sensor.run_file import RunFile
from wire.messages.status import MAX_PREVIOUS_RUNS, RunCounters


@pytest.fixture(autouse=True)
def use_private_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(run_file, "DIRECTORY", tmp_path)


def run_sensor(kit_directory, counters):
    with closing(RunFile(kit_directory)) as file:
        file.write_counters(counters)
        return file.previous_runs


def test_latest_runs_are_kept_for_each_kit(tmp_path):
    runs = [RunCounters(f"{index:032x}", *[1 << 62] * 5) for index in range(MAX_PREVIOUS_RUNS + 3)]
    for counters in runs:
        previous_runs = run_sensor(tmp_path / "door", counters)
    assert previous_runs == tuple(runs[2:-1])
    assert run_sensor(tmp_path / "yard", runs[0]) == ()


def test_second_sensor_of_a_kit_leaves_the_file_alone(tmp_path):
    with closing(RunFile(tmp_path)) as first_file:
        first_file.write_counters(RunCounters("first"))
        assert run_sensor(tmp_path, RunCounters("second")) == ()
    assert run_sensor(tmp_path, RunCounters("third")) == (RunCounters("first"),)


def test_damaged_file_is_overwritten_and_a_link_is_not_followed(tmp_path):
    run_sensor(tmp_path, RunCounters("first"))
    (path,) = tmp_path.iterdir()
    path.write_bytes(b"\xff" * 5000)
    assert run_sensor(tmp_path, RunCounters("second")) == ()
    assert run_sensor(tmp_path, RunCounters("third")) == (RunCounters("second"),)
    content = path.rename(other_path := tmp_path / "other").read_bytes()
    path.symlink_to(other_path)
    assert (run_sensor(tmp_path, RunCounters("fourth")), other_path.read_bytes()) == ((), content)
