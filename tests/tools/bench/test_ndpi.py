import pytest

from models.errors import DataError
from tests.support.environment import require_program
from tools import traffic
from tools.bench import ndpi
from tools.errors import RunError


@pytest.fixture
def capture_path(monkeypatch, tmp_path):
    require_program("ndpiReader")
    monkeypatch.setattr(ndpi, "REPEATS", 1)
    monkeypatch.setattr(ndpi, "DIRECTORY_CAPTURE_COUNT", 3)
    traffic.Capture(traffic.attack("syn_scan").frames[:100]).write(tmp_path / "scan.pcap")
    return tmp_path / "scan.pcap"


@pytest.mark.slow
def test_a_capture_and_a_directory_are_compared_in_wall_and_cpu_time(capture_path):
    comparisons = ndpi.run_benchmark([capture_path])
    assert [(comparison.case, comparison.unit) for comparison in comparisons] == [
        (case, unit) for case in ("scan.pcap", "3 copies of scan.pcap") for unit in ("s", "CPU s")
    ]


def test_a_command_that_skips_packets_fails_the_benchmark(capture_path, monkeypatch):
    monkeypatch.setattr(ndpi, "build_blockhfl_command", lambda *_: ["true"])
    with pytest.raises(RunError, match="did not process every packet"):
        ndpi.run_benchmark([capture_path])


def test_a_missing_peer_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(DataError, match="libndpi-bin"):
        ndpi.run_benchmark([])
