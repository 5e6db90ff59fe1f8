import msgspec
import numpy as np
import pytest

from edge_agent.detection.canary_scorer import CanaryScorer
from edge_agent.detection.detector import Detector
from edge_agent.detection.row_queue import RowQueue
from edge_agent.health.status import Heartbeat
from edge_agent.sensor.canary import build_canary_frames, encode_canary
from edge_agent.sensor.extractor import FEATURE_NAMES, FeatureExtractor
from edge_agent.sensor.health import SensorHealth
from models import starter
from models.model import Model
from models.recipe import Recipe
from models.rows import LabeledRows
from models.runtimes import selection
from models.schema import Feature, Schema
from tests.support.content_samples import ExtractedRows, build_udp_frame
from tests.support.packet_builders import build_ethernet_frame, build_ip_packet
from wire.errors import WireError
from wire.messages import batch


def score_canary(model, message=None):
    scorer, detector = CanaryScorer(), Detector(model, selection.load_runtime_with_fallback(), "")
    scorer.score_canary(detector, "yard", message or batch.decode_rows(encode_canary()))
    (result,) = scorer.drain_results()
    assert scorer.drain_results() == ()
    return result.outcome


def make_untrained_model(feature_name, attack_class):
    schema = Schema((Feature(feature_name),), ("Normal", attack_class), ("Normal",))
    return Model.create_genesis(Recipe(), LabeledRows(schema, np.float32([[0], [1]]), np.int32([0, 1])), seed=0)


def test_starter_model_flags_both_attacks():
    detector = Detector(starter.load_model(), selection.load_runtime_with_fallback(), "")
    rows = batch.decode_rows(encode_canary()).get_canary_rows()
    detections = detector.detect_attacks(detector.column_mapper.select_features(rows.columns, rows.values))
    assert [detector.classes[index] for index in detections.class_indices] == ["Scanning"] * 4 + ["DDoS"] * 4
    assert score_canary(starter.load_model()) == "detected"


@pytest.mark.parametrize(
    ("feature_name", "attack_class", "expected_outcome"),
    [
        ("flow.opens", "Scanning", "missed"),
        ("tcp.flags", "DDoS_TCP", "unrecognized"),
        ("tcp.flags", "Ransomware", "unclassified"),
        ("temperature", "Scanning", "rejected"),
    ],
)
def test_outcome_says_why_a_model_does_not_flag_the_canary(feature_name, attack_class, expected_outcome):
    assert score_canary(make_untrained_model(feature_name, attack_class)) == expected_outcome


def test_canary_is_an_empty_batch_to_a_reader_that_knows_only_the_first_items():
    items = msgspec.msgpack.decode(encode_canary().removeprefix(b"BHF1"))
    assert items[:5] == [0, 0, list(FEATURE_NAMES), b"", b""]


def test_canary_frames_from_the_network_are_ordinary_rows():
    block = FeatureExtractor().extract_block(build_canary_frames(10**18)[0])
    message = batch.decode_rows(batch.encode_batch(1, 0, FEATURE_NAMES, block.features, block.packets))
    assert message.canary is None and len(message.values) == len(block) and not block.unparsed_counts


@pytest.mark.parametrize("canary", [batch.CanaryRows(b"", b""), batch.CanaryRows(b"abc", bytes(56))])
def test_malformed_canary_is_rejected(canary):
    with pytest.raises(WireError, match="canary"):
        score_canary(starter.load_model(), batch.BatchMessage(0, 0, FEATURE_NAMES, b"", canary=canary))


def test_queue_holds_one_canary_for_each_sensor_and_counts_none():
    queue, payload = RowQueue([]), encode_canary()
    for _ in range(2):
        for sensor in ("yard", "hall", "yard"):
            queue.put(sensor, payload)
        assert [message.sensor for message in queue.drain_messages()] == ["yard", "hall"]
    assert queue.counters == RowQueue([]).counters


def test_only_unicast_frames_without_endpoints_count_as_unparsed():
    unicast_mac, group_mac = b"\x02" + bytes(5), b"\x01\x80\xc2\0\0\x0e"
    frames = [
        *(mac + bytes(6) + b"\x88\xcc" + bytes(46) for mac in (unicast_mac, group_mac)),
        build_ethernet_frame(build_ip_packet(50, bytes(8))),  # ESP
        build_udp_frame(b"\xff" * 20),  # malformed DNS
    ]
    health = SensorHealth(10, Heartbeat(), [])
    health.record_block(ExtractedRows(frames).block)
    assert (health.build_report().unicast, health.build_report().unicast_unparsed) == (3, 1)
