import pytest

from tests.support.environment import require_program
from tools.bench import mqtt
from tools.bench.harness import mqtt_traffic

pytestmark = pytest.mark.slow


def test_agent_and_peer_score_every_row_and_respond_to_every_probe(monkeypatch):
    require_program("mosquitto")
    monkeypatch.setattr(mqtt, "SCENARIOS", {"flood": mqtt_traffic.generate_probe_rows})
    for name, value in {
        "BACKLOG_MESSAGES_BY_BATCH_ROWS": {3: 5},
        "JSON_BACKLOG_MESSAGES": 5,
        "TRAINING_ROWS": 500,
    }.items():
        monkeypatch.setattr(mqtt, name, value)
    monkeypatch.setattr(mqtt, "PROBE_DURATION_SECONDS", 0.1)
    monkeypatch.setattr(mqtt, "REPEATS", 1)
    comparisons = mqtt.run_benchmark([])
    assert [(comparison.case, comparison.unit) for comparison in comparisons] == [
        ("flood, JSON", "rows/s"),
        ("flood, 3 a batch", "rows/s"),
        ("publish to alert, flood, 3 a batch", "p99 ms"),
    ]
    assert comparisons[-1].method.startswith("5 probes a sample")
