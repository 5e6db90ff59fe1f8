import threading
from statistics import median

import pytest

from tests.support import fixtures
from tests.support.agent_harness import open_agent_harness
from tests.support.command import read_until
from tests.support.environment import require_extra, wait_until
from tests.support.stub_modules import SIGILL_MODULE_SOURCE, create_stub_environment
from wire.messages import batch

pytestmark = pytest.mark.slow

FLOOD_ROW = b'{"size": 1, "flags": 100, "rate": 1}'


@pytest.fixture
def harness(tmp_path):
    with open_agent_harness(tmp_path) as harness:
        yield harness


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("runtime", "display_name", "swap_count"), [("onnx", "ONNX Runtime", 500), ("tflite", "LiteRT", 50)]
)
def test_model_swaps_lose_no_row_and_leak_no_memory(harness, runtime, display_name, swap_count):
    if runtime == "tflite":
        require_extra("ai_edge_litert", "tflite")
    rows, sent_count, stop_event = fixtures.make_rows(30), [0], threading.Event()

    def publish_batches():
        while not stop_event.wait(0.01) and sent_count[0] < 30_000_000:
            harness.publish_rows(batch.encode_batch(7, sent_count[0], rows.schema.feature_names, rows.x))
            sent_count[0] += len(rows)

    cids, rss_samples = {}, []
    with harness.run_agent(runtime=runtime) as agent:
        assert f"scores with {display_name}" in harness.startup_output
        publisher = threading.Thread(target=publish_batches)
        publisher.start()
        try:
            for round in range(1, swap_count + 1):
                cids[round] = harness.gateway.publish_round(round)
                wait_until(lambda round=round: harness.alerts and harness.alerts[-1]["round"] == round)
                read_until(agent, '"installed"')
                rss_samples.append(agent.memory_info().rss)
        finally:
            stop_event.set()
            publisher.join()
        harness.wait_until_scored(sent_count[0])
    assert (harness.status["scored"], harness.status["dropped"]) == (sent_count[0], 0)
    window_length = swap_count // 5
    early_rss, late_rss = median(rss_samples[window_length : 2 * window_length]), median(rss_samples[-window_length:])
    print(f"{sent_count[0]} rows; {early_rss / 1e6:.1f} MB early, {late_rss / 1e6:.1f} MB late")
    assert late_rss - early_rss < 5e6
    wait_until(lambda: not harness.status["online"])
    counts_by_class = {alert["class"]: alert["count"] for alert in harness.alerts if alert["state"] == "end"}
    assert counts_by_class == {"Flood": sent_count[0] // 3, "Scan": sent_count[0] // 3}
    assert {(alert["round"], alert["cid"]) for alert in harness.alerts} == set(cids.items())


def test_restarted_agent_detects_without_a_gateway_and_counts_malformed_messages(harness):
    with harness.run_agent() as agent:
        cid = harness.gateway.publish_round(1)
        read_until(agent, '"installed"')
    harness.server.stop(None)
    with harness.run_agent():
        for payload in (b"\xff", b'{"size": "large"}', FLOOD_ROW):
            harness.publish_rows(payload)
        harness.wait_until_scored(1)
    assert harness.status["malformed"] == 2
    assert [(alert["class"], alert["cid"], alert["sensor"]) for alert in harness.alerts[:1]] == [
        ("Flood", cid, "probe")
    ]


def test_agent_falls_back_when_its_runtime_crashes_on_import(harness, tmp_path):
    require_extra("ai_edge_litert", "tflite")
    with harness.run_agent(env=create_stub_environment(tmp_path, onnxruntime=SIGILL_MODULE_SOURCE)):
        harness.gateway.publish_round(1)
        harness.publish_rows(FLOOD_ROW)
        assert wait_until(lambda: harness.alerts)[0]["class"] == "Flood"
    assert "ONNX Runtime crashes on import (Illegal instruction" in harness.startup_output
    assert "scores with LiteRT" in harness.startup_output
