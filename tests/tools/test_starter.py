import json
import re
from pathlib import Path

import numpy as np
import pytest

from edge_agent.detection.column_mapper import ColumnMapper
from edge_agent.sensor.extractor import FEATURES
from models import encoding, starter
from models.recipe import Recipe
from models.training import numba_trainer
from tests.support.captures import assert_starter_detections, detect_incidents
from tests.support.environment import require_shared_data
from tools.starter.__main__ import generate_validation_rows, train_starter_model
from tools.starter.dataset import (
    TRAINING_ATTACKS,
    extract_labeled_rows,
    generate_attacked_site,
    generate_dataset,
    remove_later_columns,
)
from tools.starter.random_rows import generate_random_rows
from tools.starter.rules import RULES
from tools.starter.schema import STARTER_CLASSES
from tools.traffic import (
    ATTACKER_ADDRESS,
    ATTACKS,
    BASIC_ATTACKS,
    EXTENDED_ATTACKS,
    MONITOR_ADDRESS,
    PLC_ADDRESS,
    SERVER_ADDRESS,
    attack,
    site,
)

pytestmark = pytest.mark.slow


def count_classes(model, features):
    """Return the number of rows that `model` assigns to each attack class."""
    predictions = numba_trainer.predict_probabilities(model, features).argmax(axis=1)
    return {STARTER_CLASSES[label]: count for label, count in enumerate(np.bincount(predictions)) if label and count}


def count_detections(model, capture):
    return count_classes(model, extract_labeled_rows(capture).x)


def find_main_class(detection_counts):
    return max(detection_counts, key=detection_counts.get, default=None)


def test_public_captures_raise_the_expected_incidents():
    assert_starter_detections(starter.MODEL_PATH)


def test_shipped_files_match_the_sensor_and_the_generator():
    model, validation = starter.load_model(), starter.load_validation_set()
    assert set(model.schema.features) <= set(FEATURES)
    assert not [feature for feature in model.schema.features if feature.kind == "text"]
    assert model.spec.recipe == Recipe(lookalike_search=1 << 15)
    assert model.schema == validation.schema
    rebuilt = generate_validation_rows()
    assert np.array_equal(rebuilt.y, validation.y), "run `make starter`"
    # A count near x.5 may round differently on another processor.
    assert np.mean(rebuilt.x == validation.x) > 0.999, "run `make starter`"
    assert np.mean(numba_trainer.predict_probabilities(model, validation.x).argmax(axis=1) == validation.y) > 0.98


def test_training_is_deterministic_for_a_seed():
    rows = generate_dataset(range(8), include_hard_negatives=True)
    first, repeated, other_seed = (train_starter_model(rows, rows, seed).to_bytes() for seed in (0, 0, 1))
    assert first == repeated != other_seed


def test_unseen_benign_sites_raise_at_most_one_incident(tmp_path):
    paths = [tmp_path / f"{seed}.pcap" for seed in range(40)]
    for seed, path in enumerate(paths):
        site(seed, 120, extended=True).write(path)
    assert len(detect_incidents(starter.MODEL_PATH, paths)) <= 1


def test_every_threshold_is_a_bucket_edge():
    thresholds = {condition.threshold for rule in RULES for condition in rule.conditions.values()}
    assert thresholds <= set(encoding.BUCKET_EDGES.tolist())


def test_model_follows_the_rules_on_random_rows():
    rows = generate_random_rows(starter.load_validation_set().x, 20_000, np.random.default_rng(7))
    assert 0.2 < np.mean(rows.y == 0) < 0.8
    predictions = numba_trainer.predict_probabilities(starter.load_model(), rows.x).argmax(axis=1)
    assert np.mean(predictions == rows.y) > 0.999


@pytest.mark.parametrize(
    ("name", "held_out_variant"),
    [*((name, False) for name in TRAINING_ATTACKS), *((name, True) for name in EXTENDED_ATTACKS)],
)
def test_unseen_attacks_are_classified_correctly(name, held_out_variant):
    """Some draws are below the thresholds, so one of several must be detected. docs/results.md gives the rates."""
    seeds = range(8 if held_out_variant else 2)
    captures = (generate_attacked_site(name, seed, held_out_variant) for seed in seeds)
    main_classes = (find_main_class(count_detections(starter.load_model(), capture)) for capture in captures)
    assert ATTACKS[name].label in main_classes


# A DNS tunnel shows only in later columns.
@pytest.mark.parametrize("name", [name for name in TRAINING_ATTACKS if name in BASIC_ATTACKS and name != "dns_tunnel"])
def test_basic_attacks_are_detected_in_the_columns_of_release_0_1_0(name):
    for seed in range(2):
        features = remove_later_columns(
            extract_labeled_rows(site(seed, 30).merged(attack(name, seed=seed, seconds=120))).x
        )
        assert find_main_class(count_classes(starter.load_model(), features)) == ATTACKS[name].label


def test_documented_json_rows_are_floods():
    model, pages = starter.load_model(), (Path(__file__).parents[2] / "docs").glob("*.md")
    examples = [text for page in pages for text in re.findall(r"""-m '({.*"target.rate".*})'""", page.read_text())]
    features = np.array(
        [ColumnMapper(model.schema).convert_json_row(json.loads(text)) for text in examples], np.float32
    )
    assert examples
    assert count_classes(model, features) == {"DDoS": len(examples)}


def test_spoofed_flood_is_one_incident_and_does_not_mask_a_scan(tmp_path):
    flood = attack("spoofed_syn_flood", "45.0.0.7", SERVER_ADDRESS, start=5)
    site(3, 60).merged(flood, attack("syn_scan", ATTACKER_ADDRESS, PLC_ADDRESS, start=5)).write(tmp_path / "both.pcap")
    alerts = detect_incidents(starter.MODEL_PATH, [tmp_path / "both.pcap"])["both.pcap"]
    incidents = sorted((alert["blockhfl"]["class"], alert["dest_ip"]) for alert in alerts)
    assert incidents == [("DDoS", SERVER_ADDRESS), ("Scanning", PLC_ADDRESS)]


def test_held_out_traffic_is_misclassified():
    model = starter.load_model()
    for name in (name for name, definition in ATTACKS.items() if definition.held_out and name != "port_checks"):
        assert not count_detections(model, attack(name, target=PLC_ADDRESS))
    assert count_detections(model, attack("port_checks", MONITOR_ADDRESS))["Scanning"] >= 3


def test_rehearsal_preserves_detections_after_benign_rounds(tmp_path):
    model, rows = starter.load_model(), extract_labeled_rows(site(1, 60))
    for seed in range(5):
        model = model.apply_update(numba_trainer.train_update(model, rows, seed))
    (tmp_path / "model").write_bytes(model.to_bytes())
    assert_starter_detections(tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "seed"),
    [
        pytest.param("telnet_guessing", 60019, id="one_way_telnet_on_another_port"),
        pytest.param("iodine_tunnel", 21, id="short_names_in_null_queries"),
        pytest.param("udp_flood", 60019, id="new_flows_below_the_packet_rate_threshold"),
        pytest.param("neighbor_spoofing", 35, id="rare_unicast_advertisements"),
    ],
)
def test_attacks_with_sparse_evidence_are_detected(name, seed):
    detection_counts = count_detections(starter.load_model(), generate_attacked_site(name, seed))
    assert detection_counts.get(ATTACKS[name].label, 0) >= 3


def test_scan_with_a_probe_every_15_seconds_is_detected():
    path = require_shared_data("../cases/captures/slow-scan.pcap")
    assert [alert["blockhfl"]["class"] for alert in detect_incidents(starter.MODEL_PATH, [path])[path.name]] == [
        "Scanning"
    ]
