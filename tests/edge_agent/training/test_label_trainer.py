"""Labels of three sites go through the agents' training and a gateway's screen and merge, in one process."""

from functools import partial

import numpy as np
import pytest

from edge_agent.sensor.codes import AppProtocol, IcsOperation
from edge_agent.training.label_trainer import LabelTrainer, encode_rule_update
from fog_gateway.rounds.aggregator import RoundAggregator
from models import starter
from models.training.labels import TrainingLabel, is_label_learnt, predict_classes
from tools.starter.dataset import extract_labeled_rows
from tools.traffic import ATTACKS, activity, attack, sample_endpoints, site

STARTER_MODEL = starter.load_model()
SCHEMA = STARTER_MODEL.schema
PROGRAM_NAMES = ("https_beacon", "irc_bot", "remote_access_trojan", "reverse_shell", "udp_exfiltration")


def make_label(label_id, class_name, x):
    return TrainingLabel(label_id, SCHEMA.classes.index(class_name), x)


def extract_attack_rows(name, seed, seconds=300):
    capture = attack(name, *sample_endpoints(name, seed), seconds=seconds, seed=seed)
    return extract_labeled_rows(capture).x


def make_implant_rows(index, seed):
    """Return the first payloads of an unidentified protocol, whose port, signature and size depend on `index`."""
    rng, x = np.random.default_rng(seed), np.zeros((20, len(SCHEMA.features)), np.float32)
    cells = {
        "tcp.flags": 24,
        "flow.role": 1,
        "flow.server_port": 20_000 + index,
        "payload.signature": 1 + 9 * index,
        "payload.entropy": rng.integers(70, 80, len(x)),
        "payload.printable": rng.integers(30, 40, len(x)),
        "flow.client_size_1": 40 + 11 * index,
    }
    for name, value in cells.items():
        x[:, SCHEMA.feature_names.index(name)] = value
    return x


@pytest.fixture(scope="module")
def site_rows():
    return extract_labeled_rows(site(40, 60)).x


def train_site(model, labels, normal_rows, secret=b"site", round_number=1):
    return LabelTrainer(model, labels, lambda: normal_rows, secret, round_number).train_rules()


def merge_round(model, rule_set):
    if not rule_set:
        return model
    aggregator = RoundAggregator(model, starter.load_validation_set(), 1)
    update, exclusions = aggregator.merge_site_updates({"agent": encode_rule_update(model, rule_set)})
    assert exclusions == []
    merged_model, _ = aggregator.select_model(
        (update,), aggregator.score_updates((update,)), aggregator.score_updates(())
    )
    return merged_model


@pytest.mark.parametrize(
    ("class_name", "extract_rows"),
    [
        ("Injection", lambda seed: extract_attack_rows("modbus_writes", seed)),
        ("Other", lambda seed: extract_attack_rows("mining_pool", seed)),
        ("Other", lambda seed: extract_labeled_rows(activity("peer_to_peer", 120, seed)).x),
        ("Malware", lambda seed: make_implant_rows(3, seed)),
        *((ATTACKS[name].label, partial(extract_attack_rows, name)) for name in PROGRAM_NAMES),
    ],
    ids=["modbus_writes", "mining_pool", "peer_to_peer", "implant", *PROGRAM_NAMES],
)
def test_label_teaches_another_instance_and_flags_no_benign_site(class_name, extract_rows, site_rows):
    label, other_instance = (make_label(1, class_name, extract_rows(seed)) for seed in (41, 42))
    model = merge_round(STARTER_MODEL, train_site(STARTER_MODEL, [label], site_rows).rule_set)
    assert is_label_learnt(model, other_instance) and not is_label_learnt(STARTER_MODEL, other_instance)
    benign_rows = extract_labeled_rows(site(43, 60)).x
    np.testing.assert_array_equal(predict_classes(model, benign_rows), predict_classes(STARTER_MODEL, benign_rows))


def test_rule_that_matches_the_normal_traffic_of_the_site_is_not_uploaded():
    x = make_implant_rows(3, seed=0)
    result = train_site(STARTER_MODEL, [make_label(1, "Malware", x)], x)
    assert not result.rule_set and "this site's normal traffic" in result.outcomes[0].reason


def test_rules_do_not_depend_on_the_topics_and_function_codes_of_the_site(site_rows):
    label, rule_sets = make_label(1, "Injection", extract_attack_rows("modbus_writes", 41)), set()
    columns = [SCHEMA.feature_names.index(name) for name in ("mqtt.topic_len", "modbus.func_code", "ics.function")]
    for value in (3, 4):
        x = site_rows.copy()
        x[:, columns] = value * (x[:, columns] != 0)
        rule_sets.add(train_site(STARTER_MODEL, [label], x).rule_set)
    (rule_set,) = rule_sets
    assert rule_set


def test_false_alarm_label_does_not_undo_the_attack_label_of_another_site(site_rows):
    x = np.zeros((5, len(SCHEMA.features)), np.float32)
    x[:, SCHEMA.feature_names.index("app.protocol")] = AppProtocol.IEC104
    x[:, SCHEMA.feature_names.index("ics.operation")] = IcsOperation.STOP
    model = merge_round(STARTER_MODEL, train_site(STARTER_MODEL, [make_label(1, "Other", x)], site_rows).rule_set)
    result = train_site(model, [make_label(1, "Normal", x)], site_rows, b"another site")
    assert not result.rule_set and "Dismiss the incident instead" in result.outcomes[0].reason


def select_flagged_rows(x):
    return x[predict_classes(STARTER_MODEL, x) > 0]


@pytest.mark.parametrize("name", ["syn_scan", "udp_flood", "udp_reflection", "ssh_guessing", "dnscat_tunnel"])
def test_verdict_does_not_change_the_class_of_a_known_attack(name, site_rows):
    x = select_flagged_rows(extract_attack_rows(name, 41, seconds=60))[:256]
    result = train_site(STARTER_MODEL, [make_label(1, "Normal", x), make_label(2, "Other", x)], site_rows)
    assert not result.rule_set and "Dismiss the incident instead" in result.outcomes[0].reason
    assert f"already detects these flows as {ATTACKS[name].label}" in result.outcomes[1].reason


def test_false_alarm_on_an_application_that_no_attack_uses_is_learnt_for_that_application_only(site_rows):
    scan_rows = select_flagged_rows(extract_attack_rows("udp_scan", 41, seconds=60))
    x = scan_rows[scan_rows[:, SCHEMA.feature_names.index("udp.length")] > 0][:50].copy()
    x[:, SCHEMA.feature_names.index("app.protocol")] = AppProtocol.BACNET
    model = merge_round(STARTER_MODEL, train_site(STARTER_MODEL, [make_label(1, "Normal", x)], site_rows).rule_set)
    assert predict_classes(STARTER_MODEL, x).all() and not predict_classes(model, x).any()
    assert predict_classes(model, scan_rows).all()


def test_label_does_not_change_the_class_that_another_site_taught(site_rows):
    x = extract_attack_rows("mining_pool", 41)
    model = merge_round(STARTER_MODEL, train_site(STARTER_MODEL, [make_label(1, "Other", x)], site_rows).rule_set)
    result = train_site(model, [make_label(1, "DDoS", x)], site_rows, b"another site")
    assert not result.rule_set and "already detects these flows as Other" in result.outcomes[0].reason


def test_rule_for_a_single_command_is_kept_in_later_rounds(site_rows):
    label = make_label(1, "Other", extract_attack_rows("controller_stop", 41))
    model = merge_round(STARTER_MODEL, train_site(STARTER_MODEL, [label], site_rows).rule_set)
    assert np.count_nonzero(predict_classes(model, label.x)) == 1
    assert not train_site(model, [label], site_rows, round_number=2).rule_set


def test_rare_command_in_a_label_is_taken_for_background_traffic(site_rows):
    commands = extract_attack_rows("controller_stop", 41)
    x = np.concatenate([extract_attack_rows("remote_access_trojan", 41), commands])
    model = merge_round(STARTER_MODEL, train_site(STARTER_MODEL, [make_label(1, "Malware", x)], site_rows).rule_set)
    assert predict_classes(model, x).any() and not predict_classes(model, commands).any()


def test_screen_passes_one_update_with_labels_on_every_kind_of_policy_traffic():
    cells = [(protocol, IcsOperation.WRITE) for protocol in (AppProtocol.MODBUS, AppProtocol.S7COMM, AppProtocol.DNP3)]
    columns = [SCHEMA.feature_names.index(name) for name in ("app.protocol", "ics.operation", "payload.signature")]
    x = np.zeros((4, 5, len(SCHEMA.features)), np.float32)
    x[:, :, columns] = np.float32([(*pair, 1) for pair in (*cells, (AppProtocol.BITTORRENT, 0))])[:, None]
    labels = [make_label(index, "Injection", rows) for index, rows in enumerate(x)]
    model = merge_round(STARTER_MODEL, train_site(STARTER_MODEL, labels, x[0, :0]).rule_set)
    assert all(is_label_learnt(model, label) for label in labels)
