import pytest

from models.errors import DataError
from tests.support.environment import require_benchmark_peers, require_program
from tools import traffic
from tools.bench import detect, extract
from tools.bench.harness import capture_comparison, datasets
from tools.errors import RunError

pytestmark = pytest.mark.slow


@pytest.fixture
def capture_path(monkeypatch, tmp_path):
    require_program("tshark")
    require_benchmark_peers()
    monkeypatch.setattr(capture_comparison, "MIN_STEADY_STATE_PACKETS", 100)
    monkeypatch.setattr(
        capture_comparison, "sample_interleaved", lambda *samplers, repeats: [[sampler()] for sampler in samplers]
    )
    traffic.Capture(traffic.attack("syn_scan").frames[:100]).write(tmp_path / "scan.pcap")
    return tmp_path / "scan.pcap"


def test_extraction_is_compared_with_the_fastest_peer(capture_path):
    comparisons = extract.run_benchmark([capture_path])
    job_names = "features", "to Parquet", "to CSV", "whole command"
    assert [comparison.case for comparison in comparisons] == [f"{job_name}, scan.pcap" for job_name in job_names]
    assert all(f"{peer} " in comparisons[0].method for peer in ("100 packets,", "tshark", "dpkt", "nfstream"))


def test_command_with_different_alerts_fails_the_benchmark(capture_path, monkeypatch):
    monkeypatch.setattr(capture_comparison, "_PEER_DESCRIPTIONS", {"dpkt": "dpkt"})
    assert [comparison.case for comparison in detect.run_benchmark([capture_path])] == [
        "alerts, scan.pcap",
        "whole command, scan.pcap",
    ]
    monkeypatch.setattr(detect, "build_blockhfl_command", lambda *_: ["true"])
    with pytest.raises(RunError, match="incorrect output"):
        detect.run_benchmark([capture_path])


def test_generated_captures_have_the_declared_packet_counts(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets, "CAPTURE_PACKET_COUNT", 300)
    generated_files = datasets.generate_scenario_captures(tmp_path) + datasets.generate_small_and_large_captures(
        tmp_path
    )
    loaded_files = datasets.load_capture_files([file.path for file in generated_files])
    assert [file.packet_count for file in generated_files] == [file.packet_count for file in loaded_files]


def test_a_missing_peer_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(DataError, match="Install tshark"):
        extract.run_benchmark([])
